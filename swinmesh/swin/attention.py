"""Window attention: one function, with interchangeable back ends."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.fused import fused_attention
from swinmesh.swin.geometry import Windows
from swinmesh.swin.recompute import chain


def resolve(backend: str, device: torch.device) -> str:
    if backend != "auto":
        return backend
    return "sdpa" if device.type == "cuda" else "matmul"


def window_attention(
    qkv: Tensor, table: Tensor, windows: Windows, backend: str, redo: bool
) -> Tensor:
    """[B, slots, heads * 3 * d] -> [B, slots, heads * d], with the head count of `table`.

    With `redo`, no back end holds the attention matrix for backward, except SDPA on a CPU.
    """
    heads, area = table.shape[1], windows.area
    bias = table.t().index_select(1, windows.offsets).view(heads, area, area)
    backend = resolve(backend, qkv.device)
    if backend == "triton":
        return fused_attention(qkv, bias, windows.regions)
    if torch.compiler.is_dynamo_compiling():
        # This view makes Inductor build the bias once, instead of reading the table for each score.
        bias = bias.as_strided(bias.shape, bias.stride())
    if windows.mask is not None:
        bias = bias + windows.mask[:, None].to(bias.dtype)  # [windows, heads, area, area]
    if backend == "sdpa":
        return _sdpa(qkv, bias.to(qkv.dtype))
    return _matmul(qkv, bias.to(qkv.dtype), redo)


def _weights(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    scores = torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5)
    # Naming the dtype keeps autocast from widening the result.
    return scores.softmax(-1, dtype=scores.dtype)


def _matmul(qkv: Tensor, bias: Tensor, redo: bool) -> Tensor:
    batch, slots, channels = qkv.shape
    heads, area = bias.shape[-3:-1]
    parts = qkv.view(batch, slots // area, area, heads, 3, channels // (3 * heads)).unbind(4)
    q, k, v = (part.transpose(2, 3).contiguous() for part in parts)  # [B, windows, heads, area, d]
    out = chain(lambda weights: weights @ v, _weights, q, k, bias, redo=redo)
    return out.transpose(2, 3).reshape(batch, slots, channels // 3)


def _sdpa(qkv: Tensor, bias: Tensor) -> Tensor:
    # SDPA has one batch axis and one head axis. Masked windows count as heads, so that the bias is
    # never expanded over the batch; their slots are interleaved, which makes that a view.
    batch, slots, channels = qkv.shape
    area, depth = bias.shape[-1], channels // (3 * bias.shape[-3])
    bias = bias.reshape(1, -1, area, area)
    parts = qkv.view(-1, area, bias.shape[1], 3, depth).unbind(3)
    q, k, v = (part.transpose(1, 2) for part in parts)
    out = F.scaled_dot_product_attention(q, k, v, attn_mask=bias)
    return out.transpose(1, 2).reshape(batch, slots, channels // 3)
