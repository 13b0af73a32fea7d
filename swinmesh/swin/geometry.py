"""Where each token goes: the index arithmetic that replaces roll, pad, partition and merge.

A stage keeps its tokens as one row per image, `[batch, tokens, channels]`, in the order of its
unshifted windows. Every other arrangement is a gather from that order, worked out once per input
size. Padding never enters the row; it exists only inside attention and merging.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Size = tuple[int, int]
Index = NDArray[np.int64]

MASKED = -100.0
"""Added to the score of two tokens that share a window only because the roll wrapped around."""


class Gather(NamedTuple):
    """A reordering of a row of tokens. `inverse` undoes it."""

    order: Tensor
    inverse: Tensor
    padded: bool
    """Whether `order` has empty slots, which read one past the last token."""


class Windows(NamedTuple):
    """One partition of a stage into windows of `area` slots, which run window by window."""

    backend: str
    """The back end of the plain form's attention."""
    tokens: int
    area: int
    offsets: Tensor
    """[area * area] The bias table's row for each pair of slots."""
    pairs: Tensor
    """[table rows, area] The inverse: for each query, the pair that reads the row, or -1."""
    shift: Gather | None
    """From the stage's order to this partition's; None if they are the same."""
    regions: Tensor | None
    """[windows, area] Slots of different regions are masked from each other; None if unshifted."""
    mask: Tensor | None
    """[windows, area, area] 0 or MASKED, as `regions` says."""
    padding: Gather | None
    """From tokens to slots; None if all slots are full."""


class StageGeometry(NamedTuple):
    plain: Windows
    shifted: Windows
    unmoved: Windows
    """`plain`, written as shifted by zero, so that one compiled graph serves all blocks."""
    merge: Gather | None
    """To groups of four in the next stage's order, padded like windows; None in the last stage."""


class Geometry(NamedTuple):
    patches: Tensor
    """The raster position of each token of the first stage."""
    stages: list[StageGeometry]


def _partition(cells: Index, window: Size) -> Index:
    """[H, W] -> [windows, area]"""
    rows, columns = cells.shape[0] // window[0], cells.shape[1] // window[1]
    tiles = cells.reshape(rows, window[0], columns, window[1]).transpose(0, 2, 1, 3)
    return tiles.reshape(rows * columns, -1)


def _padded(cells: Index, multiple: Size) -> Index:
    """Extend down and to the right with -1, the mark of an empty cell."""
    extra = [(0, -side % step) for side, step in zip(cells.shape, multiple, strict=True)]
    return np.pad(cells, extra, constant_values=-1)


def _raster_positions(grid: Size, window: Size) -> Index:
    """The raster position of each token, in window order."""
    slots = _partition(_padded(np.arange(grid[0] * grid[1]).reshape(grid), window), window)
    return slots[slots >= 0]


def _gather(sources: Index, device: torch.device) -> Gather:
    """The gather that reads each token once, and one past the last where `sources` is -1."""
    filled = np.flatnonzero(sources >= 0)
    order = np.where(sources >= 0, sources, len(filled))
    inverse = filled[np.argsort(sources[filled])]
    there, back = (torch.from_numpy(index).to(device) for index in (order, inverse))
    return Gather(there, back, padded=len(filled) < len(sources))


def _offsets(window: Size, table: Size) -> Index:
    y, x = np.divmod(np.arange(window[0] * window[1]), window[1])
    down, across = y[:, None] - y + table[0] - 1, x[:, None] - x + table[1] - 1
    return (down * (2 * table[1] - 1) + across).ravel()


def _windows(
    cells: Index,
    window: Size,
    table: Size,
    shift: Size | None,
    backend: str,
    device: torch.device,
) -> Windows:
    """Pad, roll and partition `cells`, the [H, W] map of each token's place in the row."""
    cells = _padded(cells, window)
    rolled = cells if shift is None else np.roll(cells, (-shift[0], -shift[1]), (0, 1))
    slots = _partition(rolled, window)
    row = slots.ravel()
    filled = row >= 0
    reorder = regions = mask = padding = None
    if shift is not None:
        reorder = _gather(row[filled], device)
        y, x = np.indices(cells.shape)
        wrapped = 2 * (y >= cells.shape[0] - shift[0]) + (x >= cells.shape[1] - shift[1])
        labels = _partition(wrapped, window)
        apart = labels[:, :, None] != labels[:, None, :]
        regions = torch.from_numpy(labels.astype(np.int8)).to(device)
        mask = torch.from_numpy(np.where(apart, MASKED, 0).astype(np.float32)).to(device)
    if not filled.all():
        padding = _gather(np.where(filled, filled.cumsum() - 1, -1), device)
    area, rows = slots.shape[1], _offsets(window, table)
    readers = np.full(((2 * table[0] - 1) * (2 * table[1] - 1), area), -1, np.int32)
    readers[rows, np.arange(area).repeat(area)] = np.arange(area * area)
    offsets, pairs = (torch.from_numpy(index).to(device) for index in (rows, readers))
    return Windows(
        backend, int(filled.sum()), area, offsets, pairs, reorder, regions, mask, padding
    )


def build(
    grids: tuple[Size, ...], tables: tuple[Size, ...], device: torch.device, backend: str = "matmul"
) -> Geometry:
    """The geometry of stages of `grids` tokens whose bias tables cover windows of `tables`."""
    windows = [(min(g[0], t[0]), min(g[1], t[1])) for g, t in zip(grids, tables, strict=True)]
    positions = [_raster_positions(g, w) for g, w in zip(grids, windows, strict=True)]
    stages = []
    for stage, (grid, window, table) in enumerate(zip(grids, windows, tables, strict=True)):
        cells = np.argsort(positions[stage]).reshape(grid)
        # An axis that one window covers is not shifted.
        down, across = (w // 2 if g > w else 0 for g, w in zip(grid, window, strict=True))
        plain = shifted = unmoved = _windows(cells, window, table, None, backend, device)
        if down or across:
            shifted = _windows(cells, window, table, (down, across), backend, device)
            unmoved = _windows(cells, window, table, (0, 0), backend, device)
        merge = None
        if stage + 1 < len(grids):
            # Published weights take the four neighbours column by column.
            groups = _partition(_padded(cells, (2, 2)), (2, 2))[:, [0, 2, 1, 3]]
            merge = _gather(groups[positions[stage + 1]].ravel(), device)
        stages.append(StageGeometry(plain, shifted, unmoved, merge))
    return Geometry(torch.from_numpy(positions[0]).to(device), stages)


@lru_cache(maxsize=16)
def cached(*arguments: Any) -> Geometry:
    """`build`, with a cache."""
    # Tensors made in inference mode could not be used by a later training step.
    with torch.inference_mode(False):
        return build(*arguments)
