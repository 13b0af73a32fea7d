"""The training loop."""

import json
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.engine import shortage
from swinmesh.engine.curriculum import Phase, Timeline
from swinmesh.engine.diagnosis import first_fault
from swinmesh.engine.graphs.choice import Steps
from swinmesh.engine.hooks.base import Hook, Record
from swinmesh.engine.hooks.checkpoints import Checkpoints
from swinmesh.engine.hooks.progress import StepRecords
from swinmesh.engine.hooks.validation import Validation
from swinmesh.engine.model_state import ModelState
from swinmesh.engine.optimizers import load_optimizer_state, optimizer_state
from swinmesh.engine.resizing import change_resolution
from swinmesh.engine.schedules import Schedule
from swinmesh.engine.step import Outcome, TrainStep
from swinmesh.engine.task_state import TaskState
from swinmesh.runtime.errors import InputFailed, UserError, first_few, resume_advice
from swinmesh.runtime.heartbeat import Stalled, Wait
from swinmesh.runtime.signals import StopRequest
from swinmesh.runtime.text import shell
from swinmesh.runtime.world import Vote, World

log = logging.getLogger(__name__)

Batches = Callable[[int], Generator[tuple[Tensor, Tensor], None, None]]
"""The batches from a step on. It is called anew for each phase of a curriculum."""

SLOW_STEP = 1.0
"""Seconds. After a longer step the ranks check for signals again: torchrun allows 30 s to save."""


