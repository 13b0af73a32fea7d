"""Recomputing in backward what is cheaper to compute again than to hold."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

recomputed = partial(checkpoint, use_reentrant=False)
"""Call a function, and hold only its inputs. Backward replays its random draws too."""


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
