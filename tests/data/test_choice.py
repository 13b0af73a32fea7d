"""Which loader and which decoder a run gets, and that it records the ones it uses."""

import sys

import pytest
import torch

from swinmesh.data import loaders
from swinmesh.data.loaders import agree_on_loader, choose_loader
from swinmesh.errors import UserError
from tests.data.samples import CPU, needs_dali, settings

GPU = torch.device("cuda:0")


@pytest.fixture(autouse=True)
def untried(monkeypatch):
    monkeypatch.setattr(loaders, "_trial", loaders._Trial())


@pytest.fixture
def works(monkeypatch):
    """DALI passes its trial, which runs on the CPU instead of a GPU."""
    from swinmesh.data.dali import pipeline

    find_fault = pipeline.find_fault
    monkeypatch.setattr(pipeline, "find_fault", lambda _, hardware: find_fault(CPU, hardware))


@needs_dali
def test_auto_takes_dali_on_cuda_only(works, caplog):
    assert choose_loader("auto", GPU)[0] == "dali"
    assert choose_loader("auto", CPU)[0] == "torch"
    assert choose_loader("dali", CPU)[0] == "dali"
    assert not caplog.messages


def test_without_dali(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nvidia.dali", None)
    agree_on_loader(settings(), GPU)
    name, why = choose_loader("auto", GPU)
    assert name == "torch"
    assert "not installed" in why
    assert not caplog.messages
    with pytest.raises(UserError, match=r"pip install '\.\[dali"):
        choose_loader("dali", CPU)


@needs_dali
def test_auto_tries_dali_once_and_warns_once(monkeypatch, caplog):
    tries = []
    monkeypatch.setattr(
        "swinmesh.data.dali.pipeline.find_fault", lambda *args: tries.append(args) or "old driver"
    )
    for _ in range(2):
        agree_on_loader(settings(hardware_decoder=True), GPU)
        assert choose_loader("auto", GPU) == ("torch", "DALI cannot run: old driver")
    assert tries == [(GPU, True)]
    (warning,) = caplog.messages
    assert "old driver" in warning
    assert choose_loader("dali", GPU)[0] == "dali"


@needs_dali
@pytest.mark.parametrize("rank", [0, 1])
def test_a_fault_on_one_rank_decides_for_all(works, caplog, rank):
    agree_on_loader(settings(), GPU, rank, lambda own: [own, own, "old driver"])
    assert choose_loader("auto", GPU) == ("torch", "DALI cannot run on rank 2: old driver")
    assert len(caplog.messages) == (rank == 0)
