"""What training and evaluation iterate over: batches that are ready for the model."""

import itertools
import logging
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swinmesh.data.augment.draws import draw_erasures
from swinmesh.data.augment.mixup import (
    Mix,
    apply_mixes,
    apply_mixes_batched,
    draw_mixes,
)
from swinmesh.data.augment.on_device import BatchedEraser, Eraser, Normalizer, noise_bank, upload
from swinmesh.data.damage import Damage
from swinmesh.data.dataset import Dataset
from swinmesh.data.loading.loaders import check_reading, open_loader
from swinmesh.data.loading.readers import Batch, Request, Transform
from swinmesh.data.loading.sampler import ClassIndex, balanced_samples, step_samples
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings
from swinmesh.data.storage.source import Source
from swinmesh.data.targets.base import Classes
from swinmesh.runtime import plugins
from swinmesh.runtime.errors import UserError

log = logging.getLogger(__name__)


class Unmixed(NamedTuple):
    """A training batch, normalised and erased, and the draws that will mix it."""

    images: Tensor
    labels: Tensor
    mixes: list[Mix]


class EvalBatch(NamedTuple):
    images: Tensor
    labels: Tensor
    indices: NDArray[np.int64]
    skipped: list[str]


class TrainFeed:
    """One rank's `share` of the positions in each global batch of `batch_size`.

    A `transform` takes the place of `augment.transform`, which is then not imported.
    """

    def __init__(
        self,
        dataset: Dataset,
        data: DataSettings,
        augment: AugmentSettings,
        mixup: MixupSettings,
        *,
        batch_size: int,
        share: range,
        seed: int,
        label_smoothing: float,
        device: torch.device,
        dtype: torch.dtype,
        transform: Transform | None = None,
    ) -> None:
        if dataset.train is None:
            raise ValueError("This dataset was opened without its training split.")
        if len(dataset.train) < batch_size:
            raise UserError(
                f"The training split has {len(dataset.train)} images, fewer than one batch of "
                f"train.batch_size={batch_size}. Lower train.batch_size, or add images."
            )
        if mixup.enabled and (share.start % 2 or share.stop % 2):
            raise ValueError(f"Mixup pairs neighbours, so a share has even ends, unlike {share}.")
        if not isinstance(dataset.target, Classes) and data.sampler == "balanced":
            hint = " With task=multilabel, task.pos_weight=balanced favours the rare classes."
            raise UserError(
                "data.sampler=balanced needs one class for each image. Leave it out."
                + (hint if dataset.classes else "")
            )
        if label_smoothing and not dataset.target.can_be_smoothed:
            raise UserError("This task's targets cannot be smoothed. Set train.label_smoothing=0.")
        if transform is None and augment.transform is not None:
            transform = plugins.function(augment.transform, "augment.transform")
        self.steps_per_epoch = len(dataset.train) // batch_size
        self._source, self._classes = dataset.train, len(dataset.classes)
        self._target = dataset.target
        self._full, self._mixup = (data, augment), mixup
        self._device, self._dtype = device, dtype
        self._batch_size, self._share, self._seed = batch_size, share, seed
        self._smoothing = label_smoothing
        self._by_class = ClassIndex(self._source.labels) if data.sampler == "balanced" else None
        check_reading(data, augment)
        self._normalize = Normalizer(data, device, dtype)
        # A GPU is limited by kernel launches, and a CPU by the number of pixels that it touches.
        self._batched = device.type == "cuda"
        self._bad: set[int] = set()
        self.damage = Damage(self._source, batch_size, data.max_bad_share)
        self._transform = transform
        self._open(data, augment)

    def _open(self, data: DataSettings, augment: AugmentSettings) -> None:
        self._data, self._augment = data, augment
        noise = noise_bank(self._seed, data.size, len(data.mean)).to(self._device, self._dtype)
        self._erase = BatchedEraser(noise) if self._batched else Eraser(noise)
        self._loader = open_loader(
            self._source,
            data,
            augment,
            seed=self._seed,
            batch_size=max(1, len(self._share)),
            device=self._device,
            transform=self._transform,
            shrinks=data.size != self._full[0].size,
        )

    def resize(self, size: tuple[int, int], magnitude: float | None = None) -> None:
        """Set a curriculum's image size and RandAugment magnitude, from the next `batches` call."""
        data, augment = self._full
        if augment.padding:
            padding = max(1, round(augment.padding * max(size) / max(data.size)))
            augment = augment.model_copy(update={"padding": padding})
        if magnitude is not None and augment.rand_ops:
            augment = augment.model_copy(update={"rand_magnitude": magnitude})
        if (size, augment) != (self._data.size, self._augment):
            self._loader.close()
            self._open(data.model_copy(update={"image_size": size}), augment)

    def batches(self, start: int) -> Generator[tuple[Tensor, Tensor], None, None]:
        """Images [n, channels, height, width] and targets [n, classes], from step `start` on."""
        if not self._share:  # Other ranks of its tp group load the images.
            shape = 0, len(self._data.mean), *self._data.size
            empty = torch.empty(shape, dtype=self._dtype, device=self._device)
            yield from itertools.repeat((empty, empty.new_empty(0, self._classes)))
        with closing(self.unmixed(start)) as batches:
            for images, labels, mixes in batches:
                targets = self._target.encode(labels, self._classes, self._smoothing, images.dtype)
                mix = apply_mixes_batched if self._batched and len(mixes) > 1 else apply_mixes
                mix(images, targets, mixes)
                yield images, targets

    def unmixed(self, start: int) -> Generator[Unmixed, None, None]:
        """The same batches before label smoothing and mixing. Steps count from 0."""
        size, seed = self._data.size, self._seed
        with closing(self._loader.map(map(self._request, itertools.count(start)))) as batches:
            for step, batch in enumerate(batches, start):
                _warn(self._source, batch, self._bad, "Another image takes its place.")
                self.damage.add({n: step for n in batch.bad if n not in self.damage.met})
                images = self._normalize(batch.images)
                if self._augment.erase:
                    epoch, keys = batch.request.epoch, batch.request.keys
                    boxes = draw_erasures(self._augment.erase, size, seed, epoch, keys)
                    self._erase(images, boxes)
                labels = _labels(self._source, batch, images.device)
                yield Unmixed(
                    images, labels, draw_mixes(self._mixup, size, seed, step, self._share)
                )

    def close(self) -> None:
        self._loader.close()

    def _request(self, step: int) -> Request:
        seed, batch_size, share = self._seed, self._batch_size, self._share
        if self._by_class is None:
            epoch, samples = step_samples(seed, step, len(self._source), batch_size, share)
            return Request(samples, epoch)
        epoch, samples, slots = balanced_samples(seed, step, self._by_class, batch_size, share)
        return Request(samples, epoch, slots)


