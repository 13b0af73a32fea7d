"""timm's side: a plain loop over the whole global batch, in one process."""

import math
from collections import defaultdict
from functools import partial

import torch
from timm.layers import DropPath
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from timm.optim import Lamb as TimmLamb
from torch import Tensor, nn

from swinmesh.configs.schema import Config
from swinmesh.data.batches import Unmixed
from swinmesh.engine.schedules import Schedule
from swinmesh.engine.step import TrainStep
from swinmesh.swin import drop_path
from swinmesh.swin.weights.key_names import from_naming, key_map, to_naming
from swinmesh.tools.align import twins
from swinmesh.tools.align.traces import Place, Trace, digest, places


class Reference:
    """Starts from `weights`, the unsharded initial weights of `ours`, and trains independently."""

    def __init__(
        self,
        config: Config,
        weights: dict[str, Tensor],
        ours: TrainStep,
        schedule: Schedule,
        epoch_steps: int,
    ) -> None:
        self.config, self.schedule = config, schedule
        self.classes = ours.model.swin.num_classes
        # Mixed precision is compared with fp32.
        self.model = twins.model(config, self.classes).to(ours.model.device, ours.precision.dtype)
        self.model.load_state_dict(to_naming(weights, config.model, "timm"))
        ranks = ours.model.layout.dp * ours.model.layout.tp
        self._pass_size = config.train.micro_batch_size or -(-config.train.batch_size // ranks)

        our_scales = {p: g["lr_scale"] for g in ours.optimizer.param_groups for p in g["params"]}
        scales: dict[Tensor, float] = {}
        keys = key_map(config.model.depths, "timm", config.model.version)
        for name, own in ours.model.parameters.items():
            twin = self.model.get_parameter(keys[name][0])
            scales[twin.requires_grad_(own.requires_grad)] = our_scales.get(own, 1.0)
        self.optimizer = twins.optimizer(config, self.model, type(ours.optimizer), scales)
        self.scheduler = twins.lr_scheduler(schedule, epoch_steps, self.optimizer)

        self._rates = []
        for place in places(config.model):
            module = self.model.get_submodule(place.timm)
            if place.branch is not None:
                # In eval mode it passes its input on, and the hook then drops by our masks.
                self._rates.append(module.eval().drop_prob if isinstance(module, DropPath) else 0.0)
            module.register_forward_hook(partial(self._watch, place))

    def not_compared(self) -> list[str]:
        """What this side copies from ours, because timm has no equivalent."""
        config, kind, copied = self.config, type(self.optimizer), []
        if self.scheduler is None:
            copied.append(
                "the learning rate, which both sides take from our schedule: timm has only a "
                "linear warm-up in prefix mode, and neither cycles like ours nor your own decay"
            )
        if kind is not TimmLamb and not kind.__module__.startswith(("torch.", "timm.")):
            rule = (
                f"the update rule, as both sides run {config.optim.target}: timm has no equivalent"
            )
            if "Lamb" in config.optim.target:
                rule += " (it has one for optim.trust_ratio=timm and paper)"
            copied.append(rule)
        if config.optim.layer_decay < 1:
            copied.append(
                "the rates of optim.layer_decay, which both sides take from us: timm puts patch "
                "merging and the last norm in other layers"
            )
        return copied

    def step(self, step: int, batch: Unmixed, *, update: bool) -> Trace:
        """Train on the global batch of `step`. `update` is false for a step that we skipped."""
        train, count = self.config.train, len(batch.labels)
        images, targets = twins.mixed(*batch, self.classes, train.label_smoothing)
        rates = torch.tensor(self._rates, dtype=torch.float64)
        keep = torch.from_numpy(drop_path.draw(rates.numpy(), self.config.seed, step, range(count)))
        trace = Trace(rates, {"images": digest(images.movedim(1, -1)), "targets": digest(targets)})
        criterion: nn.Module = SoftTargetCrossEntropy()
        if not batch.mixes:
            criterion, targets = LabelSmoothingCrossEntropy(train.label_smoothing), batch.labels

        if self.scheduler is None:
            for group in self.optimizer.param_groups:
                group["lr"] = self.schedule(step) * group["lr_scale"]
        else:
            self.scheduler.step_update(step)
        trace.lr = max(group["lr"] for group in self.optimizer.param_groups)

        self.optimizer.zero_grad()
        self._outputs: dict[str, list[Tensor]] = defaultdict(list)
        trace.loss = 0.0
        # cuDNN would round the patch embedding to TF32.
        with torch.backends.cudnn.flags(enabled=False):
            for start in range(0, count, self._pass_size):
                part = slice(start, start + self._pass_size)
                self._keep = keep[:, part]
                loss = (
                    criterion(self.model(images[part]), targets[part]) * len(images[part]) / count
                )
                loss.backward()
                trace.loss += loss.item()
        trace.outputs = {name: torch.cat(parts) for name, parts in self._outputs.items()}

        named = dict(self.model.named_parameters())
        gradients = {name: p.grad.clone() for name, p in named.items() if p.grad is not None}
        trace.gradients = from_naming(gradients, self.config.model, "timm")
        norm = nn.utils.clip_grad_norm_(named.values(), train.clip_grad or math.inf)
        trace.grad_norm = norm.item()
        if update:
            self.optimizer.step()
        trace.weights = from_naming(self.model.state_dict(), self.config.model, "timm")
        return trace

    def _watch(self, place: Place, _: object, __: object, output: Tensor) -> Tensor:
        if place.branch is None:
            self._outputs[place.ours].append(digest(output))
            return output
        keep = self._keep[place.branch]
        self._outputs[place.ours].append(digest(output) * keep[:, None])
        mask = keep.to(output).view(-1, *[1] * (output.ndim - 1))
        return output * mask / (1 - self._rates[place.branch])
