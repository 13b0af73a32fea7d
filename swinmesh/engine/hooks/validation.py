"""The hook that scores the model during training and at its end, and keeps track of the best."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from swinmesh.checkpoint.files import folder_name
from swinmesh.engine.evaluation import Evaluation, Feed, Interrupted, evaluate
from swinmesh.engine.hooks.base import Hook, Record
from swinmesh.engine.hooks.ema import Ema
from swinmesh.engine.metrics import Metric, check_is_field, chosen
from swinmesh.runtime.errors import UserError
from swinmesh.swin.settings import Resolution

if TYPE_CHECKING:
    from swinmesh.engine.trainer import Trainer

log = logging.getLogger(__name__)

_NO_SCORES = "count", "skipped", "task"


class Validation(Hook):
    """Scores `whole` at the end, and `sample`, which may be the same feed, along the way.

    `basis` describes what a score depends on, apart from the weights. Saved scores with another
    basis are dropped. `check_skipped` raises UserError if too many images were left out. `resize`
    makes both feeds give the images of a phase. Unless the scores may choose, as those of a test
    split may not, the best checkpoint is the last one that was scored. `about` holds further fields
    for the result.
    """

    def __init__(
        self,
        whole: Feed,
        sample: Feed,
        ema: Ema | None,
        basis: dict[str, Any],
        check_skipped: Callable[[list[str]], None] = lambda skipped: None,
        resize: Callable[[Resolution | None], None] = lambda reduced: None,
        chooses: bool = True,
        about: Mapping[str, Any] | None = None,
    ) -> None:
        self.whole, self.sample, self.ema, self.basis = whole, sample, ema, basis
        self.check_skipped, self.resize, self.chooses = check_skipped, resize, chooses
        self.about = dict(about or {})
        self.scored_step = 0
        self.best_step = 0
        self.best_score: float | None = None
        self.since_best = 0
        """Evaluations in a row without a new best."""
        self.result: dict[str, Any] = {}
        """The latest score on the whole split."""
        self.pictures: Tensor | None = None
        """The task's, from the latest evaluation of this launch."""

    def on_start(self, trainer: "Trainer") -> None:
        if not (self.chooses and self.best_step and trainer.run_dir) or trainer.finished:
            return
        best = trainer.run_dir / "checkpoints" / folder_name(self.best_step)
        if not trainer.world.on_main(best.is_dir):
            log.warning(f"The best checkpoint so far, {best}, is gone. The best is chosen anew.")
            self.best_step, self.best_score, self.since_best = 0, None, 0

    def validate(self, trainer: "Trainer") -> None:
        """Evaluate if due. Also runs at launch, to repeat an evaluation that a signal stopped."""
        every = trainer.settings.eval_every * trainer.epoch_steps
        if trainer.finished:
            due = self.result.get("step") != trainer.step
        else:
            due = bool(every) and trainer.step % every == 0 and self.scored_step != trainer.step
        try:
            record = self._evaluate(trainer) if due else None
        except Interrupted:
            trainer.interrupted = True
            return
        except UserError as error:
            # All ranks raise this one together, so they can still save what they have trained.
            trainer.interrupted, trainer.failure = True, error
            return
        if record:
            trainer.report_evaluation(record)
        if trainer.finished:
            has_chosen = self.chooses or self.best_score is not None
            trainer.result = self.result | {
                "best_metric": _chosen(trainer).name if has_chosen else None,
                "best_score": self.best_score,
                "best_step": self.best_step or None,
                "finished_early": trainer.step < trainer.length,
                **self.about,
            }
        elif self.is_out_of_patience(trainer):
            log.info(f"No new best in {self.since_best} evaluations, so the run finishes here.")
            trainer.finished_early = True

    def is_out_of_patience(self, trainer: "Trainer") -> bool:
        return self.since_best >= (trainer.settings.patience or math.inf)

    def _evaluate(self, trainer: "Trainer") -> Record:
        feed = self.whole if trainer.finished else self.sample
        self.resize(reduced := trainer.model.swin.reduced)
        fields = self._score(trainer, feed)
        check_is_field(_chosen(trainer).name, [k for k in _record(fields) if k not in _NO_SCORES])
        # Candidates for the best checkpoint compete on the same images, at full size.
        if not self.chooses:
            self.best_step, self.best_score = trainer.step, None
        elif not reduced:
            entry = fields if feed is self.sample else self._score(trainer, self.sample)
            self._compare(trainer, _record(entry))
        self.scored_step, fields = trainer.step, fields | trainer.phase_fields
        if feed is self.whole:
            self.result = fields | {"step": trainer.step}
        return _record(fields)

    def _score(self, trainer: "Trainer", feed: Feed) -> dict[str, Any]:
        def score() -> Evaluation:
            step, stop = trainer.train_step, trainer.stop
            return evaluate(
                trainer.model,
                feed,
                trainer.world,
                step.precision,
                step.task,
                should_stop=lambda: stop.requested,
                micro_batch=max(map(sum, step.cuts)),
            )

        fields, _, _, self.pictures = score()
        self.check_skipped(fields["skipped"])
        if self.ema:
            with self.ema.applied():
                averaged = score().fields
            fields |= {f"ema_{k}": v for k, v in averaged.items() if k not in _NO_SCORES}
        return fields

    def _compare(self, trainer: "Trainer", record: Record) -> None:
        name, minimize, *_ = _chosen(trainer)
        score, sign = record[name], -1 if minimize else 1
        sound = math.isfinite(score) and math.isfinite(record["val_loss"])
        is_the_tasks = any(name == metric.name for metric in trainer.train_step.task.score_fields)
        if is_the_tasks and math.isfinite(record["val_loss"]) and not sound:
            raise UserError(
                f"{name} is undefined on these validation images, as AUROC is for a class without "
                "positives, so it cannot pick a checkpoint. Choose another train.best_metric."
            )
        if sound and (self.best_score is None or sign * score > sign * self.best_score):
            self.best_step, self.best_score, self.since_best = trainer.step, score, 0
        elif self.scored_step != trainer.step:
            self.since_best += 1

    def state_dict(self) -> dict[str, Any]:
        keys = ("basis", "scored_step", "best_step", "best_score", "since_best", "result")
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "best_top1" in state:  # Earlier releases had no other metric, and -1 for no score.
            best = state["best_top1"]
            basis = state["basis"] | {"best_metric": "top1"}
            state = state | {
                "best_score": best if best >= 0 else None,
                "since_best": 0,
                "basis": basis,
            }
        self.scored_step, self.best_step = state["scored_step"], state["best_step"]
        if all(self.basis.get(key) == value for key, value in state["basis"].items()):
            self.best_score, self.since_best = state["best_score"], state["since_best"]
            self.result = state["result"]


def _chosen(trainer: "Trainer") -> Metric:
    return chosen(trainer.settings, trainer.train_step.task.score_fields)


def _record(fields: dict[str, Any]) -> Record:
    """Rename `loss` to `val_loss`, since `loss` in a line of metrics is the training loss."""
    return {"val_loss" if k == "loss" else k: v for k, v in fields.items() if k != "skipped"}
