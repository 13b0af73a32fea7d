"""A model laid out on the mesh, with one interface for every layout."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from swinmesh.parallel import rules, sbp
from swinmesh.parallel.activations import GroupSplit
from swinmesh.parallel.flat_gradients import FlatGradients
from swinmesh.parallel.layout import Counts, Layout
from swinmesh.parallel.tensor_parallel import split_model
from swinmesh.runtime import randomness
from swinmesh.runtime.devices import default_generators
from swinmesh.runtime.errors import UserError, first_few
from swinmesh.swin import edits, stock
from swinmesh.swin.split import Network, Split, Splitter, whole


class _Pass(NamedTuple):
    counts: Counts
    masks: list[NDArray[np.bool]] | None


@dataclass
class _Splitter:
    """Wraps a splitter, so that a deep copy of the model shares it and a pickle omits it."""

    split: Splitter
    needs_ranks: bool

    def __call__(self, swin: Network, images: Tensor) -> Split:
        return self.split(swin, images)

    def __deepcopy__(self, _: object) -> "_Splitter":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (whole,)


def _keep_gradients_in_fp32(unit: nn.Module, _: object) -> None:
    """Keep the fused form's fp32 gradients, which autograd would cast to the weights' dtype."""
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
        module: nn.Module,
        layout: Layout,
        device: torch.device,
        *,
        compile: bool = False,
        half: torch.dtype | None = None,
    ) -> None:
        self.module, self.layout, self.device = module, layout, device
        self._prefix, self.swin = edits.find_swin(module)
        """`module` itself, unless the user has wrapped it."""
        self.edits = edits.edits_of(module)
        """How the model differed from the stock one when it was sharded."""
        self.wrapped: nn.Module = module
        self._pass: _Pass | None = None
        self._compiled = compile
        self._copies = layout.tp if self.edits else 1
        """An edit in a stage on `heads` may use any weight, such as the classifier's. Every tp rank
        then has that use's whole gradient, and summing over ranks would count it tp times. So all
        gradients in those stages are divided by this, and the stages' own weights get theirs
        multiplied back."""
        self.tp_rank = 0
        self.flat: FlatGradients | None = None
        """If set, it takes the place of DDP's buckets. A rank can then stop using CUDA graphs and
        still match the others' collectives."""
        shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
        self._buffers = set(edits.users_buffers(module))

        module.to(device)
        if layout.dp * layout.tp > 1:
            self.mesh = init_device_mesh(
                device.type, (layout.dp, layout.tp), mesh_dim_names=("dp", "tp")
            )
            self.tp_rank = self.mesh.get_local_rank("tp")
        if layout.tp > 1:
            split_model(module, self.name_in_swin, self.mesh["tp"], layout)
            for stage, mode in zip(self.swin.stages, layout.stages, strict=False):
                if mode == "heads" and self.edits:
                    stage.register_forward_pre_hook(self._reseed_generators)
        needs_ranks = set(layout.stages) != {"batch"}
        if needs_ranks or self.swin is not module:
            self.swin.splitter = _Splitter(self._split, needs_ranks)
        if compile:
            # Each block is its own graph, so DDP already overlaps its all-reduce with backward.
            config: Any = torch._dynamo.config
            config.optimize_ddp = False
            self.swin.compile_blocks()
        theirs = [tensor for name, tensor in module.named_buffers() if not edits.is_units(name)]
        if layout.fsdp:
            if any(buffer.is_floating_point() for buffer in theirs):
                half = None  # A layer of the user's needs its weights in its buffers' dtype.
            reduce_dtype = torch.float32 if half else None
            policy = MixedPrecisionPolicy(half, reduce_dtype, cast_forward_inputs=False)
            for unit in [*self.swin.blocks(), module]:
                fully_shard(
                    unit, mesh=self.mesh["dp"], reshard_after_forward=True, mp_policy=policy
                )
                if half:
                    unit.register_forward_pre_hook(_keep_gradients_in_fp32)
        elif layout.dp > 1:
            # A rank that replays CUDA graphs would miss the broadcast of buffers.
            options = inspect.signature(DistributedDataParallel).parameters
            sync = (
                "forward_sync_buffers" if "forward_sync_buffers" in options else "broadcast_buffers"
            )
            buffers: dict[str, Any] = {sync: bool(theirs)}
            self.wrapped = DistributedDataParallel(
                module,
                process_group=self.mesh.get_group("dp"),
                init_sync=False,
                gradient_as_bucket_view=True,
                **buffers,
            )

        self._own = dict(module.named_parameters())
        self.parameters: dict[str, Tensor] = dict(self._own)
        if layout.sharded:
            # Weights are sharded by tensor parallel first, then by FSDP, so tp is the outer axis.
            self._weight_mesh = DeviceMesh.from_group(
                [self.mesh.get_group("tp"), self.mesh.get_group("dp")],
                device.type,
                np.arange(layout.dp * layout.tp).reshape(layout.dp, layout.tp).T.tolist(),
                mesh_dim_names=("tp", "dp"),
            )
            inner = {name: self.name_in_swin(name) for name in shapes}
            self._signatures = {n: rules.weight_signature(inner[n], layout) for n in shapes}
            self._replicated = [n for n in shapes if self._signatures[n][1] == sbp.B]
            self._repeated = [
                n for n in self._replicated if not rules.has_partial_gradient(inner[n], layout)
            ]
            """The replicated weights whose whole gradient each rank of a tp group computes."""
            for name, own in self._own.items():
                view = self._view(name, own, shapes[name])
                self.parameters[name] = nn.Parameter(view, own.requires_grad)
        self._structure = edits.structure(module, hooks=False)
        self._hooked = self._hooked_on_bands()

    def _hooked_on_bands(self) -> list[str]:
        def mode(name: str) -> str:
            is_embedding = name.partition(".")[0] == "embed"
            return self.layout.stages[0] if is_embedding else rules.mode_of(name, self.layout)

        if "windows" not in self.layout.stages:
            return []
        layers = self.swin.named_modules()
        return [n for n, layer in layers if mode(n) == "windows" and stock.has_forward_hooks(layer)]

    def name_in_swin(self, name: str) -> str:
        return edits.name_in_swin(name, self._prefix)

    def late_edits(self) -> edits.Structure:
        """The layers changed since sharding. New weights, or hooks on bands, are errors."""
        own, named = set(self._own.values()), self.module.named_parameters()
        if new := [name for name, weight in named if weight not in own]:
            raise UserError(
                f"{first_few(new, 3)} joined the model after it was sharded and given its "
                "optimizer, and would never train or be saved. Add layers in model.modify, not in "
                "a hook."
            )
        if hooked := [name for name in self._hooked_on_bands() if name not in self._hooked]:
            raise UserError(
                f"A forward hook on {first_few(hooked, 3)} would see only one rank's band of each "
                "image. Remove it, or take that stage off windows in parallel.stages."
            )
        return edits.changes(self._structure, edits.structure(self.module, hooks=False))

    def trainable(self) -> list[str]:
        return [name for name, own in self._own.items() if own.requires_grad]

    def unused(self) -> list[str]:
        """After a backward, the parameters that should train and have no gradient."""
        return [name for name, own in self._own.items() if own.requires_grad and own.grad is None]

    @torch.no_grad()
    def _view(self, name: str, part: Tensor, shape: torch.Size) -> Tensor:
        part = sbp.local(part).detach()
        return sbp.assemble(part, self._weight_mesh, self._signatures[name], shape)

    def __call__(
        self, images: Tensor, counts: Counts, keep: NDArray[np.bool] | None = None, **more: Tensor
    ) -> Any:
        """The logits of this rank's images, of which each rank of the tp group brings its count.

        A rank that has none brings one of filler. `keep` is [branches, images of the group];
        without it, the pass is for scoring. `more` are the task's further inputs.
        """
        masks = None
        if keep is not None:
            start, count = sum(counts[: self.tp_rank]), counts[self.tp_rank]
            own = keep[:, start : start + count] if count else np.ones((len(keep), 1), bool)
            modes = np.repeat(self.layout.stages, 2 * np.array(self.swin.settings.depths))
            masks = [(own if mode == "batch" else keep)[i] for i, mode in enumerate(modes)]
        self._pass = _Pass(counts, masks)
        try:
            module = self.module if masks is None else self.wrapped
            if self.swin is self.module:
                return module(images, *([] if masks is None else [masks]), **more)
            with edits.handing(self.swin, more):  # A module around it takes the images alone.
                return module(images)
        finally:
            self._pass = None

    def _split(self, swin: Network, images: Tensor) -> Split:
        counts, masks = self._pass or _Pass((), None)
        if masks is not None and len(images) != max(1, counts[self.tp_rank]):
            raise UserError(
                "The module around the Swin changes the number of images, and drop path has "
                "one mask for each. To pass several views, call the Swin once for each."
            )
        if set(self.layout.stages) == {"batch"}:
            return whole(swin, images, masks)
        if not counts or (masks is None and swin is not self.module):
            counts = self._gather_counts(len(images), counts)
        # An embedding of the user's may look past a band, so it gets whole images.
        is_stock = not any(f"{name}.".startswith("embed.") for name in self.edits)
        where = self.layout.stages, counts, self.mesh.get_group("tp")
        return GroupSplit(swin, images, masks, *where, embeds_bands=is_stock, copies=self._copies)

    def _gather_counts(self, own: int, expected: Counts) -> Counts:
        """All-gather the image counts, which a hook or a wrapper around the Swin may change."""
        every = [torch.tensor([own], device=self.device) for _ in range(self.layout.tp)]
        dist.all_gather(every, every[0].clone(), group=self.mesh.get_group("tp"))
        counts = tuple(torch.cat(every).tolist())
        if not all(counts):
            raise UserError(
                f"The ranks of a tp group called the model with {list(counts)} images. Each needs "
                "at least one, and trainer.images is empty on a rank that has loaded none."
            )
        return expected if counts == tuple(max(1, count) for count in expected) else counts

    def _reseed_generators(self, *_: object) -> None:
        """Reseed before a stage on `heads`, where all ranks must draw the same random numbers.

        The generators start equal, but diverge once ranks draw for tensors of different sizes.
        """
        if not (self._pass and self._pass.masks):
            return
        if "windows" in self.layout.stages or len(set(self._pass.counts)) > 1:
            for generator in default_generators(self.device):
                seed = generator.initial_seed()
                unused = torch.Generator(generator.device).manual_seed(seed)
                if not generator.get_state().equal(unused.get_state()):
                    generator.manual_seed(int(randomness.bits(seed, "heads")))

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
        if self._copies > 1:
            for name, grad in grads.items():
                if rules.mode_of(self.name_in_swin(name), self.layout) == "heads":
                    sbp.local(grad).mul_(self._copies)
        if self.layout.tp > 1:
            self._sum_over_tp({name: sbp.local(grad) for name, grad in grads.items()})
        for name, grad in grads.items():
            self.parameters[name].grad = self._view(name, grad, self.parameters[name].shape)

    def _sum_over_tp(self, grads: dict[str, Tensor]) -> None:
        """Give every copy of a replicated weight the same gradient, to the bit.

        Ranks that repeat a computation may round it differently, and their copies would drift
        apart. So all but the first rank multiply theirs by 0 before the sum; a NaN still spreads.
        """
        if self.tp_rank and (repeated := [grads[n] for n in self._repeated if n in grads]):
            torch._foreach_mul_(repeated, 0.0)
        if shared := [grads[name] for name in self._replicated if name in grads]:
            flat = torch.cat([grad.flatten() for grad in shared])
            dist.all_reduce(flat, group=self.mesh.get_group("tp"))
            sums = flat.split([grad.numel() for grad in shared])
            torch._foreach_copy_(shared, [s.view_as(g) for s, g in zip(sums, shared, strict=True)])

    @torch.no_grad()
    def share_buffers(self) -> None:
        """Give every rank the buffers of rank 0, so that all score and save the same model."""
        if self._buffers and self.layout.dp * self.layout.tp > 1:
            for name, buffer in self.module.named_buffers():
                if name in self._buffers:
                    buffer.data = buffer.contiguous()
                    dist.broadcast(buffer, 0)

    def zero_grad(self) -> None:
        for parameters in (self._own, self.parameters):
            for parameter in parameters.values():
                parameter.grad = None

    def eager(self) -> AbstractContextManager[Any]:
        """Run compiled blocks as plain Python."""
        return torch.compiler.set_stance("force_eager") if self._compiled else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """The module in eval mode. It runs eagerly: ragged batches would each cost a compile."""
        modes = {layer: layer.training for layer in self.module.modules()}
        try:
            with torch.no_grad(), self.eager():
                yield self.module.eval()
        finally:
            for layer, training in modes.items():
                layer.training = training
