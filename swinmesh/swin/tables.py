"""V1's bias tables in a curriculum, where they keep the shape of the full-size window's.

A smaller window reads only a table's centre. The rest is zero, and gets no gradient.
"""

import re

import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.settings import Size


def stage_of(name: str) -> int | None:
    """The stage of a bias table, by its name in any module around the Swin; else None."""
    found = re.search(r"(?:^|\.)stages\.(\d+)\.blocks\.\d+\.attn\.(?:.+\.)?table$", name)
    return int(found[1]) if found else None


def _offsets(window: Size) -> Size:
    return 2 * window[0] - 1, 2 * window[1] - 1


def _centre(table: Tensor, full: Size, window: Size) -> Tensor:
    """[rows, heads] -> a view of [offsets down, offsets across, heads]"""
    grid, (down, across) = table.unflatten(0, _offsets(full)), _offsets(window)
    return grid.narrow(0, full[0] - window[0], down).narrow(1, full[1] - window[1], across)


def cut(table: Tensor, full: Size, window: Size) -> Tensor:
    """The table of a model that is built for `window`."""
    return _centre(table, full, window).flatten(0, 1).clone()


def resize(table: Tensor, full: Size, old: Size, new: Size) -> Tensor:
    """From the `old` window to the `new` one: bilinearly, without aligned corners."""
    planes = _centre(table, full, old).permute(2, 0, 1)[None].double()
    planes = F.interpolate(planes, _offsets(new), mode="bilinear", align_corners=False)
    resized = table.new_zeros(table.shape)
    _centre(resized, full, new).copy_(planes[0].permute(1, 2, 0))
    return resized
