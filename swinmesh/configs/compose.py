"""From overrides to a checked `Config`."""

import hashlib
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from swinmesh.configs import hydra_keys, remarks
from swinmesh.configs.composer import Composer
from swinmesh.configs.overrides import Override, for_hydra, split, unknown_key
from swinmesh.configs.schema import FITTED, SETTLED, SPLIT_RULES, Config, fields, role, sections
from swinmesh.data.settings import DESCRIPTION, SPLITTING
from swinmesh.runtime.errors import UserError, suggest
from swinmesh.runtime.plugins import resolve
from swinmesh.runtime.settings import Plugin, Role, not_valid
from swinmesh.runtime.startup import importing_torch

_LOCATION = [f"data.{key}" for key in ("root", *DESCRIPTION, *SPLITTING)]
# Outside the recipe, but they say where a run's data was, its default size, and when it was scored.
_STILL_MATTER = *_LOCATION, "model.native_size", "train.eval_every", "train.eval_batches"
_OF_A_SWEEP = "hydra.sweep.dir", "hydra.launcher", "hydra.sweeper"
_ONLY_SCORE = "eval", "predict", "export", "report"

Adapt = Callable[[dict[str, Any], frozenset[str]], dict[str, Any]]
"""Takes the composed keys and `Config.given`, and changes the keys in place. It returns what else
tells this run from others, for the name of its default folder."""


def load(
    overrides: Sequence[str] = (),
    *,
    command: str = "train",
    config_dir: str | None = None,
    config_name: str | None = None,
    adapt: Adapt | None = None,
) -> Config:
    """Compose and check a config. `command` names the default `run.dir`, and is what reads it."""
    return load_with(Composer(config_dir, config_name), overrides, command=command, adapt=adapt)


def load_with(
    composer: Composer, overrides: Sequence[str], *, command: str, adapt: Adapt | None
) -> Config:
    options = composer.groups
    parsed = [split(text) for text in overrides]
    spelled = [for_hydra(override, options) for override in parsed]
    for _, key, value in parsed:
        if key in options and value and value[0] != "[" and value not in [*options[key], "null"]:
            raise UserError(
                f"There is no {key}={value}.{suggest(value, options[key])} "
                f"The choices are {', '.join(options[key])}."
            )

    is_sweep = command.startswith("sweep")
    wanted = ["hydra.run.dir", *(_OF_A_SWEEP if is_sweep else ())]
    tree, from_files, hydra, notes = composer.compose(spelled, wanted)
    typed = {override.key for override in parsed}
    given = frozenset(from_files | typed)
    notes += remarks.about(parsed, from_files, "sweep" if is_sweep else command)
    _drop_foreign_options(tree, given)
    if command not in _ONLY_SCORE:
        apply_defaults(tree, given, _task_defaults(tree))
    extra = adapt(tree, given) if adapt else {}
    if isinstance(data := tree.get("data"), dict) and data.get("image_size") is None:
        data["image_size"] = check(tree).model.native_size
    config = check(tree)
    remarks.check_precedence(parsed, given, config, "sweep" if is_sweep else command)
    if any(key == "augment" or key.startswith("augment.rand_") for key in given):
        given |= {"augment.rand_ops"}  # RandAugment is then asked for, if it is on.
    given -= set(config.run.unset) - typed
    config, given = _with_reading(_with_holdout(config, given, typed), given)
    left_open = *SETTLED, *FITTED, *SPLIT_RULES
    unset = tuple(key for key in left_open if is_sweep and key not in given)
    config = config.changed("run", unset=unset)

    chosen, default = config.run.dir, _default_dir(config, parsed, extra, command, composer.name)
    aliases = [key for key in ("hydra.sweep.dir", "hydra.run.dir") if key in hydra]
    alias = next(iter([key for key in aliases if key in typed] or aliases), "")
    hydra_dir = str(hydra.get(alias) or "")
    if hydra_dir and chosen and (alias in typed) == ("run.dir" in typed):
        notes.append(f"run.dir={chosen} wins over {alias}={hydra_dir}.")
    elif hydra_dir and "run.dir" not in typed:
        chosen = hydra_dir
        if Path(default, "checkpoints").is_dir() and not Path(chosen).exists():
            notes.append(f"{default} holds a run of this command. To resume it, set run.dir to it.")
    if config.run.accept and not chosen:
        raise UserError("run.accept changes a run that exists. Name its folder with run.dir.")
    config = config.in_folder(Path(os.path.expanduser(chosen or default)))
    if is_sweep:
        config._hydra, more = hydra_keys.check(hydra["hydra.launcher"], hydra["hydra.sweeper"])
        notes += more
    config._given, config._remarks = given, tuple(notes)
    return config


def apply_defaults(tree: dict[str, Any], given: frozenset[str], values: Mapping[str, Any]) -> None:
    for key in values.keys() - given:
        section, _, name = key.rpartition(".")
        if section == "augment" and section in given:  # The user has chosen all of it.
            continue
        (tree.setdefault(section, {}) if section else tree)[name] = values[key]


def _drop_foreign_options(tree: dict[str, Any], given: frozenset[str]) -> None:
    """A group's file has its own class's options.

    The user's class need not take them, and a subclass may have other defaults for them.
    """
    for section in (name for name in sections() if f"{name}._target_" in given):
        # A class that cannot be imported is reported when it is built.
        with suppress(Exception), importing_torch():
            kind = resolve_name(tree[section]["_target_"])
            taken = inspect.signature(kind).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
            for name in list(tree[section]):
                is_foreign = _changes_default(kind, name) if name in taken else not takes_all
                if is_foreign and f"{section}.{name}" not in given | fields().keys():
                    del tree[section][name]


