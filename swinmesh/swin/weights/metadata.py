"""What a source says about its weights: preprocessing, class names, and choices that we lack."""

import argparse
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from swinmesh.errors import UserError
from swinmesh.swin.settings import ModelSettings
from swinmesh.swin.weights.state_dicts import DESCRIPTION

log = logging.getLogger(__name__)

PREPROCESSING = ("image_size", "crop_pct", "crop_mode", "mean", "std")
"""The keys of `data` that belong to the weights rather than to the images."""

_TORCHVISION_SHORT_SIDES = {"tiny": 232, "small": 246, "base": 238}
_BILINEAR, _BICUBIC = 2, 3


@dataclass(frozen=True)
class Metadata:
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """Those of `PREPROCESSING` that the source states."""
    origin: str = ""
    """Where it states them, for the log."""
    classes: tuple[str, ...] | None = None
    settings: ModelSettings | None = None
    """Only our own files state the model; that of others is measured."""
    config: dict[str, Any] | None = None
    """The whole config of the run that one of our checkpoints comes from."""
    step: int | None = None
    held_out: dict[str, Any] | None = None
    """If the weights trained on an unsplit dataset: the held-out `share`, `seed` and `digest`."""
    edits: dict[str, str] = field(default_factory=dict)
    """The layers that the run had changed."""
    counts: list[int] | None = None
    """The run's training images of each class."""
    val_from_python: bool = False
    """Whether the run was scored on a dataset that its config does not describe."""


def refuse_v2(source: str) -> UserError:
    return UserError(f"{source} is a Swin V2 model; swinmesh implements Swin V1 only.")


def describe(
    settings: ModelSettings, preprocessing: Mapping[str, Any], classes: Any, held_out: Any
) -> str:
    """The description that an export carries, which `of_file` reads back."""
    model = settings.model_dump(mode="json", include=set(_DESCRIBED))
    stated = {"preprocessing": dict(preprocessing), "classes": classes, "held_out": held_out}
    return json.dumps({"model": model} | stated)


_DESCRIBED = ("name", "width", "depths", "heads", "patch", "window", "native_size", "drop_path")


def of_run(info: Mapping[str, Any], step: int, edits: dict[str, str]) -> Metadata:
    config = info["config"]
    settings = ModelSettings(
        **{k: v for k, v in config["model"].items() if k in (*_DESCRIBED, "modify")}
    )
    preprocessing = {key: config["data"][key] for key in PREPROCESSING}
    preprocessing["image_size"] = preprocessing["image_size"] or settings.native_size
    # The path as it was typed may be relative to another folder than today's.
    if (root := info.get("root")) and os.path.exists(root):
        config = config | {"data": config["data"] | {"root": root}}
    classes, held_out = tuple(info["classes"]), info.get("held_out")
    return Metadata(
        preprocessing,
        "the checkpoint",
        classes,
        settings,
        config,
        step,
        held_out,
        edits,
        info.get("counts"),
        info.get("val_from_python", False),
    )


def of_file(content: Mapping[str, Any], source: str) -> Metadata:
    """From one of our exports, or from a training checkpoint of the official repo or of timm."""
    if isinstance(content.get(DESCRIPTION), str):
        stated = json.loads(content[DESCRIPTION])
        classes = tuple(stated["classes"]) if stated["classes"] else None
        settings, held_out = ModelSettings(**stated["model"]), stated["held_out"]
        return Metadata(stated["preprocessing"], "the file", classes, settings, held_out=held_out)

    config, arguments = content.get("config"), content.get("args")
    if isinstance(config, Mapping):
        if config.get("MODEL", {}).get("SWIN", {}).get("QK_SCALE"):
            raise UserError(f"{source} was trained with a QK_SCALE, which swinmesh does not have.")
        data, crop = config.get("DATA", {}), config.get("TEST", {}).get("CROP")
        _check_resampling(data.get("INTERPOLATION"), source)
        found = {"image_size": data.get("IMG_SIZE")}
        if crop is not None:
            found |= _framing(0.875, "center") if crop else _framing(1.0, "squash")
        return Metadata(_stated(found), "the checkpoint's config")
    if isinstance(arguments, argparse.Namespace):
        found = _of_timm(vars(arguments), source)
        found["image_size"] = found["image_size"] or getattr(arguments, "img_size", None)
        return Metadata(_stated(found), "the checkpoint's arguments")
    return Metadata()


