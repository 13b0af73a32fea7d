"""The plan: every random choice about a sample, as a pure function of (seed, epoch, key).

A key is the sample's number, unless the sampler may draw a sample twice in an epoch.
Draws are made for a batch at once. Both loaders execute the same plans.

RandAugment is as the published recipe has it: 15 operations that grow with the magnitude. Colour
jitter is three of them, as in torchvision: brightness, contrast and saturation.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swinmesh.data.settings import AugmentSettings, DataSettings
from swinmesh.runtime import randomness

_ATTEMPTS = 10
_ERASE_AREA = (0.02, 1 / 3)
_ERASE_RATIO = (0.3, 1 / 0.3)

Box = tuple[int, int, int, int]
"""left, top, right, bottom"""


class Op(IntEnum):
    AUTO_CONTRAST = 0
    EQUALIZE = 1
    INVERT = 2
    POSTERIZE = 3
    SOLARIZE = 4
    SOLARIZE_ADD = 5
    COLOR = 6
    CONTRAST = 7
    BRIGHTNESS = 8
    SHARPNESS = 9
    ROTATE = 10
    SHEAR_X = 11
    SHEAR_Y = 12
    TRANSLATE_X = 13
    TRANSLATE_Y = 14


WARPS = frozenset({Op.ROTATE, Op.SHEAR_X, Op.SHEAR_Y, Op.TRANSLATE_X, Op.TRANSLATE_Y})
SKIP = -1

Steps = tuple[tuple[int, float], ...]
"""The operations on one image, in order, each with its argument."""


def draw_ops(
    augment: AugmentSettings, seed: int, epoch: int, keys: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Each sample's operations (SKIP where one is not applied) and their arguments: [n, ops]."""
    layers = np.arange(augment.rand_ops)
    choice, applied, sign, radius, angle = randomness.uniform(
        seed, "randaugment", epoch, keys[:, None], layers, np.arange(5)[:, None, None]
    )
    ops = (choice * len(Op)).astype(np.int64)
    normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)  # Box and Muller
    magnitude = np.clip(augment.rand_magnitude + augment.rand_magnitude_std * normal, 0, 10)
    values = arguments(ops, magnitude, np.where(sign < 0.5, -1.0, 1.0))
    return np.where(applied < augment.rand_prob, ops, SKIP), values


def arguments(
    ops: NDArray[np.int64], magnitude: NDArray[np.float64], sign: NDArray[np.float64]
) -> NDArray[np.float64]:
    """What a magnitude from 0 to 10 means to each operation."""
    level = magnitude / 10
    signed = sign * level
    factor = np.maximum(0.1, 1 + 0.9 * signed)
    by_op = {
        Op.POSTERIZE: 4 - np.floor(4 * level),  # bits kept
        Op.SOLARIZE: 256 - np.floor(256 * level),  # the least value that is inverted
        Op.SOLARIZE_ADD: np.floor(110 * level),  # added to values under 128
        Op.COLOR: factor,
        Op.CONTRAST: factor,
        Op.BRIGHTNESS: factor,
        Op.SHARPNESS: factor,
        Op.ROTATE: 30 * signed,  # degrees
        Op.SHEAR_X: 0.3 * signed,
        Op.SHEAR_Y: 0.3 * signed,
        Op.TRANSLATE_X: 0.45 * signed,  # of the side
        Op.TRANSLATE_Y: 0.45 * signed,
    }
    return np.choose(ops, [by_op.get(op, 0.0) for op in Op])


def affine(op: int, value: float, height: int, width: int) -> tuple[float, ...]:
    """The 2 x 3 matrix of a warp, row by row, from an output (x, y) to its place in the input."""
    if op == Op.ROTATE:
        cos, sin = math.cos(math.radians(value)), math.sin(math.radians(value))
        x, y = width / 2, height / 2
        return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y
    return (
        1.0,
        value if op == Op.SHEAR_X else 0.0,
        value * width if op == Op.TRANSLATE_X else 0.0,
        value if op == Op.SHEAR_Y else 0.0,
        1.0,
        value * height if op == Op.TRANSLATE_Y else 0.0,
    )


