"""Window attention: one function, with interchangeable back ends."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.geometry import Windows


def window_attention(qkv: Tensor, table: Tensor, windows: Windows, backend: str) -> Tensor:
    """[B, slots, heads * 3 * d] -> [B, slots, heads * d], with the head count of `table`."""
    batch, slots, _ = qkv.shape
    heads, area = table.shape[1], windows.area
    qkv = qkv.view(batch, windows.number, area, heads, 3, -1)
    bias = table.t().index_select(1, windows.offsets).view(1, heads, area, area)
    if windows.mask is not None:
        bias = bias + windows.mask[:, None].to(bias.dtype)  # [windows, heads, area, area]
    if backend == "auto":
        backend = "sdpa" if qkv.is_cuda else "matmul"
    attend = _sdpa if backend == "sdpa" else _matmul
    out = attend(qkv.permute(4, 0, 1, 3, 2, 5), bias.to(qkv.dtype))  # [B, windows, heads, area, d]
    return out.transpose(2, 3).reshape(batch, slots, -1)


def _matmul(qkv: Tensor, bias: Tensor) -> Tensor:
    q, k, v = qkv.contiguous().unbind()
    scores = torch.add(bias, q @ k.mT, alpha=q.shape[-1] ** -0.5)
    return scores.softmax(-1, dtype=scores.dtype) @ v


def _sdpa(qkv: Tensor, bias: Tensor) -> Tensor:
    # SDPA has one batch axis and one head axis. Windows that differ in their mask count as heads,
    # so that the bias is never expanded over the batch.
    bias = bias.flatten(0, 1)[None].contiguous()
    q, k, v = qkv.reshape(3, -1, bias.shape[1], *qkv.shape[-2:]).unbind()
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias).reshape(qkv.shape[1:])
