"""Scoring a model so that every image counts once, on any number of ranks."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from swinmesh.engine.precision import Precision
from swinmesh.engine.step import pad
from swinmesh.engine.tasks.base import IS_SCORED, Draw, Rows, Task, problem_of
from swinmesh.engine.user_code import check_outputs, check_per_sample
from swinmesh.parallel.model import ParallelModel
from swinmesh.runtime import terminal
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.heartbeat import Stalled, Wait
from swinmesh.runtime.world import World

log = logging.getLogger(__name__)

PICTURES = 8
"""How many of a split's first images are shown, by a task that makes pictures."""
# What result.json holds beside the scores.
_RESERVED_NAMES = (
    *("task", "loss", "count", "skipped", "step", "val_loss", "checkpoint", "ema"),
    *("finished_early", "precision", "loader", "compute", "image_size", "split", "copies"),
)


class Feed(Protocol):
    """One rank's batches: `images`, `labels`, `indices`, and the names of `skipped` files."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


class Evaluation(NamedTuple):
    fields: dict[str, Any]
    """The task's scores, the `loss`, the `count` of images, and the names of the `skipped`."""
    samples: np.ndarray
    """The images that were scored, in order."""
    rows: Rows
    pictures: Tensor | None
    """The task's, for the first images."""


class Interrupted(Exception):
    """The ranks agreed to give up an evaluation."""


def shard(samples: range, world: World) -> range:
    """This rank's part of `samples`. The parts are unpadded, so some may be shorter, or empty."""
    return samples[world.rank :: world.size]


def infer(
    model: ParallelModel,
    task: Task,
    images: Tensor,
    targets: Tensor,
    held: list[int],
    micro_batch: int | None,
) -> Tensor:
    """The outputs for this rank's `images`. `held` bounds each tp rank's number of images."""
    parts = []
    for counts in model.layout.passes(held, micro_batch):
        count, size = counts[model.tp_rank], max(1, counts[model.tp_rank])
        own, images = images[:count], images[count:]
        more, targets = task.model_inputs(pad(targets[:count], size)), targets[count:]
        outputs = model(pad(own, size), counts, None, **more)
        parts.append(check_outputs(outputs, size, model.swin, task)[: len(own)])
    return torch.cat(parts)


