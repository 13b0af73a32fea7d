"""Opening weights from wherever they are: a state dict, a file, a folder, a run or the hub."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swinmesh.checkpoint.files import is_ours
from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.swin import tables
from swinmesh.swin.edits import is_units
from swinmesh.swin.model import resize_grid
from swinmesh.swin.settings import Resolution, Size, as_size
from swinmesh.swin.weights import carried_classes, hub, locate, metadata, simmim, state_dicts
from swinmesh.swin.weights.key_names import KEY_NAMES, names_of, version_of
from swinmesh.swin.weights.locate import MERGE_ADAPTER
from swinmesh.swin.weights.metadata import Metadata

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any]

_DERIVED = re.compile(r"\.(relative_(position_index|coords_table)|attn_mask)$")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Weights:
    """Weights as their source names them, not yet checked against any model."""

    source: str
    naming: str
    tensors: dict[str, Tensor]
    derived: dict[str, Tensor]
    """Saved buffers, which we compute instead of loading."""
    metadata: Metadata
    head_doubt: str = ""
    """If layers that we do not load may take part in the prediction: the refusal to score."""
    class_doubt: str = ""
    """The same, if the source's class names contradict each other or its head."""
    decoder: dict[str, Tensor] = field(default_factory=dict)
    """SimMIM's mask token and decoder, under our names."""

    @property
    def version(self) -> int:
        return version_of(self.tensors)

    @property
    def num_classes(self) -> int | None:
        """None for a backbone that was saved without a head."""
        if self.metadata.edits:
            return len(self.metadata.classes or ())
        head = KEY_NAMES[self.naming].head
        for name in (f"{head}.weight", f"{head}.bias"):
            if name in self.tensors and self.tensors[name].ndim:
                return len(self.tensors[name])
        return None


class _Wanted(NamedTuple):
    """Which of a source's models to take."""

    ema: bool
    prefix: str | None
    head: str | None = None
    classes: str | None = None


def split_name(name: str) -> tuple[str, dict[str, Any]]:
    """A path or hub name, and the choices after it: `#PREFIX`, `#head=NAME`, `#classes=NAME`."""
    choices: dict[str, Any] = {}
    while "#" in name and not Path(name).expanduser().exists():
        name, _, choice = name.rpartition("#")
        named = re.fullmatch(r"(head|classes)=(.*)", choice)
        choices.setdefault(named[1] if named else "prefix", named[2] if named else choice)
    return name, choices


def open_weights(source: Source, ema: bool = False, prefix: str | None = None) -> Weights:
    """`prefix` chooses among several Swins, as a name that ends in `#PREFIX` does."""
    wanted = _Wanted(ema, prefix)
    if isinstance(source, Mapping):
        return _with_outputs(_from_content(source, "The state dict", wanted), source, wanted)
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"Weights come from a path, a hub name or a state dict, not a {type(source).__name__}."
        )
    name, choices = split_name(typed := os.fspath(source))
    path, wanted = Path(name).expanduser(), wanted._replace(**choices)
    if path.is_dir():
        if is_ours(path):
            if any(wanted[1:]):
                raise UserError(f"{path} holds one model, so leave out the prefix or choice.")
            return _from_run(path, ema)
        find = hub.in_folder(path)
        if not hub.first_of(find, hub.WEIGHT_FILES + _ADAPTER_FILES[:1]):
            files = sorted(f.name for f in path.iterdir() if f.name.endswith(hub.SUFFIXES))
            raise UserError(
                f"{path} holds no swinmesh checkpoint, and no model.safetensors or "
                "pytorch_model.bin or index of their shards. Name a run that has saved a "
                f"checkpoint, or a weights file{f': {first_few(files)}' if files else ''}."
            )
        return _from_repository(find, name, typed, wanted)
    if path.exists():
        path, find = hub.whole(path), hub.in_folder(path.parent)
        if path.name in hub.WEIGHT_FILES + _ADAPTER_FILES:
            return _from_repository(find, name, typed, wanted, (path.name,))
        content = hub.read_weights(find, path)
        weights = _with_config_beside(_from_content(content, typed, wanted), path.parent)
        return _with_outputs(weights, content, wanted)
    if isinstance(source, str) and (on_hub := hub.on_hub(name)):
        return _from_repository(on_hub, name, typed, wanted)
    raise UserError(
        f"{name} does not exist. Name a run directory, a weights file, or a hub model such as "
        "hf-hub:timm/swin_tiny_patch4_window7_224.ms_in1k."
    )


