"""Checkpoints as training scripts, pre-training methods and detectors write them."""

import collections
import datetime
import json
import logging
import types

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from swinmesh import UserError, create_model, load_weights
from swinmesh.swin import geometry
from swinmesh.swin.weights.class_names import classes_of, imagenet
from swinmesh.swin.weights.key_names import to_naming
from swinmesh.swin.weights.sources import open_weights
from swinmesh.tools.cli import main
from tests.swin.peers import NANO, randomised
from tests.swin.weights.test_load import prefixed, zeroed
from tests.tools.weights_fixtures import advised, photos, score


@pytest.fixture(scope="module")
def trained():
    return randomised(create_model(NANO, 3))


def named(model, naming="official", head=True):
    own = {n: t for n, t in model.state_dict().items() if head or not n.startswith("head.")}
    return to_naming(own, model.settings, naming)


def assert_loads(content, trained, *, head=False, **options):
    ours = create_model(NANO, 3)
    load_weights(ours, content, **options)
    differing = [n for n, t in trained.state_dict().items() if not t.equal(ours.state_dict()[n])]
    assert differing == ([] if head else ["head.weight", "head.bias"])


def test_the_swin_is_found_under_any_prefix_and_the_rest_is_named(trained, caplog):
    caplog.set_level(logging.INFO)
    body, other = named(trained, head=False), torch.zeros(2)
    detector = {
        name.replace("norm.", "norm1.") if name.startswith("norm.") else name: t
        for name, t in body.items()
    }
    for content, aside in [
        (
            prefixed("encoder.", body | {"mask_token": other}) | {"decoder.0.weight": other},
            "encoder.mask_token (1), decoder (1)",
        ),
        (
            prefixed("encoder_k.", zeroed(body)) | prefixed("encoder.", body) | {"queue1": other},
            "encoder_k (61), queue1 (1)",
        ),
        (
            prefixed("backbone.bottom_up.", detector | {"norm0.bias": other}),
            "backbone.bottom_up.norm0 (1)",
        ),
        (named(trained, "openmmlab", head=False) | {"rpn_head.conv.bias": other}, "rpn_head (1)"),
        # Its last layer is not on the pooled features.
        (named(trained, "openmmlab") | {"neck.fc.weight": torch.eye(16)}, "neck (1)"),
    ]:
        caplog.clear()
        assert_loads({"state_dict": content}, trained)
        assert f"Left aside: {aside}." in caplog.text


@pytest.mark.parametrize("naming", ["timm", "torchvision", "hf-hub", "openmmlab"])
def test_a_lightning_module_keeps_its_head(trained, naming, caplog):
    caplog.set_level(logging.INFO)
    state = prefixed("net.model.", named(trained, naming)) | {"loss.weight": torch.ones(3)}
    assert_loads({"state_dict": state, "epoch": 1}, trained, head=True)
    assert "Left aside: loss (1)." in caplog.text
    assert not open_weights(state).head_doubt
    lacking = [name for name in state if ".blocks.1." in name or ".1.1." in name][-1]
    with pytest.raises(UserError, match=f"Missing: {lacking.removeprefix('net.model.')}"):
        assert_loads({name: t for name, t in state.items() if name != lacking}, trained)


def test_two_swins_are_a_question(trained, tmp_path):
    body = named(trained, head=False)
    content = {"student": zeroed(body), "teacher": prefixed("module.backbone.", body)}
    torch.save(content, tmp_path / "dino.pth")
    with pytest.raises(
        UserError, match=r"2 Swins, under student\., teacher\.backbone\..*FILE#student"
    ):
        assert_loads(content, trained)
    assert_loads(content, trained, prefix="teacher.backbone")
    assert_loads(f"{tmp_path}/dino.pth#teacher.backbone", trained)
    with pytest.raises(UserError, match="no Swin under 'pupil'"):
        assert_loads(content, trained, prefix="pupil")


def test_what_lies_beside_a_swin_is_left_aside_and_can_be_chosen(trained, caplog):
    caplog.set_level(logging.INFO)
    body = named(trained)
    assert_loads(body | {"stats": {"mean": torch.ones(3)}}, trained, head=True)
    assert_loads(body | prefixed("ema.", zeroed(body)), trained, head=True)
    assert_loads(body | prefixed("teacher.", zeroed(body)), trained, head=True, prefix="")
    assert_loads(named(trained, "hf-hub") | {"loss_fct.weight": torch.ones(3)}, trained, head=True)
    assert_loads({"model": body, "teacher": zeroed(body)}, trained, head=True)
    assert "FILE#teacher" in caplog.text
    assert_loads({"model": zeroed(body), "teacher": body}, trained, head=True, prefix="teacher")
    with pytest.raises(UserError, match="no EMA weights"):
        assert_loads({"student": body}, trained, prefix="student", ema=True)


