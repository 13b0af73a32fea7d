"""mma and wgmma, on bf16, fp16 and tf32 with fp32 sums.

A warp's 32 lanes are 8 rows of 4. A lane's register holds two neighbouring halves, or one tf32.
"""

from functools import cache

import numpy as np

from tests.ptx.floats import widen
from tests.ptx.shared_memory import Access
from tests.ptx.transfers import nothing

SIZES = {"bf16": 2, "f16": 2, "tf32": 4}


def _left(rows, kind, warps):
    """From [registers, threads] to [warps, 16, K]."""
    values = widen(rows, kind).reshape(-1, 2, warps, 8, 16 // SIZES[kind])
    return values.transpose(2, 1, 3, 0, 4).reshape(warps, 16, -1)


def _right(rows, kind, warps):
    """From [registers, threads] to [warps, K, 8]."""
    values = widen(rows, kind).reshape(-1, warps, 8, 16 // SIZES[kind])
    return values.transpose(1, 0, 3, 2).reshape(warps, -1, 8)


def _as_registers(product, warps):
    """From [warps, 16, N] to [registers, threads]."""
    values = product.reshape(warps, 2, 8, -1, 4, 2)
    return values.transpose(3, 1, 5, 0, 2, 4).reshape(-1, 32 * warps)


def _input_kind(instruction):
    total, kind, other, *addend = instruction.types
    instruction.require(total == "f32" and addend in ([], ["f32"]))
    instruction.require(kind == other and kind in SIZES)
    return kind


def _take_common(instruction):
    instruction.require(instruction.take("sync") and instruction.take("aligned"))
    instruction.require(not instruction.guard)


def _mma(instruction, operands):
    _take_common(instruction)
    kind, warps, (d, a, b, c) = (
        _input_kind(instruction),
        operands.threads // 32,
        instruction.operands,
    )
    for modifier in f"m16n8k{len(b) * 16 // SIZES[kind]}", "row", "col":
        instruction.require(instruction.take(modifier))
    read_a, read_b = (operands.rows_reader(instruction, names, "b32") for names in (a, b))
    read_c = operands.rows_reader(instruction, c, "f32")
    write = operands.rows_writer(instruction, d, "f32")

    def multiply(registers, _):
        product = _left(read_a(registers), kind, warps) @ _right(read_b(registers), kind, warps)
        write(registers, _as_registers(product, warps) + read_c(registers))

    return multiply


def _described(descriptor, rows, size, transposed):
    """The addresses of an operand's 16-byte pieces: [rows, 2], or transposed [16, rows / 8]."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    if descriptor >> 49 & 7 or (transposed and size != 2):
        raise NotImplementedError("this form of a wgmma's operand is not emulated")
    span = (16, 128, 64, 32)[descriptor >> 62]
    if transposed:
        leading, stride = (stride, leading) if span == 16 else (leading, stride)
        k, byte = np.arange(16)[:, None], np.arange(0, 2 * rows, 16)
        at = start + byte // span * leading + byte % span + k % 8 * span + k // 8 * stride
    else:
        row, piece = np.arange(rows)[:, None], np.arange(2)
        at = start + row // 8 * stride + row % 8 * span + piece * (leading if span == 16 else 16)
    return at ^ (at >> 7 & span // 16 - 1) << 4


def _shared_reader(instruction, operands, name, rows, kind, transposed):
    """Reads [warp groups, rows, K] through each warp group's descriptor."""
    read_descriptor = operands.reader(instruction, name, "b64")

    @cache
    def access(descriptors, capacity):
        at = np.array([_described(word, rows, SIZES[kind], transposed) for word in descriptors])
        first_warps = 4 * np.arange(len(at)).repeat(at[0].size)
        return Access(at.ravel(), 16, first_warps, operands.threads // 32, capacity)

    def read(registers, program):
        descriptors = tuple(read_descriptor(registers)[::128].tolist())
        values = widen(program.shared.start_product(access(descriptors, program.capacity)), kind)
        if transposed:
            return values.reshape(len(descriptors), -1, rows).swapaxes(1, 2)
        return values.reshape(len(descriptors), rows, -1)

    return read


def _wgmma(instruction, operands):
    _take_common(instruction)
    if instruction.take("fence"):
        return nothing
    if instruction.take("commit_group"):
        return lambda _, program: program.shared.products.commit()
    if instruction.take("wait_group"):
        keep = int(instruction.operands[0], 0)
        return lambda _, program: program.shared.wait_for_products(keep)
    instruction.require(instruction.take("mma_async"))
    kind, warps = _input_kind(instruction), operands.threads // 32
    d, a, b, adds, sign_a, sign_b, *flags = instruction.operands
    instruction.require(instruction.take(f"m64n{2 * len(d)}k{32 // SIZES[kind]}"))
    instruction.require(sign_a == sign_b == "1")
    *_, turn_a, turn_b = False, False, *(flag == "1" for flag in flags)
    if isinstance(a, list):
        read_rows = operands.rows_reader(instruction, a, "b32")

        def read_a(registers, _):
            return _left(read_rows(registers), kind, warps).reshape(warps // 4, 64, -1)
    else:
        read_a = _shared_reader(instruction, operands, a, 64, kind, turn_a)
    read_b = _shared_reader(instruction, operands, b, 2 * len(d), kind, turn_b)
    read_adds = operands.reader(instruction, adds, "pred")
    read_d = operands.rows_reader(instruction, d, "f32")
    write = operands.rows_writer(instruction, d, "f32")

    def multiply(registers, program):
        product = read_a(registers, program) @ read_b(registers, program).swapaxes(1, 2)
        total = _as_registers(product, warps)
        write(registers, total + read_d(registers) if read_adds(registers)[0] else total)

    return multiply


DECODERS = {"mma": _mma, "wgmma": _wgmma}
