"""The sweep's loop: start trials where there is room, and collect those that have ended."""

import logging
import time

from rich.progress import MofNCompleteColumn, TextColumn

from swinmesh import terminal
from swinmesh.configs import yaml_files
from swinmesh.engine import run_dir
from swinmesh.engine.signals import StopRequest
from swinmesh.tools.sweep.grid import Trial, describe
from swinmesh.tools.sweep.launcher import Launcher
from swinmesh.tools.sweep.trial import CONFIG, OUTPUT, last_line
from swinmesh.tools.sweep.trials import Trials

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def run(trials: Trials, launcher: Launcher, typical: Trial) -> bool:
    """Until all have ended or a signal has come, and return whether one has.

    `typical` stands for the trials that a search has not chosen yet.
    """
    waiting = [trial for trial in trials.waiting if not launcher.attach(trial)]
    stop, stopping = StopRequest(), False
    columns = MofNCompleteColumn(), TextColumn("{task.fields[status]}", markup=False)
    with stop, terminal.progress(*columns) as bar:
        task = bar.add_task("Trials", total=trials.total, completed=trials.done, status="")
        while True:
            while not stop.requested:
                if not waiting and launcher.has_room(typical):
                    waiting = trials.ask()
                if not waiting or not launcher.has_room(waiting[0]):
                    break
                if not launcher.attach(trial := waiting.pop(0)):
                    number = trials.done + len(launcher.running) + 1
                    log.info(f"Trial {number}/{trials.total}: {describe(trial.values)}")
                    _start(trial, launcher)
            if not launcher.running or (stop.requested and launcher.detaches):
                return stop.requested
            if stop.requested and not stopping:
                stopping = True
                log.info("Stopping: the running trials save first.")
            running = list(launcher.running.values())
            for trial in running if stopping else trials.to_prune(running):
                launcher.cancel(trial)
            time.sleep(_POLL_SECONDS)
            for exit in launcher.poll():
                (exit.trial.folder / CONFIG).unlink(missing_ok=True)
                trials.ended(exit)
            if terminal.interactive():
                line = last_line(running[0].folder / OUTPUT)
                fields = line.split("  ")[:3] if line.startswith("step ") else []
                bar.update(task, completed=trials.done, status="  ".join(fields))


def _start(trial: Trial, launcher: Launcher) -> None:
    keys = {key: value for key, value in trial.config.plain().items() if key != "sweep"}
    run_dir.write_file(run_dir.make(trial.folder) / CONFIG, yaml_files.dump(keys))
    launcher.start(trial)
