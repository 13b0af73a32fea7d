"""Small kernels to test the tools on. Importing this skips a test module that cannot compile."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

compiles = [
    pytest.mark.slow,
    pytest.mark.skipif(triton.knobs.runtime.interpret, reason="the interpreter compiles nothing"),
]


def random(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@triton.jit
def tile(matrix, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return matrix + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def gradients(d_y, x, d_weight, d_bias, steps, OUTPUTS: tl.constexpr, RACY: tl.constexpr):
    """Of a linear layer. With a second use of `left`, Triton gives it a slot too few on sm_90."""
    weight = tl.zeros((OUTPUTS, 32), tl.float32)
    bias = tl.zeros((32, OUTPUTS) if RACY else (OUTPUTS, 16), tl.float32)
    for step in range(steps):
        left = tl.load(tile(d_y + step * 32 * OUTPUTS, 32, OUTPUTS))
        weight = tl.dot(tl.trans(left), tl.load(tile(x + step * 32 * 32, 32, 32)), weight)
        if RACY:
            bias += left
        else:
            bias = tl.dot(tl.trans(left), tl.full((32, 16), 1 / 16, left.dtype), bias)
    tl.store(tile(d_weight, OUTPUTS, 32), weight)
    tl.store(d_bias + tl.arange(0, OUTPUTS), tl.sum(bias, 0 if RACY else 1))


def gradients_arguments(outputs, dtype=torch.bfloat16, steps=5):
    d_y, x = random(32 * steps, outputs, dtype=dtype), random(32 * steps, 32, dtype=dtype, seed=1)
    return d_y, x, torch.empty(outputs, 32), torch.empty(outputs), steps, outputs


@triton.jit
def branching(x, weight, out, blocks, steps):
    """Program 0 returns early. The others sum products, and odd ones negate the sum."""
    program = tl.program_id(0)
    if program == 0:
        return
    total, block = tl.zeros((64, 32), tl.float32), 0
    while block < blocks:
        for step in range(steps):
            left = tl.load(tile(x + (block * steps + step) * 64 * 32, 64, 32))
            total = tl.dot(left, tl.load(tile(weight + step * 32 * 32, 32, 32)), total)
        block += 1
    if program % 2 == 1:
        tl.store(tile(out + program * 64 * 32, 64, 32), -total)
    else:
        tl.store(tile(out + program * 64 * 32, 64, 32), total)


def branching_arguments():
    return random(2, 3, 64, 32), random(3, 32, 32, seed=1), torch.zeros(3, 64, 32), 2, 3
