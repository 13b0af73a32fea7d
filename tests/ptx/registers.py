"""Reading and writing registers.

The registers of a program are a dict of arrays, with one element for each thread. An array has its
register's width but any dtype, and is never changed in place, so registers can share one.

Each instruction is decoded once into a step: a function of the registers and the `Program`.
"""

import re

import numpy as np

from tests.ptx.parsing import bits_of

UNSIGNED = {1: np.dtype(bool)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
SPECIAL = re.compile(r"%(n?tid|n?ctaid)\.[xyz]|%laneid|%warpid")
UNWRITTEN = 0xFFDEFFADFFBEFFEF
"""NaN in every float format, and far out of bounds as an offset."""


def dtype_of(kind):
    """Half-precision numbers are held as their bits."""
    if kind in ("f32", "f64"):
        return np.dtype(f"f{bits_of(kind) // 8}")
    return np.dtype(f"i{bits_of(kind) // 8}") if kind[0] == "s" else UNSIGNED[bits_of(kind)]


class Operands:
    """Makes the functions that read and write operands, for programs of `threads` threads."""

    def __init__(self, threads):
        self.threads, self._constants = threads, {}
        thread = np.arange(threads, dtype=np.uint32)
        self.initial = {"%tid.x": thread, "%laneid": thread % 32, "%warpid": thread // 32}
        """The registers at a program's start."""
        self.initial["%ntid.x"] = self.constant(threads, "u32")
        for axis in "yz":
            self.initial[f"%tid.{axis}"] = self.constant(0, "u32")
            self.initial[f"%ntid.{axis}"] = self.constant(1, "u32")

    def constant(self, number, kind):
        if (number, kind) not in self._constants:
            bits = bits_of(kind)
            array = np.full(self.threads, number % 2**bits, UNSIGNED[bits])
            self._constants[number, kind] = array.view(dtype_of(kind))
        return self._constants[number, kind]

    def reader(self, instruction, name, kind):
        dtype = dtype_of(kind)
        if name[0] == "!":
            plain = self.reader(instruction, name[1:], kind)
            return lambda registers: ~plain(registers)
        if name not in instruction.widths and not SPECIAL.fullmatch(name):
            constant = self.constant(_number(instruction, name, kind), kind)
            return lambda registers: constant
        width, wanted = instruction.widths.get(name, 32), UNSIGNED[bits_of(kind)]
        self._declare(name, width)
        if width != bits_of(kind):
            held = UNSIGNED[width]
            return lambda registers: registers[name].view(held).astype(wanted).view(dtype)

        def read(registers):
            value = registers[name]
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def writer(self, instruction, name, kind):
        """Writes under the instruction's guard. A wider register gets an extended value."""
        if name == "_":
            return lambda registers, value: None
        instruction.require(name in instruction.widths)
        width, dtype = instruction.widths[name], dtype_of(kind)
        held, guard = UNSIGNED[width], self.guard(instruction)
        extension = dtype if dtype.kind == "i" else UNSIGNED[bits_of(kind)]
        self._declare(name, width)

        def write(registers, value):
            registers[name] = value

        def write_some(registers, value):
            value = value.view(extension).astype(held, copy=False)
            if (active := guard(registers)) is not None:
                value = np.where(active, value, registers[name].view(held))
            registers[name] = value

        return write if width == bits_of(kind) and not instruction.guard else write_some

    def guard(self, instruction):
        """Reads which threads are active, or None if all are."""
        if not instruction.guard:
            return lambda registers: None
        read = self.reader(instruction, instruction.guard, "pred")

        def active(registers):
            mask = read(registers)
            return None if np.count_nonzero(mask) == len(mask) else mask

        return active

    def rows_reader(self, instruction, names, kind):
        """Reads several registers as [registers, threads]."""
        readers = [self.reader(instruction, name, kind) for name in listed(names)]
        return lambda registers: np.array([read(registers) for read in readers])

    def rows_writer(self, instruction, names, kind):
        writers = [self.writer(instruction, name, kind) for name in listed(names)]

        def write_rows(registers, rows):
            for write, row in zip(writers, np.ascontiguousarray(rows), strict=True):
                write(registers, row)

        return write_rows

    def assign(self, instruction, function, kind, *kinds):
        """The step that sets the first operand, of `kind`, to `function` of the others."""
        target, *sources = instruction.operands
        instruction.require(len(sources) == len(kinds))
        write = self.writer(instruction, target, kind)
        readers = [self.reader(instruction, *pair) for pair in zip(sources, kinds, strict=True)]
        # Most steps are of this form, and a loop over the operands would slow them by a third.
        match readers:
            case [a]:
                return lambda r, _: write(r, function(a(r)))
            case [a, b]:
                return lambda r, _: write(r, function(a(r), b(r)))
            case [a, b, c]:
                return lambda r, _: write(r, function(a(r), b(r), c(r)))
        return lambda r, _: write(r, function(*(read(r) for read in readers)))

    def _declare(self, name, width):
        if name not in self.initial:
            self.initial[name] = self.constant(UNWRITTEN, "pred" if width == 1 else f"u{width}")


def listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _number(instruction, text, kind):
    """The bits of an immediate operand."""
    if text == "global_smem":
        return 0
    if text[:2].lower() in ("0f", "0d"):
        instruction.require(4 * len(text[2:]) == bits_of(kind))
        return int(text[2:], 16)
    if kind in ("f32", "f64") and re.fullmatch(r"-?\d+(\.\d*)?([eE][-+]?\d+)?", text):
        return int(np.array(float(text), dtype_of(kind)).view(UNSIGNED[bits_of(kind)]))
    instruction.require(re.fullmatch(r"-?(0|[1-9]\d*|0[xX][\da-fA-F]+)U?", text))
    return int(text.rstrip("U"), 0)
