"""The back ends for CUDA. They share the norm's folding and the attention kernels.

`Triton` does the elementwise work inside its own products. `Cublas` leaves the products to torch,
and does that work in kernels between them. `OnChip` is for the MLPs of narrow stages.
"""

import math
from typing import Any

import torch
from torch import Tensor

from swinmesh.errors import UserError
from swinmesh.swin.fused.interface import NEIGHBOURS, Gradients, Held, Job, Weights
from swinmesh.swin.fused.kernels import attention, mlp, products, rows
from swinmesh.swin.fused.kernels import weights as weight_kernels
from swinmesh.swin.fused.kernels.products import WIDEST_ROW, Outputs
from swinmesh.swin.fused.kernels.tiles import Places, places
from swinmesh.swin.fused.padding import filler_gradient, to_slots, to_tokens

Pair = list[Tensor] | tuple[None, None]
"""The gradients of a linear layer's weight and bias."""


def _places(job: Job, stream: Tensor) -> Places:
    return places(stream, job.kept.samples, job.order, job.kept.scale)


def _dense(weights: Weights) -> Weights:
    return Weights._make([None if weight is None else weight.contiguous() for weight in weights])


def _norm_buffers(first: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return first.new_empty(count, first.shape[1]), first.new_empty(count, dtype=torch.float32)


def _unfold(weights: Weights, d_first: Pair) -> list[Any]:
    """The gradients of gain, shift, first weight and first bias, from those of the folded layer."""
    d_weight, d_bias = d_first
    if d_weight is None or d_bias is None:
        return [None] * 4
    return [*weight_kernels.unfold(weights, d_weight, d_bias), d_weight, d_bias]


def _only(wanted: tuple[bool, ...], gradients: Gradients) -> Gradients:
    return [grad if want else None for grad, want in zip(gradients, wanted, strict=True)]


class Triton:
    name = "triton"
    widest_norm = WIDEST_ROW
    """Up to this many channels, a product gathers and normalises its rows itself."""
    widest_scatter = math.inf
    """Up to this many, it adds its result to the stream itself."""

    def linear(self, x: Tensor, weight: Tensor, outputs: Outputs) -> Tensor | None:
        """x @ weight. Returns the result's column sums if it computed them anyway."""
        products.linear(x, weight, outputs)
        return None

    def gather_linear(
        self,
        stream: Tensor,
        where: Places,
        dense: Tensor,
        rstd: Tensor | None,
        eps: float,
        weight: Tensor,
        outputs: Outputs,
    ) -> Tensor | None:
        group = dense.shape[1] // stream.shape[2]
        if group == 1 and stream.shape[2] <= self.widest_norm:
            products.gather_linear(stream, where, dense, rstd, eps, weight, outputs)
            return None
        rows.gather(stream, where, dense, rstd, eps, group)
        return self.linear(dense, weight, outputs)

    def linear_scatter(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: tuple[Tensor, Tensor] | tuple[None, None],
        base: Tensor | None,
        out: Tensor,
        where: Places,
    ) -> None:
        group, (normed, rstd) = weight.shape[1] // out.shape[2], norm
        widest = self.widest_scatter if normed is None else self.widest_norm
        if group == 1 and out.shape[2] <= widest:
            products.linear_scatter(x, weight, bias, normed, rstd, base, out, where)
        else:
            dense = x.new_empty(x.shape[0], weight.shape[1])
            self.linear(x, weight, Outputs(dense))
            rows.scatter(dense, bias, normed, rstd, base, out, where, group)

    def weight_gradients(self, d_y: Tensor, x: Tensor, sums: Tensor | None = None) -> list[Tensor]:
        return weight_kernels.gradients(d_y, x)

    def forward(self, job: Job, weights: Weights, x: Tensor, out: Tensor) -> Held:
        device = x.get_device()
        if any(weight is not None and weight.get_device() != device for weight in weights):
            raise UserError(f"A branch's input is on {x.device}, and some of its weights are not.")
        with torch.cuda.device(device):
            return [self._forward(job, _dense(weights), x, out)]

    def _forward(self, job: Job, weights: Weights, x: Tensor, out: Tensor) -> Any:
        first, bias, second = weight_kernels.fold(weights, job.dtype)
        where = _places(job, x)
        if second is None:
            normed, rstd = _norm_buffers(first, where.count // NEIGHBOURS)
            outputs = Outputs(out.flatten(0, 1), bias)
            self.gather_linear(x, where, normed, rstd, job.eps, first.t(), outputs)
            return normed, rstd, first

        normed, rstd = _norm_buffers(first, where.count)
        holds = job.recompute in ("none", "cheap")
        outputs = self._wide_outputs(job, first, bias, where.count, holds)
        self.gather_linear(x, where, normed, rstd, job.eps, first.t(), outputs)
        wide, mixed, position = self._mix(job, weights, outputs)
        base = x if job.adds else None
        self.linear_scatter(mixed, second.t(), weights.second_bias, (None, None), base, out, where)
        if not holds:
            wide = mixed = None
        elif job.windows is None and job.recompute == "cheap":
            mixed = None
        return normed, rstd, first, bias, second, wide, mixed, position

    def _wide_outputs(
        self, job: Job, first: Tensor, bias: Tensor, count: int, wants_hidden: bool
    ) -> Outputs:
        shape = count, first.shape[0]
        if job.windows is not None:
            return Outputs(first.new_empty(shape), bias)
        return Outputs(
            first.new_empty(shape) if wants_hidden else None, bias, first.new_empty(shape)
        )

    def _mix(self, job: Job, weights: Weights, outputs: Any) -> Any:
        """The first layer's output, the second's input, and attention's bias."""
        if job.windows is None or weights.table is None:
            return outputs.out, outputs.active, None
        qkv = to_slots(outputs.out, job.windows.padding, weights.first_bias)
        position = weights.table.t().index_select(1, job.windows.offsets)
        position = position.view(-1, job.windows.area, job.windows.area)
        mixed = attention.forward(qkv, position, job.windows.regions)
        return qkv, to_tokens(mixed, job.windows.padding), position

    def backward(
        self,
        job: Job,
        weights: Weights,
        held: Held,
        d_out: Tensor,
        d_x: Tensor | None,
        wanted: tuple[bool, ...],
    ) -> Gradients:
        run = self._merge_backward if weights.second is None else self._backward
        return _only(wanted, run(job, _dense(weights), held[0], d_out, d_x, wanted))

    def _merge_backward(
        self, job: Job, weights: Weights, held: Any, d_out: Tensor, d_x: Tensor | None, wanted: Any
    ) -> Gradients:
        (normed, rstd, first), d_y = held, d_out.flatten(0, 1)
        if d_x is not None:
            self.linear_scatter(d_y, first, None, (normed, rstd), None, d_x, _places(job, d_x))
        d_first = self.weight_gradients(d_y, normed) if any(wanted) else (None, None)
        return [*_unfold(weights, d_first), None, None, None]

    def _backward(
        self, job: Job, weights: Weights, held: Any, d_out: Tensor, d_x: Tensor | None, wanted: Any
    ) -> Gradients:
        normed, rstd, first, bias, second, wide, mixed, position = held
        where, windows, wants = _places(job, d_out), job.windows, Weights(*wanted)
        if wide is None:
            outputs = self._wide_outputs(job, first, bias, where.count, True)
            self.linear(normed, first.t(), outputs)
            wide, mixed, position = self._mix(job, weights, outputs)

        d_y, d_mixed = torch.empty_like(normed), first.new_empty(where.count, second.shape[1])
        outputs, wants_second = Outputs(d_mixed), wants.second or wants.second_bias
        if windows is None:
            # The kernel applies GELU's slope, giving the hidden layer's gradient, and can recompute
            # GELU's output in the same pass.
            recomputed = torch.empty_like(wide) if mixed is None and wants_second else None
            outputs = Outputs(d_mixed, None, recomputed, wide)
            mixed = recomputed if mixed is None else mixed
        sums = self.gather_linear(d_out, where, d_y, None, 0.0, second, outputs)
        d_second = self.weight_gradients(d_y, mixed) if wants_second else (None, None)
        d_wide, d_table, d_filler = d_mixed, None, None
        if windows is not None:
            d_slots = to_slots(d_mixed, windows.padding)
            d_slots, d_position = attention.backward(d_slots, wide, position, windows.regions)
            d_wide = to_tokens(d_slots, windows.padding)
            if wants.table:
                d_table = attention.table_gradient(d_position, windows.pairs)
            if wants.first_bias and windows.padding is not None:
                d_filler = filler_gradient(d_slots, windows.padding)

        if d_x is not None:
            base = d_out if job.adds else None
            self.linear_scatter(d_wide, first, None, (normed, rstd), base, d_x, where)
        wants_first = wants.gain or wants.shift or wants.first or wants.first_bias
        d_first = self.weight_gradients(d_wide, normed, sums) if wants_first else (None, None)
        gradients = _unfold(weights, d_first)
        if d_filler is not None:
            gradients[3] += d_filler
        return [*gradients, d_table, *d_second]


class Cublas(Triton):
    name = "cublas"
    widest_norm = widest_scatter = 0

    def linear(self, x: Tensor, weight: Tensor, outputs: Outputs) -> Tensor | None:
        out: Any = outputs.active if outputs.out is None else outputs.out
        if outputs.bias is None:
            torch.mm(x, weight, out=out)
        else:
            torch.addmm(outputs.bias, x, weight, out=out)
        if outputs.hidden is not None:
            return rows.gelu_backward(out, outputs.hidden, outputs.active)
        if outputs.active is not None:
            torch.ops.aten.gelu.out(out, out=outputs.active)
        return None

    def weight_gradients(self, d_y: Tensor, x: Tensor, sums: Tensor | None = None) -> list[Tensor]:
        if x.is_cuda and x.dtype != torch.float32:
            d_weight = torch.mm(d_y.t(), x, out_dtype=torch.float32)
        else:
            d_weight = d_y.t().float() @ x.float()
        return [d_weight, d_y.sum(0, dtype=torch.float32) if sums is None else sums]


class OnChip(Triton):
    name = "on-chip"

    def _forward(self, job: Job, weights: Weights, x: Tensor, out: Tensor) -> Any:
        folded: Any = weight_kernels.fold(weights, job.dtype)
        layers, where = mlp.Layers(*folded), _places(job, x)
        normed = rstd = None
        if job.recompute is not None:
            normed, rstd = _norm_buffers(layers.first, where.count)
        base = x if job.adds else None
        mlp.forward(x, where, normed, rstd, job.eps, layers, weights.second_bias, base, out)
        return normed, rstd, *layers

    def _backward(
        self, job: Job, weights: Weights, held: Any, d_out: Tensor, d_x: Tensor | None, wanted: Any
    ) -> Gradients:
        normed, rstd, layers = held[0], held[1], mlp.Layers(*held[2:])
        where, d_y = _places(job, d_out), torch.empty_like(normed)
        if d_x is None:
            rows.gather(d_out, where, d_y, None, 0.0)
        else:
            base = d_out if job.adds else None
            mlp.input_gradient(d_out, where, d_y, normed, rstd, layers, base, d_x)
        if not any(wanted):
            return [None] * len(wanted)
        gradients = mlp.weight_gradients(d_y, normed, layers)
        return [*_unfold(weights, gradients[:2]), None, *gradients[2:]]
