"""What runs differ in. A report has a column for each, and pools only runs that agree in all."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from swinmesh.configs import compose, composer, yaml_files
from swinmesh.configs.schema import FRAMING_AND_COLOUR
from swinmesh.run import identity, resume
from swinmesh.run.identity import ARITHMETIC, digest
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.settings import flatten
from swinmesh.runtime.text import as_typed
from swinmesh.swin.weights.metadata import reading_of
from swinmesh.tools.sweep.grid import Trial
from swinmesh.tools.sweep.matching import data_source, recipe_for_scores

LONGEST_VALUE = 40
CHOICES = "model.name", "optim._target_", "schedule._target_", "task._target_"
"""Each tells the option of a group."""
PHASES = "curriculum.phases"

Keys = dict[str, str]

_DIGESTS = {
    "dataset": "dataset",
    "image_content": "spot_check",
    "task": "task",
    "module": "module",
    "initial_weights": "initial_weights",
}
"""The columns for a run's inputs, and where its identity records each."""
_DATA = "dataset", "image_content"
_NOT_ALWAYS_RECORDED = *_DATA, "initial_weights"
_STAND_INS = "data.root", "data.train", "data.val", "data.loader", "train.precision"


def _facts(recorded: Mapping[str, Any]) -> Keys:
    """A run's identity as the values of columns. What the run has not recorded is left out."""
    if not recorded:
        return {}
    facts = {name: recorded[key][:6] for name, key in _DIGESTS.items() if key in recorded}
    facts["left_out"] = recorded.get("seen", "none")  # The images that earlier weights had seen.
    facts |= {name: recorded[name] for name in ARITHMETIC if name in recorded}
    was = [pair for change in recorded.get("changes", []) for pair in change["was"].items()]
    return facts | {"changed": ", ".join(f"{k} was {json.dumps(v):.40}" for k, v in was) or "no"}


def _varies(name: str, facts: Iterable[Keys]) -> bool:
    return len({own[name] for own in facts if name in own}) > 1


def _columns(names: Collection[str]) -> list[str]:
    """Other files have other content, which then needs no column of its own."""
    return [name for name in names if name != "image_content" or "dataset" not in names]


def _code(records: Sequence[Mapping[str, Any]]) -> list[Keys]:
    """A column if some runs have different code under one name. Another name is another key."""
    every = [record.get("code", {}) for record in records]
    edited = sorted({name for own in every for name in own if _varies(name, every)})
    versions = [[own[name] for name in edited if name in own] for own in every]
    return [{"code": digest(own) if own else ""} if edited else {} for own in versions]


def unexplained(trials: Sequence[Trial]) -> dict[str, dict[Path, str]]:
    """What a sweep's finished trials differ in though they asked for the same, and their values.

    That happens when the data or the user's code changes during a sweep, or `auto` meets different
    GPUs, or stored runs have settled on another preprocessing.
    """
    facts: dict[Path, Keys] = {}
    by_request: dict[tuple[str, object], list[Keys]] = {}
    records = [identity.read(trial.folder) for trial in trials]
    for trial, recorded, code in zip(trials, records, _code(records), strict=True):
        config = trial.config
        data = data_source(config), config.seed if "held_out" in recorded else None
        arithmetic = config.train.precision, config.data.loader, config.data.hardware_decoder
        requests: dict[str, object] = {
            "task": config.task.teacher,
            "initial_weights": config.model.weights,
            "left_out": data,
        }
        requests |= dict.fromkeys(_DATA, data) | dict.fromkeys(ARITHMETIC, arithmetic)
        facts[trial.folder] = own = _facts(recorded) | code
        if code and "code" in config.run.accept:  # A search ranks across an accepted change.
            others = "" if own.get("changed", "no") == "no" else f", {own['changed']}"
            own["changed"] = f"code {own.pop('code')}{others}"
        asked = config.data.model_dump(mode="json", include=set(FRAMING_AND_COLOUR))
        # The means of bands also follow from how they are read, and from what is held out.
        sample = [data[1], reading_of(dict(config.data))] if "sampled" in recorded else None
        inputs = str([asked, data[0], config.data.size, config.model.weights, sample])
        for key, value in recorded.get("preprocessing", asked).items():
            own[f"data.{key}"], requests[f"data.{key}"] = str(value).replace(" ", ""), inputs
        for name in own:
            by_request.setdefault((name, requests.get(name)), []).append(own)
    names = dict.fromkeys(name for (name, _), group in by_request.items() if _varies(name, group))
    return {n: {folder: own.get(n, "") for folder, own in facts.items()} for n in _columns(names)}


