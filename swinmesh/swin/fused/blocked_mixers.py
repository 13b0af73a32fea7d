"""For the blocked back end, a branch's first linear layer and what follows it.

`forward` gives the second layer's input, and fills its `buffers`. In backward,
`restore` recomputes what was not held, and `backward` gives the first layer's output's gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.attention import LEAST_NORM, position_bias
from swinmesh.swin.fused.interface import Weights
from swinmesh.swin.fused.padding import filler_gradient, to_slots, to_tokens
from swinmesh.swin.fused.small_windows import product, softmax_, softmax_backward
from swinmesh.swin.geometry import Windows
from swinmesh.swin.settings import Recompute

New = Callable[..., Tensor | None]


class Gelu:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    @staticmethod
    def buffers(new: New, weights: Weights, rows: int, recompute: Recompute | None) -> list[Any]:
        """For GELU's input and output."""
        shape = rows, len(weights.first)
        holds = recompute in ("none", "cheap")
        return [new(*shape, wanted=holds), new(*shape, wanted=recompute == "none")]

    def _hidden(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        weight, bias = self.weights.first.t(), self.weights.first_bias
        if bias is None:
            return torch.mm(inputs, weight, out=out)
        return torch.addmm(bias, inputs, weight, out=out)

    def forward(self, inputs: Tensor, held: Any) -> Tensor:
        hidden = self._hidden(inputs, held[0])
        if held[1] is not None:
            return torch.ops.aten.gelu.out(hidden, out=held[1])
        return torch.ops.aten.gelu_(hidden) if held[0] is None else F.gelu(hidden)

    def restore(self, inputs: Tensor, held: Any) -> tuple[Tensor, Any]:
        hidden, active = held
        hidden = self._hidden(inputs) if hidden is None else hidden
        return F.gelu(hidden) if active is None else active, hidden

    def backward(self, d_active: Tensor, hidden: Tensor) -> Tensor:
        return torch.ops.aten.gelu_backward.grad_input(d_active, hidden, grad_input=d_active)


class Attention:
    def __init__(self, weights: Weights, windows: Windows) -> None:
        assert weights.table is not None
        self.weights, self.windows, self.heads = weights, windows, weights.table.shape[1]
        self.depth = len(weights.first) // (3 * self.heads)
        self.scale = self.depth**-0.5 if weights.scale is None else 1.0
        self.head_scale = None if weights.scale is None else weights.scale.view(-1, 1, 1)
        self.bias = position_bias(weights.table, windows)
        if windows.mask is not None:
            self.bias = self.bias + windows.mask[:, None].to(self.bias.dtype)
        self._exact = torch.promote_types(self.bias.dtype, torch.float32)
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
        rows = to_slots(inputs @ self.weights.first.t(), self.windows.padding)
        by_head = rows.view(-1, self.windows.area, self.heads, 3, self.depth).permute(3, 0, 2, 1, 4)
        qkv = rows.new_empty(by_head.shape) if out is None else out.view(by_head.shape)
        if (bias := self.weights.first_bias) is None:
            return qkv.copy_(by_head).flatten(1, 2)
        # Adding the bias makes the copy that the products need, and also fills the empty slots.
        bias = bias.view(1, 1, self.heads, 3, self.depth).permute(3, 0, 2, 1, 4)
        return torch.add(by_head, bias, out=qkv).flatten(1, 2)

    def _normalise(self, qkv: Tensor, out: Tensor | None = None) -> Tensor | None:
        """For V2, turn q and k into unit vectors, and return their reciprocal norms."""
        if self.head_scale is None:
            return None
        norms = torch.linalg.vector_norm(qkv[:2], dim=-1, keepdim=True, dtype=self._exact, out=out)
        qkv[:2].mul_(norms.clamp_(min=LEAST_NORM).reciprocal_())
        return norms

    def _normalise_backward(self, d_units: Tensor, units: Tensor, reciprocals: Tensor) -> None:
        """Backward of `_normalise` and the heads' scale. `d_units` becomes d_q and d_k."""
        assert self.head_scale is not None
        along = (d_units * units).sum(-1, keepdim=True, dtype=self._exact)
        self._d_scale += along[0].view(-1, self.heads, self.windows.area).sum((0, 2))
        factors = reciprocals.unflatten(1, (-1, self.heads)) * self.head_scale
        d_units.addcmul_(units, along, value=-1).mul_(factors.flatten(1, 2))

    def _softmax(self, q: Tensor, k: Tensor, out: Tensor | None = None) -> Tensor:
        scores = torch.bmm(q, k.mT, out=out)
        by_window = scores.view(-1, *self.bias.shape)
        if self.head_scale is None:
            torch.add(self.bias, by_window, alpha=self.scale, out=by_window)
        else:
            torch.addcmul(self.bias, by_window, self.head_scale, out=by_window)
        return softmax_(scores)

    def _mix(self, softmax: Tensor, v: Tensor, out: Tensor | None = None) -> Tensor:
        by_slot = (
            product(softmax, v, v.new_empty(v.shape)).unflatten(0, (-1, self.heads)).transpose(1, 2)
        )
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
        product(softmax.mT, d_mixed, d_v)
        d_softmax = torch.bmm(d_mixed, v.mT)
        d_scores = softmax_backward(d_softmax, softmax)
        product(d_scores, k, d_q, self.scale)
        product(d_scores.mT, q, d_k, self.scale)
        if reciprocals is not None:
            self._normalise_backward(d_qkv[:2], qkv[:2], reciprocals)
        self._d_bias += d_scores.view(-1, self.heads, area * area).sum(0, dtype=self._exact)
        d_slots = d_qkv.unflatten(1, (-1, self.heads)).permute(1, 3, 2, 0, 4)
        d_slots = d_slots.reshape(-1, len(self.weights.first))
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
