"""The work of a loader's worker: read a batch's files, deal with bad ones, follow the plans."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swinmesh.data.augment.draws import Plan, draw_plans
from swinmesh.data.loading.decode import BadImage
from swinmesh.data.loading.sampler import substitute
from swinmesh.data.settings import AugmentSettings, DataSettings
from swinmesh.data.storage.source import Pixels, Source
from swinmesh.errors import UserError

_SUBSTITUTES = 200


class Task(NamedTuple):
    samples: NDArray[np.int64]
    epoch: int = 0


class Batch(NamedTuple):
    task: Task
    samples: NDArray[np.int64]
    """Those that were loaded: with substitutes in training, without the bad ones in evaluation."""
    bad: dict[int, str]
    """The reason for each damaged sample that was met."""
    images: Any
    """From a reader, in its loader's own form; from a loader, uint8 [n, height, width, 3]."""

    def finished(self, images: Any) -> "Batch":
        """With a loader's images, and no other view that would keep the shared memory mapped."""
        task = self.task._replace(samples=self.task.samples.copy())
        return Batch(task, self.samples.copy(), self.bad, images)


@dataclass
class Reader(ABC):
    """Turns a task into a batch. Without `augment`, it reads for evaluation."""

    source: Source
    data: DataSettings
    augment: AugmentSettings | None = None
    seed: int = 0

    @abstractmethod
    def prepare(self, sample: int, content: bytes | Pixels, plan: Plan) -> Any:
        """This loader's work on one sample. Raises BadImage."""

    @abstractmethod
    def collate(self, prepared: list[Any]) -> Any:
        """Those results in a few large arrays, which reach the main process without a copy."""

    def __call__(self, task: Task) -> Batch:
        if self.augment is None:
            plans = [Plan()] * len(task.samples)
        else:
            plans = draw_plans(self.augment, self.seed, task.epoch, task.samples)
        loaded, prepared = [], []
        bad: dict[int, str] = {}
        for wanted, plan in zip(task.samples.tolist(), plans, strict=True):
            sample = wanted
            for attempt in range(_SUBSTITUTES):
                try:
                    prepared.append(self.prepare(sample, read(self.source, sample), plan))
                    loaded.append(sample)
                    break
                except BadImage as error:
                    bad[sample] = str(error)
                if self.data.bad_files == "error":
                    raise UserError(
                        f"Cannot use {self.source.name(sample)}: {bad[sample]}. Mend or remove "
                        "the file, or set data.bad_files=skip to go on without it."
                    )
                if self.augment is None:
                    break
                sample = substitute(self.seed, task.epoch, wanted, attempt, len(self.source))
            else:
                raise UserError(
                    f"Cannot use {self.source.name(wanted)} ({bad[wanted]}), nor any of the images "
                    "tried in its place. Check that data.root can still be read; "
                    "`swinmesh check-data` lists the damaged files."
                )
        return Batch(task, np.array(loaded, dtype=np.int64), bad, self.collate(prepared))


def read(source: Source, sample: int) -> bytes | Pixels:
    """A sample's content. Raises BadImage."""
    try:
        return source.read(sample)
    except FileNotFoundError:
        raise BadImage("it is missing") from None
    except OSError as error:
        raise BadImage(f"it cannot be read ({error.strerror or error})") from error
