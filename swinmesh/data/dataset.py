"""Open a dataset: find its splits, and give them the same classes."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from swinmesh import randomness
from swinmesh.data.formats import builtin, cifar, imagenet
from swinmesh.data.formats.refusals import NoImages
from swinmesh.data.formats.splits import find_splits, starting_point
from swinmesh.data.loading.pixel_checks import check_pixels
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.entries import Entry, Scan, is_image, read_entry
from swinmesh.data.storage.index import indexed
from swinmesh.data.storage.python_source import MapDataset, PythonSource
from swinmesh.data.storage.source import Source, Split, Splits, View, digest_of
from swinmesh.errors import InputFailed, UserError, first_few, needing_memory, suggest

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
    classes: tuple[str, ...]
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

    @cached_property
    def spot_check(self) -> str:
        """A hash of a few files' bytes, to tell apart datasets with the same file sizes."""
        return digest_of(*(s.spot_check() for s in (self.train, self.val) if s is not None))

    def __str__(self) -> str:
        training = "" if self.train is None else f"{len(self.train):,} training and "
        return (
            f"{self.format}; {training}{len(self.val):,} validation images in "
            f"{len(self.classes):,} classes"
        )


def open_dataset(
    data: DataSettings,
    *,
    seed: int,
    train: bool = True,
    classes: Sequence[str] | None = None,
    hold_out: bool = True,
    train_data: MapDataset | None = None,
    val_data: MapDataset | None = None,
    scored: str = "val",
    test: bool = False,
) -> Dataset:
    """The dataset that `data` describes. Every rank may call this at once.

    Labels are positions in `classes`, which by default are those of the training split. If there is
    no validation split, a part is held out; with `train` and `hold_out` both off, all is scored.

    `scored` is the split that becomes `val`, and `test` asks for the test split beside it.

    `train_data` replaces the whole of the configured dataset, and `val_data` its validation split.
    Both are map-style datasets of (image, label).
    """
    if train_data is None and val_data is None:
        wanted = ("train", scored) if train or classes is None else (scored,)
        found = _find(data, (*wanted, "test") if test else wanted)
    else:
        found = _from_python(data, train, train_data, val_data)
    if scored == "val" and found.val is None:
        found = found._replace(val=found.test, test=None, has_test=False)
    format, training, validation = found[:3]
    if scored == "test" and (validation := found.test) is None:
        raise UserError(
            "The dataset has no test split. Name one with data.test, such as data.test=. if "
            "data.root is that split."
        )
    if validation is None and not (train or hold_out):
        training, validation = None, training
        format += "; no validation split, so every image is scored"
    held_out = None
    if validation is None:
        assert training is not None
        training, validation = _hold_out(training, data.holdout, seed)
        held_out = validation.source.digest()
        format += f"; {100 * data.holdout:g} % of each class held out for validation"
    if train and training is None:
        way = "Add train/ with one folder per class, or point data.root at the folder that has it."
        raise NoTrainingSplit(
            f"The dataset has a validation split but no training split. "
            f"{'Set data.train too.' if data.names_splits else f'{way} {_KEYS}'}"
        )
    owner = "the model" if classes is not None else "the training split"
    names = tuple(classes) if classes is not None else (training or validation).classes
    train_source = _relabel(training, names, "training", owner) if train and training else None
    val_source = _relabel(validation, names, "test" if scored == "test" else "validation", owner)
    test_source = None
    if test and found.test:
        try:
            test_source = _relabel(found.test, names, "test", owner)
        except UserError as error:
            log.warning("The test split is not used. %s", error)
    digests = [source.digest() for source in (train_source, val_source) if source is not None]
    numbered = classes is None and (training or validation).numbered
    fingerprint = digest_of(*names, *digests)
    return Dataset(
        train_source,
        val_source,
        names,
        format,
        fingerprint,
        held_out,
        numbered,
        test_source,
        found.has_test,
        found.keys,
    )


def _from_python(
    data: DataSettings, train: bool, train_data: MapDataset | None, val_data: MapDataset | None
) -> Splits:
    # Imported late because it needs torch, and loader workers import this module.
    from swinmesh.data.formats.python import python_splits

    if train_data is not None or not train:
        return python_splits(data, train_data, val_data)
    configured = _find(data, ("train", "val"))
    given = python_splits(data, None, val_data)
    return Splits(f"{configured.format}; {given.format}", configured.train, given.val)


def _find(data: DataSettings, wanted: tuple[str, ...]) -> Splits:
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
            return _in_files(Path(os.path.abspath(root)), data, wanted)
    except RecursionError:
        raise UserError(f"data.root={data.root} nests folders or archives too deeply.") from None
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or root}: {error.strerror or error}. "
            "Check data.root, and that you may read all that is under it."
        ) from error


