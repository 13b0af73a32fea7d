"""Heads and wrappers written by hand are scored as their own module scores, or refused."""

import pytest
import torch
from torch import nn

from swinmesh import UserError, create_model, load_weights
from swinmesh.swin.weights.class_names import classes_of
from swinmesh.swin.weights.create import rebuild
from swinmesh.swin.weights.sources import open_weights
from swinmesh.tools.cli import main
from tests.swin.peers import NANO, PEERS, assert_same_logits, randomised, timm_swin
from tests.swin.weights.test_load import prefixed
from tests.tools.weights_fixtures import advised, assert_timm_score, photos, score

WIDTH = 16


def backbone(naming="timm", classes=0):
    state = randomised(PEERS[naming](NANO, classes=classes or 1)).state_dict()
    return {n: t for n, t in state.items() if classes or not n.startswith(("head", "classifier"))}


def layers(name, *modules):
    module = modules[0] if len(modules) == 1 else nn.Sequential(*modules)
    return prefixed(f"{name}.", randomised(module, seed=2).state_dict())


def scored(source):
    classes_of(weights := open_weights(source))
    return rebuild(weights, NANO, (16, 16))


@pytest.mark.parametrize(
    ("naming", "prefix", "name"),
    [
        ("timm", "", "head.fc.1"),
        ("timm", "", "head"),
        ("timm", "", "classifier"),
        ("timm", "0.", "2"),
        ("timm", "model.backbone.", "model.fc"),
        ("torchvision", "", "head.1"),
        ("torchvision", "swin.", "out"),
        ("hf", "", "classifier.1"),
        ("hf", "encoder.", "linear"),
    ],
)
def test_the_only_linear_layer_is_the_head(naming, prefix, name):
    theirs = randomised(PEERS[naming](NANO))
    state = theirs.state_dict()
    usual = next(n for n in state if n.startswith(("head", "classifier"))).removesuffix("weight")
    moved = {
        f"{name}.{key.removeprefix(usual)}" if key.startswith(usual) else prefix + key: tensor
        for key, tensor in state.items()
    }
    idle = {"criterion.weight": torch.ones(5), "steps": torch.tensor(3)}
    idle["pixel_mean"] = torch.tensor([123.675, 116.28, 103.53]).view(3, 1, 1)
    assert_same_logits(scored(moved | idle), theirs, 16)


def test_a_head_in_a_state_dict_of_its_own_or_beside_an_average_is_found():
    body, head = backbone(), randomised(nn.Linear(WIDTH, 3)).state_dict()
    whole = prefixed("net.", body) | prefixed("fc.", head)
    for content in [
        {"model": body, "classifier": head},
        {"backbone": body, "head": head},
        whole | prefixed("ema.", whole),
    ]:
        assert scored(content).head.weight.equal(head["weight"])
    with pytest.raises(UserError, match=r"beside the Swin \(outer.head.fc\)"):
        scored({"model": backbone(classes=5), "head": prefixed("fc.", head)})


@pytest.mark.parametrize(
    ("own", "beside", "readings"),
    [
        (0, layers("fc", nn.Linear(WIDTH, 7), nn.ReLU(), nn.Linear(7, 3)), []),
        (0, layers("fc", nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, 3)), []),
        (0, layers("net.head.fc", nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 3)), []),
        (0, layers("net.head.fc", nn.Linear(2 * WIDTH, 3)), []),
        (5, layers("fc", nn.Linear(5, 3)), []),
        (5, layers("fc", nn.Linear(WIDTH, 3)), ["net.head.fc", "fc"]),
        (5, {"temperature": torch.tensor(2.0)}, ["net.head.fc"]),
        (5, {"mean": torch.full((3,), 0.5)}, ["net.head.fc"]),
        (5, layers("net.stem", nn.Conv2d(3, 3, 1, bias=False)), ["net.head.fc"]),
        (0, layers("arcface", nn.Linear(WIDTH, 3, bias=False)), ["arcface"]),
        (0, layers("projection", nn.Linear(WIDTH, 3)), ["projection"]),
    ],
)
def test_layers_that_may_change_the_prediction_stop_scoring_but_not_fine_tuning(
    own, beside, readings, tmp_path
):
    state = prefixed("net.", backbone(classes=own)) | beside
    torch.save(state, file := tmp_path / "my model.pth")
    with pytest.raises(UserError, match="has layers beside the Swin") as refusal:
        scored(file)
    assert str(refusal.value).count("#head=") == len(readings)
    for name in readings:
        assert f"'checkpoint={file}#head={name}'" in str(refusal.value)
        assert scored(f"{file}#head={name}").head.weight.equal(state[f"{name}.weight"])
    with pytest.raises(UserError, match="give create_model num_classes="):
        create_model(NANO, pretrained=file)

    ours = create_model(NANO, 2)
    load_weights(ours, file, classes=["a", "b"])
    assert ours.norm.weight.equal(state["net.norm.weight"])


