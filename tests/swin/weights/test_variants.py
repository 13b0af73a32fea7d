"""V2 and V1's options, in and out of the other libraries."""

import argparse
import logging

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from swinmesh import UserError, create_model, load_weights
from swinmesh.swin.weights.key_names import KEY_NAMES, to_naming
from swinmesh.swin.weights.metadata import of_repository
from swinmesh.swin.weights.shapes import measure
from swinmesh.swin.weights.sources import open_weights
from tests.swin.peers import NANO, NANO_V2, PEERS, assert_same_logits, randomised, timm_swin
from tests.swin.weights.test_export import write

TUNED = NANO_V2.model_copy(update={"pretrained_window": (3, 2), "mlp_ratio": 2.0})


@pytest.mark.parametrize("naming", PEERS)
def test_v2_goes_out_and_comes_back(naming, tmp_path):
    ours, theirs = randomised(create_model(TUNED, 5)), PEERS[naming](TUNED)
    write(ours, tmp_path / "out.pth", naming)
    theirs.load_state_dict(torch.load(tmp_path / "out.pth"), strict=True)
    assert_same_logits(ours, theirs, 16)
    load_weights(ours, randomised(theirs, seed=1).state_dict())
    assert_same_logits(ours, theirs, 16)


@pytest.mark.parametrize(
    "settings", [TUNED, NANO.model_copy(update={"absolute_position": True})], ids=["v2", "absolute"]
)
def test_transformers_folders_carry_the_options(settings, tmp_path):
    from transformers import AutoModelForImageClassification

    pytest.importorskip("transformers", minversion="5.27")
    ours = randomised(create_model(settings, 5))
    write(ours, tmp_path / "out", "hf")
    theirs = AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    assert_same_logits(ours, theirs, 16)
    randomised(theirs, seed=1).save_pretrained(tmp_path / "theirs")
    base = NANO.model_copy(update={"version": settings.version, "window": 2})
    assert_same_logits(create_model(base, pretrained=tmp_path / "theirs"), theirs, 16)


