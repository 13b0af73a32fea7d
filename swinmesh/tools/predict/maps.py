"""Embeddings and class activation maps, from the last feature map."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor, nn

from swinmesh.data.pictures import pictures
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.entries import HEATMAPS
from swinmesh.runtime import outputs
from swinmesh.runtime.errors import UserError
from swinmesh.swin.edits import find_swin


class Seen(NamedTuple):
    logits: Tensor
    embeddings: Tensor | None = None
    """[B, C]"""
    heat: Tensor | None = None
    """[B, H, W] Each token's contribution to the explained output."""


def look(
    model: nn.Module, images: Tensor, embeddings: bool, heat: Callable[[Tensor], Tensor] | None
) -> Seen:
    """The outputs, and on request embeddings and a heat map of the output that `heat` picks.

    The map is Grad-CAM at the last norm. With the stock head, that is the exact CAM.
    """
    if not (embeddings or heat):
        return Seen(model(images))
    _, swin = find_swin(model)
    found: list[Tensor] = []

    def record(_: nn.Module, __: object, tokens: Tensor) -> Tensor:
        found.append(tokens.detach().requires_grad_(heat is not None))
        return found[-1]

    with swin.norm.register_forward_hook(record), torch.enable_grad():
        logits = model(images)
        if len(found) != 1:
            raise UserError(
                f"This changed model calls the Swin's last norm {len(found)} times, so it has no "
                "one feature map for predict.embeddings or predict.heatmap."
            )
        gradients = torch.autograd.grad(heat(logits).sum(), found)[0] if heat else None
    tokens = found[0].detach().to(images.dtype)
    cam = None
    if gradients is not None:
        grid = swin.settings.grids((images.shape[2], images.shape[3]))[-1]
        cam = (tokens * gradients.mean(1, keepdim=True)).sum(2).unflatten(1, grid)
    return Seen(logits.detach(), tokens.mean(1) if embeddings else None, cam)


def draw(image: Tensor, heat: Tensor, data: DataSettings) -> Image.Image:
    """The model's input crop, overlaid with the heat map from blue (lowest) to red (highest)."""
    from matplotlib import colormaps

    pixels = pictures(image[None], data)[0] / 255
    smooth = F.interpolate(heat[None, None].float(), image.shape[1:], mode="bilinear")[0, 0].cpu()
    shares = (smooth - smooth.min()) / (smooth.max() - smooth.min()).clamp(min=1e-12)
    blend = 0.55 * pixels + 0.45 * colormaps["turbo"](shares.numpy())[..., :3]
    return Image.fromarray(np.rint(255 * blend).astype(np.uint8))


def save(heat_map: Image.Image, path: Path) -> None:
    def is_heat_map(file: Path) -> bool:
        """An earlier release's has no mark, but the crop's size and no metadata at all."""
        with Image.open(file) as old:
            is_bare = (old.format, old.mode, old.size, old.info) == (
                "PNG",
                "RGB",
                heat_map.size,
                {},
            )
            return is_bare or old.info.get("Software") == outputs.MARK

    output = outputs.Output(path, is_heat_map)
    output.check()
    path.with_name(HEATMAPS).touch()  # So that no dataset takes them for its images.
    (metadata := PngInfo()).add_text("Software", outputs.MARK)
    heat_map.save(content := io.BytesIO(), "PNG", pnginfo=metadata)
    output.write(content.getvalue())
