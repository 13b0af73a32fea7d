"""Check a dataset's images: a sample for their bands, values and shape, or each in full.

Each rank reads the same sample of the images, so all come to the same result.
"""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from swinmesh.data.decoding.arrays import NPY_START
from swinmesh.data.decoding.bands import Kind, bands_of, decode_bands
from swinmesh.data.decoding.decode import (
    HEIF_SUFFIXES,
    BadImage,
    Header,
    as_bad_image,
    as_header,
    as_raster,
    decode,
    oddity,
    orientation,
    read_header,
)
from swinmesh.data.decoding.raster import (
    AmbiguousImage,
    Raster,
    Span,
    is_picture,
    span_of,
    to_picture,
)
from swinmesh.data.files import patiently, read_file
from swinmesh.data.loading.moments import Moments
from swinmesh.data.loading.readers import read
from swinmesh.data.loading.sampler import shuffled
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.python_source import PythonSource, read_item
from swinmesh.data.storage.source import Source, underlying
from swinmesh.runtime import heartbeat
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.randomness import global_seed

log = logging.getLogger(__name__)

T = TypeVar("T")

_DECODED, _MEASURED = 16, 64
"""How many images of a source are checked for their values, and for their shape."""
_FOR_MOMENTS, _MOST_VALUES = 256, 2**28
"""The images that give the bands' means. Large ones stop at this many values, or at `_DECODED`."""
_LEAST_KEPT = 0.6
"""Of an image, by the largest crop of the input's shape. A square keeps more of 4:3 and 3:2 photos,
which are what the published centre crop is meant for, and less of 16:9 ones."""
_TINY = 8
_LONG = 10


def with_reading(source: Source, data: DataSettings) -> DataSettings:
    """With `read_as=auto` resolved: to bands, if most images hold more than a picture."""

    def is_plain(image: Header) -> bool:
        raster = as_raster(image, data)
        with as_bad_image():
            return raster is None or is_picture(raster, data)

    if data.read_as != "auto":
        return data
    plain = dict(_look(source, _mixed(source, _DECODED), is_plain, data)).values()
    return data.model_copy(update={"read_as": "bands" if sum(plain) < len(plain) / 2 else "rgb"})


def sampled_bands(
    source: Source, data: DataSettings, most: int = _FOR_MOMENTS
) -> tuple[Kind, Moments]:
    """Of a sample that only the source decides. Raises UserError if its images disagree."""

    def look(image: Header) -> tuple[Kind, Moments]:
        bands = bands_of(image, data)
        return bands.kind, Moments.of(bands)

    kinds, moments, values = dict[str, Kind](), [], 0
    for name, (kind, own) in _look(source, _mixed(source, most), look, data):
        kinds[name], values = kind, values + kind.channels * own.pixels
        moments.append(own)
        if values >= _MOST_VALUES and len(moments) >= _DECODED:
            break
    if not kinds:
        raise UserError("No sampled image can be read. `swinmesh check-data` says why.")
    ((usual, _),) = Counter(kinds.values()).most_common(1)
    others = f"most others, such as {next(n for n in kinds if kinds[n] == usual)}, have"
    value_type = "any" if data.value_type == "any" else usual.value_type
    for name, kind in kinds.items():
        try:
            kind.check(usual.channels, value_type, others)
        except AmbiguousImage as error:
            mix = "For a mix of grey and colour, or of 8 and 16 bits, set data.read_as=rgb."
            raise UserError(f"{error.named(name)} {mix}") from None
    return usual, reduce(add, moments)


def check_pixels(sources: list[Source], data: DataSettings) -> None:
    """Refuse early what decoding would refuse, and values that would mean nothing to the model."""
    if not data.is_bands:
        _check_pictures(sources, data)
        return
    for source in sources:
        _check_bands(source, data)


