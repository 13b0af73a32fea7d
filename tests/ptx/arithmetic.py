"""The instructions that use only registers. Approximate ones are computed to full precision."""

import numpy as np

from tests.ptx import floats
from tests.ptx.parsing import bits_of
from tests.ptx.registers import dtype_of

HALVES = ("f16", "bf16", "f16x2", "bf16x2")
ON_FLOATS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda a, b: np.copysign(b, a),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
ON_INTEGERS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}
COMPARISONS = {
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
    # These hold if an operand is NaN.
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "nan": lambda a, b: (a != a) | (b != b),
}
TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _is_float(kind):
    return kind in ("f32", "f64", *HALVES)


def _then(first, second):
    return lambda *values: second(first(*values))


def _on_each(prepare, function):
    return lambda *values: function(*map(prepare, values))


def _reading(instruction, function, kind):
    """`function` on the bits of floats. Also gives whether subnormal numbers are flushed."""
    element = kind.removesuffix("x2")
    if flushes := instruction.take("ftz"):
        instruction.require(element in floats.SMALLEST)
        function = _on_each(lambda x: floats.flush(x, element), function)
    if kind in HALVES:
        function = _on_each(lambda x: floats.widen(x, element), function)
    return function, flushes


def _writing(instruction, function, kind, flushes):
    """`function` with its result clamped, flushed and rounded to `kind`."""
    element = kind.removesuffix("x2")
    if instruction.take("sat"):
        function = _then(function, floats.saturate)
    if instruction.take("relu"):
        function = _then(function, lambda x: np.maximum(x, 0))
    if flushes:
        function = _then(function, lambda x: floats.flush(x, element))
    if kind in HALVES:
        dtype = dtype_of(kind)
        function = _then(function, lambda x: floats.narrow(x, element).view(dtype))
    return function


def _elementwise(instruction, operands):
    instruction.require(len(instruction.types) == 1)
    [kind], opcode = instruction.types, instruction.opcode
    kinds = [kind] * len(instruction.operands)
    if not _is_float(kind):
        instruction.require(opcode in ON_INTEGERS)
        if opcode in ("mul", "mad") and not instruction.take("lo"):
            return _wide_product(instruction, operands)
        return operands.assign(instruction, ON_INTEGERS[opcode], *kinds)
    instruction.require(function := ON_FLOATS.get(opcode))
    instruction.take("rn", "approx", "full")
    if opcode in ("min", "max") and instruction.take("NaN"):
        function = ON_INTEGERS[opcode]
    if kind == "f32" and (mode := instruction.take("rz", "rm", "rp")):
        exact = _on_each(lambda x: x.astype(np.float64), function)
        function = _then(exact, lambda x: floats.round_towards(x, mode))
    function, flushes = _reading(instruction, function, kind)
    return operands.assign(instruction, _writing(instruction, function, kind, flushes), *kinds)


def _wide_product(instruction, operands):
    [kind], part = instruction.types, instruction.take("wide", "hi")
    bits = bits_of(kind)
    instruction.require(part and (bits < 64 or kind == "u64"))
    result = f"{kind[0]}{2 * bits}" if part == "wide" else kind
    wide = object if bits == 64 else dtype_of(f"{kind[0]}{2 * bits}")

    def multiply(a, b, c=None):
        product = a.astype(wide) * b.astype(wide)
        if part == "hi":
            product = (product >> bits).astype(a.dtype)
        return product if c is None else product + c

    kinds = [result, kind, kind, result][: len(instruction.operands)]
    return operands.assign(instruction, multiply, *kinds)


def _shift(instruction, operands):
    [kind], move = instruction.types, np.left_shift
    if instruction.opcode == "shr":
        move = np.right_shift

    def shift(a, count):
        return move(a, np.minimum(count, 64).astype(a.dtype))

    if instruction.operands[2].isdigit():
        return operands.assign(instruction, move, kind, kind, kind)
    return operands.assign(instruction, shift, kind, kind, "u32")


def _join(low, high):
    return low.astype(np.uint64) | high.astype(np.uint64) << 32


def _funnel_shift(instruction, operands):
    left, wraps = instruction.take("l", "r") == "l", instruction.take("wrap", "clamp") == "wrap"

    def shift(low, high, count):
        count = count & 31 if wraps else np.minimum(count, 32)
        both = _join(low, high)
        return (both << count >> 32 if left else both >> count).astype(np.uint32)

    return operands.assign(instruction, shift, *["b32"] * 4)


def _extract_bits(instruction, operands):
    [kind] = instruction.types
    bits = bits_of(kind)

    def extract(a, start, length):
        spare = (bits - np.minimum(length & 255, bits)).astype(a.dtype)
        return a >> (start & 255).astype(a.dtype) << spare >> spare

    return operands.assign(instruction, extract, kind, kind, "u32", "u32")


def _insert_bits(instruction, operands):
    def insert(field, into, start, length):
        start = start & 255
        mask = ~(~np.zeros_like(field) << (length & 255)) << start
        return into & ~mask | field << start & mask

    return operands.assign(instruction, insert, *instruction.types * 3, "u32", "u32")


def _count_bits(instruction, operands):
    def count(a):
        return np.bitwise_count(a).astype(np.uint32)

    return operands.assign(instruction, count, "u32", *instruction.types)


