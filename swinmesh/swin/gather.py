"""Moving tokens and samples with gathers alone, forward and backward.

Autograd's own backward of a gather is a scatter into zeros. Ours read each element at most once,
so their backward is the inverse gather: one pass, no atomics, and fusable under compile.
"""

from typing import Any

import torch
from torch import Tensor

from swinmesh.swin.drop_path import Kept
from swinmesh.swin.geometry import Gather


def select(x: Tensor, samples: Tensor | None, tokens: Tensor | None) -> Tensor:
    """`x[samples][:, tokens]` as one copy of whole rows; None takes all, in order."""
    if tokens is None:
        return x if samples is None else x.index_select(0, samples)
    if samples is None:
        samples = torch.arange(x.shape[0], device=x.device)
    rows = torch.add(tokens, samples[:, None], alpha=x.shape[1])
    return x.flatten(0, 1).index_select(0, rows.flatten()).view(*rows.shape, x.shape[2])


def _add(x: Tensor, y: Tensor, scale: Tensor | None) -> Tensor:
    return x + y if scale is None else torch.addcmul(x, y, scale.to(x.dtype))


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return select(x, None, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return select(grad, None, *ctx.saved_tensors), None, None


class _Fork(torch.autograd.Function):
    """Returns the stream too, so that backward adds the branch's gradient to it in one pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *indices: Tensor | None) -> tuple[Tensor, Tensor]:
        samples, order, slots, inverse, present = indices
        ctx.save_for_backward(slots, inverse, present)
        return x.view_as(x), select(x, samples, order)

    @staticmethod
    def backward(ctx: Any, stream: Tensor, branch: Tensor) -> tuple[Tensor | None, ...]:
        slots, inverse, present = ctx.saved_tensors
        return _add(stream, select(branch, slots, inverse), present), None, None, None, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, *indices: Tensor | None) -> Tensor:
        samples, order, slots, inverse, scale = indices
        ctx.save_for_backward(samples, order, scale)
        return _add(x, select(y, slots, inverse), scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        samples, order, scale = ctx.saved_tensors
        branch = select(grad, samples, order)
        if scale is not None:
            # `branch` is a copy, because a join that gathers nothing does not come here.
            branch.mul_(select(scale, samples, None).to(grad.dtype))
        return grad, branch, None, None, None, None, None


def reorder(x: Tensor, gather: Gather, filler: Tensor | None = None) -> Tensor:
    """Gather the tokens of `x`. Empty slots, if it has any, get `filler` [channels], or zeros."""
    if gather.order.shape[0] == x.shape[1]:
        return _Reorder.apply(x, *gather)
    filler = x.new_zeros(x.shape[2]) if filler is None else filler.to(x.dtype)
    return select(torch.cat([x, filler.expand(x.shape[0], 1, -1)], 1), None, gather.order)


def fork(x: Tensor, kept: Kept, shift: Gather | None) -> tuple[Tensor, Tensor]:
    """The stream, and a branch's input: the kept samples, with their tokens in shifted order."""
    if kept.samples is None and shift is None:
        return x, x
    if kept.samples is not None and torch.compiler.is_compiling():
        torch._check(kept.samples.shape[0] >= 2)
        torch._check(kept.samples.shape[0] <= x.shape[0])
    order, inverse = shift or (None, None)
    return _Fork.apply(x, kept.samples, order, kept.slots, inverse, kept.present)


def join(x: Tensor, y: Tensor, kept: Kept, shift: Gather | None) -> Tensor:
    """Add the branch's output `y` to the stream, at the places that `fork` took its input from."""
    if kept.samples is None and shift is None:
        return _add(x, y, kept.scale)
    order, inverse = shift or (None, None)
    return _Join.apply(x, y, kept.samples, order, kept.slots, inverse, kept.scale)
