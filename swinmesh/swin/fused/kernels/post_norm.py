"""V2's norm, between a branch's dense output and the stream."""

# mypy: allow-untyped-defs
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from swinmesh.swin.fused.kernels import tiles
from swinmesh.swin.fused.kernels.launcher import Kernel
from swinmesh.swin.fused.kernels.tiles import Places, cdiv, cover

PROGRAMS = 8
"""Programs per multiprocessor in backward, where each writes its own partial sums."""


@lru_cache
def _shape(width: int) -> dict[str, Any]:
    columns = cover(width)
    rows = max(1, 2048 // columns)
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": 8}


def forward(
    y: Tensor,
    gain: Tensor,
    shift: Tensor,
    eps: float,
    base: Tensor | None,
    out: Tensor,
    places: Places,
) -> None:
    """Write `base` plus the norm of `y`, times drop path's factor, into `out`."""
    shape = _shape(y.shape[1])
    _forward[(cdiv(places.count, shape["ROWS"]),)](y, gain, shift, base, out, *places, eps, **shape)


@triton.jit
def _normalised(y, top, count, columns, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    values = tiles.load(y, top, count, columns, ROWS, WIDTH).to(tl.float32)
    return tiles.normalise(values, (columns < WIDTH)[None, :], eps, WIDTH, 1)


@Kernel
def _forward(
    y, gain, shift, base, out, samples, order, scale, tokens, length, count, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    top, columns = tl.program_id(0) * ROWS, tl.arange(0, COLUMNS)
    normed, _ = _normalised(y, top, count, columns, eps, ROWS, WIDTH)
    tiles.finish_rows(
        normed * tiles.load_vector(gain, columns, WIDTH)[None, :], top, columns, shift, None, None,
        base, out, samples, order, scale, tokens, length, count, WIDTH, 1,
    )  # fmt: skip


def backward(
    d_out: Tensor, places: Places, y: Tensor, gain: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `y`, of the gain and of the shift."""
    shape, d_y = _shape(y.shape[1]), torch.empty_like(y)
    steps = cdiv(places.count, shape["ROWS"])
    run = cdiv(steps, PROGRAMS * tiles.multiprocessors(y.device))
    sums = y.new_empty(cdiv(steps, run), 2, y.shape[1], dtype=torch.float32)
    _backward[(sums.shape[0],)](d_out, y, gain, d_y, sums, *places, run, eps, **shape)
    d_gain, d_shift = sums.sum(0)
    return d_y, d_gain, d_shift


@Kernel
def _backward(
    d_out, y, gain, d_y, sums, samples, order, scale, tokens, length, count, run, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, COLUMNS)
    gains = tiles.load_vector(gain, columns, WIDTH)[None, :]
    d_gain, d_shift = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(run):
        top = (tl.program_id(0) * run + step) * ROWS
        d_rows = tiles.take_rows(
            d_out, None, None, top, columns, samples, order, scale, tokens, length, count, eps,
            ROWS, WIDTH, 1, False,
        )  # fmt: skip
        normed, rstd = _normalised(y, top, count, columns, eps, ROWS, WIDTH)
        d_gain += d_rows * normed
        d_shift += d_rows
        d_values = tiles.through_norm(d_rows * gains, normed, rstd, WIDTH, 1)
        tiles.store(d_y, d_values, top, count, columns, WIDTH)
    sums += tl.program_id(0) * 2 * WIDTH
    tl.store(sums + columns, tl.sum(d_gain, 0), columns < WIDTH)
    tl.store(sums + WIDTH + columns, tl.sum(d_shift, 0), columns < WIDTH)
