"""Writing a model for other libraries, or for ourselves in one file."""

import copy
import io
import json
import logging
import math
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from swinmesh.runtime import atomic, outputs
from swinmesh.runtime.errors import UserError, first_few, require
from swinmesh.runtime.outputs import Output
from swinmesh.swin import edits, geometry
from swinmesh.swin.model import UNITS, Swin
from swinmesh.swin.weights import simmim, state_dicts
from swinmesh.swin.weights.class_names import imagenet, readable
from swinmesh.swin.weights.fidelity import difference, lacks, mask_difference, nearest_size
from swinmesh.swin.weights.key_names import block_name, to_naming
from swinmesh.swin.weights.metadata import PROBLEM_TYPES, RESAMPLING, Metadata, describe
from swinmesh.swin.weights.state_dicts import DESCRIPTION

log = logging.getLogger(__name__)

_STATE_DICT_SUFFIXES = (".safetensors", ".pth")
_SUFFIXES = {"safetensors": (".safetensors",), "onnx": (".onnx",)}
_HF_FILES = ("model.safetensors", "preprocessor_config.json", "config.json")
_FOR_ONNX = "A changed model's forward must not depend on the values or the number of its images."


def export(module: nn.Module, out: Path, format: str, stated: Metadata) -> None:
    """Write `module` to `out`, whole or not at all, with what is `stated` about it."""
    preprocessing = stated.preprocessing
    folder = format == "hf" and out.suffix not in (*_STATE_DICT_SUFFIXES, ".bin", ".pt", ".onnx")
    _check_target(out, format, folder)
    _, model = edits.find_swin(module)
    if model.settings.decoder and not _holds_decoder(format, model, stated):
        log.info(f"format={format} gets the backbone, without the mask token and the decoder.")
        module = copy.deepcopy(module)
        _, model = edits.find_swin(module)
        model.reset_classifier(0)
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

    description = describe(model.settings, stated)
    contents: dict[Output, str | bytes]
    if format == "onnx":
        (output := Output(out, _is_export, "out")).check()
        contents = {output: _onnx(module, model.resolution.shape, description)}
    elif folder:
        weights, processor, config = _hf_outputs(out)
        contents = {
            weights: _serialise(_tensors(model, "hf-hub"), ".safetensors", description),
            processor: json.dumps(_hf_processor(model, preprocessing), indent=2) + "\n",
            config: json.dumps(_hf_config(model, stated), indent=2) + "\n",
        }
    else:
        tensors = _tensors(model, "swinmesh" if format == "safetensors" else format)
        content = _serialise(tensors, out.suffix, description, wrapped=format == "official")
        contents = {Output(out, partial(_is_export, tensors=tensors), "out"): content}
    home = out if folder else out.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to {home}: {error.strerror}. Choose another out.") from error
    outputs.write_all(contents)


def _holds_decoder(format: str, model: Swin, stated: Metadata) -> bool:
    """transformers would take standardised pixels, which are V2's default, for plain ones."""
    window = stated.options.get("norm_window")
    is_plain = model.settings.version == 1 if window is None else not window
    return format == "safetensors" or (format == "hf" and is_plain)


def _check_target(out: Path, format: str, folder: bool) -> None:
    suffixes = _SUFFIXES.get(format, _STATE_DICT_SUFFIXES)
    if not folder and (out.suffix not in suffixes or out.is_dir()):
        raise UserError(
            f"out={out}: format={format} writes a file whose name ends in {' or '.join(suffixes)}. "
            "Change out, or choose format=safetensors, timm, torchvision, official, hf or onnx."
        )
    if folder and out.is_dir():
        names = (path.name for path in out.iterdir() if path.suffix != atomic.DRAFT)
        if others := sorted(name for name in names if name not in _HF_FILES):
            raise UserError(
                f"out={out} already holds {first_few(others)}; name a new or empty folder."
            )


def _is_export(path: Path, tensors: Mapping[str, Tensor] | None = None) -> bool:
    """Whether `path` is one of our exports, and not a checkpoint with one inside it.

    Earlier releases wrote a bare `.pth` without a description. It cannot be told from a user's own
    state dict, so it counts only if it holds `tensors`, which are about to replace it.
    """
    if path.suffix == ".onnx":
        graph = require("onnx", "onnx", "format=onnx").load(path, load_external_data=False)
        return any(entry.key == DESCRIPTION for entry in graph.metadata_props)
    content = state_dicts.read(path)
    if content.keys() == {"model", DESCRIPTION} or hasattr(content, DESCRIPTION):
        return True
    return (
        tensors is not None
        and content.keys() == tensors.keys()
        and all(torch.equal(content[name], tensor) for name, tensor in tensors.items())
    )


