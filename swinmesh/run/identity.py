"""What a run's scores depend on beside its recipe: its data, code, arithmetic and changes.

Checkpoints record it too, but people delete those of a finished sweep.
"""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from swinmesh.checkpoint import run_dir
from swinmesh.checkpoint.files import saved
from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.configs.schema import FRAMING_AND_COLOUR, Config
from swinmesh.data.dataset import Dataset
from swinmesh.data.loading.loaders import choose_loader, uses_hardware_decoder
from swinmesh.data.settings import DataSettings
from swinmesh.engine.precision import Precision
from swinmesh.runtime import atomic
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.settings import flatten
from swinmesh.runtime.text import shell
from swinmesh.runtime.world import World

FILE = "identity.json"
_KEYS = (
    *("dataset", "spot_check", "root", "held_out"),
    *("task", "module", "initial_weights", "code", "changes", "metrics"),
)
log = logging.getLogger(__name__)

ARITHMETIC = {
    "precision": "train.precision",
    "loader": "data.loader",
    "hardware_decoder": "data.hardware_decoder",
}
"""What a run records, and the key that asks for it."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]


def _of(info: Mapping[str, Any]) -> dict[str, Any]:
    known = {key: info[key] for key in _KEYS if info.get(key)}
    known |= {"seen": digest(info["seen"])} if info.get("seen") else {}
    if "settled" in info:
        data = {key: info["config"]["data"][key] for key in FRAMING_AND_COLOUR}
        known |= {"settled": info["settled"], "preprocessing": data}
        if info["config"]["data"].get("read_as") == "bands":
            known["sampled"] = [key for key in ("data.mean", "data.std") if key in info["settled"]]
    known |= recorded_arithmetic(info)
    return known | {"class_counts": digest([info["classes"], info.get("counts")])}


def write(folder: Path, info: Mapping[str, Any]) -> None:
    """`info` is that of the run's checkpoints."""
    atomic.write(folder / FILE, run_dir.to_json(_of(info), indent=2))


def read(folder: Path) -> dict[str, Any]:
    """Empty if the run has left no record."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / FILE).read_bytes()))
    return _of(info) if (info := newest_info(folder)) else {}


def newest_info(folder: Path) -> dict[str, Any] | None:
    """That of the newest checkpoint which can be read. A resume deals with the others' damage."""
    for checkpoint in reversed(saved(folder)):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return Checkpoint(checkpoint).info
    return None


def other_inputs(was: Mapping[str, Any], dataset: Dataset, teacher: str | None) -> dict[str, str]:
    """A clause for each that differs from a record, under the word that `run.accept` takes."""
    changes = {}
    if was["dataset"] != dataset.fingerprint:
        changes["dataset"] = "the dataset's files or labels differ"
    elif was.get("spot_check") not in (None, dataset.spot_check):
        changes["dataset"] = "some of the dataset's images have other content"
    if was.get("task") not in (None, teacher):
        changes["teacher"] = "the teacher's weights differ"
    return changes


def with_decoder(config: Config, device: torch.device, scoring: bool) -> DataSettings:
    precision = Precision.choose(config.train.precision, device).name
    return config.data.for_scoring() if scoring else config.data.for_precision(precision)


def arithmetic(config: Config, device: torch.device, *, scoring: bool = False) -> dict[str, str]:
    """The settings outside the recipe that affect the results, with `auto` resolved.

    On several ranks the loader is known once they have opened a feed.
    """
    precision = Precision.choose(config.train.precision, device).name
    hardware = uses_hardware_decoder(with_decoder(config, device, scoring), device)
    return {
        "precision": precision,
        "loader": choose_loader(config.data.loader, device)[0],
        "hardware_decoder": "on" if hardware else "off",
    }


def recorded_arithmetic(info: Mapping[str, Any]) -> dict[str, str]:
    # Checkpoints that do not mention the hardware decoder were made without it.
    return {"hardware_decoder": "off"} | info.get("arithmetic", {})


def _to_keep(config: Config, was: Mapping[str, str]) -> dict[str, str]:
    """The recorded values of the keys that are `auto`, unless `run.accept` lets it choose anew."""
    asked = dict(flatten(config.plain()))
    return {
        name: was[name]
        for name, key in ARITHMETIC.items()
        if name in was and asked[key] == "auto" and key not in config.run.accept
    }


def keep_arithmetic(config: Config, was: Mapping[str, str], world: World) -> Config:
    """With the run's own values in place of `auto`, where all ranks can follow them."""
    if was and world.device.type == "cpu":
        was = {"precision": "fp32", **was}  # What `auto` gave before runs recorded it.
    wanted = _to_keep(config, was)
    if "precision" in wanted:
        with suppress(UserError):
            precision = Precision.choose(wanted["precision"], world.device).name
            config = config.changed("train", precision=precision)
    # On CUDA, `auto` tries DALI on every rank. On a CPU it takes the torch loader.
    if wanted.get("loader") == ("torch" if world.device.type == "cuda" else "dali"):
        loader = None
        with suppress(UserError):
            loader = choose_loader(wanted["loader"], world.device)[0]
        config = config.changed("data", loader=loader) if all(world.gather(loader)) else config
    is_off = wanted.get("hardware_decoder") == "off"
    return config.changed("data", hardware_decoder=False) if is_off else config


def check_arithmetic(config: Config, was: Mapping[str, str], device: torch.device) -> None:
    """Refuse what `keep_arithmetic` could not keep, and warn of a change that the keys ask for.

    The ranks must have opened a feed, and so agreed on the loader.
    """
    now = arithmetic(config, device)
    changes = {n: f"{n} was {was[n]}, and is now {now[n]}" for n in was if was[n] != now[n]}
    lost = [name for name in _to_keep(config, was) if name in changes]
    if "hardware_decoder" in lost and changes.keys() - lost:
        lost.remove("hardware_decoder")  # It follows a precision or a loader that was asked for.
    if lost:
        used = " and ".join(f"{ARITHMETIC[name]} {was[name]}" for name in lost)
        keys = [f"{ARITHMETIC[name]}={now[name].replace('off', 'false')}" for name in lost]
        raise UserError(
            f"The run in {config.run.dir} has trained with {used}, which `auto` cannot give on "
            f"this machine. Resume it on one like its last, or accept the change: {shell(*keys)}"
        )
    for change in changes.values():
        log.warning(f"The {change}, so the rounding differs.")