@pytest.mark.parametrize("indices", [(0,), (0, 1)])
def test_a_backbone_takes_a_backbones_weights(indices):
    theirs = timm.create_model(
        "swin_tiny_patch4_window7_224",
        features_only=True,
        img_size=16,
        patch_size=2,
        window_size=4,
        embed_dim=8,
        depths=(2, 2),
        num_heads=(2, 4),
        out_indices=indices,
    )
    shape = {"width": 8, "depths": (2, 2), "heads": (2, 4), "native_size": 16}
    first, second = (
        create_model("micro", features_only=True, out_indices=indices, **shape) for _ in range(2)
    )
    load_weights(first, randomised(theirs).state_dict())
    load_weights(second, prefixed("detector.body.", first.state_dict()))
    batch = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(second.eval()(batch)[-1], theirs.eval()(batch)[-1].movedim(3, 1))


def test_averaged_copies_are_taken_on_request(trained):
    body = named(trained, head=False)
    assert_loads(
        prefixed("encoder.", zeroed(body)) | prefixed("encoder_k.", body), trained, ema=True
    )
    swapped = {"meta": {}, "state_dict": body, "ema_state_dict": zeroed(body)}
    assert_loads(swapped, trained, ema=True)


@pytest.mark.parametrize("version", [1, 2])
def test_openmmlab_merges_as_unfold_does(version):
    model = randomised(create_model(NANO, 3, version=version))
    held = named(model, "openmmlab")
    merge = f"backbone.stages.{version - 1}.downsample"
    norm, weight = (
        (held[f"{merge}.norm.{leaf}"] for leaf in ("weight", "bias")),
        held[f"{merge}.reduction.weight"],
    )
    x = torch.randn(2, 8, 6, 4)
    rows = nn.Unfold(2, stride=2)(x).transpose(1, 2)
    if version == 1:
        wanted = F.layer_norm(rows, (32,), *norm) @ weight.t()
    else:
        wanted = F.layer_norm(rows @ weight.t(), (16,), *norm)

    ours = create_model(model.settings, 3)
    load_weights(ours, {"meta": {}, "state_dict": held})
    found = ours.stages[0].merge(
        x.flatten(2).transpose(1, 2), geometry.neighbours((6, 4), x.device), False
    )
    torch.testing.assert_close(found, wanted)


def test_standard_containers_are_safe(trained, tmp_path):
    extras = [
        collections.defaultdict(list, loss=[1.0]),
        collections.defaultdict(float, seen=2.0),
        collections.deque([1, 2], maxlen=5),
        collections.Counter("aab"),
        *({1}, frozenset({2}), range(3), types.SimpleNamespace(lr=0.1)),
        *(datetime.datetime(2020, 1, 2), datetime.timedelta(1)),
    ]
    torch.save({"model_state_dict": named(trained), "history": extras}, tmp_path / "w.pth")
    assert_loads(tmp_path / "w.pth", trained, head=True)


@pytest.mark.parametrize(
    "carried",
    [
        {"classes": ["cow", "ant", "bee"]},
        {"class_to_idx": {"ant": 1, "bee": 2, "cow": 0}, "classes": ["ant", "bee", "cow"]},
        {"class_map": {"ant": 1, "bee": 2, "cow": 0}, "idx_to_class": ["ant", "bee", "cow"]},
        {"class_to_idx": {"ant": 1, "bee": 2, "cow": 0}, "id2label": dict(enumerate("xyz"))},
        {"args": types.SimpleNamespace(classes=np.array(["cow", "ant", "bee"]))},
        {"classes": np.array(["cow", "ant", "bee"], object)},
        {"label2id": dict(zip(np.array(["ant", "bee", "cow"]), np.array([1, 2, 0]), strict=True))},
        {"idx_to_class": {2: "bee", 0: "cow", 1: "ant"}},
        {"meta": {"dataset_meta": {"classes": ("cow", "ant", "bee")}}},
        {
            "hyper_parameters": {"id2label": {"0": "cow", "1": "ant", "2": "bee"}},
            "labels": [1, 2, 0],
        },
    ],
)
def test_class_names_in_a_checkpoint_are_used(trained, carried, tmp_path):
    torch.save(content := {"state_dict": named(trained)} | carried, tmp_path / "w.pth")
    for source in (content, tmp_path / "w.pth"):
        found = classes_of(open_weights(source))
        assert (found.names, found.stated) == (("cow", "ant", "bee"), True)


