"""No file that changes the model lies unread beside its weights."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from swinmesh import UserError, create_model
from swinmesh.swin.weights.class_names import classes_of
from swinmesh.swin.weights.sources import open_weights
from tests.swin.peers import NANO, assert_same_logits, hf_swin, randomised, timm_swin

transformers = pytest.importorskip("transformers")


@pytest.fixture
def theirs():
    return randomised(hf_swin(NANO, classes=3, id2label=dict(enumerate("cab"))))


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    transformers.ViTImageProcessor(size=16).save_pretrained(folder)
    return folder


def assert_whole(source, theirs):
    assert_same_logits(create_model(NANO, pretrained=source), theirs, 16)
    stated = open_weights(source).metadata
    assert (stated.classes, stated.preprocessing["mean"]) == (tuple("cab"), [0.5] * 3)


@pytest.mark.parametrize("safe", [True, False])
def test_shards_load_by_their_folder_their_index_or_any_one_of_them(theirs, safe, tmp_path):
    index = save(theirs, tmp_path, max_shard_size="15KB") / "model.safetensors.index.json"
    if not safe:
        text = index.read_text().replace("model-", "pytorch_model-").replace(".safetensors", ".bin")
        index.unlink()
        (index := tmp_path / "pytorch_model.bin.index.json").write_text(text)
        for shard in list(tmp_path.glob("*.safetensors")):
            torch.save(load_file(shard), tmp_path / f"pytorch_{shard.stem}.bin")
            shard.unlink()
    first, *_, last = sorted(tmp_path.glob("*-of-*"))
    for source in (tmp_path, index, last):
        assert_whole(source, theirs)
    first.unlink()
    with pytest.raises(UserError, match=f"shards that are missing: {first.name}"):
        open_weights(tmp_path)
    index.write_text(json.dumps({"weight_map": {"a": "../other.bin"}}))
    with pytest.raises(UserError, match="no weight_map that names files beside it"):
        open_weights(tmp_path)
    index.unlink()
    with pytest.raises(UserError, match=r"is one of \d shards, and no index"):
        open_weights(last)


def test_a_file_of_any_name_gets_the_config_beside_it_if_that_fits(theirs, tmp_path):
    file = (save(theirs, tmp_path) / "model.safetensors").rename(tmp_path / "best.safetensors")
    assert_whole(file, theirs)
    save_file(timm_swin(NANO).state_dict(), other := tmp_path / "other.safetensors")
    assert open_weights(other).metadata.preprocessing == {}

    config = {"architecture": "swin_nano", "num_classes": 5, "pretrained_cfg": {"crop_pct": 0.7}}
    for text, wanted in [
        (json.dumps(config), {"crop_pct": 0.7}),
        (json.dumps(config | {"num_classes": 9}), {}),
        (json.dumps(config | {"architecture": "swinv2_nano"}), {}),
        ("[1, 2]", {}),
    ]:
        (tmp_path / "config.json").write_text(text)
        assert open_weights(other).metadata.preprocessing == wanted

    (tmp_path / "config.json").unlink()
    for source in (file, shutil.copy(file, tmp_path / "model.safetensors")):
        assert open_weights(source).metadata.preprocessing["std"] == [0.5] * 3


def test_a_config_for_another_head_stops_scoring_but_not_fine_tuning(theirs, tmp_path):
    theirs.classifier = torch.nn.Linear(16, 2)
    save(theirs, tmp_path)
    with pytest.raises(UserError, match=r"rows 0 to 1, but its config names rows 0 to 2"):
        classes_of(open_weights(tmp_path))
    assert classes_of(open_weights(f"{tmp_path}#classes=none")).names == ("0", "1")
    assert create_model(NANO, 4, pretrained=tmp_path).num_classes == 4


@pytest.mark.slow
def test_an_adapter_is_refused_until_it_is_merged(theirs, tmp_path):
    peft = pytest.importorskip("peft")
    both = save(theirs, tmp_path / "both")
    options = {"modules_to_save": ["classifier"], "init_lora_weights": False}
    lora = peft.LoraConfig(r=2, target_modules=r".*\.(query|q_proj)", **options)
    tuned = peft.get_peft_model(transformers.SwinForImageClassification.from_pretrained(both), lora)
    for folder in (both, alone := tmp_path / "alone"):
        tuned.save_pretrained(folder)
    renamed = shutil.copy(alone / "adapter_model.safetensors", tmp_path / "lora.safetensors")
    files = both / "model.safetensors", alone / "adapter_model.safetensors", renamed
    for source in (both, alone, *files, tuned.state_dict()):
        with pytest.raises(UserError, match=r"adapter.*merge_and_unload"):
            open_weights(source)

    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    shutil.copy(both / "preprocessor_config.json", tmp_path / "merged")
    assert_whole(tmp_path / "merged", transformers.SwinForImageClassification.from_pretrained(both))
    for file in both.glob("adapter_*"):
        file.unlink()
    assert_whole(both, theirs)
