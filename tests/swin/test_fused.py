"""The Triton kernels: on CUDA, under Triton's interpreter, and built for GPUs that are not here."""

import os
import subprocess
import sys

import pytest
import torch

from swinmesh import UserError
from swinmesh.swin import fused, geometry
from swinmesh.swin.attention import window_attention
from tests import jobs
from tests.swin.peers import images
from tests.swin.test_model import assert_same, masks, nano, outcome

triton = pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
runs_kernels = (lambda test: test) if INTERPRETED else pytest.mark.gpu
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}


@pytest.mark.skipif(INTERPRETED, reason="this is the interpreter's process")
def test_under_the_interpreter():
    """Triton reads TRITON_INTERPRET when it is imported, hence the second process."""
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "test_kernel"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "11 passed" in done.stdout


@runs_kernels
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(
    ("window", "depth", "kind"),
    [
        ((7, 7), 32, "plain"),
        ((7, 7), 32, "shifted"),
        ((12, 12), 32, "shifted"),
        ((2, 3), 6, "shifted"),
    ],
)
def test_kernel_matches_sdpa(dtype, window, depth, kind, monkeypatch):
    if INTERPRETED and dtype == torch.bfloat16:
        pytest.skip("the interpreter computes bf16 wrongly")
    monkeypatch.setattr(fused, "PROGRAMS", 3)  # runs of three windows, the last cut short
    torch.manual_seed(0)
    grid, area = (window[0], 2 * window[1]), window[0] * window[1]
    windows = getattr(geometry.build((grid,), (window,), DEVICE, "triton").stages[0], kind)
    qkv = torch.randn(2, 2 * area, 2 * 3 * depth, device=DEVICE).to(dtype).requires_grad_()
    table = torch.randn(int(windows.offsets.max()) + 1, 2, device=DEVICE, requires_grad=True)

    q, k, v = qkv.double().view(2, 2, area, 2, 3, depth).permute(4, 0, 1, 3, 2, 5)
    bias = table.double()[windows.offsets].t().view(2, area, area)
    bias = bias if windows.mask is None else bias + windows.mask[:, None]
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias).transpose(2, 3)
    found = window_attention(qkv, table, windows, True)

    upstream = torch.randn_like(found)
    results = [
        (out, *torch.autograd.grad(out, (qkv, table), upstream.to(out.dtype)))
        for out in (found, wanted.reshape(found.shape))
    ]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).abs().max() <= TOLERANCE[dtype] * theirs.abs().max()


@runs_kernels
def test_kernel_is_a_sound_custom_operator():
    qkv = torch.randn(2, 8, 3 * 4, device=DEVICE, requires_grad=True)
    bias = torch.randn(1, 4, 4, device=DEVICE, requires_grad=True)
    regions = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 1]], dtype=torch.int8, device=DEVICE)
    assert set(torch.library.opcheck(fused.fused_attention, (qkv, bias, regions)).values()) == {
        "SUCCESS"
    }


@runs_kernels
@pytest.mark.parametrize(("recompute", "traced"), [("full", False), ("cheap", True)])
def test_kernel_trains_a_model(recompute, traced):
    changes = {"size": (6, 14), "dtype": torch.float32, "depths": (2,), "heads": (2,)}
    plain, model = nano(**changes), nano(attention="triton", recompute=recompute, **changes)
    for module in (model.embed, *model.blocks()) if traced else ():
        module.compile(backend="aot_eager", dynamic=False, fullgraph=True)
    batch, keep = images((6, 14), 3).to(DEVICE), masks(plain, 3)
    assert_same(*(outcome(m.to(DEVICE), batch, keep) for m in (model, plain)), 1e-4)


@pytest.mark.slow
def test_tensor_parallel_takes_the_operator(tmp_path):
    keys = ["data.image_size=8", "train.batch_size=4", "train.max_steps=2", "optim=sgd"]
    keys.append("train.precision=fp32")
    split = ["model.attention=triton", "parallel.tp=2", "parallel.stages=[heads,heads]"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = jobs.arguments(tmp_path / "split", *keys, *split, "nproc=2")
    status, output = jobs.finish(jobs.start(command, env=environment))
    assert status == 0, output
    jobs.assert_same_run(tmp_path / "split", jobs.train(tmp_path / "plain", *keys), 1e-5)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter takes CPU tensors")
def test_a_cpu_is_refused():
    with pytest.raises(UserError, match=r"needs a CUDA device.*model\.attention=auto"):
        nano(dtype=torch.float32, attention="triton")(images(16))


def test_what_the_tiles_cannot_hold_is_named():
    cuda = torch.device("cuda")
    assert fused.lacks(cuda, torch.bfloat16, 144, 32) is None
    assert "float64" in fused.lacks(cuda, torch.float64, 49, 32)
    assert "not 576 and 32" in fused.lacks(cuda, torch.float16, 576, 32)
    assert "not 49 and 128" in fused.lacks(cuda, torch.float16, 49, 128)


def build(kernel, capability, dtype, area, depth, windows):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    fixed = fused.constants(4, area, depth, windows, dtype == "tf32")
    options = {name: fixed.pop(name) for name in ("num_warps", "num_stages")}
    if not windows:
        fixed["regions"] = None
    types = {"bias": "*fp32", "d_bias": "*fp32", "regions": "*i8", "masked": "fp32"}
    types |= {"total": "i32", "run": "i32"} | dict.fromkeys(fixed, "constexpr")
    signature = {
        name: types.get(name, "*" + dtype.replace("tf", "fp")) for name in kernel.arg_names
    }
    pointers = [place for place, kind in enumerate(signature.values()) if kind.startswith("*")]
    aligned = {(place,): [["tt.divisibility", 16]] for place in pointers}
    source = ASTSource(kernel, signature, fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter builds nothing")
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("dtype", "area", "depth", "windows"),
    [
        ("bf16", 49, 32, 16),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("fp16", 49, 32, 0),
                ("fp32", 49, 32, 16),
                ("tf32", 16, 16, 4),
                ("bf16", 144, 32, 16),
                ("fp16", 144, 32, 0),
                ("fp32", 144, 32, 16),
                ("fp32", fused.LARGEST_AREA, fused.LARGEST_DEPTH, 4),
            ]
        ),
    ],
)
def test_both_directions_build_ahead_of_time(capability, dtype, area, depth, windows):
    from swinmesh.swin import kernels

    for kernel in (kernels.forward, kernels.backward):
        built = build(kernel, capability, dtype, area, depth, windows)
        assert built.asm["cubin"].startswith(b"\x7fELF")
        assert built.metadata.shared <= SHARED_MEMORY[capability]
        assert ("mma" in built.asm["ptx"]) == (dtype != "fp32")  # tensor cores
