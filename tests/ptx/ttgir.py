"""TTGIR text as a flat list of operations, with jumps in place of loops and branches."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([a-z_]+\.[\w.]+)"?(.*)')
CARRIED = re.compile(rf"(%[\w.$-]+) = ({VALUE.pattern})")
TARGET = re.compile(r"(\^\w+)(?:\(([^:]*))?")


class NotUnderstood(Exception):
    pass


class Jump(NamedTuple):
    """To the operation at index `target`, with the values `given` bound to `names`."""

    target: int
    names: tuple = ()
    given: tuple = ()


@dataclass
class Operation:
    name: str
    text: str
    """What follows the name."""
    results: list
    operands: list
    jumps: list = field(default_factory=list)
    """Where control may go next."""


def parse(ttgir):
    """Values get names that are unique in the kernel, which MLIR's are not."""
    lines = [line.strip() for line in ttgir.splitlines()]
    starts = [at for at, line in enumerate(lines) if line.startswith("tt.func")]
    if len(starts) != 1:
        raise NotUnderstood(f"{len(starts)} functions")
    return _Parser(lines[starts[0] + 1 :]).function()


class _Parser:
    def __init__(self, lines):
        self.lines, self.operations = iter(filter(None, lines)), []
        self.versions, self.blocks, self.branches = {}, {}, []

    def function(self):
        self.region()
        for operation, label, given in self.branches:
            operation.jumps.append(Jump(*self.blocks[label], given))
        return self.operations

    def define(self, names):
        for name in names:
            self.versions[name] = self.versions.get(name, 0) + 1
        return self.use(names)

    def use(self, names):
        return [f"{name}@{self.versions.get(name, 0)}" for name in names]

    @property
    def next(self):
        return len(self.operations)

    def region(self):
        """Gives the region's arguments, its last operation and the line that closes it."""
        arguments, last = [], None
        for line in self.lines:
            if line.startswith("}"):
                # An empty yield is not printed.
                if last is None or last.name not in ("scf.yield", "scf.condition", "tt.return"):
                    self.operations.append(last := Operation("scf.yield", "", [], []))
                return arguments, last, line
            if line.startswith("^"):
                arguments = self.define(VALUE.findall(line))
                self.blocks[TARGET.match(line)[1]] = self.next, arguments
            else:
                last = self.statement(line)
        raise NotUnderstood("a region with no end")

    def statement(self, line):
        if not (found := STATEMENT.fullmatch(line)):
            raise NotUnderstood(line)
        defined, name, text = found.groups("")
        operands, results = self.use(VALUE.findall(text)), []
        for value, count in re.findall(r"(%[\w.$-]+)(?::(\d+))?", defined):
            results += [f"{value}#{index}" for index in range(int(count))] if count else [value]
        operation = Operation(name, text, self.define(results), operands)
        self.operations.append(operation)
        if name in ("scf.for", "scf.while"):
            self.loop(operation)
        elif name == "scf.if":
            self.condition(operation)
        elif name in ("cf.br", "cf.cond_br"):
            for label, given in TARGET.findall(text):
                self.branches.append((operation, label, self.use(VALUE.findall(given))))
        elif name not in ("scf.yield", "scf.condition", "tt.return"):
            operation.jumps.append(Jump(self.next))
            if line.endswith("{"):
                self.skip_combiner(operation)
        return operation

    def loop(self, operation):
        """A loop may run any number of times, and its induction variable is unknown."""
        pairs, start = CARRIED.findall(operation.text), self.next
        if operation.name == "scf.for":
            self.define([pairs.pop(0)[0]])
        initial = self.use([value for _, value in pairs])
        carried = self.define([name for name, _ in pairs])
        _, last, _ = self.region()
        if operation.name == "scf.for":
            for source, given in (operation, initial), (last, last.operands):
                source.jumps += (
                    Jump(start, carried, given),
                    Jump(self.next, operation.results, given),
                )
            return
        body, given = self.next, last.operands[1:]
        arguments, end, _ = self.region()
        operation.jumps.append(Jump(start, carried, initial))
        last.jumps += Jump(body, arguments, given), Jump(self.next, operation.results, given)
        end.jumps.append(Jump(start, carried, end.operands))

    def condition(self, operation):
        operation.jumps.append(Jump(self.next))
        _, last, closing = self.region()
        operation.jumps.append(Jump(self.next))
        for end in [last, self.region()[1]] if "else" in closing else [last]:
            end.jumps.append(Jump(self.next, operation.results, end.operands))

    def skip_combiner(self, operation):
        """The function of a reduction or a scan works on scalars."""
        if operation.name not in ("tt.reduce", "tt.scan", "tt.map_elementwise"):
            raise NotUnderstood(operation.name)
        depth = 1
        while depth:
            line = next(self.lines)
            depth += line.endswith("{") - line.startswith("}")
