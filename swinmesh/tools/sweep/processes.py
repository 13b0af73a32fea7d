"""Running trials: each in new processes, side by side where there are GPUs for it."""

import fcntl
import heapq
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from rich.progress import MofNCompleteColumn, TextColumn

from swinmesh import terminal
from swinmesh.engine.signals import StopRequest
from swinmesh.parallel.devices import choose_device
from swinmesh.ranks import unlaunched_environment
from swinmesh.tools.cli.launch import UNFINISHED
from swinmesh.tools.sweep import cores
from swinmesh.tools.sweep.grid import Trial, describe

log = logging.getLogger(__name__)

OUTPUT = "output.log"
_POLL_SECONDS = 0.2


class _Job(NamedTuple):
    trial: Trial
    process: subprocess.Popen[bytes]
    gpus: list[str]
    shares: list[int]
    """Which of the runner's shares of the cores it holds."""


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return [name.strip() for name in listed.split(",")][:count]


def last_line(trial: Trial) -> str:
    """The trial's error, even if torchrun has printed after it; otherwise its last line."""
    with suppress(OSError, IndexError), (trial.folder / OUTPUT).open("rb") as output:
        output.seek(max(0, output.seek(0, os.SEEK_END) - 4096))
        lines = output.read().decode(errors="replace").strip().splitlines()
        return next((line for line in lines[:-4:-1] if line.startswith("Error: ")), lines[-1])
    return ""


class Runner:
    """Keeps at most `jobs` trials running, each on cores and GPUs of its own.

    `ended` is called when a trial ends, with its exit status, which is negative for a signal.
    """

    def __init__(
        self, root: Path, gpus: list[str], jobs: int | None, ended: Callable[[Trial, int], None]
    ) -> None:
        self.root, self.gpus, self.ended = root, gpus, ended
        self.jobs = jobs or len(gpus) or 1
        self.stop = StopRequest()
        self._running: list[_Job] = []
        self._shares: list[list[int]] = []

    def check_gpus(self, trials: Sequence[Trial]) -> None:
        """Refuse the GPUs that these trials would get, if torch cannot use one of them."""
        for index in range(self._most_at_once(trials) if self.gpus else 1):
            choose_device(index)

    def run(self, trials: Sequence[Trial]) -> None:
        """Run the trials in order, until all have ended or a signal has stopped them."""
        self._shares = cores.divide(self._most_at_once(trials))
        with (self.root / ".trials").open("a") as self._lock:
            self._await_orphans()
            try:
                with self.stop:
                    self._schedule(list(trials))
            finally:
                for job in self._running:
                    job.process.kill()
                    job.process.communicate()

    def _demand(self, trial: Trial) -> int:
        """A trial gets a share of the cores for each of its GPUs, or one if there are none."""
        return trial.config.nproc if self.gpus else 1

    def _most_at_once(self, trials: Sequence[Trial]) -> int:
        demand = sum(heapq.nlargest(self.jobs, map(self._demand, trials)))
        return min(demand, len(self.gpus) or demand)

    def _await_orphans(self) -> None:
        """Trials inherit this lock, so it is held until those of a killed sweep have saved."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.info("Waiting for the trials of an earlier launch to save and stop.")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        except OSError:
            log.debug(f"{self.root} cannot be locked.")

    def _schedule(self, waiting: list[Trial]) -> None:
        total, stopping = len(waiting), False
        with terminal.progress(
            MofNCompleteColumn(), TextColumn("{task.fields[status]}", markup=False)
        ) as bar:
            task = bar.add_task("Trials", total=total, status="")
            while self._running or (waiting and not stopping):
                if self.stop.requested and not stopping:
                    stopping = True
                    log.info("Stopping: the running trials save first.")
                    for job in self._running:
                        job.process.terminate()
                while waiting and not stopping and self._has_room(waiting[0]):
                    log.info(
                        f"Trial {total - len(waiting) + 1}/{total}: {describe(waiting[0].values)}"
                    )
                    self._start(waiting.pop(0))
                time.sleep(_POLL_SECONDS)
                for job in [job for job in self._running if job.process.poll() is not None]:
                    self._reap(job)
                    bar.advance(task)
                if self._running and terminal.interactive():
                    line = last_line(self._running[0].trial)
                    fields = line.split("  ")[:3] if line.startswith("step ") else []
                    bar.update(task, status="  ".join(fields))

    def _free_gpus(self) -> list[str]:
        return [gpu for gpu in self.gpus if all(gpu not in job.gpus for job in self._running)]

    def _has_room(self, trial: Trial) -> bool:
        fits = not self.gpus or trial.config.nproc <= len(self._free_gpus())
        return fits and len(self._running) < self.jobs

    def _start(self, trial: Trial) -> None:
        ranks, environment = trial.config.nproc, unlaunched_environment()
        if gpus := self._free_gpus()[:ranks]:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if self.jobs > 1:
            # The same share for every trial of every launch, since it affects the rounding.
            at_once = min(self.jobs * ranks, len(self.gpus) or self.jobs * ranks)
            environment.setdefault(
                "OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // at_once))
            )
        trial.folder.mkdir(exist_ok=True)
        held = {share for job in self._running for share in job.shares}
        shares = sorted(set(range(len(self._shares))) - held)[: self._demand(trial)]
        own = {core for share in shares for core in self._shares[share]}
        with (trial.folder / OUTPUT).open("ab") as output, cores.confined_to(own):
            process = subprocess.Popen(
                [sys.executable, "-m", "swinmesh.tools.sweep.trial", *trial.arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                pass_fds=[self._lock.fileno()],
                # Ctrl-C then reaches a trial once: a second signal cuts torchrun's wait short.
                start_new_session=True,
            )
        self._running.append(_Job(trial, process, gpus, shares))

    def _reap(self, job: _Job) -> None:
        self._running.remove(job)
        job.process.communicate()
        status = job.process.returncode
        # Before and after its loop, a trial has nothing to save and dies of the signal.
        stopped = self.stop.requested and -status in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
        self.ended(job.trial, UNFINISHED if stopped else status)
