"""How a pass's activations are sharded. This default keeps them whole; `parallel` splits them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from operator import index
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swinmesh.swin import geometry
from swinmesh.swin.attention import resolve
from swinmesh.swin.drop_path import Keep
from swinmesh.swin.geometry import Geometry, StageGeometry, Windows
from swinmesh.swin.settings import ModelSettings, Recompute, Resolution, Size


class Network(Protocol):
    """What the planning of a pass reads from a `Swin`."""

    settings: ModelSettings
    windows: tuple[Size, ...]
    reduced: Resolution | None
    recompute: Recompute
    drop_rates: NDArray[np.float64]
    training: bool
    embed: Any
    stages: Any
    splitter: "Splitter"

    @property
    def resolution(self) -> Resolution: ...


class Halo(ABC):
    """Shifted windows, some of whose tokens are on another rank."""

    @abstractmethod
    def attend(self, residual: Callable[[Tensor, Windows], Tensor], x: Tensor) -> Tensor:
        """Apply `residual` to whole windows, and return the result for the tokens of `x`."""


def is_exported() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def may_cache(images: Tensor) -> bool:
    """Whether geometry built for `images` may be cached. A tracer's fake tensors must not be."""
    return type(images) is Tensor and not is_exported()


def geometry_arguments(model: Network, images: Tensor) -> tuple[Any, ...]:
    """The arguments of `geometry.tilings` for these images."""
    (size, settings), device = model.resolution, images.device
    # Unlike `int`, `index` makes a compiler specialise on the size.
    grids = tuple(settings.grids((index(images.shape[2]), index(images.shape[3]))))
    backend = resolve(model.settings.attention, device)
    reduced = model.reduced.windows if model.reduced else None
    return grids, model.windows, device, backend, settings.pretrained_windows(size), reduced


def locate(model: Network, images: Tensor) -> Geometry:
    """The indices for a pass on these images that starts now."""
    arguments = geometry_arguments(model, images)
    if torch.compiler.is_dynamo_compiling():
        from swinmesh.swin.dynamo import constant_geometry

        return constant_geometry(*arguments)
    return (geometry.cached if may_cache(images) else geometry.build)(*arguments)


class Split:
    """The model calls it wherever a tensor might have to move between ranks."""

    def __init__(self, stages: list[StageGeometry], count: int, keep: Keep | None = None) -> None:
        self.stages, self._count = stages, count
        self.keep = keep
        """The drop-path masks for a call that brings none."""
        self.grid = stages[0].grid
        """The whole image's size, in patches."""
        self.rows: tuple[int, int] | None = None
        """The first and the end row of `grid` that this rank embeds, if not all."""

    def batch(self, stage: int) -> int:
        return self._count

    def halo(self, stage: int) -> Halo | None:
        """The exchange that replaces the stage's shifted windows, if they span ranks."""
        return None

    def pixels(self, images: Tensor) -> Tensor:
        return images

    def patches(self, values: Tensor) -> Tensor:
        """[B, rows, columns] A value for each patch, for the same images and rows as `pixels`."""
        return values

    def enter(self, stage: int, x: Tensor) -> Tensor:
        return x

    def before_merge(self, stage: int, x: Tensor) -> Tensor:
        return x

    def to_map(self, stage: int, x: Tensor) -> Tensor:
        """A stage's tokens, as [B, H, W, C] for this rank's images."""
        return x.unflatten(1, self.stages[stage].grid)

    def classify(self, head: nn.Module, x: Tensor) -> Tensor:
        """From the last norm's output to the logits of this rank's images."""
        return head(x.mean(1))


def whole(model: Network, images: Tensor, keep: Keep | None = None) -> Split:
    return Split(locate(model, images).stages, images.shape[0], keep)


Splitter = Callable[[Network, Tensor], Split]
