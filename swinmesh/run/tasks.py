"""The task of a run, or the one that reads some weights."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from inspect import signature
from typing import Any, NoReturn

import numpy as np
import torch

from swinmesh.configs.compose import instance
from swinmesh.configs.schema import Config
from swinmesh.data.dataset import Dataset
from swinmesh.engine import curriculum, metrics
from swinmesh.engine.precision import Precision
from swinmesh.engine.settings import TaskSettings
from swinmesh.engine.tasks.base import OWN, Run, Task, has_own_head, has_own_scores, problem_of
from swinmesh.engine.tasks.classify import Classify
from swinmesh.engine.tasks.distill import Distill
from swinmesh.engine.tasks.multilabel import Multilabel, Ranked
from swinmesh.engine.tasks.regress import Regress
from swinmesh.engine.tasks.simmim import SimMIM
from swinmesh.engine.user_code import check_task, check_unknowns
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.plugins import resolve
from swinmesh.swin import edits
from swinmesh.swin.model import Swin
from swinmesh.swin.settings import Resolution
from swinmesh.swin.weights.create import is_the_users
from swinmesh.swin.weights.sources import Weights

log = logging.getLogger(__name__)

BUILT_IN: dict[str, type[Task]] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "regress": Regress,
    "simmim": SimMIM,
}
"""By the problem that weights record."""


def of_config(config: Config) -> Task:
    if not isinstance(task := instance(config.task, "task"), Task):
        raise UserError("task._target_ must be a subclass of swinmesh.engine.Task.")
    return task


def without_teacher(config: Config) -> Task:
    """For a command that takes no training step."""
    return Classify() if resolve(config.task, "task") is Distill else of_config(config)


def best_metric(config: Config, task: Task | None = None) -> metrics.Metric:
    """What picks the best checkpoint or trial, with its direction."""
    task = task or of_config(config)
    if type(task).metrics is Task.metrics and config.train.best_metric:
        fields = *task.score_fields, metrics.LOSS
        averaged = [metric.of_ema.name for metric in fields if config.ema.enabled]
        metrics.check_is_field(config.train.best_metric, [*(m.recorded for m in fields), *averaged])
    return metrics.chosen(config.train, task.score_fields)


def head_of(task: Task | None) -> edits.Modify | None:
    """What gives a Swin the task's own head, if it has one."""
    return partial(_put_head, task) if task and has_own_head(task) else None


def _put_head(task: Task, swin: Swin) -> None:
    swin.head = task.build_head(swin.num_features, swin.num_classes).to(swin.norm.weight)


def set_up(task: Task, config: Config, dataset: Dataset, device: torch.device) -> None:
    phases = curriculum.phases(config.curriculum, config.resolution)
    smaller = [phase.reduced for phase in phases if phase.reduced]
    set_up_for(task, config, dataset.classes, dataset.statistics, device, smaller)
    if hasattr(task.loss, "reads") or isinstance(task, Classify) or dataset.train is None:
        return
    targets = dataset.train.targets
    if len(partial_rows := targets[np.isnan(targets).any(1)][:8]):
        rows = Precision.choose(config.train.precision, device).tensor(partial_rows.tolist())
        features = config.model.width << (len(config.model.depths) - 1)
        check_unknowns(task, rows, features, config.resolution.shape)


def set_up_for(
    task: Task,
    config: Config,
    classes: tuple[str, ...],
    statistics: Mapping[str, Any],
    device: torch.device,
    smaller: Sequence[Resolution] = (),
) -> None:
    check_model(config, task)
    data, counts = config.data, statistics.get("counts") or _UnknownCounts()
    precision = Precision.choose(config.train.precision, device)
    sizes = config.resolution, *smaller
    task.setup(
        Run(classes, counts, data.mean, data.std, precision, statistics, sizes, data.is_bands)
    )
    check_task(task, len(classes), config.resolution.shape)


def check_model(config: Config, task: Task) -> None:
    if (decoder := config.model.decoder) == task._decoder:
        return
    if decoder:
        raise UserError(
            f"{type(task).__name__} cannot read the pixels of model.decoder={decoder}. Leave that "
            "out, or set task=simmim."
        )
    raise UserError(
        f"{type(task).__name__} needs a model with a decoder. Of the exports, only "
        "format=safetensors always holds one, and predict.embeddings=true needs none. In "
        f'Python, give create_model decoder="{task._decoder}".'
    )


