"""Recomputing in backward what is cheaper to compute again than to hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swinmesh.swin import stock

recomputed = partial(checkpoint, use_reentrant=False)
"""Call a function, and hold only its inputs. Backward replays its random draws too."""


def recomputed_branch(branch: nn.Module, *inputs: Any) -> Tensor:
    if torch.compiler.is_compiling() or not stock.replayable(branch, *branch.children()):
        return recomputed(branch, *inputs)
    # A stock branch draws nothing, and a CUDA graph's capture could not read the generator.
    return recomputed(branch, *inputs, preserve_rng_state=False)


def product(
    multiply: Callable[[Tensor], Tensor],
    cheap: Callable[..., Tensor],
    *inputs: Tensor,
    recompute: bool,
) -> Tensor:
    """`multiply(cheap(*inputs))`. With `recompute`, backward runs `cheap` again, but no product."""
    if not recompute:
        return multiply(cheap(*inputs))
    if torch.compiler.is_compiling():
        return multiply(recomputed(cheap, *inputs))
    # A checkpoint stops once it has what backward needs, which is the product's operands.
    return recomputed(lambda *xs: multiply(cheap(*xs)), *inputs, preserve_rng_state=False)


def project(linear: nn.Module, cheap: nn.Module, x: Tensor, recompute: bool) -> Tensor:
    """`linear(cheap(x))`, recomputing only if both modules allow it."""
    return product(linear, cheap, x, recompute=recompute and stock.replayable(cheap, linear))
