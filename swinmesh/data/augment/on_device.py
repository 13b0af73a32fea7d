"""The batched stage after either loader: uint8 to normalised floats, and random erasing.

Every position and size is known on the host, so nothing here waits for the device.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from swinmesh.data.augment.draws import Erasure
from swinmesh.data.settings import DataSettings
from swinmesh.runtime import randomness


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor that `.to(device, non_blocking=True)` copies without waiting."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # A loader's thread would otherwise open a context on GPU 0.
        return tensor.pin_memory()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


def box_masks(boxes: NDArray[np.int64], size: tuple[int, int], device: torch.device) -> Tensor:
    """[n, 1, height, width], true inside each (top, bottom, left, right)."""
    top, bottom, left, right = boxes.T[..., None]
    y, x = np.arange(size[0]), np.arange(size[1])
    lines = np.concatenate([(top <= y) & (y < bottom), (left <= x) & (x < right)], axis=1)
    rows, columns = upload(lines, device).split(list(size), dim=1)
    return rows[:, None, :, None] & columns[:, None, None, :]


class Normalizer:
    """uint8 [n, height, width, 3] on any device, to float [n, 3, height, width] on `device`.

    Bands come from their reader normalised and in that order, and are only moved.
    """

    def __init__(self, data: DataSettings, device: torch.device, dtype: torch.dtype) -> None:
        mean, std = torch.tensor([data.mean, data.std], dtype=torch.float64).view(2, -1, 1, 1)
        self._scale = (1 / (255 * std)).to(device, dtype)
        self._shift = (-mean / std).to(device, dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.is_floating_point():
            return pixels.to(self._scale.device, non_blocking=True).to(self._scale.dtype)
        if pixels.is_cuda:
            # The loader allocated them on its own stream, and must not reuse the memory too early.
            pixels.record_stream(torch.cuda.current_stream(pixels.device))
        pixels = pixels.to(self._scale.device, non_blocking=True).permute(0, 3, 1, 2)
        images = pixels.to(self._scale.dtype, memory_format=torch.contiguous_format)
        return images.mul_(self._scale).add_(self._shift)


def noise_bank(seed: int, size: tuple[int, int], channels: int = 3) -> Tensor:
    """Normal noise, twice the image's size each way, for erasing to cut its boxes from."""
    shape = channels, 2 * size[0], 2 * size[1]
    return torch.from_numpy(randomness.generator(seed, "erase noise").standard_normal(shape))


class Eraser:
    """Fills boxes of images with noise from a bank, in place, and touches no other pixel."""

    def __init__(self, noise: Tensor) -> None:
        self._noise = noise

    def __call__(self, images: Tensor, erasures: list[Erasure]) -> None:
        for row, top, left, height, width, y, x in erasures:
            patch = self._noise[:, y : y + height, x : x + width]
            images[row, :, top : top + height, left : left + width] = patch


class BatchedEraser:
    """Like `Eraser`, in five kernels for any number of boxes. It rewrites each erased image."""

    def __init__(self, noise: Tensor) -> None:
        self._size = height, width = noise.shape[1] // 2, noise.shape[2] // 2
        # A box's noise is part of a window of an image's size, which may start outside the bank.
        padded = functional.pad(noise, (width, 0, height, 0))
        self._windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(1, 2, 0, 3, 4)

    def __call__(self, images: Tensor, erasures: list[Erasure]) -> None:
        if not erasures:
            return
        row, top, left, height, width, y, x = np.array(list(zip(*erasures, strict=True)))
        places = np.stack([row, self._size[0] + y - top, self._size[1] + x - left])
        rows, window_y, window_x = upload(places, images.device)
        boxes = np.stack([top, top + height, left, left + width], axis=1)
        inside = box_masks(boxes, self._size, images.device)
        noise = self._windows[window_y, window_x]
        images.index_copy_(0, rows, torch.where(inside, noise, images.index_select(0, rows)))
