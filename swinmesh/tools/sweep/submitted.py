"""`hydra/launcher=submitit_slurm` and `submitit_local`: one job for each trial.

The jobs outlive a sweep that is killed, and its next launch attaches to them.
"""

import json
import logging
import math
import os
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import submitit

from swinmesh.configs.hydra_keys import LauncherSettings
from swinmesh.engine.run_dir import write_file
from swinmesh.errors import UserError
from swinmesh.tools.cli.launch import UNFINISHED
from swinmesh.tools.sweep.grid import Trial, describe
from swinmesh.tools.sweep.job import STATUS, Job
from swinmesh.tools.sweep.launcher import Exit, Launcher
from swinmesh.tools.sweep.processes import OnThisMachine, Slot
from swinmesh.tools.sweep.trial import last_line

log = logging.getLogger(__name__)

SLURM_MINUTES, LOCAL_MINUTES = 60, 365 * 24 * 60
"""The time limits, unless one is given."""

_FOR_SBATCH = {
    *("nodes", "gpus_per_node", "gpus_per_task", "cpus_per_task", "cpus_per_gpu", "gres"),
    *("mem_per_gpu", "mem_per_cpu", "partition", "qos", "account", "comment", "constraint"),
    *("exclude", "signal_delay_s", "stderr_to_stdout"),
}
_STOPPED = {"CANCELLED", "DEADLINE", "PREEMPTED", "TIMEOUT"}
_OVER = {*_STOPPED, "BOOT_FAIL", "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
_LONGEST_PAUSE = 30.0
"""Seconds between two calls of squeue."""
_DISK_LAG = 90.0
"""Seconds after which a network disk shows a file that another host has written."""


def _ranks_per_node(trial: Trial, minutes: float) -> int:
    keys, nproc = trial.config.hydra.launcher, trial.config.nproc
    if keys.tasks_per_node > 1 and nproc not in (1, keys.tasks_per_node):
        raise UserError(
            f"nproc={nproc} and hydra.launcher.tasks_per_node={keys.tasks_per_node} both give the "
            "ranks on each node. Leave one out."
        )
    if 60 * (keys.timeout_min or minutes) <= keys.signal_delay_s:
        raise UserError(
            f"hydra.launcher.signal_delay_s={keys.signal_delay_s} leaves no time to train. Lower "
            "it, or raise hydra.launcher.timeout_min."
        )
    return max(nproc, keys.tasks_per_node)


def _logs(root: Path, keys: LauncherSettings) -> Path:
    return Path(keys.submitit_folder or root / ".submitit" / "%j").expanduser().absolute()


def _status(trial: Trial) -> int | None:
    with suppress(OSError, ValueError):
        return int((trial.folder / STATUS).read_text())
    return None


def _unexplained(root: Path, trial: Trial, job: str, how: str) -> Exit:
    """For a job that ended before the trial could say how it went."""
    keys = trial.config.hydra.launcher
    paths = submitit.Job[None](_logs(root, keys), job).paths
    file = paths.stdout if keys.stderr_to_stdout else paths.stderr
    return Exit(trial, 1, f"The job {job} {how}. {file} ends with: {last_line(file)}")


class Queued(NamedTuple):
    id: int
    state: str
    folder: str


class Slurm(Launcher):
    """A job's working directory is its trial's folder, so the queue itself says which are out.

    submitit asks sacct, which not every cluster has.
    """

    detaches = True

    def __init__(self, root: Path, jobs: int) -> None:
        super().__init__(root, jobs)
        self._ids: dict[Path, int] = {}
        self._queue: dict[int, Queued] = {}
        self._over_since: dict[int, float] = {}
        self._cancelled: set[Path] = set()
        self._opened = self._asked = time.monotonic()

    def check(self, trial: Trial) -> int:
        keys, ranks = trial.config.hydra.launcher, _ranks_per_node(trial, SLURM_MINUTES)
        gpus = keys.gpus_per_node or (keys.gpus_per_task or 0) * keys.tasks_per_node
        if gpus and gpus != ranks:
            raise UserError(
                f"The job asks for {gpus} GPUs on each node, and starts {ranks} ranks there. "
                f"Each rank takes one GPU: set nproc={gpus}."
            )
        return keys.nodes * ranks

    @contextmanager
    def open(self, trials: Sequence[Trial]) -> Iterator[None]:
        if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
            raise UserError(
                f"hydra/launcher=submitit_slurm needs {missing[0]}, which is not on the path. "
                "Run the sweep on a login node."
            )
        self._read_queue()
        yield
        if self._ids:
            log.info(
                f"{len(self._ids)} jobs stay in Slurm's queue. To stop them: "
                f"scancel {' '.join(map(str, self._ids.values()))}"
            )

    def _read_queue(self) -> None:
        self._asked = time.monotonic()
        command = ["squeue", "--me", "--all", "--noheader", "--states=all", "--format=%A|%T|%Z"]
        done = subprocess.run(command, capture_output=True, start_new_session=True)
        if done.returncode:
            raise UserError(f"squeue failed: {' '.join(os.fsdecode(done.stderr).split())}")
        rows = (line.split("|", 2) for line in os.fsdecode(done.stdout).splitlines())
        self._queue = {int(id): Queued(int(id), state, folder) for id, state, folder in rows}

    def attach(self, trial: Trial) -> bool:
        folder = str(trial.folder.resolve())
        for job in self._queue.values():
            if job.folder == folder and job.state not in _OVER:
                self.running[trial.folder], self._ids[trial.folder] = trial, job.id
                log.info(f"{describe(trial.values)} is still out, as job {job.id}.")
                return True
        return False

    def start(self, trial: Trial) -> None:
        keys, folder = trial.config.hydra.launcher, trial.folder.resolve()
        executor = submitit.SlurmExecutor(_logs(self.root, keys), keys.max_num_timeout)
        executor.update_parameters(**_sbatch_parameters(keys, folder))
        ranks = _ranks_per_node(trial, SLURM_MINUTES) // keys.tasks_per_node
        (folder / STATUS).unlink(missing_ok=True)
        # A sweep may run in a job itself, whose variables must not reach the trials' jobs.
        settings = {k: v for k, v in os.environ.items() if k.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            with submitit.helpers.clean_env():
                os.environ.update(settings)
                id = int(executor.submit(Job(folder, ranks, {})).job_id)
        except submitit.core.utils.FailedJobError as error:
            raise UserError(
                f"Slurm refuses the job of {describe(trial.values)}: "
                f"{' '.join(str(error).split())}. Check the hydra.launcher keys."
            ) from None
        self.running[trial.folder], self._ids[trial.folder] = trial, id
        log.info(f"  Submitted as job {id}.")

    def cancel(self, trial: Trial) -> None:
        if trial.folder not in self._cancelled:
            self._cancelled.add(trial.folder)
            subprocess.run(["scancel", "--quiet", str(self._ids[trial.folder])], check=False)

    def poll(self) -> list[Exit]:
        now = time.monotonic()
        if now - self._asked < min(_LONGEST_PAUSE, 1 + (now - self._opened) / 60):
            return []
        try:
            self._read_queue()
        except UserError as error:
            log.warning(f"{error} The jobs go on, and it is asked again.")
            return []
        exits = []
        for folder, id in list(self._ids.items()):
            state = self._queue[id].state if id in self._queue else "gone from the queue"
            if id in self._queue and state not in _OVER:
                continue
            trial, status = self.running[folder], _status(self.running[folder])
            is_late = state == "COMPLETED" and status is None
            if is_late and now - self._over_since.setdefault(id, now) < _DISK_LAG:
                continue
            if state == "PREEMPTED" and status != 0 and folder not in self._cancelled:
                log.info(f"{describe(trial.values)} was pre-empted, and is queued again.")
                self.start(trial)
                continue
            del self.running[folder], self._ids[folder]
            if status == UNFINISHED or (status != 0 and state in _STOPPED):
                exits.append(Exit(trial, UNFINISHED, f"The job {id} is {state}."))
            elif status is None:
                exits.append(_unexplained(self.root, trial, str(id), f"is {state}"))
            else:
                exits.append(Exit(trial, status))
        return exits


def _sbatch_parameters(keys: LauncherSettings, folder: Path) -> dict[str, Any]:
    parameters = keys.model_dump(include=_FOR_SBATCH, exclude_none=True)
    srun = ["--kill-on-bad-exit=1"]
    if keys.cpus_per_task:  # In Slurm 22.05 to 23.02, srun does not inherit it.
        srun.append(f"--cpus-per-task={keys.cpus_per_task}")
    if keys.tasks_per_node > 1:  # Each rank expects to see all of its node's cores and GPUs.
        srun += ["--cpu-bind=none", *(["--gpu-bind=none"] if keys.gpus_per_task else [])]
    if keys.mem_gb:
        parameters["mem"] = f"{math.ceil(1024 * keys.mem_gb)}M"
    ours = {"chdir": str(folder), "requeue": True}
    return parameters | {
        "job_name": keys.name,
        "time": math.ceil(keys.timeout_min or SLURM_MINUTES),
        "ntasks_per_node": keys.tasks_per_node,
        "setup": [f"cd {shlex.quote(os.getcwd())}", *(keys.setup or ())],
        "srun_args": [*srun, *(keys.srun_args or ())],
        "additional_parameters": keys.additional_parameters | ours,
    }


class Local(OnThisMachine):
    """A job is a process of submitit's, whose id is noted in the trial's folder."""

    _NOTE = ".job"

    def __init__(self, root: Path, jobs: int | None) -> None:
        super().__init__(root, jobs)
        self._ids: dict[Path, int] = {}
        self._cancelled: set[Path] = set()

    def ranks(self, trial: Trial) -> int:
        return _ranks_per_node(trial, LOCAL_MINUTES)

    def check(self, trial: Trial) -> int:
        if trial.config.hydra.launcher.nodes > 1:
            raise UserError("hydra/launcher=submitit_local has one node. Use submitit_slurm.")
        return super().check(trial)

    def _is_alive(self, trial: Trial, id: int) -> bool:
        """Another process may have been given the id since."""
        logs = _logs(self.root, trial.config.hydra.launcher)
        with suppress(OSError):
            return os.fsencode(logs) in Path(f"/proc/{id}/cmdline").read_bytes().split(b"\0")
        return False

    def attach(self, trial: Trial) -> bool:
        with suppress(OSError, ValueError):
            id, slot = json.loads((trial.folder / self._NOTE).read_bytes())
            if self._is_alive(trial, id):
                self.running[trial.folder], self.slots[trial.folder] = trial, Slot(*slot)
                self._ids[trial.folder] = id
                log.info(f"{describe(trial.values)} is still out, as job {id}.")
                return True
        return False

    def start(self, trial: Trial) -> None:
        keys, folder = trial.config.hydra.launcher, trial.folder
        executor = submitit.LocalExecutor(_logs(self.root, keys), keys.max_num_timeout)
        executor.update_parameters(
            timeout_min=keys.timeout_min or LOCAL_MINUTES,
            signal_delay_s=keys.signal_delay_s,
            stderr_to_stdout=keys.stderr_to_stdout,
        )
        (folder / STATUS).unlink(missing_ok=True)
        with self.reserve(trial) as variables:
            job = executor.submit(Job(folder.absolute(), self.ranks(trial), variables))
        self._ids[folder] = int(job.job_id)
        write_file(folder / self._NOTE, json.dumps([self._ids[folder], self.slots[folder]]))

    def cancel(self, trial: Trial) -> None:
        """Each call signals anew, since a job that is only starting lets the signal pass."""
        self._cancelled.add(trial.folder)
        if self._is_alive(trial, id := self._ids[trial.folder]):
            with suppress(ProcessLookupError):
                os.kill(id, signal.SIGTERM)

    def poll(self) -> list[Exit]:
        exits = []
        for folder, id in list(self._ids.items()):
            if self._is_alive(self.running[folder], id):
                continue
            del self._ids[folder]
            trial = self.release(folder)
            (folder / self._NOTE).unlink(missing_ok=True)
            if (status := _status(trial)) is not None:
                exits.append(Exit(trial, status))
            elif folder in self._cancelled:
                exits.append(Exit(trial, UNFINISHED))
            else:
                exits.append(_unexplained(self.root, trial, str(id), "has ended"))
        return exits
