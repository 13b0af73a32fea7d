"""Telling a model's size from its tensors, and checking tensors against a size."""

import math
from typing import Any

import torch
from pydantic import ValidationError

from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.text import overrides
from swinmesh.swin.factory import build_model
from swinmesh.swin.geometry import Size
from swinmesh.swin.settings import ModelSettings, as_size, named, sizes
from swinmesh.swin.weights.key_names import block_name, depths_of, key_map, names_of, to_naming
from swinmesh.swin.weights.sources import Weights

SHAPE_KEYS = ("version", "width", "depths", "heads", "patch")
"""The keys of `model` that make a size."""
OPTION_KEYS = ("mlp_ratio", "absolute_position")
"""The other keys that must match between the weights and the model."""


def measure(weights: Weights) -> ModelSettings:
    """The settings that `weights` state, or else those that their shapes imply.

    V2 weights that do not tell their windows get those of the shipped size.
    """
    if weights.metadata.settings:
        return weights.metadata.settings
    naming, version = weights.naming, weights.version
    names, depths = names_of(naming, version), depths_of(weights.tensors, naming, version)
    blocks = [block_name(naming, stage, 0, version) for stage in range(len(depths))]

    def shape(name: str, axes: int) -> torch.Size:
        if name not in weights.tensors or weights.tensors[name].ndim != axes:
            raise UserError(f"{weights.source} is incomplete: {name} is missing or misshapen.")
        return weights.tensors[name].shape

    width, bands, _, patch = shape(f"{names.embed}.weight", 4)
    if version == 1:
        rows, heads = zip(*(shape(f"{block}.{names.table}", 2) for block in blocks), strict=True)
        windows = _from_tables(weights, rows, patch)
    else:
        heads = tuple(shape(f"{block}.{names.scale}", 3)[0] for block in blocks)
        windows = v2_windows(weights, patch) or {}
    hidden, channels = shape(f"{blocks[-1]}.{names.fc1}.weight", 2)
    ratio = hidden / max(channels, 1)
    options = {
        "in_chans": bands,
        "decoder": "pixels" if weights.decoder else None,
        "mlp_ratio": ratio if int(ratio * channels) == hidden else math.nextafter(ratio, math.inf),
        "absolute_position": names.position in weights.tensors,
    }
    if options["absolute_position"] and (grid := position_grid(weights)):
        windows["native_size"] = patch * max(grid)

    found = dict(zip(SHAPE_KEYS, (version, width, depths, heads, patch), strict=True))
    shipped = (ModelSettings(**size) for size in sizes().values())
    known = next((s for s in shipped if s.model_dump(include=set(SHAPE_KEYS)) == found), None)
    guess = {"window": 8, "native_size": patch * 8 << (len(depths) - 1)}
    base = known.model_dump() if known else {"name": "custom", "drop_path": 0.1} | guess
    try:
        return ModelSettings.model_validate(base | found | options | windows)
    except ValidationError as error:
        raise UserError(f"The shapes in {weights.source} fit no Swin: {found}.") from error


