"""Runs on six int16 bands, through every command."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
import yaml
from PIL import Image

import swinmesh
from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.tools.cli import main
from tests import jobs
from tests.data.samples import class_folders, write

SCALES = np.array([3000, 40, 900, 9000, 5, 20])
SHORT = "train.max_steps=2", "train.precision=fp32"


def chip(n):
    """Its class moves the last band by 40 in 20,000, which 8 bits would not show."""
    rng = np.random.default_rng(n)
    values = SCALES * rng.standard_normal((20, 24, 6)).clip(-3, 3) + [0, 500, -100, 0, 9, 20_000]
    values[..., 5] += 40 * (n % 2)
    values[: n % 7, : n % 5] = -32768
    return values.astype(np.int16)


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"planarconfig": "contig", "extratags": [(42113, "s", 0, "-32768")]}
    tifffile.imwrite(path, values, photometric="minisblack", **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("chips")
    for n in range(68):
        save(root / ("train" if n < 48 else "val") / "ab"[n % 2] / f"{n}.tif", chip(n))
    return root


@pytest.fixture(scope="module")
def keys(root):
    return "data=folder", f"data.root={root}"


@pytest.fixture(scope="module")
def run(tmp_path_factory, keys):
    learning = "train.max_steps=16", "model.drop_path=0", "mixup.enabled=false"
    return jobs.train(tmp_path_factory.mktemp("run"), *keys, *learning, "train.precision=fp32")


def config(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_a_class_that_only_the_last_band_shows_is_learnt(run):
    assert jobs.result(run)["top1"] == 100
    stored = config(run)
    assert (stored["model"]["in_chans"], stored["augment"]["rand_ops"]) == (6, 0)
    every = np.ma.masked_equal([chip(n) for n in range(48)], -32768).reshape(-1, 6)
    np.testing.assert_allclose(stored["data"]["mean"], every.mean(0), atol=0.01)
    np.testing.assert_allclose(stored["data"]["std"], every.std(0), rtol=1e-5)


def test_the_run_and_its_export_score_and_predict_as_it_was_trained(run, root, keys, tmp_path):
    export, lines = tmp_path / "w.safetensors", tmp_path / "p.jsonl"
    assert main(["export", f"checkpoint={run}", f"out={export}"]) == 0
    for words in ([f"checkpoint={run}"], [f"checkpoint={export}", *keys]):
        score = swinmesh.evaluate(*words, f"run.dir={tmp_path / 'eval'}")
        assert score["loss"] == pytest.approx(jobs.result(run)["loss"], rel=1e-5)
    words = f"images={root / 'val'}", f"out={lines}", f"run.dir={tmp_path}", "predict.heatmap=true"
    assert main(["predict", f"checkpoint={export}", *words]) == 0
    records = list(map(json.loads, lines.read_text().splitlines()))
    assert [r["top"][0]["name"] for r in records] == ["a"] * 10 + ["b"] * 10
    assert np.asarray(Image.open(records[0]["heatmap"])).shape == (16, 16, 3)


@pytest.mark.parametrize(
    ("values", "words", "message"),
    [
        (chip(0)[..., :5], [], "odd.tif has 5 integer bands, but the model takes 6"),
        (chip(0) / 1e4, [], "odd.tif has 6 float bands"),
        (chip(0), ["data.bands=[1,2]"], "takes 6 channels, and data.bands asks for 2"),
        (chip(0), ["data.mean=[1,2,3]"], "need 6 values each"),
    ],
)
def test_other_bands_get_no_prediction(run, tmp_path, capsys, values, words, message):
    save(tmp_path / "odd.tif", values)
    assert main(["predict", f"checkpoint={run}", f"images={tmp_path / 'odd.tif'}", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("model.in_chans=3", "asks for 3 channels, and the images have 6"),
        ("model.in_chans=7", "asks for 7 channels, and the images have 6"),
        ("augment=swin", "Set augment.rand_ops=0"),
        ("augment.rand_magnitude=5", "Set augment.rand_ops=0"),
        ("augment.color_jitter=0.4", "Set augment.color_jitter=0"),
        ("data.loader=dali", "Set data.loader=torch"),
        ("data.mean=[0.5,0.5,0.5]", "data.mean has 3 values, and the images have 6 integer bands"),
        ("data.bands=[1,7]", "has no band 7"),
    ],
)
def test_keys_that_do_not_suit_the_bands_are_refused(keys, tmp_path, capsys, word, message):
    assert message in jobs.refusal(capsys, tmp_path, *keys, word)


@pytest.mark.parametrize("word", ["data.bands=[2,1,3,4,5,6]", "data.read_as=rgb"])
def test_a_run_cannot_go_on_with_other_bands(run, keys, capsys, word):
    refusal = jobs.refusal(capsys, run, *keys, word)
    assert "holds another run" in refusal
    assert "run.accept" not in refusal


@pytest.mark.slow
def test_weights_give_their_mean_only_to_the_bands_that_they_had(run, root, tmp_path):
    shutil.copytree(root, fewer := tmp_path / "fewer", ignore=shutil.ignore_patterns("1?.tif"))
    words = "data=folder", f"data.root={fewer}", *SHORT

    def mean(name, *more):
        return config(jobs.train(tmp_path / name, *words, *more))["data"]["mean"]

    assert mean("same", f"model.weights={run}") == config(run)["data"]["mean"]
    turned = mean("turned", f"model.weights={run}", "data.bands=[6,5,4,3,2,1]")
    assert turned[0] == pytest.approx(20_020, abs=5)
    rgb = jobs.train(tmp_path / "rgb", *SHORT)
    assert mean("three", f"model.weights={rgb}", "data.bands=[6,5,4]") == turned[:3]
    photos = "data=folder", f"data.root={write(tmp_path / 'photos', class_folders(8))}", *SHORT
    back = jobs.train(tmp_path / "back", *photos, f"model.weights={tmp_path / 'three'}")
    assert config(back)["data"]["mean"] == config(rgb)["data"]["mean"]


def test_fine_tuning_reads_the_bands_as_the_weights_did(keys, tmp_path, capsys):
    how = {"read_as": "bands", "bands": [6, 5, 2], "nodata": 9.0, "value_range": [0.0, 20010.0]}
    words = [f"data.{key}={json.dumps(value).replace(' ', '')}" for key, value in how.items()]
    first = jobs.train(tmp_path / "first", *keys, *SHORT, *words)
    for stop in ("train.stop_at=1", "train.stop_at=null"):
        tuned = jobs.train(tmp_path / "tuned", *keys, *SHORT, f"model.weights={first}", stop)
    for key in (*how, "mean"):
        assert config(tuned)["data"][key] == config(first)["data"][key] is not None

    for n in range(30):
        save(tmp_path / "floats" / "ab"[n % 2] / f"{n}.tif", chip(n) / 1e4)
    words = "data=folder", f"data.root={tmp_path / 'floats'}", f"model.weights={first}"
    refusal = jobs.refusal(capsys, tmp_path / "other", *words)
    assert "Set data.nodata and data.value_range for their units" in refusal


def test_arrays_from_python_give_the_run_of_their_files(keys, tmp_path):
    def items(numbers):
        ordered = sorted(numbers, key=lambda n: (n % 2, f"{n}.tif"))
        return [(torch.from_numpy(chip(n)).permute(2, 0, 1), "ab"[n % 2]) for n in ordered]

    words = *jobs.arguments(tmp_path / "arrays", *SHORT)[1:], "data.nodata=-32768"
    swinmesh.train(*words, train_data=items(range(48)), val_data=items(range(48, 68)))
    jobs.assert_same_run(tmp_path / "arrays", jobs.train(tmp_path / "files", *keys, *SHORT))


def test_a_module_must_be_built_for_the_bands(keys, tmp_path):
    words = *keys, *SHORT, "train.batch_size=8", f"run.dir={tmp_path}"
    with pytest.raises(swinmesh.UserError, match=r"built for 3 channels.*create_model in_chans=6"):
        swinmesh.train(*words, model=swinmesh.create_model("micro", num_classes=2))


def test_check_data_gives_each_bands_range(keys, tmp_path, capsys):
    assert main(["check-data", *keys, "data.bands=[6,2]", f"run.dir={tmp_path}"]) == 0
    values = np.ma.masked_equal([chip(n)[..., 5] for n in range(48, 68)], -32768)
    wanted = {"band": 6, "least": values.min(), "most": values.max(), "mean": values.mean()}
    wanted |= {"std": values.std(), "missing": values.mask.mean()}
    last, second = json.loads((tmp_path / "data.json").read_text())["bands"]["val"]
    assert (last, second["band"]) == (pytest.approx(wanted), 2)
    assert str(values.max()) in "".join(capsys.readouterr())
    assert np.asarray(Image.open(tmp_path / "samples.png")).std() > 30


def test_what_missing_pixels_hold_does_not_change_a_simmim_run(root, tmp_path):
    def train(fill):
        items = [np.where((values := chip(n)) == -32768, fill, values) for n in range(40)]
        words = "task=simmim", "task.mask_size=4", f"data.nodata={fill}", *SHORT
        folder = tmp_path / str(fill)
        swinmesh.train(
            *jobs.arguments(folder, *words)[1:], train_data=items, val_data=[items[6][::-1]]
        )
        return jobs.lines(folder, "grad_norm")[-1]["grad_norm"], jobs.result(folder)["loss"]

    assert train(-32768) == train(31000)
    assert (
        main(
            [
                "check-data",
                "task=simmim",
                "data=folder",
                f"data.root={root}",
                f"run.dir={tmp_path / 'check'}",
            ]
        )
        == 0
    )


def test_a_teacher_must_take_the_same_bands(run, keys, tmp_path, capsys):
    rgb = "data.read_as=rgb", "data.bands=[6]", "data.value_range=[19900,20100]"
    refusal = jobs.refusal(capsys, tmp_path, *keys, *rgb, "task=distill", f"task.teacher={run}")
    assert "takes 6 bands at full depth, and this run has 8-bit RGB" in refusal


def test_a_run_goes_on_reading_as_it_began(tmp_path):
    items = [(Image.fromarray(chip(n)[..., 3].view(np.uint16)), n % 2) for n in range(60)]

    def train(name, *words):
        swinmesh.train(*jobs.arguments(tmp_path / name, *SHORT, *words)[1:], train_data=items)
        return tmp_path / name

    whole, old = (
        train("whole", "data.read_as=rgb"),
        train("old", "data.read_as=rgb", "train.stop_at=1"),
    )
    train("old")
    assert Checkpoint.open(old).info["config"]["model"]["in_chans"] == 3
    jobs.assert_same_run(old, whole)


@pytest.mark.slow
def test_one_run_on_any_layout_with_any_workers_and_across_a_resume(keys, tmp_path):
    words = (
        *keys,
        "train.precision=fp64",
        "train.max_steps=6",
        "augment.rot90=1",
        "augment.vflip=0.5",
    )
    words += ("curriculum.phases=[{scale:0.5},{scale:1}]",)
    mesh = "parallel.dp_mode=fsdp", "parallel.tp=2"
    alone = jobs.train(tmp_path / "alone", *words)
    runs = {
        tmp_path / "mesh": (*words, *mesh),
        tmp_path / "moved": (*words, *mesh, "train.stop_at=4"),
    }
    jobs.train_all(runs, ranks=4)
    jobs.train(tmp_path / "moved", *words, "data.workers=2")
    for folder in runs:
        jobs.assert_same_run(folder, alone)


@pytest.mark.slow
def test_a_sweep_over_seeds_finds_its_runs_again_and_pools_them(root, tmp_path):
    words = *jobs.arguments(tmp_path, *SHORT)[1:], "data=folder", f"data.root={root / 'train'}"
    command = ["sweep", *words, "data.bands=[1,6]", "seed=0,1"]
    assert main(command) == 0
    results = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/result.json")}
    stored = [config(file.parent) for file in results]
    assert [own["model"]["in_chans"] for own in stored] == [2, 2]
    assert len({own["data"]["mean"][-1] for own in stored}) == 2  # Each seed holds others out.
    assert main(command) == 0
    assert results == {file: file.stat().st_mtime_ns for file in tmp_path.glob("*/result.json")}
    assert "data.mean" not in (tmp_path / "results.csv").read_text()
