"""From a file's bytes to 8-bit RGB, whatever the file turns out to hold."""

import io
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.files import may_pass
from swinmesh.data.storage.source import Pixels

SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".gif",
        ".webp",
        ".bmp",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
        ".pbm",
        ".avif",
    ]
)
# Pillow also reads formats such as EPS, for which it starts other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF")
_DEEP_COLOUR = re.compile(r"\b(RGB[AX]?|[RGBA]);16[BLN]\b")
_TURNED = range(2, 9)
_limit_lock = threading.RLock()

# Real datasets are full of broken metadata, and these warnings do not name the file.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


class BadImage(Exception):
    """A file that gives no picture. The message is the reason, without the file's name."""


@contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadImage("it is not an image") from None
    except Image.DecompressionBombError:
        raise BadImage("it has more pixels than data.max_pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise many types for damaged input.
        if may_pass(error):
            raise
        raise BadImage(str(error) or type(error).__name__) from error


@contextmanager
def pixel_limit(data: DataSettings) -> Iterator[None]:
    """Temporarily raise Pillow's pixel limit, which is a global, to `data.max_pixels`."""
    with _limit_lock:
        before = Image.MAX_IMAGE_PIXELS
        if before is not None:
            Image.MAX_IMAGE_PIXELS = max(before, data.max_pixels)
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = before


def check_size(width: int, height: int, data: DataSettings) -> None:
    if not width * height:
        raise BadImage("it is empty")
    if width * height > data.max_pixels:
        raise BadImage(f"its {width} x {height} pixels are more than data.max_pixels")


def read_header(content: bytes, data: DataSettings) -> Image.Image:
    """An image that knows its format, mode and size, and is not yet decoded."""
    if not content:
        raise BadImage("it is empty")
    with pixel_limit(data), _as_bad_image():
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
    check_size(image.width, image.height, data)
    return image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, where 1 is upright. Broken metadata does not spoil the picture."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(value) if value is not None and value in _TURNED else 1


def loaded(image: Image.Image, data: DataSettings) -> Image.Image:
    with pixel_limit(data), _as_bad_image():
        image.load()
    return image


def deep_values(image: Image.Image, data: DataSettings) -> np.ndarray | None:
    """The pixel values of an image with more than 8 bits per channel, or else None.

    A colour image must not be loaded yet, because Pillow reduces it to 8 bits as it loads.
    """
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(loaded(image, data), dtype=np.float32))
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return None
    if not all(_DEEP_COLOUR.search(str(tile.args)) for tile in image.tile):
        return None
    # Pillow keeps only the high byte of 16-bit colour. Decoding the file again with the byte order
    # swapped gives the low byte.
    image.fp.seek(0)
    low: Any = read_header(image.fp.read(), data)
    low.tile = [tile._replace(args=_swapped(tile.args)) for tile in low.tile]
    return 256 * np.asarray(loaded(image, data), dtype=np.float32) + np.asarray(loaded(low, data))


def _swapped(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return _swapped(arguments[0]), *arguments[1:]
    is_big = arguments.endswith("B") or (arguments.endswith("N") and sys.byteorder == "big")
    return arguments[:-1] + ("L" if is_big else "B")


def white_level(image: Image.Image, values: np.ndarray, data: DataSettings) -> float:
    if data.bit_depth:
        return 2**data.bit_depth - 1
    return 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255


def decode(image: Image.Image, data: DataSettings) -> Image.Image:
    """Decode to RGB: scale high bit depths to 8 bits, and composite transparency over white."""
    with pixel_limit(data), _as_bad_image():
        is_deep = data.bit_depth or image.mode.startswith(("I", "F"))
        values = deep_values(image, data) if is_deep else None
        image.load()
        turn = orientation(image) if data.exif else 1
        if values is not None:
            scale = 255 / white_level(image, values, data)
            image = Image.fromarray(np.rint(values * scale).clip(0, 255).astype(np.uint8))
        if turn != 1:
            # Pillow rewrites the metadata as it turns an image, which fails if any of it is broken.
            image = image.copy()
            image.info = {k: v for k, v in image.info.items() if k == "transparency"}
            image.getexif()[ExifTags.Base.Orientation] = turn
            image = ImageOps.exif_transpose(image)
        if image.mode == "La":  # Pillow converts premultiplied grey only to LA.
            image = image.convert("LA")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def as_picture(content: bytes | Pixels, data: DataSettings) -> Image.Image:
    """A source's content in RGB. It shares no memory with the content. Raises BadImage."""
    if isinstance(content, bytes):
        return decode(read_header(content, data), data)
    return Image.fromarray(content)


def oddity(image: Image.Image, content: bytes, data: DataSettings) -> str | None:
    """Why a file is not a plain, whole JPEG, judged by its header and its last bytes alone."""
    if image.format != "JPEG":
        return f"{image.format}, mode {image.mode}"
    if image.mode not in ("RGB", "L"):
        return f"{image.mode} JPEG"
    if not content.endswith(b"\xff\xd9"):
        return "JPEG that does not end with its end marker"
    if data.exif and orientation(image) != 1:
        return "turned by its EXIF orientation"
    return None