def described(checkpoint: Checkpoint, name: str) -> Weights:
    """What a checkpoint says about its weights, without their tensors."""
    return Weights(name, "swinmesh", {}, {}, metadata.of_run(checkpoint.info, checkpoint.step, {}))


def _from_run(path: Path, ema: bool) -> Weights:
    checkpoint = Checkpoint.open(path)
    tensors = checkpoint.tensors("hooks/ema/weights" if ema else "model")
    if not tensors:
        raise UserError(
            f"{path} holds no EMA weights, as its run had ema.enabled=false. Leave out eval.ema."
        )
    stated = metadata.of_run(checkpoint.info, checkpoint.step, checkpoint.tensors("edits"))
    tensors, units = _apart_from_units(tensors | checkpoint.tensors("buffers"))
    tensors, decoder = (tensors, {}) if stated.edits else _apart_from_decoder(tensors)
    stated = replace(stated, units=units)
    weights = Weights(str(path), "swinmesh", tensors, {}, stated, decoder=decoder)
    phase = checkpoint.tensors("resolution")
    return _of_small_phase(weights, **phase) if phase else weights


def _apart_from_units(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Any]:
    units = (tensor.tolist() for name, tensor in tensors.items() if is_units(name))
    return {name: t for name, t in tensors.items() if not is_units(name)}, next(units, None)


