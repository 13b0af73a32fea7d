"""The mended interpreter rounds bf16 as torch does. It runs this module in a second process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def _apply(x, out, OPERATION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    a, b, fine = tl.load(x + at).to(tl.bfloat16), tl.load(x + 256 + at), tl.load(x + at)
    tl.store(out + at, OPERATION(a, b.to(tl.bfloat16), fine).to(tl.float32))


# Each is (Triton's, torch's), on two bf16 tiles and an fp32 one.
OPERATIONS = {
    "round": (lambda a, b, x: a, None),
    "arithmetic": (lambda a, b, x: (a + b) * a - b, None),
    "constant": (lambda a, b, x: a * 0.75 + 3, None),
    "negate": (lambda a, b, x: -a, None),
    "compare": (lambda a, b, x: a < b, None),
    "abs": (lambda a, b, x: tl.abs(a), lambda a, b, x: a.abs()),
    "where": (lambda a, b, x: tl.where(a > 0, a, b), lambda a, b, x: a.where(a > 0, b)),
    "maximum": (lambda a, b, x: tl.maximum(a, b), lambda a, b, x: a.maximum(b)),
    "clamp": (lambda a, b, x: tl.clamp(a, -1.0, 2.0), lambda a, b, x: a.clamp(-1, 2)),
    "fma": (lambda a, b, x: tl.fma(a, b, a), lambda a, b, x: (a.float() * b + a).bfloat16()),
    "dot": (lambda a, b, x: tl.dot(a, b).to(a.dtype), lambda a, b, x: a @ b),
    "sum": (lambda a, b, x: tl.sum(a, 1)[:, None], lambda a, b, x: a.sum(1, True)),
    "sum of all": (lambda a, b, x: tl.sum(a), lambda a, b, x: a.sum()),
    "min": (lambda a, b, x: tl.min(a, 1)[:, None], lambda a, b, x: a.amin(1, True)),
    "argmax": (lambda a, b, x: tl.argmax(a, 1)[:, None], lambda a, b, x: a.argmax(1, True)),
    "cumsum": (lambda a, b, x: tl.cumsum(a, 1).to(a.dtype), lambda a, b, x: a.cumsum(1)),
    "to integer": (lambda a, b, x: a.to(tl.int32), lambda a, b, x: a.int()),
    "to fp16": (lambda a, b, x: a.to(tl.float16), lambda a, b, x: a.half()),
    "from integer": (
        lambda a, b, x: (x * 999).to(tl.int32).to(a.dtype),
        lambda a, b, x: (x * 999).int().bfloat16(),
    ),
    "towards zero": (
        lambda a, b, x: x.to(a.dtype, "rtz"),
        lambda a, b, x: (x.view(torch.int32) & ~0xFFFF).view(torch.float32),
    ),
}


def _print_those_that_agree(names):
    x, out = 4 * torch.randn(2, 16, 16, generator=torch.manual_seed(0)), torch.empty(16, 16)
    x[0, 0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # ties
    for name in names:
        ours, theirs = OPERATIONS[name]
        _apply[(1,)](x, out, ours)
        if torch.equal(out, (theirs or ours)(*x.bfloat16(), x[0]).float().expand(16, 16)):
            print(name)


@pytest.mark.slow
@pytest.mark.skipif(triton.knobs.runtime.interpret, reason="this is the interpreter's process")
def test_a_module_run_under_it_rounds_as_torch_does():
    command = [sys.executable, "-m", "tests.bf16_interpreter", __name__, *OPERATIONS]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.stdout.splitlines() == list(OPERATIONS), done.stderr


if __name__ == "__main__":
    _print_those_that_agree(sys.argv[1:])
