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
from swinmesh.swin.fused.kernels import attention, mlp, options, post_norm, products, rows
from swinmesh.swin.fused.kernels import weights as weight_kernels
from swinmesh.swin.fused.kernels.products import WIDEST_ROW, Outputs
from swinmesh.swin.fused.kernels.tiles import Places, places
from swinmesh.swin.fused.padding import filler_gradient, to_slots, to_tokens

Pair = list[Tensor] | tuple[None, None]
"""The gradients of a linear layer's weight and bias."""


def _places(job: Job, stream: Tensor) -> Places:
    return places(stream, job.kept.samples, job.order, job.kept.scale)


def _contiguous(weights: Weights) -> Weights:
    return Weights._make([None if weight is None else weight.contiguous() for weight in weights])


def _input_places(job: Job, stream: Tensor) -> Places:
    """The rows of the branch's input.

    Kernels apply drop path's factor to rows that they do not normalise. V2 has no norm before the
    branch, so its factors are replaced by ones.
    """
    return _places(job, stream).unscaled() if job.post_norm else _places(job, stream)


def _input_buffers(job: Job, first: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    """For the first layer's input and, if it is normalised, its reciprocal deviations."""
    rstd = None if job.post_norm else first.new_empty(count, dtype=torch.float32)
    return first.new_empty(count, first.shape[1]), rstd


def _norm(inputs: Tensor, rstd: Tensor | None) -> tuple[Tensor, Tensor] | tuple[None, None]:
    return (None, None) if rstd is None else (inputs, rstd)


def _fold(job: Job, weights: Weights) -> Any:
    before = weights._replace(gain=None, shift=None) if job.post_norm else weights
    return weight_kernels.fold(before, job.dtype)


def _unfold(job: Job, weights: Weights, d_first: Pair, d_norm: list[Tensor]) -> list[Any]:
    """The gradients of gain, shift, first weight and first bias, from those of the folded layer."""
    d_weight, d_bias = d_first
    if job.post_norm or d_weight is None or d_bias is None:
        return [*d_norm, d_weight, d_bias] if d_norm else [None, None, d_weight, d_bias]
    return [*weight_kernels.unfold(weights, d_weight, d_bias), d_weight, d_bias]


def _has_post_norm(job: Job, weights: Weights) -> bool:
    return job.post_norm and weights.gain is not None


def _post_norm(job: Job, weights: Any, y: Tensor, base: Any, out: Tensor, where: Places) -> None:
    post_norm.forward(y, weights.gain, weights.shift, job.eps, base, out, where)


def _post_norm_backward(job: Job, weights: Any, y: Tensor, d_out: Tensor, where: Places) -> Any:
    return post_norm.backward(d_out, where, y, weights.gain, job.eps)


def _attention_tiles(job: Job, qkv: Tensor, position: Tensor) -> Any:
    heads, area, _ = position.shape
    depth, card = qkv.shape[-1] // (3 * heads), options.card(qkv.device)
    return [every[0] for every in attention.tiles(area, depth, qkv.dtype, job.post_norm, card)]


def _only_wanted(wanted: tuple[bool, ...], gradients: Gradients) -> Gradients:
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
            return [self._forward(job, _contiguous(weights), x, out)]

    def _forward(self, job: Job, weights: Weights, x: Tensor, out: Tensor) -> Any:
        first, bias, second = _fold(job, weights)
        where = _input_places(job, x)
        if second is None:
            inputs, rstd = _input_buffers(job, first, where.count // NEIGHBOURS)
            y: Any = torch.empty_like(out).flatten(0, 1) if job.post_norm else out.flatten(0, 1)
            self.gather_linear(x, where, inputs, rstd, job.eps, first.t(), Outputs(y, bias))
            if job.post_norm:
                _post_norm(job, weights, y, None, out, places(out, None, None, None))
            return inputs, rstd, first, y if job.post_norm else None

        inputs, rstd = _input_buffers(job, first, where.count)
        holds = job.recompute in ("none", "cheap")
        outputs = self._wide_outputs(job, first, bias, where.count, holds)
        self.gather_linear(x, where, inputs, rstd, job.eps, first.t(), outputs)
        wide, mixed, position, saved = self._mix(job, weights, outputs)
        base, y, last_bias = x if job.adds else None, None, weights.second_bias
        if _has_post_norm(job, weights):
            y = self._output(mixed, second, last_bias)
            _post_norm(job, weights, y, base, out, _places(job, x))
        else:
            self.linear_scatter(mixed, second.t(), last_bias, (None, None), base, out, where)
        if not holds:
            wide = mixed = saved = y = None
        elif job.windows is None and job.recompute == "cheap":
            mixed = None
        return inputs, rstd, first, bias, second, wide, mixed, position, saved, y

    def _output(self, mixed: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        """The second layer's output, as dense rows."""
        y = mixed.new_empty(mixed.shape[0], second.shape[0])
        self.linear(mixed, second.t(), Outputs(y, bias))
        return y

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
        """The first layer's output, the second's input, attention's bias, and what it saves."""
        if job.windows is None or weights.table is None:
            return outputs.out, outputs.active, None, None
        qkv = to_slots(outputs.out, job.windows.padding, weights.first_bias)
        position = weights.table.t().index_select(1, job.windows.offsets)
        position = position.view(-1, job.windows.area, job.windows.area)
        tile, _ = _attention_tiles(job, qkv, position)
        mixed, saved = attention.forward(
            qkv, position, job.windows.regions, weights.scale, tile, job.recompute is not None
        )
        return qkv, to_tokens(mixed, job.windows.padding), position, saved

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
        return _only_wanted(wanted, run(job, _contiguous(weights), held[0], d_out, d_x, wanted))

    def _merge_backward(
        self, job: Job, weights: Weights, held: Any, d_out: Tensor, d_x: Tensor | None, wanted: Any
    ) -> Gradients:
        (inputs, rstd, first, y), d_y, d_norm = held, d_out.flatten(0, 1), []
        if y is not None:
            d_y, *d_norm = _post_norm_backward(
                job, weights, y, d_out, places(d_out, None, None, None)
            )
        if d_x is not None:
            self.linear_scatter(d_y, first, None, _norm(inputs, rstd), None, d_x, _places(job, d_x))
        d_first = self.weight_gradients(d_y, inputs) if any(wanted) else (None, None)
        return [*_unfold(job, weights, d_first, d_norm), None, None, None, None]

    def _backward(
        self, job: Job, weights: Weights, held: Any, d_out: Tensor, d_x: Tensor | None, wanted: Any
    ) -> Gradients:
        inputs, rstd, first, bias, second, wide, mixed, position, saved, y = held
        where, windows, wants = _places(job, d_out), job.windows, Weights(*wanted)
        if wide is None:
            outputs = self._wide_outputs(job, first, bias, where.count, True)
            self.linear(inputs, first.t(), outputs)
            wide, mixed, position, saved = self._mix(job, weights, outputs)

        d_mixed = first.new_empty(where.count, second.shape[1])
        outputs, wants_second = Outputs(d_mixed), wants.second or wants.second_bias
        if windows is None:
            # The kernel applies GELU's slope, giving the hidden layer's gradient, and can recompute
            # GELU's output in the same pass.
            recomputed = torch.empty_like(wide) if mixed is None and wants_second else None
            outputs = Outputs(d_mixed, None, recomputed, wide)
            mixed = recomputed if mixed is None else mixed
        d_norm: list[Tensor] = []
        if _has_post_norm(job, weights):
            y = self._output(mixed, second, weights.second_bias) if y is None else y
            d_y, *d_norm = _post_norm_backward(job, weights, y, d_out, where)
            sums = self.linear(d_y, second, outputs)
        else:
            d_y = torch.empty_like(inputs)
            sums = self.gather_linear(d_out, where, d_y, None, 0.0, second, outputs)
        d_second = self.weight_gradients(d_y, mixed) if wants_second else (None, None)
        d_wide, d_table, d_scale, d_filler = d_mixed, None, None, None
        if windows is not None:
            _, tile = _attention_tiles(job, wide, position)
            out = None if saved is None else to_slots(mixed, windows.padding)
            inputs_of = wide, out, saved, position, windows.regions, weights.scale
            d_slots, d_position, d_scale, _ = attention.backward(
                to_slots(d_mixed, windows.padding), *inputs_of, tile
            )
            d_scale = None if d_scale is None else d_scale.sum(0)
            d_wide = to_tokens(d_slots, windows.padding)
            if wants.table:
                d_table = attention.table_gradient(d_position.sum(0), windows.pairs)
            if wants.first_bias and windows.padding is not None:
                d_filler = filler_gradient(d_slots, windows.padding)

        if d_x is not None:
            base, target = d_out if job.adds else None, _input_places(job, d_out)
            self.linear_scatter(d_wide, first, None, _norm(inputs, rstd), base, d_x, target)
        wants_first = wants.gain or wants.shift or wants.first or wants.first_bias
        d_first = self.weight_gradients(d_wide, inputs, sums) if wants_first else (None, None)
        gradients = _unfold(job, weights, d_first, d_norm)
        if d_filler is not None:
            gradients[3] += d_filler
        return [*gradients, d_table, *d_second, d_scale]


class Cublas(Triton):
    name = "cublas"
    widest_norm = widest_scatter = 0

    def linear(self, x: Tensor, weight: Tensor, outputs: Outputs) -> Tensor | None:
        out: Any = outputs.active if outputs.out is None else outputs.out
        if outputs.bias is None:
            torch.mm(x, weight, out=out)
        else:
            torch.addmm(outputs.bias.to(x.dtype), x, weight, out=out)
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
        layers, where = mlp.Layers(*_fold(job, weights)), _input_places(job, x)
        inputs = rstd = y = None
        if job.recompute is not None:
            inputs, rstd = _input_buffers(job, layers.first, where.count)
        if _has_post_norm(job, weights):
            y = layers.first.new_empty(where.count, x.shape[2])
        # A split branch takes every row in order, so its output is dense already.
        base, target = x if job.adds else None, out if y is None else y
        last_bias, pre_norm = weights.second_bias, not job.post_norm
        mlp.forward(x, where, inputs, rstd, job.eps, layers, last_bias, base, target, pre_norm)
        if y is not None:
            _post_norm(job, weights, y, base, out, _places(job, x))
        return inputs, rstd, y, *layers

    def _backward(
        self, job: Job, weights: Weights, held: Any, d_out: Tensor, d_x: Tensor | None, wanted: Any
    ) -> Gradients:
        (inputs, rstd, y), layers = held[:3], mlp.Layers(*held[3:])
        where, d_norm = _places(job, d_out), []
        if y is not None:
            d_y, *d_norm = _post_norm_backward(job, weights, y, d_out, where)
        else:
            d_y = torch.empty_like(inputs)
            if d_x is None or job.post_norm:
                rows.gather(d_out, where, d_y, None, 0.0)
        if d_x is not None:
            base, target = d_out if job.adds else None, _input_places(job, d_out)
            mlp.input_gradient(d_out, target, d_y, inputs, rstd, layers, base, d_x)
        if not any(wanted):
            return [None] * len(wanted)
        gradients = mlp.weight_gradients(d_y, inputs, layers)
        return [*_unfold(job, weights, gradients[:2], d_norm), None, *gradients[2:], None]
