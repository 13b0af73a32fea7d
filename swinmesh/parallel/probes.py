"""Running a user's layers on random inputs, to check that sharding does not change the result."""

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from typing import Any

import torch
from torch import Tensor, nn

from swinmesh.swin import geometry
from swinmesh.swin.model import Swin

_CPU = torch.device("cpu")


def _noise(*shape: int, seed: int = 0) -> Tensor:
    random = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=random, dtype=torch.float64, device=_CPU)


@torch.no_grad()
def _randomised(layer: nn.Module) -> nn.Module:
    """An fp64 copy with random weights. A zero-initialised adapter would hide a wrong split."""
    twin = copy.deepcopy(layer).to(_CPU, torch.float64).eval().requires_grad_()
    for seed, weight in enumerate(twin.parameters(), 2):
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 1
        weight.copy_(spread * _noise(*weight.shape, seed=seed))
    return twin


def _close(ours: Tensor, theirs: Tensor) -> bool:
    """The tolerance suits fp32, since a layer may cast to it internally."""
    if ours.shape != theirs.shape:
        return False
    return bool((ours - theirs).norm() <= 1e-5 * theirs.norm() + 1e-9)


def _caller(swin: Swin, stage: int, kind: str, rows: int) -> tuple[int, Callable[..., Tensor]]:
    """The token count of `2 * rows` rows of windows, and a function to call a layer on them."""
    table, pretrained = swin.windows[stage], swin.settings.pretrained_windows(swin.image_size)
    grid = 2 * rows * table[0], table[1]
    tiling = geometry.Tiling(grid, table, pretrained[stage] if pretrained else None, "matmul", _CPU)
    where = geometry.of_stage(tiling, merges=True)
    rest = {"attn": (where.plain, False), "mlp": (False,), "merge": (where.merge, False)}
    return where.plain.tokens, lambda layer, x: layer(x, *rest.get(kind, ()))


def is_elementwise(act: nn.Module) -> bool:
    """Whether an activation gives the same result on channel shards as on the whole tensor."""
    if [*act.parameters(), *act.buffers()]:
        return False
    x = torch.linspace(-3, 3, 48, device=_CPU).view(2, 3, 8)
    try:
        parts = torch.cat([act(part.clone()) for part in x.chunk(2, -1)], -1)
        return torch.allclose(parts, act(x.clone()), atol=1e-5)
    except (RuntimeError, ValueError):  # It needs its own number of channels.
        return False


@torch.no_grad()
def works_on_bands(swin: Swin, stage: int, name: str) -> bool:
    """Whether a branch, a merge or the last norm gives the same on two bands as on the whole."""
    kind = name.rpartition(".")[2]
    (tokens, on_whole), (_, on_band) = (_caller(swin, stage, kind, rows) for rows in (2, 1))
    x = _noise(2, tokens, swin.settings.width << stage)
    try:
        twin = _randomised(swin.get_submodule(name))
        parts = [on_band(twin, band.clone()) for band in x.chunk(2, 1)]
        return _close(torch.cat(parts, 1), on_whole(twin, x))
    except Exception:  # A user's layer may raise anything at another number of tokens.
        return False


class _Threads:
    """An all-reduce among threads, each of which plays one rank."""

    def __init__(self, size: int) -> None:
        self.barrier, self._terms = Barrier(size, timeout=600), [torch.empty(0)] * size

    def sum(self, rank: int, x: Tensor) -> Tensor:
        self._terms[rank] = x.detach()
        self.barrier.wait()
        total = torch.stack(self._terms).sum(0)
        self.barrier.wait()
        return total


def _shard(whole: nn.Module, axes: Mapping[str, int], ranks: _Threads, rank: int) -> nn.Module:
    """One rank's tensor-parallel copy: sharded weights, and linear layers that all-reduce."""
    shard, size = copy.deepcopy(whole), ranks.barrier.parties

    def enter(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        x = inputs[0].view_as(inputs[0])
        if x.requires_grad:
            x.register_hook(lambda grad: ranks.sum(rank, grad))
        return x

    def leave(layer: Any, _: object, part: Tensor) -> Tensor:
        extra = 0 if layer.bias is None else (size - 1) * layer.bias
        return part + (ranks.sum(rank, part) - part - extra).detach()

    for name, axis in axes.items():
        path, _, attribute = name.rpartition(".")
        layer = shard.get_submodule(path)
        part = whole.get_parameter(name).detach().chunk(size, axis)[rank]
        setattr(layer, attribute, nn.Parameter(part.clone()))
        if type(layer) is nn.Linear and attribute == "weight":
            if axis == 0:
                layer.register_forward_pre_hook(enter)
            else:
                layer.register_forward_hook(leave)
    return shard


def partial_gradients(
    swin: Swin, stage: int, name: str, axes: Mapping[str, int], tp: int
) -> list[str] | None:
    """Split a branch's parameters along `axes`, and compare its output and every gradient.

    Returns the replicated parameters whose gradients add up over the ranks, or None if anything
    differs from the whole branch.
    """
    tokens, call = _caller(swin, stage, name.rpartition(".")[2], 1)
    x, slope = (_noise(2, tokens, swin.settings.width << stage, seed=seed) for seed in (0, 1))
    whole, ranks = _randomised(swin.get_submodule(name)), _Threads(tp)

    def run(branch: nn.Module) -> dict[str, Tensor]:
        try:
            inputs = dict(branch.named_parameters()) | {"(input)": x.clone().requires_grad_()}
            out = call(branch, inputs["(input)"])
            grads = torch.autograd.grad(out, [*inputs.values()], slope, materialize_grads=True)
        except Exception:
            ranks.barrier.abort()
            raise
        return dict(zip(inputs, grads, strict=True)) | {"(output)": out.detach()}

    try:
        shards = [_shard(whole, axes, ranks, rank) for rank in range(tp)]
        with ThreadPoolExecutor(tp) as threads:
            wanted = threads.submit(run, whole).result()
            found = list(threads.map(run, shards))
    except Exception:  # A user's layer may raise anything on sharded weights.
        return None
    partial = []
    for key, value in wanted.items():
        parts = [rank[key] for rank in found]
        if key in axes:
            if not _close(torch.cat(parts, axes[key]), value):
                return None
        elif not all(_close(part, value) for part in parts):
            if key.startswith("(") or not _close(torch.stack(parts).sum(0), value):
                return None
            partial.append(key)
    return partial
