"""Checking and timing one case's candidates, on a branch with random weights."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swinmesh.swin import drop_path, model, stock
from swinmesh.swin.compiling import call, compile_module
from swinmesh.swin.fused import candidates, operator
from swinmesh.swin.fused.interface import Backend, Form
from swinmesh.swin.fused.verdicts import PLAIN, Case, Result
from swinmesh.swin.geometry import Size, StageGeometry, Windows

LIMITS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""The relative error that rounding explains. tf32 rounds as fp16 does."""
ROUNDS, CALLS, ENOUGH_SECONDS = 5, 4, 0.25


class _Residual(nn.Module):
    """One branch as a module, so that it can be compiled as a block is."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: Tensor, kept: drop_path.Kept, form: Form, windows: Any) -> Tensor:
        return model.residual(self.branch, x, kept, form, windows)


def _random_branch(case: Case, where: StageGeometry, draw: Callable[..., Tensor]) -> nn.Module:
    """Weights at which every part of the branch shows in its output."""
    kind, width, inner, heads, *_ = case.shape
    shapes = {"table": (len(where.plain.pairs), heads)}
    branch: nn.Module
    with torch.device("meta"):
        if kind == "merge":
            branch = model.PatchMerging(width // 4)
        else:
            branch = model.Mlp(width) if kind == "mlp" else model.Attention(width, heads, (1, 1))
    # Tensor parallel leaves a rank narrower layers than these.
    first, *second = stock.linears(branch)
    sizes = {first: (inner, width)} | dict.fromkeys(second, (width, inner // (3 if heads else 1)))
    for module in branch.modules():
        for name, like in list(module.named_parameters(recurse=False)):
            if module in sizes and name == "weight":
                values = draw(*sizes[module]) * sizes[module][1] ** -0.5
            elif module in sizes:
                values = 0.3 * draw(sizes[module][0])
            elif name in shapes:
                values = draw(*shapes[name])
            else:
                values = 0.3 * draw(*like.shape) + (name == "weight")
            setattr(module, name, nn.Parameter(values))
    return branch


class _Trial:
    def __init__(self, case: Case, where: StageGeometry, grid: Size, device: torch.device) -> None:
        self.case, self.where, self.device = case, where, device
        random = torch.Generator(device).manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=random, device=device, dtype=torch.float32)

        self.merges, tokens = case.shape.kind == "merge", grid[0] * grid[1]
        self.branch = _random_branch(case, where, draw)
        self.module = self.branch if self.merges else _Residual(self.branch)
        batch, width = max(1, case.rows // tokens), case.shape.width // (4 if self.merges else 1)
        self.x = (draw(batch, tokens, width) + 0.5).to(case.stream)
        self.d_out = draw(batch, tokens, width).to(case.stream)
        if self.merges and where.merge is not None:
            self.d_out = draw(batch, len(where.merge.order) // 4, case.shape.inner).to(
                case.shape.dtype
            )
        # The second sample is dropped, and the others are scaled.
        (self.kept,) = drop_path.plan(
            [np.arange(batch) != 1], np.array([0.2]), self.x, skip=True, compiled=False
        )
        self.partitions: list[Windows | None] = [None]
        if case.shape.kind == "attention":
            self.partitions = [where.shifted, where.plain]

    def one_pass(
        self, backend: Backend | None, windows: Windows | None, *, exact: bool = False
    ) -> list[Tensor]:
        """The output and, in training, every gradient. `exact` is the plain form in fp32."""
        case, trains = self.case, self.case.recompute is not None
        x = (self.x.float() if exact else self.x).detach().requires_grad_(trains)
        form = Form(backend, case.recompute or "none")
        if exact and windows is not None:
            windows = windows._replace(backend="matmul")
        mixed = not exact and case.shape.dtype != torch.float32
        eager = exact or backend is not None
        with (
            torch.set_grad_enabled(trains),
            torch.autocast(self.device.type, case.shape.dtype) if mixed else nullcontext(),
        ):
            if not self.merges:
                out = call(self.module, x, self.kept, form, windows, eager=eager)
            elif backend is None or self.where.merge is None:
                out = call(self.module, x, self.where.merge, form.recompute != "none", eager=eager)
            else:
                out = operator.merge(self.branch, x, self.where.merge, form)
        if not trains:
            return [out]
        inputs = [x, *self.branch.parameters()]
        return [out.detach(), *torch.autograd.grad(out, inputs, self.d_out.to(out.dtype))]

    def gap(self, backend: Backend, wanted: list[list[Tensor]]) -> float:
        gaps = [
            (ours.float() - theirs).norm() / theirs.norm().clamp(min=1e-3)
            for windows, tensors in zip(self.partitions, wanted, strict=True)
            for ours, theirs in zip(self.one_pass(backend, windows), tensors, strict=True)
        ]
        return torch.stack(gaps).max().item()

    def seconds(self, backend: Backend | None) -> float:
        return best_time(lambda: self.one_pass(backend, self.partitions[0]), self.device)


def best_time(work: Callable[[], object], device: torch.device) -> float:
    """Seconds for one call. It includes the host's time, where that is the longer."""
    work()
    times: list[float] = []
    while len(times) < ROUNDS and sum(times) < ENOUGH_SECONDS:
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        for _ in range(CALLS):
            work()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times) / CALLS


def _failure(name: str, error: Exception) -> Result:
    last_line = str(error).strip().rpartition("\n")[2]
    return Result(name, error=f"{type(error).__name__}: {last_line}".rstrip(": ."))


def run(case: Case, where: StageGeometry, grid: Size, device: torch.device) -> list[Result]:
    """A result for each candidate, and then for the plain form."""
    limit, results = LIMITS[torch.float16 if case.tf32 else case.shape.dtype], []
    with torch.cuda.device(device if device.type == "cuda" else -1):
        trial = _Trial(case, where, grid, device)
        wanted = [trial.one_pass(None, windows, exact=True) for windows in trial.partitions]
        # Whatever a compiler, a driver or a kernel raises, the run can go on without it.
        for backend in candidates.on_triton(case.shape, device):
            try:
                result = Result(backend.name, trial.gap(backend, wanted), limit)
                results.append(
                    result if result.fault else result._replace(seconds=trial.seconds(backend))
                )
            except Exception as error:
                results.append(_failure(backend.name, error))
        try:
            if case.compiled:
                compile_module(trial.module)
            results.append(Result(PLAIN, seconds=trial.seconds(None)))
        except Exception as error:
            results.append(_failure(PLAIN, error))
    return results