def check_rebalancing(config: Config, task: Task) -> None:
    if isinstance(getattr(task, "class_weights", None), str) and config.data.sampler == "balanced":
        raise UserError(
            "data.sampler=balanced evens out the classes already, so task.class_weights=balanced "
            "would favour the rare ones a second time. Keep one: set task.class_weights=null, or "
            "data.sampler=uniform."
        )


class _UnknownCounts(Sequence[int]):
    """`Run.counts` for weights that do not record them. Only a task that reads them is refused."""

    def __len__(self) -> NoReturn:
        raise UserError(
            "The task reads run.counts, the training images of each class, which only a run's "
            "checkpoints record. Score one of those, or pass the counts to the task yourself."
        )

    def __getitem__(self, index: Any) -> NoReturn:
        self.__len__()


def of_weights(config: Config, weights: Weights, passed: Task | None = None) -> Task:
    """The task that the user names, or else the one that the weights record."""
    stated, reader = weights.metadata.problem, weights.metadata.reader
    is_named = config.given & {"task", "task._target_"} or not config.task.is_default
    if not (passed or is_named):
        return _recorded(config, weights)
    task = passed or without_teacher(_with_options(config, config.task, weights))
    if (stated, type(task)) == ("multilabel", Classify):
        log.info(f"{weights.source} is a multi-label model. Its logits are ranked, with no loss.")
        return Ranked()
    if stated == OWN:
        names = [kind.__name__ for kind in type(task).__mro__]
        fits, trained = reader in names if reader else problem_of(task) == OWN, "a task of your own"
    else:
        fits, trained = stated is None or isinstance(task, BUILT_IN[stated]), f"task={stated}"
    if not fits:
        raise UserError(
            f"{weights.source} was trained for {trained}{f' ({reader})' if reader else ''}, so its "
            f"outputs mean nothing to {type(task).__name__}. Leave the task out, derive yours from "
            "that one, or fine-tune the weights first, with model.weights."
        )
    return task


def _with_options(config: Config, task: TaskSettings, weights: Weights) -> Config:
    """With `task`, and the keys that its scores depend on: the user's, or else the weights'."""
    options = {}
    if weights.metadata.problem == "simmim":
        taken = signature(resolve(task, "task")).parameters
        options = {k: v for k, v in weights.metadata.options.items() if k in taken}
        options |= {k: v for k, v in config.task.options.items() if f"task.{k}" in config.given}
    return config.model_copy(update={"task": task.model_copy(update=options)})


def _recorded(config: Config, weights: Weights) -> Task:
    """For safety, only a class in the user's own code is imported without being named."""
    stated = weights.metadata
    if stated.reader and stated.config:
        plugin = TaskSettings(**stated.config["task"])
        if is_the_users(plugin, "task"):
            log.info(f"Reading the outputs with {plugin.target}.")
            return of_config(_with_options(config, plugin, weights))
    if stated.problem == OWN:
        raise UserError(
            f"{weights.source} was trained for {stated.reader or 'a task of your own'}, and only "
            "that task can read its outputs. Name its class with task._target_, or pass it to "
            "swinmesh.evaluate as task=."
        )
    plugin = TaskSettings(
        _target_=f"swinmesh.engine.{BUILT_IN[stated.problem or 'classify'].__name__}"
    )
    return of_config(_with_options(config, plugin, weights))


def for_scoring(
    task: Task, config: Config, weights: Weights, classes: tuple[str, ...], device: torch.device
) -> Task:
    """Set up with what the weights record of their training split, if any score depends on that."""
    if isinstance(task, Classify) and not has_own_scores(task):
        return task  # Its `setup` may load a teacher.
    statistics = weights.metadata.statistics
    if "counts" not in statistics and isinstance(getattr(task, task.weights_key, None), str):
        task = copy(task)
        setattr(task, task.weights_key, None)  # They weigh only the training loss.
    set_up_for(task, config, classes, statistics, device)
    return task
