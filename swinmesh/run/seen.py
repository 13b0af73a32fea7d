"""The images that weights have trained on, so that no score of theirs counts them.

A run records a mark of each of its training images, and takes over those of the weights that it
learns from. Its checkpoints and exports carry them as `trained_on`.
"""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swinmesh.data import division
from swinmesh.data.dataset import Dataset
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage import copies
from swinmesh.runtime.errors import UserError
from swinmesh.swin.weights.sources import Weights

Mask = NDArray[np.bool_]

MOST_MARKS = 10**6
"""Of 8 bytes each. A larger training split is not recorded."""
UNSEEN_ADVICE = "Put images that it has not seen in val/CLASS/, and the others in train/CLASS/."


def holdout_keys(held_out: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `data` that hold out the same images as the run of this record did."""
    return {
        "holdout": held_out["share"],
        "holdout_seed": held_out["seed"],
        "holdout_when": held_out.get("when", "no_val"),
        "copies": held_out.get("copies", "keep"),
    }


def mask(dataset: Dataset, rows: list[int]) -> Mask:
    return np.isin(np.arange(len(dataset.val)), rows)


def record(dataset: Dataset, data: DataSettings, earlier: Iterable[str | None]) -> str | None:
    """`trained_on` for a run on this dataset, with the `earlier` records that it takes over."""
    assert dataset.train is not None
    if data.copies == "keep" or len(dataset.train) > MOST_MARKS:
        return None
    own = [] if data.kind == "synthetic" else [copies.marks(dataset.train)]
    every = np.concatenate([_marks(""), *own, *map(_marks, filter(None, earlier))])
    return base64.b64encode(np.unique(every[every != 0]).astype("<i8").data).decode()


def in_record(trained_on: str, dataset: Dataset, data: DataSettings) -> Mask:
    """Which images of `dataset.val` to leave out. A split that is kept as published loses none."""
    is_kept = dataset.is_published or (data.copies == "keep" and not dataset.held_out)
    if is_kept or not trained_on:
        return mask(dataset, [])
    return np.isin(copies.marks(dataset.val), _marks(trained_on))


def saw_no_labels(weights: Weights) -> bool:
    """Of any image in their record."""
    return weights.metadata.problem == "simmim" and not weights.metadata.from_labels


def by(weights: Weights, dataset: Dataset, data: DataSettings) -> Mask | None:
    """Which images of `dataset.val` the weights have trained on; None if nothing says."""
    stated = weights.metadata
    if stated.trained_on is not None:
        return in_record(stated.trained_on, dataset, data)
    if stated.held_out and stated.held_out["digest"] == dataset.held_out:
        # That run may have kept copies on both sides.
        return division.repeats(dataset.val, [dataset.train] if dataset.train else [], data)
    return None


def by_source(weights: Weights, dataset: Dataset, data: DataSettings) -> Mask:
    """For weights that a run learns from. Raises UserError if its score may be too high."""
    if (seen := by(weights, dataset, data)) is not None:
        return seen
    stated = weights.metadata
    is_synthetic = stated.config and stated.config["data"]["kind"] == "synthetic"
    shares_classes = set(dataset.classes) & set(stated.classes or ())
    is_related = stated.settings and (shares_classes or stated.problem == "simmim")
    if dataset.held_out and is_related and not (is_synthetic or data.unseen):
        what = "these classes" if shares_classes else "unlabelled images"
        raise UserError(
            f"{weights.source} has trained on {what}, and does not record on which images, "
            "so those held out now may be among them. If it saw none of this dataset, set "
            f"data.unseen=true. Otherwise: {UNSEEN_ADVICE}"
        )
    return mask(dataset, [])


def _marks(trained_on: str) -> NDArray[np.int64]:
    return np.frombuffer(base64.b64decode(trained_on), "<i8")
