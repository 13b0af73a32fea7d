"""Checking all trials, running those that are not finished, and reporting on all."""

import logging
import signal
from pathlib import Path

from swinmesh import ranks
from swinmesh.data.dataset import open_dataset
from swinmesh.engine import run_dir
from swinmesh.errors import UserError, first_few
from swinmesh.parallel.world import World
from swinmesh.text import shell
from swinmesh.tools import train
from swinmesh.tools.cli.launch import UNFINISHED
from swinmesh.tools.sweep import grid, processes, report
from swinmesh.tools.sweep.grid import Trial, describe
from swinmesh.tools.sweep.results import Result, Status, read_scores
from swinmesh.tools.wiring import hooks, resume

log = logging.getLogger(__name__)


def run(overrides: list[str], config_dir: str | None = None, config_name: str | None = None) -> int:
    if ranks.size() > 1:
        raise UserError("sweep starts each trial's ranks itself. Use nproc=N instead of torchrun.")
    trials = grid.expand(overrides, config_dir, config_name)
    root, gpus = trials[0].folder.parent, processes.visible_gpus()
    if (root / "config.yaml").exists():
        raise UserError(f"run.dir={root} holds a training run. Choose another run.dir.")
    for remark in dict.fromkeys(remark for trial in trials for remark in trial.config.remarks):
        log.warning(remark)
    for trial in trials:
        try:
            _check(trial, len(gpus))
        except UserError as error:
            raise grid.refusal(trial.values, error) from None

    with run_dir.claim(root, World()):
        results = {trial.folder: _earlier(trial) for trial in trials}
        waiting = [trial for trial in trials if results[trial.folder].status != "finished"]
        log.info(f"Sweep: {root}; {len(trials) - len(waiting)} of {len(trials)} trials finished")
        first = trials[0].config

        def ended(trial: Trial, status: int) -> None:
            results[trial.folder] = result = _outcome(trial, status)
            news = f"top-1 {result.scores['top1']:.2f} %" if result.scores else result.error
            level = logging.WARNING if result.status == "failed" else logging.INFO
            log.log(level, f"{describe(trial.values)} {result.status}. {news}".rstrip())
            run_dir.write_file(root / "results.csv", report.as_csv([*results.values()], root))

        runner = processes.Runner(root, gpus, first.sweep.jobs, ended)
        if waiting:
            runner.check_gpus(waiting)
        if waiting and all(trial.config.data == first.data for trial in trials):
            # If it cannot be read or downloaded, every trial would fail alike.
            log.info(f"Data: {open_dataset(first.data, seed=first.seed)}")
        runner.run(waiting)
        flags = [word for word in trials[0].arguments if word.startswith("--")]
        command = shell("swinmesh", "sweep", *flags, *overrides)
        report.write(root, list(results.values()), command)
    report.show(list(results.values()))
    return _conclude(root, list(results.values()), runner.stop.requested)


def _check(trial: Trial, gpus: int) -> None:
    config = trial.config
    train.preflight(config, config.nproc)
    hooks.of_user(config)
    if 0 < gpus < config.nproc:
        raise UserError(
            f"nproc={config.nproc} needs a GPU for each rank, and there are {gpus}. Lower nproc; "
            "the results stay the same."
        )
    if before := resume.stored_config(trial.folder):
        resume.check_accepted(config, resume.changes(before, config), has_weights=False)


def _earlier(trial: Trial) -> Result:
    before, now = resume.stored_config(trial.folder), trial.config
    # Another data.root may hold a copy or other images, which only the trial itself can tell.
    same = before and before.data.location == now.data.location and not resume.changes(before, now)
    scores = read_scores(trial.folder) if same else {}
    return Result(trial.values, trial.folder, "finished" if scores else "waiting", scores)


def _outcome(trial: Trial, code: int) -> Result:
    scores, error = {} if code else read_scores(trial.folder), ""
    status: Status = "interrupted" if code else "finished" if scores else "stopped"
    if code not in (0, UNFINISHED):
        status = "failed"
        error = processes.last_line(trial).removeprefix("Error: ")
        if code < 0:
            error = f"It was ended by signal {-code} ({signal.strsignal(-code)})."
    return Result(trial.values, trial.folder, status, scores, error)


def _conclude(root: Path, results: list[Result], signalled: bool) -> int:
    log.info(
        f"\nThe results are in {root}: results.csv and report.md. For the curves side by side:\n"
        f"  tensorboard --logdir {shell(root)}"
    )
    failed = [result for result in results if result.status == "failed"]
    if failed and not signalled:
        raise UserError(
            f"{len(failed)} of {len(results)} trials failed: "
            f"{first_few(describe(result.values) for result in failed)}. The first said: "
            f"{failed[0].error} See {failed[0].folder / processes.OUTPUT}. The same command "
            "tries the failed trials again."
        )
    statuses = {result.status for result in results}
    if statuses - {"finished", "stopped"}:
        log.info("The sweep was interrupted. Run the same command again to go on.")
        return UNFINISHED
    if "stopped" in statuses:
        log.info("Run the command again without train.stop_at to go on.")
    return 0
