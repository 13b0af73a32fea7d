"""How a run reads, normalises and frames its images, where its keys leave that open."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from swinmesh.configs.schema import OF_BANDS, Config
from swinmesh.data.dataset import Dataset
from swinmesh.data.loading.loaders import check_reading
from swinmesh.data.loading.pixel_checks import check_pixels, framing, sampled_bands, with_reading
from swinmesh.data.storage.source import underlying
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.runtime.text import overrides
from swinmesh.swin.weights.shapes import measure
from swinmesh.swin.weights.sources import Weights

log = logging.getLogger(__name__)
_FEW = 8
"""Enough images to tell their type."""


def for_images(config: Config, dataset: Dataset) -> Config:
    """With only the keys settled that reading the images needs, and with a sample checked."""
    config = reading(config, dataset, None)
    config = _with_moments(config, dataset, None) if config.data.is_bands else config
    check_images(config, dataset)
    return config


def reading(config: Config, dataset: Dataset, weights: Weights | None) -> Config:
    """With `data.read_as` settled, and with bands read as those of the weights were."""
    stated = weights.metadata.preprocessing if weights else {}
    has_other_count = weights and measure(weights).in_chans != 3
    if config.data.read_as == "auto" and (has_other_count or stated.get("value_type") == "uint8"):
        config = config.with_data({"read_as": "bands"})
    # With any held-out images, so that the seed has no say.
    whole, _ = underlying(dataset.sources[0])
    config = config.with_data({"read_as": with_reading(whole, config.data).read_as})
    if not (weights and config.data.is_bands and stated.get("read_as") == "bands"):
        return config
    keys = {k: stated[k] for k in OF_BANDS if k in stated and f"data.{k}" not in config.given}
    config = settle(config, keys, f"as {weights.source} was trained")
    if in_units := [f"data.{key}" for key in ("nodata", "value_range") if key in keys]:
        kind, _ = sampled_bands(whole, config.data, _FEW)
        if stated.get("value_type") not in (None, "any", kind.value_type):
            raise UserError(
                f"{weights.source} was trained on {stated['value_type']} bands, and these images "
                f"have {kind}. Set {' and '.join(in_units)} for their units, or to null."
            )
    return config


def preprocessing(config: Config, dataset: Dataset, weights: Weights | None) -> Config:
    """Normalise as the initial weights' training did, and score a user's oblong images whole."""
    if config.data.is_bands:
        config = _with_moments(config, dataset, weights)
    elif weights and weights.metadata.preprocessing.get("read_as") != "bands":
        recorded = weights.metadata.preprocessing
        values = {key: tuple(value) for key, value in recorded.items() if key in ("mean", "std")}
        config = settle(config, values, f"as {weights.source} was trained")
    is_framed = config.given & {"data.crop_mode", "data.crop_pct"}
    if config.data.kind in ("folder", "python") and dataset.train and not is_framed:
        # With its held-out images, so that the seed has no say.
        whole = framing(underlying(dataset.train)[0], config.data)
        config = settle(config, whole, "since a centre crop would cut off much of each image")
    return config


def _with_moments(config: Config, dataset: Dataset, weights: Weights | None) -> Config:
    """Normalise bands as the weights' training did if it had such bands, or else by a sample."""
    data = config.data
    kind, moments = sampled_bands(dataset.sources[0], data)
    log.info(f"Reading {kind} at full depth, with no colour augmentation.")
    config = config.with_data({"value_type": data.value_type or kind.value_type})
    stated = weights.metadata.preprocessing if weights else {}
    values = {key: tuple(stated.get(key, ())) for key in ("mean", "std")}
    if (
        weights
        and (stated.get("read_as") == "bands" or kind.channels != 3)
        and {len(own) for own in values.values()} == {kind.channels}
        and stated.get("value_type") in (None, "any", kind.value_type)
        and _same_bands(stated.get("bands"), data.bands, kind.channels)
        and not moments.contradict(**values)
    ):
        config = settle(config, values, f"as {weights.source} was trained")
    elif not config.given >= {"data.mean", "data.std"}:
        if not moments.count.all():
            empty = np.array(data.bands or range(1, kind.channels + 1))[moments.count == 0]
            raise UserError(
                f"In a sample of {moments.images} images, band {first_few(empty.tolist())} has no "
                "data at all. Choose the others with data.bands, or give data.mean and data.std."
            )
        config = settle(config, moments.keys(), f"from {moments.images} training images")
    for key in ("mean", "std"):
        if (count := len(getattr(config.data, key))) != kind.channels:
            raise UserError(
                f"data.{key} has {count} values, and the images have {kind}. Give one value for "
                "each, or leave the key out."
            )
    return config.fitted()


def _same_bands(first: Sequence[int] | None, second: Sequence[int] | None, count: int) -> bool:
    every = range(1, count + 1)
    return list(first or every) == list(second or every)


def check_images(config: Config, dataset: Dataset) -> None:
    check_reading(config.data, config.augment)
    check_pixels(dataset.sources, config.data)
    check_count(config, config.model.in_chans, "model.in_chans asks for", "Set model.in_chans=")


def check_count(config: Config, count: int, claim: str, remedy: str) -> None:
    if count != (found := len(config.data.mean)):
        as_rgb = ", or make 8-bit pictures of them with data.read_as=rgb" if count == 3 else ""
        raise UserError(
            f"{claim} {count} channels, and the images have {found}. {remedy}{found}, or choose "
            f"{count} of their bands with data.bands{as_rgb}."
        )


def settle(config: Config, values: Mapping[str, Any], why: str) -> Config:
    """Give the keys of `data` that are unset these values."""
    values = {key: value for key, value in values.items() if f"data.{key}" not in config.given}
    changed = {
        f"data.{k}": value for k, value in values.items() if value != getattr(config.data, k)
    }
    if changed:
        log.info(f"Using {' '.join(overrides(changed))}, {why}.")
    return config.with_data(values)
