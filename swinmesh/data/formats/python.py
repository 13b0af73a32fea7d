"""Datasets that come from Python: any map-style dataset of (image, label).

Their labels and class names are found without reading every image, if that is possible.
"""

import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich.progress import MofNCompleteColumn
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from swinmesh.data.decoding.decode import BadImage
from swinmesh.data.loading.pixel_checks import with_reading
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.index import MOST_CLASSES
from swinmesh.data.storage.python_source import (
    Item,
    Label,
    MapDataset,
    PythonSource,
    as_cell,
    as_label,
    cell_of,
    class_of,
    ignored_label,
    read_item,
)
from swinmesh.data.storage.source import Split, Splits, class_order, digest_of
from swinmesh.data.targets.base import Classes, NoLabels, Target
from swinmesh.runtime import ranks
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.randomness import global_seed
from swinmesh.runtime.terminal import progress

log = logging.getLogger(__name__)

_PROBES = 32
_CHECKED_CLASSES = 32


def python_splits(
    data: DataSettings, train_data: MapDataset | None, val_data: MapDataset | None, target: Target
) -> Splits:
    both = {"train_data": train_data, "val_data": val_data}
    given = {title: dataset for title, dataset in both.items() if dataset is not None}
    splits, random_splits = {}, []
    for title, dataset in given.items():
        splits[title], is_random = _open(dataset, title, data, target)
        if is_random:
            random_splits.append(title)
    if random_splits and ranks.rank() == 0:
        log.warning(
            "An item of %s differs from one reading to the next, so the seed does not decide this "
            "run, and a resume will not be exact. Take random transforms out of the dataset, and "
            "pass them as transform=f (or augment.transform): f(image, rng) gets a keyed "
            "generator.",
            " and of ".join(random_splits),
        )
    found = " and ".join(f"{title} ({type(dataset).__name__})" for title, dataset in given.items())
    return Splits(f"{found} from Python", splits.get("train_data"), splits.get("val_data"))


def _open(
    dataset: MapDataset, title: str, data: DataSettings, target: Target
) -> tuple[Split, bool]:
    """The split, and whether its images are random."""
    _check_kind(dataset, title)
    # In a small dataset the probes repeat, so a random transform is as likely to be detected.
    probes = np.linspace(0, len(dataset) - 1, _PROBES).round().astype(int).tolist()
    by_class = isinstance(target, Classes)
    label_of: Callable[[Item], Label] = class_of if by_class else cell_of
    with global_seed(0):
        item = read_item(dataset, title, 0)
        if isinstance(target, NoLabels):
            labels, label_of = Labels(np.zeros(len(dataset), np.int32), (0,), None), ignored_label
        else:
            item.given_label()
            item.checked(data)  # Ahead of the labels, since the two may be swapped.
            labels = (_find_labels if by_class else _find_cells)(dataset, title, probes)
    source = PythonSource(
        dataset,
        title,
        data,
        labels.positions,
        labels.values,
        encoded=isinstance(item.image, bytes | Path),
        has_paths=isinstance(item.image, Path),
        content_digest="",
        label_of=label_of,
    )
    data = with_reading(source, data)
    first, second = (_content_digest(dataset, title, data, probes, seed) for seed in (1, 2))
    # Random images stay out of the digest, or the run could never resume.
    # Cells count once a target has read them.
    positions = labels.positions if by_class else ""
    digest = digest_of("python", positions, first if first == second else "random")
    source = replace(source, data=data, content_digest=digest)
    texts = tuple(map(str, labels.values))
    if by_class:
        return Split(source, labels.names or texts, numbered=labels.names is None), first != second
    return Split(source, texts, columns=("0",), legend=labels.names or ()), first != second


def _check_kind(dataset: MapDataset, title: str) -> None:
    if isinstance(dataset, str | bytes | os.PathLike):
        raise UserError(
            f"{title} is a path, not a dataset. To read it, leave {title} out and pass the "
            f"overrides data=folder data.root={os.fsdecode(dataset)}."
        )
    indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexed or isinstance(dataset, IterableDataset | type):
        raise UserError(
            f"{title} is of type {type(dataset).__name__}, not a map-style dataset. Pass an object "
            "with __len__ and __getitem__, such as a DataLoader's .dataset or a list of "
            "(image, label)."
        )
    if not len(dataset):
        raise UserError(f"{title} is empty. Check where it looks for its images.")


