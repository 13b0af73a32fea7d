"""The instructions that move data to and from memory, and those that order them."""

import numpy as np

from tests.ptx.parsing import bits_of
from tests.ptx.registers import UNSIGNED, dtype_of, listed

CACHE_HINTS = (
    *("ca", "cg", "cs", "cv", "wb", "wt", "nc", "L1::no_allocate", "L2::128B", "L2::256B"),
    *(f"L1::evict_{when}" for when in ("first", "normal", "last")),
)


def _take_hints(instruction):
    """They change no value. Gives the operands, without a cache policy."""
    while instruction.take(*CACHE_HINTS):
        pass
    return instruction.operands[:-1] if instruction.take("L2::cache_hint") else instruction.operands


def _address_reader(instruction, operands, address, space):
    read = operands.reader(instruction, address.base, "s32" if space == "shared" else "s64")
    return (lambda registers: read(registers) + address.offset) if address.offset else read


def _active(values, mask):
    return values if mask is None else values[mask]


def _spread(values, mask):
    """One value for each thread, with zeros for the inactive ones."""
    if mask is None:
        return values
    spread = np.zeros(len(mask), values.dtype)
    spread[mask] = values
    return spread


def _space_and_size(instruction, names):
    instruction.require(space := instruction.take("global", "shared"))
    instruction.take(f"v{len(listed(names))}")
    size = len(listed(names)) * bits_of(instruction.types[0]) // 8
    instruction.require(size <= 16)
    return space, size


def _load(instruction, operands):
    [kind], (names, address) = instruction.types, _take_hints(instruction)
    if instruction.take("param"):
        return _load_parameter(instruction, operands)
    (space, size), dtype = _space_and_size(instruction, names), dtype_of(kind)
    guard, write = operands.guard(instruction), operands.rows_writer(instruction, names, kind)
    read_address = _address_reader(instruction, operands, address, space)

    def load(registers, program):
        mask = guard(registers)
        if mask is not None and not mask.any():
            return
        if space == "shared":
            values = program.shared.read(program.access(read_address(registers), size, mask))
        else:
            addresses = _active(read_address(registers), mask)
            values = program.memory.read(program.number, addresses, size)
        write(registers, _spread(values, mask).view(dtype).reshape(operands.threads, -1).T)

    return load


def _load_parameter(instruction, operands):
    [kind], (name, address) = instruction.types, instruction.operands
    write, bits = operands.writer(instruction, name, kind), bits_of(kind)

    def load(registers, program):
        value = program.parameters[address.base] >> 8 * address.offset
        write(registers, np.full(operands.threads, value % 2**bits, UNSIGNED[bits]))

    return load


def _store(instruction, operands):
    [kind], (address, names) = instruction.types, _take_hints(instruction)
    space, size = _space_and_size(instruction, names)
    guard, read = operands.guard(instruction), operands.rows_reader(instruction, names, kind)
    read_address = _address_reader(instruction, operands, address, space)

    def store(registers, program):
        mask = guard(registers)
        if mask is not None and not mask.any():
            return
        values = _active(read(registers).T.ravel().view(f"V{size}"), mask)
        if space == "shared":
            program.shared.write(program.access(read_address(registers), size, mask), values)
        else:
            program.memory.write(program.number, _active(read_address(registers), mask), values)

    return store


def _copy(instruction, operands):
    instruction.require(instruction.take("async"))
    if instruction.take("commit_group"):
        instruction.require(not instruction.guard)
        return lambda _, program: program.shared.copies.commit()
    if instruction.take("wait_group"):
        instruction.require(not instruction.guard)
        keep = int(instruction.operands[0], 0)
        return lambda _, program: program.shared.wait_for_copies(keep)
    instruction.require(instruction.take("shared") and instruction.take("global"))
    target, source, size, *rest = _take_hints(instruction)
    read_target = _address_reader(instruction, operands, target, "shared")
    read_source = _address_reader(instruction, operands, source, "global")
    instruction.require(all(instruction.widths.get(name) != 1 for name in rest))
    read_length = operands.reader(instruction, rest[0] if rest else size, "u32")
    guard, size = operands.guard(instruction), int(size, 0)

    def copy(registers, program):
        mask = guard(registers)
        if mask is not None and not mask.any():
            return
        lengths = _active(read_length(registers), mask)
        real = lengths == size
        if (count := np.count_nonzero(real)) != np.count_nonzero(lengths):
            raise NotImplementedError("a copy of a part of its size is not emulated")
        values = np.zeros(len(real), f"V{size}")
        if count:
            addresses = _active(read_source(registers), mask)[real]
            values[real] = program.memory.read(program.number, addresses, size)
        program.shared.start_copy(program.access(read_target(registers), size, mask), values)

    return copy


def _move_matrices(instruction, operands):
    """Eight lanes give the addresses of a matrix's rows. Each lane holds two of its elements."""
    loads = instruction.opcode == "ldmatrix"
    names, address = instruction.operands if loads else instruction.operands[::-1]
    count, transposed = len(listed(names)), instruction.take("trans")
    for modifier in "sync", "aligned", "m8n8", "shared", f"x{count}":
        instruction.require(instruction.take(modifier))
    instruction.require(instruction.types == ["b16"] and not instruction.guard)
    read_address = _address_reader(instruction, operands, address, "shared")
    mask = None if count == 4 else np.arange(operands.threads) % 32 < 8 * count
    # From [warp, matrix, row, column] to [matrix, warp, row, column], and back.
    order = (1, 0, 3, 2) if transposed else (1, 0, 2, 3)
    read = operands.rows_reader(instruction, names, "b32")
    write = operands.rows_writer(instruction, names, "b32") if loads else None

    def load(registers, program):
        rows = program.shared.read(program.access(read_address(registers), 16, mask))
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8).transpose(order)
        write(registers, matrices.ravel().view(np.uint32).reshape(count, -1))

    def store(registers, program):
        matrices = read(registers).view(np.uint16).reshape(count, -1, 8, 8).transpose(order)
        access = program.access(read_address(registers), 16, mask)
        program.shared.write(access, matrices.ravel().view("V16"))

    return load if loads else store


def _barrier(instruction, operands):
    instruction.require(instruction.take("sync") and not instruction.guard)
    if instruction.take("warp"):
        return nothing
    instruction.take("aligned")
    instruction.take("cta")
    instruction.require(instruction.operands == ["0"])
    return lambda _, program: program.shared.barrier()


def _fence(instruction, operands):
    """A missing fence between ordinary stores and a wgmma is not noticed."""
    instruction.require(instruction.take("proxy") and instruction.take("async"))
    instruction.take("shared")
    return nothing


def _create_policy(instruction, operands):
    instruction.take("fractional")
    instruction.take("L2::evict_first", "L2::evict_last")
    return nothing


def nothing(registers, program):
    pass


DECODERS = {
    "ld": _load,
    "st": _store,
    "cp": _copy,
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "bar": _barrier,
    "barrier": _barrier,
    "fence": _fence,
    "createpolicy": _create_policy,
}