@pytest.mark.slow
def test_v2_goes_to_onnx(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    ours = randomised(create_model(TUNED, 5, (18, 22), absolute_position=True))
    write(ours, tmp_path / "v2.onnx", "onnx")
    batch = torch.randn(1, 3, 18, 22)
    (found,) = runtime.InferenceSession(tmp_path / "v2.onnx").run(None, {"images": batch.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), ours(batch), atol=1e-4, rtol=0)


@pytest.mark.parametrize("naming", KEY_NAMES)
def test_each_naming_of_v2_is_recognised(naming):
    trained, ours = randomised(create_model(NANO_V2, 5)), create_model(NANO_V2, 5)
    held = to_naming(trained.state_dict(), NANO_V2, naming)
    load_weights(ours, {name.replace("cpb_mlp", "rpe_mlp"): t for name, t in held.items()})
    torch.testing.assert_close(ours.state_dict(), trained.state_dict(), atol=0, rtol=0)


def test_saved_coordinates_tell_both_windows(tmp_path, caplog):
    write(randomised(create_model(TUNED, 5)), tmp_path / "out.pth", "official")
    bare = torch.load(tmp_path / "out.pth")["model"]
    found = measure(open_weights(bare))
    assert (found.window, found.pretrained_window, found.native_size) == (4, (3, 2), 16)
    load_weights(create_model(TUNED, 5), bare)
    assert "window" not in caplog.text
    load_weights(create_model(TUNED, 5, pretrained_window=None), bare)
    assert "set 'model.pretrained_window=[3,2]'" in caplog.text


def test_windows_come_from_a_config_or_from_the_caller(caplog):
    state = timm_swin(NANO_V2).state_dict()
    load_weights(create_model(NANO_V2, 5), state)
    assert "model's own: model.window=4 model.pretrained_window=null" in caplog.text
    shape = NANO_V2.model_dump(include={"width", "depths", "heads"})
    with pytest.raises(UserError, match=r"does not record its windows\. Give create_model"):
        create_model("v2_micro", pretrained=state, **shape)
    assert create_model("v2_micro", 3, pretrained=state, **shape).num_classes == 3
    caplog.clear()
    assert create_model("v2_micro", pretrained=state, window=2, **shape).windows[0] == (2, 2)
    assert "windows" not in caplog.text

    v2 = {"WINDOW_SIZE": 4, "PRETRAINED_WINDOW_SIZES": [3, 2]}
    official = {"model": state, "config": {"MODEL": {"TYPE": "swinv2", "SWINV2": v2}}}
    found = measure(open_weights(official))
    assert (found.window, found.pretrained_window) == (4, (3, 2))
    arguments = argparse.Namespace(model="swinv2_tiny_window16_256.ms_in1k")
    found = measure(open_weights({"state_dict": state, "args": arguments}))
    assert (found.window, found.pretrained_window, found.native_size) == (16, None, 256)


def test_timms_names_give_its_windows():
    import timm

    for name in ["swinv2_tiny_window16_256", "swinv2_base_window12to24_192to384"]:
        with torch.device("meta"):
            stages = [stage.blocks[0].attn for stage in timm.create_model(name).layers]
        found = of_repository({"architecture": name}, {}, name).windows
        assert found["window"] == stages[0].window_size[0]
        assert list(found["pretrained"] or [0] * 4) == [s.pretrained_window_size[0] for s in stages]


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_timms_s3_is_measured(size):
    import timm

    with torch.device("meta"):
        theirs = timm.create_model(f"swin_s3_{size}_224")
    found = measure(open_weights(theirs.state_dict()))
    assert found.native_size == 224
    assert found.windows((224, 224)) == tuple(s.blocks[0].window_size for s in theirs.layers)


def test_absolute_positions_are_resized_as_the_official_repo_does(caplog):
    caplog.set_level(logging.INFO)
    trained = randomised(create_model(NANO, 5, absolute_position=True))
    held = to_naming(trained.state_dict(), trained.settings, "official")
    image = held["absolute_pos_embed"].view(1, 8, 8, 8).permute(0, 3, 1, 2)
    wanted = F.interpolate(image, (12, 10), mode="bicubic")[0].permute(1, 2, 0)
    for positions in (held["absolute_pos_embed"], image):
        ours = create_model(NANO, 5, (24, 20), absolute_position=True)
        load_weights(ours, held | {"absolute_pos_embed": positions})
        torch.testing.assert_close(ours.embed.position.data, wanted)
    assert "from 8x8 to 12x10" in caplog.text
    assert_same_logits(ours, trained, (24, 20))
    with pytest.raises(UserError, match=r"with model\.absolute_position=true"):
        load_weights(create_model(NANO, 5), held)


@pytest.mark.parametrize(
    ("changes", "format"), [({"absolute_position": True}, "timm"), ({"window": (2, 4)}, "official")]
)
def test_an_option_that_a_library_lacks_is_refused(changes, format, tmp_path):
    with pytest.raises(UserError, match=f"cannot hold .*model.{next(iter(changes))}"):
        write(create_model(NANO, 5, **changes), tmp_path / "out.pth", format)


def test_transformers_v2_fixes_its_windows_by_the_rounded_size_of_its_config(tmp_path, caplog):
    with pytest.raises(UserError, match="transformers rounds that down"):
        write(create_model(NANO_V2, 5, 18), tmp_path / "odd", "hf")
    write(create_model(NANO_V2, 5), tmp_path / "out", "hf")
    held = tmp_path / "out/model.safetensors"
    save_file(load_file(held), held)  # Without our own description.
    load_weights(create_model(NANO_V2, 5, 32), tmp_path / "out")
    assert "shifts its windows as at 16 x 16 px" in caplog.text

    file = tmp_path / "out/preprocessor_config.json"
    file.write_text(file.read_text().replace("16", "12"))
    caplog.clear()
    create_model(NANO_V2, image_size=16, pretrained=tmp_path / "out")
    assert "window" not in caplog.text
    create_model(NANO_V2, pretrained=tmp_path / "out")
    assert "set 'model.pretrained_window=[4,4]'" in caplog.text
