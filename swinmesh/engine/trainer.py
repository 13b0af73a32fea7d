"""The training loop."""

import time
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from torch import Tensor

from swinmesh.checkpoint_format import Checkpoint
from swinmesh.engine.diagnosis import first_fault
from swinmesh.engine.graphs.choice import Steps
from swinmesh.engine.hooks.base import Hook, Record
from swinmesh.engine.optimizers import load_optimizer_state, optimizer_state
from swinmesh.engine.schedules import Schedule
from swinmesh.engine.signals import StopRequest
from swinmesh.engine.step import Outcome, TrainStep
from swinmesh.errors import UserError
from swinmesh.parallel.vote import Vote
from swinmesh.parallel.world import World

Batches = Callable[[int], Generator[tuple[Tensor, Tensor], None, None]]

SLOW_STEP = 1.0
"""Seconds. After a longer step, ranks ask about signals again: torchrun gives them 30 to save."""


class Trainer:
    """Runs `train_step` over batches, and calls `hooks`, in their order, around it."""

    def __init__(
        self,
        train_step: TrainStep,
        schedule: Schedule,
        epoch_steps: int,
        world: World,
        hooks: Mapping[str, Hook],
    ) -> None:
        self.train_step, self.schedule, self.world, self.hooks = train_step, schedule, world, hooks
        self.model, self.optimizer = train_step.model, train_step.optimizer
        self.settings, self.steps = train_step.settings, Steps(train_step, world)
        self.length, self.epoch_steps = schedule.length, epoch_steps
        self.step = 0
        """Steps done."""
        self.images: Tensor
        """This rank's images of the last step."""
        self.outcome: Outcome
        self.data_seconds = 0.0
        """Time that this launch has waited for batches."""
        self.stop = StopRequest()
        self.interrupted = False
        """Whether the ranks have agreed to stop for a signal."""
        self.failure: Exception | None = None
        """What cut the run short, if it was no signal. It is raised once the run is saved."""
        self.save_requested = False
        """Set on any rank, it makes `save_agreed` true on all of them after the next step."""
        self.save_agreed = False

    @property
    def finished(self) -> bool:
        return self.step >= self.length

    @property
    def logs(self) -> bool:
        """Whether the last step is a logged one."""
        return self.step % self.settings.log_every == 0 or self.finished

    def run(self, batches_from: Batches) -> None:
        """Train to the end, to `train.stop_at`, or until a signal."""
        last = min(self.length, self.settings.stop_at or self.length)
        with self.stop, ExitStack() as cleanup:
            for hook in self.hooks.values():
                cleanup.callback(hook.close)
                hook.on_start(self)
            cleanup.callback(self.steps.release)
            if self.step < last and not self.interrupted:
                self.steps.prepare()
            batches = cleanup.enter_context(closing(batches_from(self.step)))
            slow = True
            while self.step < last and not self.interrupted:
                asked = time.perf_counter()
                vote = Vote(self.world, self.stop.requested, self.save_requested, slow)
                self.images, targets = next(batches)
                self.data_seconds += time.perf_counter() - asked
                self.outcome = self.steps(self.step, self.schedule(self.step), self.images, targets)
                self.step += 1
                slow = time.perf_counter() - asked > SLOW_STEP
                self._count(vote)
                self._check_health(targets)
                for hook in self.hooks.values():
                    hook.after_step(self)
            for hook in self.hooks.values():
                hook.on_end(self)
        if self.failure:
            raise self.failure

    def _count(self, vote: Vote) -> None:
        """The vote ran beside the step, so a signal that came meanwhile waits for the next one."""
        self.interrupted, self.save_agreed, slow = vote.result()
        if slow or self.world.size == 1:
            self.interrupted = any(self.world.largest(self.stop.requested))

    def report(self, record: Record) -> None:
        """Hand a line of metrics for this step to every hook."""
        record = {"step": self.step} | record
        for hook in self.hooks.values():
            hook.on_record(self, record)

    def _check_health(self, targets: Tensor) -> None:
        # Reading the count waits for a GPU, so there it is read only when the loss is.
        if self.world.device.type != "cpu" and not self.logs:
            return
        streak = int(self.train_step.scaler.streak)
        if streak >= self.settings.max_bad_steps:
            self.steps.release()
            fault = first_fault(self.train_step, self.world, self.step - 1, self.images, targets)
            raise UserError(
                f"The loss or the gradients were not finite in {streak} steps in a row, from step "
                f"{self.step - streak + 1} to step {self.step}. {fault} Those steps were skipped, "
                "and the checkpoints from before them are intact. Try a lower optim.lr, a longer "
                "warm-up, or train.precision=fp32."
            )

    def state_dict(self) -> dict[str, Any]:
        """Everything that the run depends on, beside `step`, which is also the data's position."""
        return {
            "model": dict(self.model.parameters),
            "optimizer": optimizer_state(self.optimizer, self.model.parameters),
            "guard": self.train_step.scaler.state_dict(),
            "hooks": {name: hook.state_dict() for name, hook in self.hooks.items()},
        }

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from `checkpoint`, whichever layout wrote it."""
        parameters = self.model.parameters

        def like(path: str) -> Tensor | None:
            """State that is kept under a parameter's name is sharded as that parameter is."""
            return next((parameters[key] for key in path.split("/") if key in parameters), None)

        state = checkpoint.tensors("", like)
        for name, parameter in parameters.items():
            parameter.detach().copy_(state["model"][name])
        load_optimizer_state(self.optimizer, parameters, state["optimizer"])
        self.train_step.scaler.load_state_dict(state["guard"])
        for name, hook in self.hooks.items():
            if name in state["hooks"]:
                hook.load_state_dict(state["hooks"][name])
        self.step = checkpoint.step
