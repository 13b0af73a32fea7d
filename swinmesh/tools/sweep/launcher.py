"""What a sweep asks of the place where its trials run."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from swinmesh.tools.sweep.grid import Trial


class Exit(NamedTuple):
    trial: Trial
    status: int
    """That of `swinmesh train`; negative for a signal."""
    error: str = ""
    """Why it ended, if the trial's own output does not say."""
    retry: bool = False
    """Whether the trial is to be started again."""


class QueueFull(Exception):
    """The trial can be started once another has ended."""


class Launcher(ABC):
    detaches = False
    """Whether trials go on when the sweep is asked to stop."""

    def __init__(self, root: Path, jobs: int) -> None:
        self.root, self.jobs = root, jobs
        self.running: dict[Path, Trial] = {}
        """By folder. It includes the trials that wait in a queue."""

    def device(self) -> torch.device | None:
        """The kind of device that trials get, if it is known here."""
        return None

    @abstractmethod
    def check(self, trial: Trial) -> int:
        """Refuse a trial that cannot run here, and return its number of ranks."""

    @contextmanager
    def open(self, trials: Sequence[Trial]) -> Iterator[None]:
        """For as long as these trials, or ones like them, are run."""
        yield

    def attach(self, trial: Trial) -> bool:
        """Take over the trial's job from an earlier launch, if that is still out."""
        return False

    def has_room(self, trial: Trial) -> bool:
        return len(self.running) < self.jobs

    @abstractmethod
    def start(self, trial: Trial) -> None: ...

    @abstractmethod
    def cancel(self, trial: Trial) -> None:
        """Ask the trial to save and stop. It counts as running until `poll` returns it."""

    @abstractmethod
    def poll(self) -> list[Exit]:
        """The trials that have ended since the last call."""
