"""What a run starts from: its dataset, its initial weights, and the keys that follow from them.

The user's keys come first, and then the stored run, the weights and the images. A run stores the
values in its config, and the names of the keys that were left to them in its record.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swinmesh.checkpoint.files import is_ours
from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.configs.compose import recipe_of
from swinmesh.configs.schema import SETTLED, SPLIT_RULES, Config
from swinmesh.data.dataset import Dataset, open_dataset
from swinmesh.data.storage.python_source import PythonSource
from swinmesh.data.storage.source import underlying
from swinmesh.data.targets.base import Target
from swinmesh.run import identity, seen
from swinmesh.run.own_code import Objects
from swinmesh.run.preprocessing import check_count, check_images, preprocessing, reading, settle
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.world import World
from swinmesh.swin import edits
from swinmesh.swin.weights.sources import Weights, described, open_weights

Open = Callable[[Config], Dataset]
log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    config: Config
    dataset: Dataset
    weights: Weights | None
    """`model.weights`, unless the run has a checkpoint."""
    record: dict[str, Any]
    """For the checkpoints' `info`: the keys that were `settled`, the rows of the scored split that
    earlier weights had `seen`, all that the run has `trained_on`, and if some is `from_labels`."""
    arithmetic: dict[str, str]
    """What a stored run has used. Empty for a new one."""


def of_run(config: Config, objects: Objects, target: Target, world: World) -> Inputs:
    def opened(config: Config) -> Dataset:
        return open_dataset(
            config.data,
            seed=config.seed,
            target=target,
            train_data=objects.train_data,
            val_data=objects.val_data,
        )

    if info := world.on_main(lambda: identity.newest_info(Path(config.run.dir))):
        return _of_stored_run(config, opened, info)
    return _of_new_run(config, opened, objects)


def _of_stored_run(config: Config, opened: Open, info: dict[str, Any]) -> Inputs:
    """It goes on with the split and the preprocessing that it began with."""
    stored = recipe_of(info["config"])
    if config.data.read_as == "auto":
        config = config.with_data({"read_as": "bands" if stored.data.is_bands else "rgb"})
    # A run that is to be read another way is refused, and its mean would only confuse the reason.
    values = inherited(config, stored, info) if config.data.is_bands == stored.data.is_bands else {}
    config = settle(config, values, "as the run began").fitted()
    dataset, trained_on = opened(config), info.get("trained_on")
    repeated = seen.mask(dataset, info.get("seen", []))
    if info["dataset"] != dataset.fingerprint:
        repeated = seen.mask(dataset, [])
        if trained_on is not None and "dataset" in config.run.accept and not dataset.held_out:
            repeated = _usable(seen.in_record(trained_on, dataset, config.data), dataset, "The run")
            trained_on = seen.record(dataset, config.data, [trained_on])
    record = {
        "settled": info.get("settled", [f"data.{key}" for key in values]),
        "seen": np.flatnonzero(repeated).tolist(),
        "trained_on": trained_on,
        "from_labels": info.get("from_labels"),
    }
    return Inputs(
        config, dataset.without(repeated), None, record, identity.recorded_arithmetic(info)
    )


def _of_new_run(config: Config, opened: Open, objects: Objects) -> Inputs:
    settled, dataset = [key for key in SETTLED if key not in config.given], opened(config)
    assert dataset.train is not None
    dataset.target.check(dataset.train, dataset.classes)
    if objects.module is not None:
        weights, initial = None, edits.find_swin(objects.module)[1].loaded_from
    else:
        weights = initial = open_weights(config.model.weights) if config.model.weights else None
    # A module keeps only the description of its weights, and only ours says what they take.
    config = reading(config, dataset, initial if initial and initial.metadata.settings else weights)
    bases = [underlying(source)[0] for source in dataset.sources]
    ways = {(s.data.read_as, s.data.band_axis) for s in bases if isinstance(s, PythonSource)}
    if ways - {(config.data.read_as, config.data.band_axis)}:
        dataset = opened(config)  # It has converted its images as they alone called for.
    sources = list(filter(None, [initial, _teacher(config, objects)]))
    sources = [s for s in sources if not (config.data.unseen and seen.saw_no_labels(s))]
    for source in sources:
        config, dataset = _with_holdout_of(source, config, dataset, opened)
    repeated = seen.mask(dataset, [])
    for source in sources:
        repeated |= seen.by_source(source, dataset, config.data)
    who = first_few(source.source for source in sources)
    if repeated.any() and all(map(seen.saw_no_labels, sources)):
        _check_pretraining(repeated, who)
    repeated = _usable(repeated, dataset, who)
    record = {
        "settled": settled,
        "seen": np.flatnonzero(repeated).tolist(),
        "trained_on": seen.record(dataset, config.data, (s.metadata.trained_on for s in sources)),
        "from_labels": any(s.metadata.trained_on and not seen.saw_no_labels(s) for s in sources),
    }
    config = preprocessing(config, dataset, initial)
    check_images(config, dataset)
    if objects.module is not None:
        count = edits.find_swin(objects.module)[1].settings.in_chans
        check_count(config, count, "model= was built for", "Give create_model in_chans=")
    return Inputs(config, dataset.without(repeated), weights, record, {})


def _teacher(config: Config, objects: Objects) -> Weights | None:
    """A teacher from a run passes on what it has learnt of its training images."""
    name = config.task.teacher or getattr(objects.task, "teacher", None)
    is_run = isinstance(name, str | Path) and is_ours(Path(name).expanduser())
    return described(Checkpoint.open(Path(str(name)).expanduser()), str(name)) if is_run else None


def _check_pretraining(repeated: seen.Mask, who: str) -> None:
    """Labelled images are often a part of the unlabelled ones, and then few are left to score."""
    cause = (
        f"{who} was pre-trained, without labels, on {repeated.sum():,} of the {len(repeated):,} "
        "validation images"
    )
    remedy = "To score them all the same, set data.unseen=true."
    if repeated.mean() > 0.5:
        raise UserError(f"{cause}. {remedy} Or else pre-train without them, and put them in val/.")
    log.info(f"{cause}, which are left out as copies. {remedy}")


def _with_holdout_of(
    source: Weights, config: Config, dataset: Dataset, opened: Open
) -> tuple[Config, Dataset]:
    """Hold out the images that the source's run did, if it had this dataset.

    A run without labels had no classes to divide by, so its seed gives only nearly the same.
    """
    held_out = source.metadata.held_out
    if held_out and dataset.held_out not in (None, held_out["digest"]):
        keys = seen.holdout_keys(held_out)
        with suppress(UserError):  # It is another dataset.
            if (
                source.metadata.problem == "simmim"
                or opened(config.with_data(keys)).held_out == held_out["digest"]
            ):
                same = {key: keys[key] for key in ("holdout", "holdout_seed")}
                config = settle(config, same, f"to hold out what {source.source} did")
                dataset = opened(config)
    return config, dataset


def _usable(repeated: seen.Mask, dataset: Dataset, who: str) -> seen.Mask:
    if not repeated.all():
        return repeated
    if dataset.split == "train":  # Its result says that it is of training images.
        return ~repeated
    raise UserError(
        f"{who} has trained on all {len(repeated):,} images that this run would be scored on. "
        + seen.UNSEEN_ADVICE
    )


def inherited(config: Config, stored: Config, record: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `data` that a stored run settled as it began, for the keys that are unset.

    `record` is the run's identity. One without `settled` is from before these defaults: it had the
    plain ones, kept copies, and held no images out beside a test split that it could score.
    """
    before, now = stored.data.model_dump(), config.data.model_dump()
    if (keys := record.get("settled")) is None:
        before |= {
            "copies": "keep",
            "holdout_when": "no_val" if record.get("held_out") else "unsplit",
        }
        keys = [*(key for key in SETTLED if before[_name(key)] == now[_name(key)]), *SPLIT_RULES]
    values = {_name(key): before[_name(key)] for key in keys if key not in config.given}
    if config.train.asks_to_choose and not stored.train.asks_to_choose:
        values.pop("holdout_when", None)  # The test split would begin to choose.
    return values


def as_before(config: Config, holdout_when: str) -> Config:
    """A trial of a study that was begun before these defaults: nothing is left to settle."""
    values = {_name(key): getattr(config.data, _name(key)) for key in SETTLED}
    values |= {"copies": "keep", "holdout_when": holdout_when, "read_as": "rgb"}
    return config.with_data(values).changed("run", unset=())


def _name(key: str) -> str:
    return key.removeprefix("data.")
