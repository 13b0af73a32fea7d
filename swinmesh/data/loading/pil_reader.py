"""The torch loader's pixels: plans executed with Pillow, as the published recipe does."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps, ImageStat

from swinmesh.data.augment.draws import WARPS, Op, Plan, affine, centre_crop, fill_colour
from swinmesh.data.decoding.decode import as_picture, decode, oddity, pixel_limit, read_header
from swinmesh.data.decoding.raster import Pixels
from swinmesh.data.loading.readers import Reader
from swinmesh.data.settings import DataSettings

FILTERS = {"bicubic": Image.Resampling.BICUBIC, "bilinear": Image.Resampling.BILINEAR}
_MOST_WASTE = 32
_LEVELS = np.arange(256)


class PilReader(Reader):
    def prepare(self, sample: int, content: bytes | Pixels, plan: Plan) -> bytes:
        height, width = self.data.size
        image = decode_and_frame(content, plan, self.data, self.shrinks)
        if plan.flip:
            image = ImageOps.mirror(image)
        if plan.vflip:
            image = ImageOps.flip(image)
        if any(plan.shift):
            x, y = plan.shift
            image = image.crop((x, y, x + width, y + height))
        for op, value in plan.ops + plan.jitter:
            image = apply_op(image, Op(op), value, self.data)
        return image.tobytes()

    def collate(self, prepared: list[bytes]) -> Pixels:
        pixels = np.frombuffer(bytearray().join(prepared), dtype=np.uint8)
        return pixels.reshape(len(prepared), *self.data.size, 3)


def decode_and_frame(
    content: bytes | Pixels, plan: Plan, data: DataSettings, shrinks: bool
) -> Image.Image:
    """With `shrinks`, libjpeg decodes at 1/2, 1/4 or 1/8 of the size, if that is still enough."""
    if not (shrinks and isinstance(content, bytes)) or plan.has_border(data) or plan.turns:
        return framed(as_picture(content, data), plan, data)
    image = read_header(content, data)
    if isinstance(image, Image.Image) and not oddity(image, content, data):
        (height, width), (full_width, full_height) = data.size, image.size
        (x, y, _, _), (left, top, right, bottom) = plan.frame(full_height, full_width, data)
        spare = min((right - left) / width, (bottom - top) / height)
        least = math.ceil(full_width / spare), math.ceil(full_height / spare)
        if spare >= 2 and (draft := image.draft(None, least)):
            scale = draft[1][2] / full_width
            box = (x + left) * scale, (y + top) * scale, (x + right) * scale, (y + bottom) * scale
            return decode(image, data).resize((width, height), FILTERS[data.interpolation], box)
    return framed(decode(image, data), plan, data)


def framed(image: Image.Image, plan: Plan, data: DataSettings) -> Image.Image:
    """The image turned, cropped and resized to the model's size."""
    resample = FILTERS[data.interpolation]
    if plan.turns:
        image = image.rotate(90 * plan.turns, expand=True)
    if plan.crop is None:
        size, box = centre_crop(image.height, image.width, data)
        if plan.has_border(data):
            padded = Image.new("RGB", data.size[::-1], fill_colour(data.mean))
            padded.paste(image.resize(size, resample), (-box[0], -box[1]))
            return padded
        # Resize then crop matches timm bit for bit, but a very elongated image would become huge.
        if math.prod(size) <= _MOST_WASTE * math.prod(data.size):
            return image.resize(size, resample).crop(box)
    frame = plan.frame(image.height, image.width, data)
    if frame.box != (0, 0, *image.size):
        with pixel_limit(data):
            image = image.crop(frame.box)
    return image.resize(data.size[::-1], resample, frame.region)


def apply_op(image: Image.Image, op: Op, value: float, data: DataSettings) -> Image.Image:
    if op in WARPS:
        matrix = affine(op, value, image.height, image.width)
        resample, fill = FILTERS[data.interpolation], fill_colour(data.mean)
        return image.transform(image.size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill)
    if op in (Op.COLOR, Op.SHARPNESS):
        dull = (ImageEnhance.Color if op == Op.COLOR else ImageEnhance.Sharpness)(image).degenerate
        return Image.fromarray(_blend(np.asarray(dull), np.asarray(image), value))
    if op == Op.AUTO_CONTRAST:
        bands: Any = image.getextrema()
        return image.point([level for low, high in bands for level in _stretch(low, high)])
    if op == Op.EQUALIZE:
        return ImageOps.equalize(image)
    if op == Op.BRIGHTNESS:
        table = _blend(0, _LEVELS, value)
    elif op == Op.CONTRAST:
        table = _blend(int(ImageStat.Stat(image.convert("L")).mean[0] + 0.5), _LEVELS, value)
    elif op == Op.POSTERIZE:
        table = _LEVELS & -(1 << (8 - int(value)))
    elif op == Op.SOLARIZE_ADD:
        table = np.where(_LEVELS < 128, _LEVELS + int(value), _LEVELS)
    else:  # Inverting is solarizing from 0, and 0 is its argument.
        table = np.where(value > _LEVELS, _LEVELS, 255 - _LEVELS)
    return image.point(table.tolist() * 3)


def _stretch(low: int, high: int) -> list[int]:
    """In floating point, as in the published recipe. Pillow's own is exact from 13.1 on."""
    scale = 255 / (high - low) if high > low else None
    table = _LEVELS * scale - low * scale if scale else _LEVELS
    return table.clip(0, 255).astype(int).tolist()


def _blend(start: np.ndarray | int, end: np.ndarray, factor: float) -> np.ndarray:
    """Rounded down, as in the published recipe. Pillow's own rounds to the nearest from 13.1 on."""
    values = np.subtract(end, start, dtype=np.float32)
    values *= np.float32(factor)
    values += start
    return values.clip(0, 255, out=values).astype(np.uint8)
