"""Feature maps, attention weights and heads, in timm's conventions."""

import pytest
import torch
from torch import nn

from swinmesh import UserError, create_model, load_weights
from swinmesh.swin.fused.blocked import Blocked
from swinmesh.swin.settings import named
from tests.swin.peers import NANO, NANO_V2, images, randomised, timm_swin, torchvision_swin
from tests.swin.test_model import assert_same

THREE = named("micro", width=8, heads=(2, 2, 4), drop_path=0)


def pair(settings=THREE, size=(32, 64), **options):
    theirs = randomised(timm_swin(settings, size)).double()
    ours = create_model(settings, 5, size, **options).double().eval()
    load_weights(ours, theirs.state_dict())
    return ours, theirs, images(size, 2, torch.float64)


@pytest.mark.parametrize("version", [1, 2])
def test_maps_and_their_gradients_match_timm_on_the_fused_path(version, monkeypatch):
    ours, theirs, batch = pair(THREE.model_copy(update={"version": version}))
    calls, stock = [], Blocked.forward
    monkeypatch.setattr(Blocked, "forward", lambda *args: calls.append(1) or stock(*args))

    def outputs(model):
        start = batch.clone().requires_grad_()
        last, maps = model.forward_intermediates(start)
        upstream = [x.detach().sin() for x in (last, *maps)]
        return last, maps, torch.autograd.grad([last, *maps], start, upstream)

    assert_same(outputs(ours), outputs(theirs), 1e-9)
    assert len(calls) == 14
    assert_same(features := ours.forward_features(batch), theirs.forward_features(batch), 1e-9)
    for pre_logits in (False, True):
        assert_same(*(m.forward_head(features, pre_logits) for m in (ours, theirs)), 1e-9)
    for options in ({"indices": 2, "norm": True}, {"indices": [1, 0]}, {"indices": (-3,)}):
        found = (
            m.forward_intermediates(batch, intermediates_only=True, **options)
            for m in (ours, theirs)
        )
        assert_same(*found, 1e-9)


def test_a_callers_gradient_is_not_overwritten():
    ours, _, batch = pair()
    (found,) = ours.forward_intermediates(batch, [0], output_fmt="NHWC", intermediates_only=True)
    found.backward(upstream := torch.ones_like(found))
    assert upstream.unique().tolist() == [1]


def test_the_size_may_change_from_call_to_call():
    theirs = randomised(torchvision_swin(THREE)).double()
    ours = create_model(THREE, features_only=True).double().eval()
    load_weights(ours, theirs.state_dict())
    for size in [(34, 50), 32, (70, 38)]:
        batch = images(size, 1, torch.float64)
        wanted = [theirs.features[:end](batch).permute(0, 3, 1, 2) for end in (2, 4, 6)]
        assert_same(ours(batch), wanted, 1e-9)


def test_a_backbone_keeps_only_what_its_maps_need():
    ours, theirs, batch = pair(features_only=True, out_indices=(0, 1))
    maps = ours(batch)
    assert_same(maps, theirs.forward_intermediates(batch, [0, 1], intermediates_only=True), 1e-9)
    assert ours.feature_info.channels() == [x.shape[1] for x in maps] == [8, 16]
    assert ours.feature_info.reduction() == [32 // x.shape[2] for x in maps] == [2, 4]
    sum(x.sum() for x in maps).backward()
    assert [name for name, weight in ours.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("kernels", ["fused", "plain"])
def test_hooks_see_tokens_in_raster_order(kernels):
    ours, theirs, batch = pair(kernels=kernels)
    seen = {ours: [], theirs: []}
    names = {"": "", ".attn.norm": ".norm1", ".attn": ".drop_path1", ".mlp.norm": ".norm2"}
    for own, other in names.items():
        for model, name in (
            (ours, f"stages.0.blocks.1{own}"),
            (theirs, f"layers.0.blocks.1{other}"),
        ):
            model.get_submodule(name).register_forward_hook(
                lambda _, __, out, model=model: seen[model].append(out.flatten(1, -2))
            )
    ours(batch), theirs(batch)
    assert len(seen[ours]) == 4
    assert_same(seen[ours], seen[theirs], 1e-9)


@pytest.mark.parametrize("settings", [NANO, NANO_V2], ids=["v1", "v2"])
def test_attention_weights_match_timms_softmax(settings):
    ours, theirs, batch = pair(settings, 16)
    wanted = []
    for block in (block for stage in theirs.layers for block in stage.blocks):
        block.attn.fused_attn = False
        block.attn.softmax.register_forward_hook(lambda _, __, out: wanted.append(out))
    theirs(batch)
    found = ours.attention_weights(batch)
    assert_same([each.weights.flatten(0, 1) for each in found], wanted, 1e-9)
    rolled = torch.arange(64).view(8, 8).roll((-2, -2), (0, 1))
    assert found[1].tokens[1].equal(rolled[:4, 4:].flatten())
    padded = ours.attention_weights(images(18, 1, torch.float64))[0].tokens
    assert sorted(padded[padded >= 0].tolist()) == list(range(81))
    assert (padded == -1).sum() == 144 - 81


def test_no_classes_give_pooled_features_and_a_head_can_be_reset():
    ours, theirs, batch = pair()
    pooled = theirs.forward_head(theirs.forward_features(batch), pre_logits=True)
    bare = create_model(THREE, 0, (32, 64)).double()
    load_weights(bare, theirs.state_dict())
    ours.reset_classifier(0)
    assert_same([ours(batch), bare(batch)], [pooled, pooled], 1e-9)
    ours.reset_classifier(7)
    assert isinstance(ours.get_classifier(), nn.Linear)
    assert (ours.num_classes, ours.num_features) == (7, 32)
    assert_same(ours(batch), pooled @ ours.head.weight.t(), 1e-9)


def test_pretrained_builds_the_model_of_the_weights():
    odd = THREE.model_copy(update={"window": (2, 8, 4), "mlp_ratio": 2.5})
    theirs = randomised(timm_swin(odd, classes=7)).double()
    ours = create_model(THREE, pretrained=theirs.state_dict()).double()
    assert (ours.settings, ours.num_classes) == (odd, 7)
    batch = images(32, 2, torch.float64)
    assert_same(ours(batch), theirs(batch), 1e-9)
    assert create_model(THREE, 3, pretrained=theirs.state_dict()).head.out_features == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_model(NANO, features_only=True, out_indices=(2,)), "has 2 stages"),
        (lambda: create_model(NANO, out_indices=(0,)), "needs features_only"),
        (lambda: create_model(NANO, pretrained=True), "names the weights"),
        (lambda: create_model(NANO).forward_intermediates(images(16), 0), "has 2 stages"),
        (lambda: create_model(NANO).forward_intermediates(images(16), output_fmt="NLC"), "NHWC"),
        (lambda: create_model(NANO).reset_classifier(-1), "0 or more"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(UserError, match=message):
        call()