def _changes_default(kind: Any, name: str) -> bool:
    """Whether a class has its own default for an argument that it inherits."""
    lineage = [inspect.signature(each).parameters for each in getattr(kind, "__mro__", [kind])]
    own, *inherited = (each[name].default for each in lineage if name in each)
    return own is not inspect.Parameter.empty and any(own != other for other in inherited)


def _task_defaults(tree: Mapping[str, Any]) -> Mapping[str, Any]:
    """The default task has none, which spares it the import of torch."""
    # A class that cannot be imported is reported when the task is built.
    with suppress(Exception), importing_torch():
        if (target := tree["task"]["_target_"]) != fields()["task._target_"].default:
            return resolve_name(target).config_defaults
    return {}


def _with_holdout(config: Config, given: frozenset[str], typed: set[str]) -> Config:
    """Set `data.holdout_when` by the keys that ask for held-out images.

    A file that lists every key, as a run's config.yaml does, asks for nothing with a default.
    """
    if "data.holdout_when" in typed or config.data.holdout_when == "always":
        return config
    is_whole = "data.holdout_when" in given
    is_default = config.data.holdout == fields()["data.holdout"].default
    if "data.holdout" in (typed if is_default or is_whole else given):
        return config.with_data({"holdout_when": "always"})
    if config.train.asks_to_choose or "train.best_metric" in typed:
        return config.with_data({"holdout_when": "no_val"})
    return config


def _with_reading(config: Config, given: frozenset[str]) -> tuple[Config, frozenset[str]]:
    """Set `data.read_as` by the keys that ask for bands. `auto` and null are no choices."""
    if config.data.read_as == "auto" and (config.data.asks_for_bands or config.model.in_chans != 3):
        config = config.with_data({"read_as": "bands"})
    chosen = {
        "data.read_as": config.data.read_as != "auto",
        "data.value_type": config.data.value_type is not None,
    }
    return config, given - chosen.keys() | set(filter(chosen.get, chosen))


def check(tree: Mapping[str, Any]) -> Config:
    """A `Config` from nested dicts. Keys that are left out take their defaults."""
    whole: dict[str, Any] = {section: {} for section in sections()} | dict(tree)
    text = json.dumps(whole, default=str, ensure_ascii=False)
    unicode = text.encode(errors="replace").decode()
    try:
        # Strict, so that `true` is no number; through JSON, so that lists pass for tuples.
        config = Config.model_validate_json(unicode, strict=True)
        # JSON cannot hold a path that is not UTF-8.
        return config if unicode == text else Config.model_validate(json.loads(text))
    except ValidationError as error:
        raise UserError(explain(error)) from None


def recipe_of(stored: Mapping[str, Any]) -> Config:
    """An upgraded config of a run, less the keys that only said how to carry it out."""

    def wanted(key: str) -> bool:
        return role(key) is not Role.EXECUTION or key in _STILL_MATTER

    tree = {key: value for key, value in stored.items() if wanted(key)}
    for name in sections().keys() & stored.keys():
        tree[name] = {k: v for k, v in stored[name].items() if wanted(f"{name}.{k}")}
    return check(tree)


def explain(error: ValidationError, section: str = "") -> str:
    """The first key that failed, with each form that its value could have had."""
    problems = error.errors()
    known = fields()

    def key_of(problem: Mapping[str, Any]) -> str:
        path = [*filter(None, [section]), *map(str, problem["loc"])]
        if path[:2] == ["curriculum", "phases"]:
            return ".".join(path[:4])
        declared = [".".join(path[:n]) for n in (1, 2) if ".".join(path[:n]) in known]
        return declared[0] if declared and path[0] != "hooks" else ".".join(path)

    first, key = problems[0], key_of(problems[0])
    if first["type"] == "extra_forbidden":
        return unknown_key(key)
    if first["type"] == "missing" and isinstance(first["input"], dict):
        if first["loc"][-1] == "_target_":
            return f"{'.'.join(map(str, first['loc']))} is not set. Give it a class or function."
        if first["input"]:
            return f"{key} is not set. Add it to your {key.partition('.')[0]} file, or type {key}=."
        return f"{key} is not set. A primary config of your own starts with `defaults: [config]`."
    return not_valid(key, [problem for problem in problems if key_of(problem) == key])


def instance(plugin: Plugin, section: str) -> Any:
    kind = resolve(plugin, section)
    try:
        return kind(**plugin.options)
    except UserError:
        raise
    except ValidationError as error:
        raise UserError(explain(error, section)) from None
    except (TypeError, ValueError) as error:
        raise UserError(f"{section}._target_={plugin.target} refuses its keys: {error}") from None


def _default_dir(
    config: Config, given: list[Override], extra: dict[str, Any], command: str, name: str | None
) -> str:
    """Named after what was typed, less the layout, so that the same command finds its run again."""
    typed = {key: value for _, key, value in given}
    if command == "train" or command.startswith("sweep"):
        # A sweep's table must not mix two kinds of arithmetic.
        unnamed = [Role.EXECUTION, Role.ARITHMETIC] if command == "train" else [Role.EXECUTION]
        typed = {k: v for k, v in typed.items() if k in _LOCATION or role(k) not in unnamed}
        if not config.train.reverses_direction:
            typed.pop("train.best_mode", None)  # Stored runs had that direction without the key.
        # A dataset that has moved keeps its name.
        typed["data.root"] = Path(typed.get("data.root") or "").name
    identity = json.dumps([name, sorted((typed | extra).items())])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:6]
    label = typed.get("experiment") or name or f"{config.model.name}-{config.data.kind}"
    return f"runs/{label if command == 'train' else command}-{digest}"