def fill_colour(mean: tuple[float, ...]) -> tuple[int, ...]:
    """What a warp puts where it has no pixels: the colour that normalises to zero."""
    return tuple(round(255 * channel) for channel in mean)


def jitter_strengths(augment: AugmentSettings) -> dict[Op, float]:
    """The operations that are on, and how far each one's factor may be from 1."""
    given = augment.color_jitter
    strengths = given if isinstance(given, tuple) else (given,) * 3
    ops = Op.BRIGHTNESS, Op.CONTRAST, Op.COLOR
    return {op: strength for op, strength in zip(ops, strengths, strict=True) if strength}


def draw_jitter(
    augment: AugmentSettings, seed: int, epoch: int, keys: NDArray[np.int64]
) -> list[Steps]:
    strengths = jitter_strengths(augment)
    if not strengths:
        return [()] * len(keys)
    ops, spread = np.array(list(strengths)), np.array(list(strengths.values()))
    low, high = np.maximum(1 - spread, 0), 1 + spread
    draws = randomness.uniform(seed, "jitter factor", epoch, keys[:, None], ops)
    order = randomness.bits(seed, "jitter order", epoch, keys[:, None], ops).argsort(axis=1)
    factors = np.take_along_axis(low + (high - low) * draws, order, axis=1)
    rows = zip(ops[order].tolist(), factors.tolist(), strict=True)
    return [tuple(zip(*row, strict=True)) for row in rows]


class Crop(NamedTuple):
    """A random resized crop before the image's size is known: the first shape that fits is used."""

    areas: list[float]
    ratios: list[float]
    place: list[float]
    limits: tuple[float, float]

    def box(self, height: int, width: int) -> Box:
        for area, ratio in zip(self.areas, self.ratios, strict=True):
            w = round(math.sqrt(area * height * width * ratio))
            h = round(math.sqrt(area * height * width / ratio))
            if 0 < w <= width and 0 < h <= height:
                top = int(self.place[0] * (height - h + 1))
                left = int(self.place[1] * (width - w + 1))
                return left, top, left + w, top + h
        h = max(1, min(height, round(width / self.limits[0])))
        w = max(1, min(width, round(height * self.limits[1])))
        top, left = (height - h) // 2, (width - w) // 2
        return left, top, left + w, top + h


class Frame(NamedTuple):
    """`box` is cut from the image, and `region` of that cut is resampled to the model's size."""

    box: Box
    region: tuple[float, float, float, float]


class Plan(NamedTuple):
    """What a loader does to one image, in this order. The default is evaluation's."""

    turns: int = 0
    """Quarter turns of the whole image, counter-clockwise."""
    crop: Crop | None = None
    flip: bool = False
    vflip: bool = False
    shift: tuple[int, int] = (0, 0)
    """The (x, y) in the framed image where the output starts; what lies outside is black."""
    ops: Steps = ()
    jitter: Steps = ()

    def has_border(self, data: DataSettings) -> bool:
        """Whether the image may be padded to the model's size, which a Frame cannot express."""
        return self.crop is None and data.crop_mode == "border"

    def frame(self, height: int, width: int, data: DataSettings) -> Frame:
        if self.crop is None:
            (w, h), (left, top, right, bottom) = centre_crop(height, width, data)
            region = left * width / w, top * height / h, right * width / w, bottom * height / h
            return Frame((0, 0, width, height), region)
        left, top, right, bottom = box = self.crop.box(height, width)
        return Frame(box, (0, 0, right - left, bottom - top))