def _apart_from_decoder(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    names = simmim.part_of(tensors)
    decoder = {ours: simmim.as_ours(ours, tensors[name]) for name, ours in names.items()}
    return {name: t for name, t in tensors.items() if name not in names}, decoder


def _of_small_phase(weights: Weights, size: Size, window: int | tuple[int, ...]) -> Weights:
    """Convert weights from a small curriculum phase to an ordinary Swin of that size and window."""
    stated, tensors, edits = weights.metadata, dict(weights.tensors), dict(weights.metadata.edits)
    assert stated.settings is not None
    full = stated.settings.windows(as_size(stated.preprocessing["image_size"]))
    small = Resolution.of(stated.settings, size, window)
    for name, tensor in tensors.items():
        if (stage := tables.stage_of(name)) is not None:
            tensors[name] = tables.cut(tensor, full[stage], small.windows[stage])
        elif f".{name}".endswith(".embed.position"):
            tensors[name] = resize_grid(tensor, small.settings.grids(size)[0]).contiguous()
        # The record of a changed layer has the shapes of its parameters.
        owner, _, own = name.rpartition(".")
        for layer in [layer for layer in edits if f".{owner}".endswith(f".{layer}")]:
            old, new = (f"{own}{list(each.shape)}" for each in (tensor, tensors[name]))
            edits[layer] = edits[layer].replace(old, new)
    preprocessing = stated.preprocessing | {"image_size": small.image_size}
    stated = replace(stated, settings=small.settings, preprocessing=preprocessing, edits=edits)
    return replace(weights, tensors=tensors, metadata=stated)


def _from_repository(
    find: hub.Find,
    name: str,
    source: str,
    wanted: _Wanted,
    candidates: tuple[str, ...] = hub.WEIGHT_FILES,
) -> Weights:
    # The config comes first, so that another kind of model is refused before it is downloaded.
    stated = _config_of(find, name)
    if hub.first_of(find, _ADAPTER_FILES[:1]) or candidates[0] in _ADAPTER_FILES:
        raise UserError(
            f"{name} is or comes with a peft adapter, which changes the model. {MERGE_ADAPTER} To "
            "use weights that lie beside an adapter without it, move the adapter's files away."
        )
    path = hub.first_of(find, candidates)
    if path is None:
        raise UserError(
            f"{name} has no model.safetensors or pytorch_model.bin. Check the name, or give a "
            "local file as checkpoint= or, to train, model.weights=."
        )
    content = hub.read_weights(find, path)
    weights = _from_content(content, source, wanted)
    if weights.metadata.settings:
        is_hf = weights.naming.startswith("hf")
        stated = metadata.with_edits(weights.metadata, stated) if is_hf else weights.metadata
    elif stated == Metadata():
        stated = weights.metadata
    stated = replace(stated, units=weights.metadata.units)
    return _with_outputs(replace(weights, metadata=stated), content, wanted)


def _config_of(find: hub.Find, name: str) -> Metadata:
    config: dict[str, Any] = {}
    processor, lacking = {}, None
    try:
        config = hub.read_json(find, "config.json")
        if "architecture" not in config:
            processor = hub.read_json(find, "preprocessor_config.json")
    except hub.OutOfReach as error:
        known = {} if config else hub.timm_config(name)
        config, lacking = config or known, None if known else error
    with _reading_metadata(name):
        stated = metadata.of_repository(config, processor, name)
    if lacking is None:
        return stated
    cause = (
        f"The weights of {name} are cached, but its {lacking} is not, and the hub is out of reach. "
        "One run with a connection fetches it."
    )
    unknown = ("image_size", "crop_pct", "crop_mode", "mean", "std")
    return replace(stated, unsettled={k: cause for k in unknown if k not in stated.preprocessing})


def _with_config_beside(weights: Weights, folder: Path) -> Weights:
    """For a file of any name that has no config inside. A folder's may be another model's."""
    find, is_hf = hub.in_folder(folder), weights.naming.startswith("hf")
    if (
        weights.metadata.origin
        or weights.metadata.windows
        or not (is_hf or weights.naming in ("timm", "official"))
    ):
        return weights
    try:
        config = hub.read_json(find, "config.json")
    except UserError:
        config = {}  # Many programs have a file of that name.
    kind = str(config.get("model_type" if is_hf else "architecture")).partition("_")[0]
    embed = weights.tensors.get(f"{names_of(weights.naming, weights.version).embed}.bias", ())
    sizes = {"embed_dim": len(embed), "num_classes": weights.num_classes}
    fits = all(size is None or config.get(key, size) == size for key, size in sizes.items())
    if kind != ("swin", "swinv2")[weights.version - 1] or not fits:
        if not is_hf or "model_type" in config:
            return weights
        config = {}
    processor = hub.read_json(find, "preprocessor_config.json") if is_hf else {}
    if not (config or processor):
        return weights
    log.info(f"Taking the config beside {weights.source}.")
    with _reading_metadata(weights.source):
        return replace(weights, metadata=metadata.of_repository(config, processor, weights.source))


def _from_content(content: Any, source: str, wanted: _Wanted) -> Weights:
    held, is_average = state_dicts.model_tensors(content, source, wanted.ema, wanted.prefix)
    held, units = _apart_from_units(held)
    held, decoder = _apart_from_decoder(held)
    swin = locate.find(held, source, wanted.prefix, wanted.ema and not is_average)
    tensors, doubt = locate.attach_head(swin, source, wanted.head)
    derived = {name: tensors.pop(name) for name in list(tensors) if _DERIVED.search(name)}
    with _reading_metadata(source):
        stated = metadata.of_file(content, source)
    if units:
        stated = replace(stated, units=units, problem="regress")
    elif stated.units:  # An export has them multiplied into its head.
        mean, std = torch.tensor(stated.units, dtype=torch.float64)
        weight, bias = (f"{KEY_NAMES[swin.naming].head}.{leaf}" for leaf in ("weight", "bias"))
        tensors |= {weight: tensors[weight] / std[:, None], bias: (tensors[bias] - mean) / std}
    weights = Weights(source, swin.naming, tensors, derived, stated, doubt, decoder=decoder)
    if weights.num_classes:  # A classifier that was trained beside a decoder.
        return replace(weights, decoder={})
    return weights


def _with_outputs(weights: Weights, content: Any, wanted: _Wanted) -> Weights:
    """With what the source tells about the meaning of its outputs."""
    if weights.decoder and not weights.metadata.settings:
        # Only the official V2 predicts pixels that are standardised by their neighbours.
        options = {"norm_window": 0} if weights.naming.startswith("hf") else {}
        stated = replace(weights.metadata, problem="simmim", options=options)
        return replace(weights, metadata=stated)
    if not weights.num_classes:
        return weights
    with _reading_metadata(weights.source):
        classes, doubt = carried_classes.find(
            content, weights.metadata.classes, weights.num_classes, weights.source, wanted.classes
        )
    return replace(weights, metadata=replace(weights.metadata, classes=classes), class_doubt=doubt)


@contextmanager
def _reading_metadata(source: str) -> Iterator[None]:
    """Other people's configs have no schema, so any value in one may have any type."""
    try:
        yield
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"The config that comes with {source} is not understood ({error!r}). Mend it, or save "
            "the state dict by itself."
        ) from error
