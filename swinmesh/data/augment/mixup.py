"""Mixup and cutmix: a draw per group of the global batch, applied to neighbouring images."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swinmesh.data.augment.on_device import box_masks, upload
from swinmesh.data.settings import MixupSettings
from swinmesh.runtime import randomness


class Mix(NamedTuple):
    """How some rows of a rank's batch are mixed: row 0 with row 1, row 2 with row 3, and so on."""

    rows: slice
    lam: float
    """The weight of an image's own label; for cutmix, the share of its area that is kept."""
    box: tuple[int, int, int, int] | None
    """Cutmix swaps (top, bottom, left, right) within each pair. None is mixup."""


def draw_mixes(
    mixup: MixupSettings, size: tuple[int, int], seed: int, step: int, share: range
) -> list[Mix]:
    """One draw for each group that `share` reaches into; none if mixing is off."""
    if not mixup.enabled:
        return []
    mixes = []
    for group in range(share.start // mixup.group_size, (share.stop - 1) // mixup.group_size + 1):
        first = group * mixup.group_size - share.start
        rows = slice(max(first, 0), min(first + mixup.group_size, len(share)))
        stream = randomness.generator(seed, "mixup", step, group)
        if stream.random() >= mixup.cutmix_prob:
            mixes.append(Mix(rows, stream.beta(mixup.alpha, mixup.alpha), None))
            continue
        side = math.sqrt(1 - stream.beta(mixup.cutmix_alpha, mixup.cutmix_alpha))
        (top, bottom), (left, right) = (
            _span(int(stream.integers(length)), int(length * side), length) for length in size
        )
        lam = 1 - (bottom - top) * (right - left) / (size[0] * size[1])
        mixes.append(Mix(rows, lam, (top, bottom, left, right)))
    return mixes


def _span(centre: int, extent: int, length: int) -> tuple[int, int]:
    return max(centre - extent // 2, 0), min(centre + (extent + 1) // 2, length)


def apply_mixes(images: Tensor, targets: Tensor, mixes: list[Mix]) -> None:
    """Mix images [n, channels, height, width] and targets [n, classes], in place."""
    for rows, lam, box in mixes:
        _blend(targets[rows], lam)
        if box is None:
            _blend(images[rows], lam)
        else:
            top, bottom, left, right = box
            pairs = images[rows, :, top:bottom, left:right].unflatten(0, (-1, 2))
            pairs.copy_(pairs.flip(1))


def apply_mixes_batched(images: Tensor, targets: Tensor, mixes: list[Mix]) -> None:
    """Like `apply_mixes`, in ten kernels for any number of mixes. They must cover the batch."""
    pair_counts = [(mix.rows.stop - mix.rows.start) // 2 for mix in mixes]
    # Cutmix leaves the images out of the blend, and mixup has an empty box.
    lams = np.repeat([(mix.lam, 1.0 if mix.box else mix.lam) for mix in mixes], pair_counts, 0).T
    boxes = np.repeat([mix.box or (0, 0, 0, 0) for mix in mixes], pair_counts, 0)
    dtype = np.float64 if images.dtype == torch.float64 else np.float32
    own, other = upload(np.stack([lams, 1 - lams]).astype(dtype, order="C"), images.device)

    pairs = targets.unflatten(0, (-1, 2))
    partners = pairs.flip(1).mul_(other[0].view(-1, 1, 1))
    pairs.mul_(own[0].view(-1, 1, 1)).add_(partners)

    pairs = images.unflatten(0, (-1, 2))
    partners = pairs.flip(1)
    pairs.mul_(own[1].view(-1, 1, 1, 1, 1)).add_(partners * other[1].view(-1, 1, 1, 1, 1))
    inside = box_masks(boxes, (images.shape[2], images.shape[3]), images.device)
    torch.where(inside[:, None], partners, pairs, out=pairs)


def _blend(batch: Tensor, lam: float) -> None:
    pairs = batch.unflatten(0, (-1, 2))
    partners = pairs.flip(1).mul_(1 - lam)
    pairs.mul_(lam).add_(partners)
