"""From an image's stored bands to 8-bit RGB: which bands, which range, and what is transparency.

Where the image and the keys leave two readings, it is refused with the keys for each.
"""

import itertools
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from swinmesh.data.settings import DataSettings
from swinmesh.runtime.errors import InputFailed, UserError
from swinmesh.runtime.text import one_line

Pixels = NDArray[np.uint8]
Alpha = Literal["straight", "premultiplied"]

_NEARLY_OPAQUE = 248
"""Background removers leave noise of a few levels in the opaque parts of a mask."""
_CHUNK = struct.Struct(">I4s")
_SIGNATURE_BYTES, _CRC_BYTES = 8, 4
_DEPTH, _COLOUR_TYPE = 24, 25
"""Where the header has them."""
_GREY = 0


class AmbiguousImage(UserError):
    """An image with two readings. The message gives the keys for each, but not the image's name."""

    def named(self, name: str) -> InputFailed:
        """The error to show. A run that meets the image late keeps the steps before it."""
        return InputFailed(f"{one_line(name)} {self}")


@dataclass(frozen=True)
class Raster:
    """An image as bands of stored values, with what its file says about them."""

    size: tuple[int, int]
    """width, height"""
    count: int
    band: Callable[[int], np.ndarray]
    """The [height, width] values of a band, counted from 0."""
    dtype: np.dtype
    """Of the first band."""
    white: int
    """The value that is white, unless a key says otherwise."""
    colours: int
    """How many of the first bands are said to be a picture: 1 for grey, or 3 for RGB."""
    alpha: Alpha | None = None
    """Whether the band after those is said to be transparency."""
    pages: int = 1
    nodata: float | None = None
    """The value that is said to mark a missing pixel."""

    @classmethod
    def of(
        cls, values: np.ndarray, alpha: Alpha | None = None, bits: int | None = None
    ) -> "Raster":
        """An array, [height, width] or [height, width, bands]."""
        values = np.atleast_3d(values)
        height, width, count = values.shape
        white, colours = white_level(values.dtype, bits), 1 if count < 3 else 3
        size = width, height
        return cls(size, count, lambda n: values[..., n], values.dtype, white, colours, alpha)

    def numbered(self, bands: tuple[int, ...]) -> list[int]:
        """`data.bands`, counted from 0."""
        if max(bands) > self.count:
            raise AmbiguousImage(
                f"has no band {max(bands)}, which data.bands asks for: it has {self.count}. Choose "
                "bands that all images have, counted from 1, or remove the image."
            )
        return [number - 1 for number in bands]


def upright(values: np.ndarray, turn: int) -> np.ndarray:
    """A view of an array that is stored in this EXIF orientation."""
    values = values.swapaxes(0, 1) if turn > 4 else values
    return values[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]


def white_level(dtype: np.dtype, bits: int | None = None) -> int:
    """White by convention, or by the `bits` that a file states. Pillow holds 16 bits in 32."""
    if dtype.kind == "f":
        return 1
    return 2 ** (bits if bits and bits < 32 else min(8 * dtype.itemsize, 16)) - 1


class Span(NamedTuple):
    """The least and the most of an image's finite values, and the value that is white."""

    least: float
    most: float
    white: int

    @property
    def fits(self) -> bool:
        """Whether the values round to levels from 0 to 255."""
        half_level = self.white / 255 / 2
        return -half_level < self.least and self.most < self.white + half_level

    @property
    def is_dim(self) -> bool:
        """Whether they use a quarter of the range or less, as 14 bits in 16 do."""
        return self.most <= self.white / 4

    def refusal(self) -> AmbiguousImage:
        return AmbiguousImage(
            f"has values outside 0 (black) to {self.white} (white). {self.advice()} To clip them, "
            f"set data.value_range=[0,{self.white}]."
        )

    def advice(self) -> str:
        """The keys that spread these values over the levels."""
        advice = (
            f"The values seen go from {self.least:g} to {self.most:g}. To show that range, set "
            f"data.value_range=[{min(0, self.least):g},{max(0, self.most):g}]."
        )
        bits = next(n for n in itertools.count(8, 2) if self.most < 2**n - 0.5)
        if self.least >= 0 and self.most > 1 and bits <= 32 and 2**bits - 1 != self.white:
            advice += f" If the images have {bits} bits, set data.bit_depth={bits}."
        return advice


def span_of(raster: Raster, data: DataSettings) -> Span | None:
    """The span of the chosen bands. None for 8-bit bands, which are used as they are."""
    bands = [raster.band(number) for number in _chosen_bands(raster, data)]
    if all(band.dtype == np.uint8 for band in bands):
        return None
    finite = [band[np.isfinite(band)] if band.dtype.kind == "f" else band for band in bands]
    ends = [float(end) for band in finite if band.size for end in (band.min(), band.max())]
    return Span(min(ends, default=0), max(ends, default=0), _white(raster, data))


def to_picture(raster: Raster, data: DataSettings) -> Image.Image:
    """The chosen bands in 8 bits, with any transparency as straight alpha."""
    values = np.dstack([raster.band(number) for number in _chosen_bands(raster, data)])
    alpha = _alpha(raster, data)
    if not data.value_range and (span := span_of(raster, data)) and not span.fits:
        raise span.refusal()
    is_grey = values.shape[2] == 1 and alpha is None
    limits = data.value_range or (0, _white(raster, data))
    levels = _levels(values, limits, truncates=not is_grey and not data.bit_depth)
    if alpha is None:
        return Image.fromarray(levels[..., 0] if is_grey else levels)
    levels = np.dstack([np.broadcast_to(levels, (*alpha.shape, 3)), alpha])
    mode = "RGBa" if raster.alpha == "premultiplied" else "RGBA"
    return Image.frombytes(mode, levels.shape[1::-1], levels.tobytes()).convert("RGBA")