class EvalFeed:
    """The samples at `indices` of a source, once per iteration, without padding."""

    def __init__(
        self,
        source: Source,
        data: DataSettings,
        *,
        indices: range,
        batch_size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._source = source
        self._parts = [indices[at : at + batch_size] for at in range(0, len(indices), batch_size)]
        check_reading(data)
        self._normalize = Normalizer(data, device, dtype)
        self._bad: set[int] = set()
        self._open = partial(open_loader, source, seed=0, batch_size=batch_size, device=device)
        self._data, self._loader = data, self._open(data, None)

    def resize(self, size: tuple[int, int]) -> None:
        if size != self._data.size:
            self._loader.close()
            self._data = self._data.model_copy(update={"image_size": size})
            self._loader = self._open(self._data, None)

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Generator[EvalBatch, None, None]:
        requests = (Request(np.array(part, dtype=np.int64)) for part in self._parts)
        with closing(self._loader.map(requests)) as batches:
            for batch in batches:
                _warn(self._source, batch, self._bad, "It is left out.")
                images = self._normalize(batch.images)
                labels = _labels(self._source, batch, images.device)
                skipped = [self._source.name(sample) for sample in batch.bad]
                yield EvalBatch(images, labels, batch.samples, skipped)

    def close(self) -> None:
        self._loader.close()


def _labels(source: Source, batch: Batch, device: torch.device) -> Tensor:
    dtype = np.int64 if source.vectors is None else np.float64
    return upload(np.array(source.targets[batch.samples], dtype), device)


def _warn(source: Source, batch: Batch, known: set[int], outcome: str) -> None:
    """Name each damaged file once."""
    for sample, reason in batch.bad.items():
        if sample not in known:
            known.add(sample)
            log.warning("Cannot use %s: %s. %s", source.name(sample), reason, outcome)
