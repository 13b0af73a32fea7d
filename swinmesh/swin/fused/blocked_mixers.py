"""For the blocked back end, a branch's first linear layer and what follows it.

`forward` gives the second layer's input, and fills buffers of the `held_shapes`. In backward,
`restore` recomputes what was not held, and `backward` gives the first layer's output's gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from swinmesh.swin.attention import position_bias
from swinmesh.swin.fused.interface import Weights
from swinmesh.swin.fused.padding import filler_gradient, to_slots, to_tokens
from swinmesh.swin.geometry import Windows
from swinmesh.swin.settings import Recompute

Shapes = list[tuple[int, ...] | None]


class Gelu:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    @staticmethod
    def held_shapes(weights: Weights, rows: int, recompute: Recompute | None) -> Shapes:
        """Of GELU's input and output."""
        shape = rows, len(weights.first)
        return [
            shape if recompute in ("none", "cheap") else None,
            shape if recompute == "none" else None,
        ]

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
        self.scale = self.depth**-0.5
        self.bias = position_bias(weights.table, windows)
        if windows.mask is not None:
            self.bias = self.bias + windows.mask[:, None].to(self.bias.dtype)
        self._exact = torch.promote_types(self.bias.dtype, torch.float32)
        self._d_bias: Any = 0
        self._d_filler: Any = 0

    @staticmethod
    def held_shapes(
        weights: Weights, windows: Windows, samples: int, recompute: Recompute | None
    ) -> Shapes:
        """Of q, k and v, of the softmax, and of attention's output."""
        if recompute not in ("none", "cheap") or weights.table is None:
            return [None] * 3
        slots = windows.tokens if windows.padding is None else len(windows.padding.order)
        heads, width, area = weights.table.shape[1], len(weights.first) // 3, windows.area
        matrices = samples * slots // area * heads
        softmax = (matrices, area, area) if recompute == "none" else None
        return [(3, matrices, area, width // heads), softmax, (samples * windows.tokens, width)]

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

    def _softmax(self, q: Tensor, k: Tensor, out: Tensor | None = None) -> Tensor:
        scores = torch.bmm(q, k.mT, out=out)
        by_window = scores.view(-1, *self.bias.shape)
        torch.add(self.bias, by_window, alpha=self.scale, out=by_window)
        return torch.softmax(scores, -1, out=scores)

    def _mix(self, softmax: Tensor, v: Tensor, out: Tensor | None = None) -> Tensor:
        by_slot = torch.bmm(softmax, v).unflatten(0, (-1, self.heads)).transpose(1, 2)
        if out is not None and self.windows.padding is None:
            out.view(by_slot.shape).copy_(by_slot)
            return out
        rows = to_tokens(by_slot.reshape(-1, self.heads * self.depth), self.windows.padding)
        return rows if out is None else out.copy_(rows)

    def forward(self, inputs: Tensor, held: Any) -> Tensor:
        q, k, v = self._qkv(inputs, held[0])
        return self._mix(self._softmax(q, k, held[1]), v, held[2])

    def restore(self, inputs: Tensor, held: Any) -> tuple[Tensor, Any]:
        qkv, softmax, mixed = held
        qkv = self._qkv(inputs) if qkv is None else qkv
        softmax = self._softmax(qkv[0], qkv[1]) if softmax is None else softmax
        return self._mix(softmax, qkv[2]) if mixed is None else mixed, (qkv, softmax)

    def backward(self, d_mixed: Tensor, restored: tuple[Tensor, Tensor]) -> Tensor:
        (qkv, softmax), area, padding = restored, self.windows.area, self.windows.padding
        (q, k, v), d_qkv = qkv, torch.empty_like(qkv)
        d_q, d_k, d_v = d_qkv
        d_mixed = to_slots(d_mixed, padding).view(-1, area, self.heads, self.depth)
        d_mixed = d_mixed.transpose(1, 2).flatten(0, 1)
        torch.bmm(softmax.mT, d_mixed, out=d_v)
        d_softmax = torch.bmm(d_mixed, v.mT)
        d_scores = torch._softmax_backward_data(d_softmax, softmax, -1, softmax.dtype)
        d_q.baddbmm_(d_scores, k, beta=0, alpha=self.scale)
        d_k.baddbmm_(d_scores.mT, q, beta=0, alpha=self.scale)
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
        return found if self.windows.padding is None else found | {"first_bias": self._d_filler}