def _check_bands(source: Source, data: DataSettings) -> None:
    def look(image: Header) -> Moments:
        bands = bands_of(image, data)
        bands.check(data)
        return Moments.of(bands)

    sample = _sample(source, _DECODED, look, data)
    if not sample or data.value_type == "any":
        return
    if (moments := reduce(add, sample.values())).contradict(data.mean, data.std):
        own = moments.keys()
        raise UserError(
            f"data.mean={list(data.mean)} and data.std={list(data.std)} are in other units than "
            f"{first_few(sample, 2)}, whose bands have the means {list(own['mean'])} and the "
            f"deviations {list(own['std'])}. For a new run, leave both keys out; for a trained "
            "model, give them in these units. If they are right, set data.value_type=any."
        )


def _check_pictures(sources: list[Source], data: DataSettings) -> None:
    """Refuse images that would be nearly black."""
    arrays = [underlying(source)[0] for source in sources if not source.encoded]
    if data.changes_rgb and not all(isinstance(source, PythonSource) for source in arrays):
        raise UserError("data.bands does not apply to this format of dataset. Leave it out.")
    samples = [_sample(source, _DECODED, partial(_span, data=data), data) for source in sources]
    spans = {name: span for sample in samples for name, span in sample.items() if span}
    if not spans or data.value_range:
        return
    # The advice has to suit the whole sample, and not only the image that is named.
    least, most = min(s.least for s in spans.values()), max(s.most for s in spans.values())
    for name, span in spans.items():
        if not span.fits:
            raise span._replace(least=least, most=most).refusal().named(name)
    if data.bit_depth:
        return
    for sample in samples:
        lit = {name: span for name, span in sample.items() if span and span.most > 0}
        dim = {name: span for name, span in lit.items() if span.is_dim}
        if len(dim) > len(lit) / 2:
            white = max(span.white for span in dim.values())
            raise UserError(
                f"{first_few(dim, 3)} would be nearly black, with no value above "
                f"{max(span.most for span in dim.values()):g} where white is {white}. "
                f"{Span(least, most, white).advice()} If they are meant to be that dark, set "
                f"data.value_range=[0,{white}]."
            )
    whites = sorted({span.white for span in spans.values()})
    log.info("In the images of more than 8 bits, 0 is black and %s is white.", first_few(whites))


def framing(source: Source, data: DataSettings) -> dict[str, object]:
    """The keys that evaluate whole images if a centre crop loses much of most of them, or none."""
    shares = _sample(source, _MEASURED, partial(_kept_share, data=data), data).values()
    if not shares or median(shares) >= _LEAST_KEPT:
        return {}
    return {"crop_mode": "squash", "crop_pct": 1.0}


def _span(image: Header, data: DataSettings) -> Span | None:
    if (raster := as_raster(image, data)) is None:
        return None
    with as_bad_image():
        span = span_of(raster, data)
        if span is None or span.fits:
            to_picture(raster, data)
    return span


def _kept_share(image: Header, data: DataSettings) -> float:
    (width, height), (input_height, input_width) = image.size, data.size
    # A turn does not matter to a square input, and finding a PNG's orientation decodes it.
    if data.exif and input_height != input_width and orientation(image) > 4:
        width, height = height, width
    ratio = (width / height) / (input_width / input_height)
    return min(ratio, 1 / ratio)


def _sample(
    source: Source, count: int, look: Callable[[Header], T], data: DataSettings
) -> dict[str, T]:
    """What `look` finds in evenly spaced images, by their names."""
    indices = np.linspace(0, len(source) - 1, min(count, len(source)), dtype=int)
    return dict(_look(source, indices.tolist(), look, data))


def _mixed(source: Source, count: int) -> list[int]:
    """Samples in an order that follows neither the seed nor any pattern of the source."""
    return shuffled(0, 0, np.arange(min(count, len(source))), len(source)).tolist()


