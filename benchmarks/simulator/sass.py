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
    end = next(index for index, to in _jumps(code) if to == index)  # Only padding follows it.
    ((registers, spilled),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    return Listing(code[:end], int(registers), int(spilled))


def _jumps(code: list[Instruction]) -> list[tuple[int, int]]:
    return [
        (index, int(line.operands.split("0x")[-1], 16) // 16)
        for index, line in enumerate(code)
        if line.op.startswith(("BRA", "CALL"))  # ptxas also leaves a loop by a call.
    ]


def loops_in(code: list[Instruction]) -> list[range]:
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
    loops = loops_in(code)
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


def nested_trace(code: list[Instruction], outer: int, multiply_adds: float) -> np.ndarray:
    """`trace` for a loop of products inside another, which Triton may have flattened into one.

    From the first product back to it, the shortest way is a trip of the inner loop, and the longest
    also has the outer loop's own work.
    """
    start = next(index for index, line in enumerate(code) if line.multiply_adds)
    exits = {index: len(code) for index, line in enumerate(code) if line.op == "EXIT"}
    jumps = dict(_jumps(code)) | exits

    def ways(index: int, end: int, choose: Any, known: dict[int, Any]) -> list[int] | None:
        """From `index` to just before `end`, without coming by `start`. None if there is none."""
        if index not in known:
            cuts = (i for i in range(index, len(code)) if i in jumps or i + 1 in (start, len(code)))
            last = next(cuts)
            targets = [jumps[last]] if last in jumps else []
            if not targets or "P" in code[last].operands:
                targets.append(last + 1)
            rests = [
                []
                if to == end
                else None
                if to in (start, len(code))
                else ways(to, end, choose, known)
                for to in targets
            ]
            rest = choose((rest for rest in rests if rest is not None), key=len, default=None)
            known[index] = None if rest is None else [*range(index, last + 1), *rest]
        return known[index]

    inner, whole = (ways(start, start, choose, {}) or [] for choose in (min, max))
    steps = round(multiply_adds / outer / sum(code[index].multiply_adds for index in inner))
    first, last = ways(0, start, max, {}), ways(start, len(code), max, {})
    trips = (inner * (steps - 1) + whole) * (outer - 1) + inner * (steps - 1)
    return np.array([*first, *trips, *last], np.int32)