class Trainer:
    """Runs `train_step` over batches, and calls `hooks` around it, in their order.

    Three hooks must act once all others have seen a step, so the loop also calls them by name:
    "steps" logs the step, "validation" scores it, and "checkpoints" saves it.
    """

    def __init__(
        self,
        train_step: TrainStep,
        schedule: Schedule,
        epoch_steps: int,
        world: World,
        hooks: Mapping[str, Hook],
        run_dir: Path | None = None,
        config: Mapping[str, Any] | None = None,
        phases: Sequence[Phase] = (),
    ) -> None:
        self.train_step, self.schedule, self.world, self.hooks = train_step, schedule, world, hooks
        self.model, self.optimizer = train_step.model, train_step.optimizer
        self.settings, self.steps = train_step.settings, Steps(train_step, world)
        self.timeline = Timeline(schedule, phases)
        self.length, self.epoch_steps = self.timeline.length, epoch_steps
        self.run_dir, self.config = run_dir, config
        self.step = 0
        """Steps done."""
        self.images: Tensor
        """This rank's images of the last step."""
        self.targets: Tensor
        self.result: dict[str, Any] = {}
        """What `result.json` holds, once the run has finished."""
        self.finished_early = False
        """Whether the ranks have agreed that the run is complete before its length."""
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
        self._records = cast(StepRecords | None, hooks.get("steps"))
        self._validation = cast(Validation | None, hooks.get("validation"))
        self._checkpoints = cast(Checkpoints | None, hooks.get("checkpoints"))
        self._finish_requested, self._reported = False, False
        self._slow = True
        self._finish_vote: Vote | None = None
        self._model_state = ModelState(self.model, self.optimizer)
        module = self.model.module
        saved = *module.modules(), *module.parameters(), *self.model.parameters.values()
        self._task_state = TaskState(train_step.task, world, (self.optimizer, *saved))
        self._absent_hooks: dict[str, Any] = {}
        """The saved state of the hooks that this launch does not have."""

    @property
    def finished(self) -> bool:
        return self.step >= self.length or self.finished_early

    @property
    def logs(self) -> bool:
        """Whether the last step is a logged one."""
        ends_a_phase = self.step == self.timeline.span(self.step - 1).steps.stop
        return self.step % self.settings.log_every == 0 or self.finished or ends_a_phase

    @property
    def phase_fields(self) -> Record:
        """What a curriculum adds to the last step's lines of metrics."""
        if not self.timeline.has_curriculum:
            return {}
        compute = round(self.timeline.compute(self.step) * self.settings.batch_size)
        return {"image_size": self.model.swin.resolution.image_size, "compute": compute}

    @property
    def logits(self) -> Tensor:
        """The model's detached outputs for `images`: [n, classes], unless it has a decoder."""
        return torch.cat(self.train_step.logits).to(self.targets.dtype)

    def finish(self) -> None:
        """End the run after this step. If only some ranks call it, one more step may follow."""
        self._finish_requested = True

    def run(self, batches_from: Batches) -> None:
        """Train to the end, to `train.stop_at`, or until a signal."""
        with self.stop, ExitStack() as cleanup:
            for hook in self.hooks.values():
                cleanup.callback(hook.close)
            self._call("on_start")
            if self._records:
                self._records.start(self)
            if self._checkpoints:
                self._checkpoints.start(self)
            self._model_state.check()
            self._task_state.start()
            self._conclude_step()
            cleanup.callback(self.steps.release)
            first = self.step
            while self._should_continue():
                span = self.timeline.span(self.step)
                if self._resize(span.phase) or self.step == first:
                    self.steps.prepare()
                with closing(batches_from(self.step)) as batches:
                    self._train_until(span.steps.stop, batches)
            if not self.failure:
                self._call("on_end")
            if self._checkpoints:
                self._checkpoints.save_last(self)
        if self.failure:
            raise self.failure

    def _resize(self, phase: Phase) -> bool:
        """Switch the model to the phase's size and window. Returns whether they changed."""
        now = self.model.swin.reduced
        if (phase.reduced and phase.reduced.saved()) == (now and now.saved()):
            return False
        self.steps.release()
        change_resolution(self.model, self.state_dict(), phase.reduced)
        log.info(f"From step {self.step + 1}: {self.model.swin.resolution}")
        return True

    def _train_until(self, end: int, batches: Iterator[tuple[Tensor, Tensor]]) -> None:
        while self.step < end and self._should_continue() and self._take_step(batches):
            self._check_health()
            self._call("after_step")
            self._model_state.watch_hooks()
            self._conclude_step()

    def _take_step(self, batches: Iterator[tuple[Tensor, Tensor]]) -> bool:
        """False if some rank has no batch. The run is then as the last step left it."""
        asked, lack = time.perf_counter(), None
        try:
            with Wait("the next batch", is_for_data=True):
                batch = self.train_step.with_targets(self.step, *next(batches))
        except (Stalled, InputFailed) as error:
            if self.world.size == 1:
                self._stop_without_batch(str(error))
                return False
            lack, batch = shortage.void(self.train_step, str(error))
        self.data_seconds += time.perf_counter() - asked
        flags = self.stop.requested, self.save_requested, self._slow, lack is not None
        vote = Vote(self.world, *flags)
        with Wait(f"step {self.step + 1} to end"):
            outcome = self.steps(self.step, self.timeline.rate(self.step), *batch)
        self._slow = time.perf_counter() - asked > SLOW_STEP
        # The flags were sent before the step, so a signal during it shows in the next vote.
        self.interrupted, self.save_agreed, was_slow, lacking = vote.result()
        if lacking:
            has_state = bool(self._task_state.state_dict())
            why = shortage.undo(self.train_step, self.world, lack, outcome, has_state=has_state)
            self._stop_without_batch(why)
            return False
        if was_slow or self.world.size == 1:
            self.interrupted = any(self.world.largest(self.stop.requested))
        (self.images, self.targets), self.outcome = batch, outcome
        self.step += 1
        return True

    def _stop_without_batch(self, why: str) -> None:
        self.interrupted = True
        if any(self.world.largest(self.stop.requested)):
            log.warning(why)
        else:
            saved = f" The run is saved after step {self.step}. {resume_advice()}"
            self.failure = UserError(why + saved if self.step else why)

    def _should_continue(self) -> bool:
        paused = self.step >= (self.settings.stop_at or self.length)
        return not (self.finished or paused or self.interrupted)

    def _conclude_step(self) -> None:
        self._agree_on_finishing()
        was_last, self._reported = self.finished, False
        self._log_and_validate()
        if self._reported:
            self._agree_on_finishing()
        if self.finished and not was_last:
            # The last step is always logged, and scored on every image.
            self._log_and_validate()
        if self._checkpoints:
            self._checkpoints.save(self)

    def _log_and_validate(self) -> None:
        if self._records:
            self._records.log_step(self)
        if self._validation:
            self._validation.validate(self)

    def _call(self, event: str, *records: Record) -> None:
        for hook in self.hooks.values():
            # Each gets a copy, so that what one does to a record reaches no other.
            getattr(hook, event)(self, *map(dict, records))

    def _agree_on_finishing(self) -> None:
        """Share `finish` requests. Only a requesting rank blocks; others read it one call later."""
        asked = self._finish_requested
        if self._finish_vote is not None and self._finish_vote.result()[0]:
            self.finished_early = True
        self._finish_vote = Vote(self.world, asked, not asked)
        if asked and not self._finish_vote.result()[1]:
            self.finished_early = True

    def report(self, record: Record) -> None:
        """Hand a line of metrics for this step to every hook."""
        self._reported = True
        self._call("on_record", {"step": self.step} | _plain(record))

    def report_evaluation(self, record: Record) -> None:
        self.report(record)
        self._call("on_evaluation", {"step": self.step} | record)

    def _check_health(self) -> None:
        # Reading the count waits for a GPU, so there it is read only when the loss is.
        if self.world.device.type != "cpu" and not self.logs:
            return
        streak = int(self.train_step.scaler.streak)
        if streak >= self.settings.max_bad_steps:
            self.steps.release()
            fault = first_fault(
                self.train_step, self.world, self.step - 1, self.images, self.targets
            )
            raise UserError(
                f"The loss or the gradients were not finite in {streak} steps in a row, from step "
                f"{self.step - streak + 1} to step {self.step}. {fault} Those steps were skipped, "
                "and the checkpoints from before them are intact. Try a lower optim.lr, a longer "
                "warm-up, or train.precision=fp32."
            )

    def state_dict(self) -> dict[str, Any]:
        """Everything that the run depends on, beside `step`, which is also the data's position.

        Every rank must call it.
        """
        return {
            **self._model_state.state_dict(),
            "task": self._task_state.state_dict(),
            "finished_early": self.finished_early,
            "optimizer": optimizer_state(self.optimizer, self.model.parameters),
            "guard": self.train_step.scaler.state_dict(),
            "hooks": self._absent_hooks | {n: hook.state_dict() for n, hook in self.hooks.items()},
        } | ({"compute": self.timeline.compute(self.step)} if self.timeline.has_curriculum else {})

    def restore(
        self, checkpoint: Checkpoint, *, reopen: bool = False, changed: bool = False
    ) -> None:
        """Go on from `checkpoint`, whichever layout wrote it. `reopen` undoes an early finish.

        `changed` says that even a finished run will be scored and saved again.
        """
        parameters = self.model.parameters
        state = checkpoint.tensors("", like=parameters)
        spent = state.get("compute", checkpoint.step)
        planned = self.timeline.compute(checkpoint.step)
        if checkpoint.step <= self.length and not math.isclose(spent, planned):
            raise UserError(
                f"Under this budget and curriculum, the {checkpoint.step} steps that are done "
                "would have had other image sizes. Undo the change, or start a new run.dir with "
                f"model.weights={shell(checkpoint.path)}."
            )
        self._model_state.load_state_dict(state)
        self.finished_early = state.get("finished_early", False) and not reopen
        load_optimizer_state(self.optimizer, parameters, state["optimizer"])
        self.train_step.scaler.load_state_dict(state["guard"])
        self._restore_hooks(checkpoint, state["hooks"])
        self.step = checkpoint.step
        is_needed = changed or not self.finished
        self._task_state.load_state_dict(checkpoint.tensors("task"), is_needed=is_needed)

    def _restore_hooks(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        for name, state in saved.items():
            lost = checkpoint.overwritten(name)
            if name in self.hooks and lost:
                raise UserError(
                    f"{checkpoint.path} has two tensors of the hook {name} under one name, "
                    f"{first_few(lost)}, and only one was kept. To resume, give the hook another "
                    "name. It then starts without its state."
                )
            if name in self.hooks:
                self.hooks[name].load_state_dict(state)
            # An average that has stopped would be scored as that of later checkpoints.
            elif state and not lost and name != "ema":
                self._absent_hooks[name] = state
                log.info(f"The run goes on without the hook {name}. Checkpoints keep its state.")


def _plain(record: Record) -> Record:
    """The record, with tensors and arrays converted to numbers and lists."""
    plain = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in record.items()}
    try:
        json.dumps(plain)
    except TypeError as error:
        raise UserError(f"trainer.report takes numbers, text and lists of them: {error}.") from None
    return plain
