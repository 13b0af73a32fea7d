"""A fused operator's backward in plain operators, for gradients of gradients and batched ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.attention import cosine, window_attention
from swinmesh.swin.fused.interface import Held, Job, Weights
from swinmesh.swin.gather import add, reorder, restore, take
from swinmesh.swin.geometry import Gather


class _Zeros(torch.autograd.Function):
    """Zeros that take the place of a tensor in the graph."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.new_zeros(x.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """`torch.func` needs this method, though there is nothing to save."""

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def differentiable_backward(
    job: Job, weights: Weights, held: Held, stand_in: Tensor, d_out: Tensor
) -> list[Tensor | None]:
    """The gradients of the input and of each weight, from a second forward pass."""
    out, leaves = _forward_again(job, weights, held, stand_in)
    inputs = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    grads = iter(torch.autograd.grad(out, inputs, d_out, create_graph=torch.is_grad_enabled()))
    return [next(grads) if leaf is not None and leaf.requires_grad else None for leaf in leaves]


@torch.enable_grad()
def _forward_again(
    job: Job, weights: Weights, held: Held, stand_in: Tensor
) -> tuple[Tensor, list[Any]]:
    # Through views, autograd stops here instead of going on into the operator that called us.
    leaves: list[Any] = [
        _Zeros.apply(stand_in),
        *(w if w is None else w.view_as(w) for w in weights),
    ]
    x, weights = leaves[0], Weights(*leaves[1:])
    order = None if job.order is None else Gather(job.order, job.order.argsort(), padded=False)
    blocks: Any = held
    # V1 gets its rows without their means, which its norm subtracts anyway.
    values = torch.cat([b[0] if job.post_norm else b[0] / b[1].view(-1, 1) for b in blocks])
    rows = reorder(take(x, job.kept), order)
    rows = rows.reshape(len(rows), -1, values.shape[1])
    with torch.autocast(x.device.type, job.dtype, enabled=job.dtype != weights.first.dtype):
        out = _branch(job, weights, rows + values.view_as(rows).to(x.dtype))
    if weights.second is not None:
        out = restore(out, order)
    if job.adds:
        out = add(x, out, job.kept)
    return out, leaves


def _branch(job: Job, weights: Weights, x: Tensor) -> Tensor:
    def norm(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[2:], weights.gain, weights.shift, job.eps)

    x = F.linear(x if job.post_norm else norm(x), weights.first)
    padding = None if job.windows is None else job.windows.padding
    x = reorder(x, padding)
    if weights.first_bias is not None:
        x = x + weights.first_bias.to(x.dtype)
    if weights.second is not None:
        if job.windows is None or weights.table is None:
            x = F.gelu(x)
        else:
            x = x if weights.scale is None else cosine(x, weights.scale)
            x = window_attention(x, weights.table, job.windows._replace(backend="matmul"), False)
        x = F.linear(restore(x, padding), weights.second, weights.second_bias)
    return norm(x).to(x.dtype) if job.post_norm and weights.gain is not None else x
