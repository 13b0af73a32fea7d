"""An image's bands as they are stored, and which of their pixels are missing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from swinmesh.data.decoding.decode import (
    Header,
    as_bad_image,
    as_header,
    as_raster,
    check_size,
    orientation,
    pixel_limit,
    read_header,
    unread_content,
)
from swinmesh.data.decoding.raster import AmbiguousImage, Raster, upright
from swinmesh.data.settings import DataSettings, ValueType

_HUGE = np.float32(1e30)
"""Beyond it are only fill values, such as the least float, which files state in many spellings."""


class Kind(NamedTuple):
    """What all images of a run must agree in."""

    channels: int
    value_type: ValueType

    def __str__(self) -> str:
        return f"{self.channels} {self.value_type} band{'s' if self.channels > 1 else ''}"

    def check(self, channels: int, value_type: str | None, others: str) -> None:
        """`others` names what has these, with its verb."""
        if self.channels != channels:
            raise AmbiguousImage(
                f"has {self}, but {others} {channels}. Remove the odd images, or choose bands that "
                "all have with data.bands."
            )
        if value_type not in (None, "any", self.value_type):
            raise AmbiguousImage(
                f"has {self}, but {others} {value_type} ones, so their units may differ. If they "
                "do not, set data.value_type=any."
            )


@dataclass(frozen=True)
class Bands:
    planes: list[np.ndarray]
    """Each is [height, width], in the file's own type."""
    white: int
    """The stored value that is 1 to `data.mean` and `data.std`."""
    nodata: tuple[float, ...] = ()
    limits: tuple[float, float] | None = None

    @property
    def kind(self) -> Kind:
        dtype = np.result_type(*{plane.dtype for plane in self.planes})
        if dtype == np.uint8:
            return Kind(len(self.planes), "uint8")
        return Kind(len(self.planes), "float" if dtype.kind == "f" else "integer")

    def check(self, data: DataSettings) -> None:
        self.kind.check(len(data.mean), data.value_type, "the model takes")

    def missing(self, plane: np.ndarray) -> NDArray[np.bool_] | None:
        """Which pixels have no data, of a plane or a part of one. None if all have."""
        with np.errstate(over="ignore"):  # The value may not fit the plane's type.
            masks = [plane == (int(n) if n % 1 == 0 else n) for n in self.nodata if abs(n) < 1e30]
        if plane.dtype.kind == "f":
            masks.append(~(np.abs(plane) < _HUGE))
        masks = [mask for mask in masks if mask.any()]
        return np.logical_or.reduce(masks) if masks else None

    def clipped(self, plane: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return plane.astype(dtype).clip(*self.limits) if self.limits else plane

    def floats(self) -> Iterator[np.ndarray]:
        """A copy of each plane that loses no digit, with NaN where it has no data."""
        for plane in self.planes:
            dtype = np.result_type(plane, np.float32)
            values = self.clipped(plane, dtype).astype(dtype)
            if (missing := self.missing(plane)) is not None:
                values[missing] = np.nan
            yield values


def decode_bands(content: bytes | np.ndarray, data: DataSettings) -> Bands:
    """The chosen bands of a source's content. Raises BadImage or AmbiguousImage."""
    image = read_header(content, data) if isinstance(content, bytes) else as_header(content, data)
    return bands_of(image, data)


def bands_of(image: Header, data: DataSettings) -> Bands:
    raster = as_raster(image, data) or _of_picture(image, data)
    numbers = raster.numbered(data.bands) if data.bands else range(raster.count)
    turn = orientation(image, decodes=False) if data.exif else 1
    with as_bad_image():
        planes = [upright(raster.band(number), turn) for number in numbers]
        if len({plane.shape for plane in planes}) > 1:
            raise ValueError("its pages differ in size")
    white = 255 if all(plane.dtype == np.uint8 for plane in planes) else 1
    nodata = tuple(value for value in {raster.nodata, data.nodata} if value is not None)
    return Bands(planes, white, nodata, data.value_range)


def _of_picture(image: Header, data: DataSettings) -> Raster:
    """Grey is one band. A palette or another colour space gives red, green and blue."""
    assert isinstance(image, Image.Image)
    tiles = getattr(image, "tile", ()) if image.format == "PPM" else ()
    if any(
        tile.codec_name.startswith("ppm") and image.mode == "RGB" and tile.args[-1] > 255
        for tile in tiles
    ):
        raise AmbiguousImage("is a PPM that Pillow would cut to 8 bits. Save it as TIFF or PNG.")
    with pixel_limit(data), as_bad_image():
        return Raster.of(np.asarray(image.convert("L" if image.mode in ("1", "L") else "RGB")))


def as_stored(image: Image.Image | np.ndarray, data: DataSettings) -> bytes | np.ndarray:
    """A checked image from Python as a source's content, with all of its bands and bits."""
    if isinstance(image, np.ndarray):
        return image
    check_size(*image.size, data)
    with as_bad_image():
        # Pillow may be about to drop bands or bits. Among pages, the user has chosen one.
        is_whole = image.format in ("PNG", "TIFF") and not getattr(image, "is_animated", False)
        if is_whole and (content := unread_content(image)):
            return content
    return np.dstack(bands_of(image, data.model_copy(update={"bands": None})).planes)
