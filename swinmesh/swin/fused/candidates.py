"""The shape of a branch, and the back ends that can take it."""

from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from swinmesh.swin.fused.attention_op import has_triton, lacks
from swinmesh.swin.fused.blocked import Blocked
from swinmesh.swin.fused.interface import Backend

Kind = Literal["attention", "mlp", "merge"]

BLOCKED = Blocked()


class Shape(NamedTuple):
    """What decides which back end is right and fastest for a branch."""

    kind: Kind
    width: int
    inner: int
    """The outputs of the first linear layer, on this rank."""
    dtype: torch.dtype
    """The matmuls' dtype."""
    post_norm: bool = False
    heads: int = 0
    area: int = 0
    padded: bool = False
    shifted: bool = False


def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float64 and has_triton(device)


@lru_cache(maxsize=1024)
def on_triton(shape: Shape, device: torch.device) -> tuple[Backend, ...]:
    """The back ends for CUDA that can take `shape`, with the likely best first."""
    from swinmesh.swin.fused import cuda

    if shape.heads and lacks(device, shape.dtype, shape.area, shape.inner // (3 * shape.heads)):
        return ()
    return cuda.backends(shape, device)
