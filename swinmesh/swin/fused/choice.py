"""Choosing each branch's back end: by rule where that is enough, and on a GPU by measuring."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from swinmesh.errors import UserError
from swinmesh.swin import stock
from swinmesh.swin.fused import candidates, verdicts
from swinmesh.swin.fused.candidates import Kind, Shape
from swinmesh.swin.fused.interface import Backend, compute_dtype, uses_tf32
from swinmesh.swin.fused.operator import is_split
from swinmesh.swin.fused.verdicts import Case
from swinmesh.swin.geometry import StageGeometry
from swinmesh.swin.settings import ModelSettings, Recompute

log = logging.getLogger(__name__)

_agreed: dict[tuple[tuple[Case, ...], torch.device, Any], list[int]] = {}
"""The choices of this process, by cases, device and group of ranks."""


class Site(NamedTuple):
    """A branch's stage, geometry and batch size in one pass."""

    stage: int
    where: StageGeometry
    batch: int


def shape_of(kind: Kind, branch: Any, where: StageGeometry, dtype: torch.dtype) -> Shape:
    inner, width = stock.linears(branch)[0].weight.shape
    shape = Shape(kind, width, inner, dtype, stock.has_post_norm(branch))
    if kind != "attention":
        return shape
    windows = where.shifted
    return shape._replace(
        heads=branch.logit_scale.shape[0] if shape.post_norm else branch.table.shape[1],
        area=windows.area,
        padded=windows.padding is not None,
        shifted=windows.regions is not None,
    )


class Conditions(NamedTuple):
    """What all branches of one pass share."""

    images: torch.dtype
    products: torch.dtype
    recompute: Recompute | None
    """None for inference."""
    compiled: bool

    def case(self, kind: Kind, branch: Any, site: Site) -> Case:
        """What `auto` measures for this branch."""
        shape, windows = shape_of(kind, branch, site.where, self.products), site.where.plain
        weight = stock.linears(branch)[0].weight
        return Case(
            shape,
            # Autocast on CUDA widens the embedding's norm, and with it the first stage's stream.
            stream=self.images if site.stage == 0 else self.products,
            # FSDP gathers a block's weights when the block is called, in the products' dtype.
            weights=self.products if isinstance(weight, DTensor) else weight.dtype,
            rows=verdicts.rows_to_measure(site.batch * windows.tokens, shape),
            split=is_split(branch),
            tf32=uses_tf32(self.products),
            recompute=self.recompute,
            compiled=self.compiled,
            attention=windows.backend if kind == "attention" else "",
        )


def can_fuse(images: Tensor) -> bool:
    """Whether this pass can use the fused operators, which support only reverse-mode autograd."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return False
    # Fake tensors work with PyTorch's operators, but have no memory for a Triton kernel to read.
    return len(images) > 0 and (images.is_cpu or (images.is_cuda and type(images) is Tensor))


def _name(backend: Backend | None) -> str:
    return verdicts.PLAIN if backend is None else backend.name


class Chooser:
    """For one pass, gives the back ends of unedited branches. None stands for the plain form."""

    def __init__(
        self, settings: ModelSettings, images: Tensor, recompute: Recompute, compiled: bool
    ) -> None:
        self.settings, self.device = settings, images.device
        trains, dtype = torch.is_grad_enabled(), compute_dtype(images)
        self.conditions = Conditions(
            images.dtype, dtype, recompute if trains else None, compiled and trains
        )
        self.triton = type(images) is Tensor and candidates.uses_triton(self.device, dtype)
        self.blocked = not self.triton and (images.is_cpu or dtype == torch.float64)
        if settings.kernels == "fused" and not (self.triton or self.blocked):
            raise UserError(
                "model.kernels=fused needs Triton on a GPU, which comes with torch's CUDA builds "
                "for Linux. Use model.kernels=auto."
            )
        self._chosen: dict[int, dict[str, str]] = {}
        self._known: dict[tuple[Any, ...], list[Backend | None]] = {}
        self._has_new_choice = False

    def __call__(self, branches: dict[Kind, Any], site: Site) -> list[Backend | None]:
        """Either all of `branches` are fused, or none is."""
        plain: list[Backend | None] = [None] * len(branches)
        own = "triton" if self.triton else "matmul"
        other_attention = "attention" in branches and self.settings.attention not in ("auto", own)
        if other_attention or not all(map(stock.unedited, branches.values())):
            return plain
        if not self.triton:
            return [candidates.BLOCKED] * len(branches) if self.blocked else plain
        # A stage's blocks have the same shapes, unless some have been edited.
        sizes = [(stock.linears(b)[0].weight.shape, is_split(b)) for b in branches.values()]
        key = site.stage, *branches, *sizes
        if key not in self._known:
            self._known[key] = self._on_triton(branches, site)
        return self._known[key]

    def _on_triton(self, branches: dict[Kind, Any], site: Site) -> list[Backend | None]:
        cases = tuple(self.conditions.case(kind, branch, site) for kind, branch in branches.items())
        options = [candidates.on_triton(case.shape, self.device) for case in cases]
        if not all(options):
            return [None] * len(branches)
        if self.settings.kernels == "fused":
            return [backends[0] for backends in options]
        return self._measured(branches, cases, options, site)

    def _measured(
        self,
        branches: dict[Kind, Any],
        cases: tuple[Case, ...],
        options: list[tuple[Backend, ...]],
        site: Site,
    ) -> list[Backend | None]:
        shard = stock.linears(next(iter(branches.values())))[-1] if cases[0].split else None
        allowed: list[list[Backend | None]] = [[*backends, None] for backends in options]
        key = cases, self.device, shard.group if shard else None
        if key not in _agreed:
            names = verdicts.fastest([verdicts.verdict(c, site.where, self.device) for c in cases])
            picks = [
                [_name(backend) for backend in backends].index(name)
                for backends, name in zip(allowed, names, strict=True)
            ]
            _agreed[key] = shard.agree(picks) if shard else picks
            self._has_new_choice = True
        chosen = [backends[pick] for backends, pick in zip(allowed, _agreed[key], strict=True)]
        named = zip(branches, map(_name, chosen), strict=True)
        self._chosen.setdefault(site.stage, {}).update(named)
        return chosen

    def announce(self) -> None:
        """Log the choices, if this pass made a new one."""
        if self._has_new_choice:
            stages = (
                f"stage {stage + 1} " + ", ".join(f"{kind} {name}" for kind, name in kinds.items())
                for stage, kinds in self._chosen.items()
            )
            purpose = "inference" if self.conditions.recompute is None else "training"
            log.info(f"Kernels for {purpose}: {'; '.join(stages)}")
