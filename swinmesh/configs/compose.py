"""From overrides to a checked `Config`."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from swinmesh.configs.overrides import Override, for_hydra, quote, split, unknown_key
from swinmesh.configs.schema import Config, fields, role, sections
from swinmesh.errors import UserError, suggest
from swinmesh.settings import Role

SHIPPED = Path(str(files("swinmesh") / "configs"))

# Without that line, Hydra puts the file's groups and keys under a key `experiment`.
_NO_HEADER = (
    "An experiment's file needs `# @package _global_` as its first line, even before a `---`."
)


def groups(config_dir: str | None = None) -> dict[str, list[str]]:
    """Each config group and its options, the user's among them."""
    found: dict[str, set[str]] = {}
    for root in [SHIPPED, *([Path(config_dir)] if config_dir else [])]:
        for file in root.glob("*/**/*.yaml"):
            group, *option = file.relative_to(root).with_suffix("").parts
            found.setdefault(group, set()).add("/".join(option))
    return {group: sorted(options) for group, options in sorted(found.items())}


def load(
    overrides: Sequence[str] = (),
    *,
    command: str = "train",
    config_dir: str | None = None,
    config_name: str | None = None,
) -> Config:
    """Compose and check a config. `command` only names the default `run.dir`."""
    if config_dir is not None and not Path(config_dir).is_dir():
        raise UserError(f"--config-dir {config_dir} is not a folder.")
    options = groups(config_dir)
    parsed = [split(text) for text in overrides]
    spelled = [for_hydra(override, options) for override in parsed]
    for _, key, value in parsed:
        if key in options and value and value[0] != "[" and value not in [*options[key], "null"]:
            raise UserError(
                f"There is no {key}={value}.{suggest(value, options[key])} "
                f"The choices are {', '.join(options[key])}."
            )

    tree = _compose(spelled, config_dir, config_name)
    if isinstance(data := tree.get("data"), dict) and data.get("image_size") is None:
        data["image_size"] = check(tree).model.native_size
    config = check(tree)
    if config.run.accept and not config.run.dir:
        raise UserError("run.accept changes a run that exists. Name its folder with run.dir.")
    chosen = config.run.dir or _default_dir(config, parsed, command, config_name)
    folder = Path(os.path.expanduser(chosen))
    config = config.model_copy(update={"run": config.run.model_copy(update={"dir": str(folder)})})
    config._given = frozenset(override.key for override in parsed)
    return config


def _defaults() -> dict[str, Any]:
    tree: dict[str, Any] = {section: {} for section in sections()}
    for key, field in fields().items():
        if not field.is_required():
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree)[name] = field.default
    return tree


def _compose(overrides: list[str], config_dir: str | None, name: str | None) -> dict[str, Any]:
    ConfigStore.instance().store("schema", _defaults(), provider="swinmesh")
    OmegaConf.register_new_resolver("per_512", lambda rate, batch: rate * batch / 512, replace=True)
    # Hydra looks for the primary config in the first folder alone, and for the rest in all.
    folders = [SHIPPED, *([Path(config_dir).resolve()] if config_dir else [])]
    if name is not None:
        name = name.removesuffix(".yaml")
        folders.reverse()
        if not (folders[0] / f"{name}.yaml").is_file():
            raise UserError(f"--config-name {name}: there is no {folders[0] / name}.yaml.")
    search = ",".join(quote(f"file://{folder}") for folder in folders[1:])
    try:
        with initialize_config_dir(str(folders[0]), version_base="1.3"):
            composed = compose(name or "config", [f"hydra.searchpath=[{search}]", *overrides])
        tree: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        cause = str(error).partition("Config search path")[0].partition("object_type=")[0]
        detail = f" {error.__cause__}" if error.__cause__ else ""
        words = " ".join(f"{cause}{detail}".split())
        if "@experiment." in words:
            raise UserError(_NO_HEADER) from None
        raise UserError(f"The config cannot be composed: {words}") from None
    if "experiment" in tree:
        raise UserError(_NO_HEADER)
    return tree


def check(tree: Mapping[str, Any]) -> Config:
    """A `Config` from nested dicts. Keys that are left out take their defaults."""
    whole: dict[str, Any] = {section: {} for section in sections()} | dict(tree)
    try:
        # Strict, so that `true` is no number; through JSON, so that lists pass for tuples.
        return Config.model_validate_json(json.dumps(whole, default=str), strict=True)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def explain(error: ValidationError, section: str = "") -> str:
    """The first key that failed, with each form that its value could have had."""
    problems = error.errors()
    known = fields()

    def key_of(problem: Mapping[str, Any]) -> str:
        path = [*filter(None, [section]), *map(str, problem["loc"])]
        declared = [".".join(path[:n]) for n in (1, 2) if ".".join(path[:n]) in known]
        return declared[0] if declared and path[0] != "hooks" else ".".join(path)

    first, key = problems[0], key_of(problems[0])
    if first["type"] == "extra_forbidden":
        return unknown_key(key)
    if first["type"] == "value_error":
        return f"{first['ctx']['error']}.".replace("..", ".")
    if first["type"] == "missing" and isinstance(first["input"], dict):
        return f"{key} is not set. A primary config of your own starts with `defaults: [config]`."
    wants = dict.fromkeys(p["msg"].removeprefix("Input ") for p in problems if key_of(p) == key)
    reasons = ", or ".join(want[0].lower() + want[1:] for want in wants)
    return f"{key}={json.dumps(first['input'])} is not valid: it {reasons}."


def _default_dir(config: Config, given: list[Override], command: str, name: str | None) -> str:
    """Named after what was typed, less the layout, so that the same command finds its run again."""
    typed = {key: value for _, key, value in given}
    if command == "train" or command.startswith("sweep"):
        # A sweep's table must not mix two kinds of arithmetic.
        unnamed = [Role.EXECUTION, Role.ARITHMETIC] if command == "train" else [Role.EXECUTION]
        typed = {k: v for k, v in typed.items() if k == "data.root" or role(k) not in unnamed}
        # A dataset that has moved keeps its name.
        typed["data.root"] = Path(typed.get("data.root") or "").name
    digest = hashlib.sha256(json.dumps([name, sorted(typed.items())]).encode()).hexdigest()[:6]
    label = typed.get("experiment") or name or f"{config.model.name}-{config.data.kind}"
    return f"runs/{label if command == 'train' else command}-{digest}"
