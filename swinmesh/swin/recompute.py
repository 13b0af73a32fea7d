"""Recomputing in backward what is cheaper to compute again than to hold."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# Nothing in the network draws random numbers, so there is no generator state to replay.
recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def project(linear: nn.Linear, cheap: nn.Module, x: Tensor, redo: bool) -> Tensor:
    """`linear(cheap(x))`. With `redo`, backward runs `cheap` again, but never `linear`."""
    if not redo:
        return linear(cheap(x))
    if torch.compiler.is_compiling():
        return linear(recomputed(cheap, x))

    # In eager mode a checkpoint costs half a millisecond of Python. These hooks cost next to none.
    device = x.device.type
    mixed = not x.is_meta and x.dtype != torch.float64 and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if mixed else x.dtype

    def compute() -> Tensor:
        # Left to autocast, the cast would be a copy that `pack` does not know.
        with torch.autocast(device, dtype) if mixed else nullcontext():
            return cheap(x).to(dtype)

    y = compute()
    own = id(y if y._base is None else y._base)

    def pack(saved: Tensor) -> Tensor | torch.Size:
        whole = saved if saved._base is None else saved._base
        return saved.shape if id(whole) == own and saved.is_contiguous() else saved

    def unpack(packed: Tensor | torch.Size) -> Tensor:
        return packed if isinstance(packed, Tensor) else compute().view(packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return linear(y)
