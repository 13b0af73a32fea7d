"""For the blocked back end, a branch's arithmetic on one block of rows.

A mixer, `Gelu` or `Attention`, is the first linear layer and what follows it. Its `forward` gives
the second layer's input, and fills its `buffers`. In backward, `restore` recomputes what was not
held, and `backward` gives the gradient of the first layer's output.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.attention import position_bias
from swinmesh.swin.fused.interface import Job, Weights, filler_gradient, to_slots, to_tokens
from swinmesh.swin.fused.products import Routine, Routines
from swinmesh.swin.geometry import Windows
from swinmesh.swin.numerics import LEAST_NORM
from swinmesh.swin.settings import Recompute

New = Callable[..., Tensor | None]
_LOG2_E = math.log2(math.e)
SAFE_SUM = 1e25
"""Where a softmax's denominator is within this factor of 1, fp32 holds all terms that matter."""


def buffers(
    job: Job, weights: Weights, like: Tensor, samples: int, length: int
) -> tuple[Tensor | None, ...]:
    """Allocate what a block saves for backward. In a lane's thread, malloc would mmap each step.

    They are the input rows, the norm's reciprocal deviations, V2's normalised output, and the
    mixer's own.
    """
    rows, exact = samples * length, torch.promote_types(job.dtype, torch.float32)
    holds = job.recompute in ("none", "cheap")

    def new(*shape: int, wanted: bool, narrow: bool = True) -> Tensor | None:
        return like.new_empty(shape, dtype=job.dtype if narrow else exact) if wanted else None

    mixer: list[Tensor | None] = []
    if job.windows is not None:
        mixer = Attention.buffers(new, weights, job.windows, samples, job.recompute)
    elif weights.second is not None:
        mixer = Gelu.buffers(new, weights, rows, job.recompute)
    trains, width = job.recompute is not None, 0 if weights.gain is None else len(weights.gain)
    after = job.post_norm and holds and width > 0
    return (
        new(rows, weights.first.shape[1], wanted=trains),
        new(rows, 1, wanted=after or (trains and not job.post_norm), narrow=False),
        new(rows, width, wanted=after),
        *mixer,
    )


class Sums:
    """The wanted gradients, added up block by block."""

    def __init__(self, wanted: tuple[bool, ...], dtype: torch.dtype) -> None:
        self.wanted, self.dtype = dict(zip(Weights._fields, wanted, strict=True)), dtype
        self.totals: dict[str, Tensor] = {}

    def add(self, name: str, part: Tensor) -> None:
        if name in self.totals:
            self.totals[name] += part
        elif self.wanted[name]:
            self.totals[name] = part.to(self.dtype)


class Linear:
    """A linear layer. It packs its weight on first use, and keeps nothing between passes."""

    def __init__(self, name: str, weights: Weights, job: Job, routines: Routines) -> None:
        self.name, self.dtype, self.routines = name, job.dtype, routines
        self.weight, bias = getattr(weights, name), getattr(weights, f"{name}_bias")
        self.bias = None if bias is None else bias.to(job.dtype)
        self._packed: Tensor | None = None
        self._transposed: Tensor | None = None

    @property
    def packed(self) -> Tensor:
        if self._packed is None:
            self.weight = self.weight.to(self.dtype)
            self._packed = self.routines.forward.pack(self.weight)
        return self._packed

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        return self.routines.forward.linear(x, self.packed, self.bias, out)

    def input_gradient(self, d_y: Tensor) -> Tensor:
        routine = self.routines.input_gradient
        if self._transposed is None:
            self.weight = self.weight.to(self.dtype)
            self._transposed = routine.pack(self.weight.t())
        return routine.linear(d_y, self._transposed)

    def add_gradients(self, d_y: Tensor, x: Tensor, sums: Sums) -> None:
        if sums.wanted[name := self.name]:
            total = self.routines.weight_gradient.weight_gradient(d_y, x, sums.totals.get(name))
            sums.totals[name] = total.to(sums.dtype)
        if sums.wanted[f"{name}_bias"]:
            sums.add(f"{name}_bias", d_y.sum(0))


