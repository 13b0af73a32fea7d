"""Normalised images as pictures for people."""

import numpy as np
from torch import Tensor

from swinmesh.data.decoding.raster import Pixels
from swinmesh.data.settings import DataSettings

_DEVIATIONS = 2.5
"""Of a band, from its mean to black and to white."""


def pictures(images: Tensor, data: DataSettings) -> Pixels:
    """[n, channels, height, width] -> uint8 [n, height, width, 3]

    Of bands, the first three are red, green and blue. If there are fewer, the first is grey.
    """
    channels = [0, 1, 2] if images.shape[1] >= 3 else [0, 0, 0]
    values = images.detach()[:, channels].permute(0, 2, 3, 1).float().cpu().numpy()
    values = 0.5 + values / (2 * _DEVIATIONS) if data.is_bands else values * data.std + data.mean
    return np.rint(255 * np.nan_to_num(values).clip(0, 1)).astype(np.uint8)
