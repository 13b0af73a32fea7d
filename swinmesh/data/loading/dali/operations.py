"""RandAugment's operations as branches of the graph, and the parameters that each branch takes."""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swinmesh.data.augment.randaugment import WARPS, Op, Steps, affine

LUMA = np.array([0.299, 0.587, 0.114])
FLOOR = -0.499
"""Pillow rounds down, and DALI rounds to the nearest; adding this makes up for it."""

_IDENTITY = np.eye(3, 4)
_TO_GREY = np.c_[[LUMA] * 3, [0] * 3]
_ROUNDING = np.c_[np.zeros((3, 3)), [FLOOR] * 3]
_INVERSION = np.c_[-np.eye(3), [255] * 3]
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
_CENTRE = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]])

# Where each operation's part of the lookup table starts.
_SOLARIZE, _POSTERIZE, _SOLARIZE_ADD = 0, 2 * 256, 7 * 256
_MOST_ADDED = 110


class Branch(IntEnum):
    """The 15 operations share 7 paths through the graph, so that each kernel gets more images."""

    SKIP = 0
    WARP = 1
    RECOLOR = 2
    LOOKUP = 3
    SHARPEN = 4
    CONTRAST = 5
    AUTO_CONTRAST = 6
    EQUALIZE = 7


def lookup_table() -> NDArray[np.int64]:
    """One table for solarize, posterize and solarize-add: `level ^ table[offset + level]`.

    DALI has one table for all images, so each image gets an offset into it.
    """
    levels = np.arange(256)
    solarize = np.repeat([0, 255], 256)  # The offset moves this step to the threshold.
    posterize = [levels & (255 >> bits) for bits in range(5)]
    add = [(levels + amount * (levels < 128)) ^ levels for amount in range(_MOST_ADDED + 1)]
    return np.concatenate([solarize, *posterize, *add])


def lower(op: int, value: float, size: tuple[int, int]) -> tuple[Branch, Any]:
    """The branch that does an operation, and that branch's parameters: a matrix of up to 3 x 4."""
    if op in WARPS:
        matrix = affine(op, value, *size)
        return Branch.WARP, (matrix[:3], matrix[3:])
    match op:
        case Op.INVERT:
            return Branch.RECOLOR, _INVERSION
        case Op.COLOR:
            return Branch.RECOLOR, value * _IDENTITY + (1 - value) * _TO_GREY + _ROUNDING
        case Op.BRIGHTNESS:
            return Branch.RECOLOR, value * _IDENTITY + _ROUNDING
        case Op.SHARPNESS:
            return Branch.SHARPEN, value * _CENTRE + (1 - value) * _SMOOTH
        case Op.SOLARIZE:
            return Branch.LOOKUP, [[_SOLARIZE + 256 - value]]
        case Op.POSTERIZE:
            return Branch.LOOKUP, [[_POSTERIZE + 256 * value]]
        case Op.SOLARIZE_ADD:
            return Branch.LOOKUP, [[_SOLARIZE_ADD + 256 * value]]
    return Branch[Op(op).name], [[value]]


def layer_inputs(
    ops: list[Steps], layer: int, size: tuple[int, int], prefix: str = ""
) -> dict[str, NDArray[Any]]:
    """The graph's inputs for one layer of RandAugment or of jitter, given each image's
    operations."""
    branches = np.full(len(ops), Branch.SKIP, np.int32)
    parameters = np.zeros((len(ops), 3, 4), np.float32)
    for row, applied in enumerate(ops):
        if layer < len(applied):
            branches[row], matrix = lower(*applied[layer], size)
            parameters[row, : len(matrix), : len(matrix[0])] = matrix
    return {f"{prefix}branch{layer}": branches, f"{prefix}parameters{layer}": parameters}