class _Norm:
    """A layer norm whose backward needs only its normalised rows."""

    def __init__(self, gain: Tensor, shift: Tensor, eps: float, dtype: torch.dtype) -> None:
        self.gain, self.shift, self.eps, self.dtype = gain.to(dtype), shift.to(dtype), eps, dtype

    @cached_property
    def identity(self) -> tuple[Tensor, Tensor]:
        """A gain and a shift that change nothing. torch's norm is twice as fast with them."""
        return torch.ones_like(self.gain), torch.zeros_like(self.gain)

    def normalise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        rows = rows.to(self.dtype)
        normed, _, rstd = torch.native_layer_norm(rows, rows.shape[1:], *self.identity, self.eps)
        return normed, rstd

    def affine(self, normed: Tensor) -> Tensor:
        return torch.addcmul(self.shift, normed, self.gain)

    def forward(self, rows: Tensor, held_normed: Tensor | None, held_rstd: Any) -> Tensor:
        if held_normed is None:
            rows = rows.to(self.dtype)
            return F.layer_norm(rows, rows.shape[1:], self.gain, self.shift, self.eps)
        normed, rstd = self.normalise(rows)
        held_normed.copy_(normed)
        held_rstd.copy_(rstd)
        return self.affine(normed)

    def backward(self, d_rows: Tensor, normed: Tensor, rstd: Tensor, sums: Sums) -> Tensor:
        """The input's gradient, which the caller must still multiply by `rstd`."""
        # Rows that are already normalised have a mean of 0 and a deviation of 1.
        d_normed, d_gain, d_shift = torch.ops.aten.native_layer_norm_backward(
            d_rows.to(self.dtype),
            normed.to(self.dtype),
            normed.shape[1:],
            torch.zeros_like(rstd),
            torch.ones_like(rstd),
            self.gain,
            self.shift,
            [True, True, True],
        )
        sums.add("gain", d_gain)
        sums.add("shift", d_shift)
        return d_normed


class Branch:
    def __init__(self, job: Job, weights: Weights, routines: Routines) -> None:
        self.dtype = job.dtype
        self.exact = torch.promote_types(job.dtype, torch.float32)
        """The dtype of norms and of sums over blocks."""
        norm = None
        if weights.gain is not None and weights.shift is not None:
            norm = _Norm(weights.gain, weights.shift, job.eps, self.exact)
        self.before = None if job.post_norm else norm
        self.after = norm if job.post_norm else None
        self.first = self.last = Linear("first", weights, job, routines)
        if weights.second is not None:
            self.last = Linear("second", weights, job, routines)
        self.mixer: Attention | Gelu | None = None
        if job.windows is not None:
            self.mixer = Attention(self.first, weights, job.windows)
        elif weights.second is not None:
            self.mixer = Gelu(self.first)

    def forward(self, rows: Tensor, held: Any) -> Tensor:
        """It fills those of `held` that are not None."""
        x = rows.reshape(-1, self.first.weight.shape[1])
        if self.before:
            x = self.before.forward(x, held[0], held[1])
        elif held[0] is not None:
            x = held[0].copy_(x)
        x = x.to(self.dtype)
        y = self.last(x if self.mixer is None else self.mixer.forward(x, held[3:]))
        return self.after.forward(y, held[2], held[1]) if self.after else y

    def backward(self, d_y: Tensor, held: Any, sums: Sums, wants_input: bool) -> tuple[Any, Any]:
        """The rows' gradient and, for V1, the per-row factor that the caller must apply to it."""
        rows, rstd, normed, *more = held
        x = mixed = self.before.affine(rows).to(self.dtype) if self.before else rows
        if self.mixer is not None:
            mixed, more = self.mixer.restore(x, more)
        if self.after:
            if normed is None:
                normed, rstd = self.after.normalise(self.last(mixed))
            d_y = self.after.backward(d_y, normed, rstd, sums).mul_(rstd)
        d_wide = d_y = d_y.to(self.dtype)
        if self.mixer is not None:
            self.last.add_gradients(d_y, mixed, sums)
            d_wide = self.mixer.backward(self.last.input_gradient(d_y), more)
        self.first.add_gradients(d_wide, x, sums)
        if self.before and (wants_input or sums.wanted["gain"] or sums.wanted["shift"]):
            return self.before.backward(self.first.input_gradient(d_wide), rows, rstd, sums), rstd
        return self.first.input_gradient(d_wide) if wants_input else None, None

    def finish(self, sums: Sums) -> None:
        """After the last block's backward."""
        if isinstance(self.mixer, Attention):
            for name, gradient in self.mixer.gradients().items():
                sums.add(name, gradient)


