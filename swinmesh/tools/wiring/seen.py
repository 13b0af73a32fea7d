"""The images that the weights of an earlier run have trained on, so that no score counts them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swinmesh.checkpoint_format import Checkpoint
from swinmesh.configs.compose import recipe_of
from swinmesh.data import division
from swinmesh.data.dataset import Dataset, open_dataset
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.source import Source
from swinmesh.errors import InputFailed, UserError
from swinmesh.swin.weights.sources import Weights

Mask = NDArray[np.bool_]

_GENERATED = "synthetic", "digits"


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


def by(weights: Weights, dataset: Dataset, data: DataSettings) -> Mask | None:
    """Which images of `dataset.val` the weights have trained on; None if nothing says."""
    if dataset.is_published or data.copies == "keep":
        return mask(dataset, [])
    held_out = weights.metadata.held_out
    if held_out and held_out["digest"] == dataset.held_out:
        seen = mask(dataset, held_out.get("seen", []))
        if holdout_keys(held_out)["copies"] == "keep" and dataset.train is not None:
            seen |= division.repeats(dataset.val, [dataset.train], data)
        return seen
    if (trained_on := _trained_on(weights, data)) is None:
        return None
    return division.repeats(dataset.val, trained_on, data)


def by_initial(weights: Weights, dataset: Dataset, data: DataSettings) -> Mask:
    """For fine-tuning. Raises UserError if that leaves no score, or one that may be too high."""
    seen, stated = by(weights, dataset, data), weights.metadata
    if seen is None:
        kind = stated.config and stated.config["data"]["kind"]
        is_related = stated.settings and set(dataset.classes) & set(stated.classes or ())
        if dataset.held_out and is_related and kind not in _GENERATED and not data.unseen:
            raise UserError(
                f"{weights.source} has trained on these classes, and its images are not at hand to "
                "compare, so those held out now may be among them. If it saw none of this dataset, "
                "set data.unseen=true. Otherwise put images that it has not seen in val/."
            )
        return mask(dataset, [])
    if seen.all() and dataset.split != "train":
        raise UserError(
            f"{weights.source} has trained on all {len(seen):,} images that this run would be "
            "scored on. Put images that it has not seen in val/."
        )
    return seen & ~seen.all()


def _trained_on(weights: Weights, data: DataSettings) -> list[Source] | None:
    """That takes the dataset of the weights' run, as it was."""
    if (stored := weights.metadata.config) is None:
        return None
    config, info = recipe_of(stored), Checkpoint.open(Path(weights.source)).info
    if not config.data.location and (config.data.kind != data.kind or data.location):
        return None  # It would have to be downloaded, or came from Python.
    config = config.with_data({"copies": stored["data"].get("copies", "keep")})
    if held_out := weights.metadata.held_out:
        config = config.with_data(holdout_keys(held_out))
    try:
        dataset = open_dataset(config.data, seed=config.seed)
    except InputFailed:
        raise
    except UserError:
        return None
    if dataset.train is None or (dataset.fingerprint, dataset.spot_check) != (
        info["dataset"],
        info.get("spot_check", dataset.spot_check),
    ):
        return None
    # Its own initial weights had trained on these.
    earlier = info.get("seen")
    return [
        dataset.train,
        *([division.only(dataset.val, mask(dataset, earlier))] if earlier else []),
    ]
