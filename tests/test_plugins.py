"""What a run records of an object that it is passed."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf
from torch import nn

from swinmesh import UserError, plugins
from swinmesh.engine import Classify, Distill
from swinmesh.settings import Plugin


class Blend(Distill):
    def __init__(self, beta, **others):
        super().__init__(**others)
        self._beta = beta

    def apply(self, model):
        return model


class Forgetful:
    def __init__(self, gamma):
        self.power = gamma


def scale(factor, model=None, kind=None):
    return lambda: factor


@pytest.mark.parametrize(
    "make",
    [
        lambda n: Blend(1, teacher="a", temperature=n),
        lambda n: Blend(n, teacher="a"),
        lambda n: Blend(1, teacher=Path(str(n))),
        lambda n: Blend(n, teacher="a").apply,
        lambda n: Classify(OmegaConf.create([1, n])),
        lambda n: Classify(np.array([1, n])),
        lambda n: partial(scale, n),
        lambda n: partial(scale, factor={"inner": {0: n}}),
        lambda n: partial(scale, kind=[nn.ReLU, nn.Tanh][n - 1]),
        scale,
    ],
)
def test_other_arguments_give_other_keys_and_the_same_ones_the_same(make):
    first, again, other = (json.dumps(plugins.describe(make(n))) for n in (1, 1, 2))
    assert first == again != other


def test_keys_that_lack_an_argument_are_not_built_again(caplog):
    for thing in (Forgetful(2), partial(scale, kind=nn.ReLU), partial(scale, 2)):
        with pytest.raises(UserError, match="stands for a Python object"):
            plugins.resolve(Plugin(**plugins.describe(thing)), "task")
    assert "Forgetful keeps no attribute named gamma" in caplog.text
