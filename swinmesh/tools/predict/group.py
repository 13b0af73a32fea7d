"""Splitting each image over several ranks."""

import torch
from torch import Tensor

from swinmesh.engine.evaluation import infer
from swinmesh.engine.precision import Precision
from swinmesh.engine.tasks.base import Task, drawn_targets
from swinmesh.parallel.model import ParallelModel
from swinmesh.run import agreement, build
from swinmesh.run.pretrained import Restored
from swinmesh.runtime.world import World, leave_to_watchdog


class Group:
    """The ranks of one tp group. Rank 0 reads the images, and the others follow it."""

    def __init__(self, restored: Restored, task: Task, world: World) -> None:
        config, self._world, self._task = restored.config, world, task
        agreement.check_model(restored.model, None, world)
        layout = build.scoring_layout(config, restored.model, world, at_once=1)
        self.model = ParallelModel(restored.model, layout, world.device)
        leave_to_watchdog(self.model.mesh)
        self._precision = Precision.choose(config.train.precision, world.device)

    def __call__(self, images: Tensor) -> Tensor:
        """On rank 0, the outputs for a batch."""
        self._world.largest(len(images))
        return self._pass(images, len(images))

    def close(self) -> None:
        """On rank 0, end the other ranks' `follow` loops."""
        self._world.largest(0)

    def follow(self) -> None:
        shape, dtype = self.model.swin.resolution.shape, self._precision.dtype
        empty = torch.empty(0, *shape, dtype=dtype, device=self._world.device)
        while count := self._world.largest(0)[0]:
            self._pass(empty, count)

    def _pass(self, images: Tensor, count: int) -> Tensor:
        with self.model.evaluating(), self._precision.autocast():
            held = [count, *[0] * (self._world.size - 1)]
            targets = drawn_targets(self._task, images)
            return infer(self.model, self._task, images, targets, held, None)
