"""Drop path that leaves dropped samples out of a branch, planned on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from swinmesh.randomness import uniform


class Kept(NamedTuple):
    """Which of a batch of B samples go through one branch, K of them. The default is all."""

    samples: Tensor | None = None
    """[K] The samples to compute; None if the branch computes all B."""
    slots: Tensor | None = None
    """[B] Each sample's place among the K."""
    present: Tensor | None = None
    """[B, 1, 1] 1 for a kept sample, 0 for a dropped one."""
    scale: Tensor | None = None
    """[B, 1, 1] The factor on the branch's output: 1 / (1 - rate), or 0 for a dropped sample."""
    weight: Tensor | None = None
    """[K, 1, 1] The same factor for the computed samples; 0 for a filler."""


def branch_rates(last: float, blocks: int) -> NDArray[np.float64]:
    """The rate of every branch: each block's attention, then its MLP."""
    return np.linspace(0, last, blocks).repeat(2)


def draw(
    rates: NDArray[np.float64], seed: int, step: int, positions: ArrayLike
) -> NDArray[np.bool]:
    """[branches, samples] Whether each branch keeps the sample at each place of the global batch."""
    branches = np.arange(len(rates))[:, None]
    return uniform(seed, "drop path", step, branches, positions) >= rates[:, None]


def plan(
    keep: Sequence[ArrayLike],
    rates: NDArray[np.float64],
    like: Tensor,
    *,
    skip: bool,
    compiled: bool,
) -> list[Kept]:
    """Turn each branch's mask into indices on the device of `like`, all in one copy."""
    # Filler keeps a branch from being empty, so that its parameters always get a gradient, and
    # keeps a compiled one off size 1, for which Dynamo would build another graph.
    fewest = 2 if compiled else 1
    indices: list[NDArray[np.int64]] = []
    factors: list[NDArray[np.float64]] = []
    gathered = []
    for row, rate in zip(keep, rates, strict=True):
        mask = np.asarray(row, dtype=bool)
        samples = np.flatnonzero(mask)
        filler = np.zeros(max(0, fewest - len(samples)), np.int64)
        scale = mask / (1 - rate)
        indices += [np.concatenate([samples, filler]), (mask.cumsum() - 1).clip(0)]
        factors += [mask.astype(np.float64), scale, np.concatenate([scale[samples], filler])]
        gathered.append(skip and (len(samples) < len(mask) or (compiled and rate > 0)))

    packed = torch.from_numpy(np.concatenate(indices + [f.view(np.int64) for f in factors]))
    if like.is_cuda:
        packed = packed.pin_memory()
    packed = packed.to(like.device, non_blocking=True)
    border = sum(map(len, indices))
    whole = packed[:border].split([len(part) for part in indices])
    real = packed[border:].view(torch.float64).to(like.dtype).view(-1, 1, 1)
    fractional = real.split([len(part) for part in factors])

    branches = []
    for branch, rate in enumerate(rates):
        present, scale_, weight = fractional[3 * branch : 3 * branch + 3]
        if gathered[branch]:
            kept = Kept(*whole[2 * branch : 2 * branch + 2], present, scale_, weight)  # type: ignore[call-arg]
            if compiled:
                kept = Kept(*(part.detach() for part in kept if part is not None))
                torch._dynamo.mark_dynamic(kept.samples, 0)
                torch._dynamo.mark_dynamic(kept.weight, 0)
        elif rate == 0 and factors[3 * branch].all():
            kept = Kept()
        else:
            kept = Kept(scale=scale_, weight=scale_)
        branches.append(kept)
    return branches
