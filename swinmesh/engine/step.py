"""One optimizer step on one global batch."""

from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from swinmesh.engine import user_code
from swinmesh.engine.precision import LossScaler, Precision
from swinmesh.engine.settings import TrainSettings
from swinmesh.engine.tasks.base import Draw, Task
from swinmesh.engine.tasks.classify import Classify
from swinmesh.parallel.layout import Counts
from swinmesh.parallel.model import ParallelModel
from swinmesh.parallel.sbp import local, whole_norms
from swinmesh.swin import drop_path


class Outcome(NamedTuple):
    """Reading one of the tensors waits for the device."""

    loss: Tensor
    """This rank's part of the global batch's mean loss; the parts add up."""
    grad_norm: Tensor
    """The norm of the global batch's gradient, before clipping."""
    lr: float


class Pass(NamedTuple):
    """One micro-batch."""

    images: Tensor
    targets: Tensor
    counts: Counts
    keep: NDArray[np.bool]
    """Drop path's masks: [branches, images of the tp group]"""
    real: int
    """How many of this rank's images are real. The rest are filler, which has no loss."""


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
        task: Task | None = None,
    ) -> None:
        self.model, self.optimizer, self.settings = model, optimizer, settings
        self.precision, self.shares, self.seed = precision, shares, seed
        self.task = task or Classify()
        self.logits: list[Tensor] = []
        """The logits of each micro-batch of the last step."""
        self.watch = None
        """Checks a user's model or loss. It must be None for a step on fake tensors."""
        if model.edits or self.has_own_loss:
            self.watch = user_code.Watch(model, seed, shares[0].start)
        self.scaler = LossScaler(precision)
        self.cuts = model.layout.passes(list(map(len, shares)), settings.micro_batch_size)
        """For each micro-batch, the number of images from each rank of the tp group."""
        self._matmul_parameters = [
            model.parameters[name]
            for prefix, layer in model.module.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d)
            for name, _ in layer.named_parameters(prefix, recurse=False)
            if name in model.parameters
        ]

    @property
    def has_own_loss(self) -> bool:
        return not hasattr(self.task.loss, "reads")

    def __call__(self, step: int, lr: float, images: Tensor, targets: Tensor) -> Outcome:
        """Train on this rank's share of the batch of `step`, counted from 0."""
        loss = self.backward(step, images, targets)
        grad_norm = self.clip()
        self.update(lr, skip=~grad_norm.isfinite())
        self.model.zero_grad()
        return Outcome(loss, grad_norm, lr)

    def with_targets(self, step: int, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A batch from the loader, with the targets that the task draws itself."""
        return images, self.task.draw_targets(targets, images, Draw(self.share, self.seed, step))

    def backward(self, step: int, images: Tensor, targets: Tensor) -> Tensor:
        """Leave the gradient of the global batch's mean loss, times `gradient_scale`."""
        passes = self.passes(step, images, targets)
        self.logits = []
        with self.watch.passes(step) if self.watch else nullcontext():
            losses = [self.run_pass(one, more_to_come=one is not passes[-1]) for one in passes]
        self.model.finish_gradients()
        return torch.stack(losses).sum()

    def run_pass(self, one: Pass, *, more_to_come: bool) -> Tensor:
        with self.model.accumulating(more_to_come):
            with self.precision.autocast():
                more = self.task.model_inputs(one.targets)
                logits = self.model(one.images, one.counts, one.keep, **more)
            logits = user_code.check_outputs(logits, len(one.targets), self.model.swin, self.task)
            if one.real < len(logits):
                logits = logits[: one.real]
            self.logits.append(logits.detach())
            return self.backpropagate(logits, one.targets[: one.real], one.images[: one.real])

    def backpropagate(self, logits: Tensor, targets: Tensor, images: Tensor) -> Tensor:
        """Add to the gradients, and return these images' part of the loss."""
        logits = logits.to(targets.dtype)
        # A rank with nothing but filler still takes part in backward's collectives.
        losses = (
            self.task.loss(logits, targets, images) if len(logits) else logits.flatten(1).sum(1)
        )
        losses = user_code.check_per_sample(losses, len(logits), "The task's loss")
        loss = losses.to(targets.dtype).sum() / self.settings.batch_size
        # 0 x loss is NaN for a non-finite loss, so the gradients carry the failure to every rank.
        loss.backward(self.scaler.scale + 0 * loss.detach())
        return loss.detach()

    @property
    def gradient_scale(self) -> Tensor:
        """The loss scale over dp: DDP and FSDP average gradients, and we need their sum."""
        return self.scaler.scale.to(self.precision.dtype) / self.model.layout.dp

    @torch.no_grad()
    def clip(self) -> Tensor:
        """Unscale and clip the gradients in one pass; return their norm before clipping."""
        whole = [p.grad for p in self.model.parameters.values() if p.grad is not None]
        grads, scale = [local(grad) for grad in whole], self.gradient_scale
        fp16 = self.precision.name == "fp16"
        extra = self._overflow() if fp16 else []
        norm = whole_norms(grads + extra, like=whole + whole[: len(extra)]).norm() / scale
        limit = self.settings.clip_grad
        if limit or fp16 or self.model.layout.dp > 1:
            factor = (limit / (norm + 1e-6)).clamp(max=1) if limit else 1
            torch._foreach_mul_(grads, factor / scale)
        return norm

    def _overflow(self) -> list[Tensor]:
        """Infinity if a linear layer's scaled gradient is past fp16's range, and else zero.

        One pass over the whole batch would overflow there. Shorter sums, over a rank's or a
        micro-batch's images, may not, and the layout would decide which steps are skipped.
        """
        shards = [
            local(weight.grad) for weight in self._matmul_parameters if weight.grad is not None
        ]
        if not (shards := [shard for shard in shards if shard.numel()]):
            return [self.scaler.scale.new_zeros(())]
        largest = torch.stack(torch._foreach_norm(shards, torch.inf)).max() * self.model.layout.dp
        return [torch.where(largest.half().isfinite(), 0.0, torch.inf)]

    @property
    def skips_on_device(self) -> bool:
        """Whether the optimizer reads the flag of a skipped step itself, so the host need not."""
        return isinstance(self.optimizer, torch.optim.Adam) and self.optimizer.defaults["fused"]

    def set_rate(self, lr: float | Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]

    def update(self, lr: float | Tensor, skip: Tensor) -> None:
        self.set_rate(lr)
        if self.skips_on_device:
            self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
            self.optimizer.step()
        elif not skip.item():
            self.optimizer.step()
        self.scaler.update(skip)

    @property
    def share(self) -> range:
        return self.shares[self.model.tp_rank]

    def passes(self, step: int, images: Tensor, targets: Tensor) -> list[Pass]:
        passes, rank = [], self.model.tp_rank
        cuts = np.array(self.cuts)
        starts = cuts.cumsum(0) - cuts
        firsts = np.array([share.start for share in self.shares]) + starts
        positions = np.concatenate(list(map(np.arange, firsts.flat, (firsts + cuts).flat)))
        keep = drop_path.draw(self.model.swin.drop_rates, self.seed, step, positions)
        masks = np.split(keep, cuts.sum(1).cumsum()[:-1], 1)
        for counts, start, mask in zip(self.cuts, starts[:, rank].tolist(), masks, strict=True):
            own, size = slice(start, start + counts[rank]), max(1, counts[rank])
            batch = pad(images[own], size), pad(targets[own], size)
            passes.append(Pass(*batch, counts, mask, len(images[own])))
        return passes