def _permute_bytes(instruction, operands):
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)
    starts = 8 * np.arange(operands.threads)[:, None]

    def permute(a, b, control):
        picks = control[:, None] >> nibbles
        chosen = _join(a, b).view(np.uint8)[starts + (picks & 7)]
        return np.where(picks & 8, (chosen >> 7) * np.uint8(255), chosen).view(np.uint32)[:, 0]

    return operands.assign(instruction, permute, *["b32"] * 4)


def _truth_table(instruction, operands):
    def look_up(a, b, c, table):
        result = np.zeros_like(a)
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return operands.assign(instruction, look_up, *["b32"] * 5)


def _select(instruction, operands):
    kinds = *instruction.types * 3, "pred"
    return operands.assign(instruction, lambda a, b, first: np.where(first, a, b), *kinds)


def _compare(instruction, operands):
    [kind], (target, *sources) = instruction.types, instruction.operands
    instruction.require(function := COMPARISONS.get(instruction.take(*COMPARISONS)))
    if _is_float(kind):
        function, _ = _reading(instruction, function, kind)
    if not kind.endswith("x2"):
        return operands.assign(instruction, function, "pred", kind, kind)
    read = operands.rows_reader(instruction, sources, kind)
    write = operands.rows_writer(instruction, target.split("|"), "pred")
    return lambda r, _: write(r, function(*read(r)).reshape(-1, 2).T)


def _move(instruction, operands):
    [kind], (target, source) = instruction.types, instruction.operands
    if isinstance(source, list):
        read = operands.rows_reader(instruction, source, f"b{bits_of(kind) // len(source)}")
        write, dtype = operands.writer(instruction, target, kind), dtype_of(kind)
        return lambda r, _: write(r, read(r).T.ravel().view(dtype))
    read = operands.reader(instruction, source, kind)
    if isinstance(target, list):
        part = f"b{bits_of(kind) // len(target)}"
        write, dtype = operands.rows_writer(instruction, target, part), dtype_of(part)
        return lambda r, _: write(r, read(r).view(dtype).reshape(-1, len(target)).T)
    write = operands.writer(instruction, target, kind)
    return lambda r, _: write(r, read(r))


def _convert_address(instruction, operands):
    instruction.take("to")
    instruction.require(instruction.take("global"))
    return _move(instruction, operands)


def _convert(instruction, operands):
    instruction.require(len(instruction.types) == 2)
    to, source = instruction.types
    dtype, flushes = dtype_of(to), False
    if to == "tf32":
        instruction.require(instruction.take("rna"))
        return operands.assign(instruction, lambda x: x + 0x1000 & 0xFFFFE000, to, "b32")

    def cast(x):
        return x if to in HALVES else x.astype(dtype)

    def pair(high, low):
        return np.array([low, high]).T.ravel()

    def clamp(x):
        limits = np.iinfo(dtype)
        largest = np.nextafter(limits.max + 1.0, 0)
        return np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, largest).astype(dtype)

    function = pair if to.endswith("x2") else cast
    if _is_float(source):
        function = function if _is_float(to) else clamp
        if mode := instruction.take(*TO_INTEGER):
            function = _then(TO_INTEGER[mode], function)
        function, flushes = _reading(instruction, function, source)
    if _is_float(to):
        instruction.take("rn")
        function = _writing(instruction, function, to, flushes and to == "f32")
    return operands.assign(instruction, function, to, *[source] * (2 if to.endswith("x2") else 1))


def _shuffle(instruction, operands):
    instruction.take("sync")
    mode, (*_, limit, members) = instruction.take("bfly", "idx", "up"), instruction.operands
    instruction.require(mode and limit in (("0",) if mode == "up" else ("31", "0x1f")))
    instruction.require(members in ("-1", "0xffffffff"))
    thread = np.arange(operands.threads)
    source_of = {
        "bfly": lambda lane: thread ^ lane,
        "idx": lambda lane: thread & ~31 | lane,
        "up": lambda lane: np.where(thread % 32 >= lane, thread - lane, thread),
    }[mode]
    if instruction.operands[2].isdigit():
        sources = source_of(int(instruction.operands[2]) & 31)
        return operands.assign(instruction, lambda a, *_: a[sources], *["b32"] * 5)
    return operands.assign(instruction, lambda a, b, *_: a[source_of(b & 31)], *["b32"] * 5)


def _reduce_warp(instruction, operands):
    instruction.take("sync")
    instruction.require(name := instruction.take("add", "min", "max", "and", "or", "xor"))
    [kind], members = instruction.types, instruction.operands[2]
    instruction.require(not _is_float(kind) and members in ("-1", "0xffffffff"))

    def reduce(a, _):
        return ON_INTEGERS[name].reduce(a.reshape(-1, 32), 1, a.dtype).repeat(32)

    return operands.assign(instruction, reduce, kind, kind, "b32")


DECODERS = dict.fromkeys(ON_FLOATS | ON_INTEGERS, _elementwise) | {
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract_bits,
    "bfi": _insert_bits,
    "popc": _count_bits,
    "prmt": _permute_bytes,
    "lop3": _truth_table,
    "selp": _select,
    "setp": _compare,
    "mov": _move,
    "cvta": _convert_address,
    "cvt": _convert,
    "shfl": _shuffle,
    "redux": _reduce_warp,
}
