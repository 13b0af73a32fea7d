"""The tp axis: local weight shards, one reduction per branch each way, and the stage borders."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from swinmesh.parallel import rules, sbp
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.settings import Mode
from swinmesh.swin import stock
from swinmesh.swin.fused.interface import compute_dtype
from swinmesh.swin.model import Swin


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


class _Enter(torch.autograd.Function):
    """Identity in forward; all-reduce in backward, in the precision of the products."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, dtype: torch.dtype) -> Tensor:
        ctx.group, ctx.dtype = group, dtype
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum(grad.to(ctx.dtype).contiguous(), ctx.group).to(grad.dtype), None, None


class _Leave(torch.autograd.Function):
    """All-reduce in forward; identity in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        return _sum(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


@stock.register()
class EnteringNorm(nn.LayerNorm):
    """The first layer of a split V1 branch. Its weights' gradients are partial sums."""

    def __init__(self, whole: nn.LayerNorm, group: ProcessGroup) -> None:
        super().__init__(list(whole.normalized_shape), whole.eps, device="meta")
        self.weight, self.bias, self.group = whole.weight, whole.bias, group

    def enter(self, x: Tensor) -> Tensor:
        return _Enter.apply(x, self.group, compute_dtype(x))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.enter(x))


@stock.register()
class EnteringLinear(nn.Linear):
    """The first layer of a split V2 branch, which holds a shard of the outputs."""

    def __init__(self, shard: nn.Linear, group: ProcessGroup) -> None:
        super().__init__(shard.weight.shape[1], shard.weight.shape[0], device="meta")
        self.weight, self.bias, self.group = shard.weight, shard.bias, group

    def enter(self, x: Tensor) -> Tensor:
        return _Enter.apply(x, self.group, compute_dtype(x))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.enter(x))


@stock.register()
class ReducedNorm(nn.LayerNorm):
    """The norm after a split V2 branch. It holds its input, so that no all-reduce is recomputed."""

    def __init__(self, whole: nn.LayerNorm) -> None:
        super().__init__(list(whole.normalized_shape), whole.eps, device="meta")
        self.weight, self.bias = whole.weight, whole.bias

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # A compiler recomputes no collective.
            return super().forward(x)
        # These take the place of a surrounding checkpoint's hooks.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda held: held):
            return super().forward(x)


@stock.register()
class LeavingLinear(nn.Linear):
    """The last linear layer of a split branch, which holds a shard of the inputs."""

    def __init__(self, shard: nn.Linear, group: ProcessGroup) -> None:
        super().__init__(shard.weight.shape[1], shard.weight.shape[0], device="meta")
        self.weight, self.bias, self.group = shard.weight, shard.bias, group

    def leave(self, part: Tensor) -> Tensor:
        return _Leave.apply(part, self.group) + self.bias.to(part.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(F.linear(x, self.weight))

    def agree(self, choice: list[int]) -> list[int]:
        """The choice of the group's first rank. Ranks that round alike keep equal activations."""
        shared = torch.tensor(choice, device=self.weight.device)
        dist.broadcast(shared, group=self.group, group_src=0)
        return shared.tolist()


def _connect(branch: Any, first: str, last: str, group: ProcessGroup) -> None:
    """Give a branch whose weights are shards the layers that communicate."""
    for layer in branch.modules():
        if isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = layer.weight.shape
    if stock.has_post_norm(branch):
        setattr(branch, first, EnteringLinear(getattr(branch, first), group))
        branch.post_norm = ReducedNorm(branch.post_norm)
    else:
        branch.norm = EnteringNorm(branch.norm, group)
    setattr(branch, last, LeavingLinear(getattr(branch, last), group))


def _cross(x: Tensor, mesh: DeviceMesh, source: Mode, target: Mode) -> Tensor:
    """Carry activations over a border between modes. The dp axis is S(0) on both sides."""
    before, after = rules.ACTIVATIONS[source][1:], rules.ACTIVATIONS[target][1:]
    return sbp.convert(sbp.assemble(x, mesh, before), after).to_local()


def split_model(model: Swin, mesh: DeviceMesh, layout: Layout) -> None:
    """Keep this rank's part of `model` on the 1-D tp `mesh`.

    Afterwards each rank of the group passes in as many images, and gets the logits of its own.
    """
    for name, whole in list(model.named_parameters()):
        on_tp = rules.weight_signature(name, layout)[1]
        if on_tp != sbp.B:
            owner, _, attribute = name.rpartition(".")
            part = sbp.place(whole.detach(), mesh, [on_tp]).to_local()
            part = part.clone(memory_format=torch.contiguous_format)
            setattr(model.get_submodule(owner), attribute, nn.Parameter(part, whole.requires_grad))
    stages: Any = model.stages
    for stage, stage_mode in zip(stages, layout.stages, strict=True):
        for block in stage.blocks if stage_mode == "heads" else ():
            _connect(block.attn, "qkv", "proj", mesh.get_group())
            _connect(block.mlp, "fc1", "fc2", mesh.get_group())

    mode: Mode = "batch"
    for stage, wanted in zip(model.stages, layout.stages, strict=True):
        if wanted != mode:
            cross = partial(_cross, mesh=mesh, source=mode, target=wanted)
            stage.register_forward_pre_hook(
                lambda _, args, cross=cross: (cross(args[0]), *args[1:])
            )
            mode = wanted
    if mode != "batch":
        # A copy, because FSDP hangs its hooks on the output and warns about a view.
        model.register_forward_hook(lambda _, __, out: _cross(out, mesh, mode, "batch").clone())