def of_repository(config: Mapping[str, Any], processor: Mapping[str, Any], source: str) -> Metadata:
    """From the `config.json` of timm or transformers, and the latter's preprocessor config."""
    kind = str(config.get("architecture") or config.get("model_type") or "swin")
    if kind.startswith("swinv2"):
        raise refuse_v2(source)
    if kind != "swin" and not kind.startswith("swin_"):
        raise UserError(f"{source} is a {kind} model, not a Swin; choose Swin V1 weights.")
    if "architecture" in config:
        found = _of_timm(config.get("pretrained_cfg", config), source)
        if size := config.get("model_args", {}).get("img_size"):
            found["image_size"] = size
        return Metadata(_stated(found), "its config.json", _names(config.get("label_names")))

    for key, ours in {"hidden_act": "gelu", "layer_norm_eps": 1e-5}.items():
        if config.get(key, ours) != ours:
            raise UserError(f"{source} has {key}={config[key]}; swinmesh computes only {ours}.")
    found = {"image_size": config.get("image_size")}
    if processor:
        found |= _stated(_of_processor(processor, source))
    origin = "its preprocessor_config.json" if processor else "its config.json"
    return Metadata(_stated(found), origin, _names(config.get("id2label")))


def usual(naming: str, settings: ModelSettings) -> dict[str, Any]:
    """How the project behind `naming` scores its published weights."""
    large = settings.native_size >= 384
    if naming == "timm":
        framing = _framing(1.0 if large else 0.9, "center")
    elif naming == "torchvision":
        framing = _framing(224 / _TORCHVISION_SHORT_SIDES.get(settings.name, 256), "center")
    elif large or naming.startswith("hf"):
        framing = _framing(1.0, "squash")
    else:
        framing = _framing(0.875, "center")
    colours = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    return {"image_size": settings.native_size} | framing | colours


def _of_timm(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    _check_resampling(config.get("interpolation"), source)
    found: dict[str, Any] = {key: config.get(key) for key in PREPROCESSING}
    found["image_size"] = tuple(config["input_size"][1:]) if config.get("input_size") else None
    for key in ("mean", "std"):
        if found[key] and len(found[key]) == 1:
            found[key] = tuple(found[key]) * 3
    if found["crop_mode"] not in (None, "center", "squash"):
        log.warning("%s asks for crop_mode=%s, which swinmesh lacks.", source, found["crop_mode"])
        found["crop_mode"] = None
    return found


def _of_processor(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    resample = config.get("resample", _BILINEAR)
    _check_resampling({_BICUBIC: "bicubic", _BILINEAR: "bilinear"}.get(resample, resample), source)
    found = {"mean": config.get("image_mean"), "std": config.get("image_std")}
    if not config.get("do_normalize", True):
        found = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    if not config.get("size"):
        return found
    resized = _sides(config["size"])
    cropped = resized
    if config.get("do_center_crop") and config.get("crop_size"):
        cropped = _sides(config["crop_size"])
    by_edge = isinstance(config["size"], Mapping) and config["size"].get("shortest_edge")
    share = config.get("crop_pct") or min(cropped) / min(resized)
    return found | {"image_size": cropped} | _framing(share, "center" if by_edge else "squash")


def _sides(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    edge = size.get("shortest_edge")
    return (edge, edge) if edge else (size["height"], size["width"])


def _framing(crop_pct: float, crop_mode: str) -> dict[str, Any]:
    return {"crop_pct": crop_pct, "crop_mode": crop_mode}


def _stated(found: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in found.items() if value is not None}


def _check_resampling(method: object, source: str) -> None:
    if method and method != "bicubic":
        log.warning("%s asks for %s resampling; swinmesh resizes bicubically.", source, method)


def _names(labels: Any) -> tuple[str, ...] | None:
    """Class names from a list or from {index: name}; None for transformers' placeholders."""
    if isinstance(labels, Mapping):
        labels = [labels[index] for index in sorted(labels, key=int)]
    if not labels or all(re.fullmatch(r"LABEL_\d+", str(label)) for label in labels):
        return None
    return tuple(map(str, labels))
