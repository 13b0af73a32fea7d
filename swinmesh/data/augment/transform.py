"""A user's own transform of each training image."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from swinmesh.data.loading.convert import as_pixels, checked_image
from swinmesh.data.loading.decode import as_picture
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.source import Pixels
from swinmesh.errors import UserError

Transform = Callable[[Image.Image, np.random.Generator], Any]
"""From a whole RGB image and a keyed generator to a PIL image or a uint8 array, of any size."""


def apply_transform(
    transform: Transform,
    content: bytes | Pixels,
    rng: np.random.Generator,
    data: DataSettings,
    name: str,
) -> Pixels:
    """Raises BadImage if the content is damaged. `name` is the sample's, for messages."""
    image = as_picture(content, data)
    origin = f"The transform of {name}"
    try:
        result = transform(image, rng)
    except MemoryError:
        raise
    except Exception as error:
        raise UserError(
            f"{origin} raised {type(error).__name__}: {error}. It is called as "
            "transform(image, rng), with a PIL image in RGB and a numpy Generator."
        ) from error
    return as_pixels(checked_image(result, origin), data)
