"""The host's part: each sample's bytes, and its plan as numbers that the pipeline takes."""

import io
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from swinmesh.data.images import decode, oddity, read_header
from swinmesh.data.pil_reader import framed
from swinmesh.data.plan import Frame, Plan
from swinmesh.data.randaugment import WARPS, Op, affine
from swinmesh.data.reader import Reader
from swinmesh.data.source import Pixels

LUMA = np.array([0.299, 0.587, 0.114])
FLOOR = -0.499
"""Pillow rounds down, and DALI rounds to the nearest; adding this makes up for it."""
PARAMETERS = 12
# DALI holds a whole batch of decoded crops, which for large photos would be gigabytes.
_LARGEST_CROP = 4_000_000
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
_CENTRE = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]])


class Branch(IntEnum):
    """The 15 operations share 9 paths through the graph, so that each kernel gets more images."""

    SKIP = 0
    WARP = 1
    RECOLOR = 2
    SHARPEN = 3
    CONTRAST = 4
    AUTO_CONTRAST = 5
    EQUALIZE = 6
    POSTERIZE = 7
    SOLARIZE = 8
    SOLARIZE_ADD = 9


@dataclass
class DaliReader(Reader):
    refused: frozenset[int] = frozenset()
    """Samples that look like plain JPEGs, but on which DALI has failed."""

    def prepare(self, sample: int, content: bytes | Pixels, plan: Plan) -> dict[str, Any]:
        if isinstance(content, bytes):
            content, frame = self._decodable(sample, content, plan)
            shape: tuple[int, ...] = (len(content),)
        else:
            frame = plan.frame(content.shape[0], content.shape[1], self.data)
            left, top, right, bottom = frame.box
            cut = content[top:bottom, left:right]
            content, shape = cut.tobytes(), cut.shape
        left, top, right, bottom = frame.box
        x0, y0, x1, y1 = frame.region
        if plan.flip:  # A region that ends before it starts is mirrored as it is resized.
            x0, x1 = x1, x0
        inputs: dict[str, Any] = {
            "content": content,
            "content_shape": shape,
            "box_start": (left, top),
            "box_size": (right - left, bottom - top),
            "region_start": (y0, x0),
            "region_end": (y1, x1),
            "shift": plan.shift,
        }
        for layer in range(self.augment.rand_ops if self.augment else 0):
            branch, values = Branch.SKIP, np.zeros(PARAMETERS)
            if layer < len(plan.ops):
                op, value = plan.ops[layer]
                branch, given = lower(Op(op), value, self.data.size)
                values[: np.size(given)] = np.ravel(given)
            inputs |= {f"branch{layer}": int(branch), f"parameters{layer}": values}
        return inputs

    def collate(self, prepared: list[dict[str, Any]]) -> dict[str, NDArray[Any]]:
        if not prepared:
            return {}
        content = bytearray().join(sample.pop("content") for sample in prepared)
        inputs: dict[str, NDArray[Any]] = {"content": np.frombuffer(content, dtype=np.uint8)}
        for name in prepared[0]:
            dtype = np.float32 if name.startswith(("region", "parameters")) else np.int32
            inputs[name] = np.array([sample[name] for sample in prepared], dtype=dtype)
        return inputs

    def _decodable(self, sample: int, content: bytes, plan: Plan) -> tuple[bytes, Frame]:
        """A plain JPEG as it is. Anything else is framed by Pillow, and passed on as a bitmap."""
        image = read_header(content, self.data)
        frame = plan.frame(image.height, image.width, self.data)
        left, top, right, bottom = frame.box
        plain = sample not in self.refused and oddity(image, content, self.data) is None
        if plain and (right - left) * (bottom - top) <= _LARGEST_CROP:
            return content, frame
        picture = framed(decode(image, self.data), plan, self.data)
        bitmap = io.BytesIO()
        picture.save(bitmap, "BMP")
        whole = (0, 0, *picture.size)
        return bitmap.getvalue(), Frame(whole, whole)


def lower(op: Op, value: float, size: tuple[int, int]) -> tuple[Branch, ArrayLike]:
    """The branch that does an operation, and that branch's parameters."""
    if op in WARPS:
        return Branch.WARP, affine(op, value, *size)
    if op == Op.INVERT:
        return Branch.RECOLOR, np.c_[-np.eye(3), [255] * 3]
    if op in (Op.COLOR, Op.BRIGHTNESS):
        towards = LUMA if op == Op.COLOR else 0
        return Branch.RECOLOR, np.c_[value * np.eye(3) + (1 - value) * towards, [FLOOR] * 3]
    if op == Op.SHARPNESS:
        return Branch.SHARPEN, value * _CENTRE + (1 - value) * _SMOOTH
    if op == Op.POSTERIZE:
        return Branch.POSTERIZE, 256 - 2 ** (8 - value)
    return Branch[op.name], value
