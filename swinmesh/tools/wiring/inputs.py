"""What a run starts from: its dataset, its initial weights, and the keys that follow from them."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swinmesh.checkpoint_format import Checkpoint, saved
from swinmesh.configs.compose import recipe_of
from swinmesh.configs.schema import Config
from swinmesh.data.dataset import Dataset, open_dataset
from swinmesh.data.loading.pixel_checks import check_pixels
from swinmesh.errors import UserError
from swinmesh.parallel.world import World
from swinmesh.swin.weights.sources import Weights, open_weights
from swinmesh.tools.wiring import defaults, seen
from swinmesh.tools.wiring.objects import Objects


class Inputs(NamedTuple):
    config: Config
    dataset: Dataset
    weights: Weights | None
    """`model.weights`, unless the run has a checkpoint."""
    record: dict[str, Any]
    """For the checkpoints' `info`: the keys that were `settled`, and the rows of the validation
    split that the initial weights had `seen`."""


def of_run(config: Config, objects: Objects, world: World) -> Inputs:
    """A stored run goes on with the split and the preprocessing that it began with."""
    opened = partial(open_dataset, train_data=objects.train_data, val_data=objects.val_data)
    if info := world.on_main(lambda: _stored_info(Path(config.run.dir))):
        values = defaults.inherited(config, recipe_of(info["config"]), info)
        config = defaults.settle(config, values, "as the run began")
        dataset = opened(config.data, seed=config.seed)
        rows = info.get("seen", []) if info["dataset"] == dataset.fingerprint else []
        if (
            info.get("seen")
            and not rows
            and "dataset" in config.run.accept
            and config.model.weights
        ):
            repeated = seen.by_initial(open_weights(config.model.weights), dataset, config.data)
            rows = np.flatnonzero(repeated).tolist()
        record = {"settled": info.get("settled", [f"data.{key}" for key in values]), "seen": rows}
        return Inputs(config, dataset.without(seen.mask(dataset, rows)), None, record)

    record = {"settled": defaults.unset(config), "seen": []}
    dataset, weights = opened(config.data, seed=config.seed), None
    if len(dataset.classes) < 2:
        raise UserError(
            f"All images are of one class, {dataset.classes[0]}, so any model would score 100 %. "
            "Point data.root at the folder that holds the class folders, or give the labels."
        )
    check_pixels(dataset.sources, config.data)
    if config.model.weights and objects.module is None:
        weights = open_weights(config.model.weights)
        held_out = weights.metadata.held_out
        if held_out and dataset.held_out not in (None, held_out["digest"]):
            keys = seen.holdout_keys(held_out)
            with suppress(UserError):  # It is another dataset.
                again = opened(config.with_data(keys).data, seed=config.seed)
                if again.held_out == held_out["digest"]:
                    same = {key: keys[key] for key in ("holdout", "holdout_seed")}
                    config = defaults.settle(config, same, f"to hold out what {weights.source} did")
                    dataset = opened(config.data, seed=config.seed)
        repeated = seen.by_initial(weights, dataset, config.data)
        dataset, record["seen"] = dataset.without(repeated), np.flatnonzero(repeated).tolist()
    return Inputs(defaults.preprocessing(config, dataset, weights), dataset, weights, record)


def _stored_info(folder: Path) -> dict[str, Any] | None:
    for checkpoint in reversed(saved(folder)):
        with suppress(OSError, ValueError, KeyError, TypeError):  # The resume deals with damage.
            return Checkpoint(checkpoint).info
    return None
