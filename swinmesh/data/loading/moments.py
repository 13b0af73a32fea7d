"""Each band's range, mean and deviation, over the pixels that have data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from swinmesh.data.decoding.bands import Bands

_DIGITS = 6
_MOST_DEVIATIONS, _LEAST_SPREAD = 50, 1 / 200
_FEW_IMAGES = 8
"""Fewer may all be nearly blank."""


@dataclass(frozen=True)
class Moments:
    """In the files' own units. The arrays have one entry for each band."""

    images: int
    pixels: int
    white: int
    count: np.ndarray
    """Of the pixels that have data."""
    mean: np.ndarray
    variance: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @classmethod
    def of(cls, bands: Bands) -> Self:
        rows = []
        for plane in bands.floats():
            known = plane[~np.isnan(plane)].astype(np.float64)
            if known.size:
                rows.append((known.size, known.mean(), known.var(), known.min(), known.max()))
            else:
                rows.append((0, 0, 0, math.inf, -math.inf))
        return cls(1, bands.planes[0].size, bands.white, *np.array(rows, np.float64).T)

    def __add__(self, other: "Moments") -> "Moments":
        count, scale = self.count + other.count, self.white / other.white
        share, gap = other.count / np.maximum(count, 1), other.mean * scale - self.mean
        within = (1 - share) * self.variance + share * other.variance * scale**2
        return Moments(
            self.images + other.images,
            self.pixels + other.pixels,
            self.white,
            count,
            self.mean + share * gap,
            within + share * (1 - share) * gap**2,
            np.minimum(self.least, other.least * scale),
            np.maximum(self.most, other.most * scale),
        )

    @property
    def std(self) -> np.ndarray:
        return np.where(self.least < self.most, np.sqrt(self.variance), 0)

    def keys(self) -> dict[str, tuple[float, ...]]:
        """`mean` and `std`, rounded so that all hosts agree. A flat band is not scaled."""
        mean, std = self.mean / self.white, np.where(self.std, self.std / self.white, 1)
        places = (_DIGITS - 1 - np.floor(np.log10(std))).astype(int).tolist()
        return {
            "mean": tuple(map(round, mean.tolist(), places)),
            "std": tuple(map(round, std.tolist(), places)),
        }

    def contradict(self, mean: Sequence[float], std: Sequence[float]) -> bool:
        """Whether those are plainly for other units. A mean of 0 claims nothing of the images."""
        varies = self.std > 0
        if not any(mean) or not varies.any():
            return False
        offset = ((self.mean / self.white - mean) / std)[varies]
        spread = (self.std / self.white / std)[varies]
        is_flat = self.images >= _FEW_IMAGES and spread.max() < _LEAST_SPREAD
        return bool(is_flat or np.hypot(offset, spread).min() > _MOST_DEVIATIONS)
