"""The model that `checkpoint=` names, and the preprocessing that goes with it."""

import copy
import logging
from collections import defaultdict
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from swinmesh.configs.compose import check
from swinmesh.configs.schema import Config, in_recipe
from swinmesh.data.loading.loaders import choose_loader
from swinmesh.data.settings import DESCRIPTION, NOTATION, SPLITS, DataSettings
from swinmesh.engine.tasks.base import Task, problem_of
from swinmesh.run import tasks
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.text import overrides
from swinmesh.swin import edits
from swinmesh.swin.weights.class_names import Classes, classes_of, with_1k_head
from swinmesh.swin.weights.create import fill, rebuild
from swinmesh.swin.weights.fidelity import check_keys
from swinmesh.swin.weights.metadata import PREPROCESSING, reading_of, usual
from swinmesh.swin.weights.shapes import SHAPE_KEYS, measure
from swinmesh.swin.weights.sources import Weights, open_weights

log = logging.getLogger(__name__)


class Restored(NamedTuple):
    model: nn.Module
    """Whole, on the host, in eval mode."""
    weights: Weights
    classes: Classes
    task: Task
    config: Config
    """The command's config, with the `model`, `data` and `seed` that go with the weights."""


def restore(
    config: Config,
    checkpoint: str | None = None,
    model: nn.Module | edits.Modify | None = None,
    task: Task | None = None,
    *,
    device: torch.device,
    needs_head: bool = True,
    only_1k: bool = False,
) -> Restored:
    """Load a model. The user's keys override the weights' metadata, which overrides defaults.

    `model` is the module to fill a copy of, or the function that makes it from a stock one.
    `only_1k` cuts an ImageNet-22k head down to ImageNet-1k's rows.
    """
    checkpoint = checkpoint or config.checkpoint
    if not checkpoint:
        raise UserError(
            "checkpoint is not set. Give checkpoint= a run directory, a weights file or a hub name."
        )
    for key, meant in {"ema.enabled": "eval.ema", "model.weights": "checkpoint"}.items():
        if config.ema.enabled if "ema" in key else config.model.weights:
            _cannot_follow(config, f"{key} is a key of train, and is ignored here. Use {meant}.")
    weights = open_weights(checkpoint, config.eval.ema)
    task = tasks.of_weights(config, weights, task)
    if only_1k:
        weights = with_1k_head(weights)
    classes = classes_of(weights) if needs_head or weights.num_classes else Classes((), False)
    # A module that is built already has its windows.
    check_keys(
        weights, config.given | ({"model.window"} if isinstance(model, nn.Module) else set())
    )
    tree = config.plain()
    tree["model"] = _model(config, weights)
    tree["data"] = _dataset(config, weights) | _preprocessing(config, weights)
    if (held_out := weights.metadata.held_out) and "seed" not in config.given:
        tree["seed"] = held_out["seed"]
    trained_in = (weights.metadata.config or {}).get("train", {}).get("precision")
    # 16 bits would round a prediction that the head itself gives in the data's units.
    is_unscaled = problem_of(task) == "regress" and not weights.metadata.units
    if config.train.precision == "auto" and (trained_in in ("fp32", "fp64") or is_unscaled):
        tree["train"]["precision"] = "fp32"  # on a GPU too
    elif config.train.precision == "auto" and device.type == "cpu":
        # Only to repeat a run's score does a CPU score in 16 bits.
        tree["train"]["precision"] = trained_in if trained_in in ("bf16", "fp16") else "fp32"
    if model is None and config.model.modify:
        model = edits.named(config.model.modify)
    config = _with_bands_of(weights, check(tree))

    double = config.train.precision == "fp64"
    if isinstance(model, nn.Module):
        module = copy.deepcopy(model).cpu().to(torch.float64 if double else torch.float32).eval()
        if (size := edits.find_swin(module)[1].image_size) != config.data.size:
            raise UserError(
                f"model= was built for images of {list(size)}, and these are "
                f"{list(config.data.size)}."
            )
        fill(module, weights)
    else:
        module = rebuild(
            weights,
            config.model,
            config.data.size,
            double=double,
            head=tasks.head_of(task),
            modify=model,
        )
    return Restored(module, weights, classes, task, config)


def _with_bands_of(weights: Weights, config: Config) -> Config:
    """Refuse another count of channels than the weights take."""
    count, data = measure(weights).in_chans, config.data
    asked = {
        "model.in_chans": config.model.in_chans,
        "data.bands": len(data.bands) if data.bands and data.is_bands else count,
    }
    for key, own in asked.items():
        if own != count:
            raise UserError(
                f"{weights.source} takes {count} channels, and {key} asks for {own}. Only "
                "fine-tuning adapts weights to other bands."
            )
    if {len(data.mean), len(data.std)} != {count}:
        raise UserError(
            f"{weights.source} takes {count} channels, so data.mean and data.std need {count} "
            "values each. Set them to those of its training."
        )
    return config.fitted()


