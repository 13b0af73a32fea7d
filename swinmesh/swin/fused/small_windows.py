"""Attention's operators on a CPU, with faster paths for small windows.

torch vectorises neither its softmax over rows of under 16 values, nor its bmm of 4 x 4 matrices.
Half precision keeps torch's operators, which sum in fp32.
"""

import torch
from torch import Tensor


def _is_shorter(x: Tensor, length: int) -> bool:
    return x.shape[-1] < length and x.is_cpu and x.element_size() >= 4


def softmax_(scores: Tensor) -> Tensor:
    if not _is_shorter(scores, 16):
        return torch.softmax(scores, -1, out=scores)
    scores.sub_(scores.amax(-1, keepdim=True)).exp_()
    return scores.div_(scores.sum(-1, keepdim=True))


def softmax_backward(d_softmax: Tensor, softmax: Tensor) -> Tensor:
    """It may overwrite `d_softmax`."""
    if not _is_shorter(softmax, 16):
        return torch._softmax_backward_data(d_softmax, softmax, -1, softmax.dtype)
    terms = d_softmax.mul_(softmax)
    return terms.addcmul_(softmax, terms.sum(-1, keepdim=True), value=-1)


def product(square: Tensor, rows: Tensor, out: Tensor, scale: float = 1.0) -> Tensor:
    """scale x [n, area, area] @ [n, area, d], into `out`"""
    if not _is_shorter(square, 5):
        if scale == 1:
            return torch.bmm(square, rows, out=out)
        return out.baddbmm_(square, rows, beta=0, alpha=scale)
    out.zero_()
    for column, row in zip(square.split(1, 2), rows.split(1, 1), strict=True):
        out.addcmul_(column, row, value=scale)
    return out
