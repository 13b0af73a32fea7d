"""What the loop, the evaluation and the commands ask of a task."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import getattr_static
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor, nn

from swinmesh.data.targets.base import Target
from swinmesh.engine.metrics import LOSS, Metric
from swinmesh.engine.precision import Precision
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.swin.settings import Resolution

Rows = dict[str, np.ndarray]
"""What `Task.summarize` has kept of each scored image, in the order of the split."""
Function = TypeVar("Function", bound=Callable[..., Any])

IS_SCORED = "is_scored"
"""An entry of a summary, which is false for an image that there is nothing to score in."""
OWN = "own"
"""The problem of a task whose outputs only its own code can read."""
_MEANING = "target_kind", "build_head", "predicted_values", "prediction_records"
"""The members that decide what a model's outputs stand for."""
_SCORING = "draw_targets", "score_fields", "summarize", "compute_scores"


class Run(NamedTuple):
    """What a task is told before training."""

    classes: tuple[str, ...]
    """The names of the model's outputs: classes, or the columns of numbers."""
    counts: Sequence[int]
    """The training images of each class, or with a value in each column."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """The images are normalised with these two."""
    precision: Precision
    """It gives the `device` and `dtype` of the loss's arguments."""
    statistics: Mapping[str, Sequence[float]] = MappingProxyType({})
    """Of the training split's targets, such as their `mean` and `std`, for each output."""
    resolutions: Sequence[Resolution] = ()
    """The model's settings and its image size; then those of a curriculum's smaller phases."""
    has_bands: bool = False
    """Whether the images are read as bands. A normalised value of exactly 0 then has no data."""


class Draw(NamedTuple):
    """What keys a random target. Scores and predictions have the same seed and step in any run."""

    keys: Sequence[int]
    """Each image's position in the global batch, or in the scored split."""
    seed: int = 0
    step: int = -1


class Scored(NamedTuple):
    """An evaluation, as a report gets it."""

    rows: Rows
    classes: Sequence[str]
    images: Callable[[], Iterator[str]]
    """The name of each row's image."""


class Report(NamedTuple):
    """A file that `eval` writes: a table if it has `columns`, and otherwise a plot."""

    file: str
    make: Callable[[Scored], Any]
    """Gives the table's rows, or a Matplotlib figure."""
    columns: tuple[str, ...] = ()
    key: str | None = None
    """The key of `eval` that asks for it. Without one, it is always written."""


def _predictions(scored: Scored) -> Iterator[tuple[str, str, float | None, float]]:
    values = scored.rows["true"].tolist(), scored.rows["predicted"].tolist()
    for image, *pair in zip(scored.images(), *values, strict=True):
        for name, true, predicted in zip(scored.classes, *pair, strict=True):
            yield image, name, None if math.isnan(true) else true, predicted


PREDICTIONS = Report(
    "predictions.csv", _predictions, ("image", "class", "label", "predicted"), "predictions"
)


def capturable(*attributes: str) -> Callable[[Function], Function]:
    """Marks a loss that a CUDA graph may replay: it reads only these attributes of its task."""

    def mark(loss: Function) -> Function:
        loss.reads = attributes  # type: ignore[attr-defined]
        return loss

    return mark


class Task:
    """Losses and summaries are per image, so no result depends on the ranks or micro-batches.

    Defaults are on the class, so that a subclass need not call a constructor.
    """

    target_kind: Target = Target()
    score_fields: Sequence[Metric] = (LOSS,)
    """What `compute_scores` gives. The first one picks the best checkpoint."""
    config_defaults: Mapping[str, Any] = {"train.label_smoothing": 0.0, "mixup.enabled": False}
    """Values for the keys that the user has not set."""
    report_files: Sequence[Report] = (PREDICTIONS,)
    weights: Tensor | None = None
    """[classes] What each output counts for in the loss, on the device."""
    weights_key = ""
    """The argument that `weights` come from, if the user chooses them."""
    output_units: Sequence[Sequence[float]] | None = None
    """A mean and a deviation for each output, by which the model scales what its head gives."""
    fingerprint: str | None = None
    """Identifies what the loss depends on apart from its config. A resume refuses a change in
    it."""
    _problem = OWN
    _decoder: str | None = None
    """The `model.decoder` that it needs."""

    @property
    def _options(self) -> dict[str, Any]:
        """The arguments that scores depend on. Weights record them."""
        return {}

    def setup(self, run: Run) -> None:
        """Once on every rank, before the first step of each launch."""

    def build_head(self, features: int, classes: int) -> nn.Module:
        """A module on the pooled [n, features]. Unless this is overridden, the head is linear."""
        return nn.Linear(features, classes)

    def draw_targets(self, targets: Tensor, images: Tensor, draw: Draw) -> Tensor:
        """The targets, for a task that makes them itself."""
        return targets

    def model_inputs(self, targets: Tensor) -> dict[str, Tensor]:
        """What the model gets beside the images."""
        return {}

    def loss(self, outputs: Tensor, targets: Tensor, images: Tensor) -> Tensor:
        """The model's outputs, [n, classes] targets and the [n, bands, H, W] images -> [n]"""
        raise UserError(f"{type(self).__name__} needs a method loss(outputs, targets, images).")

    def metrics(self, outputs: Tensor, targets: Tensor, images: Tensor) -> dict[str, Tensor]:
        """More fields for each evaluation, as [n] values that it averages over the images."""
        return {}

    def predicted_values(self, outputs: Tensor) -> Tensor:
        """[n, classes] What the outputs say, in the terms of the targets."""
        return outputs

    def summarize(self, outputs: Tensor, targets: Tensor, images: Tensor) -> dict[str, Tensor]:
        """What scores and reports need of each image, with its `loss`. All ranks gather it."""
        loss = self.loss(outputs, targets.to(outputs.dtype), images)
        if tuple(self.score_fields) == (LOSS,):  # No score rests on what the outputs say.
            return {"predicted": self.predicted_values(outputs), "true": targets, "loss": loss}
        predicted = values_of(self, outputs, targets.shape[1])
        return {"predicted": predicted, "true": targets, "loss": loss}

    def compute_scores(self, rows: Rows) -> dict[str, float]:
        """The `score_fields` of a whole split."""
        return {}

    def prediction_records(
        self, outputs: Tensor, classes: Sequence[str], top: int
    ) -> list[dict[str, Any]]:
        """What `predict` gives for each image. `top` limits a list of classes."""
        values = values_of(self, outputs, len(classes)).tolist()
        return [{"values": dict(zip(classes, row, strict=True))} for row in values]

    def pictures(self, outputs: Tensor, targets: Tensor, images: Tensor) -> Tensor | None:
        """[n, bands, height, width] Normalised pictures of the outputs, if they are images."""
        return None

    def explained_output(self, outputs: Tensor) -> Tensor:
        """[n] What a heat map shows the cause of."""
        return outputs[:, 0]


