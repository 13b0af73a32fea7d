"""Writing a model for other libraries, or for ourselves in one file."""

import json
import logging
import math
import os
import tempfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from swinmesh.errors import UserError, first_few
from swinmesh.swin import edits, geometry
from swinmesh.swin.model import Swin
from swinmesh.swin.weights.class_names import imagenet, readable
from swinmesh.swin.weights.key_names import block_name, to_naming
from swinmesh.swin.weights.limits import difference, lacks, mask_difference, nearest_size
from swinmesh.swin.weights.metadata import RESAMPLING, describe
from swinmesh.swin.weights.onnx import write_onnx
from swinmesh.swin.weights.state_dicts import DESCRIPTION

log = logging.getLogger(__name__)

_STATE_DICT_SUFFIXES = (".safetensors", ".pth")
_SUFFIXES = {"safetensors": (".safetensors",), "onnx": (".onnx",)}
_HF_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")


def export(
    module: nn.Module,
    out: Path,
    format: str,
    preprocessing: Mapping[str, Any],
    classes: Sequence[str] | None,
    held_out: Mapping[str, Any] | None = None,
    multi_label: bool = False,
    trained_on: str | None = None,
) -> None:
    """Write `module` to `out`, whole or not at all. `preprocessing` holds keys of `data`."""
    folder = format == "hf" and out.suffix not in (*_STATE_DICT_SUFFIXES, ".bin", ".pt", ".onnx")
    _check_target(out, format, folder)
    _, model = edits.find_swin(module)
    if format != "onnx" and (changed := edits.edits_of(module)):
        raise UserError(
            f"format={format} holds only a stock Swin, and this one is changed: "
            f"{edits.in_words(changed)}. Use format=onnx, or share the checkpoint."
        )
    if option := lacks(format, model.settings):
        raise UserError(f"format={format} cannot hold {option}. Use format=safetensors or onnx.")
    if note := mask_difference(format, model):
        log.warning(note)
    if cause := difference(format, model.settings, model.image_size):
        height, width = model.image_size
        side = nearest_size(format, model.settings, model.image_size)
        raise UserError(
            f"format={format} is refused at {height} x {width} px, where it computes differently: "
            f"{cause}. Use format=safetensors or format=onnx, or export for another size, such as "
            f"data.image_size={side}."
        )
    if folder:
        _check_hf_framing(model, preprocessing)

    description = describe(
        model.settings, preprocessing, classes, held_out, multi_label, trained_on
    )
    with _staging(out if folder else out.parent) as staging:
        if format == "onnx":
            write_onnx(module, model.image_size, staging / out.name, {DESCRIPTION: description})
        elif folder:
            _write(_tensors(model, "hf-hub"), staging / "model.safetensors", description)
            configs = _hf_config(model, classes, multi_label), _hf_processor(model, preprocessing)
            for name, config in zip(_HF_FILES, configs, strict=False):
                (staging / name).write_text(json.dumps(config, indent=2) + "\n")
        else:
            tensors = _tensors(model, "swinmesh" if format == "safetensors" else format)
            _write(tensors, staging / out.name, description, wrapped=format == "official")


def _check_target(out: Path, format: str, folder: bool) -> None:
    suffixes = _SUFFIXES.get(format, _STATE_DICT_SUFFIXES)
    if not folder and (out.suffix not in suffixes or out.is_dir()):
        raise UserError(
            f"out={out}: format={format} writes a file whose name ends in {' or '.join(suffixes)}. "
            "Change out, or choose format=safetensors, timm, torchvision, official, hf or onnx."
        )
    if folder and out.is_dir():
        others = sorted(path.name for path in out.iterdir() if path.name not in _HF_FILES)
        if others:
            raise UserError(
                f"out={out} already holds {first_few(others)}; name a new or empty folder."
            )


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all of them are written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
            yield Path(scratch)
            # safetensors makes its files private; the others follow the umask.
            probe = Path(scratch) / ".mode"
            probe.touch()
            mode = probe.stat().st_mode
            probe.unlink()
            for path in sorted(Path(scratch).iterdir()):
                path.chmod(mode)
                os.replace(path, folder / path.name)
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Choose another out."
        ) from error