def _look(
    source: Source, indices: Iterable[int], look: Callable[[Header], T], data: DataSettings
) -> Iterator[tuple[str, T]]:
    base, rows = underlying(source)
    with heartbeat.Wait("a sample of the images", heartbeat.last_read):
        for index in indices:
            name = partial(source.name, index)
            heartbeat.beat()
            try:
                # Random items must be the same on every rank.
                with global_seed(index):
                    found = look(patiently(partial(_header, base, int(rows[index]), data), name))
            except BadImage:  # The loader deals with those.
                continue
            except AmbiguousImage as error:
                raise error.named(name()) from None
            yield name(), found


def _header(source: Source, index: int, data: DataSettings) -> Header:
    """A user's dataset is asked directly, because its source may convert an image to 8 bits."""
    with as_bad_image():
        if isinstance(source, PythonSource) and not data.is_bands:
            image = read_item(source.dataset, source.title, index).checked(data)
        elif isinstance(source, PythonSource):
            image = read_item(source.dataset, source.title, index).content(data)
        else:
            image = source.read(index)
        image = read_file(image) if isinstance(image, Path) else image
    return read_header(image, data) if isinstance(image, bytes) else as_header(image, data)


class Finding(NamedTuple):
    checksum: bytes | None
    """A hash of the content; None for a damaged sample."""
    remarks: tuple[str, ...]
    """What is odd about it or, if it is damaged, why."""
    moments: Moments | None = None


@dataclass
class Auditor:
    """A job for the loader's workers: decode each sample once, and note what is unusual."""

    source: Source
    data: DataSettings

    def __call__(self, samples: range) -> list[Finding]:
        return [
            patiently(partial(self._examine, sample), partial(self.source.name, sample))
            for sample in samples
        ]

    def _examine(self, sample: int) -> Finding:
        remarks: tuple[str, ...] = ()
        moments = None
        try:
            content = read(self.source, sample)
            if self.data.is_bands:
                (bands := decode_bands(content, self.data)).check(self.data)
                moments = Moments.of(bands)
                remarks = () if moments.count.all() else ("a band without any data",)
            elif isinstance(content, bytes):
                image = read_header(content, self.data)
                raster = as_raster(image, self.data)
                # Decode first: reading a PNG's EXIF also decodes it, and swallows any error.
                decode(image, self.data)
                remarks = tuple(self._remarks(self.source.name(sample), image, content))
                span = raster and span_of(raster, self.data)
                if span and span.is_dim and not self.data.value_range:
                    remarks += (f"nearly black, where {span.white} is white",)
        except AmbiguousImage as error:
            raise error.named(self.source.name(sample)) from None
        except BadImage as error:
            return Finding(None, (str(error),))
        content = content if isinstance(content, bytes) else content.tobytes()
        return Finding(hashlib.blake2b(content, digest_size=16).digest(), remarks, moments)

    def _remarks(self, name: str, image: Header, content: bytes) -> Iterator[str]:
        suffix = os.path.splitext(name)[1]
        if content.startswith(NPY_START):
            return
        kind = "TIFF" if isinstance(image, Raster) else image.format
        kind = "JPEG" if kind == "MPO" else kind
        kinds = Image.registered_extensions() | dict.fromkeys(HEIF_SUFFIXES, "HEIF")
        if kinds.get(suffix.lower()) != kind:
            yield f"{kind} named {suffix}"
        if isinstance(image, Raster):
            yield "TIFF with more than an 8-bit picture"
        elif image.format == "JPEG":
            if reason := oddity(image, content, self.data):
                yield reason
        elif image.mode not in ("RGB", "L"):
            yield f"{kind} in mode {image.mode}"
        if isinstance(image, Image.Image) and image.mode == "L":
            yield "greyscale"
        if not self.data.exif and orientation(image) != 1:
            yield "has an EXIF orientation, which data.exif=false ignores"
        if min(image.size) < _TINY:
            yield f"a side under {_TINY} pixels"
        if max(image.size) > _LONG * min(image.size):
            yield f"more than {_LONG} times as long as it is wide"