class Gelu:
    def __init__(self, first: Linear) -> None:
        self.first = first

    @staticmethod
    def buffers(new: New, weights: Weights, rows: int, recompute: Recompute | None) -> list[Any]:
        """For GELU's input and output."""
        shape = rows, len(weights.first)
        holds = recompute in ("none", "cheap")
        return [new(*shape, wanted=holds), new(*shape, wanted=recompute == "none")]

    def forward(self, inputs: Tensor, held: Any) -> Tensor:
        first, (hidden, active) = self.first, held
        if hidden is None:
            return first.routines.forward.linear_gelu(inputs, first.packed, first.bias)
        first(inputs, hidden)
        return F.gelu(hidden) if active is None else torch.ops.aten.gelu.out(hidden, out=active)

    def restore(self, inputs: Tensor, held: Any) -> tuple[Tensor, Any]:
        hidden, active = held
        hidden = self.first(inputs) if hidden is None else hidden
        return F.gelu(hidden) if active is None else active, hidden

    def backward(self, d_active: Tensor, hidden: Tensor) -> Tensor:
        return torch.ops.aten.gelu_backward.grad_input(d_active, hidden, grad_input=d_active)


class Attention:
    def __init__(self, first: Linear, weights: Weights, windows: Windows) -> None:
        assert weights.table is not None
        self.first, self.routine = first, first.routines.forward
        self.windows, self.heads = windows, weights.table.shape[1]
        self.depth = len(weights.first) // (3 * self.heads)
        self.scale = self.depth**-0.5 if weights.scale is None else 1.0
        self.head_scale = None if weights.scale is None else weights.scale.view(-1, 1, 1)
        self._table, self._biases = weights.table, dict[float, Tensor]()
        self._exact = torch.promote_types(first.dtype, torch.float32)
        self._d_bias: Any = 0
        self._d_filler: Any = 0
        self._d_scale: Any = 0

    @staticmethod
    def buffers(
        new: New, weights: Weights, windows: Windows, samples: int, recompute: Recompute | None
    ) -> list[Any]:
        """For q, k and v, the softmax, attention's output, and V2's reciprocal norms of q and k."""
        assert weights.table is not None
        slots = windows.tokens if windows.padding is None else len(windows.padding.order)
        heads, width, area = weights.table.shape[1], len(weights.first) // 3, windows.area
        matrices, holds = samples * slots // area * heads, recompute in ("none", "cheap")
        return [
            new(3, matrices, area, width // heads, wanted=holds),
            new(matrices, area, area, wanted=recompute == "none"),
            new(samples * windows.tokens, width, wanted=holds),
            new(2, matrices, area, 1, wanted=holds and weights.scale is not None, narrow=False),
        ]

    def _qkv(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        """[rows, C] -> [3, windows * heads, area, d]"""
        rows = to_slots(self.first(inputs), self.windows.padding, self.first.bias)
        by_head = rows.view(-1, self.windows.area, self.heads, 3, self.depth).permute(3, 0, 2, 1, 4)
        qkv = rows.new_empty(by_head.shape) if out is None else out.view(by_head.shape)
        return qkv.copy_(by_head).flatten(1, 2)

    def _normalise(self, qkv: Tensor, out: Tensor | None = None) -> Tensor | None:
        """For V2, turn q and k into unit vectors, and return their reciprocal norms."""
        if self.head_scale is None:
            return None
        # bf16 is summed in fp32 either way. A wider result would cost a copy of q and k.
        dtype = qkv.dtype if qkv.dtype == torch.bfloat16 else self._exact
        norms = torch.linalg.vector_norm(qkv[:2], dim=-1, keepdim=True, dtype=dtype)
        norms = norms.to(self._exact) if out is None else out.copy_(norms)
        qkv[:2].mul_(_factor(norms.clamp_(min=LEAST_NORM).reciprocal_(), qkv))
        return norms

    def _normalise_backward(self, d_units: Tensor, units: Tensor, reciprocals: Tensor) -> None:
        """Backward of `_normalise` and the heads' scale. `d_units` becomes d_q and d_k."""
        assert self.head_scale is not None
        along = (d_units * units).sum(-1, keepdim=True)
        by_head = along[0].view(-1, self.heads, self.windows.area)
        self._d_scale += by_head.sum((0, 2), dtype=self._exact)
        factors = reciprocals.unflatten(1, (-1, self.heads)) * self.head_scale
        d_units.addcmul_(units, along, value=-1).mul_(_factor(factors.flatten(1, 2), units))

    def _softmax(self, q: Tensor, k: Tensor, out: Tensor | None = None) -> Tensor:
        # Unless it overflows, softmax needs no maximum, and powers of 2 are the fastest.
        if type(q) is Tensor and q.is_cpu and q.dtype != torch.float16:
            powers = self._scores(q, k, _LOG2_E, out).exp2_()
            sums = powers.sum(-1, keepdim=True)
            if 1 / SAFE_SUM < (values := sums.float().numpy()).min() <= values.max() < SAFE_SUM:
                # In bf16, the end of each row would be divided one value at a time.
                is_narrow = sums.dtype == torch.bfloat16
                return powers.div_(sums.expand_as(powers).contiguous() if is_narrow else sums)
        scores = self._scores(q, k, 1.0, out)
        return torch.softmax(scores, -1, out=scores)

    def _bias(self, unit: float) -> Tensor:
        if unit not in self._biases:
            bias = position_bias(self._table * unit, self.windows).to(self.first.dtype)
            if (mask := self.windows.mask) is not None:
                bias = torch.add(bias, mask[:, None].to(bias.dtype), alpha=unit)
            self._biases[unit] = bias
        return self._biases[unit]

    def _scores(self, q: Tensor, k: Tensor, unit: float, out: Tensor | None) -> Tensor:
        scores, bias = self.routine.batched(q, k.mT, out), self._bias(unit)
        by_window = scores.view(-1, *bias.shape)
        if self.head_scale is None:
            torch.add(bias, by_window, alpha=self.scale * unit, out=by_window)
        else:
            torch.addcmul(bias, by_window, _factor(self.head_scale * unit, scores), out=by_window)
        return scores

    def _mix(self, softmax: Tensor, v: Tensor, out: Tensor | None = None) -> Tensor:
        by_head = product(self.routine, softmax, v, v.new_empty(v.shape))
        by_slot = by_head.view(-1, self.heads, *v.shape[1:]).transpose(1, 2)
        if out is not None and self.windows.padding is None:
            out.view(by_slot.shape).copy_(by_slot)
            return out
        rows = to_tokens(by_slot.reshape(-1, self.heads * self.depth), self.windows.padding)
        return rows if out is None else out.copy_(rows)

    def forward(self, inputs: Tensor, held: Any) -> Tensor:
        qkv = self._qkv(inputs, held[0])
        self._normalise(qkv, held[3])
        return self._mix(self._softmax(qkv[0], qkv[1], held[1]), qkv[2], held[2])

    def restore(self, inputs: Tensor, held: Any) -> tuple[Tensor, Any]:
        qkv, softmax, mixed, reciprocals = held
        if qkv is None:
            qkv = self._qkv(inputs)
            reciprocals = self._normalise(qkv)
        softmax = self._softmax(qkv[0], qkv[1]) if softmax is None else softmax
        return self._mix(softmax, qkv[2]) if mixed is None else mixed, (qkv, softmax, reciprocals)

    def backward(self, d_mixed: Tensor, restored: Any) -> Tensor:
        qkv, softmax, reciprocals = restored
        area, padding = self.windows.area, self.windows.padding
        (q, k, v), d_qkv = qkv, torch.empty_like(qkv)
        d_q, d_k, d_v = d_qkv
        d_mixed = to_slots(d_mixed, padding).view(-1, area, self.heads, self.depth)
        d_mixed = d_mixed.transpose(1, 2).flatten(0, 1)
        product(self.routine, softmax.mT, d_mixed, d_v)
        d_softmax = self.routine.batched(d_mixed, v.mT)
        d_scores = softmax_backward(d_softmax, softmax)
        product(self.routine, d_scores, k, d_q, self.scale)
        product(self.routine, d_scores.mT, q, d_k, self.scale)
        if reciprocals is not None:
            self._normalise_backward(d_qkv[:2], qkv[:2], reciprocals)
        self._d_bias += d_scores.view(-1, self.heads, area * area).sum(0).to(self._exact)
        by_slot = d_qkv.unflatten(1, (-1, self.heads)).transpose(2, 3)
        d_slots = by_slot.new_empty(by_slot.shape[1] * area, len(self.first.weight))
        # As one copy, its inner loops would be three values of `depth` long.
        for part, d_part in enumerate(by_slot):
            d_slots.view(*d_part.shape[:3], 3, -1)[..., part, :] = d_part
        if padding is not None:
            self._d_filler += filler_gradient(d_slots, padding)
        return to_tokens(d_slots, padding)

    def gradients(self) -> dict[str, Tensor]:
        """What the calls of `backward` add to the weights' gradients."""
        # The last column is the zero that the -1 in `pairs` reads.
        table = F.pad(self._d_bias, (0, 1)).t()[self.windows.pairs].sum(1)
        found = {"table": table.clone(memory_format=torch.contiguous_format)}
        if self.head_scale is not None:
            found["scale"] = self._d_scale
        return found if self.windows.padding is None else found | {"first_bias": self._d_filler}


def _factor(values: Tensor, x: Tensor) -> Tensor:
    """To multiply `x` by. With two dtypes, torch would copy `x` twice. fp16 lacks the range."""
    return values.to(x.dtype) if x.dtype == torch.bfloat16 else values


def _is_shorter(x: Tensor, length: int) -> bool:
    """Whether the rows of `x` are too short for torch's own operator.

    On a CPU, it vectorises neither its softmax over rows of under 16 values, nor its bmm of 4 x 4
    matrices. Half precision keeps torch's operators, which sum in fp32.
    """
    return x.shape[-1] < length and x.is_cpu and x.element_size() >= 4


def softmax_backward(d_softmax: Tensor, softmax: Tensor) -> Tensor:
    """It may overwrite `d_softmax`."""
    if not _is_shorter(softmax, 16):
        return torch._softmax_backward_data(d_softmax, softmax, -1, softmax.dtype)
    terms = d_softmax.mul_(softmax)
    return terms.addcmul_(softmax, terms.sum(-1, keepdim=True), value=-1)


def product(
    routine: Routine, square: Tensor, rows: Tensor, out: Tensor, scale: float = 1.0
) -> Tensor:
    """scale x [n, area, area] @ [n, area, d], into `out`"""
    if not _is_shorter(square, 5):
        return routine.batched(square, rows, out, scale)
    out.zero_()
    for column, row in zip(square.split(1, 2), rows.split(1, 1), strict=True):
        out.addcmul_(column, row, value=scale)
    return out
