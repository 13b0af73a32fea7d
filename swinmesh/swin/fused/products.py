"""The routines that can compute a linear layer's products on a CPU.

torch's `mm` calls MKL, which is at its best on some processors and reaches half of oneDNN's rate on
others. `product_choice` times them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

WIDE = 2048
"""With more inputs, the convolution falls to a quarter of its rate on AVX2."""
_NO_SHIFT = [0, 0], [1, 1], [1, 1], 1
"""A convolution's padding, stride, dilation and groups."""


@dataclass(frozen=True)
class Routine:
    """torch's own operators."""

    name: str = "mm"

    def pack(self, weight: Tensor) -> Tensor:
        """[outputs, inputs], in a form that `linear` takes."""
        return weight

    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        if bias is None:
            return torch.mm(x, packed.t(), out=out)
        return torch.addmm(bias, x, packed.t(), out=out)

    def linear_gelu(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.aten.gelu_(self.linear(x, packed, bias))

    def weight_gradient(self, d_y: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
        """Added to `total`, if there is one."""
        if total is not None and total.dtype == x.dtype:
            return total.addmm_(d_y.t(), x)
        return _added(total, d_y.t() @ x)

    def batched(self, a: Tensor, b: Tensor, out: Tensor | None = None, scale: float = 1) -> Tensor:
        if scale == 1 or out is None:
            return torch.bmm(a, b, out=out)
        return out.baddbmm_(a, b, beta=0, alpha=scale)


@dataclass(frozen=True)
class Widened(Routine):
    """16-bit operands multiplied in fp32, as their own instructions would, on a CPU without them.

    torch's fallback is some ten times slower.
    """

    name: str = "mm in fp32"

    def pack(self, weight: Tensor) -> Tensor:
        return weight.float()

    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        return _in_fp32(super().linear, out, x, packed, bias)

    def weight_gradient(self, d_y: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
        return _added(total, _in_fp32(torch.mm, None, d_y.t(), x))

    def batched(self, a: Tensor, b: Tensor, out: Tensor | None = None, scale: float = 1) -> Tensor:
        return _in_fp32(lambda a, b: torch.bmm(a, b).mul_(scale), out, a, b)


@dataclass(frozen=True)
class OneDnn(Routine):
    """oneDNN's inner product, through the operators that Inductor uses."""

    fuses_gelu: bool = False

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None, then: str) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, then, [], "none")

    def linear(
        self, x: Tensor, packed: Tensor, bias: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        y = self._product(x, packed, bias, "none")
        return y if out is None else out.copy_(y)

    def linear_gelu(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        if self.fuses_gelu:
            return self._product(x, packed, bias, "gelu")
        return super().linear_gelu(x, packed, bias)

    def weight_gradient(self, d_y: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
        # The operator makes a transposed copy of its first operand. With `x` first, the result
        # needs one too.
        if d_y.numel() <= x.numel() + d_y.shape[1] * x.shape[1]:
            return _added(total, self.linear(d_y.t(), x.t()))
        return _added(total, self.linear(x.t(), d_y.t()).t())


@dataclass(frozen=True)
class Convolution(OneDnn):
    """oneDNN's 1 x 1 convolution, over an image with one pixel for each row."""

    def pack(self, weight: Tensor) -> Tensor:
        outputs, inputs = weight.shape
        if inputs > WIDE:
            return weight
        return weight.contiguous().view(outputs, 1, 1, inputs).permute(0, 3, 1, 2)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None, then: str) -> Tensor:
        if weight.ndim == 2:
            return super()._product(x, weight, bias, then)
        (rows, inputs), convolve = x.shape, torch.ops.mkldnn._convolution_pointwise.default
        image = x.contiguous().as_strided((1, inputs, rows, 1), (rows * inputs, 1, inputs, inputs))
        y = convolve(image, weight, bias, *_NO_SHIFT, then, [], "none")
        return y.permute(0, 2, 3, 1).view(rows, -1)

    weight_gradient = Routine.weight_gradient


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.add_(part)


def _in_fp32(product: Callable[..., Tensor], out: Tensor | None, *operands: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        result = product(*(each if each is None else each.float() for each in operands))
    return result.to(operands[0].dtype) if out is None else out.copy_(result)


MM = Routine()


class Routines(NamedTuple):
    """What a pass uses for each kind of product."""

    forward: Routine = MM
    input_gradient: Routine = MM
    weight_gradient: Routine = MM
