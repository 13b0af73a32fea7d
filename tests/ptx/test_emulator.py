"""The emulator computes what torch does, and notices each kind of fault."""

import re

import pytest
import torch
from torch.testing import assert_close

from tests.ptx import Fault, emulate, kernels
from tests.ptx.kernels import random, tile, tl, triton

pytestmark = kernels.compiles
both_cards = pytest.mark.parametrize("capability", [80, 90])


@both_cards
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_pipelined_product_is_right(capability, dtype):
    d_y, x, d_weight, d_bias, *_ = arguments = kernels.gradients_arguments(128, dtype)
    # With bf16's precision, fp32 loses nothing as tf32.
    for tensor in d_y, x:
        tensor.copy_(tensor.bfloat16())
    with emulate(capability) as launches:
        kernels.gradients[(1,)](*arguments, RACY=False, num_warps=8)
    assert launches == ["kernels.gradients"]
    assert_close(d_weight, d_y.float().T @ x.float(), atol=1e-4, rtol=0)
    assert_close(d_bias, d_y.float().sum(0), atol=1e-4, rtol=0)


@both_cards
def test_nested_loops_early_returns_and_conditions(capability):
    x, weight, out, *_ = arguments = kernels.branching_arguments()
    with emulate(capability):
        kernels.branching[lambda named: (len(named["out"]),)](*arguments)
    total = (x.float() @ weight.float()).sum((0, 1))
    assert_close(out, torch.stack([0 * total, -total, total]), atol=1e-4, rtol=0)


@triton.jit
def _attend(q, k, v, out, scale, HEADS: tl.constexpr):
    at = tile(0, HEADS * 64, 32)
    if HEADS > 1:
        at = tl.reshape(at, (HEADS, 64, 32))
    keys = tl.load(k + at)
    keys = tl.permute(keys, (0, 2, 1)) if HEADS > 1 else tl.trans(keys)
    scores = tl.dot(tl.load(q + at), keys) * scale
    weights = tl.exp(scores - tl.max(scores, -1, keep_dims=True))
    weights /= tl.sum(weights, -1, keep_dims=True)
    tl.store(out + at, tl.dot(weights.to(tl.bfloat16), tl.load(v + at)))


@both_cards
@pytest.mark.parametrize("heads", [1, 2])
def test_attention_is_right_with_2d_and_3d_products(capability, heads):
    (q, k, v), out = random(3, heads, 64, 32), torch.empty(heads, 64, 32)
    with emulate(capability):
        _attend[(1,)](q, k, v, out, 0.2, heads)
    weights = (0.2 * q.float() @ k.float().mT).softmax(-1).bfloat16()
    assert_close(out, weights.float() @ v.float(), atol=2e-3, rtol=0)


@triton.jit
def _rearrange(x, out):
    left, right = tl.split(tl.reshape(tl.load(tile(x, 32, 32)), (32, 16, 2)))
    swapped = tl.reshape(tl.join(right, left), (32, 32))
    tl.store(tile(out, 32, 32), tl.trans(swapped))
    both = tl.cat(tl.max(left, 1), tl.min(right, 1), can_reorder=True)
    tl.store(out + 1024 + tl.arange(0, 64), both)


@both_cards
def test_split_join_and_cat(capability):
    x, out = random(32, 16, 2), torch.empty(1024 + 64, dtype=torch.bfloat16)
    with emulate(capability):
        _rearrange[(1,)](x, out)
    assert torch.equal(out[:1024].view(32, 32), x.flip(2).view(32, 32).T)
    both = torch.cat([x[..., 0].amax(1), x[..., 1].amin(1)])
    assert torch.equal(out[1024:].sort().values, both.sort().values)


@triton.jit
def _inline(x, out, PTX: tl.constexpr, PACK: tl.constexpr):
    at = tl.arange(0, 256)
    a, b = tl.load(x + at), tl.load(x + 256 + at)
    tl.store(out + at, tl.inline_asm_elementwise(PTX, "=r,r,r", [a, b], a.dtype, True, PACK))


