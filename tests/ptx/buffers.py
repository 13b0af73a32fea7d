"""A static check that no shared-memory buffer is overwritten while a wgmma still reads it.

Triton's pipeliner gives each operand a ring of slots, and leaves a wgmma running into the next
iteration. With a slot too few, the next copy lands on what that wgmma reads (triton#6691).

The check follows every path through the TTGIR until no new state appears. A state is the values of
the slot counters, and the slots that running wgmmas read. Barriers are inserted at a later stage,
so only the emulator checks them.
"""

import operator
import re
from typing import NamedTuple

from tests.ptx import ttgir
from tests.ptx.builds import compile_to, name_of
from tests.ptx.ttgir import NotUnderstood

ALLOCATE, INDEX = "ttg.local_alloc", "ttg.memdesc_index"
DOT, WAIT = "ttng.warp_group_dot", "ttng.warp_group_dot_wait"
VIEWS = {f"ttg.memdesc_{name}" for name in ("index", "trans", "reshape", "subslice")}
WRITES = {"ttg.async_copy_global_to_local", "ttg.local_store"}
"""Their second operand is the destination."""
HARMLESS = {"ttg.local_load", "ttg.local_dealloc", "ttng.fence_async_shared", "arith.select"}
CONTROL = {"scf.for", "scf.while", "scf.if", "scf.yield", "scf.condition", "cf.br", "cf.cond_br"}
KNOWN = {ALLOCATE, DOT, WAIT} | VIEWS | WRITES | HARMLESS | CONTROL
TAKE_MEMORY = {ALLOCATE, "ttg.convert_layout", "tt.reduce", "tt.scan", "tt.gather", "tt.histogram"}
"""They may be given the memory of a buffer that has no further use."""

ARITHMETIC = {"arith.addi": operator.add, "arith.subi": operator.sub, "arith.muli": operator.mul}
COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sle": operator.le}
COMPARISONS |= {"sgt": operator.gt, "sge": operator.ge}
LARGEST_COUNTER = 64
"""A number beyond it counts as unknown, so that every loop comes back to a state."""
MOST_STATES = 200_000
WHOLE = "whole"


class View(NamedTuple):
    buffer: int
    """The index of the operation that allocates it."""
    slot: int | str | None
    """A number, WHOLE, or None if it is not known."""


def faults(specialised):
    """A message for each fault in a build, which `builds.specialise` describes."""
    text = compile_to("ttgir", specialised).text
    return [f"{name_of(specialised)}: {fault}" for fault in faults_in(text)]


def faults_in(text):
    try:
        return _Search(ttgir.parse(text)).run()
    except NotUnderstood as error:
        return [f"the check does not understand {error}"]


def _pendings(wait):
    if not (found := re.search(r"pendings = (\d+)", wait.text)):
        raise NotUnderstood(f"{wait.name}{wait.text}")
    return int(found[1])


def _closure(start, edges):
    found, new = set(), set(start)
    while new:
        found |= new
        new = {to for source, to in edges if source in new} - found
    return found


