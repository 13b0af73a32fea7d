"""The hook that scores the model during training and at its end."""

import math
from functools import partial
from typing import Any

from swinmesh.engine.evaluation import Feed, Interrupted, Score, evaluate
from swinmesh.engine.hooks.base import Hook
from swinmesh.engine.hooks.ema import Ema
from swinmesh.engine.trainer import Trainer
from swinmesh.errors import UserError


class Validation(Hook):
    """Scores `whole` at the end, and `sample`, which may be the same feed, along the way.

    `basis` stands for what a score depends on, beside the weights. Saved scores of another basis
    are dropped.
    """

    def __init__(self, whole: Feed, sample: Feed, ema: Ema | None, basis: dict[str, Any]) -> None:
        self.whole, self.sample, self.ema, self.basis = whole, sample, ema, basis
        self.scored_step = 0
        self.best_step, self.best_top1 = 0, -1.0
        self.result: dict[str, Any] = {}
        """The latest score on the whole split."""

    def on_start(self, trainer: Trainer) -> None:
        # Make up for an evaluation that a signal cut short.
        self.after_step(trainer)

    def after_step(self, trainer: Trainer) -> None:
        every = trainer.settings.eval_every * trainer.epoch_steps
        if trainer.finished:
            due = self.result.get("step") != trainer.step
        else:
            due = bool(every) and trainer.step % every == 0 and self.scored_step != trainer.step
        if due:
            try:
                self._validate(trainer)
            except Interrupted:
                trainer.interrupted = True
            except UserError as error:
                # All ranks raise this one together, so they can still save what they have trained.
                trainer.interrupted, trainer.failure = True, error

    def _validate(self, trainer: Trainer) -> None:
        def score(feed: Feed) -> Score:
            precision, stop = (
                trainer.train_step.precision,
                partial(getattr, trainer.stop, "requested"),
            )
            return evaluate(trainer.model, feed, trainer.world, precision, should_stop=stop)

        feed = self.whole if trainer.finished else self.sample
        own = score(feed)
        # Candidates for the best checkpoint compete on the same images.
        entry = own if feed is self.sample else score(self.sample)
        averaged = {}
        if self.ema:
            with self.ema.applied():
                ema = score(feed)
            averaged = {"ema_top1": ema.top1, "ema_top5": ema.top5, "ema_loss": ema.loss}

        self.scored_step = trainer.step
        if entry.top1 > self.best_top1 and math.isfinite(entry.loss):
            self.best_step, self.best_top1 = trainer.step, entry.top1
        if feed is self.whole:
            self.result = own._asdict() | averaged | {"step": trainer.step}
        scores = {"top1": own.top1, "top5": own.top5, "val_loss": own.loss, "count": own.count}
        trainer.report(scores | averaged)

    def state_dict(self) -> dict[str, Any]:
        keys = ("basis", "scored_step", "best_step", "best_top1", "result")
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scored_step, self.best_step = state["scored_step"], state["best_step"]
        if all(self.basis.get(key) == value for key, value in state["basis"].items()):
            self.best_top1, self.result = state["best_top1"], state["result"]
