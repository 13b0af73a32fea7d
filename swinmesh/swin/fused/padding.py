"""Attention over windows with empty slots, for back ends that compute only the real tokens."""

import torch
from torch import Tensor

from swinmesh.swin.gather import reorder, restore
from swinmesh.swin.geometry import Gather


def to_slots(rows: Tensor, padding: Gather | None, filler: Tensor | None = None) -> Tensor:
    """[samples * tokens, C] -> [samples * slots, C], with `filler` or zeros in the empty slots.

    Padding is zero after the norm, so its q, k and v are the bias of `qkv`.
    """
    if padding is None:
        return rows
    slots = reorder(rows.unflatten(0, (-1, len(padding.inverse))), padding)
    if filler is not None:
        slots.addcmul_(_empty(padding), filler.to(rows.dtype))
    return slots.flatten(0, 1)


def to_tokens(slots: Tensor, padding: Gather | None) -> Tensor:
    """Undo `to_slots`."""
    if padding is None:
        return slots
    return restore(slots.unflatten(0, (-1, len(padding.order))), padding).flatten(0, 1)


def filler_gradient(d_slots: Tensor, padding: Gather) -> Tensor:
    wide = torch.promote_types(d_slots.dtype, torch.float32)
    by_slot = d_slots.unflatten(0, (-1, len(padding.order))).sum(0, dtype=wide)
    return (by_slot * _empty(padding)).sum(0)


def _empty(padding: Gather) -> Tensor:
    return padding.order[:, None] == len(padding.inverse)
