"""Matrix products that also do the elementwise work before and after them."""

# mypy: allow-untyped-defs
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from swinmesh.swin.fused.kernels import tiles
from swinmesh.swin.fused.kernels.launcher import Kernel
from swinmesh.swin.fused.kernels.tiles import Places, cdiv, cover

WIDEST_ROW = 256
"""The most channels that a product's tile takes at once, as a norm inside it needs."""


class Outputs(NamedTuple):
    """What becomes of a product, y. Each of these may be None."""

    out: Tensor | None
    """Gets y + `bias`; or, if `hidden` is given, y times GELU's slope at `hidden`."""
    bias: Tensor | None = None
    active: Tensor | None = None
    """Gets the GELU of y + `bias`, or of `hidden`."""
    hidden: Tensor | None = None


def _constants(tiling: Callable[..., dict[str, int]], weight: Tensor) -> dict[str, Any]:
    """Describe the right operand, which is [INPUTS, OUTPUTS] and may be a transposed view."""
    dtype = weight.dtype
    return _describe(tiling, weight.shape, dtype, weight.is_contiguous(), tiles.precision(dtype))


@lru_cache(maxsize=1024)
def _describe(
    tiling: Callable[..., dict[str, int]],
    shape: tuple[int, int],
    dtype: torch.dtype,
    contiguous: bool,
    precision: str,
) -> dict[str, Any]:
    matrix = {"INPUTS": shape[0], "OUTPUTS": shape[1], "TRANSPOSED": not contiguous}
    return matrix | {"PRECISION": precision} | tiling(*shape, dtype.itemsize)


def _side(size: int, largest: int) -> int:
    """The largest tile side, down to half of `largest`, that leaves no partial tile."""
    return min(cover(size), largest // 2 if size % largest else largest)


# These tilings fit the registers and the 99 KiB of shared memory of the smallest card.


def _square_tiles(inputs: int, outputs: int, itemsize: int) -> dict[str, int]:
    rows = 256 // itemsize
    columns = cover(outputs) if outputs <= rows else _side(outputs, rows)
    sides = {"ROWS": rows, "COLUMNS": columns, "DEPTH": _side(inputs, rows // 2)}
    return sides | {"num_warps": 8 if columns >= 64 else 4, "num_stages": 3}


def _whole_output_rows(inputs: int, outputs: int, itemsize: int) -> dict[str, int]:
    rows, columns = 128 // itemsize, cover(outputs)
    sides = {"ROWS": rows, "COLUMNS": columns, "DEPTH": rows // 2}
    return sides | {"num_warps": 8 if columns >= 128 else 4, "num_stages": 3} | tiles.ALL_REGISTERS


def _whole_input_rows(inputs: int, outputs: int, itemsize: int) -> dict[str, int]:
    depth = cover(inputs)
    rows = min(128, 32768 // (depth * itemsize))
    columns = min(cover(outputs), 64, max(16, 16384 // (depth * itemsize)))
    return {"ROWS": rows, "COLUMNS": columns, "DEPTH": depth, "num_warps": 8, "num_stages": 2}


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
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """This program's tile of x @ weight. Neighbouring programs share their rows, through L2."""
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    top = tl.program_id(0) // across * ROWS
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        left = tiles.load(x, top, count, inputs, ROWS, INPUTS)
        right = _weights(weight, inputs, columns, INPUTS, OUTPUTS, TRANSPOSED)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total, top, columns


@triton.jit
def _finish(y, out, bias, active, hidden, top, count, columns, WIDTH: tl.constexpr):
    """See `Outputs`."""
    if hidden is None:
        if bias is not None:
            y += tiles.load_vector(bias, columns, WIDTH)[None, :]
        value, _ = tiles.gelu(y)
    else:
        before = tiles.load(hidden, top, count, columns, y.shape[0], WIDTH)
        value, slope = tiles.gelu(before.to(tl.float32))
        y *= slope
    if out is not None:
        tiles.store(out, y, top, count, columns, WIDTH)
    if active is not None:
        tiles.store(active, value, top, count, columns, WIDTH)


def _grid(count: int, constants: dict[str, Any]) -> tuple[int]:
    return (cdiv(count, constants["ROWS"]) * cdiv(constants["OUTPUTS"], constants["COLUMNS"]),)


def linear(x: Tensor, weight: Tensor, outputs: Outputs) -> None:
    """x @ weight"""
    constants, count = _constants(_square_tiles, weight), x.shape[0]
    _linear[_grid(count, constants)](x, weight, *outputs, count, **constants)


@Kernel
def _linear(
    x, weight, out, bias, active, hidden, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    y, top, columns = _multiply(
        x, weight, count, INPUTS, OUTPUTS, TRANSPOSED, PRECISION, ROWS, COLUMNS, DEPTH
    )
    if active is None and hidden is None:
        _finish(y, out, bias, active, hidden, top, count, columns, OUTPUTS)
    else:
        # GELU on a whole tile would not fit in the registers.
        left, right = tl.split(tl.permute(tl.reshape(y, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        half = tl.program_id(0) % tl.cdiv(OUTPUTS, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS // 2)
        _finish(left, out, bias, active, hidden, top, count, half, OUTPUTS)
        _finish(right, out, bias, active, hidden, top, count, half + COLUMNS // 2, OUTPUTS)


def gather_linear(
    stream: Tensor,
    places: Places,
    dense: Tensor,
    rstd: Tensor | None,
    eps: float,
    weight: Tensor,
    outputs: Outputs,
) -> None:
    """`rows.gather` and then `linear`, for rows of at most WIDEST_ROW channels."""
    constants = _constants(_whole_input_rows, weight)
    _gather_linear[(cdiv(places.count, constants["ROWS"]),)](
        stream, dense, rstd, weight, *outputs, *places, eps, **constants
    )


@Kernel
def _gather_linear(
    stream, dense, rstd, weight, out, bias, active, hidden,
    samples, order, scale, tokens, length, count, eps,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    top, inputs = tl.program_id(0) * ROWS, tl.arange(0, DEPTH)
    x = tiles.take_rows(
        stream, dense, rstd, top, inputs, samples, order, scale, tokens, length, count, eps,
        ROWS, INPUTS, 1, rstd is not None,
    ).to(weight.dtype.element_ty)  # fmt: skip
    for start in range(0, OUTPUTS, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        right = _weights(weight, inputs, columns, INPUTS, OUTPUTS, TRANSPOSED)
        y = tl.dot(x, right, input_precision=PRECISION)
        _finish(y, out, bias, active, hidden, top, count, columns, OUTPUTS)


def linear_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normed: Tensor | None,
    rstd: Tensor | None,
    base: Tensor | None,
    out: Tensor,
    places: Places,
) -> None:
    """`linear` and then `rows.scatter`. A norm needs rows of at most WIDEST_ROW channels."""
    constants = _constants(_square_tiles if normed is None else _whole_output_rows, weight)
    _linear_scatter[_grid(places.count, constants)](
        x, weight, bias, normed, rstd, base, out, *places, **constants
    )


@Kernel
def _linear_scatter(
    x, weight, bias, normed, rstd, base, out, samples, order, scale, tokens, length, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    y, top, columns = _multiply(
        x, weight, count, INPUTS, OUTPUTS, TRANSPOSED, PRECISION, ROWS, COLUMNS, DEPTH
    )
    tiles.finish_rows(
        y, top, columns, bias, normed, rstd, base, out,
        samples, order, scale, tokens, length, count, OUTPUTS, 1,
    )  # fmt: skip
