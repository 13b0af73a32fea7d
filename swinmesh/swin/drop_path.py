"""Drop path that leaves dropped samples out of a branch, planned on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from swinmesh.errors import UserError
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


def branch_rates(last: float, blocks: int) -> NDArray[np.float64]:
    """The rate of every branch: each block's attention, then its MLP."""
    return np.linspace(0, last, blocks).repeat(2)


def draw(
    rates: NDArray[np.float64], seed: int, step: int, positions: ArrayLike
) -> NDArray[np.bool]:
    """[branches, samples] Whether a branch keeps the sample at each place of the global batch."""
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
    masks = [np.asarray(row, dtype=bool) for row in keep]
    if len(masks) != len(rates) or any(mask.ndim != 1 for mask in masks):
        raise UserError(
            f"keep needs one mask over the batch for each of the {len(rates)} branches, "
            f"not {len(masks)} of shapes {sorted({mask.shape for mask in masks})}."
        )
    sizes = [len(mask) for mask in masks]
    # Rows start on multiples of 16 bytes, or compiled CUDA code would copy each to align it.
    kept = np.zeros((len(masks), -(-max(sizes) // 8) * 8), bool)
    for row, mask in zip(kept, masks, strict=True):
        row[: len(mask)] = mask
    counts = kept.sum(1).tolist()
    order = np.argsort(~kept, axis=1, kind="stable")  # kept samples first
    places = (kept.cumsum(1) - 1).clip(0)
    factors = np.stack([kept, kept / (1 - rates[:, None])])
    packed = torch.from_numpy(np.concatenate([[order, places], factors.view(np.int64)]))
    if like.is_cuda:
        packed = packed.pin_memory()
    packed = packed.to(like.device, non_blocking=True)
    real = packed[2:].view(torch.float64).to(like.dtype)[..., None, None]
    rows = zip(*(part.unbind() for part in (*packed[:2], *real)), strict=True)

    # Dropped samples fill up a branch that would be empty, so that its parameters always get a
    # gradient, and keep a compiled one off size 1, for which Dynamo would build another graph.
    fewest = 2 if compiled else 1
    # Compiled branches all take one form, whatever they keep, so that they share a graph.
    alike = compiled and (rates.any() or counts != sizes)
    branches = []
    for (samples, *parts), size, count, rate in zip(rows, sizes, counts, rates, strict=True):
        slots, present, scale = parts if size == kept.shape[1] else (p[:size] for p in parts)
        if not alike and count == size and rate == 0:
            branches.append(Kept())
        elif skip and size > fewest and (alike or count < size):
            chosen = samples[: max(count, fewest)]
            chosen = _of_any_length(chosen) if compiled else chosen
            branches.append(Kept(chosen, slots, present, scale))
        else:
            branches.append(Kept(scale=scale))
    return branches


def _of_any_length(samples: Tensor) -> Tensor:
    """Mark `samples` so that one graph takes them, however many they are."""
    samples = samples.detach()  # Dynamo would also guard on the tensor that this is a view of.
    if samples.is_cuda:
        torch._dynamo.maybe_mark_dynamic(samples, 0)
    else:
        # Inductor's C++ picks its way of summing by a size that it knows, and compiles again when
        # the size crosses over. It cannot do that with an unbacked one. A small hint has it share
        # out tokens among the threads, rather than a few whole samples.
        torch._dynamo.decorators.mark_unbacked(samples, 0, hint_override=3)
    return samples
