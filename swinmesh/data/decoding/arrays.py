"""Arrays as images, from Python or from `.npy` files: which axis has the bands."""

import io
from typing import Any, Literal

import numpy as np
from PIL import Image

from swinmesh.data.decoding.raster import AmbiguousImage, Raster
from swinmesh.data.settings import DataSettings
from swinmesh.runtime.errors import UserError

NPY_START = b"\x93NUMPY"
Axis = Literal["first", "last"]

_OF_PICTURES = 1, 3, 4
_MOST_OBLONG = 4
_SHAPES = "[height, width], [height, width, bands] or [bands, height, width]"


def open_npy(content: bytes, data: DataSettings) -> Raster:
    values = np.load(io.BytesIO(content), allow_pickle=False)
    if not _is_image(values):
        raise ValueError(f"it holds {values.dtype} of shape {list(values.shape)}, not {_SHAPES}")
    return Raster.of(_bands_last(values, data.band_axis, is_tensor=False))


def checked_image(image: Any, origin: str, axis: Axis | None = None) -> Image.Image | np.ndarray:
    """A PIL image as it is, or an array as [height, width, bands]. `origin` is for messages."""
    if isinstance(image, Image.Image):
        return image
    if not (hasattr(image, "shape") and hasattr(image, "dtype")):
        raise UserError(
            f"{origin} gives an image of type {type(image).__name__}. Return a PIL image or an "
            "array; a dataset may also return a file's bytes or path."
        )
    if is_tensor := hasattr(image, "cpu"):
        image = (image.float() if "bfloat" in str(image.dtype) else image).detach().cpu()
    elif isinstance(image, np.ma.MaskedArray):
        image = np.ma.filled(image.astype(np.result_type(image, np.float32)), np.nan)
    if not _is_image(array := np.asarray(image)):
        raise UserError(
            f"{origin} gives an image of {array.dtype} with the shape {list(array.shape)}. Return "
            f"integers or floats as {_SHAPES}."
        )
    try:
        return _bands_last(array, axis, is_tensor)
    except AmbiguousImage as error:
        raise error.named(origin) from None


def _is_image(array: np.ndarray) -> bool:
    return array.ndim in (2, 3) and array.size > 0 and array.dtype.kind in "iuf"


def _bands_last(array: np.ndarray, axis: Axis | None, is_tensor: bool) -> np.ndarray:
    if array.ndim == 2:
        return array[..., None]
    is_first = (axis or _band_axis(array.shape, is_tensor)) == "first"
    return array.transpose(1, 2, 0) if is_first else array


def _band_axis(shape: tuple[int, ...], is_tensor: bool) -> Axis:
    """The one with a picture's count of channels, or beside a square, or else the shortest."""
    first, middle, last = shape
    if first in _OF_PICTURES or last in _OF_PICTURES:
        # Where both orders fit, each library's own convention decides.
        is_first = first in _OF_PICTURES and (is_tensor or last not in _OF_PICTURES)
        return "first" if is_first else "last"
    if first != last and middle in (first, last):
        return "first" if middle == last else "last"
    short, long = sorted((first, last))
    if short < min(middle, long) and long <= _MOST_OBLONG * middle:
        return "first" if first == short else "last"
    if is_tensor:
        return "first"
    raise AmbiguousImage(
        f"has the shape {list(shape)}, which may be {first} bands or {last}. Set "
        "data.band_axis=first or data.band_axis=last."
    )
