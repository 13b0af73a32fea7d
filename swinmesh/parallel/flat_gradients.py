"""Gradients in one fixed buffer, which one all-reduce covers."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from swinmesh.errors import UserError, first_few

_ALIGNMENT = 64
"""In elements. Each gradient starts at a multiple of it, as vectorised kernels need."""


class FlatGradients:
    """Like DDP, it averages gradients over `group`, which is None for a single rank."""

    def __init__(self, module: nn.Module, group: dist.ProcessGroup | None) -> None:
        self.weights: list[Tensor] = [w for w in module.parameters() if w.requires_grad]
        self._frozen = {n: w for n, w in module.named_parameters() if not w.requires_grad}
        self._group, self._ranks = group, 1 if group is None else group.size()
        sizes = [-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in self.weights]
        self.buffer = self.weights[0].new_zeros(sum(sizes))
        self.views = [
            part[: weight.numel()].view_as(weight)
            for part, weight in zip(self.buffer.split(sizes), self.weights, strict=True)
        ]

    def add(self, grads: list[Tensor]) -> None:
        """Add this rank's share, one tensor for each of `weights`."""
        torch._foreach_add_(self.views, grads, alpha=1 / self._ranks)

    def all_reduce(self) -> None:
        if self._group is not None:
            dist.all_reduce(self.buffer, group=self._group)

    def average_own(self) -> None:
        """Replace the weights' own gradients by their means, with the same one all-reduce."""
        if unfrozen := [n for n, weight in self._frozen.items() if weight.grad is not None]:
            raise UserError(
                f"{first_few(unfrozen, 3)} began to train after the first step, and their "
                "gradients would not be averaged over the ranks. Let them train from the start."
            )
        self.buffer.zero_()
        for weight, view in zip(self.weights, self.views, strict=True):
            if weight.grad is not None:
                weight.grad = view.add_(weight.grad, alpha=1 / self._ranks)
        self.all_reduce()
