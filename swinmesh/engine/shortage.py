"""Getting all ranks to where they can save, when one of them has no batch.

The others have begun the step by then, and wait in its collectives. So that rank takes the step
too, with gradients that are not finite, which makes every rank skip the update.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from swinmesh.engine.graphs.rehearsal import noise_batch
from swinmesh.engine.step import Outcome, TrainStep
from swinmesh.errors import UserError
from swinmesh.parallel.world import World
from swinmesh.swin.edits import saved_buffers


class Shortage(NamedTuple):
    why: str
    scaler: list[float]
    """Its state before the void step, which is the same on all ranks."""


def void(step: TrainStep, why: str) -> tuple[Shortage, tuple[Tensor, Tensor]]:
    """Make sure that the next step is skipped, and give it a batch."""
    shortage = Shortage(why, [tensor.item() for tensor in step.scaler.tensors()])
    step.scaler.scale.fill_(torch.nan)
    return shortage, noise_batch(step, 0)


def undo(step: TrainStep, world: World, own: Shortage | None, outcome: Outcome) -> str:
    """On every rank, after the void step. Returns why there was no batch."""
    found, updated = zip(*world.gather((own, outcome.grad_norm.isfinite().item())), strict=True)
    why, scaler = next(filter(None, found))
    # A forward pass may change the buffers of a user's layer.
    if any(updated) or saved_buffers(step.model.module):
        raise UserError(f"{why} Nothing could be saved since the last checkpoint.")
    for tensor, value in zip(step.scaler.tensors(), scaler, strict=True):
        tensor.fill_(value)
    return why