@pytest.mark.slow
def test_the_advised_keys_score_predict_and_fine_tune(tmp_path, capsys):
    theirs, root = randomised(timm_swin(NANO, classes=2)), photos(tmp_path / "photos", "ab", 10)
    state = prefixed("net.", theirs.state_dict() | layers("head.fc", nn.Linear(WIDTH, 1000)))
    torch.save(state | prefixed("top.", theirs.head.fc.state_dict()), file := tmp_path / "w.pth")
    data = "data=folder", f"data.root={root}"
    with pytest.raises(UserError, match=r"1000 classes\) or .*top' \(2 classes") as refusal:
        score(tmp_path / "out", file, *data)
    chosen = advised(refusal, "checkpoint=")[1].partition("=")[2]
    result = score(tmp_path / "out", chosen, *data)
    assert_timm_score(result, theirs, root, ["a", "b"], crop_pct=0.9)
    assert result["checkpoint"] == chosen
    assert main(["predict", f"checkpoint={file}", f"images={root}"]) == 1
    assert "beside the Swin (top)" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"no linear layer 'fc'.*Those that do: net.head.fc, top"):
        open_weights(f"{file}#head=fc")

    keys = ["model=micro", "model.width=8", "model.depths=[2,2]", "model.heads=[2,4]"]
    keys += ["data.image_size=16", "train.batch_size=4", "train.max_steps=1"]
    assert main(["train", *keys, *data, *advised(refusal, "model."), f"run.dir={tmp_path}/r"]) == 0


def test_a_head_that_two_swins_may_share_is_not_taken(tmp_path):
    twins = prefixed("left.", backbone()) | prefixed("right.", backbone())
    torch.save(twins | layers("fc", nn.Linear(WIDTH, 3)), file := tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"#left#head=fc"):
        scored(f"{file}#left")
    assert scored(f"{file}#left#head=fc").num_classes == 3


def test_a_head_without_a_bias_loads_once_it_is_named(tmp_path):
    theirs = randomised(timm_swin(NANO))
    theirs.head.fc.bias = None
    torch.save(theirs.state_dict(), file := tmp_path / "w.pth")
    for use in (scored, lambda source: load_weights(create_model(NANO, 2), source)):
        with pytest.raises(UserError, match=r"no bias for its head.*w\.pth#head=head\.fc"):
            use(file)
    assert_same_logits(scored(f"{file}#head=head.fc"), theirs, 16)


def test_a_backbones_features_need_no_head():
    state = prefixed("encoder.", backbone()) | layers("decoder", nn.Conv2d(WIDTH, 48, 1))
    assert rebuild(open_weights(state), NANO, (16, 16)).num_classes == 0


@pytest.mark.parametrize(
    ("dropped", "added", "cause"),
    [
        ("-", {"patch_embed.proj.weight": (8, 3, 2, 4, 4)}, "no 2-D convolution"),
        ("-", {"patch_embed.proj.weight": (8, 3, 2, 4)}, "2 x 4 px are not square"),
        ("patch_embed.proj", {"patch_embed.conv1.weight": (4, 3, 3, 3)}, "convolutional stem"),
        ("patch_embed.norm", {}, "patch embedding has no norm"),
        ("qkv.bias", {}, "no qkv bias"),
    ],
)
def test_a_variant_is_refused_for_what_sets_it_apart(dropped, added, cause):
    state = {name: tensor for name, tensor in backbone().items() if dropped not in name}
    state |= {name: torch.zeros(shape) for name, shape in added.items()}
    with pytest.raises(UserError, match=cause):
        load_weights(create_model(NANO), state)
