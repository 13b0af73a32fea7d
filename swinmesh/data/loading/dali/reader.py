"""The host's part: each sample's bytes, and its plan as numbers that the pipeline takes."""

import io
from dataclasses import dataclass
from enum import IntEnum
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swinmesh.data.augment.draws import WARPS, Box, Frame, Op, Plan, Steps, affine, jitter_strengths
from swinmesh.data.decoding.decode import oddity, read_header
from swinmesh.data.decoding.jpeg import simple_jpeg_size
from swinmesh.data.decoding.raster import Pixels
from swinmesh.data.loading.pil_reader import decode_and_frame
from swinmesh.data.loading.readers import Reader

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
# DALI holds whole batches of decoded images, which for large photos would be many gigabytes.
_MOST_DECODED_PIXELS = 4_000_000

Inputs = dict[str, Any]
"""A batch by the names of the graph's inputs: `content` is a list, and the others are arrays."""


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


class Prepared(NamedTuple):
    content: bytes | Pixels
    frame: Frame
    plan: Plan


@dataclass
class DaliReader(Reader):
    decodes_whole: bool = False
    """The graph decodes each image whole and then slices it, instead of decoding the crop alone."""
    refused: frozenset[int] = frozenset()
    """Samples that look like plain JPEGs, but on which DALI has failed."""

    @property
    def crops_files(self) -> bool:
        """Whether the graph cuts a box out of each file's image. Arrays are cut on the host."""
        augment = self.augment
        return self.source.encoded and augment is not None and augment.crop and not augment.padding

    @property
    def jitter_layers(self) -> int:
        return len(jitter_strengths(self.augment)) if self.augment else 0

    def prepare(self, sample: int, content: bytes | Pixels, plan: Plan) -> Prepared:
        """Pass on a plain JPEG or an array if the graph takes it. Pillow resizes the rest."""
        if plan.has_border(self.data) or self.data.changes_rgb or plan.turns:
            return self._framed(content, plan)
        if self.source.encoded and isinstance(content, bytes):
            if sample not in self.refused and (size := self._plain_size(content)):
                height, width = size
                frame = plan.frame(height, width, self.data)
                if _fits((0, 0, width, height) if self.decodes_whole else frame.box):
                    return Prepared(content, frame, plan)
        elif not self.source.encoded and not isinstance(content, bytes):
            frame = plan.frame(content.shape[0], content.shape[1], self.data)
            if _fits(frame.box):
                left, top, right, bottom = frame.box
                # A copy, since a dataset may fill the same array again for its next item.
                return Prepared(content[top:bottom, left:right].copy(), frame, plan)
        return self._framed(content, plan)

    def collate(self, prepared: list[Prepared]) -> Inputs:
        if not prepared:
            return {}
        contents, frames, plans = zip(*prepared, strict=True)
        regions = np.array([frame.region for frame in frames], np.float32)
        # A region that ends before it starts is mirrored as it is resized.
        flipped = np.array([plan.flip for plan in plans])
        regions[flipped] = regions[flipped][:, [2, 1, 0, 3]]
        if self.augment and self.augment.vflip:
            flipped = np.array([plan.vflip for plan in plans])
            regions[flipped] = regions[flipped][:, [0, 3, 2, 1]]
        inputs: Inputs = {
            # As a PickleBuffer, a file's bytes go straight into shared memory.
            "content": list(map(PickleBuffer, contents) if self.source.encoded else contents),
            "region_start": regions.take([1, 0], axis=1),
            "region_end": regions.take([3, 2], axis=1),
        }
        if self.crops_files:
            boxes = np.array([frame.box for frame in frames], np.int32)
            inputs |= {"box_start": boxes[:, :2].copy(), "box_size": boxes[:, 2:] - boxes[:, :2]}
        if self.augment and self.augment.padding:
            inputs["shift"] = np.array([plan.shift for plan in plans], np.int32)
        for layer in range(self.augment.rand_ops if self.augment else 0):
            inputs |= layer_inputs([plan.ops for plan in plans], layer, self.data.size)
        for layer in range(self.jitter_layers):
            jitters = [plan.jitter for plan in plans]
            inputs |= layer_inputs(jitters, layer, self.data.size, "jitter_")
        return inputs

    def _framed(self, content: bytes | Pixels, plan: Plan) -> Prepared:
        """Cropped and resized by Pillow. A graph that decodes files gets it as a bitmap."""
        picture = decode_and_frame(content, plan, self.data, self.shrinks)
        whole = (0, 0, *picture.size)
        if not self.source.encoded:
            return Prepared(np.array(picture), Frame(whole, whole), plan)
        bitmap = io.BytesIO()
        picture.save(bitmap, "BMP")
        return Prepared(bitmap.getvalue(), Frame(whole, whole), plan)

    def _plain_size(self, content: bytes) -> tuple[int, int] | None:
        """The (height, width) of a plain JPEG, and None for any other image."""
        size = simple_jpeg_size(content)
        if size and size[0] * size[1] <= self.data.max_pixels:
            return size
        image = read_header(content, self.data)
        return None if oddity(image, content, self.data) else image.size[::-1]


def _fits(box: Box) -> bool:
    left, top, right, bottom = box
    return (right - left) * (bottom - top) <= _MOST_DECODED_PIXELS
