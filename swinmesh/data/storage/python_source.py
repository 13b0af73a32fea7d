"""A source that reads the (image, label) items of a user's map-style dataset."""

import json
import operator
import os
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

from swinmesh.data.decoding.arrays import checked_image
from swinmesh.data.decoding.bands import as_stored
from swinmesh.data.decoding.decode import as_pixels
from swinmesh.data.decoding.raster import AmbiguousImage, Pixels
from swinmesh.data.files import patiently, read_file
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.source import Integers, Source
from swinmesh.runtime import heartbeat
from swinmesh.runtime.errors import InputFailed, UserError
from swinmesh.runtime.text import as_unicode

Label = int | str


class MapDataset(Protocol):
    """Anything that has a length and gives (image, label) by position, a list included."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class _NoPair(NamedTuple):
    """In place of the label of an item that is no pair, which only a task without labels takes."""

    kind: str


class Item(NamedTuple):
    image: Any
    """A file's bytes or path, or an image that is not yet checked."""
    label: Any
    name: str

    def given_label(self) -> Any:
        if isinstance(self.label, _NoPair):
            raise UserError(
                f"{self.name} is of type {self.label.kind}. Make each item a pair (image, label). "
                "For two arrays, pass list(zip(images, labels))."
            )
        return self.label

    def checked(self, data: DataSettings) -> Image.Image | np.ndarray | bytes | Path:
        is_file = isinstance(self.image, bytes | Path)
        return self.image if is_file else checked_image(self.image, self.name, data.band_axis)

    def content(self, data: DataSettings) -> bytes | Pixels:
        """Raises OSError or BadImage if the image is damaged."""
        if isinstance(image := self.checked(data), bytes | Path):
            return read_file(image) if isinstance(image, Path) else image
        try:
            return as_stored(image, data) if data.is_bands else as_pixels(image, data)
        except AmbiguousImage as error:
            raise error.named(self.name) from None


def as_label(value: Any) -> Label | None:
    """A label as a plain int or str, and None for anything that is not one."""
    if hasattr(value, "item") and all(side == 1 for side in getattr(value, "shape", ())):
        value = value.item()
    if isinstance(value, str):
        return value
    try:
        return int(operator.index(value))
    except TypeError:
        return None


def class_of(item: Item) -> Label:
    if (label := as_label(item.given_label())) is None:
        raise UserError(
            f"{item.name} has the label {' '.join(repr(item.label).split())[:60]}. Return (image, "
            "label) with one int or one class name as the label. For floats, use task=regress, and "
            "for a list of classes or a vector of 0 and 1, task=multilabel."
        )
    return label


def as_cell(value: Any) -> str:
    """Any label, as a list's cell would hold it."""

    def plain(x: Any) -> Any:
        if isinstance(x, Set):
            return sorted(map(str, x))
        return x.tolist() if hasattr(x, "tolist") else str(x)

    text = "" if value is None else json.dumps(value, default=plain, ensure_ascii=False)
    return json.loads(text) if text.startswith('"') else text


def cell_of(item: Item) -> str:
    return as_cell(item.given_label())


def ignored_label(item: Item) -> int:
    return 0


def read_item(dataset: MapDataset, title: str, index: int) -> Item:
    """One item. `title` is the dataset's name in messages."""
    name = f"{title}[{index}]"
    heartbeat.reading(name)
    try:
        item = patiently(lambda: dataset[index], lambda: name)
    except (MemoryError, InputFailed):
        raise
    except Exception as error:
        advice = ""
        if isinstance(error, OSError):
            advice = " If it returns a file's path or bytes instead, data.bad_files applies."
        raise UserError(
            f"{name} raised {type(error).__name__}: {error}. Mend the dataset's __getitem__, or "
            f"what it reads.{advice}"
        ) from error
    parts = item if isinstance(item, tuple | list) else [item]
    image, label = parts if len(parts) == 2 else (parts[0] if len(parts) == 1 else item, None)
    if len(parts) != 2:
        length = f" of length {len(item)}" if parts is item else ""
        label = _NoPair(type(item).__name__ + length)
    if isinstance(image, bytes | bytearray | memoryview):
        image = bytes(image)
    elif isinstance(image, str | os.PathLike):
        image = Path(os.path.expanduser(os.fsdecode(image)))
    return Item(image, label, name)


@dataclass(eq=False)
class PythonSource(Source):
    """A user's dataset. Labels are collected up front, and checked as each item is read."""

    dataset: MapDataset
    title: str
    data: DataSettings
    labels: Integers
    values: tuple[Label, ...]
    """For each class, the label that the dataset's items give."""
    encoded: bool
    """Whether the first item is a file's bytes or path. Other items may differ."""
    has_paths: bool
    """Whether the first item is a path. Such items are cheap to read, and named by their paths."""
    content_digest: str
    label_of: Callable[[Item], Label]

    def name(self, index: int) -> str:
        if self.has_paths:
            image = read_item(self.dataset, self.title, index).image
            if isinstance(image, Path):
                return as_unicode(str(image))
        return f"{self.title}[{index}]"

    def read(self, index: int) -> bytes | Pixels:
        item = read_item(self.dataset, self.title, index)
        if (label := self.label_of(item)) != (expected := self.values[self.labels[index]]):
            raise UserError(
                f"{self.title}[{index}] has the label {label!r}, but {expected!r} was found "
                "for it at the start. An item must always have the same label. If the dataset has "
                ".targets or .labels, make them agree with its items, or remove them."
            )
        return item.content(self.data)

    def digest(self) -> str:
        return self.content_digest
