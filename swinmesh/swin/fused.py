"""The Triton kernels as one differentiable operator, opaque to compile, recompute and tracers."""

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from swinmesh.errors import UserError
from swinmesh.swin import geometry

LARGEST_AREA = 256
LARGEST_DEPTH = 64
PROGRAMS = 1024
"""Several for each multiprocessor, yet few enough that their bias gradients are cheap to sum."""


def constants(heads: int, area: int, depth: int, windows: int, tf32: bool) -> dict[str, Any]:
    """What both kernels are built for. `windows` is 0 if there is no mask."""
    keys, channels = (max(16, 1 << (size - 1).bit_length()) for size in (area, depth))
    return {
        "HEADS": heads,
        "AREA": area,
        "DEPTH": depth,
        "SCALE": depth**-0.5,
        "WINDOWS": windows,
        "ROWS": keys if keys <= 64 else 16,
        "KEYS": keys,
        "CHANNELS": channels,
        "PRECISION": "tf32" if tf32 else "ieee",
        "num_warps": 4 if keys <= 64 else 8,
        "num_stages": 2 if keys <= 64 else 1,
    }


def lacks(device: torch.device, dtype: torch.dtype, area: int, depth: int) -> str | None:
    """What the kernels need and would not get from such an input; None if they can take it."""
    if find_spec("triton") is None:
        return "Triton, which comes with torch's CUDA builds for Linux"
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"a CUDA device, not {device.type}"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"fp32, bf16 or fp16, not {dtype}"
    if area > LARGEST_AREA or depth > LARGEST_DEPTH:
        return (
            f"at most {LARGEST_AREA} tokens in a window and {LARGEST_DEPTH} channels in a head, "
            f"not {area} and {depth}"
        )
    return None


def _launch_plan(
    qkv: Tensor, bias: Tensor, regions: Tensor | None
) -> tuple[ModuleType, int, dict[str, Any]]:
    """The kernels, the number of runs that the windows are cut into, and the other arguments."""
    heads, area, _ = bias.shape
    depth = qkv.shape[2] // (3 * heads)
    if need := lacks(qkv.device, qkv.dtype, area, depth):
        raise UserError(f"model.attention=triton needs {need}. Use model.attention=auto.")
    total = qkv.shape[0] * qkv.shape[1] // area
    run = max(1, -(-total * heads // PROGRAMS))
    tf32 = qkv.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    arguments = constants(heads, area, depth, 0 if regions is None else len(regions), tf32)
    arguments |= {"total": total, "run": run, "masked": geometry.MASKED}
    return import_module("swinmesh.swin.kernels"), -(-total // run), arguments


@torch.library.custom_op("swinmesh::window_attention", mutates_args=())
def fused_attention(qkv: Tensor, bias: Tensor, regions: Tensor | None) -> Tensor:
    """[B, slots, heads * 3 * d] -> [B, slots, heads * d], for a bias of [heads, area, area]."""
    kernels, runs, arguments = _launch_plan(qkv, bias, regions)
    out = _output(qkv, bias, regions)
    grid = (len(bias), runs, -(-arguments["AREA"] // arguments["ROWS"]))
    with torch.cuda.device_of(qkv):
        kernels.forward[grid](qkv.contiguous(), bias.contiguous(), regions, out, **arguments)
    return out


@torch.library.custom_op("swinmesh::window_attention_backward", mutates_args=())
def _gradients(
    d_out: Tensor, qkv: Tensor, bias: Tensor, regions: Tensor | None
) -> tuple[Tensor, Tensor]:
    kernels, runs, arguments = _launch_plan(qkv, bias, regions)
    d_qkv = qkv.new_empty(qkv.shape)
    d_bias = bias.new_zeros(runs, *bias.shape, dtype=torch.float32)
    inputs = qkv.contiguous(), bias.contiguous(), regions, d_out.contiguous()
    with torch.cuda.device_of(qkv):
        kernels.backward[len(bias), runs](*inputs, d_qkv, d_bias, **arguments)
    return d_qkv, d_bias.sum(0).to(bias.dtype)


def _output(qkv: Tensor, bias: Tensor, regions: Tensor | None) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)


fused_attention.register_fake(_output)
_gradients.register_fake(
    lambda d_out, qkv, bias, regions: (qkv.new_empty(qkv.shape), bias.new_empty(bias.shape))
)
fused_attention.register_autograd(
    lambda ctx, d_out: (*_gradients(d_out, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
