"""One class for each image."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from swinmesh.data.targets.base import CLASSES
from swinmesh.engine.metrics import Metric
from swinmesh.engine.tasks import base
from swinmesh.engine.tasks.base import Report, Rows, Run, Scored, Task, values_of
from swinmesh.runtime import text
from swinmesh.runtime.errors import UserError
from swinmesh.swin.weights.class_names import readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TICKS = 50
_MOST_CELLS = 1000
"""The most cells on a side of the confusion plot, which is about that many pixels wide."""


def _predictions(scored: Scored) -> Iterator[tuple[str, str, str, float]]:
    columns = (scored.rows[key].tolist() for key in ("true", "predicted", "probability"))
    for image, label, predicted, share in zip(scored.images(), *columns, strict=True):
        yield image, scored.classes[label], scored.classes[predicted], round(share, 6)


def _per_class(scored: Scored) -> Iterator[tuple[str, str, int, float, float]]:
    labels, names = scored.rows["true"], readable(scored.classes)
    top1, top5 = (np.bincount(labels, scored.rows[key]).tolist() for key in ("top1", "top5"))
    for label, n in sorted(Counter(labels.tolist()).items()):
        yield scored.classes[label], names[label], n, 100 * top1[label] / n, 100 * top5[label] / n


def _pairs(scored: Scored) -> Counter[tuple[int, int]]:
    return Counter(
        zip(scored.rows["true"].tolist(), scored.rows["predicted"].tolist(), strict=True)
    )


def _confusion(scored: Scored) -> Iterator[tuple[str, str, int]]:
    for (label, predicted), count in sorted(_pairs(scored).items()):
        yield scored.classes[label], scored.classes[predicted], count


def _plot_confusion(scored: Scored) -> "Figure":
    """A row for each class in the data. Predictions of all other classes share a last column.

    Very many classes are drawn in groups of neighbours.
    """
    from matplotlib.figure import Figure

    pairs, names = _pairs(scored), readable(scored.classes)
    present = sorted({label for label, _ in pairs})
    group = -(-len(present) // _MOST_CELLS)
    place = {label: index // group for index, label in enumerate(present)}
    size = place[present[-1]] + 1
    outside = any(predicted not in place for _, predicted in pairs)
    counts = np.zeros((size, size + outside), np.int32)
    for (label, predicted), count in pairs.items():
        counts[place[label], place.get(predicted, -1)] += count
    shares = np.divide(100 * counts, counts.sum(1, keepdims=True), dtype=np.float32)

    side = min(14, 4 + 0.35 * len(present))
    figure = Figure((side + 1, side), layout="constrained")
    unit = f", in groups of {group} classes" if group > 1 else ""
    axes = figure.add_subplot(xlabel=f"Predicted{unit}", ylabel=f"Label{unit}")
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
    figure.colorbar(image, label="% of the label's images", shrink=0.7)
    if len(present) <= _MOST_TICKS:
        ticks = [text.one_line(names[label].split(",")[0][:24]) for label in present]
        columns = [*ticks, "(other)"] if outside else ticks
        axes.set_yticks(range(len(ticks)), ticks, parse_math=False)
        axes.set_xticks(range(len(columns)), columns, rotation=90, parse_math=False)
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", c=colour, size=7)
    return figure


class Classify(Task):
    """Cross-entropy. For a loss or metrics of your own, override `loss` or `metrics`."""

    target_kind = CLASSES
    score_fields = (
        Metric("top1", title="top-1", is_percent=True),
        Metric("top5", title="top-5", is_percent=True),
        Metric("balanced_top1", title="balanced top-1", is_percent=True),
        Metric("macro_f1", title="macro F1", is_percent=True),
    )
    config_defaults: Mapping[str, Any] = {}
    report_files = (
        Report(
            "predictions.csv",
            _predictions,
            ("image", "label", "predicted", "probability"),
            "predictions",
        ),
        Report(
            "per_class.csv", _per_class, ("class", "name", "count", "top1", "top5"), "per_class"
        ),
        Report("confusion.csv", _confusion, ("label", "predicted", "count"), "confusion"),
        Report("confusion.png", _plot_confusion, key="confusion"),
    )
    class_weights: Literal["balanced"] | Sequence[float] | None = None
    weights_key, _problem = "class_weights", "classify"

    def __init__(self, class_weights: Literal["balanced"] | Sequence[float] | None = None) -> None:
        self.class_weights = class_weights

    def setup(self, run: Run) -> None:
        if self.class_weights is not None:
            self.weights = run.precision.tensor(_weights(self.class_weights, run))

    @base.capturable("weights")
    def loss(self, logits: Tensor, targets: Tensor, images: Tensor) -> Tensor:
        """[n, classes] logits and soft targets, and the [n, bands, H, W] images -> [n]"""
        return F.cross_entropy(logits, targets, self.weights, reduction="none")

    def predicted_values(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def summarize(self, logits: Tensor, labels: Tensor, images: Tensor) -> dict[str, Tensor]:
        # A class may be ruled out with -inf; NaN and +inf mean that the model has broken down.
        finite, predicted = logits.amax(1).isfinite(), logits.argmax(1)
        top1 = (predicted == labels) & finite
        among = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) & finite
        return {
            "true": labels,
            "predicted": predicted,
            "probability": values_of(self, logits, logits.shape[1]).amax(1),
            "finite": finite,
            "top1": top1,
            "top5": top1 | among,
            "loss": F.cross_entropy(logits.double(), labels, reduction="none"),
        }

    def compute_scores(self, rows: Rows) -> dict[str, float]:
        """Recall is a mean over the classes with images, and F1 also over those predicted."""
        labels, count = rows["true"], len(rows["true"])
        size = 1 + max(labels.max(), rows["predicted"].max())
        labelled, right = np.bincount(labels, None, size), np.bincount(labels, rows["top1"], size)
        both = labelled + np.bincount(rows["predicted"], rows["finite"], size)
        return {
            "top1": 100 * float(right.sum()) / count,
            "top5": 100 * float(rows["top5"].sum()) / count,
            "balanced_top1": 100 * float(np.mean(right[labelled > 0] / labelled[labelled > 0])),
            "macro_f1": 100 * float(np.mean(2 * right[both > 0] / both[both > 0])),
        }

    def prediction_records(
        self, logits: Tensor, classes: Sequence[str], top: int
    ) -> list[dict[str, Any]]:
        shares = values_of(self, logits, len(classes))
        return [{"top": own} for own in likeliest(shares, classes, top)]

    def explained_output(self, logits: Tensor) -> Tensor:
        return logits.amax(1)


def likeliest(shares: Tensor, classes: Sequence[str], top: int) -> list[list[dict[str, Any]]]:
    best, names = shares.topk(min(top, len(classes))), readable(classes)
    return [
        [
            {"index": i, "class": classes[i], "name": names[i], "probability": value}
            for i, value in zip(rows, values, strict=True)
        ]
        for rows, values in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def _weights(wanted: str | Sequence[float], run: Run) -> list[float]:
    if not isinstance(wanted, str):
        return base.one_for_each("class_weights", wanted, run.classes)
    if wanted != "balanced":
        raise UserError(f"task.class_weights is balanced or a list, not {wanted!r}.")
    each = sum(run.counts) / sum(count > 0 for count in run.counts)
    return [each / count if count else 0.0 for count in run.counts]