def _circumstances(folders: Sequence[Path], configs: Sequence[Mapping[str, str]]) -> list[Keys]:
    """Data, code, arithmetic and changes. If a run has no record, keys of `configs` stand in."""
    records = [identity.read(folder) for folder in folders]
    if not all(records):
        facts = [{key: config.get(key, "null") for key in _STAND_INS} for config in configs]
    else:
        facts = _pool_held_out(records, [config["seed"] for config in configs])
    facts = [own | code for own, code in zip(facts, _code(records), strict=True)]
    # A run without a teacher differs from one with, but unrecorded content is only unknown.
    every = dict.fromkeys(name for own in facts for name in own)
    names = _columns([n for n in every if n not in _NOT_ALWAYS_RECORDED or _varies(n, facts)])
    return [{name: own.get(name, "") for name in names} for own in facts]


def _pool_held_out(records: Sequence[Mapping[str, Any]], seeds: Sequence[str]) -> list[Keys]:
    """The seed chooses a held-out part, and so changes the fingerprint of one dataset.

    Such a dataset goes by its root and class counts instead, unless that would hide a difference
    between two runs of one seed.
    """
    exact, pooled = [_facts(record) for record in records], []
    fingerprints: dict[tuple[str, str], object] = {}
    for record, own, seed in zip(records, exact, seeds, strict=True):
        if "held_out" not in record:
            pooled.append(own)
            continue
        name = digest([record["class_counts"], record.get("root")])
        fingerprint = [own.get(key) for key in _DATA]
        if fingerprints.setdefault((name, seed), fingerprint) != fingerprint:
            return exact
        pooled.append(own | dict.fromkeys(_DATA, name))
    return pooled


def _spelt(keys: Mapping[str, Any]) -> Keys:
    def spell(value: Any) -> str:
        if isinstance(value, list) and len(json.dumps(value)) > LONGEST_VALUE:
            return f"{len(value)} entries ({digest(value)})"
        return as_typed(value)

    return {key: spell(value) for key, value in keys.items()}


def _recipe(folder: Path) -> Keys:
    try:
        config = resume.stored_config(folder)
    except UserError:
        raise UserError(f"{folder / 'config.yaml'} is not the config of a swinmesh run.") from None
    assert config is not None
    keys = _spelt(recipe_for_scores(config))
    # They follow from the data, and would keep apart the seeds that hold out other images.
    keys |= dict.fromkeys(identity.read(folder).get("sampled", ()), "sampled")
    curricula = {shipped[PHASES]: name for name, shipped in _shipped("curriculum").items()}
    return keys | {PHASES: curricula.get(keys[PHASES], keys[PHASES])}


@cache
def _shipped(group: str) -> dict[str, Keys]:
    """For each option of a group, the recipe that it alone gives."""
    options = composer.groups()[group]
    return {name: _spelt(resume.recipe(compose.load([f"{group}={name}"]))) for name in options}


def _differing(every: Sequence[Keys]) -> list[str]:
    keys = dict.fromkeys(key for keys in every for key in keys)
    return [key for key in keys if len({keys.get(key) for keys in every}) > 1]


def _recipe_keys(recipes: Sequence[Keys]) -> list[str]:
    """Those that differ, less those that only follow from a group's option."""
    found = _differing(recipes)
    for choice in [choice for choice in CHOICES if choice in found]:
        group = choice.partition(".")[0]
        by_value = {keys[choice]: keys for keys in _shipped(group).values()}
        options = [by_value.get(recipe[choice], {}) for recipe in recipes]
        for key in [key for key in found if key.startswith(f"{group}.") and key != choice]:
            if all(r.get(key) == o.get(key) for r, o in zip(recipes, options, strict=True)):
                found.remove(key)
    return found


def _repeat(rows: Sequence[Keys]) -> tuple[int, int] | None:
    return next(((rows.index(row), i) for i, row in enumerate(rows) if row in rows[:i]), None)


def differences(folders: Sequence[Path]) -> list[Keys]:
    """Each run's values of all that a score depends on, where the runs differ."""
    recipes = [_recipe(folder) for folder in folders]
    stored = [_spelt(dict(flatten(yaml_files.load(folder / "config.yaml")))) for folder in folders]
    others = _circumstances(folders, stored)
    rows: list[Keys] = [{} for _ in folders]

    def add(every: Sequence[Keys], keys: Sequence[str]) -> None:
        for row, own in zip(rows, every, strict=True):
            row.update({key: own.get(key, "") for key in keys})

    add(recipes, _recipe_keys(recipes))
    add(others, _differing(others))
    if _repeat(rows):  # They may compare ways of carrying out one run.
        keys = [k for k in _differing(stored) if k not in recipes[0] and not k.startswith("run.")]
        add(stored, keys)
    if twins := _repeat(rows):
        first, second = (folders[index] for index in twins)
        raise UserError(
            f"{first} and {second} hold the same run, which would count twice. Leave one out."
        )
    return rows
