"""One Swin in three libraries, and the one training step that they all take."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import DeviceType, ProfilerActivity, profile, record_function

from swinmesh.configs.schema import Config
from swinmesh.engine.graphs.choice import Steps
from swinmesh.engine.precision import Precision
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.settings import ParallelSettings
from swinmesh.run import build, initial, peers
from swinmesh.runtime.world import World
from swinmesh.swin.model import Swin
from swinmesh.swin.weights.create import create_model
from swinmesh.swin.weights.fidelity import lacks
from swinmesh.tools.bench.timing import Row, Work

CLASSES = 1000
OURS = "swinmesh"
COMMAND = "swinmesh train"
PEERS = ("timm", "torchvision")
LR = 1e-6
"""So low that one batch, seen again and again, does not drive the gradients to denormals."""
_FORWARD_ENDS = "forward ends"


@dataclass(frozen=True)
class Setup:
    """What all contenders share."""

    config: Config
    device: torch.device

    @property
    def precision(self) -> Precision:
        return Precision.choose(self.config.train.precision, self.device)

    @property
    def batch_size(self) -> int:
        usual = 128 if self.device.type == "cuda" else 8
        # A recipe's batch is that of all its ranks.
        if "train.batch_size" in self.config.given and not self.config.is_whole_recipe:
            usual = self.config.train.batch_size
        return self.config.bench.batch_size or usual

    @property
    def peers(self) -> list[str]:
        """The libraries that have this model, or else timm, whose error then says why not."""
        return [peer for peer in PEERS if not lacks(peer, self.config.model)] or ["timm"]

    def batch(self) -> tuple[Tensor, Tensor]:
        """Random images and soft targets."""
        images = torch.randn(
            self.batch_size, *self.config.resolution.shape, dtype=self.precision.dtype
        )
        targets = torch.randn(self.batch_size, CLASSES, dtype=images.dtype).softmax(1)
        return images.to(self.device), targets.to(self.device)

    def model(self, library: str, compiled: bool, **changes: Any) -> nn.Module:
        """`changes` are arguments of `create_model`."""
        size, image_size = self.config.model, self.config.data.size
        model: nn.Module
        if library == OURS:
            changes = {"recompute": self.config.train.recompute} | changes
            model = create_model(size, CLASSES, image_size, compile=compiled, **changes)
        elif library == "timm":
            model = peers.in_timm(size, image_size, CLASSES)
        else:
            model = peers.in_torchvision(size, CLASSES)
        if compiled and library != OURS:
            model.compile()
        return model.to(self.device, self.precision.dtype)

    def command_step(self, world: World) -> Work:
        """The step as `swinmesh train` takes it: with CUDA graphs, if it would choose them."""
        batch = {"batch_size": world.size * self.batch_size, "micro_batch_size": None}
        config = changed(self.config, train=batch, mixup={"enabled": False})
        layout = Layout.choose(ParallelSettings(), config.model, config.data.size, world.size)
        module = initial.initial_model(config, [""] * CLASSES, with_weights=False)
        steps = Steps(build.train_step(config, module, layout, world), world)
        steps.prepare()
        (images, targets), step = self.batch(), count()
        return lambda: steps(next(step), LR, images, targets)


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    """With other values for some keys of each section, unchecked."""
    update = {name: getattr(config, name).model_copy(update=k) for name, k in sections.items()}
    return config.model_copy(update=update)


def label(name: str, compiled: bool) -> str:
    return f"{name}, compiled" if compiled else name


class Step:
    """Forward, backward, clipping and fused AdamW, on one batch."""

    def __init__(self, model: nn.Module, setup: Setup) -> None:
        self.model, self.precision = model, setup.precision
        self.images, self.targets = setup.batch()
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, LR, fused=True)
        self.scaler = torch.amp.GradScaler(setup.device.type, enabled=self.precision.name == "fp16")

    def __call__(self) -> None:
        self.finish(self.forward())

    def forward(self, *masks: Any) -> Tensor:
        with self.precision.autocast():
            return F.cross_entropy(self.model(self.images, *masks), self.targets)

    def finish(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.parameters, 5.0, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def typical_forward(self) -> Tensor:
        masks = [typical_masks(self.model, len(self.images))] if type(self.model) is Swin else []
        return self.forward(*masks)

    def memory(self) -> Row:
        """The peak includes the weights and AdamW's two moments."""
        row: Row = allocations(self.typical_forward, self.finish, self.images.device)
        row["peak_bytes"] += 3 * sum(parameter.nbytes for parameter in self.parameters)
        row["held_bytes_per_image"] = row.pop("held_bytes") / len(self.images)
        return row


def typical_masks(model: Swin, batch: int) -> np.ndarray:
    """Drop-path masks with the expected number of drops, so that the counts are deterministic."""
    dropped = np.diff(np.rint(model.drop_rates.cumsum() * batch), prepend=0)
    return np.arange(batch) >= dropped[:, None]


def allocations(
    forward: Callable[[], Tensor], finish: Callable[[Tensor], object], device: torch.device
) -> dict[str, int]:
    """Run `finish(forward())`, and ask the allocator, which sees compiled code too.

    `held_bytes` are alive after `forward`, and `peak_bytes` at the worst moment; both leave out
    what was alive before. On CUDA, `kernels` are the launches.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            loss = forward()
            held = torch.cuda.memory_allocated(device) - before
            finish(loss)
            torch.cuda.synchronize(device)
        kernels = [event for event in trace.events() if event.device_type == DeviceType.CUDA]
        peak = torch.cuda.max_memory_allocated(device) - before
        return {"held_bytes": held, "peak_bytes": peak, "kernels": len(kernels)}

    with torch.autograd.profiler.profile(profile_memory=True) as recorded:
        loss = forward()
        with record_function(_FORWARD_ENDS):
            pass
        finish(loss)
    assert recorded.kineto_results is not None
    events = [
        e for e in recorded.kineto_results.events() if e.name() in ("[memory]", _FORWARD_ENDS)
    ]
    events.sort(key=lambda event: event.start_ns())
    alive = list(accumulate(event.nbytes() for event in events))
    border = [event.name() for event in events].index(_FORWARD_ENDS)
    return {"held_bytes": alive[border], "peak_bytes": max(alive)}
