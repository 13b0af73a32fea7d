"""Scoring a model so that every image counts once, on any number of ranks."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh import terminal
from swinmesh.engine.precision import Precision
from swinmesh.engine.step import pad
from swinmesh.errors import UserError
from swinmesh.parallel.model import ParallelModel
from swinmesh.parallel.world import World

log = logging.getLogger(__name__)


class Feed(Protocol):
    """One rank's batches, each with `images`, `labels` and the names of `skipped` files."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


class Score(NamedTuple):
    top1: float
    top5: float
    loss: float
    count: int  # type: ignore[assignment]
    skipped: list[str]

    def __str__(self) -> str:
        left_out = f" ({len(self.skipped)} skipped)" if self.skipped else ""
        return (
            f"top-1 {self.top1:.2f} %  top-5 {self.top5:.2f} %  loss {self.loss:.4f}  "
            f"count {self.count}{left_out}"
        )


class Interrupted(Exception):
    """The ranks agreed to give up an evaluation."""


def shard(samples: range, world: World) -> range:
    """This rank's part of `samples`. The parts are unpadded, so some may be shorter, or empty."""
    return samples[world.rank :: world.size]


def evaluate(
    model: ParallelModel,
    feed: Feed,
    world: World,
    precision: Precision,
    *,
    on_batch: Callable[[Any, Tensor], None] | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> Score:
    """Score the ranks' feeds together. `on_batch` sees this rank's batches and their logits."""
    # Top-1 hits, top-5 hits, loss, images with non-finite logits.
    scored, sums = 0, torch.zeros(4, dtype=torch.float64, device=world.device)
    skipped: list[str] = []
    blank = sums.new_zeros(0, 3, *model.module.image_size, dtype=precision.dtype)
    (rounds,) = world.largest(len(feed))
    batches = iter(feed)
    with model.evaluating() as module, terminal.progress() as bar:
        for _ in bar.track(range(rounds), description="Scoring"):
            batch, problem = None, ""
            try:
                batch = next(batches, None)
            except UserError as error:
                problem = str(error)
            images = blank if batch is None else batch.images
            skipped += [] if batch is None else batch.skipped
            failed, stop, widest = world.largest(bool(problem), should_stop(), len(images))
            if failed:
                raise UserError(max(world.gather(problem)))
            if stop:
                raise Interrupted
            # A sharded model needs every rank in every pass; the filler's logits are cut off.
            count = widest if model.layout.sharded else len(images)
            if not count:
                continue
            with precision.autocast():
                logits = module(pad(images, count))[: len(images)].to(precision.dtype)
            if batch is not None and len(images):
                scored += len(images)
                sums += _tally(logits, batch.labels)
                if on_batch:
                    on_batch(batch, logits)

    ranks = world.gather(([scored, *sums.tolist()], skipped))
    count_, top1, top5, loss, broken = (math.fsum(r[0][i] for r in ranks) for i in range(5))
    skipped = sorted(name for _, names in ranks for name in names)
    if not count_:
        raise UserError("No validation image could be read. `swinmesh check-data` says why.")
    if broken and world.is_main:
        log.warning(
            f"{broken:.0f} of {count_:.0f} images gave non-finite logits, and count as wrong."
        )
    return Score(100 * top1 / count_, 100 * top5 / count_, loss / count_, int(count_), skipped)


def verdicts(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each image: right at top-1, right at top-5, and wrong because its logits are broken."""
    # A class may be ruled out with -inf; NaN and +inf mean that the model has broken down.
    sound = logits.amax(1).isfinite()
    first = (logits.argmax(1) == labels) & sound
    among = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) & sound
    return first, first | among, ~sound


def _tally(logits: Tensor, labels: Tensor) -> Tensor:
    top1, top5, broken = verdicts(logits, labels)
    loss = F.cross_entropy(logits.double(), labels, reduction="none")
    columns = [top1, top5, loss, broken]
    return torch.stack([column.double() for column in columns]).sum(1)
