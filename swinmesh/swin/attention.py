"""Window attention: one function, with interchangeable back ends."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from swinmesh.swin.fused import fused_attention
from swinmesh.swin.geometry import Windows
from swinmesh.swin.recompute import recomputed


def resolve(backend: str, device: torch.device) -> str:
    """The back end for a pass that starts now."""
    if backend != "auto":
        return backend
    if torch.compiler.is_exporting():
        return "matmul"  # which every runtime has
    # On a CPU, SDPA has no fused kernel that gives the bias a gradient.
    return "sdpa" if device.type == "cuda" or not torch.is_grad_enabled() else "matmul"


def window_attention(qkv: Tensor, table: Tensor, windows: Windows, redo: bool) -> Tensor:
    """[B, slots, heads * 3 * d] -> [B, slots, heads * d], with the head count of `table`.

    With `redo`, `matmul` recomputes one of its two products in backward, as fused kernels do.
    """
    heads, area = table.shape[1], windows.area
    if len(table) == 1:
        # Without this view, the gradient of a lone row has strides that DDP warns of.
        table = table.flatten()[None]
    bias = table.t().index_select(1, windows.offsets).view(heads, area, area)
    if windows.backend == "triton":
        return fused_attention(qkv, bias, windows.regions)
    if torch.compiler.is_dynamo_compiling():
        # This view makes Inductor build the bias once, instead of reading the table for each score.
        bias = bias.as_strided(bias.shape, bias.stride())
    if windows.mask is not None:
        bias = bias + windows.mask[:, None].to(bias.dtype)  # [windows, heads, area, area]
    if windows.backend == "sdpa":
        return _sdpa(qkv, bias.to(qkv.dtype))
    return _matmul(qkv, bias.to(qkv.dtype), redo)


def _weights(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
    scores = torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5)
    # Naming the dtype keeps autocast from widening the result.
    return scores.softmax(-1, dtype=scores.dtype)


class _Attend(torch.autograd.Function):
    """Eager attention that holds only q, k and v, and needs no pass to stack or scale."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor) -> Tensor:
        q, k, v = qkv = qkv.permute(4, 0, 1, 3, 2, 5).contiguous()
        ctx.save_for_backward(qkv, bias)
        return _weights(q, k, bias) @ v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        qkv, bias = ctx.saved_tensors
        d_qkv, scale = torch.empty_like(qkv), qkv.shape[-1] ** -0.5
        (q, k, v), (d_q, d_k, d_v) = qkv.flatten(1, 3), d_qkv.flatten(1, 3)
        unfolded = _weights(qkv[0], qkv[1], bias)
        weights, d_out = unfolded.flatten(0, 2), d_out.flatten(0, 2)
        torch.bmm(weights.mT, d_out, out=d_v)
        d_scores = torch._softmax_backward_data(torch.bmm(d_out, v.mT), weights, -1, weights.dtype)
        torch.baddbmm(d_q, d_scores, k, beta=0, alpha=scale, out=d_q)
        torch.baddbmm(d_k, d_scores.mT, q, beta=0, alpha=scale, out=d_k)
        return d_qkv.permute(1, 2, 4, 3, 0, 5), d_scores.view_as(unfolded).sum_to_size(bias.shape)


def _joined(heads: Tensor) -> Tensor:
    """[B, windows, heads, area, d] -> [B, slots, heads * d]"""
    return heads.transpose(2, 3).flatten(3).flatten(1, 2)


def _matmul(qkv: Tensor, bias: Tensor, redo: bool) -> Tensor:
    batch, slots, channels = qkv.shape
    heads, area = bias.shape[-3:-1]
    depth = channels // (3 * heads)
    qkv = qkv.view(batch, slots // area, area, heads, 3, depth)
    if redo and not torch.compiler.is_compiling():
        return _joined(_Attend.apply(qkv, bias))
    q, k, v = (part.transpose(2, 3).contiguous() for part in qkv.unbind(4))
    if not redo:
        return _joined(_weights(q, k, bias) @ v)
    if area > 2 * depth:
        return _joined(recomputed(_weights, q, k, bias) @ v)
    # Small weights take little more room than the output, which is recomputed without a softmax.
    return recomputed(lambda weights, v: _joined(weights @ v), _weights(q, k, bias), v)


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
