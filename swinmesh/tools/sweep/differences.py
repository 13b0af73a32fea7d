"""What runs differ in. A report has a column for each, and pools only runs that agree in all."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from swinmesh.configs import compose, yaml_files
from swinmesh.configs.schema import flatten
from swinmesh.errors import UserError
from swinmesh.tools.sweep.grid import Trial
from swinmesh.tools.sweep.matching import ARITHMETIC, data_source
from swinmesh.tools.wiring import identity, resume
from swinmesh.tools.wiring.identity import digest

LONGEST_VALUE = 40
CHOICES = "model.name", "optim._target_", "schedule._target_", "task._target_"
"""Each tells the option of a group."""

Keys = dict[str, str]


def _spelt(keys: Mapping[str, Any]) -> Keys:
    def spell(value: Any) -> str:
        if isinstance(value, list) and len(json.dumps(value)) > LONGEST_VALUE:
            return f"{len(value)} entries ({digest(value)})"
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))

    return {key: spell(value) for key, value in keys.items()}


def _recipe(folder: Path) -> Keys:
    try:
        config = resume.stored_config(folder)
    except UserError:
        raise UserError(f"{folder / 'config.yaml'} is not the config of a swinmesh run.") from None
    assert config is not None
    ours = [
        name for name, hook in config.hooks.items() if hook and hook.target.startswith("swinmesh.")
    ]
    trackers = tuple(f"hooks.{name}." for name in ours)
    return _spelt({k: v for k, v in resume.recipe(config).items() if not k.startswith(trackers)})


@cache
def _shipped(choice: str) -> dict[str, Keys]:
    """For each value of a choice, the recipe that its option alone gives."""
    group = choice.partition(".")[0]
    configs = (compose.load([f"{group}={option}"]) for option in compose.groups()[group])
    return {keys[choice]: keys for keys in (_spelt(resume.recipe(c)) for c in configs)}


def _differing(every: Sequence[Keys]) -> list[str]:
    keys = dict.fromkeys(key for keys in every for key in keys)
    return [key for key in keys if len({keys.get(key) for keys in every}) > 1]


def _recipe_keys(recipes: Sequence[Keys]) -> list[str]:
    """Those that differ, less those that only follow from a group's option."""
    found = _differing(recipes)
    for choice in [choice for choice in CHOICES if choice in found]:
        options = [_shipped(choice).get(recipe[choice], {}) for recipe in recipes]
        group = f"{choice.partition('.')[0]}."
        for key in [key for key in found if key.startswith(group) and key != choice]:
            if all(r.get(key) == o.get(key) for r, o in zip(recipes, options, strict=True)):
                found.remove(key)
    return found


def _facts(recorded: Mapping[str, Any]) -> Keys:
    """A run's identity, as the values of columns. What the run has not recorded is left out."""
    digests = {
        "dataset": "dataset",
        "image_content": "spot_check",
        "task": "task",
        "module": "module",
    }
    facts = {name: recorded[key][:6] for name, key in digests.items() if key in recorded}
    facts |= {name: recorded[name] for name in ARITHMETIC if name in recorded}
    was = [pair for change in recorded.get("changes", []) for pair in _spelt(change["was"]).items()]
    changed = ", ".join(f"{key} was {value[:LONGEST_VALUE]}" for key, value in was)
    return facts | ({"changed": changed or "no"} if recorded else {})


def _varies(name: str, facts: Iterable[Keys]) -> bool:
    return len({own[name] for own in facts if name in own}) > 1


def _columns(names: Collection[str]) -> list[str]:
    """Other files have other content, which then needs no column of its own."""
    return [name for name in names if name != "image_content" or "dataset" not in names]


def unexplained(trials: Sequence[Trial]) -> dict[str, dict[Path, str]]:
    """What a sweep's finished trials differ in though they asked for the same, and their values.

    That happens when the data changes during a sweep, or `auto` meets different GPUs.
    """
    facts: dict[Path, Keys] = {}
    alike: dict[tuple[str, object], list[Keys]] = {}
    for trial in trials:
        config, recorded = trial.config, identity.read(trial.folder)
        data = data_source(config), config.seed if "held_out" in recorded else None
        arithmetic = config.train.precision, config.data.loader, config.data.hardware_decoder
        asked: dict[str, object] = {
            "dataset": data,
            "image_content": data,
            "task": config.task.teacher,
        }
        asked |= dict.fromkeys(ARITHMETIC, arithmetic)
        facts[trial.folder] = own = _facts(recorded)
        for name in own:
            alike.setdefault((name, asked.get(name)), []).append(own)
    names = dict.fromkeys(name for (name, _), group in alike.items() if _varies(name, group))
    return {n: {folder: own.get(n, "") for folder, own in facts.items()} for n in _columns(names)}


def _circumstances(folders: Sequence[Path], stored: Sequence[Keys]) -> list[Keys]:
    """The data, the arithmetic and any changes. Keys stand in if a run has not recorded them."""
    records = [identity.read(folder) for folder in folders]
    if not all(records):
        keys = "data.root", "data.train", "data.val", "data.loader", "train.precision"
        return [{key: own.get(key, "null") for key in keys} for own in stored]
    exact = [_facts(recorded) for recorded in records]
    # A held-out part follows the seed, and so does the fingerprint.
    rough = [
        own
        | dict.fromkeys(("dataset", "image_content"), digest([r["class_counts"], r.get("root")]))
        if "held_out" in r
        else own
        for r, own in zip(records, exact, strict=True)
    ]
    by_seed = [(own["seed"], facts["dataset"]) for own, facts in zip(stored, rough, strict=True)]
    data = [(own["dataset"], own.get("image_content")) for own in exact]
    facts = rough if len(set(by_seed)) == len(set(zip(by_seed, data, strict=True))) else exact
    # A run without a teacher differs from one with, but an old run's images are only unknown.
    every = dict.fromkeys(name for own in facts for name in own)
    names = [name for name in every if name != "image_content" or _varies(name, facts)]
    kept = _columns([name for name in names if name != "dataset" or _varies(name, facts)])
    return [{name: own.get(name, "") for name in kept} for own in facts]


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
        add(
            stored,
            [k for k in _differing(stored) if k not in recipes[0] and not k.startswith("run.")],
        )
    if twins := _repeat(rows):
        first, second = (folders[index] for index in twins)
        raise UserError(
            f"{first} and {second} hold the same run, which would count twice. Leave one out."
        )
    return rows
