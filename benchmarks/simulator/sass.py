"""A build's machine code, and the order in which a warp runs through it."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import triton

_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@\S+\s+)?([\w.]+)(.*?);.*?\n\s+/\* (0x\w+)")


class Instruction(NamedTuple):
    op: str
    operands: str
    """With the predicate before them."""
    control: int
    """The stall count and the scoreboards."""

    @property
    def multiply_adds(self) -> int:
        """For each warp."""
        if self.op.startswith("HGMMA"):
            return 256 * int(self.op.split("x")[1])
        return 2048 * self.op.startswith("HMMA")


class Listing(NamedTuple):
    code: list[Instruction]
    registers: int
    spilled: int


def disassemble(built: Any) -> Listing:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        command = [tool, "--dump-sass", "--dump-resource-usage", file.name]
        path = {"PATH": str(tool.parent)}  # It calls nvdisasm, which lies beside it.
        text = subprocess.run(command, capture_output=True, text=True, check=True, env=path).stdout
    code = [
        Instruction(op, guard + operands, int(bits, 16) >> 41)
        for guard, op, operands, bits in _LINE.findall(text)
    ]
    last = max(index for index, line in enumerate(code) if line.op == "EXIT")
    ((registers, spilled),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    return Listing(code[: last + 1], int(registers), int(spilled))


def _jumps(code: list[Instruction]) -> list[tuple[int, int]]:
    return [
        (index, int(line.operands.split("0x")[-1], 16) // 16)
        for index, line in enumerate(code)
        if line.op.startswith("BRA")
    ]


def _loops(code: list[Instruction]) -> list[range]:
    """In the order in which they end, so an inner loop comes before the one around it."""
    return [range(to, index + 1) for index, to in _jumps(code) if to <= index]


def _repeated(length: int, loops: list[range], trips: list[int]) -> np.ndarray:
    order = np.arange(length, dtype=np.int32)
    for loop, times in zip(loops, trips, strict=False):
        start, *_, last = np.flatnonzero((order >= loop.start) & (order < loop.stop))
        body = np.tile(order[start : last + 1], times)
        order = np.concatenate([order[:start], body, order[last + 1 :]])
    return order


def trace(code: list[Instruction], trips: list[int], multiply_adds: float) -> np.ndarray:
    """The indices of the instructions that a warp runs, taking both sides of every `if`.

    `trips` are those of the last loops. The compilers unroll as they like, so if the warp's
    `multiply_adds` are given, the first loop with a product runs as often as they need.
    """
    loops = _loops(code)
    trips = ([1] * len(loops) + trips)[len(trips) :]
    each = np.array([line.multiply_adds for line in code])
    first = next((i for i, loop in enumerate(loops) if each[loop].any()), None)

    def products(times: int) -> int:
        if first is not None:
            trips[first] = times
        return each[_repeated(len(code), loops, trips)].sum()

    if multiply_adds:
        once, twice = products(1), products(2)
        found = products(1 + max(0, round((multiply_adds - once) / max(1, twice - once))))
        if found < 0.9 * multiply_adds:
            raise ValueError(f"The trace has {found} multiply-adds, not {multiply_adds:.0f}.")
    return _repeated(len(code), loops, trips)


def flattened(code: list[Instruction], trace: np.ndarray, period: int) -> np.ndarray:
    """In a flattened loop, what belongs to the outer one is under an `if`, once in each period."""
    if period == 1 or len(loops := _loops(code)) != 1:
        return trace
    outer = np.zeros(len(code), bool)
    for index, to in _jumps(code):
        multiplies = any(line.multiply_adds for line in code[index:to])
        outer[index + 1 : to] |= index in loops[0] and not multiplies
    trip = np.cumsum(trace == loops[0].start)
    return trace[~outer[trace] | (trip % period == 0)]
