"""Open a dataset: find its splits, choose the one to score, and give them the same classes."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from swinmesh.data import division
from swinmesh.data.formats import builtin, cifar, imagenet
from swinmesh.data.formats.refusals import NoImages, Refusal
from swinmesh.data.formats.splits import find_splits, starting_point
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.entries import Entry, Scan, is_array, is_image
from swinmesh.data.storage.index import LooseFiles, indexed
from swinmesh.data.storage.python_source import MapDataset, PythonSource
from swinmesh.data.storage.source import Source, Split, Splits, View, digest_of, underlying
from swinmesh.data.targets.base import CLASSES, Classes, NoLabels, Target
from swinmesh.data.targets.splits import with_values, without_labels
from swinmesh.runtime.errors import InputFailed, UserError, first_few, needing_memory, suggest

log = logging.getLogger(__name__)

_KEYS = (
    "To say where each split is, set data.train, data.val and data.test; for a list, also "
    "data.train_images, data.path_column, data.label_column and data.encoding."
)


class NoTrainingSplit(UserError):
    """The dataset can only be used for evaluation."""


@dataclass(frozen=True)
class Dataset:
    train: Source | None
    val: Source
    """The images to score."""
    classes: tuple[str, ...]
    """The names of the model's outputs, which for a target of numbers are its columns."""
    format: str
    """A description of the detected format, for logs."""
    fingerprint: str
    """A hash of the file names, labels and sizes. Moving or copying the dataset preserves it."""
    held_out: str | None = None
    """A digest of the validation images, if they were held out of the training split."""
    numbered: bool = False
    """The labels are class indices without names, so they fit any list of classes."""
    test: Source | None = None
    """Set only if it was requested. It is not part of the fingerprint."""
    has_test: bool = False
    keys: str = ""
    """Config overrides that describe the detected splits, to paste into a shell."""
    split: division.SplitName = "val"
    """The split that `val` is. Held-out images count as "val"."""
    copies: tuple[Source, ...] = ()
    """The images that are left out of `val` for being copies of others."""
    test_copies: tuple[Source, ...] = ()
    is_whole: bool = False
    """Whether the dataset has no splits, and `val` is all of it."""
    is_published: bool = False
    """Whether `val` is the split of ImageNet or CIFAR that papers score."""
    target: Target = CLASSES

    @cached_property
    def statistics(self) -> dict[str, list[Any]]:
        assert self.train is not None
        return self.target.statistics(self.train, self.classes)

    @cached_property
    def spot_check(self) -> str:
        """A hash of a few files' bytes, to tell apart datasets with the same file sizes."""
        return digest_of(*(s.spot_check() for s in (self.train, self.val) if s is not None))

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.val, self.test) if source is not None]

    @property
    def copy_count(self) -> int:
        """How many images are left out of the score."""
        return sum(map(len, self.copies))

    def without(self, seen: NDArray[np.bool_]) -> Self:
        """Less the images of `val` that some weights have seen. The fingerprint stays."""
        if not seen.any():
            return self
        copies = *self.copies, division.only(self.val, seen)
        return replace(self, val=division.only(self.val, ~seen), copies=copies)

    def __str__(self) -> str:
        training = "" if self.train is None else f"{len(self.train):,} training and "
        title = {"val": "validation", "test": "test", "train": "scored training"}[self.split]
        words = f"{training}{len(self.val):,} {title} images"
        if isinstance(self.target, Classes):
            words += f" in {len(self.classes):,} classes"
        elif self.classes:
            words += f", labelled by {first_few(self.classes)}"
        if self.copy_count:
            words += f"; {self.copy_count:,} copies of other images count in no score"
        remark = self.target.remark(self.val, self.classes)
        return "; ".join(filter(None, (self.format, words, remark)))