def _content_digest(
    dataset: MapDataset, title: str, data: DataSettings, probes: Sequence[int], seed: int
) -> str:
    parts = []
    with global_seed(seed):
        for index in probes:
            try:
                content = read_item(dataset, title, index).content(data)
            except (OSError, BadImage):
                parts.append("damaged")
                continue
            array = np.frombuffer(content, np.uint8) if isinstance(content, bytes) else content
            parts.append(digest_of(str(array.shape), array))
    return digest_of(*parts)


class Labels(NamedTuple):
    positions: NDArray[np.int32]
    """Each item's class."""
    values: tuple[Label, ...]
    """For each class, the label that its items give."""
    names: tuple[str, ...] | None
    """None if the labels are positions and nothing names them."""


def _find_labels(dataset: MapDataset, title: str, probes: Sequence[int]) -> Labels:
    """Use the dataset's `.targets` or `.labels` if a sample of items agrees, or else read all."""
    labels = _declared(dataset, transformed=True)
    labels = _checked(dataset, title, labels, probes, class_of)
    kind = type(labels[0])
    if (other := next((n for n, x in enumerate(labels) if type(x) is not kind), None)) is not None:
        raise UserError(
            f"{title}[0] has the label {labels[0]!r}, and {title}[{other}] has {labels[other]!r}. "
            "Give all labels as ints, or all as class names."
        )
    classes = _classes(dataset, title, labels)
    values = _values(labels, classes)
    position = {value: number for number, value in enumerate(values)}
    positions = np.array([position.get(label, -1) for label in labels], dtype=np.int32)
    if (positions < 0).any():
        stray = int(positions.argmin())
        if classes is None:
            advice = f"An int label is a class's position, from 0 and below {MOST_CLASSES:,}."
            advice += " Leave unlabelled items out, and return ids as str."
        else:
            advice = f"Its .classes has {len(classes)} entries ({first_few(classes)}). Return one"
            advice += " of them or its position from 0, or mend .classes."
        raise UserError(f"{title}[{stray}] has the label {labels[stray]!r}. {advice}")
    if classes is None and kind is int:
        return Labels(positions, values, None)
    return Labels(positions, values, _distinct_names(classes or values))


def _find_cells(dataset: MapDataset, title: str, probes: Sequence[int]) -> Labels:
    """Likewise, for a target other than a class. The `names` are the dataset's `.classes`."""
    cells = _checked(dataset, title, _declared(dataset, True, as_cell), probes, cell_of)
    place = {cell: number for number, cell in enumerate(dict.fromkeys(cells))}
    if len(found := [names for names in _class_lists(dataset) if names]) > 1:
        raise UserError(f"The parts of {title} have different .classes. Give them the same.")
    positions = np.array([place[cell] for cell in cells], np.int32)
    return Labels(positions, tuple(place), _distinct_names(found[0]) if found else None)


def _as_class(stored: Any) -> Label | None:
    """A column of shape [n, 1] has become lists of one."""
    return as_label(stored[0] if isinstance(stored, list) and len(stored) == 1 else stored)


def _declared(
    dataset: Any, transformed: bool, convert: Callable[[Any], Label | None] = _as_class
) -> list[Label] | None:
    """Each item's label by `.targets` or `.labels`, with or without `.target_transform`."""
    for attribute in ("targets", "labels"):
        try:
            stored = getattr(dataset, attribute)
            stored = stored.tolist() if hasattr(stored, "tolist") else list(stored)
            if transformed and (change := getattr(dataset, "target_transform", None)):
                stored = map(change, stored)
            labels: list[Any] = list(map(convert, stored))
        except Exception:  # The attribute is absent or means something else, so the items decide.
            continue
        if len(labels) == len(dataset) and None not in labels:
            return labels
    if isinstance(dataset, Subset) and (whole := _declared(dataset.dataset, transformed, convert)):
        rows = [int(row) for row in dataset.indices]
        fits = len(rows) == len(dataset) and all(-len(whole) <= row < len(whole) for row in rows)
        return [whole[row] for row in rows] if fits else None
    if isinstance(dataset, ConcatDataset):
        parts = [_declared(part, transformed, convert) or [] for part in dataset.datasets]
        if sum(map(len, parts)) == len(dataset):
            return [label for part in parts for label in part]
    return None


