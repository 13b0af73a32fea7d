"""Weights from SimMIM pre-training."""

import numpy as np
import pytest
import torch
from scipy.interpolate import RectBivariateSpline

from swinmesh import create_model
from swinmesh.swin.weights import simmim
from swinmesh.swin.weights.key_names import to_naming
from swinmesh.swin.weights.load import resize_table
from tests.swin.peers import NANO, randomised

SIX = NANO.model_copy(update={"window": 6, "native_size": 24})


def official(model):
    own = model.state_dict()
    token, weight, bias = map(own.pop, (simmim.TOKEN, simmim.WEIGHT, simmim.BIAS))
    encoder = to_naming(own, model.settings, "official") | {"mask_token": token[None, None]}
    decoder = {"decoder.0.weight": weight[..., None, None], "decoder.0.bias": bias}
    return {"model": {f"encoder.{name}": t for name, t in encoder.items()} | decoder}


def test_the_official_files_decoder_loads():
    first = randomised(create_model(SIX, decoder="pixels"))
    second = create_model(SIX, decoder="pixels", pretrained=official(first))
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_window_6_becomes_7_by_the_published_spline_and_only_for_such_weights():
    first = randomised(create_model(SIX, decoder="pixels"))
    table, wider = first.blocks()[0].attn.table.detach(), {"window": 7, "image_size": 28}
    right = np.cumsum(1.09128 ** np.arange(5))
    places, offsets = np.r_[-right[::-1], 0, right], np.arange(-6, 7)
    wanted = [
        RectBivariateSpline(places, places, head.view(11, 11))(offsets, offsets).ravel()
        for head in table.T
    ]
    tuned = create_model(SIX, 5, pretrained=official(first), **wider)
    np.testing.assert_allclose(tuned.blocks()[0].attn.table.detach().T, wanted, atol=1e-3)

    first.reset_classifier(5)
    tuned = create_model(SIX, pretrained=first.state_dict(), **wider)
    assert tuned.blocks()[0].attn.table.equal(resize_table(table, (6, 6), (7, 7)))


@pytest.mark.parametrize("new", [(1, 1), (2, 9), (4, 3), (16, 16)])
@pytest.mark.parametrize("old", [(1, 2), (4, 4), (6, 3)])
def test_any_change_of_window_keeps_the_nearest_biases(old, new):
    table = torch.randn(2 * old[0] - 1, 2 * old[1] - 1, 2, dtype=torch.float64)
    found = simmim.resize_table(table.flatten(0, 1), old, new).view(2 * new[0] - 1, -1, 2)
    for y, x in np.ndindex(*(min(2, *sides) for sides in zip(old, new, strict=True))):
        ours, theirs = found[new[0] - 1 + y, new[1] - 1 - x], table[old[0] - 1 + y, old[1] - 1 - x]
        torch.testing.assert_close(ours, theirs)
