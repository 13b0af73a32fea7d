"""Matrix products that also do the elementwise work before and after them."""

# mypy: allow-untyped-defs
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swinmesh.swin.fused.kernels import activation, tiles
from swinmesh.swin.fused.kernels.launcher import Kernel
from swinmesh.swin.fused.kernels.options import Tile
from swinmesh.swin.fused.kernels.tiles import Places, cdiv


class Outputs(NamedTuple):
    """What becomes of a product, y. Each of these may be None."""

    out: Tensor | None
    """Gets y + `bias`; or, if `hidden` is given, y times GELU's slope at `hidden`."""
    bias: Tensor | None = None
    active: Tensor | None = None
    """Gets the GELU of y + `bias`, or of `hidden`."""
    hidden: Tensor | None = None


def _constants(weight: Tensor, tile: Tile) -> dict[str, Any]:
    """Describe the right operand, which is [INPUTS, OUTPUTS] and may be a transposed view."""
    return _describe(weight.shape, weight.is_contiguous(), tiles.precision(weight.dtype), tile)


@lru_cache(maxsize=1024)
def _describe(shape: torch.Size, contiguous: bool, precision: str, tile: Tile) -> dict[str, Any]:
    return tile.launch | {
        "INPUTS": shape[0],
        "OUTPUTS": shape[1],
        "TRANSPOSED": not contiguous,
        "PRECISION": precision,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "PIECES": tiles.halves(tile.columns),
        "DEPTH": tile.depth or tiles.halves(shape[0]),
    }


def _grid(count: int, weight: Tensor, tile: Tile) -> tuple[int]:
    return (cdiv(count, tile.rows) * cdiv(weight.shape[1], tile.columns),)


@triton.jit
def _weights(
    weight, inputs, outputs, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr
):
    if TRANSPOSED:
        offsets = inputs[:, None] + outputs[None, :] * INPUTS
    else:
        offsets = inputs[:, None] * OUTPUTS + outputs[None, :]
    inside = (inputs < INPUTS)[:, None] & (outputs < OUTPUTS)[None, :]
    return tl.load(weight + offsets, inside, other=0.0)


@triton.jit
def _multiply(
    x, weight, count, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECES: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """This program's tile of x @ weight, and its first row and column.

    Neighbouring programs share their rows, through L2.
    """
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    top, left = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    span = tiles.span(left, PIECES)
    y = tiles.zeros(ROWS, span)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        rows = tiles.load(x, top, count, inputs, ROWS, INPUTS)
        right = [_weights(weight, inputs, c, INPUTS, OUTPUTS, TRANSPOSED) for c in span]
        y = tiles.dot_into(y, rows, right, PRECISION)
    return y, top, left


@triton.jit
def _finish(y, out, bias, active, hidden, top, left, count, WIDTH: tl.constexpr):
    """See `Outputs`. GELU on a whole tile would not fit in the registers, so it takes pieces."""
    pieces = tiles.split(y, 64)
    for i in tl.static_range(len(pieces)):
        values, columns = pieces[i], left + i * 64 + tl.arange(0, pieces[i].shape[1])
        if bias is not None:
            values += tiles.load_vector(bias, columns, WIDTH)[None, :]
        if hidden is not None:
            before = tiles.load(hidden, top, count, columns, y.shape[0], WIDTH)
            activated, slope = activation.gelu(before.to(tl.float32), before.dtype)
            values *= slope
        elif active is not None:
            activated, _ = activation.gelu(values, active.dtype.element_ty)
        if out is not None:
            tiles.store(out, values, top, count, columns, WIDTH)
        if active is not None:
            tiles.store(active, activated, top, count, columns, WIDTH)


def linear(x: Tensor, weight: Tensor, outputs: Outputs, tile: Tile) -> None:
    """x @ weight"""
    count = x.shape[0]
    _linear[_grid(count, weight, tile)](x, weight, *outputs, count, **_constants(weight, tile))


@Kernel
def _linear(
    x, weight, out, bias, active, hidden, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    y, top, left = _multiply(
        x, weight, count, INPUTS, OUTPUTS, TRANSPOSED, PRECISION, ROWS, COLUMNS, PIECES, DEPTH
    )
    for i in tl.static_range(len(y)):
        _finish(y[i], out, bias, active, hidden, top, left + i * PIECES[0], count, OUTPUTS)


def gather_linear(
    stream: Tensor,
    places: Places,
    dense: Tensor,
    rstd: Tensor | None,
    eps: float,
    weight: Tensor,
    outputs: Outputs,
    tile: Tile,
) -> None:
    """`rows.gather` and then `linear`. The tile has no depth: it holds whole rows of the input."""
    _gather_linear[(cdiv(places.count, tile.rows),)](
        stream, dense, rstd, weight, *outputs, *places, eps, **_constants(weight, tile)
    )


@Kernel
def _gather_linear(
    stream, dense, rstd, weight, out, bias, active, hidden,
    samples, order, scale, tokens, length, count, eps,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    top, span = tl.program_id(0) * ROWS, tiles.span(0, DEPTH)
    where = samples, order, scale, tokens, length, count
    x = tiles.take_operand(
        stream, dense, rstd, top, where, eps, weight.dtype.element_ty,
        ROWS, INPUTS, DEPTH, rstd is not None,
    )  # fmt: skip
    for left in range(0, OUTPUTS, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)
        right = [_weights(weight, inputs, columns, INPUTS, OUTPUTS, TRANSPOSED) for inputs in span]
        y = tiles.dot_pieces(x, right, PRECISION)
        _finish(y, out, bias, active, hidden, top, left, count, OUTPUTS)


def linear_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normed: Tensor | None,
    rstd: Tensor | None,
    base: Tensor | None,
    out: Tensor,
    places: Places,
    tile: Tile,
) -> None:
    """`linear` and then `rows.scatter`. A norm needs a tile that holds whole rows of the output."""
    _linear_scatter[_grid(places.count, weight, tile)](
        x, weight, bias, normed, rstd, base, out, *places, **_constants(weight, tile)
    )


@Kernel
def _linear_scatter(
    x, weight, bias, normed, rstd, base, out, samples, order, scale, tokens, length, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PIECES: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    y, top, left = _multiply(
        x, weight, count, INPUTS, OUTPUTS, TRANSPOSED, PRECISION, ROWS, COLUMNS, PIECES, DEPTH
    )
    where = samples, order, scale, tokens, length, count
    tiles.finish_product(y, top, left, bias, normed, rstd, base, out, where, OUTPUTS, PIECES)