def open_dataset(
    data: DataSettings,
    *,
    seed: int,
    target: Target = CLASSES,
    train: bool = True,
    classes: Sequence[str] | None = None,
    hold_out: bool = True,
    train_data: MapDataset | None = None,
    val_data: MapDataset | None = None,
    scored: str = "val",
    test: bool = False,
) -> Dataset:
    """The dataset that `data` describes. Every rank may call this at once.

    Labels are positions in `classes`, which by default are those of the training split. Without a
    validation split, `val` is the test split or is held out, as `data.holdout_when` says; with
    `train` and `hold_out` both off, an unsplit dataset is scored whole.

    `scored` is the split that is asked for as `val`, and `test` asks for the test split beside it.

    `train_data` replaces the whole of the configured dataset, and `val_data` its validation split.
    Both are map-style datasets of (image, label).
    """
    if data.holdout_when == "always" and scored == "val" and (data.val or val_data is not None):
        raise UserError(
            f"{'data.val' if data.val else 'val_data='} names the validation images, and "
            "data.holdout asks to hold them out of the training split. Leave one of them out."
        )
    if len(data.label_columns) > 1 and isinstance(target, Classes):
        raise UserError(
            "data.label_column has several columns, and a class is in one. Use task=multilabel for "
            "columns of 0 and 1, or task=regress for numbers."
        )
    is_test = data.val == "test" and val_data is None
    if is_test and (data.test or not data.train):  # Otherwise it is also the split's path.
        data, scored = data.model_copy(update={"val": None}), "test"
    if train_data is None and val_data is None:
        needs_train = train or classes is None or (hold_out and data.holdout_when != "unsplit")
        # A test split is compared with the validation split, unless it is that, or is named alone.
        is_alone = is_test or (data.names_splits and not (data.train or data.val))
        wanted = {
            "train": needs_train,
            "val": scored == "val" or (needs_train and not is_alone),
            "test": test or scored == "test",
        }
        found = _find(data, target, tuple(split for split in wanted if wanted[split]))
        if scored == "test" and found.test is None:
            _find(data, target, ("test",))  # By itself, a faulty test split raises its own error.
    else:
        found = _from_python(data, target, train, train_data, val_data)
    if isinstance(target, NoLabels):
        found = without_labels(found)
    elif not isinstance(target, Classes):
        found = with_values(found, target, classes, data)
    if train and found.train is None:
        way = "Add train/ with one folder per class, or point data.root at the folder that has it."
        raise NoTrainingSplit(
            f"The dataset has a validation split but no training split. "
            f"{'Set data.train too.' if data.names_splits else f'{way} {_KEYS}'}"
        )
    if scored == "test":
        parts = division.for_test(found, data)
    else:
        parts = division.for_validation(found, data, seed, train or hold_out)

    first = parts.train or parts.scored
    owner = "the model" if classes is not None else "the training split"
    names = tuple(classes) if classes is not None else first.classes
    training = _relabel(parts.train, names, "training", owner) if train and parts.train else None
    val = _relabel(parts.scored, names, "test" if parts.name == "test" else "validation", owner)
    dataset = Dataset(
        training,
        val,
        names,
        "; ".join((found.format, *parts.remarks)),
        digest_of(*names, *(source.digest() for source in (training, val) if source is not None)),
        parts.held_out,
        numbered=classes is None and first.numbered,
        has_test=found.has_test and parts.name != "test",
        keys=found.keys,
        split="test" if is_test and parts.name == "val" and not parts.held_out else parts.name,
        copies=parts.copies,
        is_whole=parts.is_whole,
        is_published=not parts.held_out and division.is_published(parts.scored, data),
        target=target,
    )
    if not (test and found.test and dataset.has_test):
        return dataset
    parts = division.for_test(found, data)
    if parts.name == "train":
        return replace(dataset, test_copies=(parts.scored.source,))
    try:
        tested = _relabel(parts.scored, names, "test", owner)
    except UserError as error:
        log.warning("The test split is not used. %s", error)
        return dataset
    return replace(dataset, test=tested, test_copies=parts.copies)


def _from_python(
    data: DataSettings,
    target: Target,
    train: bool,
    train_data: MapDataset | None,
    val_data: MapDataset | None,
) -> Splits:
    # Imported late because it needs torch, and loader workers import this module.
    from swinmesh.data.formats.python import python_splits

    if train_data is not None or not train:
        return python_splits(data, train_data, val_data, target)
    configured = _find(data, target, ("train", "val"))
    given = python_splits(data, None, val_data, target)
    return Splits(f"{configured.format}; {given.format}", configured.train, given.val)


def _find(data: DataSettings, target: Target, wanted: tuple[str, ...]) -> Splits:
    if data.kind == "python":
        raise UserError(
            "This run's data came from Python, and is not stored with it. Pass it again, as in "
            "swinmesh.train(..., train_data=, val_data=) or swinmesh.evaluate(..., val_data=), or "
            "name files instead: data=folder data.root=DIR."
        )
    if data.kind in ("synthetic", "digits"):
        if key := next(iter(data.location), None):
            raise UserError(
                f"data.{key} is set, but data={data.kind} reads no files. Add data=folder "
                f"(or imagenet, cifar10, cifar100) to read it, or leave data.{key} out."
            )
        return builtin.digits() if data.kind == "digits" else builtin.synthetic(data)
    if data.root or data.names_splits:
        root = Path(os.path.expanduser(data.root or "."))
    elif data.kind in cifar.RELEASES:
        root = cifar.downloaded(data.kind)
    else:
        raise UserError(f"data={data.kind} needs data.root: its folder, archive or list file.")
    try:
        if not root.exists():
            near = suggest(root.name, os.listdir(root.parent)) if root.parent.is_dir() else ""
            raise UserError(
                f"data.root={data.root} does not exist.{near} Set it to the dataset's folder, "
                f"archive or list file.{_download_advice(data)}"
            )
        advice = "It takes about 400 bytes an image, once. Free that much."
        with needing_memory(f"the index of {root}", advice):
            return _in_files(Path(os.path.abspath(root)), data, target, wanted)
    except RecursionError:
        raise UserError(f"data.root={data.root} nests folders or archives too deeply.") from None
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or root}: {error.strerror or error}. "
            "Check data.root, and that you may read all that is under it."
        ) from error


