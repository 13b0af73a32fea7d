"""Hub names, through a local cache that each library's own writer fills."""

import json

import pytest
from huggingface_hub import constants
from safetensors.torch import save_file
from timm.models import get_pretrained_cfg

from swinmesh import UserError, create_model, load_weights
from swinmesh.swin.weights.class_names import classes_of, readable
from swinmesh.swin.weights.fidelity import check_keys
from swinmesh.swin.weights.hub import on_hub
from swinmesh.swin.weights.sources import open_weights
from tests.swin.peers import NANO, NANO_V2, assert_same_logits, hf_swin, randomised, timm_swin
from tests.tools.weights_fixtures import advised, assert_timm_score, photos, score


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder in which the hub's cache keeps the files of lab/swin."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--lab--swin", "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    return repository / "snapshots" / commit


@pytest.mark.parametrize("safe", [True, False])
def test_a_timm_repository(snapshot, safe):
    from timm.models._hub import save_for_hf

    theirs = randomised(timm_swin(NANO))
    theirs.pretrained_cfg = get_pretrained_cfg("swin_tiny_patch4_window7_224").to_dict()
    theirs.pretrained_cfg |= {"architecture": "swin_nano", "input_size": (3, 16, 16)}
    theirs.pretrained_cfg |= {"crop_pct": 0.8, "mean": (0.1, 0.2, 0.3)}
    save_for_hf(theirs, snapshot, {"label_names": list("vwxyz")}, safe_serialization=safe)

    for name in ("lab/swin", "hf-hub:lab/swin@main"):
        ours = create_model(NANO, 5)
        load_weights(ours, name)
        assert_same_logits(ours, theirs, 16)
    metadata = open_weights("lab/swin").metadata
    assert metadata.classes == tuple("vwxyz")
    assert metadata.preprocessing == {
        "image_size": (16, 16),
        "crop_pct": 0.8,
        "crop_mode": "center",
        "interpolation": "bicubic",
        "mean": [0.1, 0.2, 0.3],
        "std": [0.229, 0.224, 0.225],
    }


def test_a_transformers_repository_by_name_by_folder_and_by_file(snapshot):
    transformers = pytest.importorskip("transformers")
    labels = dict(enumerate(["tench, Tinca tinca", *(f"class {i}" for i in range(1, 1000))]))
    theirs = randomised(hf_swin(NANO, classes=1000, id2label=labels))
    theirs.save_pretrained(snapshot)
    transformers.ViTImageProcessor(size=16, resample=2).save_pretrained(snapshot)

    for source in ("lab/swin", snapshot, snapshot / "model.safetensors"):
        weights, ours = open_weights(source), create_model(NANO, 1000)
        load_weights(ours, source)
        assert_same_logits(ours, theirs, 16)
        assert weights.metadata.preprocessing == {
            "image_size": (16, 16),
            "crop_pct": 1,
            "crop_mode": "squash",
            "interpolation": "bilinear",
            "mean": [0.5] * 3,
            "std": [0.5] * 3,
        }
    names = classes_of(weights).names
    assert names[1] == "n01443537"
    assert readable([names[1], "mine"]) == ["goldfish, Carassius auratus", "mine"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "swinv2", "hidden_act": "relu"}, "hidden_act=relu"),
        ({"architecture": "resnet18"}, "a resnet18 model, not a Swin"),
        ({"model_type": "swin", "hidden_act": "relu"}, "hidden_act=relu"),
        ({"model_type": "swin", "id2label": {"first": "a"}}, "not understood"),
        ([], "no JSON object"),
        ({"model_type": "swin"}, "lab/swin is no file or folder here.*model.safetensors"),
    ],
)
def test_a_repository_that_will_not_do_is_refused(snapshot, config, message):
    (snapshot / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        open_weights("lab/swin")


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for path in ("runs/typo", "saved/model.pth", "./lab/swin", "a/b/c", "swin"):
        assert on_hub(path) is None
    assert on_hub("hf-hub:runs/typo")
    assert on_hub("timm/swin_tiny_patch4_window7_224.ms_in1k")


def test_weights_that_are_cached_without_their_config_need_keys(snapshot, tmp_path, caplog):
    theirs = randomised(timm_swin(NANO, classes=2))
    save_file(theirs.state_dict(), snapshot / "model.safetensors")
    with pytest.raises(UserError, match=r"config\.json is not, and the hub is out of") as refusal:
        check_keys(open_weights("lab/swin"), {"data.image_size"})
    keys = ["data.image_size=16", *advised(refusal, "data.")]
    check_keys(open_weights("lab/swin"), {key.partition("=")[0] for key in keys})
    root = photos(tmp_path / "photos", ["ant", "bee"])
    result = score(tmp_path / "out", "lab/swin", "data=folder", f"data.root={root}", *keys)
    assert_timm_score(result, theirs, root, ["ant", "bee"], crop_pct=0.9)
    load_weights(create_model(NANO, 3), "lab/swin", classes=list("abc"))
    assert "its mean and std are unknown" in caplog.text

    absent = snapshot.parent.parent / ".no_exist" / snapshot.name
    absent.mkdir(parents=True)
    for name in ("config.json", "preprocessor_config.json"):
        (absent / name).touch()
    assert not open_weights("lab/swin").metadata.unsettled


def test_timms_own_weights_need_no_cached_config(snapshot, tmp_path):
    name = "swinv2_base_window12to24_192to384.ms_in22k_ft_in1k"
    save_file(timm_swin(NANO_V2).state_dict(), snapshot / "model.safetensors")
    snapshot.parent.parent.rename(tmp_path / f"models--timm--{name}")
    stated = open_weights(f"timm/{name}").metadata
    assert not stated.unsettled
    assert stated.windows == {"window": 24, "pretrained": (12, 12, 12, 6)}
    assert (stated.preprocessing["image_size"], stated.preprocessing["crop_pct"]) == ((384, 384), 1)
