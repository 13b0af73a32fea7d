"""Checks that a user's model or loss meets the same contracts as the built-in ones."""

import copy
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from swinmesh.engine import task_state
from swinmesh.engine.tasks.base import Task, has_own_head, shape_of
from swinmesh.runtime import randomness
from swinmesh.runtime.devices import default_generators
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.swin.model import Swin

if TYPE_CHECKING:
    from swinmesh.parallel.model import ParallelModel

log = logging.getLogger(__name__)

UNKNOWN_CELLS = (
    "Some label cells are empty or unknown, so their targets are NaN. A loss must compute on "
    "targets.nan_to_num(), and then multiply each term by ~targets.isnan()."
)


def check_outputs(outputs: object, count: int, swin: Swin, task: Task) -> Tensor:
    """A task's own head may give any number of values for each image."""
    if isinstance(outputs, Tensor):
        shape = outputs.shape[-1:] if has_own_head(task) else swin.output_shape
        if outputs.shape == (count, *shape):
            return outputs
    found, wanted = shape_of(outputs), [count, *swin.output_shape]
    if swin.settings.decoder:
        raise UserError(f"The model gives {found}. It must return the decoder's pixels: {wanted}.")
    raise UserError(
        f"The model gives {found} for {count} images, and the data has {swin.num_classes} "
        f"classes. It must return logits of shape {wanted}."
    )


def check_per_sample(values: object, count: int, what: str) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != (count,):
        raise UserError(
            f"{what} gives {shape_of(values)} for {count} images. It must give one value for each, "
            f"of shape [{count}]: a mean or a sum would depend on how the batch is divided."
        )
    return values


def check_task(task: Task, classes: int, shape: tuple[int, ...]) -> None:
    """After `setup`, refuse trainable parameters in a task, and class weights that it ignores."""
    for name, value in task_state.attributes(task).items():
        parts = tree_leaves(value)
        held = [*parts, *(p for m in parts if isinstance(m, nn.Module) for p in m.parameters())]
        trains = any(isinstance(p, nn.Parameter) and p.requires_grad for p in held)
        if trains and name != "teacher":  # A teacher is never meant to train.
            raise UserError(
                f"The task's {name} would never train. Put it in the model with model.modify, or "
                "freeze it with requires_grad_(False)."
            )
    weights, key = task.weights, task.weights_key
    if weights is None or getattr(task, key, None) is None or has_own_head(task):
        return
    logits = weights.new_zeros(2, classes)
    batch = logits, logits.softmax(1), weights.new_zeros(2, *shape)
    try:
        task.weights = torch.full_like(weights, torch.nan)
        unused = not task.loss(*batch).isnan().any()
    finally:
        task.weights = weights
    if unused:
        raise UserError(
            f"{type(task).__name__}.loss does not use task.{key}. Call super().loss, or "
            "read self.weights, which holds one number for each class."
        )


@torch.enable_grad()
def check_unknowns(task: Task, targets: Tensor, features: int, shape: tuple[int, ...]) -> None:
    """Refuse a loss that the NaN in these `targets` spoil: each step with one would be skipped."""
    (count, classes), finite = targets.shape, []
    # The loss may keep state, so a copy takes these calls. If they fail, a step will say why.
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        trial = copy.deepcopy(task)
        width = output_count(trial.build_head(features, classes), features)
        for own in targets.nan_to_num(1), targets:
            outputs = own.new_full((count, width), 0.37, requires_grad=True)
            loss = trial.loss(outputs, own, own.new_zeros(count, *shape)).sum()
            finite.append(bool((loss + torch.autograd.grad(loss, outputs)[0].sum()).isfinite()))
    if finite == [True, False]:
        raise UserError(f"{type(task).__name__}.loss or its gradient is NaN. {UNKNOWN_CELLS}")


@torch.no_grad()
def output_count(head: nn.Module, features: int) -> int:
    """How many values a head gives for each image."""
    return copy.deepcopy(head).float().eval()(torch.zeros(2, features)).shape[-1]


class Watch:
    """Runs a step's passes so that draws from torch's global generator repeat after a resume.

    Ranks that replicate a computation get the same `position`, and so the same random numbers.
    """

    def __init__(self, model: "ParallelModel", seed: int, position: int) -> None:
        self._model, self._seed, self._position = model, seed, position
        self._generators = default_generators(model.device)
        self._is_first = True

    @contextmanager
    def passes(self, step: int) -> Iterator[None]:
        theirs = self._states()
        seed = int(randomness.bits(self._seed, "torch", step, self._position))
        for generator in self._generators:
            generator.manual_seed(seed)
        before = [tensor.clone() for tensor in self._watched()] if self._is_first else None
        extra = self._extra_states() if self._is_first else {}
        try:
            yield
            if before is not None:
                self._is_first = False
                self._check(extra, unchanged=all(map(torch.equal, before, self._watched())))
            self._model.share_buffers()
        finally:
            for generator, state in zip(self._generators, theirs, strict=True):
                generator.set_state(state)

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _watched(self) -> list[Tensor]:
        return [*self._states(), *self._model.module.buffers()]

    def _extra_states(self) -> dict[str, bytes]:
        """What each layer's `get_extra_state` returns, in a form that can be compared."""
        found = {}
        for name, layer in self._model.module.named_modules():
            if type(layer).get_extra_state is not nn.Module.get_extra_state:
                torch.save(layer.get_extra_state(), content := io.BytesIO())
                found[name or type(layer).__name__] = content.getvalue()
        return found

    def _check(self, extra: dict[str, bytes], *, unchanged: bool) -> None:
        if unsaved := [n for n, now in self._extra_states().items() if now != extra.get(n)]:
            raise UserError(
                f"The extra state of {first_few(unsaved, 3)} changes in training, and checkpoints "
                "do not hold it, so a resume and eval would have another model. Keep it in a "
                "tensor, with register_buffer."
            )
        if unused := self._model.unused():
            raise UserError(
                f"The loss does not depend on {first_few(unused, 3)}, which would never train. "
                "Use them in the model's forward, or freeze them with requires_grad_(False)."
            )
        if not unchanged:
            log.warning(
                "The model or the loss draws random numbers, as dropout does, or changes a buffer "
                "in each pass. The seed repeats this run only on the same layout and "
                "train.micro_batch_size."
            )
