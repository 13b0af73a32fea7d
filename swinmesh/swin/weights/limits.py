"""The image sizes at which another project's Swin is not the same function as ours."""

from swinmesh.swin.geometry import Size
from swinmesh.swin.settings import ModelSettings


def difference(naming: str, settings: ModelSettings, size: Size) -> str | None:
    """How the project behind `naming` departs from us at this image size; None if it does not."""
    window = settings.window
    hf, official = naming.startswith("hf"), naming == "official"
    if hf and any(side % settings.patch for side in size):
        return f"transformers pads the image to whole patches of {settings.patch}, and we crop it"
    for stage, (grid, depth) in enumerate(zip(settings.grids(size), settings.depths, strict=True)):
        where = f"stage {stage + 1} has {grid[0]} x {grid[1]} tokens for a window of {window}"
        padded = any(side > window and side % window for side in grid)
        shifted = depth > 1 and max(grid) > window
        if naming == "timm" and padded and shifted:
            return f"{where}, and timm pads after the shift, not before it"
        if naming == "torchvision" and min(grid) < window:
            return f"{where}, and torchvision pads the stage instead of shrinking the window"
        if hf and min(grid) < window:
            return f"{where}, and transformers cannot shrink its bias tables"
        if (hf or official) and shifted and min(grid) <= window:
            return f"{where}, and {naming} code shifts both axes or neither"
        if official and min(grid) < window and grid[0] != grid[1]:
            return f"{where}, and the official code has only square windows"
        merged = stage + 1 < len(settings.depths)
        if official and (padded or (merged and any(side % 2 for side in grid))):
            return f"{where}, and the official code cannot pad"
    return None


def nearest_size(naming: str, settings: ModelSettings, size: Size) -> int:
    """The closest square image size at which `naming` agrees with us."""
    unit = settings.patch * settings.window * 2 ** (len(settings.depths) - 1)
    sides = range(settings.patch, max(size) + unit + 1, settings.patch)
    agreeing = (side for side in sides if not difference(naming, settings, (side, side)))
    return min(agreeing, key=lambda side: abs(side - max(size)))