class _Search:
    def __init__(self, operations):
        self.operations, self.found = operations, {}
        for op in operations:
            special = "memdesc" in op.text or op.name.startswith(("ttng.", "scf.", "cf."))
            if special and op.name not in KNOWN:
                raise NotUnderstood(op.name)
        self.oldest = max((_pendings(op) for op in operations if op.name == WAIT), default=0)
        self.aliases = [pair for op in operations for pair in self._aliases(op)]
        """Pairs of a value, and a value that may be the same or a view of it."""
        inputs = [(to, source) for source, to in self.aliases] + [
            (op.results[0], operand)
            for op in operations
            if op.name.startswith("arith.") or op.name == INDEX
            for operand in op.operands
        ]
        used = [op.operands[1] for op in operations if op.name in WRITES]
        used += [value for op in operations if op.name == DOT for value in self._read_by(op)]
        self.followed = _closure(used, inputs)
        """The values that decide which slot is read or written."""

    def run(self):
        """`running` maps each view that a wgmma reads to the number of wgmmas started since."""
        seen, states = set(), [(0, {}, {})]
        while states:
            at, values, running = states.pop()
            operation = self.operations[at]
            running = self._execute(at, values, running)
            for jump in operation.jumps:
                after = dict(values) if len(operation.jumps) > 1 else values
                self._bind(after, jump.names, [values.get(name) for name in jump.given])
                if operation.name in CONTROL:
                    state = jump.target, frozenset(after.items()), frozenset(running.items())
                    if state in seen:
                        continue
                    seen.add(state)
                states.append((jump.target, after, running))
            if len(seen) > MOST_STATES:
                raise NotUnderstood("slot counters with so many states")
        return list(self.found.values())

    @staticmethod
    def _aliases(op):
        for jump in op.jumps:
            if len(jump.given) != len(jump.names):
                raise NotUnderstood(f"{op.name}{op.text}")
            yield from zip(jump.given, jump.names, strict=True)
        if op.name == WAIT or op.name in VIEWS:
            yield from zip(op.operands, op.results, strict=False)
        elif op.name == "arith.select":
            yield from ((operand, op.results[0]) for operand in op.operands[1:])

    @staticmethod
    def _read_by(dot):
        """The left operand may be in registers."""
        return dot.operands[1:2] if re.search(r" : tensor<", dot.text) else dot.operands[:2]

    def _bind(self, values, names, given):
        for name, value in zip(names, given, strict=False):
            if name in self.followed:
                values[name] = value

    def _execute(self, at, values, running):
        """Updates `values`, and gives what is running afterwards."""
        op = self.operations[at]
        if running and op.name in TAKE_MEMORY:
            self._check_lifetimes(at, running)
        if running and op.name in WRITES:
            self._check_write(op, self._view(op, values, op.operands[1]), running)
        elif op.name == DOT and "isAsync = true" in op.text:
            running = {view: min(age + 1, self.oldest) for view, age in running.items()}
            running |= {self._view(op, values, name): 0 for name in self._read_by(op)}
        elif op.name in (DOT, WAIT):
            keep = _pendings(op) if op.name == WAIT else 0
            running = {view: age for view, age in running.items() if age < keep}
        if op.name not in CONTROL and not self.followed.isdisjoint(op.results):
            self._bind(values, op.results, _evaluate(at, op, [values.get(x) for x in op.operands]))
        return running

    @staticmethod
    def _view(op, values, name):
        if not isinstance(view := values.get(name), View):
            raise NotUnderstood(f"which buffer {op.name} uses")
        return view

    def _check_write(self, op, written, running):
        for read in running:
            if read.buffer != written.buffer:
                continue
            buffer = self._describe(read.buffer)
            if None in (read.slot, written.slot):
                raise NotUnderstood(f"which slot of {buffer} is used")
            if read.slot == written.slot or WHOLE in (read.slot, written.slot):
                self.found[read.buffer] = (
                    f"{op.name} overwrites a slot of {buffer} under a running wgmma: "
                    "the buffer has too few slots"
                )

    def _check_lifetimes(self, at, running):
        for buffer in {view.buffer for view in running}:
            if buffer not in self.found and not self._is_used_again(buffer, at):
                self.found[buffer] = (
                    f"{self.operations[at].name} may reuse the memory of {self._describe(buffer)} "
                    "under a running wgmma"
                )

    def _is_used_again(self, buffer, start):
        """Whether a path from `start` names the buffer before it is allocated anew."""
        names = _closure(self.operations[buffer].results, self.aliases)
        seen, waiting = {buffer}, [start]
        while waiting:
            if (at := waiting.pop()) not in seen:
                if not names.isdisjoint(self.operations[at].operands):
                    return True
                seen.add(at)
                waiting += [jump.target for jump in self.operations[at].jumps]
        return False

    def _describe(self, buffer):
        allocation = self.operations[buffer]
        shape = re.search(r"memdesc<(\w+)", allocation.text)[1]
        return f"{allocation.results[0].partition('@')[0]} ({shape})"


def _evaluate(at, op, operands):
    """The operation's results, with None for those that are not known."""
    if op.name == WAIT:
        return operands
    if op.name == ALLOCATE:
        return [View(at, WHOLE)]
    if op.name in VIEWS and isinstance(view := operands[0], View):
        if op.name == INDEX and view.slot == WHOLE:
            return [view._replace(slot=operands[1])]
        return [view]
    if op.name == "arith.constant" and (found := re.match(r" (-?\d+) : i\d+$", op.text)):
        return [int(found[1])]
    if op.name == "arith.select" and operands[0] is not None:
        return [operands[1 if operands[0] else 2]]
    function = ARITHMETIC.get(op.name)
    if op.name == "arith.cmpi":
        function = COMPARISONS.get(op.text.split(",")[0].strip())
    if function and None not in operands and abs(result := function(*operands)) <= LARGEST_COUNTER:
        return [result]
    return [None] * len(op.results)
