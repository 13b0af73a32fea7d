"""One optimizer step on one global batch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from swinmesh.engine.precision import Guard, Precision
from swinmesh.engine.settings import TrainSettings
from swinmesh.parallel.model import ParallelModel
from swinmesh.parallel.sbp import local, whole_norms
from swinmesh.swin import drop_path


class Outcome(NamedTuple):
    """Reading one of the tensors waits for the device."""

    loss: Tensor
    """This rank's part of the global batch's mean loss; the parts add up."""
    grad_norm: Tensor
    """Of the global batch's gradient, before clipping."""
    lr: float


def pad(batch: Tensor, count: int) -> Tensor:
    """Extend a batch to `count` samples with zeros."""
    if len(batch) == count:
        return batch
    return torch.cat([batch, batch.new_zeros(count - len(batch), *batch.shape[1:])])


class TrainStep:
    """`shares` are the positions in the global batch of each rank of this rank's tp group."""

    def __init__(
        self,
        model: ParallelModel,
        optimizer: Optimizer,
        settings: TrainSettings,
        precision: Precision,
        shares: list[range],
        seed: int,
    ) -> None:
        self.model, self.optimizer, self.settings = model, optimizer, settings
        self.precision, self.shares, self.seed = precision, shares, seed
        self.guard = Guard(precision)
        self._pass_size = model.layout.pass_size(settings.batch_size, settings.micro_batch_size)

    def __call__(self, step: int, lr: float, images: Tensor, targets: Tensor) -> Outcome:
        """Train on this rank's share of the batch of `step`, counted from 0."""
        loss = self.backward(step, images, targets)
        grad_norm = self.clip()
        self.update(lr, skip=~grad_norm.isfinite())
        self.model.zero_grad()
        return Outcome(loss, grad_norm, lr)

    def backward(self, step: int, images: Tensor, targets: Tensor) -> Tensor:
        """Leave the gradient of the global batch's mean loss, times the loss scale."""
        losses = []
        for inputs, wanted, keep, last in self._passes(step, images, targets):
            with self.model.accumulating(more_to_come=not last):
                with self.precision.autocast():
                    logits = self.model(inputs, keep)
                loss = F.cross_entropy(logits.to(wanted.dtype), wanted, reduction="sum")
                loss = loss / self.settings.batch_size
                losses.append(loss.detach())
                # The dp axis averages, which dp undoes. 0 x loss is NaN if the loss is not
                # finite, and so carries that news to every rank inside the gradients.
                loss.backward(self.guard.scale * self.model.layout.dp + 0 * losses[-1])
        self.model.finish_gradients()
        return torch.stack(losses).sum()

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Unscale and clip the gradients in one pass; return their norm before clipping."""
        whole = [p.grad for p in self.model.parameters.values() if p.grad is not None]
        grads = [local(grad) for grad in whole]
        norm = whole_norms(grads, like=whole).norm() / self.guard.scale
        limit = self.settings.clip_grad
        if limit or self.precision.name == "fp16":
            factor = (limit / (norm + 1e-6)).clamp(max=1) if limit else 1
            torch._foreach_mul_(grads, factor / self.guard.scale)
        return norm

    def update(self, lr: float, skip: Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        if isinstance(self.optimizer, torch.optim.Adam) and self.optimizer.defaults["fused"]:
            # The fused kernel reads the flag on the device, so the host need not wait for it.
            self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not skip.item():
            self.optimizer.step()
        self.guard.update(skip)

    def _passes(
        self, step: int, images: Tensor, targets: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, NDArray[np.bool], bool]]:
        """Micro-batches, with their drop-path masks and whether they are the last."""
        # The ranks of a tp group pass equal counts. Filler has zero targets, and so no loss.
        widest = max(map(len, self.shares))
        images, targets = pad(images, widest), pad(targets, widest)
        positions = np.add.outer([share.start for share in self.shares], np.arange(widest))
        keep = drop_path.draw(self.model.module.drop_rates, self.seed, step, positions.ravel())
        keep = keep.reshape(-1, *positions.shape)
        for start in range(0, widest, self._pass_size):
            part = slice(start, start + self._pass_size)
            yield images[part], targets[part], keep[..., part], part.stop >= widest
