"""Finding the stored run of each trial, by its recipe, data and arithmetic, under any name."""

import itertools
import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

from swinmesh.checkpoint.files import saved
from swinmesh.checkpoint.reader import upgrade
from swinmesh.checkpoint.run_dir import is_claimed
from swinmesh.configs import compose, yaml_files
from swinmesh.configs.schema import (
    FITTED,
    FRAMING_AND_COLOUR,
    SETTLED,
    SPLIT_RULES,
    Config,
    in_recipe,
    role,
)
from swinmesh.data.dataset import Dataset, open_dataset
from swinmesh.engine.precision import Precision
from swinmesh.run import identity, inputs, own_code, preprocessing, resume, tasks
from swinmesh.run.identity import ARITHMETIC
from swinmesh.run.own_code import Objects
from swinmesh.runtime.devices import cpu_has_bf16
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.settings import Role, flatten
from swinmesh.runtime.text import shell
from swinmesh.swin import edits
from swinmesh.swin.weights.shapes import measure
from swinmesh.swin.weights.sources import Weights, open_weights
from swinmesh.tools.sweep.grid import Trial, describe
from swinmesh.tools.sweep.launcher import CONFIG
from swinmesh.tools.sweep.results import read_scores

log = logging.getLogger(__name__)
_PRECISION = ARITHMETIC["precision"]


class Run(NamedTuple):
    """A folder in which a trial has run, or is about to."""

    folder: Path
    config: Config
    recipe: dict[str, Any]
    keys: dict[str, Any]
    """All of its stored config, dotted."""
    identity: dict[str, Any]
    finished: bool


def recipe_for_scores(config: Config) -> dict[str, Any]:
    """The recipe without our trackers, which change no score."""
    hooks = {name: hook for name, hook in config.hooks.items() if hook}
    ours = tuple(f"hooks.{n}." for n, hook in hooks.items() if hook.target.startswith("swinmesh."))
    return {k: v for k, v in resume.recipe(config).items() if not k.startswith(ours)}


def _recipe(config: Config) -> dict[str, Any]:
    return {key: value for key, value in recipe_for_scores(config).items() if value is not None}


def _stated(recipe: dict[str, Any], free: frozenset[str]) -> frozenset[tuple[str, object]]:
    def frozen(value: Any) -> object:
        if isinstance(value, dict):
            return frozenset((key, frozen(inner)) for key, inner in value.items())
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return frozenset((k, frozen(v)) for k, v in recipe.items() if k not in free and in_recipe(k))


def _runs(root: Path) -> Iterable[Run]:
    for folder in sorted(root.glob("*/")):
        if not (files := _configs(folder)):
            continue
        try:
            tree = yaml_files.load(files[0])
            config, keys = compose.recipe_of(upgrade(tree)), dict(flatten(tree))
        except (OSError, ValueError, AttributeError, TypeError) as error:
            log.warning(f"{files[0]} is not the config of a run, so it is left alone: {error}")
            continue
        finished = bool(read_scores(folder))
        yield Run(folder, config, _recipe(config), keys, identity.read(folder), finished)


def _configs(folder: Path) -> list[Path]:
    return [file for file in (folder / "config.yaml", folder / CONFIG) if file.exists()]