class Tally:
    """A few numbers for each of one rank's images. They stay on the device until `total`."""

    def __init__(self, task: Task, ranks: int = 1) -> None:
        self._task, self._samples = task, list[int]()
        self._pictures: dict[int, Tensor] = {}
        self._wanted = -(-PICTURES // ranks) if task._decoder else 0
        self._rows: dict[str, list[Tensor]] = {}
        self._sums: dict[str, Tensor] = {}
        self._broken: Any = 0

    def add(self, outputs: Tensor, batch: Any) -> None:
        task, count = self._task, len(outputs)
        self._samples += batch.indices.tolist()
        if (lacking := self._wanted - len(self._pictures)) > 0:
            made = task.pictures(*(x[:lacking] for x in (outputs, batch.labels, batch.images)))
            self._pictures |= zip(batch.indices.tolist(), () if made is None else made.cpu())  # noqa: B905
        self._broken += (~outputs.flatten(1).amax(1).isfinite()).sum()
        summary = task.summarize(outputs, batch.labels, batch.images)
        check_per_sample(summary["loss"], count, "The task's loss")
        for name, values in summary.items():
            self._rows.setdefault(name, []).append(values)
        targets = batch.labels.to(outputs) if batch.labels.is_floating_point() else batch.labels
        for name, values in task.metrics(outputs, targets, batch.images).items():
            _check_name(name, [metric.name for metric in task.score_fields])
            values = check_per_sample(values, count, f"The task's metric {name}")
            values = values.where(summary[IS_SCORED], 0) if IS_SCORED in summary else values
            self._sums[name] = self._sums.get(name, 0) + values.double().sum()

    def total(self, world: World, skipped: list[str]) -> Evaluation:
        """The same on every rank, since each scores all images in the order of the split."""
        own = {name: torch.cat(parts).cpu().numpy() for name, parts in self._rows.items()}
        sums = {name: total.item() for name, total in self._sums.items()}
        every = world.gather((self._samples, own, sums, skipped, int(self._broken), self._pictures))
        samples, parts, totals, names, broken, made = zip(*every, strict=True)
        if not (held := [part for part in parts if part]):
            raise UserError("No validation image could be read. `swinmesh check-data` says why.")
        indices = np.array([sample for rank in samples for sample in rank])
        rows = {name: np.concatenate([part[name] for part in held]) for name in held[0]}
        order = np.argsort(indices)
        order = order[rows.pop(IS_SCORED)[order]] if IS_SCORED in rows else order
        rows, count = {name: values[order] for name, values in rows.items()}, len(order)
        if not count:
            raise UserError("No validation image has any data to score. Check data.nodata.")
        if sum(broken) and world.is_main:
            log.warning(
                f"{sum(broken)} of {count} images gave non-finite logits, and count as wrong."
            )
        fields = _checked(self._task.compute_scores(rows), self._task) | {
            "loss": float(rows["loss"].mean(dtype=np.float64)),
            "count": count,
            "skipped": sorted(name for rank in names for name in rank),
            "task": problem_of(self._task),
        }
        for name in dict.fromkeys(name for rank in totals for name in rank):
            fields[name] = math.fsum(rank.get(name, 0) for rank in totals) / count
        pictures = {sample: picture for rank in made for sample, picture in rank.items()}
        first = [pictures[sample] for sample in sorted(pictures)[:PICTURES]]
        return Evaluation(fields, indices[order], rows, torch.stack(first) if first else None)


def _check_name(name: str, taken: list[str]) -> None:
    if name in (*taken, *_RESERVED_NAMES) or name.startswith(("ema_", "best_")):
        raise UserError(f"The task's metric {name} has the name of one of our fields.")


def _checked(scores: Mapping[str, Any], task: Task) -> dict[str, Any]:
    wanted = [metric.name for metric in task.score_fields if metric.name != "loss"]
    if set(wanted) != scores.keys():
        raise UserError(
            f"The task's compute_scores gives {list(scores)}, and its score_fields name {wanted}."
        )
    for name in wanted:
        _check_name(name, [])
    return {name: float(scores[name]) for name in wanted}


def evaluate(
    model: ParallelModel,
    feed: Feed,
    world: World,
    precision: Precision,
    task: Task,
    *,
    ruled_out: Tensor | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    micro_batch: int | None = None,
) -> Evaluation:
    """Score the ranks' feeds together.

    `ruled_out` marks the classes whose logits are masked. A tp group takes `micro_batch` images at
    a time.
    """
    tally, skipped = Tally(task, world.size), list[str]()
    blank = torch.zeros(0, *model.swin.resolution.shape, device=world.device, dtype=precision.dtype)
    (rounds,) = world.largest(len(feed))
    # An error on one rank is shared in the next collective, so that all ranks raise it together.
    batches, problem = iter(feed), ""
    with model.evaluating(), terminal.progress() as bar:
        for _ in bar.track(range(rounds), description="Scoring"):
            batch = None
            try:
                with Wait("the next batch to score", is_for_data=True):
                    batch = next(batches, None)
            except UserError as error:
                problem = str(error)
            except Stalled as error:
                problem = "" if should_stop() else str(error)
            images = blank if batch is None else batch.images
            skipped += [] if batch is None else batch.skipped
            own = [len(images) if rank == model.tp_rank else 0 for rank in range(model.layout.tp)]
            failed, stop, *widest = world.largest(bool(problem), should_stop(), *own)
            if failed:
                raise UserError(max(world.gather(problem)))
            if stop:
                raise Interrupted
            # A sharded model needs every rank in every pass.
            held = widest if model.layout.sharded else own
            if not any(held):
                continue
            labels, keys = (blank, []) if batch is None else (batch.labels, batch.indices)
            targets = task.draw_targets(labels, images, Draw(keys))
            with precision.autocast():
                outputs = infer(model, task, images, targets, held, micro_batch).to(precision.dtype)
            if ruled_out is not None:
                outputs = outputs.masked_fill(ruled_out.to(outputs.device), -torch.inf)
            try:
                if batch is not None and len(images):
                    tally.add(outputs, batch._replace(labels=targets))
            except UserError as error:
                problem = str(error)

    if problem := max(world.gather(problem)):
        raise UserError(problem)
    with Wait("the scores", is_progress=True):
        return tally.total(world, skipped)
