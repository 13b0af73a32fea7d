"""The forward pass of a whole attention branch in one kernel, for narrow stages.

A program takes one window through the norm, and then head by head through q, k, v, attention and
the projection. It writes what backward needs, but reads none of that back.
"""

# mypy: allow-untyped-defs
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from swinmesh.swin import geometry
from swinmesh.swin.fused.kernels import tiles
from swinmesh.swin.fused.kernels.launcher import Kernel
from swinmesh.swin.fused.kernels.options import Tile
from swinmesh.swin.fused.kernels.tiles import Places, cover
from swinmesh.swin.fused.kernels.weights import Layers


@lru_cache(maxsize=1024)
def _describe(first: torch.Size, bias: torch.Size, precision: str, tile: Tile) -> dict[str, Any]:
    (inner, width), (heads, area, _) = first, bias
    depth = inner // (3 * heads)
    return tile.launch | {
        "WIDTH": width,
        "HEADS": heads,
        "AREA": area,
        "DEPTH": depth,
        "SCALE": depth**-0.5,
        "PRECISION": precision,
        "PIECES": tiles.halves(width),
        "ROWS": tile.rows,
        "CHANNELS": cover(depth),
    }


def forward(
    x: Tensor,
    places: Places,
    normed: Tensor | None,
    rstd: Tensor | None,
    eps: float,
    layers: Layers,
    last_bias: Tensor | None,
    base: Tensor | None,
    out: Tensor,
    pre_norm: bool,
    tile: Tile,
    bias: Tensor,
    regions: Tensor | None,
    scale: Tensor | None,
    qkv: Tensor | None,
    mixed: Tensor | None,
) -> None:
    """As `mlp.forward`, for `attention.forward`'s bias, regions and scale.

    `qkv` and `mixed` get attention's input and output. The tile's rows hold a window.
    """
    shape = _describe(layers.first.shape, bias.shape, tiles.precision(layers.first.dtype), tile)
    bias = F.pad(bias.float(), (0, tile.rows - shape["AREA"]), value=-torch.inf)
    windows = 0 if regions is None else regions.shape[0]
    _forward[(places.count // shape["AREA"],)](
        x, normed, rstd, qkv, mixed, *layers, bias, regions, scale, last_bias, base, out,
        *places, eps, windows, geometry.MASKED, pre_norm, **shape,
    )  # fmt: skip


@triton.jit
def _project(
    x, first, first_bias, start, span,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Some columns of qkv, from `start` on."""
    w = tiles.load_pieces(first + start * WIDTH, 0, COLUMNS, span, COLUMNS, WIDTH)
    y = tiles.dot_pieces(x, tiles.transposed(w), PRECISION)
    return (y + tl.load(first_bias + start + tl.arange(0, COLUMNS))[None, :]).to(x[0].dtype)


@triton.jit
def _save(matrix, values, top, start, AREA: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr):
    if matrix is not None:
        rows, channels = (
            tl.arange(0, values.shape[0])[:, None],
            tl.arange(0, values.shape[1])[None, :],
        )
        at = matrix + (top.to(tl.int64) * WIDTH + start) + (rows * WIDTH + channels)
        tl.store(at, values, (rows < AREA) & (channels < DEPTH))


@triton.jit
def _unit(x):
    exact = x.to(tl.float32)
    return (exact * tl.rsqrt(tl.maximum(tl.sum(exact * exact, 1), 1e-24))[:, None]).to(x.dtype)


@Kernel
def _forward(
    stream, normed, rstd, qkv, mixed, first, first_bias, second, bias, regions, head_scales,
    last_bias, base, out, samples, order, scale, tokens, length, count, eps, windows, masked,
    NORM: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, AREA: tl.constexpr, DEPTH: tl.constexpr,
    SCALE: tl.constexpr, PRECISION: tl.constexpr, PIECES: tl.constexpr, ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = first.dtype.element_ty
    top, span, slots = tl.program_id(0) * AREA, tiles.span(0, PIECES), tl.arange(0, ROWS)
    where = samples, order, scale, tokens, length, top + AREA
    x = tiles.take_operand(stream, normed, rstd, top, where, eps, dtype, ROWS, WIDTH, PIECES, NORM)
    y = tiles.zeros(ROWS, span)
    for head in range(HEADS):
        start = 3 * head * DEPTH
        qk = _project(x, first, first_bias, start, span, 2 * DEPTH, WIDTH, PRECISION)
        v = _project(x, first, first_bias, start + 2 * DEPTH, span, DEPTH, WIDTH, PRECISION)
        _save(qkv, qk, top, start, AREA, 2 * DEPTH, 3 * HEADS * DEPTH)
        _save(qkv, v, top, start + 2 * DEPTH, AREA, DEPTH, 3 * HEADS * DEPTH)
        q, k = tiles.split(qk, DEPTH)
        if head_scales is not None:
            q, k = _unit(q), _unit(k)
        factor = SCALE if head_scales is None else tl.load(head_scales + head)
        position = tiles.load(bias + head * AREA * ROWS, 0, AREA, slots, ROWS, ROWS)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * factor + position
        if regions is not None:
            labels = tl.load(
                regions + tl.program_id(0) % windows * AREA + slots, slots < AREA, other=0
            )
            scores += tl.where(labels[:, None] == labels[None, :], 0.0, masked)
        weights = tl.exp2(scores * 1.44269504089 - (tl.max(scores, 1) * 1.44269504089)[:, None])
        attended = tl.dot(weights.to(dtype), v, input_precision=PRECISION)
        attended = (attended * (1 / tl.sum(weights, 1))[:, None]).to(dtype)
        _save(mixed, attended, top, head * DEPTH, AREA, DEPTH, HEADS * DEPTH)
        w = tiles.load_tall(
            second, span, WIDTH, head * DEPTH + tl.arange(0, CHANNELS), HEADS * DEPTH
        )
        y = tiles.dot_into(y, attended, tiles.transposed(w), PRECISION)
    tiles.finish_product(y, top, 0, last_bias, None, None, base, out, where, WIDTH, PIECES, NORM)
