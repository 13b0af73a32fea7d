"""The user's code that decides a run, named by keys or passed from Python, and its record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from swinmesh.configs import compose
from swinmesh.configs.schema import Config
from swinmesh.data.loading.readers import Transform
from swinmesh.data.settings import DESCRIPTION
from swinmesh.data.storage.python_source import MapDataset
from swinmesh.engine.hooks.base import Hook
from swinmesh.engine.tasks.base import Task
from swinmesh.runtime import code_digest, plugins
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.plugins import resolve
from swinmesh.runtime.settings import Plugin
from swinmesh.swin import edits

Record = dict[str, str]
"""A digest for each part with code of the user's, under a name such as `task=focal.Focal`."""
Tree = dict[str, Any]


@dataclass(frozen=True)
class Objects:
    train_data: MapDataset | None = None
    val_data: MapDataset | None = None
    transform: Transform | None = None
    model: nn.Module | edits.Modify | None = None
    task: Task | None = None
    hooks: Mapping[str, Hook] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("model", "transform"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise UserError(
                    f"{name}= takes a function or a module, not a {type(value).__name__}. Keys and "
                    'groups go first, as text: "model=tiny".'
                )
        if self.task is not None and not isinstance(self.task, Task):
            raise UserError("task= takes an instance of a subclass of swinmesh.engine.Task.")
        if not isinstance(self.hooks, Mapping):
            raise UserError('hooks= takes a dict of hooks by name, as in {"mine": MyHook()}.')

    @property
    def module(self) -> nn.Module | None:
        return self.model if isinstance(self.model, nn.Module) else None

    @property
    def modify(self) -> edits.Modify | None:
        return None if isinstance(self.model, nn.Module) else self.model

    @property
    def parts(self) -> dict[str, object]:
        """The objects that stand for a `_target_`, by its section."""
        parts = {
            "task": self.task,
            "model.modify": self.modify,
            "augment.transform": self.transform,
        }
        return {key: part for key, part in parts.items() if part is not None}

    @cached_property
    def code(self) -> dict[str, str | None]:
        """The digests of their code, and of a module's."""
        digests = {key: code_digest.of_object(part) for key, part in self.parts.items()}
        return digests | {"model": code_digest.of_model(self.module)}

    def record(self, tree: Tree, given: frozenset[str]) -> Tree:
        """A `compose.Adapt` for training, so that a resume with other objects is noticed."""
        identity: Tree = {}
        if self.train_data is not None:
            _refuse_both("train_data", given & {f"data.{key}" for key in ("root", *DESCRIPTION)})
            tree["data"]["kind"] = "python"
        for name, data in {"train_data": self.train_data, "val_data": self.val_data}.items():
            if data is not None:
                identity[name] = [type(data).__name__, len(data) if hasattr(data, "__len__") else 0]
        for key, thing in self.parts.items():
            section, _, leaf = key.rpartition(".")
            argument = "model" if section == "model" else leaf
            _refuse_both(argument, {k for k in given if f"{k}.".startswith(f"{key}.")})
            identity[key] = (tree[section] if section else tree)[leaf] = plugins.describe(thing)
        if self.task is not None:
            compose.apply_defaults(tree, given, self.task.config_defaults)
        if self.module is not None:
            identity["module"] = _record_module(self.module, tree, given)
        return identity


def _refuse_both(argument: str, keys: frozenset[str] | set[str]) -> None:
    if keys:
        raise UserError(
            f"{argument}= is passed, so {first_few(sorted(keys))} would be ignored. Leave one out."
        )


def _record_module(module: nn.Module, tree: Tree, given: frozenset[str]) -> list[Any]:
    """The module is built already, so its settings are the run's."""
    _, swin = edits.find_swin(module)
    own, asked = swin.settings.model_dump(mode="json"), tree["model"]
    keys = {key.split(".")[1] for key in given if key.startswith("model.")}
    keys |= {"name"} if "model" in given else set()
    chosen = {key: asked[key] for key in keys & {"attention", "drop_mode", "kernels"}}
    odd = {f"model.{key}" for key in keys - chosen.keys() if asked.get(key) != own.get(key)}
    size = tree["data"].get("image_size") or swin.image_size
    if ((size, size) if isinstance(size, int) else tuple(size)) != swin.image_size:
        odd.add("data.image_size")
    if odd:
        raise UserError(
            f"model= is a module that is built already, so {first_few(sorted(odd))} would be "
            "ignored, whether typed or from an experiment. Give them the module's values, or pass "
            "a function that changes the model of these keys."
        )
    tree["model"], tree["data"]["image_size"] = own | chosen, list(swin.image_size)
    if "train.recompute" not in given:
        tree["train"]["recompute"] = swin.recompute
    frozen = [name for name, weight in module.named_parameters() if not weight.requires_grad]
    # These name the run's default folder, and stored runs' names are from before the two keys.
    own = {k: v for k, v in own.items() if (k, v) not in (("in_chans", 3), ("decoder", None))}
    return [own, swin.image_size, edits.edits_of(module), frozen]


def _plugins(config: Config) -> dict[str, Plugin]:
    named = {
        "task": config.task,
        "optim": config.optim,
        "schedule": config.schedule,
        "model.modify": config.model.modify,
        "augment.transform": config.augment.transform,
    } | {f"hooks.{name}": hook for name, hook in config.hooks.items()}
    return {key: plugin for key, plugin in named.items() if plugin}


def _named(config: Config, objects: Objects) -> dict[str, object]:
    plugins = _plugins(config).items()
    return {key: resolve(plugin, key) for key, plugin in plugins if key not in objects.parts}


def names(config: Config) -> dict[str, str]:
    """Each part's name in a record, by its key."""
    return {key: f"{key}={plugin.target}" for key, plugin in _plugins(config).items()}


def record(config: Config, objects: Objects) -> Record:
    named = {key: code_digest.of_object(part) for key, part in _named(config, objects).items()}
    labels = names(config)
    return {labels.get(k, k): digest for k, digest in (named | objects.code).items() if digest}


def files(config: Config, objects: Objects) -> dict[tuple[str, str], str]:
    """A digest of each whole module that defines a part, by the part's key and the module."""
    parts = _named(config, objects) | objects.parts
    return {
        (key, module): digest
        for key, part in parts.items()
        for module, digest in code_digest.of_files(part).items()
    }


def changed(was: Mapping[str, str], now: Mapping[str, str]) -> Record:
    """The earlier digests that differ now. A part with another name is a change to the recipe."""
    return {name: digest for name, digest in was.items() if now.get(name, digest) != digest}


def differences(was: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """A clause under the word that `run.accept` takes, if there is a change."""
    parts = changed(was, now)
    return {"code": f"your code has changed ({first_few(parts)})"} if parts else {}


def of_scores(code: Record, *, has_metrics: bool) -> Record:
    """The parts that an evaluation runs."""
    keys = "model", "model.modify", *(["task"] if has_metrics else [])
    return {name: digest for name, digest in code.items() if name.partition("=")[0] in keys}
