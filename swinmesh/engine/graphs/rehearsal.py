"""Timing and checking a captured step against the eager one, without changing the run's state."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.engine.graphs.capture import CapturedStep, restored
from swinmesh.engine.step import Pass, TrainStep
from swinmesh.swin.numerics import rounding_limit, uses_tf32

WORST_TENSOR = 5
"""A single tensor's error may be this many times the limit."""
UPDATE_LIMIT = 1e-3
"""The limit for the weight update. It is loose, as the update is small next to the weights."""
RATE = 1e-2
LOSS_SCALE = 2.0**8
"""The cap on the loss scale during the check. A run's initial scale may overflow."""
ROUNDS = 2


class Gap(NamedTuple):
    what: str
    gap: float
    limit: float


class Times(NamedTuple):
    host: float
    """Seconds until all the work is queued."""
    total: float
    """Seconds until it is done."""


def noise_batch(step: TrainStep, seed: int) -> tuple[Tensor, Tensor]:
    """Images and targets of the shape of this rank's share."""
    module, device, dtype = step.model.swin, step.precision.device, step.precision.dtype
    random, count = torch.Generator(device).manual_seed(seed), len(step.share)
    shape = count, *module.resolution.shape
    images = torch.randn(shape, generator=random, device=device, dtype=dtype)
    scores = torch.randn(count, module.num_classes, generator=random, device=device, dtype=dtype)
    return step.with_targets(seed, images, F.softmax(4 * scores, 1))


def time_ordinary(step: TrainStep) -> Times:
    """Time an eager step's forward and backward passes, with their collectives."""
    images, targets = noise_batch(step, seed=0)

    def work() -> None:
        step.backward(0, images, targets)
        step.model.zero_grad()

    return _timed(work, images.device)


def time_captured(captured: CapturedStep) -> Times:
    images, targets = noise_batch(captured.step, seed=0)

    def work() -> None:
        captured.backward(captured.step.passes(0, images, targets))

    return _timed(work, images.device)


def _timed(work: Callable[[], object], device: torch.device) -> Times:
    """The minimum over a few rounds, after one warm-up round."""
    rounds = []
    for _ in range(1 + ROUNDS):
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        work()
        queued = time.perf_counter()
        torch.get_device_module(device).synchronize(device)
        rounds.append(Times(queued - start, time.perf_counter() - start))
    return Times(*map(min, zip(*rounds[1:], strict=True)))


def capture_and_check(step: TrainStep) -> tuple[CapturedStep, list[Gap]]:
    """Capture, and replay every graph on a batch that it has not seen. No other rank takes part."""
    captured = CapturedStep(step, step.passes(0, *noise_batch(step, seed=0)))
    by_size = {len(one.images): one for one in step.passes(1, *noise_batch(step, seed=1))}
    passes = [_fitting_every_level(one, captured) for one in by_size.values()]
    products = step.precision.products
    limit = rounding_limit(products, uses_tf32(products))
    with restored(step.scaler.tensors()):
        step.scaler.scale.clamp_(max=LOSS_SCALE)
        wanted = [_ordinary_pass(step, one) for one in passes]
        captured.capture()
        gaps = [
            Gap(f"the loss and gradients of {size} images", _pass_gap(captured, one, *right), limit)
            for size, one, right in zip(by_size, passes, wanted, strict=True)
        ]
        if captured.captures_update:
            gaps.append(Gap("the update", _update_gap(captured, passes[0]), UPDATE_LIMIT))
    return captured, gaps


def _fitting_every_level(one: Pass, captured: CapturedStep) -> Pass:
    smallest = captured.plans[len(one.images)].capacities[0]
    return one._replace(keep=one.keep & (one.keep.cumsum(1) <= smallest[:, None]))


def _ordinary_pass(step: TrainStep, one: Pass) -> tuple[Tensor, list[Tensor]]:
    loss, dp = step.run_pass(one, more_to_come=True), step.model.layout.dp
    grads = [w.grad / dp for w in step.model.module.parameters() if w.grad is not None]
    step.model.zero_grad()
    return loss, grads


def _pass_gap(captured: CapturedStep, one: Pass, loss: Tensor, grads: list[Tensor]) -> float:
    gaps = []
    for level in range(len(captured.plans[len(one.images)].levels)):
        captured.replay(one, level)
        gaps += [_gap(captured.gradients.views, grads), _gap([captured.loss], [loss])]
        captured.reset()
    return torch.stack(gaps).max().item()


def _update_gap(captured: CapturedStep, one: Pass) -> float:
    """The error of the captured update against the eager one.

    Both get the same gradient, since Adam magnifies a rounding error near 0 into a full-size step.
    """
    step, weights = captured.step, captured.gradients.weights
    moments = [value for state in step.optimizer.state.values() for value in state.values()]
    state = [*weights, *moments, *step.scaler.tensors()]
    captured.replay(one)
    with torch.no_grad():
        with restored(state):
            for weight, gradient in zip(weights, captured.gradients.views, strict=True):
                weight.grad = gradient.clone()
            norm = step.clip()
            step.update(RATE, skip=~norm.isfinite())
            step.model.zero_grad()
            wanted = [weight.clone() for weight in weights]
        with restored(state):
            outcome = captured.update(RATE)
            found = [weight.clone() for weight in weights]
        for weight, eager, replayed in zip(weights, wanted, found, strict=True):
            eager -= weight
            replayed -= weight
        return torch.maximum(_gap(found, wanted), _gap([outcome.grad_norm], [norm])).item()


def _gap(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Tensor:
    """The overall relative error, or the worst tensor's, which the overall one could hide."""
    errors = torch.stack([(a - b).norm() for a, b in zip(ours, theirs, strict=True)])
    sizes = torch.stack([b.norm() for b in theirs])
    whole = sizes.norm().clamp(min=1e-30)
    worst = (errors / torch.maximum(sizes, whole / len(theirs))).max()
    return torch.maximum(errors.norm() / whole, worst / WORST_TENSOR)