@pytest.mark.parametrize(
    ("carried", "cause", "readings"),
    [
        ({"classes": ["b", "a"]}, "rows 0 to 2, but its classes names rows 0 to 1", ["ba2"]),
        ({"class_to_idx": {"b": 1, "a": 2, "c": 3}}, "names rows 1 to 3", ["bac"]),
        ({"args": types.SimpleNamespace(class_map="map.txt")}, "in the order of map.txt", []),
        ({"labels": list("abcd")}, "names rows 0 to 3", []),
        ({"classes": list("abc"), "labels": list("cab")}, "in classes and labels", ["abc", "cab"]),
        ({"classes": list("abc"), "labels": list("bad")}, "in classes and labels", ["abc", "bad"]),
    ],
)
def test_class_names_in_doubt_stop_scoring_until_one_is_chosen(
    trained, carried, cause, readings, tmp_path
):
    torch.save({"state_dict": named(trained)} | carried, file := tmp_path / "w.pth")
    with pytest.raises(UserError, match=cause) as refusal:
        score(tmp_path, file)
    sources = [key.partition("=")[2] for key in advised(refusal, "checkpoint=")]
    assert ["".join(classes_of(open_weights(s)).names) for s in sources] == [*readings, "012"]
    assert_loads(file, trained, head=True, classes=list("xyz"))
    with pytest.raises(UserError, match=r"no 'names' that can name its 3 classes.*none"):
        open_weights(f"{file}#classes=names")


ROWS = {0: 359, 1: 368, 2: 460, 850: 5564, 999: 21817}
"""Some of the official repo's rows for ImageNet-1k's classes."""


@pytest.fixture(scope="module")
def head_22k():
    return randomised(create_model(NANO, 21841))


def test_a_22k_head_gives_imagenet_1k_its_rows(head_22k):
    whole, some = create_model(NANO, 1000), create_model(NANO, len(ROWS))
    load_weights(whole, named(head_22k))
    load_weights(some, named(head_22k), classes=[imagenet()[label] for label in ROWS])
    wanted = head_22k.head.weight[list(ROWS.values())]
    assert whole.head.weight[list(ROWS)].equal(wanted)
    assert some.head.weight.equal(wanted)
    rows, trap = (
        classes_of(open_weights(named(head_22k))).rows(),
        timm.data.ImageNetInfo("imagenet-22k"),
    )
    assert sum(trap.index_to_label_name(rows[wnid]) != wnid for wnid in imagenet()) == 282


def test_only_imagenet_1ks_rows_compete_on_its_images(head_22k, tmp_path):
    cut = create_model(NANO, 1000)
    load_weights(cut, named(head_22k))
    root = photos(tmp_path / "photos", [imagenet()[label] for label in ROWS], each=1)
    losses = []
    for name, model in {"22k": head_22k, "1k": cut}.items():
        torch.save(named(model), file := tmp_path / f"{name}.pth")
        losses.append(score(tmp_path / name, file, "data=folder", f"data.root={root}")["loss"])
    assert losses[0] == losses[1]


@pytest.mark.parametrize("classes", [1, 3])
def test_yes_or_no_heads_get_sigmoids(classes, tmp_path, capsys):
    model = create_model(NANO, classes)
    nn.init.zeros_(model.head.weight), nn.init.constant_(model.head.bias, -5)
    meta = {"cfg": "head=dict(type='MultiLabelLinearClsHead')"} if classes > 1 else {}
    torch.save({"meta": meta, "state_dict": named(model, "openmmlab")}, tmp_path / "w.pth")
    root = photos(tmp_path / "photos", ["a"], each=1)
    assert main(["export", f"checkpoint={tmp_path}/w.pth", f"out={tmp_path}/w.safetensors"]) == 0
    for file in ("w.pth", "w.safetensors"):
        capsys.readouterr()
        assert (
            main(
                ["predict", f"checkpoint={tmp_path / file}", f"images={root}", "predict.jsonl=true"]
            )
            == 0
        )
        top = json.loads(capsys.readouterr().out)["top"]
        assert [entry["probability"] for entry in top] == pytest.approx(
            [0.0066929] * classes, rel=1e-4
        )
    if classes == 1:
        assert (
            main(["eval", f"checkpoint={tmp_path}/w.pth", "data=folder", f"data.root={root}"]) == 1
        )
        assert "has one logit" in capsys.readouterr().err
