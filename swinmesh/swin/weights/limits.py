"""Where another project's Swin is not the same function as ours."""

import math
from typing import Any, NamedTuple

from swinmesh.swin.geometry import Size
from swinmesh.swin.model import Swin
from swinmesh.swin.settings import ModelSettings

_LIBRARIES = ("timm", "torchvision", "official", "hf", "hf-hub")


def lacks(naming: str, settings: ModelSettings) -> str | None:
    """The option that the project behind `naming` does not have at any size; None if none."""
    v2_in_hf = naming.startswith("hf") and settings.version == 2
    if settings.absolute_position and (naming in ("timm", "torchvision") or v2_in_hf):
        return "model.absolute_position"
    if len(set(settings.per_stage(settings.window))) > 1 and naming in _LIBRARIES[1:]:
        return "a model.window for each stage"
    return None


class Departure(NamedTuple):
    cause: str
    runs: bool = True
    """Whether the library gives logits at all."""


def difference(naming: str, settings: ModelSettings, size: Size) -> str | None:
    """The cause of the `departure`, if there is one."""
    found = departure(naming, settings, size)
    return found.cause if found else None


def departure(naming: str, settings: ModelSettings, size: Size) -> Departure | None:
    """How the project behind `naming` departs from us at this image size; None if it does not."""
    hf, official, openmmlab = naming.startswith("hf"), naming == "official", naming == "openmmlab"
    library = "transformers" if hf else "OpenMMLab" if openmmlab else "the official code"
    if (hf or openmmlab) and any(side % settings.patch for side in size):
        patches = f"whole patches of {settings.patch}"
        return Departure(f"{library} pads the image to {patches}, and we crop it")
    stages = settings.grids(size), settings.depths, settings.per_stage(settings.window)
    for stage, (grid, depth, window) in enumerate(zip(*stages, strict=True)):
        where = f"stage {stage + 1} has {grid[0]} x {grid[1]} tokens for a window of {window}, and"
        padded = any(side > window and side % window for side in grid)
        shifted, shrunk = depth > 1 and max(grid) > window, min(grid) < window
        if naming == "timm" and padded and shifted:
            return Departure(f"{where} timm pads after the shift, not before it")
        if naming == "torchvision" and shrunk:
            return Departure(f"{where} torchvision pads the stage instead of shrinking the window")
        if (hf or openmmlab) and shrunk and settings.version == 1:
            # OpenMMLab can pad the stage instead.
            return Departure(f"{where} {library} cannot shrink its bias tables", runs=openmmlab)
        if hf and settings.version == 2:
            floors = (side // settings.patch >> stage for side in size)
            if any(low <= window and low != side for low, side in zip(floors, grid, strict=True)):
                return Departure(f"{where} transformers rounds that down to choose its window")
        if (hf or official or openmmlab) and shifted and min(grid) <= window:
            return Departure(f"{where} {library} shifts both axes or neither")
        if (hf or official or openmmlab) and shrunk and grid[0] != grid[1]:
            return Departure(f"{where} {library} has only square windows")
        merged = stage + 1 < len(settings.depths)
        if official and (padded or (merged and any(side % 2 for side in grid))):
            return Departure(f"{where} the official code cannot pad", runs=False)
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
