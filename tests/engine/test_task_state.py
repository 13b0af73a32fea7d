"""A task with state of its own resumes as if it had never stopped, or is refused."""

import numpy as np
import pytest
import torch
from torch import nn

import swinmesh
from swinmesh import UserError
from swinmesh.checkpoint_format import Checkpoint
from swinmesh.engine import Classify, Hook
from tests import jobs
from tests.sweeps import TINY


def train(folder, task, *keys, **objects):
    keys = *jobs.SMALL, *TINY, "train.max_steps=3", *keys, f"run.dir={folder}"
    swinmesh.train(*keys, task=task, **objects)
    return folder


class Bank:
    def __init__(self):
        self.means = []


class Centred(Classify):
    """With state in a number, a tensor, one of torch's modules, and an object of the user's."""

    calls = 0

    def setup(self, run):
        self.run, self.centre = run, torch.zeros(len(run.classes))
        self.norm = nn.BatchNorm1d(len(run.classes), affine=False)
        self.bank, self.constant = Bank(), [nn.Linear(2, 2).requires_grad_(False)]

    def loss(self, logits, targets, images):
        self.calls += 1
        self.norm(logits.detach())
        self.bank.means.append(logits.detach().mean())
        self.centre = 0.5 * self.centre + logits.detach().mean(0)
        shift = self.centre + self.norm.running_var * sum(self.bank.means)
        return self.calls * super().loss(logits - shift, targets, images)


class AsModule(Classify, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        self.register_buffer("scale", torch.ones(()))

    def loss(self, *batch):
        self.scale += 1
        return self.scale.item() * super().loss(*batch)


class Noisy(Classify):
    def setup(self, run):
        self.rng = np.random.default_rng(0)

    def loss(self, *batch):
        return self.rng.uniform() * super().loss(*batch)


class Saved(Noisy):
    def state_dict(self):
        return self.rng.bit_generator.state

    def load_state_dict(self, state):
        self.rng.bit_generator.state = state


class Lends(Hook):
    def on_start(self, trainer):
        trainer.train_step.task.model = trainer.model.module
        trainer.train_step.task.head = [trainer.model.module.head.weight]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "kept"),
    [(Centred, {"calls", "centre", "norm()", "bank.means"}), (AsModule, {"scale"}), (Saved, {""})],
)
def test_a_resume_repeats_the_run(tmp_path, task, kept):
    hooks = {"lends": Lends()}
    for keys in (["train.stop_at=1"], ["train.stop_at=2"], []):
        train(tmp_path / "resumed", task(), *keys, hooks=hooks)
    jobs.assert_same_run(tmp_path / "resumed", train(tmp_path / "whole", task()), 0)
    assert Checkpoint.open(tmp_path / "resumed").tensors("task")["ranks"][0].keys() == kept


@pytest.mark.slow
def test_state_that_no_checkpoint_holds_is_named_and_stops_a_resume(tmp_path, caplog):
    train(tmp_path, Noisy(), "train.stop_at=1")
    assert "The task's rng changes" in caplog.text
    with pytest.raises(UserError, match=r"could not hold the task's rng.*state_dict"):
        train(tmp_path, Noisy())


class Annealed(Classify):
    def __init__(self, rate):
        self.rate = rate

    def loss(self, *batch):
        self.rate /= 2
        return self.rate * super().loss(*batch)


@pytest.mark.slow
def test_an_argument_goes_on_from_its_state_unless_it_is_given_anew(tmp_path):
    train(tmp_path, Annealed(8), "train.stop_at=1")
    train(tmp_path, same := Annealed(8), "train.stop_at=2")
    train(tmp_path, other := Annealed(10), "run.accept=[task.rate]")
    assert (same.rate, other.rate) == (2, 5)


def _on_two_ranks(root):
    train(root / "whole", Centred())
    train(root / "resumed", Centred(), "train.stop_at=1")
    train(root / "resumed", Centred())


@pytest.mark.slow
def test_each_rank_gets_its_own_state_back(tmp_path):
    jobs.on_ranks(2, _on_two_ranks, tmp_path)
    jobs.assert_same_run(tmp_path / "resumed", tmp_path / "whole", 0)
    with pytest.raises(UserError, match="Resume on 2 ranks"):
        train(tmp_path / "resumed", Centred(), "train.max_steps=4", "run.accept=[train.max_steps]")


def test_a_parameter_of_a_task_that_is_a_module_is_refused(tmp_path):
    task = AsModule()
    task.temperature = nn.Parameter(torch.ones(()))
    with pytest.raises(UserError, match="temperature would never train"):
        train(tmp_path, task)
