"""What each SASS instruction costs, as the table that scheduler.c reads."""

import re
from typing import NamedTuple

from benchmarks.simulator.cards import Card
from benchmarks.simulator.sass import Instruction

PLAIN, LOAD, STORE, COPY, COMMIT, WAIT_COPY, BARRIER, WGMMA, WAIT_WGMMA = range(9)
FMA, ALU, MUFU, TENSOR, SHARED, L2, DRAM, NONE = range(8)
LIMITS = ["fp32", "alu", "mufu", "tensor", "shared", "L2", "DRAM", "issue"]
"""What the scheduler reports the load of."""
_GLOBAL = {"LDG": LOAD, "LDGSTS": COPY} | dict.fromkeys(["STG", "RED", "REDG", "ATOMG"], STORE)


class Cost(NamedTuple):
    kind: int = PLAIN
    pipe: int = ALU
    cycles: float = 2
    latency: float = 10
    l2: float = 0
    dram: float = 0
    """This and `l2` weigh the instruction's share of the kernel's traffic."""
    count: int = 0
    """The groups that a wait leaves pending, or whether a wgmma closes a group."""
    shared: float = 0
    """The cycles for which a wgmma reads shared memory."""


class Loads(NamedTuple):
    """Where a kernel's loads come from. By default, those of 16 bytes come from DRAM."""

    copies_from_l2: bool = False
    """Whether its asynchronous copies fetch only weights."""
    all_from_dram: bool = False


def row(line: Instruction, card: Card, latency: float, loads: Loads) -> tuple[float, ...]:
    """`latency` is the scenario's factor."""
    bits = line.control
    scoreboards = bits >> 5 & 7, bits >> 8 & 7, bits >> 11 & 63
    return bits & 15, *scoreboards, *_cost(line, card, latency, loads)


def _cost(line: Instruction, card: Card, latency: float, loads: Loads) -> Cost:
    op, name = line.op, line.op.split(".")[0]
    size = 16 if re.search(r"\.128|M.88.4", op) else 8 if re.search(r"\.64|M.88.2", op) else 4
    control = name in ("BRA", "NOP", "EXIT", "WARPSYNC", "BSSY", "BSYNC")
    if "@!PT" in line.operands or name[0] == "U" or control:
        return Cost(pipe=NONE)
    if name in ("FMUL", "FFMA", "FADD", "IMAD", "HFMA2", "HADD2", "HMUL2"):
        return Cost(pipe=FMA, cycles=card.fma if name[0] == "F" else 2)
    if name in ("MUFU", "I2F", "F2I", "F2F"):
        return Cost(pipe=MUFU, cycles=8)
    if name == "HMMA":
        return Cost(pipe=TENSOR, cycles=card.hmma)
    if name == "HGMMA":
        columns, closes = line.multiply_adds / 256, "gsb0" in line.operands
        shared = columns / 4 + 16 * bool(re.match(r"\s*R\d+, gdesc", line.operands))
        return Cost(WGMMA, TENSOR, max(columns / 2, shared, 13), 60, count=closes, shared=shared)
    if name in ("LDS", "STS", "LDSM", "STSM", "SHFL", "LDL", "STL"):
        return Cost(pipe=SHARED, cycles=size, latency=20)
    if (kind := _GLOBAL.get(name)) is not None:
        wide = size == 16 and not (loads.copies_from_l2 and kind == COPY)
        far = kind == STORE or wide or loads.all_from_dram
        wait = 40 if ".U8" in op else latency * (card.far if far else card.near)
        return Cost(kind, SHARED, size, wait, l2=size * (far or size == 16), dram=size * far)
    if name == "LDGDEPBAR":
        return Cost(COMMIT, NONE)
    if "DEPBAR" in op:
        pending = int(line.operands.split("0x")[1].split()[0].strip(","), 16)
        return Cost(WAIT_COPY if name == "DEPBAR" else WAIT_WGMMA, NONE, count=pending)
    if name == "BAR":
        return Cost(BARRIER, NONE)
    if name in ("S2R", "S2UR", "LDC", "MEMBAR", "FENCE", "WARPGROUP"):
        return Cost(pipe=NONE, latency=25)
    return Cost()
