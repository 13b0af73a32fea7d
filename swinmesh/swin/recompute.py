"""Recomputing in backward what is cheaper to compute again than to hold."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Nothing in the network draws random numbers, so there is no generator state to replay.
recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def chain(
    product: Callable[[Tensor], Tensor], cheap: Callable[..., Tensor], *inputs: Tensor, redo: bool
) -> Tensor:
    """`product(cheap(*inputs))`. With `redo`, backward runs `cheap` again, but never `product`."""
    if not redo:
        return product(cheap(*inputs))
    if torch.compiler.is_compiling():
        return product(recomputed(cheap, *inputs))
    # The replay stops once it has the matrix product's inputs, before the product itself.
    return recomputed(lambda *inputs: product(cheap(*inputs)), *inputs)