def inline(ptx, x):
    """The instructions go into the text of one build, which saves compiling each."""

    def fill(placeholder):
        registers = placeholder[1].split()
        return re.sub(r"\$(\d)", lambda operand: registers[int(operand[1])], ptx)

    out = torch.empty_like(x[0])
    with emulate(90, edit=lambda text: re.sub("PLACEHOLDER (.*);", fill, text)):
        _inline[(1,)](x, out, "PLACEHOLDER $0 $1 $2;", 4 // x.element_size())
    return out


BF16, F16, F32, I32 = torch.bfloat16, torch.float16, torch.float32, torch.int32
SWAP = "{ .reg .b16 low, high; mov.b32 {low, high}, $1; mov.b32 $0, {high, low}; }"


@pytest.mark.parametrize(
    ("ptx", "dtype", "function"),
    [
        ("tanh.approx.f32 $0, $1;", F32, lambda a, b: a.tanh()),
        ("ex2.approx.ftz.f32 $0, $1;", F32, lambda a, b: a.exp2()),
        ("rcp.approx.ftz.f32 $0, $1;", F32, lambda a, b: 1 / a),
        ("fma.rn.sat.f32 $0, $1, $2, 0f3F000000;", F32, lambda a, b: (a * b + 0.5).clamp(0, 1)),
        ("cvt.sat.f32.f32 $0, $1;", F32, lambda a, b: a.clamp(0, 1)),
        ("cvt.rmi.f32.f32 $0, $1;", F32, lambda a, b: a.floor()),
        ("copysign.f32 $0, $1, $2;", F32, lambda a, b: b.copysign(a)),
        ("mul.ftz.f32 $0, $1, 0f00000100;", F32, lambda a, b: 0 * a),
        ("fma.rn.bf16x2 $0, $1, $2, $1;", BF16, lambda a, b: a * b + a),
        ("fma.rn.relu.bf16x2 $0, $1, $2, $1;", BF16, lambda a, b: (a * b + a).relu()),
        ("mul.rn.bf16x2 $0, $1, $2;", BF16, lambda a, b: a * b),
        ("tanh.approx.bf16x2 $0, $1;", BF16, lambda a, b: a.tanh()),
        ("fma.rn.sat.f16x2 $0, $1, $2, $1;", F16, lambda a, b: (a * b + a).clamp(0, 1)),
        ("ex2.approx.f16x2 $0, $1;", F16, lambda a, b: a.exp2()),
        (SWAP, BF16, lambda a, b: a.view(-1, 2).flip(1).flatten()),
        ("prmt.b32 $0, $1, $2, 0x7610;", I32, lambda a, b: a & 0xFFFF | b & ~0xFFFF),
        ("lop3.b32 $0, $1, $2, 255, 0x6A;", I32, lambda a, b: a & b ^ 255),
        ("bfe.s32 $0, $1, 4, 8;", I32, lambda a, b: a << 20 >> 24),
        ("bfi.b32 $0, $1, $2, 8, 4;", I32, lambda a, b: b & ~0xF00 | (a & 15) << 8),
        ("mul.hi.s32 $0, $1, $2;", I32, lambda a, b: a.long() * b >> 32),
        ("div.s32 $0, $1, 7;", I32, lambda a, b: a.div(7, rounding_mode="trunc")),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_an_instruction_is_right(ptx, dtype, function):
    x = random(2, 256, dtype=F32)
    x = x.view(I32) if dtype == I32 else x.to(dtype)
    wanted = function(*(x if dtype == I32 else x.double())).to(dtype)
    assert_close(inline(ptx, x), wanted, atol=0, rtol=3e-7 if dtype == F32 else 0)


@pytest.mark.parametrize(
    "ptx", ["brev.b32 $0, $1;", "add.sat.s32 $0, $1, $2;", "mov.u32 $0, %clock;"]
)
def test_an_unknown_instruction_modifier_or_register_is_refused(ptx):
    with pytest.raises(NotImplementedError, match=rf"_inline: {ptx.split()[0]} .* not emulated"):
        inline(ptx, torch.zeros(2, 256))


def without(pattern):
    def edit(ptx):
        assert re.search(pattern, ptx)
        return re.sub(pattern, "", ptx)

    return edit


@pytest.mark.parametrize(
    ("capability", "removed", "fault"),
    [
        (80, r"bar\.sync\s+0;", "read after another warp's write, with no barrier"),
        (90, r"bar\.sync\s+0;", "wgmma reads shared memory after a write, with no barrier"),
        (80, r"cp\.async\.wait_group.*;", "cp.async that was not waited for"),
        (90, r"wgmma\.wait_group.*;", "written under a running wgmma"),
    ],
)
def test_a_removed_barrier_or_wait_is_noticed(capability, removed, fault):
    with emulate(capability, without(removed)), pytest.raises(Fault, match=f"gradients: .*{fault}"):
        kernels.gradients[(1,)](*kernels.gradients_arguments(128), RACY=False, num_warps=8)


def in_shared_memory(*accesses):
    """A thread has a word at `own`, another warp's at `next`, and warp 0's at `same`."""
    prologue = """.reg .b32 own, next, same; mov.u32 own, %tid.x; shl.b32 own, own, 2;
        xor.b32 next, own, 128; and.b32 same, own, 127; bar.sync 0;"""

    def edit(ptx):
        return ptx.replace("ret;", f"{prologue} {'; '.join(accesses)}; ret;")

    with emulate(90, edit):
        _rearrange[(1,)](random(32, 32), torch.empty(1024 + 64, dtype=BF16))


@pytest.mark.parametrize(
    ("first", "second", "fault"),
    [
        ("st.shared.b32 [own], 1", "ld.shared.b32 same, [next]", "read after another warp's write"),
        ("ld.shared.b32 same, [own]", "st.shared.b32 [next], 1", "after another warp's read"),
        ("st.shared.b32 [own], 1", "st.shared.b32 [next], 2", "written by two warps"),
    ],
)
def test_two_warps_need_a_barrier_between_them(first, second, fault):
    in_shared_memory(first, "bar.sync 0", second)
    with pytest.raises(Fault, match=fault):
        in_shared_memory(first, second)


def test_warps_may_store_the_same_value_together():
    in_shared_memory("st.shared.b32 [same], same", "ld.shared.b32 own, [same]")
    with pytest.raises(Fault, match="written by two warps"):
        in_shared_memory("st.shared.b32 [same], own")


@pytest.mark.parametrize(("offset", "fault"), [(2, "misaligned"), (2**20, "out of bounds")])
def test_a_bad_shared_address_is_noticed(offset, fault):
    with pytest.raises(Fault, match=fault):
        in_shared_memory(f"ld.shared.b32 own, [same+{offset}]")


@triton.jit(do_not_specialize=["start", "step"])
def _copy(source, target, start, step):
    at = tl.arange(0, 512)
    here = tl.multiple_of(start + tl.program_id(0) * 512, 4)
    tl.store(target + tl.program_id(0) * step + at, tl.load(source + here + at))


def copy(source, target, start=0, step=512):
    with emulate(80):
        _copy[(2,)](source, target, start, step)


@pytest.mark.parametrize("start", [4, -4])
def test_a_load_just_outside_a_view_is_noticed(start):
    source, target = torch.arange(3072.0)[1024:2048], torch.empty(1024)
    copy(source, target)
    assert torch.equal(target, source)
    with pytest.raises(Fault, match=r"_copy: .*out of bounds.* `source`"):
        copy(source, target, start)


def test_a_misaligned_load_is_noticed():
    with pytest.raises(Fault, match="misaligned access of 16 bytes to `source`"):
        copy(torch.zeros(2048), torch.empty(1024), start=1)


def test_two_programs_that_write_one_address_are_noticed():
    with pytest.raises(Fault, match="program 0 writes bytes of `target` that program 1 writes"):
        copy(torch.zeros(1024), torch.empty(1024), step=511)


def test_a_program_may_read_only_its_own_writes():
    memory = torch.zeros(2048)
    copy(memory, memory)
    with pytest.raises(Fault, match="program 1 reads bytes of `source` that program 0 writes"):
        copy(memory, memory[512:])
