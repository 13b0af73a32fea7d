"""TIFFs that hold more than an 8-bit picture: more bands, more pages or more bits.

Pillow drops bands and pages without a word, and cannot open many such files.
"""

import io
import logging
from contextlib import suppress
from functools import cache

import numpy as np
import tifffile
from PIL import ExifTags, Image, TiffImagePlugin
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from swinmesh.data.decoding.raster import Alpha, Raster, upright, white_level

_NODATA = 42113
"""GDAL's tag."""
_GREY = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE
_ALPHAS: dict[int, Alpha] = {
    EXTRASAMPLE.ASSOCALPHA: "premultiplied",
    EXTRASAMPLE.UNASSALPHA: "straight",
}

# Its complaints about broken metadata do not name the file.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def open_tiff(content: bytes, even_plain: bool) -> Raster | None:
    """The bands of all pages in order, not yet decoded.

    None for a file that Pillow reads whole, unless `even_plain`.
    """
    try:
        pages = _full_pages(tifffile.TiffFile(io.BytesIO(content)))
    except (tifffile.TiffFileError, IndexError):  # Pillow forgives more, or else gives the reason.
        return None
    first = pages[0]
    if len(pages) == 1 and first.index == 0 and _is_for_pillow(first) and not even_plain:
        return None
    places = [(at, n) for at, page in enumerate(pages) for n in range(_band_count(page))]

    @cache
    def decoded(at: int) -> np.ndarray:
        page = pages[at]
        return _by_pillow(content, page) if _is_for_pillow(page) else _as_stored(page)

    def band(number: int) -> np.ndarray:
        at, sample = places[number]
        return decoded(at)[..., sample]

    size = first.imagewidth, first.imagelength
    is_stored = not _is_for_pillow(first)
    dtype = np.dtype(first.dtype if is_stored else np.uint8)
    return Raster(
        size[::-1] if _orientation(first) > 4 else size,
        len(places),
        band,
        dtype,
        white_level(dtype, first.bitspersample) if is_stored else 255,
        1 if first.photometric in _GREY else 3,
        _ALPHAS.get(first.extrasamples[0]) if is_stored and first.extrasamples else None,
        sum(page.imagedepth for page in pages),
        _nodata(first) if is_stored or first.photometric != PHOTOMETRIC.PALETTE else None,
    )


def _nodata(page: TiffPage) -> float | None:
    """tifffile's own `nodata` is 0 for a file that states none."""
    with suppress(ValueError):
        return float(str(page.tags.valueof(_NODATA)).replace(",", "."))
    return None


def _full_pages(file: tifffile.TiffFile) -> list[TiffPage]:
    """Without thumbnails, overviews and masks. A small page counts as one, even unmarked."""
    pages = [page.aspage() for page in file.pages]
    pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages[:1]
    area = pages[0].imagewidth * pages[0].imagelength
    return [page for page in pages if page.imagewidth * page.imagelength >= area]


def _is_for_pillow(page: TiffPage) -> bool:
    """Whether its samples need converting (a palette, CMYK, ...), or are just an 8-bit picture."""
    if page.photometric not in (*_GREY, PHOTOMETRIC.RGB) or page.bitspersample in (1, 2, 4):
        return True
    return (
        page.dtype == np.uint8
        and page.samplesperpixel == (1 if page.photometric in _GREY else 3)
        and page.imagedepth == 1
        and page.compression in TiffImagePlugin.COMPRESSION_INFO
    )


def _band_count(page: TiffPage) -> int:
    if _is_for_pillow(page):
        return 1 if page.photometric in _GREY else 3
    return page.samplesperpixel * page.imagedepth


def _orientation(page: TiffPage) -> int:
    value = page.tags.valueof(ExifTags.Base.Orientation)
    return int(value) if value in range(1, 9) else 1


def _as_stored(page: TiffPage) -> np.ndarray:
    """[height, width, bands], upright."""
    planes = page.asarray(squeeze=False, maxworkers=1)  # [planar, depth, height, width, samples]
    values = planes.transpose(2, 3, 1, 0, 4).reshape(page.imagelength, page.imagewidth, -1)
    if values.dtype.kind == "c":
        raise ValueError("its samples are complex numbers")
    return upright(values, _orientation(page))


def _by_pillow(content: bytes, page: TiffPage) -> np.ndarray:
    image = Image.open(io.BytesIO(content), formats=["TIFF"])
    image.seek(page.index)
    return np.atleast_3d(np.asarray(image.convert("L" if page.photometric in _GREY else "RGB")))
