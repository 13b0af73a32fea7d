"""`hydra/sweeper=optuna`: Optuna chooses the trials, and prunes them by their evaluations."""

import logging
import math
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import optuna
import yaml
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import URL

from swinmesh.configs.compose import instance
from swinmesh.engine.hooks.base import is_evaluation
from swinmesh.engine.metrics import Metric
from swinmesh.run import identity, inputs, resume, tasks
from swinmesh.run.identity import ARITHMETIC
from swinmesh.runtime import atomic
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.tools.sweep import differences, report
from swinmesh.tools.sweep.grid import Interval, Space, Trial, as_value, describe, folder_name
from swinmesh.tools.sweep.launcher import Exit
from swinmesh.tools.sweep.matching import Matcher, data_source, recipe_for_scores
from swinmesh.tools.sweep.results import Ranking, Result, Status, read_scores, records
from swinmesh.tools.sweep.samplers import Samplers
from swinmesh.tools.sweep.trials import Trials

log = logging.getLogger(__name__)

STUDY = "study.db"
_NAME_ONLY_IF_SET = {"data.interpolation": "bicubic", "data.alpha": False}
_NAME_ONLY_IF_SET |= {"data.read_as": "rgb", "model.in_chans": 3, "augment.rot90": 0}
_NAME_ONLY_IF_SET |= dict.fromkeys(("data.band_axis", "data.nodata", "data.value_type"))
_NAME_ONLY_IF_SET |= dict.fromkeys(
    ("train.best_mode", "task.class_order", "data.bands", "data.value_range", "model.decoder")
)
"""Stored studies were named without these keys, which had these values then."""
_OTHERS_INSTEAD = (
    "runs others in their place. To allow failures, set hydra.sweeper.max_failure_rate"
)
_COUNTED = TrialState.COMPLETE, TrialState.PRUNED, TrialState.RUNNING


def samples(space: Space) -> list[Trial]:
    """The first trial, and each choice, upper bound and inner value by itself, to be checked."""
    keys, metric = space.first.hydra.sweeper, tasks.best_metric(space.first)
    if not space.swept:
        raise UserError(
            "hydra/sweeper=optuna needs a key to search, such as "
            "'optim.lr=tag(log,interval(1e-4,1e-2))'."
        )
    if keys.direction not in (None, _direction(metric)):
        raise UserError(
            f"hydra.sweeper.direction={keys.direction} does not suit train.best_metric="
            f"{metric.name}, which the search optimises. Leave it out, or choose another metric."
        )
    Samplers(space)  # It checks the sampler's keys.
    if keys.pruner:
        instance(keys.pruner, "hydra.sweeper.pruner")
    if "seed" in space.swept:
        raise UserError(
            "The search would take seed for a key to optimise, and so report a lucky run. Search "
            "with one seed, and then sweep the seeds of the best values."
        )
    trials = [space.trial({})]
    for key, values in space.swept.items():
        if isinstance(values, Interval):
            # It is no round number, so a key that takes only whole ones refuses it.
            middle = values.low + (values.high - values.low) / math.e
            trials += [space.trial({key: values.spell(x)}) for x in (middle, values.high)]
        else:
            trials += [space.trial({key: value}) for value in values[1:]]
    if len({tasks.best_metric(trial.config) for trial in trials}) > 1:
        raise UserError("train.best_metric is what the search optimises, so it takes one value.")
    return trials


def _direction(metric: Metric) -> Literal["minimize", "maximize"]:
    return "minimize" if metric.minimize else "maximize"