def _cannot_follow(config: Config, message: str) -> None:
    """Raise, or only warn for a whole recipe, which always has keys that only training reads."""
    if not config.is_whole_recipe:
        raise UserError(message)
    log.warning(message)


def preprocessing(config: Config) -> dict[str, Any]:
    data = config.data.model_dump(mode="json")
    return {key: data[key] for key in data if key in (*PREPROCESSING, *reading_of(data))}


def _given(config: Config, section: str) -> dict[str, Any]:
    values = config.plain()[section]
    return {key: value for key, value in values.items() if f"{section}.{key}" in config.given}


def _model(config: Config, weights: Weights) -> dict[str, Any]:
    chosen = config.plain()["model"]
    # The back ends depend on the machine, and `model=` sets the size but not the weights' window.
    keys = ["attention", "kernels", *(["name", *SHAPE_KEYS] if "model" in config.given else [])]
    held = measure(weights).model_dump(mode="json", by_alias=True)
    wanted = held | {key: chosen[key] for key in keys} | _given(config, "model") | {"weights": None}
    if config.is_whole_recipe and any(wanted[key] != held[key] for key in SHAPE_KEYS):
        log.info(f"The recipe's model is not that of {weights.source}, whose size is used.")
        wanted |= {key: held[key] for key in ("name", *SHAPE_KEYS)}
    return wanted


def chooses_data(config: Config) -> bool:
    """Whether the user named a dataset, rather than leaving the default."""
    named = config.given & {"data", "data.kind"}
    return bool(named) or config.data.kind != DataSettings().kind


def _dataset(config: Config, weights: Weights) -> dict[str, Any]:
    """A run's own dataset and held-out share, unless the user names another kind.

    Labels mean what they meant to the weights, in any dataset.
    """
    chosen = config.plain()["data"]
    chosen |= {key: chosen[key] or value for key, value in weights.metadata.meaning.items()}
    trained = (weights.metadata.config or {}).get("data")
    if not trained or (chooses_data(config) and chosen["kind"] != trained["kind"]):
        return chosen
    machine = {key: value for key, value in chosen.items() if not in_recipe(f"data.{key}")}
    machine["root"] = chosen["root"] or trained["root"]
    # Reuse the run's split keys for a copy of its dataset, but not for another dataset.
    splits = [
        Path(machine["root"] or ".", trained[s]).expanduser() for s in SPLITS if trained.get(s)
    ]
    if not (chosen["root"] and splits) or any(path.exists() or glob(str(path)) for path in splits):
        places = {Path(own["root"] or ".").expanduser().resolve() for own in (machine, trained)}
        keys = (key for key in DESCRIPTION if len(places) == 1 or key not in NOTATION)
        machine |= {key: chosen[key] or trained.get(key) for key in keys}
    if not chosen["root"]:
        machine["copies"] = trained.get("copies", chosen["copies"])
    if chosen["hardware_decoder"] == "auto":
        machine["hardware_decoder"] = trained["hardware_decoder"]
    # The loaders resample a little differently, so only the run's own repeats its score exactly.
    with suppress(UserError):
        if chosen["loader"] == "auto":
            choose_loader(trained["loader"], torch.device("cpu"))
            machine["loader"] = trained["loader"]
    return trained | machine | _given(config, "data")


def _preprocessing(config: Config, weights: Weights) -> dict[str, Any]:
    chosen, default = config.plain()["data"], DataSettings().model_dump(mode="json")
    # `data.image_size` is always filled in, from a `model` that may be the default one.
    of_dataset = {k: chosen[k] for k in chosen if k != "image_size" and chosen[k] != default[k]}
    origins = {
        "from your keys" if config.is_whole_recipe else "from the command line": _given(
            config, "data"
        ),
        f"from {weights.metadata.origin}": weights.metadata.preprocessing,
        f"from data={config.data.kind}": of_dataset,
        "a guess from the window": {"image_size": measure(weights).native_size},
        f"usual for {weights.naming} weights": usual(weights.naming, measure(weights)),
    }
    values, by_origin = {}, defaultdict[str, list[str]](list)
    for key in (*PREPROCESSING, *reading_of(weights.metadata.preprocessing)):
        origin = next(origin for origin, stated in origins.items() if key in stated)
        values[key] = origins[origin][key]
        by_origin[origin] += overrides({f"data.{key}": values[key]})
    log.info("Preprocessing: %s.", "; ".join(f"{' '.join(v)} ({k})" for k, v in by_origin.items()))

    is_rgb = "read_as" not in values and measure(weights).in_chans == 3
    asked = _given(config, "data")
    values["read_as"] = asked.get("read_as", "rgb" if is_rgb else "bands")
    if is_rgb and values["read_as"] == "bands" and not asked.keys() >= {"mean", "std"}:
        values["value_type"] = asked.get("value_type", "uint8")  # Their mean is for no other.
    return values