def _in_files(root: Path, data: DataSettings, wanted: tuple[str, ...]) -> Splits:
    folder, file = starting_point(root)
    may_be_cifar = file is None and not data.names_splits
    if may_be_cifar and (found := cifar.find_cifar(folder, data.kind, "train" in wanted)):
        return found
    find = partial(find_splits, given=root, file=file, data=data, wanted=wanted)
    try:
        found = indexed(
            folder, f"{root} {wanted} {data.kind} {data.location | {'root': bool(data.root)}}", find
        )
    except UserError as error:
        if isinstance(error, InputFailed) or "data.train=" in str(error):
            raise
        download = _download_advice(data) if isinstance(error, NoImages) else ""
        raise UserError(f"{error} {_KEYS}{download}") from error
    check_pixels([split.source for split in found.present()], data)
    return found


def _download_advice(data: DataSettings) -> str:
    """A wrong data.root never starts a download, or a typo would silently change the dataset."""
    if data.kind not in cifar.RELEASES:
        return ""
    return f" Or leave data.root out, and {cifar.RELEASES[data.kind].url} is downloaded."


def _hold_out(split: Split, share: float, seed: int) -> tuple[Split, Split]:
    """Every class with two images or more gives at least one to each side."""
    labels = np.asarray(split.source.labels)
    counts = np.bincount(labels)
    quota = np.minimum(np.maximum(np.rint(counts * share), 1), counts - 1)
    random_keys = randomness.bits(seed, "holdout", np.arange(len(labels))) >> np.uint64(24)
    order = np.argsort(labels.astype(np.uint64) << np.uint64(40) | random_keys, kind="stable")
    held = np.empty(len(labels), dtype=bool)
    held[order] = np.arange(len(labels)) < np.repeat(np.cumsum(counts) - counts + quota, counts)
    if not held.any():
        raise UserError(
            "The dataset has no validation split, and no class has a second image to hold out. "
            "Add val/ with one folder per class (from Python, pass val_data), or more images. "
            + _KEYS
        )
    train, val = (np.flatnonzero(side).astype(np.int32) for side in (~held, held))
    return (
        split._replace(source=View(split.source, labels[train], train)),
        split._replace(source=View(split.source, labels[val], val)),
    )


def _relabel(split: Split, classes: tuple[str, ...], title: str, owner: str) -> Source:
    if split.classes == classes:
        return split.source
    numbers = tuple(map(str, range(len(classes))))
    foreign = len(split.classes) >= len(classes) and not set(split.classes) <= set(classes)
    if classes == numbers and foreign and _has_positions(split.source):
        # `classes` are bare indices and this split has a name for each, so match by index.
        split = split._replace(classes=tuple(map(str, range(len(split.classes)))))
    by_position = split.numbered or imagenet.is_v2(split.classes, classes)
    names = numbers if by_position else classes
    if split.numbered and classes != numbers and all(map(str.isdecimal, classes)):
        log.warning(
            f"The {title} split's labels are taken as positions, so 0 is the class {classes[0]}."
        )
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


def _has_positions(source: Source) -> bool:
    """Whether this is a Python dataset whose items give their class's position."""
    if isinstance(source, View):
        return _has_positions(source.base)
    return isinstance(source, PythonSource) and source.values == tuple(range(len(source.values)))


class _Unlabelled(Source):
    encoded = True

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._workdir = os.getcwd()
        self.labels = np.full(len(entries), -1, dtype=np.int32)

    def name(self, index: int) -> str:
        return self._entries[index].path

    def read(self, index: int) -> bytes:
        entry = self._entries[index]
        if not entry.container:  # It was named by itself, so it may be a pipe.
            return Path(self._workdir, entry.name).read_bytes()
        return read_entry(self._workdir, entry)

    def digest(self) -> str:
        return digest_of(*(f"{entry.name} {entry.length}" for entry in self._entries))


def image_files(path: Path) -> Source:
    """One file, or the images under a folder. Their names start with `path` as it is given."""
    path = Path(os.path.expanduser(path))
    try:
        if not path.is_dir():
            return _Unlabelled([Entry("", str(path), path.stat().st_size)])
        found = [
            e._replace(container=str(path)) for e in Scan(path).entries(path) if is_image(e.name)
        ]
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. Give an image file or a folder."
        ) from error
    if not found:
        raise UserError(
            f"There are no images under {path}. Give an image file or a folder of them."
        )
    return _Unlabelled(found)