def _study_name(space: Space, checked: list[Trial], matcher: Matcher) -> str:
    """It changes with all that would make two scores incomparable, and not with the bounds."""
    scales = {key: (interval.is_whole, interval.log) for key, interval in space.intervals.items()}
    lists = {key: values for key, values in space.swept.items() if key not in scales}
    parts = {str(sorted(scales.items())), str(sorted(lists.items()))}
    first, choices, varying = checked[0], [], set(scales)
    for trial in checked:
        if all(trial.values[key] == first.values[key] for key in scales):
            choices.append(trial.config)
        else:  # Other keys may follow an interval's, as the rate can follow the batch size.
            varying |= resume.changes(first.config, trial.config).keys()
    for config in choices:
        recipe = {
            k: v for k, v in recipe_for_scores(matcher.settled(config)).items() if k not in varying
        }
        recipe = {k: v for k, v in recipe.items() if (k, v) not in _NAME_ONLY_IF_SET.items()}
        recipe["train.best_metric"] = tasks.best_metric(config).name
        if isinstance(dataset := matcher.dataset(config), UserError):
            data, teacher = data_source(config), None
        else:
            data, teacher = dataset.fingerprint + dataset.spot_check, matcher.task(config, dataset)
        weights = matcher.initial_weights(config), teacher
        arithmetic = config.train.precision, config.data.loader, config.data.hardware_decoder
        evaluations = config.train.eval_every, config.train.eval_batches
        parts.add(str([sorted(recipe.items()), data, weights, arithmetic, evaluations]))
    name = space.first.hydra.sweeper.study_name or "swinmesh"
    return f"{name}-{identity.digest(sorted(parts))}"


def _other_inputs(trials: list[Trial]) -> set[str]:
    """What these trials' runs differ in that makes their scores incomparable."""
    return differences.unexplained(trials).keys() - {*ARITHMETIC, "changed"}


