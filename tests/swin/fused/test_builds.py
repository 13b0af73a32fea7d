"""Every kernel builds for Ampere, Ada and Hopper, as the model's launches specialise it."""

from functools import partial

import pytest
import torch

from tests.swin.fused.interpreter import outside

pytest.importorskip("triton")

from tests.swin.fused.builds import SHARED_MEMORY, build, launches

pytestmark = outside

# The widths of tiny, small, base and large at which the tiles differ. A first stage's stream is
# in fp32.
FIRST, LATER = (96, 128, 192), (256, 384, 1024)


def assert_fits(launched, capability, *, tensor_cores=True, spills=False):
    built = list(build(launched, capability))
    assert any(kernel.multiplies for kernel in built)
    for kernel in built:
        assert kernel.shared <= SHARED_MEMORY[capability], kernel
        assert kernel.tensor_cores == (kernel.multiplies and tensor_cores), kernel
        assert spills or not kernel.spilled, kernel


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "mlp"])
def test_the_first_stage_of_tiny_builds_for_hopper(kind):
    only = "triton" if kind == "attention" else "on-chip"
    assert_fits(launches(kind, 96, torch.bfloat16, stream=torch.float32, only=only), 90)


@pytest.mark.sampled("attention-384-7-89", "mlp-96-7-89", "merge-256-7-80")
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("kind", "width", "window"),
    [
        *((kind, width, 7) for kind in ("attention", "mlp") for width in FIRST + LATER),
        ("attention", 128, 12),
        *(("merge", width, 7) for width in (96, 256, 768)),
    ],
)
def test_bf16_builds_on_tensor_cores_without_spills(kind, width, window, capability):
    stream = torch.float32 if width in FIRST else None
    assert_fits(launches(kind, width, torch.bfloat16, window=window, stream=stream), capability)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fp16", "tf32", "fp32"])
@pytest.mark.parametrize(
    ("kind", "width", "window"), [("attention", 256, 12), ("mlp", 64, 7), ("mlp", 384, 7)]
)
def test_the_other_formats_fit_the_smallest_card(name, kind, width, window, request):
    if name == "tf32":
        matmul = torch.backends.cuda.matmul
        request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
        matmul.fp32_precision = "tf32"
    dtype = torch.float16 if name == "fp16" else torch.float32
    launched = launches(kind, width, dtype, window=window)
    assert_fits(launched, 89, tensor_cores=name != "fp32", spills=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 90])
def test_the_largest_window_and_head_build_in_fp32(capability):
    launched = launches("attention", 64, torch.float32, window=16, depth=64, only="cublas")
    assert_fits(launched, capability, tensor_cores=False, spills=True)


@pytest.mark.sampled("attention-96-8-90")
@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("kind", "width", "window"),
    [
        ("attention", 96, 8),
        ("attention", 768, 16),
        ("mlp", 96, 8),
        ("mlp", 192, 8),
        ("merge", 384, 8),
    ],
)
def test_v2_builds_on_tensor_cores(kind, width, window, capability):
    stream = torch.float32 if width == 96 else None
    only = "on-chip" if kind == "mlp" else "triton"
    built = launches(
        kind, width, torch.bfloat16, window=window, stream=stream, only=only, version=2
    )
    assert_fits(built, capability, spills=window == 16)
