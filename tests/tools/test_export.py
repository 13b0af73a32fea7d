import pytest
import torch
from safetensors.torch import load_file

from swinmesh import UserError
from swinmesh.configs.compose import load
from swinmesh.swin.weights.sources import open_weights
from swinmesh.tools import export
from tests.swin.peers import NANO, timm_swin
from tests.tools.weights_fixtures import assert_timm_score, photos, result_of, score, trained_run


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained_run(tmp_path_factory.mktemp("trained"))


def write(checkpoint, out, *overrides):
    export.run(load([f"checkpoint={checkpoint}", f"out={out}", *overrides], command="export"))


@pytest.mark.parametrize("ema", [False, True])
def test_a_plain_timm_loop_gets_the_runs_score(run, ema, tmp_path):
    write(run, tmp_path / "timm.pth", "format=timm", f"eval.ema={ema}")
    model = timm_swin(NANO, classes=3)
    model.load_state_dict(torch.load(tmp_path / "timm.pth"))
    result = result_of(run)
    if ema:
        result |= {"top1": result["ema_top1"], "loss": result["ema_loss"]}
    val, classes = run.parent / "photos" / "val", ["ant", "bee", "cat"]
    assert_timm_score(result, model, val, classes, crop_pct=0.8, mean=(0.3, 0.4, 0.5))


def test_a_chain_of_exports_keeps_the_weights_classes_and_preprocessing(run, tmp_path):
    source = run
    for format, name in [
        ("safetensors", "first.safetensors"),
        ("official", "official.pth"),
        ("torchvision", "torchvision.safetensors"),
        ("hf", "folder"),
        ("safetensors", "last.safetensors"),
    ]:
        write(source, tmp_path / name, f"format={format}")
        source = tmp_path / name
    torch.testing.assert_close(
        load_file(source), load_file(tmp_path / "first.safetensors"), atol=0, rtol=0
    )
    keys = "data=folder", f"data.root={run.parent}/photos"
    assert score(tmp_path / "out", source, *keys)["loss"] == pytest.approx(result_of(run)["loss"])


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unsplit")
    root = photos(folder / "all", ["ant", "bee"], each=10)
    keys = "seed=5", "data.holdout=0.3", "data.interpolation=bilinear"
    return trained_run(folder, f"data.root={root}", *keys), root


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("timm", "w.pth"),
        *(
            pytest.param(format, name, marks=pytest.mark.slow)
            for format in ("timm", "torchvision", "hf", "official")
            for name in ("w.pth", "w.safetensors")
            if (format, name) != ("timm", "w.pth")
        ),
        pytest.param("safetensors", "w.safetensors", marks=pytest.mark.slow),
        pytest.param("hf", "folder", marks=pytest.mark.slow),
    ],
)
def test_every_export_is_scored_on_the_images_that_its_run_held_out(
    unsplit, format, name, tmp_path
):
    run, root = unsplit
    write(run, tmp_path / name, f"format={format}")
    result = score(tmp_path / "out", tmp_path / name, "data=folder", f"data.root={root}")
    assert (result["count"], result["preprocessing"]["interpolation"]) == (6, "bilinear")
    assert result["loss"] == pytest.approx(result_of(run)["loss"], abs=1e-6)


def test_an_export_inside_a_checkpoint_keeps_its_description(run, tmp_path):
    write(run, tmp_path / "timm.pth", "format=timm")
    torch.save({"model": torch.load(tmp_path / "timm.pth"), "epoch": 1}, tmp_path / "nested.pth")
    assert open_weights(tmp_path / "nested.pth").metadata.classes == ("ant", "bee", "cat")


def test_the_source_is_never_replaced(run, tmp_path):
    write(run, tmp_path, "format=hf")
    file = tmp_path / "model.safetensors"
    before = file.read_bytes()
    for source, out, format in [
        (file, file, "timm"),
        (tmp_path, file, "timm"),
        (file, tmp_path, "hf"),
        (f"{file}#classes=none", file, "timm"),
    ]:
        with pytest.raises(UserError, match="would replace the weights"):
            write(source, out, f"format={format}")
    assert file.read_bytes() == before


def test_a_size_that_timm_pads_is_refused(run, tmp_path):
    with pytest.raises(UserError, match="timm pads"):
        write(run, tmp_path / "timm.pth", "format=timm", "data.image_size=20")
    with pytest.raises(UserError, match="out is not set"):
        write(run, "null")
