"""Pre-training without labels, by predicting hidden pixels (SimMIM; Xie et al., 2022)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.data.augment.on_device import upload
from swinmesh.data.targets.base import NoLabels
from swinmesh.engine.tasks import base
from swinmesh.engine.tasks.base import Draw, Report, Run, Scored, Task
from swinmesh.runtime import randomness
from swinmesh.runtime.errors import UserError

V2_NORM_WINDOW = 47
_EPSILON = 1e-6


def _losses(scored: Scored) -> Iterator[tuple[str, float]]:
    return zip(scored.images(), scored.rows["loss"].tolist(), strict=True)


class SimMIM(Task):
    """The absolute error in the pixels of hidden cells. An image's target is its mask.

    `mask_size` is a cell's side in pixels; by default, what a token of the last stage covers. With
    a `norm_window`, each pixel is standardised by the box of that side around it; by default 47 for
    V2, and 0, which is off, for V1.
    """

    target_kind = NoLabels()
    config_defaults = {  # noqa: RUF012
        **Task.config_defaults,
        "model.decoder": "pixels",
        "model.drop_path": 0.0,
        "augment.crop_scale": [0.67, 1.0],
        "augment.rand_ops": 0,
        "augment.erase": 0.0,
    }
    report_files = (Report("predictions.csv", _losses, ("image", "loss"), "predictions"),)
    mask_ratio: float = 0.6
    mask_size: int | None = None
    norm_window: int | None = None
    _problem, _decoder = "simmim", "pixels"

    def __init__(
        self, mask_ratio: float = 0.6, mask_size: int | None = None, norm_window: int | None = None
    ) -> None:
        if not 0 < mask_ratio < 1:
            raise UserError(
                f"task.mask_ratio is the hidden share, between 0 and 1, not {mask_ratio}."
            )
        if mask_size is not None and not (isinstance(mask_size, int) and mask_size > 0):
            raise UserError(f"task.mask_size is a number of pixels, not {mask_size!r}.")
        is_odd = isinstance(norm_window, int) and norm_window > 1 and norm_window % 2
        if norm_window and not is_odd:
            raise UserError(f"task.norm_window is odd and 3 or more, or 0, not {norm_window!r}.")
        self.mask_ratio, self.mask_size, self.norm_window = mask_ratio, mask_size, norm_window

    @property
    def _options(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("mask_ratio", "mask_size", "norm_window")}

    def setup(self, run: Run) -> None:
        model = run.resolutions[0].settings
        self._patch, self._cell = model.patch, self.mask_size or model.stride
        usual = V2_NORM_WINDOW if model.version == 2 else 0
        self._window = usual if self.norm_window is None else self.norm_window
        self._skips_zeros = run.has_bands
        if self._cell % self._patch:
            raise UserError(
                f"task.mask_size={self._cell} would cut through patches. Make it a multiple of "
                f"model.patch={self._patch}."
            )
        for height, width in (resolution.size for resolution in run.resolutions):
            cells = math.prod(self._cells(height, width))
            if self._hidden_count(cells) == cells:
                raise UserError(
                    f"Of {height} x {width} px in cells of {self._cell}, task.mask_ratio="
                    f"{self.mask_ratio} would hide everything. Lower it, or task.mask_size."
                )

    def _cells(self, *size: int) -> tuple[int, ...]:
        return tuple(-(-(side // self._patch * self._patch) // self._cell) for side in size)

    def _hidden_count(self, cells: int) -> int:
        return math.ceil(round(self.mask_ratio * cells, 9))  # 0.55 x 100 is above 55 in binary.

    def draw_targets(self, targets: Tensor, images: Tensor, draw: Draw) -> Tensor:
        """[n, rows, columns] 1 for each hidden patch, and else 0."""
        size = images.shape[2:]
        grid, side = self._cells(*size), self._cell // self._patch
        cells, keys = math.prod(grid), np.array(draw.keys, np.int64)[:, None]
        bits = randomness.bits(draw.seed, "mask", draw.step, keys, np.arange(cells))
        hidden = bits.argsort(1, kind="stable") < self._hidden_count(cells)
        patches = hidden.reshape(-1, *grid).repeat(side, 1).repeat(side, 2)
        patches = patches[:, : size[0] // self._patch, : size[1] // self._patch]
        return upload(np.ascontiguousarray(patches), images.device).to(images.dtype)

    def model_inputs(self, targets: Tensor) -> dict[str, Tensor]:
        return {"hidden": targets}

    def _pixels(self, outputs: Tensor, targets: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """The images' whole patches, and which of their pixels are hidden."""
        hidden = targets[:, None, :, None, :, None].expand(-1, 1, -1, self._patch, -1, self._patch)
        height, width = outputs.shape[2:]
        return images[..., :height, :width], hidden.reshape(-1, 1, height, width)

    def _moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the deviation of the box around each pixel, over its pixels with data."""
        values = images.double()  # Both come from differences of large sums.
        known = (values != 0).double() if self._skips_zeros else torch.ones_like(values[:1, :1])
        count, total, squares = (_box_sums(x, self._window) for x in (known, values, values**2))
        mean = total / count.clamp(min=1)
        variance = ((squares - total * mean) / (count - 1).clamp(min=1)).clamp(min=0)
        return mean.to(images.dtype), (variance + _EPSILON).sqrt().to(images.dtype)

    def _errors(self, outputs: Tensor, targets: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's mean error, and the number of values that it is the mean of."""
        wanted, counted = self._pixels(outputs, targets, images)
        counted = counted * (wanted != 0) if self._skips_zeros else counted.expand_as(wanted)
        if self._window:
            mean, deviation = self._moments(wanted)
            wanted = (wanted - mean) / deviation
        total, count = (x.sum((1, 2, 3)) for x in ((outputs - wanted).abs() * counted, counted))
        return total / count.clamp(min=1), count

    @base.capturable("_patch", "_window", "_skips_zeros")
    def loss(self, outputs: Tensor, targets: Tensor, images: Tensor) -> Tensor:
        """The [n, bands, H, W] prediction, the masks, and the whole images -> [n]"""
        return self._errors(outputs, targets, images)[0]

    def summarize(self, outputs: Tensor, targets: Tensor, images: Tensor) -> dict[str, Tensor]:
        loss, count = self._errors(outputs, targets, images)
        return {"loss": loss} | ({base.IS_SCORED: count > 0} if self._skips_zeros else {})

    def pictures(self, outputs: Tensor, targets: Tensor, images: Tensor) -> Tensor:
        """Each image, what the model saw of it, and that with the hidden pixels predicted."""
        images, hidden = self._pixels(outputs, targets, images)
        if self._window:
            mean, deviation = self._moments(images)
            outputs = outputs * deviation + mean
        seen = images * (1 - hidden)
        return torch.cat([images, seen, seen + outputs * hidden], 3)


def _box_sums(x: Tensor, side: int) -> Tensor:
    """Over the `side` x `side` pixels around each one that lie inside the image."""
    for _ in range(2):
        sums = F.pad(x, (side // 2 + 1, side // 2)).cumsum(-1)
        x = (sums[..., side:] - sums[..., :-side]).mT
    return x
