import csv
import json
import logging
import shutil
from collections import Counter

import pytest
import torch
from PIL import Image

from swinmesh import UserError
from swinmesh.configs.compose import load
from swinmesh.swin.weights.class_names import imagenet
from swinmesh.tools.cli import main
from swinmesh.tools.eval import command as evaluation
from tests.jobs import on_ranks
from tests.swin.peers import NANO, randomised, timm_swin
from tests.tools.weights_fixtures import (
    assert_timm_score,
    photos,
    result_of,
    score,
    timm_logits,
    trained_run,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained_run(tmp_path_factory.mktemp("trained"))


def foreign(path, classes):
    model = randomised(timm_swin(NANO, classes=classes))
    torch.save(model.state_dict(), path)
    return model


def folder(root):
    return "data=folder", f"data.root={root}"


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def assert_same_score(result, expected, prefix=""):
    for key in ("top1", "top5", "loss"):
        assert result[key] == pytest.approx(expected[prefix + key], abs=1e-5), key
    assert (result["count"], result["skipped"]) == (expected["count"], expected["skipped"])


def test_a_run_gets_its_own_score_again(run, tmp_path):
    assert_same_score(score(tmp_path, run), result_of(run))
    assert_same_score(score(tmp_path, run, *folder(run.parent / "photos")), result_of(run))
    assert_same_score(score(tmp_path, run, "eval.ema=true"), result_of(run), "ema_")
    assert abs(result_of(run)["ema_loss"] - result_of(run)["loss"]) > 1e-3


def test_held_out_images_are_the_runs_own(tmp_path):
    root = photos(tmp_path / "unsplit", ["ant", "bee"], each=10)
    run = trained_run(
        tmp_path, f"data.root={root}", "seed=5", "data.holdout=0.3", "ema.enabled=false"
    )
    assert_same_score(score(tmp_path / "out", run), result_of(run))
    with pytest.raises(UserError, match="no EMA weights"):
        score(tmp_path / "out", run, "eval.ema=true")


def test_no_training_image_is_ever_scored_as_held_out(tmp_path):
    root = photos(tmp_path / "unsplit", ["ant", "bee"], each=10)
    run = trained_run(tmp_path, f"data.root={root}", "seed=5", "data.holdout=0.3")
    out, export = tmp_path / "out", tmp_path / "weights.safetensors"
    assert main(["export", f"checkpoint={run}", f"out={export}"]) == 0
    assert_same_score(score(out, export, *folder(root), "eval.per_class=true"), result_of(run))

    shutil.copy(next(root.glob("bee/*")), root / "ant/new.png")
    for source in (run, export):
        result = score(out, source, *folder(root), "eval.predictions=true")
        scored = {(root / row["image"]).read_bytes() for row in table(out / "predictions.csv")}
        assert (len(scored), result["count"] + result["copies"]) == (6, 21)
    assert score(out, run, "eval.every_image=true")["count"] == 21
    assert not (out / "per_class.csv").exists()


def test_a_run_with_its_own_split_scores_all_of_a_new_folder(run, tmp_path):
    fresh = photos(tmp_path / "fresh", ["ant", "bee", "cat"], each=5, seed=9)
    assert score(tmp_path, run, *folder(fresh))["count"] == 15


@pytest.mark.parametrize(("order", "rows"), [("text", "1 10 2"), ("natural", "1 2 10")])
def test_numbered_folders_take_the_order_of_the_library_that_trained(tmp_path, order, rows):
    model, root = foreign(tmp_path / "timm.pth", 3), photos(tmp_path / "mine", rows.split())
    result = score(tmp_path, tmp_path / "timm.pth", *folder(root), f"eval.class_order={order}")
    assert_timm_score(result, model, root, rows.split(), crop_pct=0.9)
    with pytest.raises(UserError, match=rf"class_order={order} \({', '.join(rows.split())}\)"):
        score(tmp_path, tmp_path / "timm.pth", *folder(root))


def test_a_training_runs_files_are_left_alone(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run", symlinks=True)
    before = {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
    score(copy, copy, "data.crop_pct=0.5")
    assert {path: path.read_bytes() for path in before} == before
    assert result_of(copy / "eval")["preprocessing"]["crop_pct"] == 0.5


def test_every_checkpoint_goes_into_one_table(run, tmp_path):
    score(tmp_path, run, "eval.all_checkpoints=true")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged = {line["step"]: pytest.approx(line["val_loss"]) for line in lines if "top1" in line}
    rows = table(tmp_path / "checkpoints.csv")
    assert len(logged) == 2
    assert {int(row["step"]): float(row["loss"]) for row in rows} == logged


@pytest.mark.parametrize(
    ("overrides", "preprocessing", "told"),
    [
        ([], {"crop_pct": 0.9}, "data.crop_pct=0.9 data.crop_mode"),
        (
            ["data.crop_pct=1", "data.crop_mode=squash", "train.batch_size=5"],
            {"crop_pct": 1.0, "crop_mode": "squash"},
            "data.crop_mode=squash (from the command line)",
        ),
    ],
)
def test_timm_weights_score_as_in_timm(run, overrides, preprocessing, told, tmp_path, caplog):
    model, root = foreign(tmp_path / "timm.pth", 3), run.parent / "photos"
    with caplog.at_level(logging.INFO, "swinmesh"):
        result = score(tmp_path, tmp_path / "timm.pth", *folder(root), *overrides)
    assert_timm_score(result, model, root / "val", ["ant", "bee", "cat"], **preprocessing)
    assert told in caplog.text
    assert "(usual for timm weights)" in caplog.text


@pytest.mark.parametrize("kind", ["imagenet", "folder"])
def test_imagenet_weights_score_on_some_of_the_wnids(kind, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    rows = {"n01443537": 1, "n02123045": 281, "n15075141": 999}
    model = foreign(tmp_path / "timm.pth", 1000)
    photos(tmp_path / "photos" / "val", rows)
    keys = f"data={kind}", f"data.root={tmp_path}/photos", "eval.per_class=true"
    result = score(tmp_path, tmp_path / "timm.pth", *keys, "eval.confusion=true")
    classes = [next((wnid for wnid in rows if rows[wnid] == row), "") for row in range(1000)]
    assert_timm_score(result, model, tmp_path / "photos" / "val", classes, crop_pct=0.9)
    assert table(tmp_path / "per_class.csv")[1]["name"] == "tabby, tabby cat"
    assert "3 of the 1000 classes; all of them compete" in caplog.text


def test_foreign_weights_score_all_of_a_folder_that_is_not_split(tmp_path):
    model, root = foreign(tmp_path / "timm.pth", 2), photos(tmp_path / "mine", ["ant", "bee"])
    result = score(tmp_path, tmp_path / "timm.pth", *folder(root))
    assert_timm_score(result, model, root, ["ant", "bee"], crop_pct=0.9)
    assert score(tmp_path, tmp_path / "timm.pth", *folder(root), "data.holdout=0.5")["count"] == 4


def test_classes_are_matched_by_name(run, tmp_path):
    keys = *folder(tmp_path / "photos"), "eval.predictions=true"
    val = shutil.copytree(run.parent / "photos", tmp_path / "photos") / "val"
    shutil.rmtree(tmp_path / "photos" / "train")
    score(tmp_path, run, *keys)
    whole = table(tmp_path / "predictions.csv")

    (val / "ant").rename(val / "ape")
    with pytest.raises(UserError, match=r"classes that .* does not: ape.*eval.by_position"):
        score(tmp_path, run, *keys)
    assert_same_score(score(tmp_path, run, *keys, "eval.by_position=true"), result_of(run))

    shutil.rmtree(val / "ape")
    score(tmp_path, run, *keys)
    part = table(tmp_path / "predictions.csv")
    assert [(r["label"], r["predicted"]) for r in part] == [
        (r["label"], r["predicted"]) for r in whole[4:]
    ]


def test_reports_agree_with_timm_and_leave_out_a_damaged_file(tmp_path):
    classes = list("abcdefg")
    model, val = foreign(tmp_path / "timm.pth", 7), photos(tmp_path / "photos" / "val", classes)
    files = sorted(val.glob("*/*.png"))
    (val / "a" / "00.png").write_bytes(b"not an image")
    reports = [f"eval.{key}=true" for key in ("per_class", "confusion", "predictions")]
    result = score(tmp_path, tmp_path / "timm.pth", *folder(val.parent), *reports)
    assert result["skipped"] == ["val/a/00.png"]

    shares = timm_logits(model, files, crop_pct=0.9).softmax(1)
    ranked = [[classes[i] for i in row] for row in shares.argsort(1, descending=True)]
    pairs = [(file.parent.name, order[0]) for file, order in zip(files, ranked, strict=True)]
    rows = table(tmp_path / "predictions.csv")
    assert [val.parent / row["image"] for row in rows] == files
    assert [(row["label"], row["predicted"]) for row in rows] == pairs
    assert [float(row["probability"]) for row in rows] == pytest.approx(shares.amax(1), abs=1e-5)
    cells = table(tmp_path / "confusion.csv")
    assert {(c["label"], c["predicted"]): int(c["count"]) for c in cells} == Counter(pairs)
    for label, row in zip(range(7), table(tmp_path / "per_class.csv"), strict=True):
        for k in (1, 5):
            hits = sum(classes[label] in order[:k] for order in ranked[4 * label : 4 * label + 4])
            assert float(row[f"top{k}"]) == 25 * hits
    assert Image.open(tmp_path / "confusion.png").width > 500


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "does not say what to score it on"),
        (["data=synthetic", "data.synthetic_classes=3"], "has 5 classes.*the data has 3"),
        (["data=synthetic", "data.synthetic_classes=7"], "has 5 classes.*the data has 7"),
        (["data=synthetic", "model=micro"], r"but the model is micro.*Use model.width=8"),
        (["data=synthetic", "eval.all_checkpoints=true"], "to be a run directory"),
        (["ema.enabled=true"], "Use eval.ema"),
        (["model.weights=other.pth"], "Use checkpoint"),
        (["checkpoint=null"], "checkpoint is not set"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(overrides, message, tmp_path):
    foreign(tmp_path / "timm.pth", 5)
    keys = [f"checkpoint={tmp_path}/timm.pth", f"run.dir={tmp_path}/out", *overrides]
    with pytest.raises(UserError, match=message):
        evaluation.run(load(keys, command="eval"))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(3, ""), (4, "parallel.tp=2 parallel.dp_mode=fsdp parallel.stages=[batch,heads]")],
)
def test_any_layout_gives_the_same_score_and_predictions(run, ranks, layout, tmp_path):
    keys = [f"checkpoint={run}", "eval.predictions=true", "train.batch_size=8"]
    command = ["eval", f"run.dir={tmp_path}/many", *keys, *layout.split()]
    assert on_ranks(ranks, main, command) == [0] * ranks
    assert_same_score(result_of(tmp_path / "many"), result_of(run))
    score(tmp_path / "one", run, *keys[1:])
    many, one = (table(tmp_path / name / "predictions.csv") for name in ("many", "one"))
    assert [(r["image"], r["predicted"]) for r in many] == [
        (r["image"], r["predicted"]) for r in one
    ]


def test_the_test_split_is_scored_into_the_runs_folder(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO)
    test = photos(tmp_path / "photos/test", ["ant", "cat"], each=3, seed=7)
    run = trained_run(tmp_path)
    assert "add eval.split=test" in caplog.text
    before = result_of(run)
    assert main(["eval", f"checkpoint={run}/checkpoints/latest", "eval.split=test"]) == 0
    (place,) = run.glob("test-*")
    assert_same_score(result_of(place), score(tmp_path / "out", run, *folder(test)))
    assert (result_of(place)["split"], result_of(place)["count"]) == ("test", 6)
    assert result_of(run) == before


def test_a_run_that_keys_describe_is_scored_from_anywhere_and_on_other_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos/dev", ["ant", "bee", "cat"], each=2, seed=7)
    run = trained_run(tmp_path, "data.root=null", "data.train=photos/train", "data.val=photos/dev")
    monkeypatch.chdir(tmp_path / "photos")
    assert result_of(run)["count"] == 6
    assert_same_score(score(tmp_path / "out", run), result_of(run))
    assert score(tmp_path / "out", run, "data.root=val")["count"] == 12
    assert score(tmp_path / "out", run, "data.test=photos/val", "eval.split=test")["count"] == 12


@pytest.mark.parametrize("kind", ["imagenet", "folder"])
def test_restricted_classes_are_the_published_rule_of_imagenet_r(tmp_path, kind):
    rows = [3, 20, 400, 401, 650, 800, 999]
    root = photos(tmp_path / "imagenet-r", [imagenet()[row] for row in rows], each=2)
    model = foreign(weights := tmp_path / "weights.pth", 1000)
    keys = f"data={kind}", f"data.root={root}", "data.image_size=16"
    result = score(tmp_path / "out", weights, *keys)
    among = torch.nn.Sequential(model, torch.nn.Linear(1000, len(rows), bias=False))
    among[1].weight.data = torch.eye(1000)[rows]
    assert_timm_score(result, among, root, [imagenet()[row] for row in rows], crop_pct=0.9)


@pytest.mark.parametrize("kind", ["imagenet", "folder"])
def test_imagenet_v2s_folders_are_rows_of_the_head(tmp_path, caplog, kind):
    root = photos(tmp_path / "v2", rows := list(map(str, range(1000))), each=1)
    model = foreign(weights := tmp_path / "weights.pth", 1000)
    keys = f"data={kind}", f"data.root={root}", "data.image_size=16"
    assert_timm_score(score(tmp_path / "out", weights, *keys), model, root, rows, crop_pct=0.9)
    assert "class_order" not in caplog.text
