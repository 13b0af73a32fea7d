"""Hooks that send a run's config, metrics and result to Weights & Biases or MLflow."""

import json
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from filelock import FileLock

from swinmesh import atomic
from swinmesh.cache import cache_dir
from swinmesh.engine.hooks.base import Hook, Record
from swinmesh.errors import UserError, require

if TYPE_CHECKING:
    from swinmesh.engine.trainer import Trainer

log = logging.getLogger(__name__)

Status = Literal["finished", "stopped", "failed"]

_MLFLOW_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MLFLOW_LONGEST_PARAM = 6000


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}"""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


class _Tracker(Hook):
    """Talks to the tracker on rank 0. Every rank keeps the run's id, for the checkpoint."""

    title: str

    def __init__(self) -> None:
        self.run_id: str | None = None
        """The id of the tracker's run, once training has started."""
        self._is_open = False
        self._status: Status = "failed"

    def on_start(self, trainer: "Trainer") -> None:
        def start() -> str:
            with self._errors_explained("start its run"):
                # One object can serve several runs, so only a resume keeps the id.
                resumed = self.run_id if trainer.step else None
                run_id = self._start(resumed, Path(trainer.run_dir or "."), trainer.step)
                self._is_open, self._status = True, "failed"
                self._log_config(_flattened(trainer.config or {}))
            return run_id

        self.run_id = trainer.world.on_main(start)

    def on_record(self, trainer: "Trainer", record: Record) -> None:
        if self._is_open:
            with self._errors_explained(f"log step {record['step']}"):
                self._log_record(record)

    def on_end(self, trainer: "Trainer") -> None:
        if self._is_open and trainer.result:
            with self._errors_explained("log the result"):
                self._log_result(_flattened(trainer.result, "result/"), trainer.step)
        self._status = "finished" if trainer.result else "stopped"

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        try:
            self._end(self._status)
        except Exception as error:
            # Raising here would hide the error that ended the run, or fail a run that is saved.
            log.warning(f"{self.title} could not end its run: {error}")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]

    @contextmanager
    def _errors_explained(self, action: str) -> Iterator[None]:
        """Both libraries pass on the errors of whatever network or database client they use."""
        try:
            yield
        except Exception as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise UserError(
                f"{self.title} could not {action}: {reason}. "
                "Check its settings and its connection, and run the same command again."
            ) from error

    def _start(self, run_id: str | None, run_dir: Path, step: int) -> str:
        """Continue the run `run_id` after `step`, or start a new one. Returns the id."""
        raise NotImplementedError

    def _log_config(self, config: dict[str, Any]) -> None:
        raise NotImplementedError

    def _log_record(self, record: Record) -> None:
        raise NotImplementedError

    def _log_result(self, result: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    def _end(self, status: Status) -> None:
        raise NotImplementedError


class WandB(_Tracker):
    """Logs to Weights & Biases. The arguments are those of `wandb.init`.

    `name` defaults to the name of the run directory, which also holds W&B's own files.
    """

    title = "Weights & Biases"

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Sequence[str] | None = None,
        notes: str | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(tags, str):
            raise UserError(f"The tags of a W&B run are a list: write [{tags}].")
        self.project, self.entity, self.name, self.group = project, entity, name, group
        self.tags, self.notes, self.mode = tags, notes, mode
        self._wandb = require("wandb", "wandb", "swinmesh.engine.WandB")
        self._owns_service = False

    def _start(self, run_id: str | None, run_dir: Path, step: int) -> str:
        # W&B starts a background process on first use, and puts its address in this variable.
        self._owns_service = "WANDB_SERVICE" not in os.environ
        with _exit_hooks_restored():
            self._run = self._wandb.init(
                project=_text(self.project),
                entity=_text(self.entity),
                name=_text(self.name) or run_dir.absolute().name,
                group=_text(self.group),
                tags=self.tags and [str(tag) for tag in self.tags],
                notes=_text(self.notes),
                mode=self.mode,
                dir=str(run_dir),
                # Always our own id: with WANDB_RUN_ID set, a sweep's trials would share one run.
                id=run_id or uuid.uuid4().hex[:16],
                resume="allow" if run_id else None,
                # These two leave `wandb.run`, the caller's own runs, stdout and stderr alone.
                reinit="create_new",
                settings=self._wandb.Settings(console="off"),
            )
        # W&B drops a row whose own step is not the highest so far. A resume repeats the steps since
        # the checkpoint, and one step has several records, so the step is a field of the row.
        self._run.define_metric("*", step_metric="step")
        self._marker = run_dir / "wandb" / f"unflushed-{self._run.id}"
        if self._marker.exists():
            self._log_again(run_dir / "metrics.jsonl", int(self._marker.read_text()))
        else:
            self._marker.parent.mkdir(exist_ok=True)
            atomic.write(self._marker, str(step))
        return self._run.id

    def _log_again(self, history: Path, first: int) -> None:
        """W&B buffers rows, and loses them if the process is killed.

        The marker holds the step at which a launch began, until W&B has flushed that launch.
        """
        # Online, the summary of a resumed run tells how far the server has got.
        first = max(first, self._run.summary.get("step", 0))
        with suppress(FileNotFoundError), history.open(encoding="utf-8") as lines:
            for record in map(json.loads, lines):
                if record["step"] >= first:
                    self._log_record(record)

    def _log_config(self, config: dict[str, Any]) -> None:
        self._run.config.update(config, allow_val_change=True)

    def _log_record(self, record: Record) -> None:
        self._run.log(dict(record))

    def _log_result(self, result: dict[str, Any], step: int) -> None:
        self._run.summary.update(result)

    def _end(self, status: Status) -> None:
        self._run.finish(exit_code=1 if status == "failed" else 0)
        self._marker.unlink(missing_ok=True)

    def close(self) -> None:
        super().close()
        if self._owns_service and self._wandb.run is None:
            self._wandb.teardown()
        self._owns_service = False


class MLflow(_Tracker):
    """Logs to MLflow, through a client of its own, so that `mlflow.active_run()` is untouched.

    `tracking_uri` defaults to MLflow's own setting, `experiment` to `MLFLOW_EXPERIMENT_NAME` or
    "swinmesh", and `name` to the name of the run directory.
    """

    title = "MLflow"

    def __init__(
        self,
        experiment: str | None = None,
        tracking_uri: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if tags is not None and not isinstance(tags, Mapping):
            raise UserError(f"The tags of an MLflow run are names with values, not {tags}.")
        self.experiment, self.tracking_uri = experiment, tracking_uri
        self.name, self.tags = name, tags
        self._mlflow = require("mlflow", "mlflow", "swinmesh.engine.MLflow")

    def _start(self, run_id: str | None, run_dir: Path, step: int) -> str:
        with _one_process_at_a_time():
            self._client = self._mlflow.MlflowClient(self.tracking_uri)
            experiment_id = self._experiment_id()
        if run_id and self._is_active(run_id):
            self._client.update_run(run_id, status="RUNNING")
        else:
            if run_id:
                log.warning(f"MLflow no longer has the run {run_id}. A new one starts here.")
            run_id = self._client.create_run(
                experiment_id,
                tags={key: str(value) for key, value in (self.tags or {}).items()},
                run_name=_text(self.name) or run_dir.absolute().name,
            ).info.run_id
        self.run_id = run_id
        return run_id

    def _is_active(self, run_id: str) -> bool:
        try:
            return self._client.get_run(run_id).info.lifecycle_stage == "active"
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def _experiment_id(self) -> str:
        name = _text(self.experiment) or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "swinmesh"
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except self._mlflow.MlflowException as error:
                # A run on another host has just created it.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _log_config(self, config: dict[str, Any]) -> None:
        """MLflow never changes a parameter, so a value that a resume has changed becomes a tag."""
        stored, params, tags = self._client.get_run(self.run_id).data, [], []
        for key, value in config.items():
            name, text = _mlflow_name(key), str(value)[:_MLFLOW_LONGEST_PARAM]
            if name not in stored.params:
                params.append(self._mlflow.entities.Param(name, text))
            elif text != stored.tags.get(f"resumed/{name}", stored.params[name]):
                tags.append(self._mlflow.entities.RunTag(f"resumed/{name}", text))
        self._client.log_batch(self.run_id, params=params, tags=tags, synchronous=True)

    def _log_record(self, record: Record) -> None:
        values = {key: value for key, value in record.items() if key != "step"}
        self._log_result(_flattened(values), record["step"])

    def _log_result(self, result: dict[str, Any], step: int) -> None:
        milliseconds = round(1000 * time.time())
        metrics = [
            self._mlflow.entities.Metric(_mlflow_name(key), float(value), milliseconds, step)
            for key, value in result.items()
            if isinstance(value, int | float)
        ]
        # Synchronous, so that a checkpoint never holds a step that the tracker lacks.
        self._client.log_batch(self.run_id, metrics=metrics, synchronous=True)

    def _end(self, status: Status) -> None:
        self._client.set_terminated(self.run_id, _MLFLOW_STATUSES[status])


@contextmanager
def _exit_hooks_restored() -> Iterator[None]:
    """W&B patches `sys.exit` and `sys.excepthook` to learn the exit code, which we pass it."""
    before = sys.exit, sys.excepthook
    try:
        yield
    finally:
        sys.exit, sys.excepthook = before


@contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """MLflow creates a database's tables on first use, and fails if two trials do that at once."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            cache_dir().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_dir() / "mlflow.lock"))
        yield


def _text(value: object) -> str | None:
    """On the command line, a name such as 2024 arrives as a number."""
    return None if value is None else str(value)


def _mlflow_name(key: str) -> str:
    """Replace the characters that MLflow refuses in a name."""
    return re.sub(r"[^\w./ -]", "_", key)
