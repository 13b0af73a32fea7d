"""A model laid out on the mesh, with one interface for every layout."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from swinmesh.parallel import rules, sbp
from swinmesh.parallel.flat_gradients import FlatGradients
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.tensor_parallel import split_model
from swinmesh.swin.model import Swin


def _keep_gradients_in_fp32(unit: nn.Module, _: object) -> None:
    """The fused form sums them in fp32, and autograd would round them to the gathered weights'."""
    for weight in unit.parameters():
        weight.grad_dtype = torch.float32


class ParallelModel:
    """Shards `module`, which every rank holds whole and equal, in place, and moves it to `device`.

    The module computes on plain local shards, so that DDP, FSDP and compile see an ordinary model.
    `parameters` is what optimizers and checkpoints see: on a sharded layout, DTensors over the same
    memory that know the whole shape and the signature.

    With `half`, FSDP gathers the weights in that dtype. It reduces their gradients in fp32.
    """

    def __init__(
        self,
        module: Swin,
        layout: Layout,
        device: torch.device,
        *,
        compile: bool = False,
        half: torch.dtype | None = None,
    ) -> None:
        self.module, self.layout, self.device = module, layout, device
        self.wrapped: nn.Module = module
        self._compiled = compile
        self.tp_rank = 0
        self.flat: FlatGradients | None = None
        """If set, it takes the place of DDP's buckets. A rank can then fall out of its CUDA graphs
        and still match the others' collectives."""
        shapes = {name: parameter.shape for name, parameter in module.named_parameters()}

        module.to(device)
        if layout.dp * layout.tp > 1:
            self.mesh = init_device_mesh(
                device.type, (layout.dp, layout.tp), mesh_dim_names=("dp", "tp")
            )
            self.tp_rank = self.mesh.get_local_rank("tp")
        if layout.tp > 1:
            split_model(module, self.mesh["tp"], layout)
        if compile:
            # A block's graph is already the grain at which DDP overlaps its traffic.
            config: Any = torch._dynamo.config
            config.optimize_ddp = False
            module.compile_blocks()
        if layout.fsdp:
            policy = MixedPrecisionPolicy(half, half and torch.float32, cast_forward_inputs=False)
            for unit in [*module.blocks(), module]:
                fully_shard(
                    unit, mesh=self.mesh["dp"], reshard_after_forward=True, mp_policy=policy
                )
                if half:
                    unit.register_forward_pre_hook(_keep_gradients_in_fp32)
        elif layout.dp > 1:
            self.wrapped = DistributedDataParallel(
                module,
                process_group=self.mesh.get_group("dp"),
                init_sync=False,
                gradient_as_bucket_view=True,
            )

        self._own = dict(module.named_parameters())
        self.parameters: dict[str, Tensor] = dict(self._own)
        if layout.sharded:
            # FSDP cuts what tensor parallel has already cut, so for weights tp is the outer axis.
            self._weight_mesh = DeviceMesh.from_group(
                [self.mesh.get_group("tp"), self.mesh.get_group("dp")],
                device.type,
                np.arange(layout.dp * layout.tp).reshape(layout.dp, layout.tp).T.tolist(),
                mesh_dim_names=("tp", "dp"),
            )
            self._signatures = {name: rules.weight_signature(name, layout) for name in shapes}
            self._replicated = [name for name in shapes if rules.is_replicated(name, layout)]
            self._repeated = [
                name for name in self._replicated if not rules.has_partial_gradient(name, layout)
            ]
            """Those whose whole gradient each rank of a tp group computes."""
            for name, own in self._own.items():
                view = self._view(name, own, shapes[name])
                self.parameters[name] = nn.Parameter(view, own.requires_grad)

    @torch.no_grad()
    def _view(self, name: str, part: Tensor, shape: torch.Size) -> Tensor:
        part = sbp.local(part).detach()
        return sbp.assemble(part, self._weight_mesh, self._signatures[name], shape)

    def __call__(self, images: Tensor, keep: NDArray[np.bool]) -> Tensor:
        """The logits of this rank's images. `keep` is [branches, ranks of the tp group, images]."""
        modes = np.repeat(self.layout.stages, 2 * np.array(self.module.settings.depths))
        masks = [
            mask.ravel() if mode == "heads" else mask[self.tp_rank]
            for mask, mode in zip(keep, modes, strict=True)
        ]
        return self.wrapped(images, masks)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[None]:
        """Hold back DDP's reduction. FSDP reduces each pass, to keep only shards of gradients."""
        if (more_to_come or self.flat) and isinstance(self.wrapped, DistributedDataParallel):
            return self.wrapped.no_sync()
        return nullcontext()

    @torch.no_grad()
    def finish_gradients(self) -> None:
        """After a step's last backward, complete the gradients and hand them to `parameters`.

        They are the mean over the dp axis and the sum over the tp axis.
        """
        if self.flat:
            self.flat.average_own()
        if not self.layout.sharded:
            return
        grads = {name: own.grad for name, own in self._own.items() if own.grad is not None}
        if self.layout.tp > 1:
            self._sum_over_tp({name: sbp.local(grad) for name, grad in grads.items()})
        for name, grad in grads.items():
            self.parameters[name].grad = self._view(name, grad, self.parameters[name].shape)

    def _sum_over_tp(self, grads: dict[str, Tensor]) -> None:
        """Give every copy of a replicated weight the same gradient, to the bit.

        Ranks that repeat a computation may round it differently, and their copies would drift
        apart. So only the first rank's result counts; 0 x NaN still passes on another's fault.
        """
        if self.tp_rank and (repeated := [grads[n] for n in self._repeated if n in grads]):
            torch._foreach_mul_(repeated, 0.0)
        if shared := [grads[name] for name in self._replicated if name in grads]:
            flat = torch.cat([grad.flatten() for grad in shared])
            dist.all_reduce(flat, group=self.mesh.get_group("tp"))
            sums = flat.split([grad.numel() for grad in shared])
            torch._foreach_copy_(shared, [s.view_as(g) for s, g in zip(sums, shared, strict=True)])

    def zero_grad(self) -> None:
        for parameters in (self._own, self.parameters):
            for parameter in parameters.values():
                parameter.grad = None

    def eager(self) -> AbstractContextManager[Any]:
        """Run compiled blocks as plain Python."""
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[Swin]:
        """The module in eval mode. It runs eagerly: ragged batches would each cost a compile."""
        training = self.module.training
        try:
            with torch.no_grad(), self.eager():
                yield self.module.eval()
        finally:
            self.module.train(training)
