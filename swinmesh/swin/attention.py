"""Window attention in the plain form: one function, with interchangeable back ends."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from swinmesh.swin.fused.attention_op import triton_attention
from swinmesh.swin.geometry import Windows
from swinmesh.swin.recompute import product

LEAST_NORM = 1e-12
"""The epsilon for normalising q and k in cosine attention."""
_SDPA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""The kernels that training uses. In inference torch may pick cuDNN, which plans for each shape."""
_LONGEST_AXIS = 2**16 - 1
"""CUDA's limit on a grid axis, which bounds the efficient kernel's batch and head counts."""


def resolve(backend: str, device: torch.device) -> str:
    """The back end for a pass that starts now."""
    if backend != "auto":
        return backend
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "matmul"  # which every runtime has
    # On a CPU, SDPA has no fused kernel that gives the bias a gradient.
    return "sdpa" if device.type == "cuda" or not torch.is_grad_enabled() else "matmul"


def position_bias(table: Tensor, windows: Windows) -> Tensor:
    """[offsets, heads] -> [heads, area, area]"""
    # Flattening first gives even a one-row table's gradient the strides that DDP expects.
    by_head = table.flatten().view(table.shape).t()
    return by_head.index_select(1, windows.offsets).view(-1, windows.area, windows.area)


def cosine(qkv: Tensor, scale: Tensor) -> Tensor:
    """Rescale q and k, so that attention's scores are their cosines times each head's `scale`."""
    q, k, v = qkv.unflatten(2, (scale.shape[0], 3, -1)).unbind(3)  # [B, slots, heads, d]
    exact = torch.promote_types(qkv.dtype, torch.float32)
    q, k = (F.normalize(x.to(exact), dim=-1, eps=LEAST_NORM) for x in (q, k))
    q = q * (scale.to(exact)[:, None] * int(q.shape[-1]) ** 0.5)
    return torch.stack([q.to(v.dtype), k.to(v.dtype), v], 3).flatten(2)


def attention_weights(qkv: Tensor, table: Tensor, windows: Windows) -> Tensor:
    """[B, windows, heads, area, area] The softmax weights of `window_attention`."""
    q, k, _, bias = _operands(qkv, position_bias(table, windows), windows)
    return _weights(q, k, bias)


def window_attention(qkv: Tensor, table: Tensor, windows: Windows, recompute: bool) -> Tensor:
    """[B, slots, heads * 3 * d] -> [B, slots, heads * d], with the head count of `table`.

    With `recompute`, `matmul` computes its weights again in backward, as fused kernels do.
    """
    bias = position_bias(table, windows)
    if windows.backend == "triton":
        return triton_attention(qkv, bias, windows.regions)
    q, k, v, bias = _operands(qkv, bias, windows)
    if windows.backend == "sdpa":
        out = _sdpa(q, k, v, bias)
    else:
        out = product(lambda p: p @ v, _weights, q, k, bias, recompute=recompute)
    return out.transpose(2, 3).flatten(3).flatten(1, 2)


def _operands(qkv: Tensor, bias: Tensor, windows: Windows) -> tuple[Tensor, ...]:
    """q, k and v as [B, windows, heads, area, d], and the bias with the mask."""
    by_window = qkv.unflatten(2, (bias.shape[0], 3, -1)).unflatten(1, (-1, windows.area))
    if windows.mask is not None:
        bias = bias + windows.mask[:, None].to(bias.dtype)  # [windows, heads, area, area]
    return *by_window.transpose(2, 3).unbind(4), bias.to(qkv.dtype)


def _weights(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    scores = q @ k.transpose(-2, -1) * int(q.shape[-1]) ** -0.5 + bias
    # Naming the dtype keeps autocast from widening the result.
    return scores.softmax(-1, dtype=scores.dtype)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    # SDPA has one batch axis and one head axis. Masked windows count as heads, so that the bias is
    # never expanded over the batch.
    axes = (1, 2) if bias.ndim == 4 else (0, 1)
    with sdpa_kernel(_SDPA_KERNELS) if q.is_cuda else nullcontext():
        out = _in_parts(
            q.flatten(*axes), k.flatten(*axes), v.flatten(*axes), bias.flatten(0, -3)[None]
        )
    return out.unflatten(axes[0], q.shape[axes[0] : axes[1] + 1])


def _in_parts(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """SDPA on [batch, heads, area, d], with at most `_LONGEST_AXIS` of either in one call."""
    for axis in (0, 1):
        if q.shape[axis] > _LONGEST_AXIS:
            parts = [x.split(_LONGEST_AXIS, axis) for x in (q, k, v)]
            biases = bias.split(_LONGEST_AXIS, 1) if axis else [bias] * len(parts[0])
            return torch.cat([_in_parts(*part) for part in zip(*parts, biases, strict=True)], axis)
    return F.scaled_dot_product_attention(q, k, v, bias)
