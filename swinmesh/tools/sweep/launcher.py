"""What a sweep asks of the place where its trials run."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from swinmesh.tools.cli.launch import UNFINISHED
from swinmesh.tools.sweep.grid import Trial


class Exit(NamedTuple):
    trial: Trial
    status: int
    """That of `swinmesh train`; negative for a signal."""
    error: str = ""
    """Why it ended, if the trial's own output does not say."""


def status_after_stop(status: int) -> int:
    """Before and after its loop, a trial has nothing to save, and a stop signal kills it."""
    return UNFINISHED if -status in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1) else status


class Launcher(ABC):
    device: torch.device | None = None
    """The kind of device that trials get, if it is known here."""
    detaches = False
    """Whether trials go on when the sweep is asked to stop."""

    def __init__(self, root: Path, jobs: int) -> None:
        self.root, self.jobs = root, jobs
        self.running: dict[Path, Trial] = {}
        """By folder. It includes the trials that wait in a queue."""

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
