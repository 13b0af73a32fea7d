"""What the machine code does not show: how often a kernel's loops run, and what it reads twice."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from benchmarks.simulator.instructions import Loads
from swinmesh.swin.fused.kernels.tiles import cdiv


class Work(NamedTuple):
    multiply_adds: int = 0
    """Of one program, with the padding of its tiles."""
    trips: tuple[int, ...] = ()
    """See `sass.trace`."""
    read_again: int = 0
    """The bytes that all programs read from L2, beyond each operand once."""
    loads: Loads = Loads()


def of(name: str, arguments: dict[str, Any], grid: tuple[int, ...]) -> Work:
    return _KERNELS[name](SimpleNamespace(**arguments, grid=grid, programs=math.prod(grid)))


_KERNELS: dict[str, Callable[[Any], Work]] = {}


def kernels(*names: str) -> Callable[[Callable[[Any], Work]], Callable[[Any], Work]]:
    """Register a function of the named kernels' arguments, with `grid` and `programs`."""

    def register(function: Callable[[Any], Work]) -> Callable[[Any], Work]:
        _KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


@kernels("attention._forward", "attention._backward")
def _attention(a: Any) -> Work:
    backward = hasattr(a, "d_out")
    rows = a.ROWS * (cdiv(a.AREA, a.ROWS) if backward else 1)
    again = a.qkv.nbytes * 2 // 3 * ((*a.grid, 1)[2] - 1)
    return Work((5 if backward else 2) * rows * a.KEYS * a.CHANNELS * a.run, read_again=again)


@kernels("attention._table_gradient")
def _table_gradient(a: Any) -> Work:
    again = 7 * a.d_bias.nbytes  # It takes one float from each sector of 32 bytes.
    return Work(read_again=again)
