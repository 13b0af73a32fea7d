"""From a file's bytes, whatever they turn out to hold, or an image from Python, to 8-bit RGB."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from swinmesh.data.decoding.arrays import NPY_START, open_npy
from swinmesh.data.decoding.raster import (
    Alpha,
    AmbiguousImage,
    Pixels,
    Raster,
    deep_png,
    to_picture,
)
from swinmesh.data.files import may_pass
from swinmesh.data.settings import DataSettings
from swinmesh.runtime.errors import UserError

HEIF_SUFFIXES = ".heic", ".heif", ".hif"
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
        *HEIF_SUFFIXES,
    ]
)
# Pillow also reads formats such as EPS, for which it starts other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF")
_TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_ALPHA_MODES: dict[str, Alpha] = {
    "RGBA": "straight",
    "LA": "straight",
    "RGBa": "premultiplied",
    "La": "premultiplied",
}
_TURNED = range(2, 9)
_limit_lock = threading.RLock()

# Real datasets are full of broken metadata, and these warnings do not name the file.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


Header = Image.Image | Raster
"""An image that knows its size, and is not yet decoded. TIFFs and arrays are opened as Rasters."""


class BadImage(Exception):
    """A file that gives no picture. The message is the reason, without the file's name."""


class BlockedImage(BadImage):
    """A file that may be whole, but that a limit or a permission keeps from being read."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(reason)
        self.remedy = remedy


@contextmanager
def as_bad_image() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise BadImage("it is not an image") from None
    except Image.DecompressionBombError:
        reason = "it has more pixels than data.max_pixels"
        raise BlockedImage(reason, "Raise data.max_pixels to read it") from None
    except (MemoryError, BadImage, UserError):
        raise
    except ImportError as error:
        raise UserError(
            f"A library that decodes images cannot be imported ({error}). In your clone of "
            "swinmesh, run: pip install ."
        ) from error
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
        raise BlockedImage(
            f"its {width} x {height} pixels are more than data.max_pixels",
            f"Set data.max_pixels={width * height} or more to read it",
        )


def read_header(content: bytes, data: DataSettings) -> Header:
    if not content:
        raise BadImage("it is empty")
    with pixel_limit(data), as_bad_image():
        image = _open(content, data)
    check_size(*image.size, data)
    return image


def _open(content: bytes, data: DataSettings) -> Header:
    """The libraries for TIFF and HEIC are imported only once such a file is met."""
    if content.startswith(NPY_START):
        return open_npy(content, data)
    if content.startswith(_TIFF_STARTS):
        from swinmesh.data.decoding.tiff import open_tiff

        if raster := open_tiff(content, even_plain=data.is_bands):
            return raster
    try:
        return Image.open(io.BytesIO(content), formats=_FORMATS)
    except UnidentifiedImageError:
        if content[4:8] != b"ftyp":
            raise
    from pillow_heif import HeifImageFile

    return HeifImageFile(io.BytesIO(content))


def orientation(image: Header, decodes: bool = True) -> int:
    """The EXIF orientation, where 1 is upright. Broken metadata does not spoil the picture.

    Pillow `decodes` a PNG to look for EXIF data behind its pixels.
    """
    if isinstance(image, Raster):
        return 1
    try:
        tags = image.getexif() if decodes else Image.Image.getexif(image)
        value = tags.get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return int(value) if value is not None and value in _TURNED else 1


def unread_content(image: Image.Image) -> bytes | None:
    """The file of an image that Pillow has opened, but not yet decoded."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None:
        return None
    image.fp.seek(0)
    return image.fp.read()


def as_raster(image: Header, data: DataSettings) -> Raster | None:
    """The bands of an image with more than 8 bits, or with alpha. None for a plain picture."""
    if isinstance(image, Raster):
        return image
    with pixel_limit(data), as_bad_image():
        content = unread_content(image) if image.format == "PNG" and not image.tell() else None
        if content and (raster := deep_png(content)):
            return raster
        if image.mode in _ALPHA_MODES:
            return Raster.of(np.asarray(image), _ALPHA_MODES[image.mode])
        return Raster.of(np.asarray(image)) if image.mode.startswith(("I", "F")) else None


def decode(image: Header, data: DataSettings) -> Image.Image:
    """Decode to 8-bit RGB, with transparency on white. Raises BadImage or AmbiguousImage."""
    with pixel_limit(data), as_bad_image():
        if raster := as_raster(image, data):
            picture = to_picture(raster, data)
        else:
            assert isinstance(image, Image.Image)
            image.load()
            picture = image
        if data.exif and (turn := orientation(image)) != 1:
            # Pillow rewrites the metadata as it turns an image, which fails if any of it is broken.
            picture = picture.copy()
            picture.info = {k: v for k, v in picture.info.items() if k == "transparency"}
            picture.getexif()[ExifTags.Base.Orientation] = turn
            picture = ImageOps.exif_transpose(picture)
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        picture = picture if picture.mode == "RGB" else picture.convert("RGB")
        if raster is None and data.changes_rgb:
            return to_picture(Raster.of(np.asarray(picture)), data).convert("RGB")
        return picture


def as_picture(content: bytes | Pixels, data: DataSettings) -> Image.Image:
    """A source's content in RGB. It shares no memory with the content. Raises as `decode`."""
    if isinstance(content, bytes):
        return decode(read_header(content, data), data)
    return Image.fromarray(content)


def oddity(image: Header, content: bytes, data: DataSettings) -> str | None:
    """Why a file is not a plain, whole JPEG, judged by its header and its last bytes alone."""
    if isinstance(image, Raster):
        return "TIFF or array"
    if image.format != "JPEG":
        return f"{image.format}, mode {image.mode}"
    if image.mode not in ("RGB", "L"):
        return f"{image.mode} JPEG"
    if not content.endswith(b"\xff\xd9"):
        return "JPEG that does not end with its end marker"
    if data.exif and orientation(image) != 1:
        return "turned by its EXIF orientation"
    return None


def as_pixels(image: Image.Image | Pixels, data: DataSettings) -> Pixels:
    """A checked image in RGB, converted as a file's would be. Raises as `decode`."""
    if isinstance(image, np.ndarray):
        if (image.shape[2], image.dtype) == (3, np.uint8) and not data.changes_rgb:
            check_size(image.shape[1], image.shape[0], data)
            return image
        has_white = image.dtype == np.uint8 or image.dtype.kind == "f"
        if not (has_white or data.bit_depth or data.value_range):
            raise AmbiguousImage(
                f"is an array of {image.dtype}, so its white is unknown. To read it as RGB, "
                "convert it to uint8, or set data.bit_depth."
            )
    return np.asarray(decode(as_header(image, data), data))


def as_header(image: Image.Image | Pixels, data: DataSettings) -> Header:
    header = Raster.of(image) if isinstance(image, np.ndarray) else image
    check_size(*header.size, data)
    # Pillow may be about to drop a TIFF's bands or bits. Among pages, the user has chosen one.
    if isinstance(image, TiffImageFile) and not image.is_animated:
        with as_bad_image():
            content = unread_content(image)
        return read_header(content, data) if content else image
    return header
