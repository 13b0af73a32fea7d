"""A fused operator's backward in differentiable operators, for gradients of gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.attention import window_attention
from swinmesh.swin.fused.interface import Held, Job, Weights
from swinmesh.swin.gather import add, reorder, restore, take
from swinmesh.swin.geometry import Gather


class _Zeros(torch.autograd.Function):
    """Zeros that take the place of a tensor in the graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_zeros(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def differentiable_backward(
    job: Job, weights: Weights, held: Held, stand_in: Tensor, d_out: Tensor
) -> list[Tensor | None]:
    """The gradients of the input and of each weight, from a second forward pass."""
    # Through views, autograd stops here instead of going on into the operator that called us.
    leaves: list[Any] = [
        _Zeros.apply(stand_in),
        *(w if w is None else w.view_as(w) for w in weights),
    ]
    x, weights = leaves[0], Weights(*leaves[1:])
    order = None if job.order is None else Gather(job.order, job.order.argsort(), padded=False)
    blocks: Any = held
    # The input's rows minus their means. The norm subtracts the means, so its result is the same.
    centred = torch.cat([normed / rstd.view(-1, 1) for normed, rstd, *_ in blocks])
    rows = take(x, job.kept, order)
    rows = rows.reshape(len(rows), -1, centred.shape[1])
    with torch.autocast(x.device.type, job.dtype, enabled=job.dtype != weights.first.dtype):
        out = _branch(job, weights, rows + centred.view_as(rows).to(x.dtype))
    if job.adds:
        out = add(x, out, job.kept, order)
    inputs = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    grads = iter(torch.autograd.grad(out, inputs, d_out, create_graph=True))
    return [next(grads) if leaf is not None and leaf.requires_grad else None for leaf in leaves]


def _branch(job: Job, weights: Weights, x: Tensor) -> Tensor:
    padding = None if job.windows is None else job.windows.padding
    x = reorder(F.layer_norm(x, x.shape[2:], weights.gain, weights.shift, job.eps), padding)
    x = F.linear(x, weights.first, weights.first_bias)
    if weights.second is None:
        return x
    if job.windows is None or weights.table is None:
        x = F.gelu(x)
    else:
        x = window_attention(x, weights.table, job.windows._replace(backend="matmul"), False)
    return F.linear(restore(x, padding), weights.second, weights.second_bias)
