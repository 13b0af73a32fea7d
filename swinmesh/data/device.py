"""The batched stage after either loader: uint8 to normalised floats, and random erasing.

Every position and size is a Python number, so nothing here waits for the device.
"""

import numpy as np
import torch
from torch import Tensor

from swinmesh import randomness
from swinmesh.data.plan import Erasure
from swinmesh.data.settings import DataSettings


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A host tensor that `.to(device, non_blocking=True)` copies without waiting."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor
    with torch.cuda.device(device):  # A loader's thread would otherwise open a context on GPU 0.
        return tensor.pin_memory()


class Normalizer:
    """uint8 [n, height, width, 3], from anywhere, to [n, 3, height, width] on the device."""

    def __init__(self, data: DataSettings, device: torch.device, dtype: torch.dtype) -> None:
        mean, std = torch.tensor([data.mean, data.std], dtype=torch.float64).view(2, 3, 1, 1)
        self._scale = (1 / (255 * std)).to(device, dtype)
        self._shift = (-mean / std).to(device, dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        pixels = pixels.to(self._scale.device, non_blocking=True).permute(0, 3, 1, 2)
        images = pixels.to(self._scale.dtype, memory_format=torch.contiguous_format)
        return images.mul_(self._scale).add_(self._shift)


def noise_bank(seed: int, size: tuple[int, int]) -> Tensor:
    """Normal noise, twice the image's size each way, for erasing to cut its boxes from."""
    shape = 3, 2 * size[0], 2 * size[1]
    return torch.from_numpy(randomness.generator(seed, "erase noise").standard_normal(shape))


def erase(images: Tensor, erasures: list[Erasure], noise: Tensor) -> None:
    for row, top, left, height, width, y, x in erasures:
        patch = noise[:, y : y + height, x : x + width]
        images[row, :, top : top + height, left : left + width] = patch
