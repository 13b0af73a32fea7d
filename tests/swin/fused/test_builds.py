"""Every kernel builds for Ampere, Ada and Hopper, as the model's launches specialise it."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from tests.swin.fused.interpreter import outside

pytest.importorskip("triton")

import triton

from swinmesh.swin.fused.kernels.options import Card
from tests.swin.fused.builds import multiplies, needed, workloads

pytestmark = outside

# The widths of tiny, small, base and large at which the tiles differ. A first stage's stream is
# in fp32.
FIRST, LATER = (96, 128, 192), (256, 384, 1024)


CAPABILITIES = 80, 89, 90
CAPPED_SPILL = 128
"""The bytes that a tile may spill if its register cap is there to fit more programs."""


def spilled(built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(dump, text=True))[1])


def assert_fits(cases, capability, *, only=None, tensor_cores=True, spills=False):
    builds = needed(cases, capability, only)
    assert any(map(multiplies, builds))
    for build in builds:
        built, capped = build.compile(), (build.options["maxnreg"] or 255) < 255
        what = built.name, build.source.constants
        assert built.metadata.shared <= Card(1, capability).shared, what
        assert ("mma" in built.asm["ptx"]) == (multiplies(build) and tensor_cores), what
        assert spills or spilled(built) <= CAPPED_SPILL * capped, what


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attention", "mlp"])
def test_the_first_stage_of_tiny_builds_for_hopper(kind):
    only = "one-pass" if kind == "attention" else "on-chip"
    assert_fits(workloads(kind, 96, torch.bfloat16, stream=torch.float32), 90, only=only)


@pytest.mark.sampled("attention-384-7-89", "mlp-96-7-89", "merge-256-7-80")
@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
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
    assert_fits(workloads(kind, width, torch.bfloat16, window=window, stream=stream), capability)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["fp16", "tf32", "fp32"])
@pytest.mark.parametrize(
    ("kind", "width", "window"), [("attention", 256, 12), ("mlp", 64, 7), ("mlp", 384, 7)]
)
def test_the_other_formats_fit_the_smallest_card(name, kind, width, window, request):
    if name == "tf32":
        request.getfixturevalue("tf32")
    dtype = torch.float16 if name == "fp16" else torch.float32
    cases = workloads(kind, width, dtype, window=window)
    assert_fits(cases, 89, tensor_cores=name != "fp32", spills=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 90])
def test_the_largest_window_and_head_build_in_fp32(capability):
    cases = workloads("attention", 64, torch.float32, window=16, depth=64)
    assert_fits(cases, capability, tensor_cores=False, spills=True)


@pytest.mark.sampled("attention-96-8-90")
@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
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
    cases = workloads(kind, width, torch.bfloat16, window=window, stream=stream, version=2)
    assert_fits(cases, capability, spills=window == 16)
