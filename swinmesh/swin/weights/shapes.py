"""Telling a model's size from its tensors, and checking tensors against a size."""

import math
from itertools import count, pairwise, takewhile

import torch
from pydantic import ValidationError

from swinmesh.errors import UserError, first_few
from swinmesh.swin.factory import create_model
from swinmesh.swin.geometry import Size
from swinmesh.swin.settings import ModelSettings, sizes
from swinmesh.swin.weights.key_names import KEY_NAMES, block_name, key_map, to_naming
from swinmesh.swin.weights.sources import Weights

SHAPE_KEYS = ("width", "depths", "heads", "patch")
"""The keys of `model` that weights cannot be adapted to."""


def measure(weights: Weights) -> ModelSettings:
    """The settings that `weights` state, or else those that their shapes imply."""
    if weights.metadata.settings:
        return weights.metadata.settings
    naming, names = weights.naming, KEY_NAMES[weights.naming]

    def shape(name: str, axes: int) -> torch.Size:
        if name not in weights.tensors or weights.tensors[name].ndim != axes:
            raise UserError(f"{weights.source} is incomplete: {name} is missing or misshapen.")
        return weights.tensors[name].shape

    def depth(stage: int) -> int:
        starts = (f"{block_name(naming, stage, block)}." for block in count())
        return len(list(takewhile(lambda s: any(k.startswith(s) for k in weights.tensors), starts)))

    width, _, _, patch = shape(f"{names.embed}.weight", 4)
    depths = tuple(takewhile(bool, map(depth, count()))) or (1,)
    tables = [shape(f"{block_name(naming, s, 0)}.{names.table}", 2) for s in range(len(depths))]
    sides = [(math.isqrt(rows) + 1) // 2 for rows, _ in tables]
    window = sides[0]
    # The last stage of a published model is one window. A smaller table marks a smaller stage.
    whole = next((stage for stage, side in enumerate(sides) if side < window), len(sides) - 1)
    native = patch * (sides[whole] << whole)
    masks = weights.derived.get(f"{block_name(naming, 0, 1)}.attn_mask")
    if masks is not None and masks.ndim == 3 and math.isqrt(len(masks)) ** 2 == len(masks):
        native = patch * window * math.isqrt(len(masks))

    found = {"width": width, "depths": depths, "heads": tuple(t[1] for t in tables), "patch": patch}
    shipped = (ModelSettings(**size) for size in sizes().values())
    known = next((s for s in shipped if s.model_dump(include=set(SHAPE_KEYS)) == found), None)
    base = known.model_dump() if known else {"name": "custom", "drop_path": 0.1}
    try:
        return ModelSettings.model_validate(
            base | found | {"window": window, "native_size": native}
        )
    except ValidationError as error:
        raise UserError(f"The shapes in {weights.source} fit no Swin: {found}.") from error


def check_fit(weights: Weights, settings: ModelSettings) -> None:
    """Name whatever is missing, extra or misshapen. The window and the class count are free."""
    with torch.device("meta"):
        template = create_model(settings, weights.num_classes or 1, weights=None).state_dict()
    if weights.num_classes is None:
        del template["head.weight"], template["head.bias"]
    wanted = to_naming(template, settings, weights.naming)
    table = KEY_NAMES[weights.naming].table

    misshapen = []
    for name, like in wanted.items():
        held = weights.tensors.get(name, like)
        fixed = slice(name.endswith(table), None)
        if held.shape[fixed] != like.shape[fixed]:
            misshapen.append(f"{name} ({list(held.shape)}, not {list(like.shape)})")
    faults = {
        "Missing": [name for name in wanted if name not in weights.tensors],
        "Extra": [name for name in weights.tensors if name not in wanted],
        "Misshapen": misshapen,
    }
    if any(faults.values()):
        listed = "".join(f" {kind}: {first_few(names)}." for kind, names in faults.items() if names)
        raise UserError(_other_size(weights, settings) + listed)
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


def _other_size(weights: Weights, settings: ModelSettings) -> str:
    def spelt(size: ModelSettings) -> str:
        values = size.model_dump(mode="json")
        return " ".join(f"model.{key}={values[key]}".replace(" ", "") for key in SHAPE_KEYS)

    try:
        held = measure(weights)
    except UserError:
        held = settings
    if spelt(held) == spelt(settings):
        return (
            f"{weights.source} ({weights.naming} key names) does not fit Swin {settings.name}; it "
            "is incomplete, or a variant that swinmesh does not have."
        )
    shipped = held.name in sizes() and spelt(ModelSettings(**sizes()[held.name])) == spelt(held)
    return (
        f"{weights.source} holds Swin {held.name}, but the model is {settings.name} "
        f"({spelt(settings)}). Use {f'model={held.name}' if shipped else spelt(held)}."
    )


def held_windows(weights: Weights, settings: ModelSettings, own: tuple[Size, ...]) -> list[Size]:
    """The window that each stage's bias tables cover. `own` are those of the model to be filled."""
    guesses = [own]
    if size := weights.metadata.preprocessing.get("image_size"):
        # A table's length does not tell 4 x 7 from 7 x 4; the image size does.
        window = measure(weights).window
        grids = settings.grids((size, size) if isinstance(size, int) else tuple(size))
        guesses.insert(0, tuple((min(h, window), min(w, window)) for h, w in grids))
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
    if any(max(later) > max(earlier) for earlier, later in pairwise(windows)):
        raise UserError(
            f"{weights.source} has windows that grow from stage to stage ({first_few(windows)}), "
            "as in Swin S3; swinmesh has one window size for the whole model."
        )
    return windows