def _hf_outputs(folder: Path) -> list[Output]:
    """The configs have no mark of their own, so they count only beside our weights."""
    weights = Output(folder / _HF_FILES[0], _is_export, "out")

    def config(name: str, *keys: str) -> Output:
        has_keys = outputs.with_keys(*keys)
        return Output(folder / name, lambda path: has_keys(path) and weights.is_earlier(), "out")

    return [
        weights,
        config(_HF_FILES[1], "image_processor_type", "do_center_crop", "crop_size"),
        config(_HF_FILES[2], "architectures", "use_absolute_embeddings", "label2id"),
    ]


def _tensors(model: Swin, naming: str) -> dict[str, Tensor]:
    """The state dict that `naming`'s own model has, with the buffers that it insists on."""
    settings, own = model.settings, model.state_dict()
    if (units := own.pop(UNITS, None)) is not None:  # Any library then gives the data's units.
        own["head.weight"] = own["head.weight"] * units[1, :, None]
        own["head.bias"] = own["head.bias"] * units[1] + units[0]
    tensors = {}
    if settings.decoder and naming != "swinmesh":
        decoder = {name: own.pop(name) for name in simmim.part_of(own)}
        tensors = simmim.for_transformers(decoder, settings.version)
    tensors |= to_naming(own, settings, naming)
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


def _serialise(
    tensors: dict[str, Tensor], suffix: str, description: str, wrapped: bool = False
) -> bytes:
    """In memory, because both libraries report a full disk as an error of their own."""
    if suffix == ".safetensors":
        return safetensors.torch.save(tensors, {"format": "pt", DESCRIPTION: description})
    content: dict[str, Any] = {"model": tensors, DESCRIPTION: description}
    if not wrapped:
        content = OrderedDict(tensors)
        setattr(content, DESCRIPTION, description)
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


def _hf_config(model: Swin, stated: Metadata) -> dict[str, Any]:
    settings, (height, width), classes = model.settings, model.image_size, stated.classes
    if classes is None and model.num_classes == 1000:
        classes = imagenet()
    labels = readable(classes) if classes else [f"LABEL_{i}" for i in range(model.num_classes)]
    kind, options = "swin", dict[str, Any]()
    if settings.version == 2:
        pretrained = settings.per_stage(settings.pretrained_window or 0)
        kind, options = "swinv2", {"pretrained_window_sizes": pretrained}
    if stated.problem in PROBLEM_TYPES:
        options["problem_type"] = PROBLEM_TYPES[stated.problem]
    purpose = "MaskedImageModeling" if settings.decoder else "ImageClassification"
    return {
        "architectures": [f"{kind.capitalize()}For{purpose}"],
        "encoder_stride": settings.stride,
        "model_type": kind,
        **options,
        "image_size": height if height == width else [height, width],
        "num_channels": settings.in_chans,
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
    of_bands = {}
    if preprocessing.get("read_as") == "bands":
        # Only 8 bits are scaled ahead of the mean.
        of_bands = {
            "do_convert_rgb": False,
            "do_rescale": preprocessing.get("value_type") == "uint8",
        }
    return of_bands | {
        # Swin's usual processor, ViT's, has no centre crop before transformers 5.
        "image_processor_type": "BitImageProcessor",
        "size": size,
        "resample": RESAMPLING.index(preprocessing["interpolation"]),
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "image_mean": preprocessing["mean"],
        "image_std": preprocessing["std"],
    }


def _onnx(model: nn.Module, shape: tuple[int, ...], description: str) -> bytes:
    """One file that maps `images` [batch, bands, height, width] to `logits`, for any batch."""
    require("onnxscript", "onnx", "format=onnx")
    runtime = require("onnxruntime", "onnx", "format=onnx")
    for library in ("onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)

    model = nn.Sequential(model).eval()  # One signature. A wrapper's own may be `*args`.
    images = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        expected = model(images)
        try:
            program = torch.onnx.export(
                model,
                (images[:2].clone(),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UserError(
                f"torch cannot export this model to ONNX: {cause}. {_FOR_ONNX}"
            ) from error
    assert program is not None
    program.model.metadata_props[DESCRIPTION] = description
    content: bytes = program.model_proto.SerializeToString()

    session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
    # The exporter falls back to a fixed batch silently, so test a size that it has not seen.
    if isinstance(session.get_inputs()[0].shape[0], int):
        raise UserError(f"In ONNX, this model would take only one batch size. {_FOR_ONNX}")
    (logits,) = session.run(None, {"images": images.numpy()})
    gap = (torch.from_numpy(logits) - expected).abs().max().item()
    if not gap <= 1e-3 * max(1, expected.abs().max().item()):
        raise UserError(
            f"ONNX Runtime's logits are {gap:.2g} away from ours, so nothing was written. Try "
            "other versions of onnxruntime and onnxscript, or another format."
        )
    return content
