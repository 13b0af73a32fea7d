"""Whether a model computes what its weights computed where they were trained.

A score or a prediction needs that, so a doubt is an error there. Fine-tuning does not. The other
projects' Swins are the same function as ours only at some sizes, and with some options.
"""

import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

from swinmesh.runtime.errors import UserError
from swinmesh.runtime.text import overrides, shell
from swinmesh.swin.model import Swin
from swinmesh.swin.settings import ModelSettings, Resolution, Size, as_size
from swinmesh.swin.weights.metadata import of_timm_name, usual
from swinmesh.swin.weights.shapes import SHAPE_KEYS, is_shipped, measure, v2_windows
from swinmesh.swin.weights.sources import Weights

log = logging.getLogger(__name__)

_LIBRARIES = ("timm", "torchvision", "official", "hf", "hf-hub")


def check_keys(weights: Weights, given: Collection[str]) -> None:
    """Before scoring: refuse what neither the source nor the user's keys, `given`, settle."""
    if lacks_windows(weights) and "model.window" not in given:
        raise UserError(
            f"{_no_windows(weights)} Give those of its training. {_usual_windows(measure(weights))}"
        )
    unsettled = {k: v for k, v in weights.metadata.unsettled.items() if f"data.{k}" not in given}
    if unsettled:
        values = usual(weights.naming, measure(weights))
        keys = _keys({f"data.{key}": values[key] for key in unsettled})
        raise UserError(
            f"{' '.join(dict.fromkeys(unsettled.values()))} To go on, set the preprocessing "
            f"yourself. The usual for {weights.naming} weights is: {keys}"
        )


def check_model(weights: Weights, model: Swin) -> None:
    """Before scoring: refuse a model whose outputs would not be the source's."""
    if model.num_classes and weights.head_doubt:
        raise UserError(weights.head_doubt)
    stated = weights.metadata.preprocessing.get("image_size")
    cause = _library_difference(weights, model)
    if cause and as_size(stated or model.image_size) == model.image_size:
        side = weights.metadata.windows.get("size")
        if as_size(side or model.image_size) == model.image_size:
            side = nearest_size(weights.naming, model.settings, model.image_size)
        raise UserError(
            f"{cause} Use {_keys({'data.image_size': side})}, where they agree. If the weights "
            "were trained at that size, export them at it with format=safetensors: such a file "
            "can be scored at any size."
        )
    if cause:  # The weights were trained at another size, so neither is the reference.
        log.info(f"{cause} swinmesh's own windows are used.")
    if (keep := _window_to_keep_biases(weights, model)) and not model.settings.pretrained_window:
        sides, size = [max(window) for window in model.windows], _size_keys(model.settings)
        raise UserError(
            f"{weights.source} was trained with other windows than this model's, {sides}. Set "
            f"{_keys(size | keep)} to keep its position biases, or "
            f"{_keys(size | {'model.pretrained_window': sides})} to stretch them over the new "
            "windows, as timm does."
        )
    if keep:
        log.info(f"The position biases of {weights.source} are rescaled: it had {_keys(keep)}")


def report(weights: Weights, model: Swin, fine_tuning: bool, knows_windows: bool) -> None:
    """Warn of the doubts about a model that may yet be trained.

    With `fine_tuning`, only of those where another key would give a better start.
    """
    own, held = model.settings, weights.metadata.settings
    if lacks_windows(weights) and not knows_windows:
        keys = _keys({"model.window": own.window, "model.pretrained_window": own.pretrained_window})
        log.warning(f"{_no_windows(weights)} Starting with the model's own: {keys}")
    if keep := _window_to_keep_biases(weights, model):
        log.warning(
            f"The model's position biases are not those of {weights.source}, as their windows "
            f"differ. To keep them, set {_keys(keep)}"
        )
    if cause := weights.metadata.unsettled.get("mean"):
        log.warning(f"{cause} So its mean and std are unknown.")
    if fine_tuning:
        return
    doubts = [_library_difference(weights, model)]
    doubts += [weights.head_doubt, weights.class_doubt] if model.num_classes else []
    if held and held.modify and held.modify != own.modify:
        doubts.append(f"{weights.source} was trained with {held.modify.target}; this model is not.")
    for doubt in filter(None, doubts):
        log.warning(doubt)


def lacks_windows(weights: Weights) -> bool:
    """V2's parameters have the same shapes at any window."""
    if weights.version == 1 or weights.metadata.settings:
        return False
    return not v2_windows(weights, measure(weights).patch)


def _no_windows(weights: Weights) -> str:
    return (
        f"{weights.source} holds a Swin V2 and does not record its windows, which change its "
        "outputs."
    )


def _usual_windows(held: ModelSettings) -> str:
    """The keys of each published model of this size, or else of our own."""
    import timm

    names = timm.list_models(f"swinv2_{held.name.removeprefix('v2_')}_window*")
    options = {name: of_timm_name(name, {}) for name in names}
    options = options or {held.name: ({"window": held.window}, held.native_size)}
    lines = []
    for name, (windows, size) in options.items():
        keys = {"model.window": windows["window"], "data.image_size": size}
        if windows.get("pretrained"):
            keys = _size_keys(held) | keys | {"model.pretrained_window": windows["pretrained"]}
        lines.append(f"\n  {_keys(keys)}  # {name}")
    return f"The usual ones are:{''.join(lines)}"


def _trained_at(weights: Weights) -> Resolution:
    held, stated = measure(weights), weights.metadata
    size = stated.windows.get("size") or stated.preprocessing.get("image_size") or held.native_size
    return Resolution(as_size(size), held)


