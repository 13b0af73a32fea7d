"""What a source says about its weights: preprocessing, class names, and unsupported options."""

import argparse
import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from swinmesh.runtime.errors import UserError
from swinmesh.swin.settings import ModelSettings, as_size
from swinmesh.swin.weights.state_dicts import description_of

PREPROCESSING = ("image_size", "crop_pct", "crop_mode", "interpolation", "mean", "std")
"""The keys of `data` that belong to the weights rather than to the images."""
READING = (
    *("read_as", "bands", "band_axis", "nodata", "value_type"),
    *("alpha", "bit_depth", "value_range"),
)
"""The keys that say how a file becomes channels. Our own weights carry those that were set."""
MEANING = ("empty_cells", "uncertain")
"""The keys that say what a label means. Likewise."""
WNID = re.compile(r"n\d{8}")
IMAGENET_COLOURS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

_TORCHVISION_SHORT_SIDES = {"tiny": 232, "small": 246, "base": 238}
_TORCHVISION_SHORT_SIDES |= {"v2_tiny": 260, "v2_small": 260, "v2_base": 272}
RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""By Pillow's numbers, which transformers' configs use."""

_BICUBIC = {"interpolation": "bicubic"}
"""What a checkpoint or an export of ours means if it lacks the key."""
_SUPPORTED = {"interpolation": ("bicubic", "bilinear"), "crop_mode": ("center", "squash", "border")}
PROBLEM_TYPES = {
    "classify": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regress": "regression",
}
"""transformers' name for each of our problems."""


@dataclass(frozen=True)
class Metadata:
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """Those of `PREPROCESSING` and `READING` that the source states."""
    origin: str = ""
    """Where it states them, for the log."""
    classes: tuple[str, ...] | None = None
    settings: ModelSettings | None = None
    """Only our own files state the settings. For others, `measure` infers them from the shapes."""
    config: dict[str, Any] | None = None
    """The whole config of the run that one of our checkpoints comes from."""
    step: int | None = None
    held_out: dict[str, Any] | None = None
    """The record of the images that the weights' run held out of its training split."""
    edits: dict[str, str] = field(default_factory=dict)
    """The layers that the run had changed."""
    statistics: dict[str, list[Any]] = field(default_factory=dict)
    """Of the run's training targets, such as the `counts` of images in each class."""
    units: list[list[float]] | None = None
    """The mean and the deviation by which the head's outputs are scaled."""
    val_from_python: bool = False
    """Whether the run was scored on a dataset that its config does not describe."""
    windows: dict[str, Any] = field(default_factory=dict)
    """`window` and `pretrained`, if another library's config states them for V2.
    transformers fixes them for a `size`, whatever images it then gets."""
    problem: str | None = None
    """The task that reads the outputs, if the source says: a key of `PROBLEM_TYPES`, or "own"."""
    reader: str | None = None
    """The name of the user's task, if that gave the outputs their meaning or their scores."""
    meaning: dict[str, str] = field(default_factory=dict)
    """Those of `MEANING` that the weights' run set."""
    unsettled: dict[str, str] = field(default_factory=dict)
    """Those of `PREPROCESSING` that only the user can choose, each with the reason."""
    trained_on: str | None = None
    """The marks of the images that the weights have trained on, if their run recorded them."""
    from_labels: bool | None = None
    """Whether some of those marks are of weights that the run took over, and that saw labels."""
    options: dict[str, Any] = field(default_factory=dict)
    """The task's own keys, if its scores depend on them."""


def describe(settings: ModelSettings, stated: Metadata) -> str:
    """The description that an export carries, which `of_file` reads back."""
    keys = "preprocessing", "classes", "units", "meaning", "options", *_RECORDED
    model = settings.model_dump(mode="json", include=set(_DESCRIBED))
    return json.dumps({"model": model} | {key: getattr(stated, key) for key in keys})


_RECORDED = "held_out", "problem", "reader", "trained_on", "from_labels"
"""The fields that a checkpoint and an export both hold as they are."""
_DESCRIBED = (
    *("name", "version", "width", "depths", "heads", "patch", "window", "pretrained_window"),
    *("in_chans", "mlp_ratio", "absolute_position", "native_size", "drop_path", "decoder"),
)


