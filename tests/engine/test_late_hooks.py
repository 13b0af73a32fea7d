"""`eval` never scores a model without the forward hook that changed it in its run."""

import pytest

import swinmesh
from swinmesh import UserError
from swinmesh.engine import Hook
from tests import jobs
from tests.sweeps import TINY


def doubles(model):
    model.head.register_forward_hook(lambda _, __, logits: 2 * logits)


def overwrites(model):
    def double(layer, args, logits):
        logits.mul_(2)

    model.head.register_forward_hook(double)


def doubles_the_input(model):
    model.head.register_forward_pre_hook(lambda _, args: 2 * args[0])


def looks(model):
    model.head.register_forward_pre_hook(lambda _, args: args[0])
    model.head.register_forward_hook(lambda _, __, logits: logits)
    model.norm.register_forward_hook(lambda *_: None, with_kwargs=True)


def doubles_in_training(model):
    model.head.register_forward_hook(lambda head, _, logits: 2 * logits if head.training else None)


class Registers(Hook):
    def __init__(self, register):
        self.register = register

    def on_start(self, trainer):
        self.register(trainer.model.module)


def train(folder, register, *keys):
    keys = *jobs.SMALL, *TINY, "train.max_steps=2", *keys, f"run.dir={folder}"
    return swinmesh.train(*keys, hooks={"mine": Registers(register)} if register else {})


def score(folder, **objects):
    return swinmesh.evaluate(f"checkpoint={folder}", **objects)["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("register", [doubles, overwrites, doubles_the_input])
def test_a_resume_and_eval_need_a_hook_that_changes_the_output(tmp_path, register):
    train(tmp_path, register, "train.stop_at=1")
    with pytest.raises(UserError, match=r"head was Linear.* with a hook and is stock"):
        train(tmp_path, None)
    result = train(tmp_path, register)
    with pytest.raises(UserError, match=r"head was Linear.* with a hook and is stock"):
        score(tmp_path)
    assert score(tmp_path, model=register) == pytest.approx(result["loss"])


@pytest.mark.slow
@pytest.mark.parametrize("register", [looks, doubles_in_training])
def test_a_hook_that_leaves_the_scores_alone_is_not_needed(tmp_path, register):
    result = train(tmp_path, register)
    assert score(tmp_path) == pytest.approx(result["loss"])
