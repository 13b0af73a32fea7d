"""A backward pass in segments, which stop at the inputs of given layers.

A cut could be just `x.detach().requires_grad_()` and a later `x.backward(gradient)`. But that holds
`x` and its gradient until backward ends, while these two functions let autograd free both.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _Stop(torch.autograd.Function):
    """The identity on a detached `x`, whose backward puts the gradient into a list.

    `anchor` is an empty leaf, which is only there so that the output requires a gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, handover: list[Tensor]) -> Tensor:
        ctx.handover = handover
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.handover.append(gradient)
        return None, None, None


class _Resume(torch.autograd.Function):
    """An empty tensor, whose backward takes the gradient of `x` out of that list."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, handover: list[Tensor]) -> Tensor:
        ctx.handover = handover
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.handover.pop(), None


class Segments:
    """The loss's own backward stops at the last cut, and each `resume` runs to the one before."""

    def __init__(self) -> None:
        self._roots: list[Tensor] = []

    @contextmanager
    def cutting_before(self, layers: Sequence[nn.Module]) -> Iterator[None]:
        """Run the forward pass inside this."""
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._cut))
            yield

    def _cut(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        x, *others = inputs
        handover: list[Tensor] = []
        self._roots.append(_Resume.apply(x, handover))
        return _Stop.apply(x.detach(), x.new_empty(0, requires_grad=True), handover), *others

    def resume(self) -> None:
        root = self._roots.pop()
        root.backward(torch.empty_like(root))