def _in_files(root: Path, data: DataSettings, target: Target, wanted: tuple[str, ...]) -> Splits:
    folder, file = starting_point(root)
    may_be_cifar = file is None and not data.names_splits
    if may_be_cifar and (found := cifar.find_cifar(folder, data.kind, "train" in wanted)):
        return found._replace(has_test=True)
    find = partial(find_splits, given=root, file=file, data=data, wanted=wanted, target=target)
    key = f"{root} {wanted} {data.kind} {data.location | {'root': bool(data.root)}} {type(target)}"
    try:
        return indexed(folder, key, find)
    except UserError as error:
        if isinstance(error, InputFailed) or (isinstance(error, Refusal) and error.is_advised):
            raise
        download = _download_advice(data) if isinstance(error, NoImages) else ""
        raise UserError(f"{error} {_KEYS}{download}") from error


def _download_advice(data: DataSettings) -> str:
    """A wrong data.root never starts a download, or a typo would silently change the dataset."""
    if data.kind not in cifar.RELEASES:
        return ""
    return f" Or leave data.root out, and {cifar.RELEASES[data.kind].url} is downloaded."


def _relabel(split: Split, classes: tuple[str, ...], title: str, owner: str) -> Source:
    if split.classes == classes:
        return split.source
    numbers = tuple(map(str, range(len(classes))))
    foreign = len(split.classes) >= len(classes) and not set(split.classes) <= set(classes)
    if classes == numbers and foreign and _has_positions(split.source):
        # `classes` are bare indices and this split has a name for each, so match by index.
        split = split._replace(classes=tuple(map(str, range(len(split.classes)))))
    by_position = split.numbered or imagenet.is_v2(split.classes, classes)
    if split.numbered and classes != numbers and all(map(str.isdecimal, classes)):
        by_position = _are_positions(split, classes, title)
    names = numbers if by_position else classes
    position = {name: label for label, name in enumerate(names)}
    table = np.array([position.get(name, -1) for name in split.classes], dtype=np.int32)
    labels = table[split.source.labels].astype(np.int32)
    if (labels < 0).any():
        strays = np.flatnonzero(labels < 0)
        unknown = [split.classes[label] for label in np.unique(split.source.labels[strays])]
        raise UserError(
            f"The {title} split has classes that {owner} does not: {first_few(unknown)} (see "
            f"{split.source.name(int(strays[0]))}).{suggest(unknown[0], classes)} Rename or remove "
            f"them; the {len(classes)} known classes are {first_few(classes)}. {_KEYS}"
        )
    return View(split.source, labels)


def _are_positions(split: Split, classes: tuple[str, ...], title: str) -> bool:
    """For numeric labels beside classes that are named by other numbers than their positions."""
    labels = [split.classes[label] for label in np.unique(split.source.labels)]
    fit_names, fit_positions = set(labels) <= set(classes), max(map(int, labels)) < len(classes)
    if fit_names and fit_positions and any(classes[int(label)] != label for label in labels):
        odd = next(label for label in labels if classes[int(label)] != label)
        raise UserError(
            f"The {title} split's label {odd} may be the class named {odd}, or the one at that "
            f"position, {classes[int(odd)]}. Give its labels as the classes' names: in class "
            "folders, or from Python as text."
        )
    return not fit_names


def _has_positions(source: Source) -> bool:
    """Whether this is a Python dataset whose items give their class's position."""
    source, _ = underlying(source)
    return isinstance(source, PythonSource) and source.values == tuple(range(len(source.values)))


def image_files(path: Path) -> Source:
    """One file, or the images under a folder. Their names start with `path` as it is given."""
    path = Path(os.path.expanduser(path))
    try:
        if not path.is_dir():
            return LooseFiles([Entry("", str(path), path.stat().st_size)])
        files = [e._replace(container=str(path)) for e in Scan(path).entries(path)]
        found = [e for e in files if is_image(e.name)] or [e for e in files if is_array(e.name)]
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. Give an image file or a folder."
        ) from error
    if not found:
        raise UserError(
            f"There are no images under {path}. Give an image file or a folder of them."
        )
    return LooseFiles(found)