class Matcher:
    """Gives each trial a folder: that of a run which matches it, or else an empty one.

    The runs in the sweeps `others` count too. `device` is where the trials will run; None
    stands for a cluster, where `auto` cannot be resolved from here.
    """

    def __init__(self, root: Path, others: Iterable[Path], device: torch.device | None) -> None:
        self._root, self._device = root, device
        self._runs = {run.folder: run for run in _runs(root)}
        for other in others:
            is_running = is_claimed(other)  # It then keeps its unfinished runs.
            self._runs |= {r.folder: r for r in _runs(other) if r.finished or not is_running}
        # `auto` on a CPU keeps a sweep's fp32, as it keeps that of a run, so that trials pair up.
        own = [run for run in self._runs.values() if run.folder.parent == root]
        chosen = {
            run.identity.get("precision") for run in own if run.keys.get(_PRECISION) == "auto"
        }
        on_cpu = device is not None and device.type == "cpu"
        self._keeps_fp32 = on_cpu and cpu_has_bf16() and chosen - {None} == {"fp32"}
        # Likewise, a sweep from before `data.read_as` goes on with RGB.
        self._keeps_rgb = any("data.read_as" not in run.keys for run in own)
        self._settled: dict[str, dict[str, Any]] = {}
        self._by_recipe: dict[frozenset[str], dict[object, list[Run]]] = {}
        self._taken: set[Path] = set()
        self._datasets: dict[tuple[str, int | None], Dataset | UserError] = {}
        self._tasks: dict[str, str | None] = {}
        self._code: dict[str, own_code.Record] = {}
        self._weights = cache(_digest_and_description)
        self._has_warned = False

    def place(self, trials: Sequence[Trial]) -> list[Trial]:
        """No run serves two trials."""
        trials = [t._replace(config=self._in_own_reading(t.config)) for t in trials]
        trials, matches = list(map(self._in_own_precision, trials)), []
        for index, trial in enumerate(trials):
            for run in self._candidates(trial):
                changes = self._changes(trial, run).keys()
                if not changes or (run.folder.parent == self._root and changes <= _accepted(trial)):
                    # A run that needs no change is best, then a finished one, then a namesake.
                    drawbacks = bool(changes), not run.finished, run.folder != trial.folder
                    matches.append((drawbacks, index, run.folder))
        found: dict[int, Path] = {}
        for _, index, folder in sorted(matches):
            if index not in found and folder not in self._taken:
                found[index] = folder
                self._taken.add(folder)
        return [t.in_folder(found.get(i) or self._new_folder(t)) for i, t in enumerate(trials)]

    def _in_own_reading(self, config: Config) -> Config:
        is_open = self._keeps_rgb and config.data.read_as == "auto"
        return config.with_data({"read_as": "rgb"}) if is_open else config

    def _in_own_precision(self, trial: Trial) -> Trial:
        is_open = trial.config.train.precision == "auto" and _PRECISION not in trial.values
        if not (self._keeps_fp32 and is_open):
            return trial
        *words, folder = trial.arguments
        config = trial.config.changed("train", precision="fp32")
        return Trial(trial.values, config, [*words, f"{_PRECISION}=fp32", folder])

    def _candidates(self, trial: Trial) -> list[Run]:
        """The runs whose recipe agrees with the trial's wherever it must."""
        config = trial.config
        inherited = {*SETTLED, *FITTED, *(SPLIT_RULES if config.run.accept else ())} - config.given
        if (free := frozenset(inherited | _accepted(trial))) not in self._by_recipe:
            self._by_recipe[free] = defaultdict(list)
            for run in self._runs.values():
                self._by_recipe[free][_stated(run.recipe, free)].append(run)
        return self._by_recipe[free].get(_stated(_recipe(config), free), [])

    def keep(self, trial: Trial) -> None:
        """For a trial that a search has scored already. No other gets its folder."""
        self._taken.add(trial.folder)
        run = self._runs.get(trial.folder)
        if run and (changes := self._other_code(trial.config, run)).keys() - _accepted(trial):
            raise UserError(
                f"The search has scored {run.folder}, and {changes['code']} since. For a new "
                "search, choose another run.dir. To rank old and new trials together, add "
                "'run.accept=[code]'."
            )

    def is_finished(self, trial: Trial) -> bool:
        """For a trial that has been placed."""
        run = self._runs.get(trial.folder)
        return run is not None and run.finished and not self._changes(trial, run)

    def unused(self) -> int:
        """The finished runs in this sweep's folder that no trial has matched."""
        spare = (run for run in self._runs.values() if run.folder not in self._taken)
        return sum(run.finished and run.folder.parent == self._root for run in spare)

    def _new_folder(self, trial: Trial) -> Path:
        numbered = (Path(f"{trial.folder}@{number}") for number in itertools.count(2))
        every = itertools.chain([trial.folder], numbered)
        folder = next(f for f in every if f not in self._taken and not _configs(f))
        self._taken.add(folder)
        run = self._runs.get(trial.folder)
        if run and not self._has_warned and (changes := self._changes(trial, run)):
            self._has_warned, accept = True, ""
            if all(map(_can_be_accepted, changes)):
                words = shell(f"run.accept=[{','.join(changes)}]")
                accept = f" To continue the stored runs instead, add {words}."
            log.warning(
                f"{run.folder} holds another run than the trial {describe(trial.values)}: "
                f"{'; '.join(changes.values())}. Such runs are kept, and their trials start anew, "
                f"this one in {folder}.{accept}"
            )
        return folder

    def _changes(self, trial: Trial, run: Run) -> dict[str, str]:
        """Each thing that differs, with a clause that says how."""
        config = trial.config.with_data(inputs.inherited(trial.config, run.config, run.identity))
        if any(f"data.{key}" not in config.given for key in (*FRAMING_AND_COLOUR, "read_as")):
            # The run was given a value that the trial leaves open.
            config = self.settled(config)
        elif run.identity:  # Until it has started, a run has the config of its trial.
            config = config.fitted()
        keys = dict(flatten(config.plain()))
        is_same = run.finished and run.recipe == _recipe(config)
        changes = {} if is_same else resume.changes(run.config, config)
        expected = self.arithmetic(config)
        for name, key in ARITHMETIC.items():
            if name in expected and name in run.identity:
                was, now = run.identity[name], expected[name]
            else:
                was, now = run.keys.get(key, keys[key]), keys[key]
            if was != now:
                changes[key] = f"{key} was {was}, and is now {now}"
        # Trials such as model.kernels=fused,plain give the same scores, but each is to be run.
        for key in trial.values:
            is_location = key.removeprefix("data.") in config.data.location
            if (
                role(key) is Role.EXECUTION
                and not is_location
                and run.keys.get(key) != keys.get(key)
            ):
                changes[key] = f"{key} was {run.keys.get(key)}, and is now {keys.get(key)}"
        if changes.keys() <= _accepted(trial):
            changes |= self._other_inputs(config, run) | self._other_code(config, run)
            first = run.identity.get("initial_weights")
            if first and self.initial_weights(config) not in (None, first):
                changes["initial_weights"] = (
                    f"it began with other weights than {config.model.weights}"
                )
        return changes

    def _other_code(self, config: Config, run: Run) -> dict[str, str]:
        """A run that has saved nothing, as after a bug in that code, starts again in place."""
        if "code" not in run.identity or not (run.finished or saved(run.folder)):
            return {}
        return own_code.differences(run.identity["code"], self._code_of(config))

    def _other_inputs(self, config: Config, run: Run) -> dict[str, str]:
        was = run.identity
        if "module" in was:
            return {"module": "its model was passed from Python"}
        if not was or isinstance(dataset := self.dataset(config), UserError):
            return self._without_fingerprint(config, run)
        teacher = self.task(config, dataset) if "task" in was else None
        return identity.other_inputs(was, dataset, teacher or was.get("task"))

    def _without_fingerprint(self, config: Config, run: Run) -> dict[str, str]:
        if run.config.data.location != config.data.location:
            return {"dataset": "the dataset is in another place"}
        if not run.finished or isinstance(dataset := self.dataset(config), UserError):
            return {}
        result = json.loads((run.folder / "result.json").read_bytes())
        if (count := result["count"] + len(result.get("skipped", ()))) != len(dataset.val):
            return {"dataset": f"it was scored on {count:,} images, not {len(dataset.val):,}"}
        if "dataset" in config.run.accept:
            return {}
        return {"dataset": "no checkpoint is left to say whether it had these images"}

    def arithmetic(self, config: Config) -> dict[str, str]:
        """What the trial will record, as far as that is known before it starts."""
        if self._device and self._device.type == "cpu":
            return identity.arithmetic(config, self._device)
        known: dict[str, str] = {"precision": config.train.precision, "loader": config.data.loader}
        if self._device:
            known["precision"] = Precision.choose(config.train.precision, self._device).name
        if config.data.hardware_decoder is False:
            known["hardware_decoder"] = "off"
        return {name: value for name, value in known.items() if value != "auto"}

    def dataset(self, config: Config) -> Dataset | UserError:
        """The trial's dataset, or why it cannot be opened on this machine."""
        target = tasks.without_teacher(config).target_kind
        where = f"{data_source(config)} {type(target)}"
        for key in (where, None), (where, config.seed):
            if key in self._datasets:
                return self._datasets[key]
        try:
            dataset = open_dataset(config.data, seed=config.seed, target=target)
        except UserError as error:
            self._datasets[where, None] = error
            return error
        self._datasets[where, config.seed if dataset.held_out else None] = dataset
        return dataset

    def settled(self, config: Config) -> Config:
        """With the preprocessing that a new run would take, as far as that is known here."""
        config = self._in_own_reading(config)
        if isinstance(dataset := self.dataset(config), UserError):
            return config
        request = config.data, sorted(config.given), config.model.weights, dataset.fingerprint
        if (key := str(request)) not in self._settled:
            found, weights = config, self._weights(config.model.weights)[1]
            with suppress(UserError):  # The trial will report it.
                found = preprocessing.reading(config, dataset, weights)
                found = preprocessing.preprocessing(found, dataset, weights)
            self._settled[key] = {
                name: own for name, own in found.data if f"data.{name}" in SETTLED
            }
        return config.with_data(self._settled[key]).fitted()

    def task(self, config: Config, dataset: Dataset) -> str | None:
        """The task's fingerprint; None if it cannot be set up on this machine."""
        if (key := config.task.model_dump_json()) not in self._tasks:
            task = tasks.of_config(config)
            try:
                tasks.set_up(task, config, dataset, torch.device("cpu"))
            except UserError as error:
                log.warning(f"Whether the stored runs had this teacher is not checked: {error}")
            self._tasks[key] = task.fingerprint
        return self._tasks[key]

    def _code_of(self, config: Config) -> own_code.Record:
        """The user's code that the trial will record; empty if it cannot be imported here."""
        if (key := str(own_code.names(config))) not in self._code:
            try:
                self._code[key] = own_code.record(config, Objects())
            except UserError as error:
                self._code[key] = {}
                log.warning(f"Whether the stored runs had your code is not checked: {error}")
        return self._code[key]

    def initial_weights(self, config: Config) -> str | None:
        """The digest of `model.weights`; None without any, or if they cannot be opened here."""
        return self._weights(config.model.weights)[0]