def _tensors(model: Swin, naming: str) -> dict[str, Tensor]:
    """The state dict that `naming`'s own model has, with the buffers that it insists on."""
    settings = model.settings
    tensors = to_naming(model.state_dict(), settings, naming)
    if naming in ("official", "torchvision") or (naming, settings.version) == ("hf-hub", 1):
        grids, cpu = tuple(settings.grids(model.image_size)), torch.device("cpu")
        pretrained = settings.pretrained_windows(model.image_size)
        found = geometry.build(grids, model.windows, cpu, pretrained=pretrained)
        for stage, (where, (height, _)) in enumerate(zip(found.stages, model.windows, strict=True)):
            for block in range(settings.depths[stage]):
                name = block_name(naming, stage, block)
                windows = where.shifted if block % 2 else where.plain
                index = windows.offsets
                if naming != "torchvision":
                    index = index.view(windows.area, windows.area)
                if naming == "official" and windows.mask is not None:
                    tensors[f"{name}.attn_mask"] = windows.mask
                attention = "attention.self" if naming == "hf-hub" else "attn"
                tensors[f"{name}.{attention}.relative_position_index"] = index
                if windows.coordinates is not None:
                    coordinates = windows.coordinates.view(1, 2 * height - 1, -1, 2)
                    tensors[f"{name}.attn.relative_coords_table"] = coordinates
    # safetensors refuses views of one storage.
    return {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }


def _write(tensors: dict[str, Tensor], path: Path, description: str, wrapped: bool = False) -> None:
    if path.suffix == ".safetensors":
        save_file(tensors, path, {"format": "pt", DESCRIPTION: description})
        return
    content: dict[str, Any] = {"model": tensors, DESCRIPTION: description}
    if not wrapped:
        content = OrderedDict(tensors)
        setattr(content, DESCRIPTION, description)
    with path.open("wb") as file:
        torch.save(content, file)


def _hf_config(model: Swin, classes: Sequence[str] | None, multi_label: bool) -> dict[str, Any]:
    settings, (height, width) = model.settings, model.image_size
    if classes is None and model.num_classes == 1000:
        classes = imagenet()
    labels = readable(classes) if classes else [f"LABEL_{i}" for i in range(model.num_classes)]
    kind, options = "swin", dict[str, Any]()
    if settings.version == 2:
        pretrained = settings.per_stage(settings.pretrained_window or 0)
        kind, options = "swinv2", {"pretrained_window_sizes": pretrained}
    if multi_label:
        options["problem_type"] = "multi_label_classification"
    return {
        "architectures": [f"{kind.capitalize()}ForImageClassification"],
        "model_type": kind,
        **options,
        "image_size": height if height == width else [height, width],
        "patch_size": settings.patch,
        "embed_dim": settings.width,
        "depths": settings.depths,
        "num_heads": settings.heads,
        "window_size": settings.per_stage(settings.window)[0],
        "mlp_ratio": settings.mlp_ratio,
        "use_absolute_embeddings": settings.absolute_position,
        "drop_path_rate": settings.drop_path,
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
    }


def _check_hf_framing(model: Swin, preprocessing: Mapping[str, Any]) -> None:
    mode, (height, width) = preprocessing["crop_mode"], model.image_size
    if mode == "border" or (mode == "center" and height != width):
        raise UserError(
            f"transformers' image processor cannot do data.crop_mode={mode} at {height} x {width} "
            "px. Export with data.crop_mode=squash, after scoring the model with that key; or "
            "write the state dict alone, with an out that ends in .safetensors."
        )


def _hf_processor(model: Swin, preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    height, width = model.image_size
    outer = [math.floor(side / preprocessing["crop_pct"]) for side in model.image_size]
    size = {"height": outer[0], "width": outer[1]}
    if preprocessing["crop_mode"] == "center":
        size = {"shortest_edge": outer[0]}
    return {
        # Swin's usual processor, ViT's, has no centre crop before transformers 5.
        "image_processor_type": "BitImageProcessor",
        "size": size,
        "resample": RESAMPLING.index(preprocessing["interpolation"]),
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "image_mean": preprocessing["mean"],
        "image_std": preprocessing["std"],
    }
