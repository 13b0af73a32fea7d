"""The attention kernels alone, as a custom operator for the plain form, and their limits."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from swinmesh.errors import UserError

_INSTALLED = find_spec("triton") is not None
LARGEST_AREA = 256
LARGEST_DEPTH = 64


def has_triton(device: torch.device) -> bool:
    """Whether Triton runs kernels for this device, on it or in its interpreter."""
    return _INSTALLED and (device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")


def lacks(device: torch.device, dtype: torch.dtype, area: int, depth: int) -> str | None:
    """What the kernels need and would not get from such an input; None if they can take it."""
    if not _INSTALLED:
        return "Triton, which comes with torch's CUDA builds for Linux"
    if not has_triton(device):
        return f"a CUDA device, not {device.type}"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"fp32, bf16 or fp16, not {dtype}"
    if area > LARGEST_AREA or depth > LARGEST_DEPTH:
        return (
            f"at most {LARGEST_AREA} tokens in a window and {LARGEST_DEPTH} channels in a head, "
            f"not {area} and {depth}"
        )
    return None


def _tiles(qkv: Tensor, bias: Tensor) -> Any:
    from swinmesh.swin.fused.kernels import attention, options

    heads, area, _ = bias.shape
    depth = qkv.shape[2] // (3 * heads)
    return attention.tiles(area, depth, qkv.dtype, False, options.card(qkv.device))


@torch.library.custom_op("swinmesh::window_attention", mutates_args=())
def triton_attention(qkv: Tensor, bias: Tensor, regions: Tensor | None) -> Tensor:
    """[B, slots, heads * 3 * d] -> [B, slots, heads * d], for a bias of [heads, area, area]."""
    heads, area, _ = bias.shape
    if need := lacks(qkv.device, qkv.dtype, area, qkv.shape[2] // (3 * heads)):
        raise UserError(f"model.attention=triton needs {need}. Use model.attention=auto.")
    from swinmesh.swin.fused.kernels import attention

    (tile, *_), _ = _tiles(qkv, bias)
    with torch.cuda.device_of(qkv):
        return attention.forward(qkv.contiguous(), bias.contiguous(), regions, None, tile, False)[0]


@torch.library.custom_op("swinmesh::window_attention_backward", mutates_args=())
def _gradients(
    d_out: Tensor, qkv: Tensor, bias: Tensor, regions: Tensor | None
) -> tuple[Tensor, Tensor]:
    from swinmesh.swin.fused.kernels import attention

    _, (tile, *_) = _tiles(qkv, bias)
    inputs = d_out.contiguous(), qkv.contiguous(), None, None, bias.contiguous(), regions
    with torch.cuda.device_of(qkv):
        d_qkv, d_bias, _, _ = attention.backward(*inputs, None, tile)
    return d_qkv, d_bias.sum(0).to(bias.dtype)


def _output(qkv: Tensor, bias: Tensor, regions: Tensor | None) -> Tensor:
    return qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)


triton_attention.register_fake(_output)
_gradients.register_fake(
    lambda d_out, qkv, bias, regions: (qkv.new_empty(qkv.shape), bias.new_empty(bias.shape))
)
triton_attention.register_autograd(
    lambda ctx, d_out: (*_gradients(d_out, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
