"""Checking and timing one case's candidates, on a branch with random weights."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor, nn

from swinmesh import heartbeat
from swinmesh.swin import drop_path, model, stock, v1, v2
from swinmesh.swin.compiling import call, compile_module
from swinmesh.swin.fused import candidates, operator
from swinmesh.swin.fused.interface import NEIGHBOURS, Backend, Form
from swinmesh.swin.fused.verdicts import PLAIN, Case, Result, Verdict
from swinmesh.swin.geometry import StageGeometry, Windows

LIMITS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
"""The relative error that rounding explains. tf32 has fp16's precision, and uses its limit."""
WORST_ROW = 5
"""A single row's error may be this many times the limit."""
ROUNDS, CALLS, ENOUGH_SECONDS = 5, 4, 0.25
CYCLES_A_SECOND = 2e9


class _Residual(nn.Module):
    """One branch as a module, so that it can be compiled as a block is."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: Tensor, kept: drop_path.Kept, form: Form, windows: Any) -> Tensor:
        return model.residual(self.branch, x, kept, form, windows)


@stock.register()
class _SingleRankNorm(nn.LayerNorm):
    """With `_SingleRankLinear`, it gives a branch the tensor-parallel path, without collectives."""

    def enter(self, x: Tensor) -> Tensor:
        return x


@stock.register()
class _SingleRankLinear(nn.Linear):
    def enter(self, x: Tensor) -> Tensor:
        return x

    def leave(self, part: Tensor) -> Tensor:
        return part + self.bias.to(part.dtype)


def _empty_branch(case: Case, where: StageGeometry) -> nn.Module:
    """A branch with the case's layer sizes, which tensor parallel makes narrower than stock."""
    kind, width, inner, _, post_norm, heads, *_ = case.shape
    parts: Any = v2 if post_norm else v1
    if kind == "merge":
        return parts.PatchMerging(width // NEIGHBOURS)
    linear = _SingleRankLinear if case.split else nn.Linear
    branch: Any
    if kind == "mlp":
        branch = parts.Mlp(width)
        branch.fc1, branch.fc2 = linear(width, inner), linear(inner, width)
    else:
        branch = (
            v2.Attention(inner // 3, heads) if post_norm else v1.Attention(width, heads, (1, 1))
        )
        branch.qkv, branch.proj = linear(width, inner, not post_norm), linear(inner // 3, width)
        if not post_norm:
            branch.table = nn.Parameter(torch.empty(len(where.plain.pairs), heads))
    norm = _SingleRankNorm(width) if case.split else nn.LayerNorm(width)
    setattr(branch, "post_norm" if post_norm else "norm", norm)
    return branch


def _random_branch(case: Case, where: StageGeometry, draw: Callable[..., Tensor]) -> nn.Module:
    """A branch with weights large enough that every part of it affects the output."""
    with torch.device("meta"):
        branch = _empty_branch(case, where)
    for module in branch.modules():
        for name, like in list(module.named_parameters(recurse=False)):
            values = draw(*like.shape)
            if isinstance(module, nn.Linear) and name == "weight":
                values *= like.shape[1] ** -0.5
            elif name != "table":
                values = {"weight": 1.0, "logit_scale": 1.5}.get(name, 0.0) + 0.3 * values
            # Rounded, so that the fp32 reference has the same values as the candidates.
            setattr(module, name, nn.Parameter(values.to(case.weights).float()))
    return branch


class _Trial:
    def __init__(self, case: Case, where: StageGeometry, device: torch.device) -> None:
        self.case, self.device = case, device
        random = torch.Generator(device).manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=random, device=device, dtype=torch.float32)

        self.merge = where.merge if case.shape.kind == "merge" else None
        self.branch = _random_branch(case, where, draw)
        self.module = self.branch if self.merge else _Residual(self.branch)
        # A band may merge other rows than it attends over.
        tokens = len(self.merge.inverse) if self.merge else where.plain.tokens
        width = case.shape.width // (NEIGHBOURS if self.merge else 1)
        batch = max(1, case.rows // tokens)
        self.x = (draw(batch, tokens, width) + 0.5).to(case.stream)
        if self.merge:
            shape = batch, len(self.merge.order) // NEIGHBOURS, case.shape.inner
            self.d_out = draw(*shape).to(case.shape.dtype)
        else:
            self.d_out = draw(*self.x.shape).to(case.stream)
        # The second sample is dropped, and the others are scaled.
        (self.kept,) = drop_path.plan(
            [np.arange(batch) != 1], np.array([0.2]), self.x, skip=True, compiled=False
        )
        self.partitions: list[Windows | None] = [None]
        if case.shape.kind == "attention":
            self.partitions = [where.shifted, where.plain]
        self.wanted = [self.one_pass(None, windows, exact=True) for windows in self.partitions]
        for weight in self.branch.to(case.weights).parameters():
            weight.grad_dtype = torch.float32  # as under FSDP

    def one_pass(
        self,
        backend: Backend | None,
        windows: Windows | None,
        *,
        exact: bool = False,
        in_place: bool = False,
    ) -> list[Tensor]:
        """The output and, in training, every gradient. `exact` is the plain form in fp32."""
        case, trains = self.case, self.case.recompute is not None
        leaf = (self.x.float() if exact else self.x).detach().requires_grad_(trains)
        x, d_out = (leaf.clone(), self.d_out.clone()) if in_place else (leaf, self.d_out)
        form = Form(backend, case.recompute or "none", in_place, in_place)
        if exact and windows is not None:
            windows = windows._replace(backend="matmul")
        mixed = not exact and case.shape.dtype != torch.float32
        eager = exact or backend is not None
        with (
            torch.set_grad_enabled(trains),
            torch.autocast(self.device.type, case.shape.dtype) if mixed else nullcontext(),
        ):
            if self.merge is None:
                out = call(self.module, x, self.kept, form, windows, eager=eager)
            elif backend is None:
                out = call(self.module, x, self.merge, form.recompute != "none", eager=eager)
            else:
                out = operator.merge(self.branch, x, self.merge, form)
        if not trains:
            return [out]
        inputs = [leaf, *self.branch.parameters()]
        return [out.detach(), *torch.autograd.grad(out, inputs, d_out.to(out.dtype))]

    def gap(self, backend: Backend) -> float:
        # The gradient of logit_scale is a sum of terms that cancel, so it gets a row's tolerance.
        names = ["output", "input", *dict(self.branch.named_parameters())]
        slack = [WORST_ROW if name == "logit_scale" else 1 for name in names]
        gaps = [
            _gap(ours, theirs) / allowed
            for windows, wanted in zip(self.partitions, self.wanted, strict=True)
            for in_place in (False, True)
            for ours, theirs, allowed in zip(
                self.one_pass(backend, windows, in_place=in_place), wanted, slack, strict=False
            )
        ]
        return torch.stack(gaps).max().item()

    def seconds(self, backend: Backend | None) -> float:
        return best_time(lambda: self.one_pass(backend, self.partitions[0]), self.device)


def _gap(ours: Tensor, theirs: Tensor) -> Tensor:
    """The overall relative error, or the worst row's, since one wrong tile hides in a large sum."""
    errors, sizes = (ours.float() - theirs).norm(dim=-1), theirs.norm(dim=-1)
    usual = sizes.square().mean().sqrt().clamp(min=1e-3)
    worst = (errors / torch.maximum(sizes, usual)).max()
    return torch.maximum(errors.square().mean().sqrt() / usual, worst / WORST_ROW)


def best_time(work: Callable[[], object], device: torch.device) -> float:
    """The device's time for one call, without the host's, which CUDA graphs remove too."""
    heartbeat.beat()
    work()
    start = time.perf_counter()
    work()
    host = time.perf_counter() - start
    if device.type != "cuda":
        return host
    times: list[float] = []
    while len(times) < ROUNDS and sum(times) < ENOUGH_SECONDS:
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The device spins until the calls are all queued, and then never waits for the host.
        torch.cuda._sleep(int(2 * CALLS * host * CYCLES_A_SECOND))
        before.record()
        for _ in range(CALLS):
            work()
        after.record()
        after.synchronize()
        times.append(before.elapsed_time(after) / 1000)
    return min(times) / CALLS


def _failure(name: str, error: Exception) -> Result:
    last_line = str(error).strip().rpartition("\n")[2]
    lasting = isinstance(error, triton.OutOfResources | triton.CompilationError)
    text = f"{type(error).__name__}: {last_line}".rstrip(": .")
    return Result(name, error=text, retry=not lasting)


def run(case: Case, where: StageGeometry, device: torch.device) -> Verdict:
    """Whatever a compiler, a driver or a kernel raises becomes a result, and the run goes on."""
    limit, results = LIMITS[torch.float16 if case.tf32 else case.shape.dtype], []
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),
        # The caller may be autograd's own thread for this device, which waits for us.
        torch.autograd.set_multithreading_enabled(False),
    ):
        try:
            trial = _Trial(case, where, device)
            for backend in candidates.on_triton(case.shape, device):
                try:
                    result = Result(backend.name, trial.gap(backend), limit)
                    results.append(
                        result if result.fault else result._replace(seconds=trial.seconds(backend))
                    )
                except Exception as error:
                    results.append(_failure(backend.name, error))
            if case.compiled:
                compile_module(trial.module)
            with torch.compiler.set_stance("default"):
                return [*results, Result(PLAIN, seconds=trial.seconds(None))]
        except Exception as error:
            return [*results, _failure(PLAIN, error)]