def reading_of(data: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `READING` that are set in these keys of `data`. RGB goes without saying."""
    stated = _stated({key: data.get(key) for key in READING})
    return {k: v for k, v in stated.items() if v is not False and v not in ("auto", "rgb")}


def of_run(info: Mapping[str, Any], step: int, edits: dict[str, str]) -> Metadata:
    config = info["config"]
    settings = ModelSettings(
        **{k: v for k, v in config["model"].items() if k in (*_DESCRIBED, "modify")}
    )
    preprocessing = {key: (_BICUBIC | config["data"])[key] for key in PREPROCESSING}
    preprocessing |= reading_of(config["data"])
    preprocessing["image_size"] = preprocessing["image_size"] or settings.native_size
    # The path as it was typed may be relative to another working directory.
    if (root := info.get("root")) and os.path.exists(root):
        config = config | {"data": config["data"] | {"root": root}}
    if "data.copies" in info.get("settled", ()):  # It was no choice of the user's.
        config = config | {"data": config["data"] | {"copies": "drop"}}
    if used := info.get("arithmetic", {}).get("precision"):  # The config may say `auto`.
        config = config | {"train": config["train"] | {"precision": used}}
    return Metadata(
        preprocessing,
        "the checkpoint",
        tuple(info["classes"]),
        settings,
        config,
        step,
        edits=edits,
        statistics=info.get("statistics", {}) | _stated({"counts": info.get("counts")}),
        val_from_python=info.get("val_from_python", False),
        options=info.get("options", {}),
        meaning=_stated({key: config["data"].get(key) for key in MEANING}),
        **{key: info.get(key, "classify" if key == "problem" else None) for key in _RECORDED},
    )


def of_file(content: Mapping[str, Any], source: str) -> Metadata:
    """From one of our exports, or from a training checkpoint of the official repo or of timm."""
    if description := description_of(content):
        stated = json.loads(description)
        if stated.get("multi_label"):
            stated["problem"] = "multilabel"
        return Metadata(
            _BICUBIC | stated["preprocessing"],
            "the file",
            tuple(stated["classes"] or ()) or None,
            ModelSettings(**stated["model"]),
            statistics=dict(zip(("mean", "std"), stated.get("units") or (), strict=False)),
            **{
                key: stated[key]
                for key in ("units", "meaning", "options", *_RECORDED)
                if key in stated
            },
        )

    config, arguments = content.get("config"), content.get("args")
    if isinstance(config, Mapping):
        if config.get("MODEL", {}).get("SWIN", {}).get("QK_SCALE"):
            raise UserError(f"{source} was trained with a QK_SCALE, which swinmesh does not have.")
        data, crop = config.get("DATA", {}), config.get("TEST", {}).get("CROP")
        found = {"image_size": data.get("IMG_SIZE"), "interpolation": data.get("INTERPOLATION")}
        if crop is not None:
            found |= _framing(0.875, "center") if crop else _framing(1.0, "squash")
        model = config.get("MODEL", {})
        v2 = model.get("SWINV2", {}) if model.get("TYPE") == "swinv2" else {}
        windows = _windows(v2.get("WINDOW_SIZE"), v2.get("PRETRAINED_WINDOW_SIZES"))
        own = _of_config(found, "the checkpoint's config", source)
        return replace(own, windows=windows, problem=_problem(config))
    if isinstance(arguments, argparse.Namespace):
        found = _of_timm(vars(arguments))
        windows, size = of_timm_name(
            getattr(arguments, "model", ""), getattr(arguments, "model_kwargs", None) or {}
        )
        found["image_size"] = found["image_size"] or getattr(arguments, "img_size", None) or size
        return replace(_of_config(found, "the checkpoint's arguments", source), windows=windows)
    # OpenMMLab keeps its config as text.
    meta = content.get("meta")
    text = str(meta.get("cfg") or meta.get("config")) if isinstance(meta, Mapping) else ""
    return Metadata(problem="multilabel" if re.search(r"MultiLabel\w*Head", text) else None)


def of_repository(config: Mapping[str, Any], processor: Mapping[str, Any], source: str) -> Metadata:
    """From the `config.json` of timm or transformers, and the latter's preprocessor config."""
    kind = str(config.get("architecture") or config.get("model_type") or "swin")
    if kind.partition("_")[0] not in ("swin", "swinv2"):
        raise UserError(f"{source} is a {kind} model, not a Swin; choose a Swin's weights.")
    if "architecture" in config:
        found = _of_timm(config.get("pretrained_cfg", config))
        if size := config.get("model_args", {}).get("img_size"):
            found["image_size"] = size
        windows, _ = of_timm_name(kind, config.get("model_args", {}))
        names = _names(config.get("label_names"))
        return replace(_of_config(found, "its config.json", source), classes=names, windows=windows)

    for key, ours in {"hidden_act": "gelu", "layer_norm_eps": 1e-5}.items():
        if config.get(key, ours) != ours:
            raise UserError(f"{source} has {key}={config[key]}; swinmesh computes only {ours}.")
    found, bands = {"image_size": config.get("image_size")}, config.get("num_channels", 3)
    if processor:
        found |= _stated(_of_processor(processor, bands))
    own = _of_config(found, f"its {'preprocessor_' if processor else ''}config.json", source)
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    # Bands of more than 8 bits are normalised as they are stored.
    if not (math.isclose(factor, 1 / 255, rel_tol=1e-3) or (factor == 1 and bands != 3)):
        cause = f"{source} scales pixels by {factor:g}, and swinmesh by 1/255 before it normalises."
        known = {
            key: value for key, value in own.preprocessing.items() if key not in ("mean", "std")
        }
        own = replace(
            own, preprocessing=known, unsettled=own.unsettled | {"mean": cause, "std": cause}
        )
    windows = {}
    if kind == "swinv2":
        pretrained = config.get("pretrained_window_sizes", ())[: len(config.get("depths", ()))]
        if windows := _windows(config.get("window_size"), pretrained):
            windows["size"] = config.get("image_size")
    names = _names(config.get("id2label"))
    return replace(own, classes=names, windows=windows, problem=_problem(config))


def _problem(config: Mapping[str, Any]) -> str | None:
    return next((k for k, v in PROBLEM_TYPES.items() if v == config.get("problem_type")), None)


def with_edits(own: Metadata, config: Metadata) -> Metadata:
    """Our description of an `hf` folder, with what has been edited in its configs since.

    They have English names for wnids, and a `crop_pct` that is rounded to whole pixels.
    """
    ours, theirs = own.preprocessing, dict(config.preprocessing)
    size = as_size(ours["image_size"])
    if as_size(theirs.get("image_size", size)) == size:
        theirs.pop("image_size", None)
        outer = math.floor(min(size) / ours["crop_pct"])
        if "crop_pct" in theirs and round(min(size) / theirs["crop_pct"]) == outer:
            del theirs["crop_pct"]
    # If the processor's config is not at hand, the description settles everything.
    unsettled = config.unsettled if "crop_mode" in theirs else {}
    if ours.get("read_as") == "bands":  # Its processor does not scale them either.
        unsettled = {key: cause for key, cause in unsettled.items() if key not in ("mean", "std")}
    has_wnids = any(map(WNID.fullmatch, own.classes or ()))
    classes = own.classes if has_wnids else config.classes or own.classes
    return replace(own, preprocessing=ours | theirs, classes=classes, unsettled=unsettled)


def _of_config(found: Mapping[str, Any], origin: str, source: str) -> Metadata:
    """The preprocessing that another library's config states, less what swinmesh cannot do."""
    stated = _stated(found)
    unsettled = {
        key: f"{source} asks for {key}={stated.pop(key)}; swinmesh has {', '.join(choices)}."
        for key, choices in _SUPPORTED.items()
        if key in stated and stated[key] not in choices
    }
    return Metadata(stated, origin if stated or unsettled else "", unsettled=unsettled)


def _windows(window: Any, pretrained: Any) -> dict[str, Any]:
    """The libraries write 0 for a stage that has no pretrained window."""
    if not window:
        return {}
    sides = tuple(pretrained) if pretrained and any(pretrained) else None
    return {"window": window if isinstance(window, int) else tuple(window), "pretrained": sides}


def of_timm_name(name: str, changes: Mapping[str, Any]) -> tuple[dict[str, Any], int | None]:
    """The windows and image size in a name such as swinv2_base_window12to16_192to256."""
    match = re.search(r"swinv2_\w+_window(?:(\d+)to)?(\d+)_(?:\d+to)?(\d+)", str(name))
    if not match:
        return {}, None
    first, window, size = (int(number or 0) for number in match.groups())
    pretrained = changes.get("pretrained_window_sizes", (first, first, first, first // 2))
    return _windows(changes.get("window_size", window), pretrained), size


def usual(naming: str, settings: ModelSettings) -> dict[str, Any]:
    """How the project behind `naming` scores its published weights."""
    large = settings.native_size >= 384
    if naming == "timm":
        framing = _framing(1.0 if large else 0.9, "center")
    elif naming == "torchvision":
        side, short = 224 if settings.version == 1 else 256, _TORCHVISION_SHORT_SIDES
        framing = _framing(side / short.get(settings.name, side / 0.875), "center")
    elif large or naming.startswith("hf"):
        framing = _framing(1.0, "squash")
    else:
        framing = _framing(0.875, "center")
    return {"image_size": settings.native_size} | framing | _BICUBIC | IMAGENET_COLOURS


def _of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {key: config.get(key) or None for key in PREPROCESSING}
    found["image_size"] = tuple(config["input_size"][1:]) if config.get("input_size") else None
    for key in ("mean", "std"):
        if found[key] and len(found[key]) == 1:
            found[key] = tuple(found[key]) * (config.get("input_size") or [3])[0]
    return found


def _of_processor(config: Mapping[str, Any], bands: int) -> dict[str, Any]:
    found = {"mean": config.get("image_mean"), "std": config.get("image_std")}
    if not config.get("do_normalize", True):
        found = {"mean": (0,) * bands, "std": (1,) * bands}
    resample = config.get("resample", "bilinear")
    found["interpolation"] = dict(enumerate(RESAMPLING)).get(resample, resample)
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


def _names(labels: Any) -> tuple[str, ...] | None:
    """Class names from a list or from {index: name}; None for transformers' placeholders."""
    if isinstance(labels, Mapping):
        labels = [labels[index] for index in sorted(labels, key=int)]
    if not labels or all(re.fullmatch(r"LABEL_\d+", str(label)) for label in labels):
        return None
    return tuple(map(str, labels))