def centre_crop(height: int, width: int, data: DataSettings) -> tuple[tuple[int, int], Box]:
    """The (width, height) that evaluation resizes an image to, and the box that it then keeps.

    With `crop_mode=border`, the box may reach outside the image. Everything rounds as in timm,
    since half a pixel shows in the score.
    """
    out_h, out_w = data.size
    h, w = math.floor(out_h / data.crop_pct), math.floor(out_w / data.crop_pct)
    if data.crop_mode == "center" and h == w:
        h, w = (int(h * height / width), w) if width <= height else (h, int(w * width / height))
    elif data.crop_mode != "squash":
        shrink = (min if data.crop_mode == "center" else max)(height / h, width / w)
        h, w = max(1, round(height / shrink)), max(1, round(width / shrink))
    top, left = (
        round(spare / 2) if spare >= 0 else math.ceil(spare / 2) for spare in (h - out_h, w - out_w)
    )
    return (w, h), (left, top, left + out_w, top + out_h)


def draw_plans(
    augment: AugmentSettings, seed: int, epoch: int, keys: NDArray[np.int64]
) -> list[Plan]:
    def draw(purpose: str, count: int) -> NDArray[np.float64]:
        return randomness.uniform(seed, purpose, epoch, keys[:, None], np.arange(count))

    turns = [0] * len(keys)
    if augment.rot90:
        applied, count = draw("rot90", 2).T
        turns = ((4 * count).astype(int) * (applied < augment.rot90)).tolist()
    crops: list[Crop | None] = [None] * len(keys)
    if augment.crop and not augment.padding:
        areas = _between(augment.crop_scale, draw("crop area", _ATTEMPTS)).tolist()
        ratios = _log_between(augment.crop_ratio, draw("crop ratio", _ATTEMPTS)).tolist()
        crops = [
            Crop(area, ratio, place, augment.crop_ratio)
            for area, ratio, place in zip(
                areas, ratios, draw("crop place", 2).tolist(), strict=True
            )
        ]
    flips = (draw("flip", 1)[:, 0] < augment.flip).tolist()
    vflips = [False] * len(keys)
    if augment.vflip:
        vflips = (draw("vflip", 1)[:, 0] < augment.vflip).tolist()
    shifts = ((draw("shift", 2) * (2 * augment.padding + 1)).astype(int) - augment.padding).tolist()
    ops, values = draw_ops(augment, seed, epoch, keys)
    steps = [
        tuple(step for step in zip(*row, strict=True) if step[0] != SKIP)
        for row in zip(ops.tolist(), values.tolist(), strict=True)
    ]
    jitters = draw_jitter(augment, seed, epoch, keys)
    return list(map(Plan, turns, crops, flips, vflips, map(tuple, shifts), steps, jitters))


class Erasure(NamedTuple):
    """A box of one image in a batch, and where its noise starts in the bank."""

    row: int
    top: int
    left: int
    height: int
    width: int
    noise_top: int
    noise_left: int


def draw_erasures(
    probability: float, size: tuple[int, int], seed: int, epoch: int, keys: NDArray[np.int64]
) -> list[Erasure]:
    height, width = size
    rows = np.flatnonzero(randomness.uniform(seed, "erase", epoch, keys) < probability)
    draws = randomness.uniform(
        seed, "erase box", epoch, keys[rows, None], np.arange(2 * _ATTEMPTS + 4)
    )
    area = _between(_ERASE_AREA, draws[:, :_ATTEMPTS]) * height * width
    ratio = _log_between(_ERASE_RATIO, draws[:, _ATTEMPTS:-4])
    heights, widths = np.rint(np.sqrt(area * ratio)), np.rint(np.sqrt(area / ratio))
    fits = (heights < height) & (widths < width)
    first = np.arange(len(rows)), fits.argmax(axis=1)
    h, w = heights[first], widths[first]
    y, x, noise_y, noise_x = draws[:, -4:].T
    boxes = np.stack(
        [rows, y * (height - h + 1), x * (width - w + 1), h, w, noise_y * height, noise_x * width],
        1,
    )
    return [Erasure(*box) for box in boxes[fits.any(axis=1)].astype(int).tolist()]


def _between(limits: tuple[float, float], draws: NDArray[np.float64]) -> NDArray[np.float64]:
    return limits[0] + (limits[1] - limits[0]) * draws


def _log_between(limits: tuple[float, float], draws: NDArray[np.float64]) -> NDArray[np.float64]:
    return limits[0] * (limits[1] / limits[0]) ** draws
