"""Warnings about pixels that would be misread, from a sample of a dataset's files."""

import logging
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from swinmesh import heartbeat, ranks
from swinmesh.data.loading.decode import BadImage, deep_values, loaded, read_header, white_level
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.source import Source
from swinmesh.errors import first_few

log = logging.getLogger(__name__)

_SAMPLE = 16
"""The number of files checked in each split."""
_LOW_RANGE = 1 / 4
"""Images that use at most this share of their range get a warning, as 14 bits in 16 do."""


def check_pixels(sources: list[Source], data: DataSettings) -> None:
    if ranks.rank():
        return
    deep: dict[str, tuple[float, float, float]] = {}
    translucent = []
    with heartbeat.Wait("a sample of the images", heartbeat.last_read):
        for source in sources:
            for index in np.unique(np.linspace(0, len(source) - 1, _SAMPLE, dtype=int)).tolist():
                with suppress(BadImage, OSError):  # The loader deals with those.
                    content = source.read(index)
                    assert isinstance(content, bytes)
                    image = read_header(content, data)
                    has_alpha = image.mode == "RGBA"
                    if (values := deep_values(image, data)) is not None:
                        values = values[..., :3] if values.ndim == 3 else values
                        extremes = float(values.min()), float(values.max())
                        deep[source.name(index)] = *extremes, white_level(image, values, data)
                    # Bins 769 to 1022 count the alpha values from 1 to 254.
                    if (
                        has_alpha
                        and sum(loaded(image, data).histogram()[769:1023])
                        > image.width * image.height / 2
                    ):
                        translucent.append(source.name(index))
    for warning in _about_range(deep, data):
        log.warning("%s", warning)
    if translucent:
        log.warning(
            "The fourth band of %s is taken for alpha, which fades the picture into white, though "
            "it is neither clear nor opaque in most pixels. If it is data, such as infrared, save "
            "the three bands that you want as RGB.",
            first_few(translucent, 3),
        )


def _about_range(deep: dict[str, tuple[float, float, float]], data: DataSettings) -> Iterator[str]:
    if not deep:
        return
    top = max(high for _, high, _ in deep.values())
    bits = max(int(top).bit_length(), 1)
    dark = [name for name, (_, high, white) in deep.items() if white == 1 and high > 0]
    if dark and any(white == 255 for *_, white in deep.values()):
        yield (
            f"{first_few(dark, 3)} have no value above 1, so 1 is taken for white in them, but 255 "
            "in other float images. If all range up to 255, set data.bit_depth=8."
        )
    if clipped := [name for name, (low, high, white) in deep.items() if low < 0 or high > white]:
        low, _, white = min(deep[name] for name in clipped)
        advice = f"Set data.bit_depth={bits}." if low >= 0 else "Shift them to start at 0."
        yield (
            f"{first_few(clipped, 3)} have values from {low:g} to {top:g}, and those outside 0 to "
            f"{white:g} are clipped. {advice}"
        )
    elif 0 < max(high / white for _, high, white in deep.values()) <= _LOW_RANGE:
        white = max(white for *_, white in deep.values())
        yield (
            f"{first_few(deep, 3)} use little of their range: {top:g} at most, where white is "
            f"{white:g}, so they come out nearly black. If they have {bits} bits, set "
            f"data.bit_depth={bits}."
        )
