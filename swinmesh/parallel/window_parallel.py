"""A stage on `windows`: each rank's band of rows, and the exchange that a shifted block needs.

A band is whole rows of unshifted windows. Shifted windows start half a window lower. So a rank
sends ("lends") the top rows of its band to the rank above, which computes their attention and
returns the result. The first band's go to the last, as the roll wraps around.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from swinmesh.parallel.layout import bands
from swinmesh.parallel.transfer import Part, Parts, Transfer
from swinmesh.swin.geometry import Index, StageGeometry, Tiling, Windows, neighbours
from swinmesh.swin.split import Halo

Rows = tuple[range, ...]
"""Rows of tokens, for each rank."""

FILLER = range(1)
"""The row that a rank computes on if its band is empty, so that all ranks run the same layers."""


class Shifted(NamedTuple):
    """A band's shifted windows, in the pieces that are computed one after another."""

    lent: Rows
    borrowed: Rows
    columns: int
    inner: list[Windows]
    """The windows that need no other rank, in up to two halves."""
    edge: Windows
    """The last row of windows: the bottom of the band, and then the borrowed rows."""


def _windows(tiling: Tiling, cells: Index, labels: Index | None, rows: list[int]) -> Windows:
    """Partition some `cells` of the whole map, for a tensor that holds the tokens of `rows`."""
    height, width = tiling.grid
    place = np.zeros(height, np.int64)
    place[rows] = np.arange(len(rows))
    row, column = np.divmod(cells, width)
    return tiling.windows(np.where(cells < 0, -1, place[row] * width + column), labels)


def _shifted(tiling: Tiling, every: Rows, rank: int) -> Shifted:
    side, shift, own = tiling.window[0], tiling.shift[0], every[rank]
    lent = tuple(band[:shift] for band in every)
    active = [index for index, band in enumerate(every) if band]
    below = dict(zip(active, [*active[1:], active[0]], strict=True))
    borrowed = tuple(lent[below.get(index, index)] for index in range(len(every)))
    cells, labels = tiling.rolled(tiling.shift)

    def piece(start: int, stop: int, extra: range = range(0)) -> Windows:
        """From rows `start` to `stop` of the rolled map."""
        rows = [*range(start + shift, min(stop + shift, own.stop)), *extra]
        return _windows(tiling, cells[start:stop], labels[start:stop], rows)

    if not own:
        return Shifted(lent, borrowed, tiling.grid[1], [], _unshifted(tiling, FILLER))
    count = (len(own) - 1) // side
    middle, last = own.start + (count + 1) // 2 * side, own.start + count * side
    inner = [piece(a, b) for a, b in ((own.start, middle), (middle, last)) if a < b]
    return Shifted(lent, borrowed, tiling.grid[1], inner, piece(last, last + side, borrowed[rank]))


def _unshifted(tiling: Tiling, own: range, *, masked: bool = False) -> Windows:
    side = tiling.window[0]
    cells = tiling.rolled((0, 0))[0][own.start : own.start + -(-len(own) // side) * side].copy()
    cells[len(own) :] = -1
    return _windows(tiling, cells, np.zeros_like(cells) if masked else None, list(own))


def band(
    tiling: Tiling, ranks: int, rank: int, merged: range | None
) -> tuple[StageGeometry, Shifted | None]:
    """A rank's geometry, and its shifted windows if they cross bands. It merges `merged` rows."""
    every = bands(tiling.grid[0], tiling.window[0], ranks)
    own, columns = every[rank] or FILLER, tiling.grid[1]
    plain = shifted = unmoved = _unshifted(tiling, own)
    crossing = None
    if any(tiling.shift):
        shifted = unmoved = _unshifted(tiling, own, masked=True)
        if tiling.shift[0]:
            crossing = _shifted(tiling, every, rank)
        elif every[rank]:  # There is one row of windows, and this rank has it.
            shifted = tiling.windows(*tiling.rolled(tiling.shift))
    merge = None if merged is None else neighbours((len(merged or FILLER), columns), tiling.device)
    return StageGeometry((len(own), columns), plain, shifted, unmoved, merge), crossing


class Exchange(Halo):
    """The halo exchange. Each of its two transfers overlaps with half of the inner windows."""

    def __init__(self, shifted: Shifted, images: int, group: ProcessGroup) -> None:
        self._shifted, self._group = shifted, group
        self._lent, self._borrowed = (
            tuple(Part(range(images), each) for each in rows)
            for rows in (shifted.lent, shifted.borrowed)
        )

    def attend(self, residual: Callable[[Tensor, Windows], Tensor], x: Tensor) -> Tensor:
        lent, _, columns, inner, edge = self._shifted
        sizes = [len(lent[self._group.rank()]) * columns, *(each.tokens for each in inner)]
        top, *middle, bottom = x.split([*sizes, x.shape[1] - sum(sizes)], 1)

        coming = self._transfer(top, self._lent, self._borrowed)
        done = list(map(residual, middle[:1], inner[:1]))
        borrowed = coming.wait().flatten(1, 2)
        both = residual(torch.cat([bottom, borrowed], 1), edge)
        bottom, borrowed = both.split([bottom.shape[1], borrowed.shape[1]], 1)

        going = self._transfer(borrowed, self._borrowed, self._lent)
        done += map(residual, middle[1:], inner[1:])
        return torch.cat([going.wait().flatten(1, 2), *done, bottom], 1)

    def _transfer(self, tokens: Tensor, source: Parts, target: Parts) -> Transfer:
        rows = len(source[self._group.rank()].rows), self._shifted.columns
        return Transfer(tokens.unflatten(1, rows), source, target, self._group)