def is_picture(raster: Raster, data: DataSettings) -> bool:
    """Whether it is an 8-bit picture beyond doubt, or the keys say how to make one of it."""
    if raster.dtype != np.uint8 and not (data.bit_depth or data.value_range or data.alpha):
        return False
    try:
        _chosen_bands(raster, data)
        _alpha(raster, data)
    except AmbiguousImage:
        return False
    return True


def _white(raster: Raster, data: DataSettings) -> int:
    return 2**data.bit_depth - 1 if data.bit_depth else raster.white


def _chosen_bands(raster: Raster, data: DataSettings) -> list[int]:
    count, colours = raster.count, raster.colours
    if data.bands:
        is_grey = colours == 1 and count == (2 if raster.alpha else 1)
        if is_grey and count < max(data.bands) <= 3:  # Its red, green and blue are equal.
            return [0]
        return raster.numbered(data.bands)
    if raster.pages > 1 or count > colours + 1:
        pages = f" in {raster.pages} pages" if raster.pages > 1 else ""
        three = "data.bands=[1,2,3] takes the first three as red, green and blue, and "
        raise AmbiguousImage(
            f"has {count} bands{pages}, and which of them are the picture is unknown. Choose them "
            f"by number: {three if count >= 3 else ''}data.bands=[1] takes the first as grey."
        )
    return list(range(colours))


def _alpha(raster: Raster, data: DataSettings) -> Pixels | None:
    """The band after the picture's, if it is transparency."""
    is_candidate = raster.alpha or (raster.count == raster.colours + 1 and raster.pages == 1)
    if not is_candidate or (data.bands and not data.alpha):
        return None
    values = raster.band(raster.colours)
    alpha = _levels(values, (0, _white(raster, data)), truncates=not data.bit_depth)
    if data.alpha or alpha.min() == 255:
        return alpha
    if not raster.alpha:
        doubt = "Nothing says that it is transparency"
    elif alpha.min() < alpha.max() and np.mean((alpha > 0) & (alpha < _NEARLY_OPAQUE)) > 0.5:
        doubt = "It is marked as transparency, but most pixels are neither clear nor opaque"
    elif not alpha.any() and np.ptp(raster.band(0)):
        doubt = "It is marked as transparency, but would hide the whole picture"
    else:
        return alpha
    place, bands = ("second", "[1]") if raster.colours == 1 else ("fourth", "[1,2,3]")
    raise AmbiguousImage(
        f"has a {place} band. {doubt}. If it is data, such as infrared, choose the bands to use, "
        f"as in data.bands={bands}. If it is transparency, set data.alpha=true."
    )


def _levels(values: np.ndarray, limits: tuple[float, float], truncates: bool) -> Pixels:
    """With `truncates`, 16 bits keep their high byte, as they do in Pillow's colour images."""
    if values.dtype == np.uint8:
        return values
    if truncates and values.dtype == np.uint16 and limits == (0, 65535):
        return (values >> 8).astype(np.uint8)
    low, high = limits
    clipped = np.nan_to_num(values.astype(np.float32), nan=low).clip(low, high)
    return np.rint((clipped - low) * (255 / (high - low))).astype(np.uint8)


def deep_png(content: bytes) -> Raster | None:
    """None for a PNG of 8 bits or fewer. Pillow cuts colour to 8 bits, and ignores sBIT."""
    if content[_DEPTH] != 16:
        return None
    from imagecodecs import png_decode

    values, nodata = np.atleast_3d(png_decode(content)), None
    if content[_COLOUR_TYPE] == _GREY:
        values = values[..., :1]  # A transparent value in a scan marks no data, and is not white.
        nodata = int.from_bytes(clear) if (clear := _chunk(content, b"tRNS")) else None
    has_alpha = values.shape[2] in (2, 4)
    bits = next(iter(_chunk(content, b"sBIT")), None)
    if bits and not _is_unscaled(values[..., :-1] if has_alpha else values, bits):
        bits = None
    return replace(Raster.of(values, "straight" if has_alpha else None, bits), nodata=nodata)


def _chunk(content: bytes, wanted: bytes) -> bytes:
    """The body of a PNG's chunk; empty if it has none."""
    at = _SIGNATURE_BYTES
    while at + _CHUNK.size < len(content):
        length, kind = _CHUNK.unpack_from(content, at)
        if kind == wanted:
            return content[at + _CHUNK.size : at + _CHUNK.size + length]
        at += _CHUNK.size + length + _CRC_BYTES
    return b""


def _is_unscaled(values: np.ndarray, bits: int) -> bool:
    """Whether samples of `bits` bits are stored as they are, and not scaled up as PNG prescribes.

    Scaling, by a shift or by a factor, leaves gaps. So even a dark image shows if it was scaled.
    """
    if bits >= 16 or values.max() >= 2**bits:
        return False
    spare = 16 - bits
    is_shifted = not (values % 2**spare).any()
    is_stretched = np.abs(values - (values >> spare) * (65535 / (2**bits - 1))).max() <= 1
    return not (is_shifted or is_stretched)
