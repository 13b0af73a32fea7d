"""Opening weights from wherever they are: a state dict, a file, a folder, a run or the hub."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from swinmesh.checkpoint_format import Checkpoint, is_ours
from swinmesh.errors import UserError
from swinmesh.swin import tables
from swinmesh.swin.model import resize_grid
from swinmesh.swin.settings import Resolution, Size
from swinmesh.swin.weights import carried_classes, hub, metadata, prefixes, state_dicts
from swinmesh.swin.weights.key_names import KEY_NAMES, version_of
from swinmesh.swin.weights.metadata import Metadata

log = logging.getLogger(__name__)

Source = str | os.PathLike[str] | Mapping[str, Any]

_DERIVED = re.compile(r"(\.relative_(position_index|coords_table)|\.attn_mask|^n_averaged)$")


@dataclass(frozen=True)
class Weights:
    """Weights as their source names them, not yet checked against any model."""

    source: str
    naming: str
    tensors: dict[str, Tensor]
    derived: dict[str, Tensor]
    """Saved buffers, which we compute instead of loading."""
    metadata: Metadata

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


def open_weights(source: Source, ema: bool = False, prefix: str | None = None) -> Weights:
    """A name may end in `#PREFIX`, which chooses among several Swins as `prefix` does."""
    if isinstance(source, Mapping):
        return _from_content(source, "The state dict", _Wanted(ema, prefix))
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"Weights come from a path, a hub name or a state dict, not a {type(source).__name__}."
        )
    name = os.fspath(source)
    if "#" in name and not Path(name).expanduser().exists():
        name, _, prefix = name.rpartition("#")
    path, wanted = Path(name).expanduser(), _Wanted(ema, prefix)
    if path.is_dir():
        if is_ours(path):
            if prefix:
                raise UserError(f"{path} holds one model, so leave out the prefix {prefix!r}.")
            return _from_run(path, ema)
        if not any((path / file).is_file() for file in hub.WEIGHT_FILES):
            raise UserError(
                f"{path} holds no swinmesh checkpoint and no {' or '.join(hub.WEIGHT_FILES)}. "
                "Name a run that has saved a checkpoint, or a weights file."
            )
        return _from_repository(hub.in_folder(path), name, wanted)
    if path.exists():
        if path.name in hub.WEIGHT_FILES:
            return _from_repository(hub.in_folder(path.parent), name, wanted, (path.name,))
        return _from_content(state_dicts.read(path), name, wanted)
    if isinstance(source, str) and (find := hub.on_hub(name)):
        return _from_repository(find, name, wanted)
    raise UserError(
        f"{name} does not exist. Name a run directory, a weights file, or a hub model such as "
        "hf-hub:timm/swin_tiny_patch4_window7_224.ms_in1k."
    )


def _from_run(path: Path, ema: bool) -> Weights:
    checkpoint = Checkpoint.open(path)
    tensors = checkpoint.tensors("hooks/ema/weights" if ema else "model")
    if not tensors:
        raise UserError(
            f"{path} holds no EMA weights, as its run had ema.enabled=false. Leave out eval.ema."
        )
    stated = metadata.of_run(checkpoint.info, checkpoint.step, checkpoint.tensors("edits"))
    weights = Weights(str(path), "swinmesh", tensors | checkpoint.tensors("buffers"), {}, stated)
    phase = checkpoint.tensors("resolution")
    return _of_small_phase(weights, **phase) if phase else weights


def _of_small_phase(weights: Weights, size: Size, window: int | tuple[int, ...]) -> Weights:
    """Convert weights from a small curriculum phase to an ordinary Swin of that size and window."""
    stated, tensors, edits = weights.metadata, dict(weights.tensors), dict(weights.metadata.edits)
    assert stated.settings is not None
    side = stated.preprocessing["image_size"]
    full = stated.settings.windows((side, side) if isinstance(side, int) else tuple(side))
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
    find: hub.Find, source: str, wanted: _Wanted, candidates: tuple[str, ...] = hub.WEIGHT_FILES
) -> Weights:
    # The config comes first, so that another kind of model is refused before it is downloaded.
    config: dict[str, Any] = {}
    processor, lacking = {}, None
    try:
        config = hub.read_json(find, "config.json")
        if "model_type" in config:
            processor = hub.read_json(find, "preprocessor_config.json")
    except hub.OutOfReach as error:
        lacking = error
    with _reading_metadata(source):
        stated = metadata.of_repository(config, processor, source)
    path = next(filter(None, map(find, candidates)), None)
    if path is None:
        raise UserError(
            f"{source} is no file or folder here, and neither the Hugging Face Hub nor its local "
            f"cache gave {' or '.join(candidates)} for it. Check the name, the connection and "
            "HF_HUB_OFFLINE, or give a local file as checkpoint= or, to train, model.weights=."
        )
    if lacking:
        log.warning(
            f"The weights of {source} are cached, but its {lacking} is not, and the hub is out of "
            f"reach. So its preprocessing {'is' if config else 'and class names are'} unknown, and "
            "a guess can cost accuracy. Run once with a connection, or set data.image_size, "
            "data.crop_pct, data.crop_mode, data.mean and data.std."
        )
    weights = _from_content(state_dicts.read(path), source, wanted)
    return (
        replace(weights, metadata=stated) if config and not weights.metadata.settings else weights
    )


def _from_content(content: Any, source: str, wanted: _Wanted) -> Weights:
    held, is_average = state_dicts.model_tensors(content, source, wanted.ema, wanted.prefix)
    _, naming, tensors, _ = prefixes.find(
        held, source, wanted.prefix, wanted.ema and not is_average
    )
    derived = {name: tensors.pop(name) for name in list(tensors) if _DERIVED.search(name)}
    with _reading_metadata(source):
        weights = Weights(source, naming, tensors, derived, metadata.of_file(content, source))
        if weights.metadata.classes is None and weights.num_classes:
            classes = carried_classes.find(content, weights.num_classes, source)
            weights = replace(weights, metadata=replace(weights.metadata, classes=classes))
    return weights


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
