"""Triton's interpreter, mended so that it computes bf16 as a GPU does.

The interpreter holds bf16 as uint16. It then does arithmetic on those integers, and truncates where
a GPU rounds to nearest even. Here each operation is done in fp32, and its result is rounded.

    python -m tests.bf16_interpreter MODULE ARGS...

runs a module under the mended interpreter.
"""

import os
import runpy
import sys
from functools import cache

import numpy as np

from tests.ptx import floats


@cache
def mend():
    """Triton reads TRITON_INTERPRET when it is imported, so set it before calling this."""
    import triton.language as tl
    from triton._C.libtriton import ir
    from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

    def is_bf16(x):
        return isinstance(x, TensorHandle) and x.dtype.scalar == tl.bfloat16

    def widen(x):
        return TensorHandle(floats.widen(x.data, "bf16"), tl.float32) if is_bf16(x) else x

    def narrow(values):
        return TensorHandle(floats.narrow(values, "bf16"), tl.bfloat16)

    def in_fp32(method):
        def mended(self, *operands):
            result = method(self, *map(widen, operands))
            rounds = any(map(is_bf16, operands)) and result.data.dtype != bool
            return narrow(result.data) if rounds else result

        return mended

    def converting(method):
        def mended(self, x, to, *mode):
            if to.scalar != tl.bfloat16:
                return method(self, widen(x), to, *mode)
            x = widen(x)
            if mode == (ir.ROUNDING_MODE.RTZ,) or x.dtype.is_fp8():
                return method(self, x, to, *mode)
            return narrow(x.data)

        return mended

    def summing(method):
        """For the reductions and scans that the interpreter leaves to numpy."""

        def mended(self, x, *args, **kwargs):
            if not is_bf16(x.handle):
                return method(self, x, *args, **kwargs)
            wide = tl.tensor(widen(x.handle), x.type.with_element_ty(tl.float32))
            found = method(self, wide, *args, **kwargs)
            return tuple(map(rounded, found)) if isinstance(found, list | tuple) else rounded(found)

        return mended

    def rounded(x):
        if x.dtype != tl.float32:
            return x
        kind = x.type.with_element_ty(tl.bfloat16) if x.type.is_block() else tl.bfloat16
        return tl.tensor(narrow(x.handle.data), kind)

    def dot(self, a, b, *rest, original=InterpreterBuilder.create_dot):
        return original(self, widen(a), widen(b), *rest)

    for owner, wrap, names in [
        (InterpreterBuilder, in_fp32, ["unary_op", "binary_op", "ternary_op", "create_fma"]),
        (InterpreterBuilder, converting, ["cast_impl", "create_fp_to_fp"]),
        (ReduceOps, summing, ["sum", "min_max"]),
        (ScanOps, summing, ["cumsum", "cumprod"]),
    ]:
        for name in names:
            setattr(owner, name, wrap(getattr(owner, name)))
    InterpreterBuilder.create_dot = dot
    InterpreterBuilder.get_bf16 = lambda self, value: narrow(np.array([value], np.float32))
    _patch_once_a_launch()


def _patch_once_a_launch():
    """The interpreter patches the language again in every call of a helper: a third of its time."""
    from triton.runtime.interpreter import InterpretedFunction

    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch(self, *args, **kwargs):
        patched.clear()
        return run(self, *args, **kwargs)

    def helper(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch, helper


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.environ["TRITON_INTERPRET"] = "1"
    mend()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
