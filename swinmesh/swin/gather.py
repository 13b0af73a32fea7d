"""Moving tokens and samples between the residual stream and a branch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.drop_path import Kept
from swinmesh.swin.geometry import Gather


def reorder(x: Tensor, gather: Gather | None) -> Tensor:
    """[B, tokens, C] -> [B, slots, C], with zeros in the slots that no token fills."""
    if gather is None:
        return x
    if gather.padded:
        x = F.pad(x, (0, 0, 0, 1))
    return x.index_select(1, gather.order)


def restore(x: Tensor, gather: Gather | None) -> Tensor:
    """Undo `reorder`."""
    return x if gather is None else x.index_select(1, gather.inverse)


def take(x: Tensor, kept: Kept) -> Tensor:
    """A branch's input: the kept samples."""
    if kept.samples is None:
        return x
    if torch.compiler.is_dynamo_compiling() and kept.scale is not None:
        torch._check(kept.samples.shape[0] >= 2)
        torch._check(kept.samples.shape[0] <= x.shape[0])
        torch._check(kept.samples.shape[0] == kept.scale.shape[0])
    return x.index_select(0, kept.samples)


def add(x: Tensor, y: Tensor, kept: Kept) -> Tensor:
    """Scale the branch's output `y`, and add it to `x` where `take` found the input."""
    y = y.to(x.dtype)
    if kept.scale is not None:
        y = y * kept.scale.to(x.dtype)[:, None, None]
    return x + y if kept.samples is None else x.index_add(0, kept.samples, y)
