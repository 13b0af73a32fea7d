"""Decode every sample of a source once, and note what is unusual."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from PIL import Image

from swinmesh.data.loading.decode import BadImage, decode, oddity, orientation, read_header
from swinmesh.data.loading.readers import read
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.files import patiently
from swinmesh.data.storage.source import Source

_TINY = 8
_LONG = 10


class Finding(NamedTuple):
    checksum: bytes | None
    """A hash of the content; None for a damaged sample."""
    remarks: tuple[str, ...]
    """What is odd about it or, if it is damaged, why."""


@dataclass
class Auditor:
    """A job for the loader's workers."""

    source: Source
    data: DataSettings

    def __call__(self, samples: range) -> list[Finding]:
        return [
            patiently(partial(self._examine, sample), partial(self.source.name, sample))
            for sample in samples
        ]

    def _examine(self, sample: int) -> Finding:
        remarks: tuple[str, ...] = ()
        try:
            content = read(self.source, sample)
            if isinstance(content, bytes):
                image = read_header(content, self.data)
                # Decode first: reading a PNG's EXIF also decodes it, and swallows any error.
                decode(image, self.data)
                remarks = tuple(self._remarks(self.source.name(sample), image, content))
            else:
                content = content.tobytes()
        except BadImage as error:
            return Finding(None, (str(error),))
        return Finding(hashlib.blake2b(content, digest_size=16).digest(), remarks)

    def _remarks(self, name: str, image: Image.Image, content: bytes) -> Iterator[str]:
        suffix = os.path.splitext(name)[1]
        kind = "JPEG" if image.format == "MPO" else image.format
        if Image.registered_extensions().get(suffix.lower()) != kind:
            yield f"{kind} named {suffix}"
        if image.format == "JPEG":
            if reason := oddity(image, content, self.data):
                yield reason
        elif image.mode not in ("RGB", "L"):
            yield f"{kind} in mode {image.mode}"
        if image.mode == "L":
            yield "greyscale"
        if not self.data.exif and orientation(image) != 1:
            yield "has an EXIF orientation, which data.exif=false ignores"
        if min(image.size) < _TINY:
            yield f"a side under {_TINY} pixels"
        if max(image.size) > _LONG * min(image.size):
            yield f"more than {_LONG} times as long as it is wide"
