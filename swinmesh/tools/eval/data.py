"""Which images `eval` scores, and which row of the head each of their classes is."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from swinmesh.data.dataset import Dataset, open_dataset
from swinmesh.data.formats.imagenet import is_v2
from swinmesh.data.storage.python_source import MapDataset
from swinmesh.data.storage.source import View
from swinmesh.errors import UserError, first_few
from swinmesh.swin.weights.class_names import imagenet
from swinmesh.text import shell
from swinmesh.tools.wiring.pretrained import Restored

log = logging.getLogger(__name__)


def is_imagenet_1k(restored: Restored, val_data: MapDataset | None) -> bool:
    """For a 22k head: whether the data has no wnid beyond ImageNet-1k's."""
    config = restored.config
    if config.data.kind == "imagenet":
        return True
    found = open_dataset(
        config.data,
        seed=config.seed,
        train=False,
        hold_out=False,
        val_data=val_data,
        scored=config.eval.split,
    ).classes
    # 1,000 numeric class names are taken as indices into the 1k head.
    return set(found) <= set(imagenet()) or (len(found) == 1000 and all(map(str.isdecimal, found)))


def open_validation(
    restored: Restored, hold_out: bool, val_data: MapDataset | None = None
) -> Dataset:
    """The validation split, labelled with rows of the head."""
    config, names, held_out = (
        restored.config,
        restored.classes.names,
        restored.weights.metadata.held_out,
    )
    if val_data is not None and config.eval.split == "test":
        raise UserError("val_data= is what is scored, so eval.split=test would be ignored.")
    # An unsplit dataset is a test set, unless the weights' run trained on one.
    hold_out |= held_out is not None or config.data.kind == "digits"
    hold_out &= not config.eval.every_image
    opened = partial(
        open_dataset,
        config.data,
        seed=config.seed,
        train=False,
        hold_out=hold_out,
        val_data=val_data,
        scored=config.eval.split,
    )
    whole_imagenet = config.data.kind == "imagenet" and len(names) == 1000 and names == imagenet()
    # Naming ImageNet's classes spares a scan of the training split.
    named = whole_imagenet and not config.eval.by_position
    dataset = opened(classes=names if named else None)
    if held_out and dataset.held_out not in (None, held_out["digest"]):
        raise UserError(
            f"{restored.weights.source} trained on a dataset with no validation split, less a "
            "held-out part. These files, seed or data.holdout are not that run's, so a part held "
            "out now could have images that it trained on. If it saw none of these images, set "
            "eval.every_image=true; otherwise put unseen ones in val/."
        )
    if val_data is not None and dataset.numbered and len(dataset.classes) <= len(names):
        dataset = replace(dataset, classes=names)  # Integer labels are rows of the head.
    elif not named:
        dataset = _matched(dataset, restored)
    if (present := len(np.unique(dataset.val.labels))) < len(names):
        share = f"The data has {present} of the {len(names)} classes"
        if config.eval.restrict_classes:
            log.info(f"{share}, and only those compete.")
        elif re.search(r"(?i)imagenet[-_]?[ar]\b", " ".join(config.data.location.values())):
            log.warning(f"{share}. Its published scores are with eval.restrict_classes=true.")
        else:
            log.info(f"{share}; all of them compete, unless eval.restrict_classes=true.")
    return dataset


def _with_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    rows = {name: row for row, name in enumerate(classes)}
    labels = np.array([rows[name] for name in dataset.classes], np.int32)[dataset.val.labels]
    return replace(dataset, val=View(dataset.val, labels), classes=tuple(classes))


def _natural(name: str) -> list[int | str]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _matched(dataset: Dataset, restored: Restored) -> Dataset:
    config, held, by_position = restored.config, restored.classes, restored.config.eval.by_position
    found, rows = dataset.classes, set(held.names)
    same_count, strays = len(found) == len(held.names), [n for n in found if n not in rows]
    # Numeric names may be bare indices, so a subset of them need not mean the same classes.
    numbers = [all(map(str.isdecimal, names)) for names in (found, held.names)]
    unnamed_head = numbers[1] and not held.stated
    if not (by_position or unnamed_head or strays) and (same_count or not any(numbers)):
        return _with_classes(dataset, held.names)

    source = restored.weights.source
    if not same_count:
        raise UserError(
            f"{source} has {len(held.names)} classes ({first_few(held.names, 3)}), but the data "
            f"has {len(found)} ({first_few(strays or found, 3)}). Score it on its own classes, or "
            "fine-tune it first: swinmesh train experiment=finetune_folder "
            f"model={shell(config.model.name)} model.weights={shell(source)} data.root=..."
        )
    unrelated = unnamed_head or (len(strays) == len(found) and (any(numbers) or not held.stated))
    if not by_position and not unrelated:
        raise UserError(
            f"The data has classes that {source} does not: {first_few(strays)}; it knows "
            f"{first_few(held.names)}. Rename the folders, or if they are its classes in the same "
            "order, set eval.by_position=true."
        )
    orders = {"text": sorted(found), "natural": sorted(found, key=_natural)}
    are_rows = is_v2(found, held.names)
    if config.eval.class_order:
        if are_rows and config.eval.class_order == "text":
            log.warning("ImageNet-V2's folders are rows of the head: leave eval.class_order out.")
        dataset = _with_classes(dataset, orders[config.eval.class_order])
    elif not (held.stated or are_rows) and orders["text"] != orders["natural"]:
        log.warning(
            f"{source} does not name its classes, and libraries order these names differently. "
            "Set eval.class_order=text if it was trained with torchvision's ImageFolder or the "
            "official repo, or eval.class_order=natural if with timm."
        )
    log.info(
        f"Taking the head's rows to be the data's classes, in order: {first_few(dataset.classes)}."
    )
    return dataset
