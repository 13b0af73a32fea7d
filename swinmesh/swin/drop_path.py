"""Drop path that leaves dropped samples out of a branch, planned on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from swinmesh.randomness import uniform


class Kept(NamedTuple):
    """Which of a batch of B samples go through one branch, K of them. The default is all."""

    samples: Tensor | None = None
    """[K] The samples to compute; None if the branch computes all B."""
    scale: Tensor | None = None
    """[K] The factor on the branch's output: 1 / (1 - rate), or 0 for a dropped sample."""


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
    masks: Sequence[NDArray[np.bool]],
    rates: NDArray[np.float64],
    like: Tensor,
    *,
    skip: bool,
    compiled: bool,
) -> list[Kept]:
    """Turn each branch's mask into indices and factors on the device of `like`."""
    sizes = [len(mask) for mask in masks]
    # Rows start on multiples of 16 bytes, as compiled kernels expect.
    kept = np.zeros((len(masks), -(-max(sizes) // 8) * 8), bool)
    for row, mask in zip(kept, masks, strict=True):
        row[: len(mask)] = mask
    counts = kept.sum(1).tolist()

    # Dropped samples fill up a branch that would be empty, so that its parameters always get a
    # gradient, and keep a compiled one off size 1, for which Dynamo would build another graph.
    fewest = 2 if compiled else 1
    # Compiled branches all take one form, whatever they keep, so that they share a graph.
    share_graph = compiled and (rates.any() or counts != sizes)
    skips = [
        skip and size > fewest and (share_graph or count < size)
        for size, count in zip(sizes, counts, strict=True)
    ]
    order = np.argsort(~kept & np.array(skips)[:, None], axis=1, kind="stable")  # kept ones first
    factors = np.take_along_axis(kept, order, 1) / (1 - rates[:, None])
    factors = factors.astype(np.float64 if like.dtype == torch.float64 else np.float32)
    orders, scales = (_send(array, like.device).unbind() for array in (order, factors))

    branches = []
    for index, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        if skips[index]:
            count = max(count, fewest)
            branches.append(Kept(orders[index][:count], scales[index][:count]))
        elif share_graph or count < size or rates[index]:
            branches.append(Kept(scale=scales[index][:size]))
        else:
            branches.append(Kept())
    return branches


def _send(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def traced(rates: NDArray[np.float64], images: Tensor) -> list[Kept]:
    """Draw with operators that a tracer records, so that its graph draws anew in each pass."""
    one_each = images[:, 0, 0, 0].float()
    return [
        Kept(scale=(torch.rand_like(one_each) >= rate) / (1 - rate)) if rate else Kept()
        for rate in rates.tolist()
    ]


def of_any_count(kept: Kept) -> Kept:
    """Mark the kept samples so that one compiled graph takes them, however many they are."""
    if kept.samples is None or kept.scale is None:
        return kept
    # Dynamo would also guard on the tensors that these are views of.
    marked = kept.samples.detach(), kept.scale.detach()
    for tensor in marked:
        if tensor.is_cuda:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        else:
            # Inductor's C++ picks its way of summing by a size that it knows, and compiles again
            # when the size crosses over. It cannot do that with an unbacked one. A small hint has
            # it share out tokens among the threads, rather than a few whole samples.
            torch._dynamo.decorators.mark_unbacked(tensor, 0, hint_override=3)
    return Kept(*marked)
