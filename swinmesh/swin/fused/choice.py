"""Choosing each branch's form: by rule where that is enough, and on a GPU by measuring."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swinmesh.errors import UserError
from swinmesh.swin import stock
from swinmesh.swin.fused import candidates, verdicts
from swinmesh.swin.fused.candidates import Kind, Shape
from swinmesh.swin.fused.interface import Backend, compute_dtype, uses_tf32
from swinmesh.swin.fused.operator import is_split
from swinmesh.swin.fused.verdicts import PLAIN, Case
from swinmesh.swin.geometry import Size, StageGeometry
from swinmesh.swin.settings import ModelSettings, Recompute

log = logging.getLogger(__name__)

_agreed: dict[tuple[Case, torch.device, Any], str] = {}
"""The choices of this process, by case, device and group of ranks."""


class Site(NamedTuple):
    """Where a branch stands in one pass."""

    stage: int
    where: StageGeometry
    grid: Size
    batch: int


def shape_of(kind: Kind, branch: Any, where: StageGeometry, dtype: torch.dtype) -> Shape:
    inner, width = stock.linears(branch)[0].weight.shape
    if kind != "attention":
        return Shape(kind, width, inner, 0, 0, False, dtype)
    windows = where.shifted
    return Shape(
        kind, width, inner, branch.table.shape[1], windows.area, windows.padding is not None, dtype
    )


class Chooser:
    """For one pass, gives each branch's back end, or None for the plain form."""

    def __init__(
        self,
        settings: ModelSettings,
        images: Tensor,
        recompute: Recompute,
        compiled: bool,
        *,
        plain: bool,
    ) -> None:
        self.settings, self.device = settings, images.device
        # Fake tensors go through PyTorch's operators, but hold nothing for a kernel to read.
        real = type(images) is Tensor
        known = images.is_cpu or (images.is_cuda and real)
        self.enabled = known and not plain and settings.kernels != "plain"
        if not self.enabled:
            return
        self.dtype = compute_dtype(images)
        self.triton = real and candidates.uses_triton(self.device, self.dtype)
        self.blocked = not self.triton and (images.is_cpu or self.dtype == torch.float64)
        if settings.kernels == "fused" and not (self.triton or self.blocked):
            raise UserError(
                "model.kernels=fused needs Triton on a GPU, which comes with torch's CUDA builds "
                "for Linux. Use model.kernels=auto."
            )
        self.recompute = recompute if torch.is_grad_enabled() else None
        self.compiled = compiled and self.recompute is not None
        self.images_dtype = images.dtype
        self._chosen: dict[int, dict[str, str]] = {}
        self._news = False

    def __call__(self, kind: Kind, branch: Any, site: Site) -> Backend | None:
        if not self.enabled or not stock.unedited(branch):
            return None
        own = "triton" if self.triton else "matmul"
        if kind == "attention" and self.settings.attention not in ("auto", own):
            return None
        # Hooks come last: they may be on one rank only, and ranks measure together.
        backend: Backend | None = candidates.BLOCKED if self.blocked else None
        if self.triton:
            backend = self._on_triton(kind, branch, site)
        return None if stock.hooked_inside(branch) else backend

    def case(self, kind: Kind, branch: Any, site: Site) -> Case:
        """What `auto` measures for this branch."""
        shape = shape_of(kind, branch, site.where, self.dtype)
        # Autocast on CUDA widens the embedding's norm, and with it the first stage's stream.
        stream = self.images_dtype if site.stage == 0 else self.dtype
        rows = verdicts.rows_to_measure(site.batch * site.grid[0] * site.grid[1], shape)
        attention = site.where.plain.backend if kind == "attention" else ""
        tf32 = uses_tf32(self.dtype)
        return Case(shape, stream, rows, self.recompute, self.compiled, attention, tf32)

    def _on_triton(self, kind: Kind, branch: Any, site: Site) -> Backend | None:
        case = self.case(kind, branch, site)
        backends = candidates.on_triton(case.shape, self.device)
        if self.settings.kernels == "fused" or not backends:
            return backends[0] if backends else None
        last = stock.linears(branch)[-1]
        key = case, self.device, last.group if is_split(branch) else None
        if key not in _agreed:
            name = verdicts.verdict(case, site.where, site.grid, self.device).choice
            _agreed[key], self._news = last.agree(name) if is_split(branch) else name, True
        self._chosen.setdefault(site.stage, {})[kind] = name = _agreed[key]
        return None if name == PLAIN else next(b for b in backends if b.name == name)

    def announce(self) -> None:
        """Log the choices, if this pass made a new one."""
        if self.enabled and self._news:
            stages = (
                f"stage {stage + 1} " + ", ".join(f"{kind} {name}" for kind, name in kinds.items())
                for stage, kinds in self._chosen.items()
            )
            purpose = "inference" if self.recompute is None else "training"
            log.info(f"Kernels for {purpose}: {'; '.join(stages)}")
