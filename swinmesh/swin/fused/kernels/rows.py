"""Kernels without products: between the stream and dense rows, and GELU's gradient."""

# mypy: allow-untyped-defs
from functools import lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from swinmesh.swin.fused.kernels import tiles
from swinmesh.swin.fused.kernels.launcher import Kernel
from swinmesh.swin.fused.kernels.tiles import Places, cdiv, cover


@lru_cache
def _shape(width: int, group: int) -> dict[str, Any]:
    columns = cover(width)
    rows = max(group, 4096 // columns)
    warps = min(16, max(4, rows * columns // 1024))
    return {"WIDTH": width, "GROUP": group, "ROWS": rows, "COLUMNS": columns, "num_warps": warps}


def gather(
    stream: Tensor, places: Places, dense: Tensor, rstd: Tensor | None, eps: float, group: int = 1
) -> None:
    """Fill `dense` with the rows, normalised in runs of `group` if `rstd` is given, else scaled."""
    shape = _shape(stream.shape[2], group)
    _gather[(cdiv(places.count, shape["ROWS"]),)](stream, dense, rstd, *places, eps, **shape)


@Kernel
def _gather(
    stream, dense, rstd, samples, order, scale, tokens, length, count, eps,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tiles.take_rows(
        stream, dense, rstd, tl.program_id(0) * ROWS, tl.arange(0, COLUMNS),
        samples, order, scale, tokens, length, count, eps, ROWS, WIDTH, GROUP, rstd is not None,
    )  # fmt: skip


def scatter(
    dense: Tensor,
    bias: Tensor | None,
    normed: Tensor | None,
    rstd: Tensor | None,
    base: Tensor | None,
    out: Tensor,
    places: Places,
    group: int = 1,
) -> None:
    """Write `base` plus the rows into `out`.

    With `normed` and `rstd`, the rows first go back through the norm. Without, they get the bias
    and drop path's factor.
    """
    shape = _shape(out.shape[2], group)
    grid = (cdiv(places.count, shape["ROWS"]),)
    _scatter[grid](dense, bias, normed, rstd, base, out, *places, **shape)


@Kernel
def _scatter(
    dense, bias, normed, rstd, base, out, samples, order, scale, tokens, length, count,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    top, columns = tl.program_id(0) * ROWS, tl.arange(0, COLUMNS)
    values = tiles.load(dense, top, count, columns, ROWS, WIDTH).to(tl.float32)
    tiles.finish_rows(
        values, top, columns, bias, normed, rstd, base, out,
        samples, order, scale, tokens, length, count, WIDTH, GROUP,
    )  # fmt: skip


def gelu_backward(d_active: Tensor, hidden: Tensor, active: Tensor | None) -> Tensor:
    """Turn `d_active` into the gradient of `hidden`, fill `active`, and return the column sums."""
    count, width = hidden.shape
    across = cdiv(width, 128)
    run = cdiv(count, 32 * cdiv(8 * tiles.multiprocessors(hidden.device), across))
    sums = hidden.new_empty(cdiv(count, 32 * run), width, dtype=torch.float32)
    _gelu_backward[across, len(sums)](
        d_active, hidden, active, sums, count, run, width, 32, 128, num_warps=8
    )
    return sums.sum(0)


@Kernel
def _gelu_backward(
    d_active, hidden, active, sums, count, run,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(run):
        top = (tl.program_id(1) * run + step) * ROWS
        value, slope = tiles.gelu(
            tiles.load(hidden, top, count, columns, ROWS, WIDTH).to(tl.float32)
        )
        grad = tiles.load(d_active, top, count, columns, ROWS, WIDTH) * slope
        tiles.store(d_active, grad, top, count, columns, WIDTH)
        if active is not None:
            tiles.store(active, value, top, count, columns, WIDTH)
        total += grad
    tl.store(sums + tl.program_id(1) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