def values_of(task: Task, outputs: Tensor, classes: int) -> Tensor:
    """The task's `predicted_values`. In another shape, they would be broadcast over the targets."""
    values, wanted = task.predicted_values(outputs), [len(outputs), classes]
    if (found := shape_of(values)) != wanted:
        raise UserError(
            f"{type(task).__name__}.predicted_values gives {found} for outputs of "
            f"{shape_of(outputs)}. It must give a value for each image and target column: {wanted}."
        )
    return values


def drawn_targets(task: Task, images: Tensor) -> Tensor:
    """For a prediction. They are the same for every image, so its neighbours change nothing."""
    return task.draw_targets(images.new_empty(len(images), 0), images, Draw([0] * len(images)))


def shape_of(values: object) -> list[int] | str:
    return list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"


def built_in_of(task: Task) -> type[Task]:
    return next(kind for kind in type(task).__mro__ if "_problem" in vars(kind))


def _overrides(task: Task, *names: str) -> bool:
    base = built_in_of(task)
    return any(getattr_static(task, name) is not getattr_static(base, name) for name in names)


def problem_of(task: Task) -> str:
    """The built-in task that reads this one's outputs as it does itself, or else `OWN`."""
    return OWN if _overrides(task, *_MEANING) else built_in_of(task)._problem


def reader_of(task: Task) -> str | None:
    """The name of the user's class that gives the outputs their meaning or their scores."""
    if problem_of(task) != OWN and not _overrides(task, *_SCORING):
        return None
    kind = next(k for k in type(task).__mro__ if vars(k).keys() & {*_MEANING, *_SCORING})
    return (type(task) if kind is built_in_of(task) else kind).__name__


def has_own_head(task: Task) -> bool:
    return _overrides(task, "build_head")


def has_own_scores(task: Task) -> bool:
    """Whether an evaluation runs the user's code."""
    return _overrides(task, "metrics") or reader_of(task) is not None


def one_for_each(key: str, wanted: Sequence[float], classes: Sequence[str]) -> list[float]:
    """Check a key's list of weights."""
    values = list(map(float, wanted))
    if len(values) != len(classes):
        raise UserError(
            f"task.{key} has {len(values)} numbers, and the data has {len(classes)} "
            f"classes. Give one for each, in this order: {first_few(classes, 10)}."
        )
    if not any(values) or not all(0 <= value < math.inf for value in values):
        raise UserError(f"task.{key} must be finite and 0 or more, and not all 0.")
    return values


def by_column(
    true: np.ndarray, predicted: np.ndarray, *scores: Callable[[np.ndarray, np.ndarray], float]
) -> dict[int, list[float]]:
    """The scores of each column over its known targets. They are NaN if an output is not finite."""
    found = {}
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns of each undefined score.
        for column, known in enumerate(~np.isnan(true.T)):
            if known.any():
                own, outputs = (x[known, column].astype(np.float64) for x in (true, predicted))
                is_sound = np.isfinite(outputs).all()
                found[column] = [float(f(own, outputs)) if is_sound else math.nan for f in scores]
    return found


def means(metrics: Sequence[Metric], columns: Mapping[int, list[float]]) -> dict[str, float]:
    values = np.mean([*columns.values()], 0).tolist()
    return {metric.name: value for metric, value in zip(metrics, values, strict=True)}