class Search(Trials):
    """The study is the record of the search. A trial that it has as running is resumed."""

    def __init__(
        self, space: Space, checked: list[Trial], matcher: Matcher, check: Callable[[Trial], None]
    ) -> None:
        super().__init__(space.root, matcher, [])
        self._space, self._check, self._keys = space, check, space.first.hydra.sweeper
        self._metric, self.total = tasks.best_metric(space.first), self._keys.n_trials
        self._open: dict[Path, list[optuna.Trial]] = {}
        """Optuna's trials that wait for each folder's run. It may suggest the same values again."""
        self._sizes: dict[Path, int] = {}
        self._pruned: set[Path] = set()
        self._failed: set[int] = set()
        """The numbers of Optuna's trials that have failed in this launch."""
        self._samplers = Samplers(space)
        self._scored: dict[Path, Trial] = {}
        """The trials whose scores the study has, or has some of."""
        self._mixed: set[str] = set()
        """The inputs in which a trial has differed from those. The search then ends."""

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        url = URL.create("sqlite", database=str((self.root / STUDY).absolute()))
        storage = optuna.storages.RDBStorage(url.render_as_string())
        name, others = _study_name(space, checked, matcher), optuna.get_all_study_names(storage)
        for when in ("unsplit", "no_val") if others and name not in others else ():
            adjust = partial(inputs.as_before, holdout_when=when)
            as_stored = [trial._replace(config=adjust(trial.config)) for trial in checked]
            if (earlier := _study_name(space, as_stored, matcher)) in others:
                log.info("The search goes on with the split and preprocessing that it began with.")
                name, space.adjust = earlier, adjust
                break
        if others and name not in others:
            log.warning(
                f"The recipe, its inputs or the searched keys are not those of the study in "
                f"{self.root / STUDY}. That one is kept, and a new one starts beside it."
            )
        pruner = self._keys.pruner
        self._study = optuna.create_study(
            storage=storage,
            study_name=name,
            direction=_direction(self._metric),
            pruner=instance(pruner, "hydra.sweeper.pruner") if pruner else None,
            load_if_exists=True,
        )
        study_id = storage.get_study_id_from_name(name)
        for stored in self._study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]):
            self._recall(stored)
        self._mixed |= _other_inputs(list(self._scored.values()))
        for stored in self._study.get_trials(states=[TrialState.RUNNING]):
            id = storage.get_trial_id_from_study_id_trial_number(study_id, stored.number)
            self._study.sampler = self._samplers.for_trial(stored.number, self._tried())
            self.waiting += self._begin(optuna.Trial(self._study, id))
        tried = self._tried()
        self.total = int(min(self.total, len(tried) + self._samplers.untried(tried)))

    @property
    def done(self) -> int:
        return len(self._tried()) - sum(map(len, self._open.values()))

    def _tried(self) -> list[FrozenTrial]:
        """Failures of earlier launches do not count, so the same command makes up for them."""
        every = self._study.get_trials(deepcopy=False)
        return [t for t in every if t.state in _COUNTED or t.number in self._failed]

    def _folder_of(self, stored: FrozenTrial) -> Path:
        return Path(os.path.normpath(self.root / stored.user_attrs["folder"]))

    def _recall(self, stored: FrozenTrial) -> None:
        values, folder = stored.user_attrs["values"], self._folder_of(stored)
        status: Status = "finished" if stored.state is TrialState.COMPLETE else "pruned"
        scores = read_scores(folder) if status == "finished" else {}
        trial = self._space.trial(values).in_folder(folder)
        self.matcher.keep(trial)
        self.trials[folder] = self._scored[folder] = trial
        self.results[folder] = Result.of(trial.values, folder, status, scores)

    def ask(self) -> list[Trial]:
        while len(tried := self._tried()) < self.total and not self._mixed:
            number = len(self._study.get_trials(deepcopy=False))
            self._study.sampler = self._samplers.for_trial(number, tried)
            if trials := self._begin(self._study.ask()):
                return trials
        return []

    def _suggest(self, asked: optuna.Trial) -> dict[str, str | None]:
        values: dict[str, str | None] = {}
        for key, choices in self._space.swept.items():
            if not isinstance(choices, Interval):
                values[key] = str(asked.suggest_categorical(key, choices))
            else:
                suggest: Any = asked.suggest_int if choices.is_whole else asked.suggest_float
                values[key] = choices.spell(
                    suggest(key, choices.low, choices.high, log=choices.log)
                )
        return values

    def _begin(self, asked: optuna.Trial) -> list[Trial]:
        """The trial to run for it, unless its outcome is known or on its way."""
        values = asked.user_attrs.get("values") or self._suggest(asked)
        asked.set_user_attr("values", values)
        labels = self._space.labels(values)
        known = folder = next((f for f, r in self.results.items() if r.values == labels), None)
        if folder is None:
            try:
                self._check(trial := self._space.trial(values))
            except UserError as error:
                log.warning(str(error))
                folder = self.root / folder_name(labels)
                self.results[folder] = Result(labels, folder, "failed", {}, str(error))
            else:
                folder = self.add(*self.matcher.place([trial])).folder
        asked.set_user_attr("folder", os.path.relpath(folder, self.root))
        self._open.setdefault(folder, []).append(asked)
        if self.results[folder].status != "waiting":
            self._tell(self.results[folder])
        return [self.trials[folder]] if not known and folder in self._open else []

    def _foreign(self, folder: Path) -> set[str]:
        """The inputs of that run which are not those of the other trials, or of this launch."""
        trial, recorded = self.trials[folder], identity.read(folder)
        config = trial.config
        if stored := resume.stored_config(folder):
            config = config.with_data(inputs.inherited(config, stored, recorded))
        named = {"initial_weights": self.matcher.initial_weights(config)}
        if not isinstance(dataset := self.matcher.dataset(config), UserError):
            named |= {"dataset": dataset.fingerprint, "spot_check": dataset.spot_check}
            named["task"] = self.matcher.task(config, dataset)
        changed = {
            key for key, value in named.items() if value and recorded.get(key, value) != value
        }
        changed = {"dataset" if key == "spot_check" else key for key in changed}
        return changed or _other_inputs([*self._scored.values(), trial])

    def _report(self, folder: Path, *, is_running: bool = False) -> list[float]:
        """Tell Optuna the evaluations that it does not have yet, and return all.

        While a trial runs, one counts once a later step is logged, so the last one prunes nothing.
        """
        lines = records(folder)
        end = lines[-1]["step"] if lines and is_running else math.inf
        found = (r.get(self._metric.name) for r in lines if is_evaluation(r) and r["step"] < end)
        scores = [math.nan if score is None else score for score in found]
        if is_running and folder not in self._scored and (not scores or self._foreign(folder)):
            return []
        self._scored[folder] = self.trials[folder]
        for asked in self._open[folder]:
            known = self._study.get_trials(deepcopy=False)[asked.number].intermediate_values
            for step, score in enumerate(scores, 1):
                if step not in known:
                    asked.report(score, step)
        return scores

    def to_prune(self, running: Iterable[Trial]) -> list[Trial]:
        for trial in running:
            file = trial.folder / "metrics.jsonl"
            size = file.stat().st_size if file.exists() else 0
            if size != self._sizes.get(trial.folder, 0) and trial.folder not in self._pruned:
                self._sizes[trial.folder] = size
                scores = self._report(trial.folder, is_running=True)
                if scores and self._open[trial.folder][0].should_prune():
                    self._pruned.add(trial.folder)
        return [trial for trial in running if trial.folder in self._pruned]

    def outcome(self, exit: Exit) -> Result:
        is_pruned = exit.trial.folder in self._pruned
        if is_pruned and read_scores(exit.trial.folder):  # It was as good as done.
            exit = exit._replace(status=0)
        result = super().outcome(exit)
        if is_pruned and not result.scores:
            result = result._replace(status="pruned", error="")
        self._tell(result)
        return result

    def _tell(self, result: Result) -> None:
        if result.status in ("interrupted", "stopped"):
            return
        if result.status != "failed" and (inputs := self._foreign(result.folder)):
            self._mixed |= inputs  # It stays open, and runs again if those inputs are put back.
            return
        scores = [] if result.status == "failed" else self._report(result.folder)
        for asked in self._open.pop(result.folder):
            if result.status == "pruned":
                self._study.tell(asked, state=TrialState.PRUNED)
            elif scores and math.isfinite(scores[-1]):
                self._study.tell(asked, scores[-1])
            else:
                self._study.tell(asked, state=TrialState.FAIL)
                self._failed.add(asked.number)

    def report(self, command: str, search: Ranking | None = None) -> None:
        if self._mixed:
            report.write_csv(self.root, self.rows())
            raise UserError(
                f"The trials differ in {first_few(sorted(self._mixed))}, which no searched key "
                f"explains, so the search has stopped. {self.root / report.CSV} has their "
                "scores. Undo the change and run the same command, or choose another run.dir to "
                "search on what is there now."
            )
        complete = self._study.get_trials(states=[TrialState.COMPLETE])
        sign = 1 if self._metric.minimize else -1
        ranked = sorted(complete, key=lambda trial: sign * (trial.value or 0.0))
        scores = {self._folder_of(t): t.value or 0.0 for t in ranked}
        super().report(command, Ranking(self._metric.name, scores))
        if ranked:
            values = ranked[0].user_attrs["values"]
            best = {
                "name": "optuna",
                "best_params": {key: as_value(key, value) for key, value in values.items()},
                "best_value": ranked[0].value,
            }
            atomic.write(self.root / report.BEST, yaml.safe_dump(best))
            log.info(
                f"\nThe best {self._metric.name} is {ranked[0].value:.4g}, with "
                f"{describe(values)}, in {next(iter(scores))}."
            )

    def check_failures(self, advice: str = _OTHERS_INSTEAD) -> None:
        if len(self._failed) > self._keys.max_failure_rate * self.total:
            super().check_failures(advice)
