"""A source is one split: numbered samples, each with a name, a label and its content."""

import hashlib
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swinmesh.data.decoding.raster import Pixels

Integers = NDArray[np.integer]
Floats = NDArray[np.floating]

BETWEEN_CELLS = "\x1f"
"""Joins a row's cells into one label, for a target that is read from several columns."""


class Source(ABC):
    """Sources are sent to the loader's workers, so they pickle, and hold samples in flat arrays."""

    labels: Integers
    """Each sample's position in the list of classes; -1 in a source without labels."""
    encoded: bool
    """Whether `read` gives a file's bytes, rather than [height, width, bands] pixels, as a rule."""

    vectors: Floats | None = None
    """[samples, outputs] The targets, if they are not classes. `labels` are then only strata."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def targets(self) -> np.ndarray:
        return self.labels if self.vectors is None else self.vectors

    @abstractmethod
    def name(self, index: int) -> str:
        """What messages call a sample: for a file, its path from the dataset's root."""

    @abstractmethod
    def read(self, index: int) -> bytes | Pixels:
        """A sample's content. Raises OSError if it cannot be read."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of the samples and labels that does not depend on where they are kept."""

    def spot_check(self) -> str:
        """A hash of a few samples' bytes, for sources whose `digest` leaves out the content."""
        return ""


class ArraySource(Source):
    """Small images that fit in memory as one [count, height, width, 3] array."""

    encoded = False

    def __init__(self, title: str, pixels: Pixels, labels: Integers) -> None:
        self.title = title
        self.pixels = np.ascontiguousarray(pixels)
        self.labels = labels

    def name(self, index: int) -> str:
        return f"{self.title}/{index}"

    def read(self, index: int) -> Pixels:
        return self.pixels[index]

    def digest(self) -> str:
        return digest_of(self.pixels, self.labels.astype(np.int32))


class View(Source):
    """Another source with new labels, and only the samples in `rows` if that is given."""

    def __init__(
        self,
        base: Source,
        labels: Integers,
        rows: Integers | None = None,
        vectors: Floats | None = None,
    ) -> None:
        self.base = base
        self.labels = labels
        self.rows = rows
        if vectors is None and base.vectors is not None:
            vectors = base.vectors if rows is None else base.vectors[rows]
        self.vectors = vectors
        self.encoded = base.encoded

    def name(self, index: int) -> str:
        return self.base.name(self._row(index))

    def read(self, index: int) -> bytes | Pixels:
        return self.base.read(self._row(index))

    def digest(self) -> str:
        rows = "all" if self.rows is None else self.rows
        targets = self.labels.astype(np.int32) if self.vectors is None else self.vectors
        return digest_of(self.base.digest(), targets, rows)

    def spot_check(self) -> str:
        return self.base.spot_check()

    def _row(self, index: int) -> int:
        return index if self.rows is None else int(self.rows[index])


def underlying(source: Source) -> tuple[Source, Integers]:
    """The source under any views, and the rows of it that they show."""
    if not isinstance(source, View):
        return source, np.arange(len(source))
    base, rows = underlying(source.base)
    return base, rows if source.rows is None else rows[source.rows]


class Split(NamedTuple):
    """A source as it was found, with the names that its own labels stand for."""

    source: Source
    classes: tuple[str, ...]
    numbered: bool = False
    """The format gives each label as a position, so it also fits a list of named classes."""
    columns: tuple[str, ...] = ()
    """If it is set, `classes` are the distinct rows of these columns, for a target to read."""
    legend: tuple[str, ...] = ()
    """The dataset's own names for the places in a vector, or for class numbers."""


class Splits(NamedTuple):
    format: str
    train: Split | None
    val: Split | None
    test: Split | None = None
    keys: str = ""
    """Config overrides that describe the detected splits."""
    has_test: bool = False
    """Whether there is a test split beside the validation split, read or not."""


def digest_of(*parts: str | np.ndarray) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            digest.update(part.encode(errors="surrogateescape") + b"\0")
        else:
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()[:32]


def class_order(names: set[str]) -> tuple[str, ...]:
    """Classes in the order of their labels: by value if all are numbers, or else by code point."""
    numbers = all(name.isdecimal() for name in names)
    return tuple(sorted(sorted(names), key=int) if numbers else sorted(names))
