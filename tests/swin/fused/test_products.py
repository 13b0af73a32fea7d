"""The CPU's product routines, and the choice among them."""

import copy
import ctypes
import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from swinmesh.swin.fused import product_choice, products
from swinmesh.swin.fused.product_choice import CANDIDATES
from swinmesh.swin.fused.products import MM, OneDnn, Routines, Widened
from tests import jobs
from tests.swin.fused.test_operator import in_lanes
from tests.swin.peers import images
from tests.swin.test_model import SIZES, assert_same, masks, nano, outcome

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
ROUTINES = CANDIDATES["inference"]
each_routine = pytest.mark.parametrize("routine", ROUTINES, ids=lambda routine: routine.name)


def use(monkeypatch, routine):
    monkeypatch.setattr(product_choice, "LEAST_WIDTH", 1)
    monkeypatch.setattr(product_choice, "fastest", lambda *_: routine)


def gap(ours, theirs):
    ours, theirs = (torch.cat([t.flatten().double() for t in own]) for own in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.fixture
def new_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SWINMESH_CACHE", str(tmp_path))
    product_choice.fastest.cache_clear()
    yield tmp_path
    product_choice.fastest.cache_clear()


@given(st.sampled_from(ROUTINES), *[st.integers(1, 70)] * 3, st.booleans())
def test_each_routine_gives_the_products(routine, rows, inputs, outputs, has_bias):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    x, weight, bias, d_y = (torch.randn(shape, generator=generator) for shape in shapes)
    bias, packed = bias if has_bias else None, routine.pack(weight)
    y = torch.nn.functional.linear(x, weight, bias)
    assert_same(routine.linear(x, packed, bias), y, 1e-4)
    assert_same(routine.linear_gelu(x, packed, bias), torch.nn.functional.gelu(y), 1e-4)
    assert_same(routine.linear(d_y, routine.pack(weight.t())), d_y @ weight, 1e-4)
    assert_same(routine.weight_gradient(d_y, x, weight.clone()), weight + d_y.t() @ x, 1e-4)


@pytest.mark.parametrize("inputs", [products.WIDE, products.WIDE + 8])
def test_wide_inputs_on_both_sides_of_the_convolutions_limit(inputs):
    x, weight = torch.randn(9, inputs), torch.randn(5, inputs)
    routine = products.Convolution()
    assert_same(routine.linear(x, routine.pack(weight)), x @ weight.t(), 1e-3)


@each_routine
@pytest.mark.parametrize("version", [1, 2])
def test_a_model_gives_fp64s_logits_and_gradients(routine, version, monkeypatch):
    use(monkeypatch, routine)
    for size, recompute in zip(SIZES, ("cheap", "full", "none"), strict=True):
        batch, plain = images(size, 6, torch.float64), nano(size, version=version, kernels="plain")
        model = nano(size, torch.float32, version=version, recompute=recompute)
        with in_lanes(2):
            found = outcome(model, batch.float(), masks(model, 6))
            with torch.inference_mode():
                logits = model.eval()(batch.float())
        assert gap(found, outcome(plain, batch, masks(model, 6))) < 1e-4
        assert all(gradient.is_contiguous() for gradient in found[2:])
        assert gap([logits], [plain.eval()(batch)]) < 1e-4


@pytest.mark.parametrize("scale", [1, 300, -300])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scores_beyond_the_range_of_their_powers_give_the_softmax(scale, dtype):
    models = nano(dtype=dtype), nano(kernels="plain")
    for block in (block for model in models for block in model.blocks()):
        block.attn.table.data += scale
    batch, keep = images(16, 2, torch.float64), masks(models[0], 2)
    limit = 1e-3 if dtype == torch.float32 else 1e-11
    assert gap(outcome(models[0], batch.to(dtype), keep), outcome(models[1], batch, keep)) < limit


def test_inference_follows_writes_that_torch_cannot_see(monkeypatch):
    use(monkeypatch, ROUTINES[2])
    model, batch = nano(dtype=torch.float32).eval(), images(16, 2, torch.float32)
    weight = model.blocks()[0].mlp.fc1.weight
    view = torch.from_dlpack(weight.detach())
    pointer = ctypes.c_float.from_address(weight.data_ptr())
    with torch.no_grad():
        for write in (lambda: view[0].add_(1), lambda: setattr(pointer, "value", 9.0)):
            before = model(batch)
            write()
            assert torch.equal(model(batch), copy.deepcopy(model)(batch))
            assert not torch.equal(model(batch), before)


def test_the_fastest_routine_is_remembered_and_a_damaged_record_is_measured_again(new_cache):
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    found = product_choice.seconds("weight_gradient", torch.float32)
    assert all(0 < seconds < math.inf for seconds in found.values())
    assert (torch.get_num_threads(), torch.get_rng_state().tolist()) == (threads, state.tolist())
    assert product_choice.seconds("weight_gradient", torch.float32) == found
    (record,) = new_cache.glob("kernels/cpu-*.json")
    for seconds, wanted in [(0.5, "oneDNN"), (0.99, "mm"), (2, "mm")]:
        record.write_text(json.dumps({"seconds": {"mm": 1, "oneDNN": seconds}}))
        product_choice.fastest.cache_clear()
        assert product_choice.fastest("weight_gradient", torch.float32).name == wanted
    record.write_text("{")
    assert product_choice.seconds("weight_gradient", torch.float32).keys() == found.keys()
    assert json.loads(record.read_text())["seconds"].keys() == found.keys()


@pytest.mark.parametrize("use", CANDIDATES)
def test_a_wrong_routine_is_never_chosen_even_without_a_cache(use, new_cache, monkeypatch):
    @dataclass(frozen=True)
    class Wrong(OneDnn):
        def _product(self, x, weight, bias, then):
            return x.new_zeros(len(x), len(weight))

    (new_cache / "kernels").touch()
    monkeypatch.setitem(CANDIDATES, use, (MM, Wrong("wrong")))
    assert product_choice.fastest(use, torch.float32) is MM


def test_only_auto_times_and_a_counter_still_sees_every_product(monkeypatch):
    use(monkeypatch, ROUTINES[1])
    assert product_choice.choose(torch.float32, 96, "training", timed=True).forward is ROUTINES[1]
    assert product_choice.choose(torch.float32, 96, "training", timed=False) == Routines()
    assert product_choice.choose(torch.float64, 96, "training", timed=True) == Routines()
    assert product_choice.choose(torch.float16, 96, "training", timed=True).forward == Widened()
    counts = []
    for kernels in ("auto", "fused"):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            nano(dtype=torch.float32, kernels=kernels).eval()(images(16, 2, torch.float32))
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]


_WITH_ALL_INSTRUCTIONS = """
import torch
from tests.swin.fused.test_products import *

size = {"width": 96, "heads": (3, 6), "version": int(sys.argv[1])}
batch, plain = images(16, 4, torch.float64), nano(kernels="plain", **size)
keep, model = masks(plain, 4), nano(dtype=torch.float32, **size)
wanted = outcome(plain, batch, keep)
print(gap(outcome(model, batch.float(), keep), wanted))
rounded = outcome(plain.float(), batch.float(), keep, torch.bfloat16)
print(gap(outcome(model, batch.float(), keep, torch.bfloat16), wanted) / gap(rounded, wanted))
"""


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1", "2"])
def test_the_choices_with_all_of_this_cpus_instructions_are_right(version, new_cache):
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "ALL"}
    command = [sys.executable, "-c", _WITH_ALL_INSTRUCTIONS, version]
    output = subprocess.check_output(command, env=environment, cwd=jobs.ROOT, text=True)
    in_fp32, in_bf16_over_plain = map(float, output.split())
    assert in_fp32 < 1e-3
    assert in_bf16_over_plain < 3
    assert list(new_cache.glob("kernels/cpu-*.json"))