def _digest_and_description(source: str | None) -> tuple[str | None, Weights | None]:
    if source:
        try:
            weights = open_weights(source)
            stated = replace(weights.metadata, settings=measure(weights))
            described = replace(weights, tensors={}, derived={}, metadata=stated)
            return edits.digest(weights.tensors), described
        except UserError as error:
            log.warning(f"Stored runs match by the path in model.weights alone: {error}")
    return None, None


def data_source(config: Config) -> str:
    """The keys that a dataset's fingerprint depends on, beside the seed of a held-out part."""
    synthetic = {"synthetic_train", "synthetic_val", "synthetic_classes"}
    # It also names a study, and stored ones were named without the keys that had these values.
    usual = {"holdout_when": "unsplit", "holdout_seed": None, "copies": "keep"}
    splitting = (key for key, value in usual.items() if getattr(config.data, key) != value)
    keys = {"kind", "holdout", *splitting, *synthetic, *config.data.location}
    return str(config.data.model_dump(include=keys))


def _can_be_accepted(key: str) -> bool:
    return key in ("dataset", "teacher", "code") or role(key) is Role.RECIPE


def _accepted(trial: Trial) -> set[str]:
    """What may differ in a run that the trial continues. A swept key tells trials apart."""
    return set(filter(_can_be_accepted, trial.config.run.accept)) - trial.values.keys()