def _from_tables(weights: Weights, rows: tuple[int, ...], patch: int) -> dict[str, Any]:
    """The `window` and `native_size` that give bias tables of so many rows."""
    sides = [(math.isqrt(count) + 1) // 2 for count in rows]
    window: Any = sides[0]
    # The last stage of a published model is one window. A smaller table marks a smaller stage.
    whole = next((stage for stage, side in enumerate(sides) if side < window), len(sides) - 1)
    grid = sides[whole] << whole
    square = rows == tuple((2 * side - 1) ** 2 for side in sides)
    if square and sides != [min(window, -(-grid >> stage)) for stage in range(len(sides))]:
        window, grid = tuple(sides), max(side << stage for stage, side in enumerate(sides))
    masks = weights.derived.get(f"{block_name(weights.naming, 0, 1, weights.version)}.attn_mask")
    if masks is not None and masks.ndim == 3 and math.isqrt(len(masks)) ** 2 == len(masks):
        grid = sides[0] * math.isqrt(len(masks))
    return {"window": window, "native_size": patch * grid}


def v2_windows(weights: Weights, patch: int) -> dict[str, Any] | None:
    """From a config, or from the coordinates that some libraries save; None without either."""
    naming, stated = weights.naming, weights.metadata.windows
    stages = range(len(depths_of(weights.tensors, naming, 2)))
    if stated:
        window, pretrained = stated["window"], stated["pretrained"]
        if pretrained and not all(pretrained):
            raise UserError(
                f"The config of {weights.source} gives only some stages a pretrained window: "
                f"{list(pretrained)}. Write each other stage's own window in place of its 0."
            )
        found = {"window": window, "pretrained_window": pretrained}
        size = stated.get("size") or weights.metadata.preprocessing.get("image_size")
        return found | ({"native_size": max(as_size(size))} if size else {})
    attention = names_of(naming, 2).scale.removesuffix("logit_scale")
    keys = (f"{block_name(naming, s, 0, 2)}.{attention}relative_coords_table" for s in stages)
    tables: list[Any] = [weights.derived.get(key) for key in keys]
    if any(t is None or t.ndim != 4 or t.is_meta or not t.numel() for t in tables):
        return None
    found = _from_tables(weights, tuple(table[0, ..., 0].numel() for table in tables), patch)
    sides = tuple((table.shape[1] + 1) // 2 for table in tables)
    # The last coordinate is log2(1 + 8 (side - 1) / (pretrained - 1)) / 3.
    spans = (2 ** (3 * float(table[0, -1, -1, 0])) - 1 for table in tables)
    pretrained = tuple(
        round(1 + 8 * (side - 1) / span) if span > 0 else side
        for side, span in zip(sides, spans, strict=True)
    )
    return found | {"pretrained_window": None if pretrained == sides else pretrained}


def position_grid(weights: Weights) -> Size | None:
    """The tokens that an absolute position embedding covers; None if its shape does not tell."""
    shape = weights.tensors[names_of(weights.naming, weights.version).position].shape
    if weights.naming == "swinmesh":
        return (shape[0], shape[1]) if len(shape) == 3 else None
    if len(shape) == 4:  # Detectors keep it as an image.
        return shape[2], shape[3]
    side = math.isqrt(shape[1]) if len(shape) == 3 else 0
    return (side, side) if side and side * side == shape[1] else None


def check_fit(weights: Weights, settings: ModelSettings) -> None:
    """Name whatever is missing, extra or misshapen. Windows, bands and classes may differ."""
    names = names_of(weights.naming, settings.version)
    if (embedding := weights.tensors.get(f"{names.embed}.weight")) is not None:
        # `load` adapts it to other bands.
        settings = settings.model_copy(update={"in_chans": (*embedding.shape, 3, 3)[1]})
    settings = settings.model_copy(update={"decoder": None})
    with torch.device("meta"):
        template = build_model(settings, weights.num_classes or 1).state_dict()
    if weights.num_classes is None:
        del template["head.weight"], template["head.bias"]
    wanted = to_naming(template, settings, weights.naming)

    misshapen = []
    for name, like in wanted.items():
        held = weights.tensors.get(name, like)
        # A bias table's first axis depends on the window.
        fixed = slice(1 if name.endswith(names.table) else 0, None)
        if name != names.position and held.shape[fixed] != like.shape[fixed]:
            misshapen.append(f"{name} ({list(held.shape)}, not {list(like.shape)})")
    faults = {
        "Missing": [name for name in wanted if name not in weights.tensors],
        "Extra": [name for name in weights.tensors if name not in wanted],
        "Misshapen": misshapen,
    }
    if any(faults.values()):
        listed = "".join(f" {kind}: {first_few(names)}." for kind, names in faults.items() if names)
        only_bias = faults["Missing"] == [f"{names.head}.bias"] and weights.head_doubt
        raise UserError((only_bias or _explain_misfit(weights, settings)) + listed)
    # The sum finds NaN and infinity without a copy of each tensor.
    broken = [
        name
        for name, tensor in weights.tensors.items()
        if not tensor.is_floating_point() or not tensor.float().sum().isfinite()
    ]
    if broken:
        raise UserError(
            f"{weights.source} holds values that are not finite floats, in {first_few(broken)}. It "
            "is damaged or quantised, or its run diverged; use another checkpoint."
        )


def is_shipped(settings: ModelSettings) -> bool:
    """Whether `model=` with its name gives this size."""
    own = named(settings.name) if settings.name in sizes() else None
    return own is not None and all(getattr(own, k) == getattr(settings, k) for k in SHAPE_KEYS)


def _explain_misfit(weights: Weights, settings: ModelSettings) -> str:
    both_v1 = weights.version == settings.version == 1
    shown = [key for key in SHAPE_KEYS if not (key == "version" and both_v1)]

    def as_keys(size: ModelSettings, keys: Any = tuple(shown)) -> str:
        return " ".join(overrides({f"model.{key}": getattr(size, key) for key in keys}))

    try:
        held = measure(weights)
    except UserError:
        held = settings
    options = as_keys(held, [k for k in OPTION_KEYS if getattr(held, k) != getattr(settings, k)])
    if as_keys(held) == as_keys(settings) and options:
        return f"{weights.source} holds Swin {held.name} with {options}. Give the model the same."
    if as_keys(held) == as_keys(settings):
        return (
            f"{weights.source} ({weights.naming} key names) does not fit Swin {settings.name}; it "
            "is incomplete, or a variant that swinmesh does not have."
        )
    return (
        f"{weights.source} holds Swin {held.name}, but the model is {settings.name} "
        f"({as_keys(settings)}). Use {f'model={held.name}' if is_shipped(held) else as_keys(held)}"
        f"{' ' if options else ''}{options}."
    )


def held_windows(weights: Weights, settings: ModelSettings, own: tuple[Size, ...]) -> list[Size]:
    """The window that each stage's bias tables cover. `own` are those of the model to be filled."""
    guesses = [own]
    if size := weights.metadata.preprocessing.get("image_size"):
        # A table's length does not tell 4 x 7 from 7 x 4; the image size does.
        guesses.insert(0, measure(weights).windows(as_size(size)))
    keys = key_map(settings.depths, weights.naming)
    windows = []
    for stage, depth in enumerate(settings.depths):
        names = [keys[f"stages.{stage}.blocks.{block}.attn.table"][0] for block in range(depth)]
        rows = [len(weights.tensors[name]) for name in names]
        side = (math.isqrt(rows[0]) + 1) // 2
        options = [*(guess[stage] for guess in guesses), (side, side)]
        fitting = [(h, w) for h, w in options if {(2 * h - 1) * (2 * w - 1)} == set(rows)]
        if not fitting:
            raise UserError(
                f"{weights.source} has misshapen tables: {first_few(names)} have {first_few(rows)} "
                "rows, which is not one square window. If the weights were trained at an image "
                "size that is not square, give the model that size."
            )
        windows.append(fitting[0])
    return windows