def _size_keys(settings: ModelSettings) -> dict[str, Any]:
    """`model.pretrained_window` is checked against the size before the weights are opened."""
    if is_shipped(settings):
        return {"model": settings.name}
    return {f"model.{key}": getattr(settings, key) for key in SHAPE_KEYS}


def _window_to_keep_biases(weights: Weights, model: Swin) -> dict[str, Any] | None:
    """For V2, if the model scales its offsets by other windows than the source did."""
    if weights.version == 1 or lacks_windows(weights):
        return None
    size, held = _trained_at(weights)
    scales = held.pretrained_windows(size) or ()
    if scales == model.settings.pretrained_windows(model.image_size):
        return None
    return {"model.pretrained_window": [max(scale) for scale in scales]}


def _library_difference(weights: Weights, model: Swin) -> str | None:
    stated, own, size = weights.metadata, model.settings, model.image_size
    if stated.settings:
        return None
    cause = difference(weights.naming, own, size, if_it_runs=True)
    if stated.windows.get("size"):
        fixed, held = _trained_at(weights)
        if held.window == own.window and _layout(held, fixed) != _layout(own, size):
            cause = f"transformers sizes and shifts its windows as at {fixed[0]} x {fixed[1]} px"
    return cause and (
        f"At {size[0]} x {size[1]} px, the library that saved {weights.source} gives other logits "
        f"than swinmesh: {cause}."
    )


def _layout(settings: ModelSettings, size: Size) -> list[Any]:
    """Each stage's window, and whether it is shifted."""
    stages = zip(settings.grids(size), settings.windows(size), strict=True)
    return [(window, window != grid) for grid, window in stages]


def _keys(values: Mapping[str, Any]) -> str:
    return shell(*overrides(values))


def lacks(naming: str, settings: ModelSettings) -> str | None:
    """The option that the project behind `naming` does not have at any size; None if none."""
    v2_in_hf = naming.startswith("hf") and settings.version == 2
    if settings.absolute_position and (naming in ("timm", "torchvision") or v2_in_hf):
        return "model.absolute_position"
    if settings.in_chans != 3 and naming == "torchvision":
        return f"model.in_chans={settings.in_chans}"
    if len(set(settings.per_stage(settings.window))) > 1 and naming in _LIBRARIES[1:]:
        return "a model.window for each stage"
    return None


def difference(
    naming: str, settings: ModelSettings, size: Size, *, if_it_runs: bool = False
) -> str | None:
    """How the project behind `naming` departs from us at this image size; None if it does not.

    With `if_it_runs`, also None where it gives no logits at all.
    """
    hf, official, openmmlab = naming.startswith("hf"), naming == "official", naming == "openmmlab"
    library = "transformers" if hf else "OpenMMLab" if openmmlab else "the official code"
    if (hf or openmmlab) and any(side % settings.patch for side in size):
        return f"{library} pads the image to whole patches of {settings.patch}, and we crop it"
    stages = settings.grids(size), settings.depths, settings.per_stage(settings.window)
    for stage, (grid, depth, window) in enumerate(zip(*stages, strict=True)):
        where = f"stage {stage + 1} has {grid[0]} x {grid[1]} tokens for a window of {window}, and"
        padded = any(side > window and side % window for side in grid)
        shifted, shrunk = depth > 1 and max(grid) > window, min(grid) < window
        if naming == "timm" and padded and shifted:
            return f"{where} timm pads after the shift, not before it"
        if naming == "torchvision" and shrunk:
            return f"{where} torchvision pads the stage instead of shrinking the window"
        if (hf or openmmlab) and shrunk and settings.version == 1:
            # OpenMMLab can pad the stage instead.
            return None if if_it_runs and hf else f"{where} {library} cannot shrink its bias tables"
        if hf and settings.version == 2:
            floors = (side // settings.patch >> stage for side in size)
            if any(low <= window and low != side for low, side in zip(floors, grid, strict=True)):
                return f"{where} transformers rounds that down to choose its window"
        if (hf or official or openmmlab) and shifted and min(grid) <= window:
            return f"{where} {library} shifts both axes or neither"
        if (hf or official or openmmlab) and shrunk and grid[0] != grid[1]:
            return f"{where} {library} has only square windows"
        merged = stage + 1 < len(settings.depths)
        if official and (padded or (merged and any(side % 2 for side in grid))):
            return None if if_it_runs else f"{where} the official code cannot pad"
    return None


def nearest_size(naming: str, settings: ModelSettings, size: Size) -> int:
    """The closest square image size at which `naming` agrees with us."""
    window = math.lcm(*settings.per_stage(settings.window))
    unit = settings.patch * window * 2 ** (len(settings.depths) - 1)
    sides = range(settings.patch, max(size) + unit + 1, settings.patch)
    agreeing = (side for side in sides if not difference(naming, settings, (side, side)))
    return min(agreeing, key=lambda side: abs(side - max(size)))


def mask_difference(naming: str, model: Swin) -> str | None:
    """V2's scores can span more than the mask of -100, which transformers adds twice."""
    if not naming.startswith("hf") or model.settings.version == 1:
        return None
    blocks: Any = model.blocks()
    largest = max(float(block.attn.scale().detach().max()) for block in blocks)
    # Cosines span 2, and biases 16. A weight of exp(-14) does not show in fp32.
    if 2 * largest + 16 < 100 - 14:
        return None
    return (
        f"A head's scale is {largest:.0f}, so masked tokens may get some attention, as in the "
        "official model. transformers masks twice as hard, and its logits can differ slightly."
    )