def _checked(
    dataset: MapDataset,
    title: str,
    declared: list[Label] | None,
    probes: Sequence[int],
    label_of: Callable[[Item], Label],
) -> list[Label]:
    """The `declared` labels if a sample of the items has them, or else every item's own."""

    def label(index: int) -> Label:
        return label_of(read_item(dataset, title, index))

    if declared:
        # An even spread of items would miss the small classes.
        example = {own: index for index, own in enumerate(declared)}
        rarest = Counter(declared).most_common()[-_CHECKED_CLASSES:]
        checked = sorted({*probes, *(example[own] for own, _ in rarest)})
        if all(label(index) == declared[index] for index in checked):
            return declared
    log.info("Reading all of %s for its labels. A .targets list that matches spares this.", title)
    with progress(MofNCompleteColumn()) as bar:
        return list(map(label, bar.track(range(len(dataset)), description=f"Reading {title}")))


def _class_lists(dataset: Any) -> set[tuple[Label, ...] | None]:
    """The different `.classes` of a dataset's parts, with None for a part that has none."""
    classes: Any = getattr(dataset, "classes", None)
    classes = classes.tolist() if hasattr(classes, "tolist") else classes
    if isinstance(classes, list | tuple) and classes:
        return {tuple(map(_class_entry, classes))}
    if isinstance(dataset, Subset):
        return _class_lists(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return set().union(*map(_class_lists, dataset.datasets))
    return {None}


def _class_entry(entry: Any) -> Label:
    if isinstance(entry, list | tuple):  # torchvision's ImageNet lists each class's synonyms.
        return ", ".join(map(str, entry))
    label = as_label(entry)
    return str(entry) if label is None else label


def _classes(dataset: MapDataset, title: str, labels: list[Label]) -> tuple[Label, ...] | None:
    """The dataset's `.classes`, unless there is reason to doubt that they name these labels."""
    found = [classes for classes in _class_lists(dataset) if classes is not None]
    if isinstance(labels[0], str) or not found:
        return found[0] if len(found) == 1 else None
    positions = range(max(map(len, found)))
    if stored := _declared(dataset, transformed=False):
        relabelled = stored != labels and set(stored) <= set(positions)
    else:
        relabelled = _moves_labels(dataset, positions)
    if relabelled:
        if ranks.rank() == 0:
            log.info(
                "%s changes its labels as it is read, so its .classes are not used, and the "
                "classes are numbered. To name them, return names as labels.",
                title,
            )
        return None
    if len(found) > 1:
        first, second = sorted(map(first_few, found))[:2]
        raise UserError(
            f"The parts of {title} have different .classes ({first}; and {second}), so one label "
            "would stand for two classes. Give the parts the same classes, or return class names "
            "as labels."
        )
    return found[0]


def _moves_labels(dataset: Any, positions: range) -> bool:
    """Whether a `.target_transform` turns any of these labels into another."""
    if isinstance(dataset, Subset):
        return _moves_labels(dataset.dataset, positions)
    if isinstance(dataset, ConcatDataset):
        return any(_moves_labels(part, positions) for part in dataset.datasets)
    if not (change := getattr(dataset, "target_transform", None)):
        return False
    try:
        return any(as_label(change(position)) != position for position in positions)
    except Exception:  # It takes something other than positions, so `.classes` names its results.
        return False


def _values(labels: list[Label], classes: tuple[Label, ...] | None) -> tuple[Label, ...]:
    """The label that stands for each class."""
    present: set[Any] = set(labels)
    if isinstance(labels[0], str):
        return tuple(map(str, classes)) if classes else class_order(present)
    if classes is None:
        return tuple(range(min(max(present) + 1, MOST_CLASSES)))
    # A `.classes` such as np.unique(labels) lists the labels themselves.
    return classes if present <= set(classes) else tuple(range(len(classes)))


def _distinct_names(classes: tuple[Label, ...]) -> tuple[str, ...]:
    """Classes are matched by name, so a name that two of them share gets each one's position."""
    counts = Counter(map(str, classes))
    return tuple(
        name if counts[name] == 1 else f"{name} ({position})"
        for position, name in enumerate(map(str, classes))
    )
