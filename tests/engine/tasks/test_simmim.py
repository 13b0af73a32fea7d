"""SimMIM's masks, loss and gradients."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from swinmesh import UserError, create_model
from swinmesh.engine import SimMIM
from swinmesh.engine.precision import Precision
from swinmesh.engine.tasks.base import Draw, Run
from swinmesh.swin.settings import Resolution, named
from swinmesh.swin.weights import simmim
from swinmesh.swin.weights.key_names import to_naming
from tests.swin.peers import NANO, NANO_V2, hf_swin, images, randomised


def ready(settings, size, no_data=False, **options):
    task, sizes = SimMIM(**options), [Resolution(size, settings)]
    task.setup(Run((), (), (), (), Precision("fp64", torch.device("cpu")), {}, sizes, no_data))
    return task


def masks(task, size, keys, seed=0, step=0):
    return task.draw_targets(None, torch.empty(len(keys), 0, *size), Draw(keys, seed, step))


def test_the_published_mask_hides_22_of_36_cells_and_each_equally_often():
    hidden = masks(ready(named("base"), (192, 192)), (192, 192), range(4000))
    cells = hidden[:, ::8, ::8]
    assert hidden.equal(cells.repeat_interleave(8, 1).repeat_interleave(8, 2))
    assert (cells.sum((1, 2)) == 22).all()
    assert (cells.mean(0) - 22 / 36).abs().max() < 0.03
    both = (cells[:, 0, 0] * cells[:, 0, 1]).mean()
    assert abs(both - 22 * 21 / (36 * 35)) < 0.03


@given(st.tuples(*[st.integers(8, 60)] * 2), st.integers(1, 4), st.integers(1, 95), st.integers(0))
def test_a_mask_depends_on_its_key_alone(size, side, percent, seed):
    rows, columns = (-(-(length // 2) // side) for length in size)
    wanted = -(-percent * rows * columns // 100)
    assume(wanted < rows * columns)
    task = ready(NANO, size, mask_ratio=percent / 100, mask_size=2 * side)
    hidden = masks(task, size, range(6), seed, 3)
    assert hidden.shape == (6, size[0] // 2, size[1] // 2)
    assert (hidden[:, ::side, ::side].sum((1, 2)) == wanted).all()
    assert hidden[[4, 1]].equal(masks(task, size, [4, 1], seed, 3))


def test_masks_change_with_the_step_and_the_seed():
    task = ready(NANO, (32, 32))
    drawn = [masks(task, (32, 32), [0, 1], *key) for key in ((0, 0), (0, 1), (1, 0))]
    assert len(torch.cat(drawn).unique(dim=0)) == 6


@pytest.mark.parametrize("kernels", ["fused", "plain"])
@pytest.mark.parametrize(
    "settings",
    [NANO.model_copy(update={"absolute_position": True, "in_chans": 5}), NANO, NANO_V2],
    ids=["positions and bands", "v1", "v2"],
)
def test_the_loss_and_every_gradient_are_transformers(settings, kernels):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    config = hf_swin(settings, 96, num_channels=settings.in_chans, encoder_stride=4).config
    theirs = randomised(transformers.AutoModelForMaskedImageModeling.from_config(config)).double()
    ours = create_model(
        settings, image_size=96, pretrained=theirs.state_dict(), decoder="pixels", kernels=kernels
    ).double()
    task = ready(settings, (96, 96), mask_size=8, norm_window=0)
    batch = torch.randn(8, settings.in_chans, 96, 96, dtype=torch.float64)
    hidden = task.draw_targets(None, batch, Draw(range(8)))

    outputs = ours.train()(batch, hidden=hidden)
    (loss := task.loss(outputs, hidden, batch).mean()).backward()
    (wanted := theirs(batch, bool_masked_pos=hidden.flatten(1).bool())).loss.backward()
    torch.testing.assert_close(outputs, wanted.reconstruction, rtol=0, atol=1e-9)
    assert abs(loss - wanted.loss) < 1e-9

    own = {name: weight.grad for name, weight in ours.named_parameters()}
    decoder = {name: own.pop(name) for name in simmim.part_of(own)}
    found = to_naming(own, settings, "hf") | simmim.for_transformers(decoder, settings.version)
    expected = {name: weight.grad for name, weight in theirs.named_parameters()}
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def test_hidden_pixels_do_not_reach_the_model():
    model, size = randomised(create_model(NANO, decoder="pixels")), (21, 18)
    task, batch = ready(NANO, size), images(size)
    hidden = task.draw_targets(None, batch, Draw(range(2)))
    pixels = F.pad(hidden.repeat_interleave(2, 1).repeat_interleave(2, 2), (0, 0, 0, 1))[:, None]
    with torch.no_grad():
        outputs = model(batch, hidden=hidden)
        assert outputs.shape == (2, 3, 20, 18)
        assert outputs.equal(model(batch + 5 * pixels, hidden=hidden))
        assert not outputs.equal(model(batch + 5 * (1 - pixels), hidden=hidden))


@pytest.mark.parametrize("no_data", [False, True])
def test_v2s_target_is_standardised_by_the_box_around_each_pixel(no_data):
    size, side = (12, 16), 5
    task = ready(NANO_V2, size, no_data, norm_window=side)
    batch, outputs = images(size, 2, torch.float64), torch.randn(2, 3, *size, dtype=torch.float64)
    batch[:, 1, 3:7, 2:9] = 0
    hidden, errors = task.draw_targets(None, batch, Draw(range(2))), [[], []]
    for image, band, y, x in np.ndindex(batch.shape):
        box = batch[image, band, max(0, y - 2) : y + 3, max(0, x - 2) : x + 3]
        box, value = box[box != 0] if no_data else box, batch[image, band, y, x]
        if hidden[image, y // 2, x // 2] and (value or not no_data):
            wanted = (value - box.mean()) / math.sqrt(box.var() + 1e-6)
            errors[image].append(abs(outputs[image, band, y, x] - wanted))
    np.testing.assert_allclose(task.loss(outputs, hidden, batch), [*map(np.mean, errors)], 1e-10)


def test_only_v2_standardises_by_default_and_over_47_pixels():
    batch = images(64, 1, torch.float64)

    def loss(settings, **options):
        task = ready(settings, (64, 64), **options)
        return task.loss(0 * batch, task.draw_targets(None, batch, Draw([0])), batch)

    assert loss(NANO_V2) == loss(NANO, norm_window=47) != loss(NANO) == loss(NANO_V2, norm_window=0)


def test_an_image_without_data_has_no_loss_and_no_gradient():
    task, batch = ready(NANO_V2, (16, 16), no_data=True), torch.zeros(1, 3, 16, 16)
    outputs = torch.ones_like(batch, requires_grad=True)
    loss = task.loss(outputs, task.draw_targets(None, batch, Draw([0])), batch)
    assert loss == 0
    assert not torch.autograd.grad(loss, outputs)[0].any()


def test_the_published_pretraining_decays_bias_tables_and_not_the_token():
    spared = create_model(NANO, decoder="pixels").no_weight_decay()
    assert {"embed.mask_token", "decoder.bias"} <= spared
    assert not any(name.endswith((".table", "decoder.weight")) for name in spared)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_ratio": 60}, "between 0 and 1"),
        ({"mask_size": 3}, "multiple of model.patch=2"),
        ({"mask_size": 16}, "would hide everything"),
        ({"norm_window": 4}, "odd"),
    ],
)
def test_keys_that_make_no_sense_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        ready(NANO, (16, 16), **options)
