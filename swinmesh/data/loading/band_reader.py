"""The torch loader's work on bands: each is normalised and resized in floats, by itself.

A pixel without data comes out as exactly 0, which is its band's mean. No other pixel does.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from swinmesh.data.augment.draws import Box, Frame, Plan, centre_crop
from swinmesh.data.decoding.arrays import checked_image
from swinmesh.data.decoding.bands import Bands, decode_bands
from swinmesh.data.decoding.raster import Pixels
from swinmesh.data.loading.pil_reader import FILTERS
from swinmesh.data.loading.readers import Reader
from swinmesh.data.settings import DataSettings
from swinmesh.runtime.errors import UserError

Floats = NDArray[np.float32]

_NOT_ZERO = 1e-12
_LEAST_WEIGHT = 0.5
"""A resized pixel has data if this share of its filter lies on pixels that have."""


class BandReader(Reader):
    def prepare(self, sample: int, content: bytes | Pixels | Bands, plan: Plan) -> Floats:
        bands = content if isinstance(content, Bands) else self._decoded(content)
        image = _framed(bands, plan, self.data)
        image = image[:, :: -1 if plan.vflip else 1, :: -1 if plan.flip else 1]
        if any(plan.shift):
            (x, y), (height, width), most = plan.shift, self.data.size, max(map(abs, plan.shift))
            padded = np.pad(image, [(0, 0), (most, most), (most, most)])
            return padded[:, most + y : most + y + height, most + x : most + x + width]
        return image

    def collate(self, prepared: list[Floats]) -> Floats:
        shape = len(prepared), len(self.data.mean), *self.data.size
        return np.array(prepared, np.float32).reshape(shape)

    def _decoded(self, content: bytes | Pixels) -> Bands:
        bands = decode_bands(content, self.data)
        bands.check(self.data)
        return bands

    def _transformed(self, content: bytes | Pixels, sample: int, *counters: int) -> Bands:
        bands, origin = self._decoded(content), f"The transform of {self.source.name(sample)}"
        result = self._call(lambda: np.dstack(list(bands.floats())), origin, *counters)
        image = checked_image(result, origin, "first" if hasattr(result, "cpu") else "last")
        if not isinstance(image, np.ndarray) or image.shape[2] != len(bands.planes):
            raise UserError(
                f"{origin} must return an array [height, width, {len(bands.planes)}], or a tensor "
                "with the bands first."
            )
        return Bands(list(image.transpose(2, 0, 1)), bands.white)


def _framed(bands: Bands, plan: Plan, data: DataSettings) -> Floats:
    """[bands, height, width] Turned, cropped, resized and normalised."""
    planes = [np.rot90(plane, plan.turns) for plane in bands.planes] if plan.turns else bands.planes
    (box, region), (left, top, right, bottom) = _placement(plan, planes[0].shape, data)

    def resized(values: np.ndarray) -> Floats:
        plane, size = Image.fromarray(values), (right - left, bottom - top)
        return np.asarray(plane.resize(size, FILTERS[data.interpolation], region))

    image = np.zeros((len(planes), *data.size), np.float32)
    outputs, weighed = image[:, top:bottom, left:right], np.empty(0, bool)
    for plane, out, mean, std in zip(planes, outputs, data.mean, data.std, strict=True):
        plane = plane[box[1] : box[3], box[0] : box[2]]
        # The mean goes first, so that float32 keeps the digits of a wider type that vary.
        dtype = np.result_type(plane, np.float32)
        centred = np.subtract(bands.clipped(plane, dtype), mean * bands.white, dtype=dtype)
        if (missing := bands.missing(plane)) is not None:
            centred[missing] = 0
        np.divide(resized(centred.astype(np.float32, copy=False)), std * bands.white, out=out)
        out[out == 0] = _NOT_ZERO
        if missing is not None:
            if not np.array_equal(missing, weighed):  # Most often all bands lack the same pixels.
                weighed, weight = missing, resized((~missing).astype(np.float32))
            out /= np.maximum(weight, _LEAST_WEIGHT)
            out[weight < _LEAST_WEIGHT] = 0
    return image


def _placement(plan: Plan, shape: tuple[int, ...], data: DataSettings) -> tuple[Frame, Box]:
    """What is resampled, and where in the output it goes. A border leaves the rest empty."""
    height, width = shape
    if not plan.has_border(data):
        return plan.frame(height, width, data), (0, 0, *data.size[::-1])
    (w, h), (x, y, right, bottom) = centre_crop(height, width, data)
    left, top, right, bottom = max(x, 0), max(y, 0), min(right, w), min(bottom, h)
    region = left * width / w, top * height / h, right * width / w, bottom * height / h
    return Frame((0, 0, width, height), region), (left - x, top - y, right - x, bottom - y)
