"""The values of one side's step, under our names, and the gaps between two such traces."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from swinmesh.swin.settings import ModelSettings


class Place(NamedTuple):
    """A module whose output is compared."""

    ours: str
    timm: str
    branch: int | None = None
    """Its index among the drop-path branches, if it is one."""


def places(model: ModelSettings) -> Iterator[Place]:
    """In the order in which a forward pass finishes them."""
    yield Place("embed", "patch_embed")
    for stage, depth in enumerate(model.depths):
        for block in range(depth):
            ours, theirs = f"stages.{stage}.blocks.{block}", f"layers.{stage}.blocks.{block}"
            branch = 2 * (sum(model.depths[:stage]) + block)
            # What goes into timm's drop path is the branch's output, with the windows undone.
            yield Place(f"{ours}.attn", f"{theirs}.drop_path1", branch)
            yield Place(f"{ours}.mlp", f"{theirs}.drop_path2", branch + 1)
            yield Place(ours, theirs)
        if stage + 1 < len(model.depths):
            yield Place(f"stages.{stage}.merge", f"layers.{stage + 1}.downsample")
    yield Place("norm", "norm")
    yield Place("head", "head")


@torch.no_grad()
def digest(batch: Tensor) -> Tensor:
    """[images, ..., channels] -> [images, numbers], in fp64 on the host.

    The two models keep their tokens in different orders. Each image's mean and root mean square
    of each channel depend on no order, and are small enough to send between ranks.
    """
    if batch.ndim == 2:
        return batch.to("cpu", torch.float64, copy=True)
    tokens = batch.flatten(1, -2).double()
    return torch.cat([tokens.mean(1), tokens.square().mean(1).sqrt()], 1).cpu()


@dataclass
class Trace:
    drop_rates: Tensor
    batch: dict[str, Tensor] = field(default_factory=dict)
    """Digests of the mixed `images` and `targets`."""
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """A digest for each place, with zeros for the images that drop path leaves out."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """Before clipping. Empty for a step that an fp16 overflow skips."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """After the update."""
    loss: float = math.nan
    lr: float = math.nan
    grad_norm: float = math.nan


class Gap(NamedTuple):
    kind: str
    place: str
    size: float


def _relative(difference: float, scale: float) -> float:
    """Never NaN, which would pass every comparison."""
    if not (math.isfinite(difference) and math.isfinite(scale)):
        return math.inf
    return difference / scale if scale else math.inf if difference else 0.0


def _gap(ours: Tensor | float, theirs: Tensor | float) -> float:
    ours, theirs = (torch.as_tensor(side, dtype=torch.float64) for side in (ours, theirs))
    return _relative((ours - theirs).norm().item(), theirs.norm().item())


def _by_parameter(
    ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], modules: list[str]
) -> dict[str, float]:
    """Gaps relative to the whole module, since a tensor's own true gradient may be zero."""
    gaps: dict[str, float] = {}
    nothing = torch.tensor(0.0)
    for module in modules:
        names = [n for n in {**theirs, **ours} if n.startswith(f"{module}.") and n not in gaps]
        scale = math.hypot(*(theirs[name].norm().item() for name in names if name in theirs))
        for name in names:
            difference = ours.get(name, nothing) - theirs.get(name, nothing)
            gaps[name] = _relative(difference.norm().item(), scale)
    return gaps


def compare(ours: Trace, theirs: Trace, model: ModelSettings) -> list[Gap]:
    """Every gap, in the order in which a step computes the values."""
    modules = [place.ours for place in places(model)]
    gaps = [
        Gap("lr", "the learning rate", _gap(ours.lr, theirs.lr)),
        Gap("inputs", "the drop-path rates", _gap(ours.drop_rates, theirs.drop_rates)),
    ]
    for name, wanted in theirs.batch.items():
        gaps.append(Gap("inputs", f"the mixed {name}", _gap(ours.batch[name], wanted)))
    for name in (name for name in modules if name in ours.outputs):
        size = _gap(ours.outputs[name], theirs.outputs[name])
        gaps.append(Gap("outputs", f"the output of {name}", size))
    gaps.append(Gap("loss", "the loss", _gap(ours.loss, theirs.loss)))
    if ours.gradients:
        sizes = _by_parameter(ours.gradients, theirs.gradients, modules)
        gaps += [Gap("gradients", f"the gradient of {n}", sizes[n]) for n in reversed(sizes)]
        gaps.append(Gap("grad_norm", "the gradient norm", _gap(ours.grad_norm, theirs.grad_norm)))
    sizes = _by_parameter(ours.weights, theirs.weights, modules)
    return gaps + [Gap("weights", f"the update of {name}", size) for name, size in sizes.items()]
