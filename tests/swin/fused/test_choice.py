"""`model.kernels=auto`, with real kernels and checks, and with times that the tests dictate."""

import logging

import pytest
import torch

from swinmesh.swin.fused import choice, verdicts
from swinmesh.swin.passes import prepare
from tests.swin.fused import interpreter
from tests.swin.fused.interpreter import DEVICE, outside, runs_kernels
from tests.swin.peers import images
from tests.swin.test_model import assert_same, masks, nano, outcome

triton = pytest.importorskip("triton")

from swinmesh.swin.fused import cuda, trial  # noqa: E402
from swinmesh.swin.fused.kernels import attention, rows  # noqa: E402

SHAPE = {"size": (4, 8), "dtype": torch.float32, "depths": (2,), "heads": (1,), "window": 2}


@outside
@pytest.mark.slow
def test_under_the_interpreter():
    assert interpreter.passed_when_interpreted(__file__) == 9


def new_process():
    choice._agreed.clear()
    verdicts._logged.clear()


@pytest.fixture
def times(monkeypatch, tmp_path, caplog):
    """The seconds that each candidate takes, and under "timed" the names of those that were."""
    caplog.set_level(logging.INFO, "swinmesh")
    monkeypatch.setenv("SWINMESH_CACHE", str(tmp_path))
    new_process()
    table = {"on-chip": 3, "triton": 2, "cublas": 1, "plain": 4, "timed": []}

    def seconds(self, backend):
        table["timed"].append(name := "plain" if backend is None else backend.name)
        return table[name]

    monkeypatch.setattr(trial._Trial, "seconds", seconds)
    return table


def chosen(batch=2, weights=torch.float32, **changes):
    """Of the attention and the MLP."""
    model = nano(**SHAPE, **changes).to(DEVICE, weights)
    plan = prepare(model, images((4, 8), batch).to(DEVICE), None, False)
    return [backend.name if backend else "plain" for backend in plan.stages[0].backends[:2]]


def assert_trains_as_plain():
    model, plain = (nano(**SHAPE, kernels=kernels).to(DEVICE) for kernels in ("auto", "plain"))
    batch, keep = images((4, 8)).to(DEVICE), masks(plain, 2)
    assert_same(outcome(model, batch, keep), outcome(plain, batch, keep), 1e-4)


def logged(caplog, level):
    return [record.getMessage() for record in caplog.records if record.levelno == level]


@runs_kernels
def test_the_fastest_is_taken_logged_once_and_remembered(times, caplog, tmp_path):
    times["on-chip"] = 0.5
    assert chosen() == chosen(3) == ["cublas", "on-chip"]
    line = "Kernels for training: stage 1 attention cublas, mlp on-chip"
    assert logged(caplog, logging.INFO).count(line) == 1
    assert not logged(caplog, logging.WARNING)

    new_process()
    times |= {"triton": 0.1, "timed": []}
    assert chosen() == ["cublas", "on-chip"]
    assert not times["timed"]

    new_process()
    for file in tmp_path.glob("kernels/*.json"):
        file.write_text(file.read_text()[:50])
    assert chosen() == ["triton", "triton"]


@runs_kernels
def test_slower_candidates_are_dropped_and_measuring_draws_nothing(times):
    times["plain"] = 0.1
    model, batch = nano(**SHAPE).to(DEVICE).eval(), images((4, 8)).to(DEVICE)
    before = torch.get_rng_state()
    with torch.inference_mode():
        plan = prepare(model, batch, None, False)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(times["timed"]) == 3 + 4
    assert not any(plan.stages[0].backends)


@runs_kernels
def test_a_wrong_kernel_is_caught_and_the_run_goes_on_without_it(times, caplog, monkeypatch):
    right = attention.table_gradient
    monkeypatch.setattr(attention, "table_gradient", lambda *args: right(*args) / 2)
    assert_trains_as_plain()
    assert chosen() == ["plain", "cublas"]
    warnings = logged(caplog, logging.WARNING)
    assert len(warnings) == 2
    assert all(
        "kernels for attention" in line and "differs from the plain" in line for line in warnings
    )


@runs_kernels
def test_a_kernel_that_gives_nan_is_caught(times, monkeypatch):
    right = rows.gelu_backward
    monkeypatch.setattr(rows, "gelu_backward", lambda *args: right(*args) * torch.nan)
    assert chosen() == ["cublas", "triton"]


@runs_kernels
def test_a_kernel_that_fails_is_dropped_and_tried_again_by_the_next_run(times, caplog, monkeypatch):
    def fails(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(rows, "gelu_backward", fails)
        assert_trains_as_plain()
        assert chosen() == ["cublas", "triton"]
    (warning,) = logged(caplog, logging.WARNING)
    assert "cublas kernels for mlp" in warning
    assert "out of memory" in warning
    new_process()
    assert chosen() == ["cublas", "cublas"]


@runs_kernels
def test_a_kernel_that_is_wrong_only_in_place_is_caught(times, monkeypatch):
    right = cuda.Cublas.forward

    def forward(self, job, weights, x, out):
        held = right(self, job, weights, x, out)
        if out is x:
            out[0, 0] += 1
        return held

    monkeypatch.setattr(cuda.Cublas, "forward", forward, raising=False)
    assert chosen() == ["triton", "triton"]


@runs_kernels
def test_a_kernel_that_is_wrong_only_with_half_precision_weights_is_caught(times, monkeypatch):
    right = cuda.Cublas.forward

    def forward(self, job, weights, x, out):
        held = right(self, job, weights, x, out)
        if weights.first.dtype == torch.float16:
            out[0, 0] += 1
        return held

    monkeypatch.setattr(cuda.Cublas, "forward", forward, raising=False)
    with torch.autocast(DEVICE.type, torch.float16):
        assert chosen() == ["cublas", "cublas"]
        assert chosen(weights=torch.float16) == ["triton", "triton"]


@runs_kernels
def test_a_trial_that_does_not_fit_leaves_the_plain_form(times, caplog, monkeypatch):
    def fails(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(trial, "_random_branch", fails)
    assert_trains_as_plain()
    assert chosen() == ["plain", "plain"]
    assert "out of memory" in logged(caplog, logging.WARNING)[0]


@runs_kernels
def test_a_compiled_block_is_chosen_by_the_sum_of_its_branches(times, monkeypatch):
    def seconds(self, backend):
        # The fused MLP loses by 1, and the fused attention gains 2.
        return 4 if backend is None else 5 if self.case.shape.kind == "mlp" else 2

    monkeypatch.setattr(trial._Trial, "seconds", seconds)
    assert chosen()[1] == "plain"
    assert "plain" not in chosen(compile=True)


def test_one_wrong_row_in_a_large_tensor_is_past_every_limit():
    right = torch.randn(100_000, 16)
    wrong = right.index_fill(0, torch.tensor([777]), 0)
    assert trial._gap(wrong, right) > 3 * max(trial.LIMITS.values())
