"""The tp axis: local weight shards, one reduction per branch each way, and the stage borders."""

from functools import partial
from typing import Any

import torch
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from swinmesh.parallel import rules, sbp
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.settings import Mode
from swinmesh.swin.model import Swin


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", group))


class _Enter(torch.autograd.Function):
    """A B input that meets split weights has a P gradient: P -> B in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum(grad, ctx.group), None


class _Leave(torch.autograd.Function):
    """P -> B in forward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        return _sum(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _SplitLinear(nn.Linear):
    def __init__(self, shard: nn.Linear, group: ProcessGroup) -> None:
        super().__init__(shard.weight.shape[1], shard.weight.shape[0], device="meta")
        self.weight, self.bias, self.group = shard.weight, shard.bias, group


class SplitOutputs(_SplitLinear):
    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            # Cast first, so that backward sends the gradient in half precision.
            x = x.to(torch.get_autocast_dtype(x.device.type))
        return F.linear(_Enter.apply(x, self.group), self.weight, self.bias)


class SplitInputs(_SplitLinear):
    def forward(self, x: Tensor) -> Tensor:
        total = _Leave.apply(F.linear(x, self.weight), self.group)
        return total + self.bias.to(total.dtype)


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
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            on_tp = rules.weight_signature(f"{name}.weight", layout)[1]
            if on_tp != sbp.B:
                kind = SplitOutputs if on_tp == sbp.S(0) else SplitInputs
                model.set_submodule(name, kind(module, mesh.get_group()))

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
