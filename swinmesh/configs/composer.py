"""Letting Hydra compose a config, also in a process where another app is using Hydra."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from swinmesh.configs.overrides import quote
from swinmesh.configs.schema import fields, flatten, sections
from swinmesh.errors import UserError

SHIPPED = Path(str(files("swinmesh") / "configs"))

# Without that line, Hydra puts the file's groups and keys under a key `experiment`.
_NO_HEADER = (
    "An experiment's file needs `# @package _global_` as its first line, even before a `---`."
)


def compose_tree(
    overrides: list[str], config_dir: str | None, name: str | None
) -> tuple[dict[str, Any], set[str]]:
    """The config as nested dicts, and the keys and groups that whole-config files set in it."""
    OmegaConf.register_new_resolver("per_512", lambda rate, batch: rate * batch / 512, replace=True)
    # Hydra looks for the primary config in the first folder alone, and for the rest in all.
    folders = [SHIPPED, *([Path(config_dir).resolve()] if config_dir else [])]
    if name is not None:
        name = name.removesuffix(".yaml")
        folders.reverse()
        if not (folders[0] / f"{name}.yaml").is_file():
            raise UserError(f"--config-name {name}: there is no {folders[0] / name}.yaml.")
    search = ",".join(quote(f"file://{folder}") for folder in folders[1:])
    overrides = [f"hydra.searchpath=[{search}]", *overrides]
    try:
        with _own_hydra(), initialize_config_dir(str(folders[0]), version_base="1.3"):
            composed = compose(name or "config", overrides)
            has_files = name or config_dir or any("experiment" in text for text in overrides)
            keys = _keys_of_files(name or "config", overrides, folders) if has_files else set()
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
    return tree, keys


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra keeps its state in singletons. Those of the caller's app are put aside meanwhile."""
    instances: dict[type, Any] = Singleton._instances
    store = copy(ConfigStore.instance())
    kinds = GlobalHydra, VersionBase, JobRuntime, ConfigStore
    theirs: dict[type, Any] = {kind: instances.pop(kind) for kind in kinds if kind in instances}
    store.repo = dict(store.repo)
    instances[ConfigStore] = store
    try:
        store.store("schema", _defaults(), provider="swinmesh")
        yield
    finally:
        for kind in kinds:
            instances.pop(kind, None)
        instances.update(theirs)


def _defaults() -> dict[str, Any]:
    tree: dict[str, Any] = {section: {} for section in sections()}
    for key, field in fields().items():
        if not field.is_required():
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree)[name] = field.default
    return tree


def _keys_of_files(name: str, overrides: list[str], folders: list[Path]) -> set[str]:
    """What experiments and primary configs set. A group's own file only supplies defaults."""
    loader = GlobalHydra.instance().config_loader()
    found: set[str] = set()
    for entry in loader.compute_defaults_list(name, overrides, RunMode.RUN).defaults:
        paths = (
            folder / f"{str(entry.config_path).removesuffix('.yaml')}.yaml" for folder in folders
        )
        file = next((path for path in paths if path.is_file()), None)
        if entry.package or file is None or file == SHIPPED / "config.yaml":
            continue
        content = yaml.safe_load(file.read_bytes()) or {}
        for choice in content.pop("defaults", []):
            if isinstance(choice, dict):
                found |= {group.split()[-1].lstrip("/") for group in choice}
        found |= {"experiment", *dict(flatten(content))}
    return found
