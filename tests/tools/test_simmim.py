"""`task=simmim`, through every command."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import swinmesh
from swinmesh.checkpoint.reader import Checkpoint
from swinmesh.configs.compose import load
from swinmesh.engine import SimMIM
from swinmesh.tools.cli import main
from tests import jobs
from tests.swin.peers import images

SHAPE = {"width": 16, "depths": (2, 2), "heads": (4, 4)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Smooth ramps, whose hidden parts follow from the rest, in two classes by their red."""
    root, rng = tmp_path_factory.mktemp("ramps"), np.random.default_rng(0)
    for n in range(120):
        corners = rng.integers(0, 60, (2, 2, 3)) + rng.integers(0, 190, 3)
        path = root / ("red" if corners[..., 0].mean() > 125 else "dull") / f"{n:03}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(corners.astype(np.uint8)).resize((16, 16), Image.BILINEAR).save(path)
    return root


def keys(root, *more):
    return ["task=simmim", "data=folder", f"data.root={root}", "train.batch_size=12", *more]


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    more = "train.max_steps=54", "train.eval_every=3", "model.drop_path=0", "task.mask_ratio=0.5"
    return jobs.train(tmp_path_factory.mktemp("run"), *keys(root, "seed=4", *more))


def shown(run):
    events = EventAccumulator(str(run / "tensorboard"), {"images": 0}).Reload()
    found = events.Images("val/pictures")
    return {e.step: np.asarray(Image.open(io.BytesIO(e.encoded_image_string))) for e in found}


def test_it_learns_and_chooses_by_its_loss(run):
    result, scores = jobs.result(run), [line["val_loss"] for line in jobs.lines(run, "val_loss")]
    assert (result["task"], result["best_metric"], result["count"]) == ("simmim", "val_loss", 12)
    assert result["best_score"] == min(scores) < 0.5  # The mean colour would give about 0.8.
    config = Checkpoint.open(run).info["config"]
    assert (config["augment"]["crop_scale"], config["augment"]["rand_ops"]) == ([0.67, 1], 0)
    assert load(["task=simmim", "augment=swin"]).augment.rand_ops == 2


def test_tensorboard_shows_the_same_masks_each_time_and_keeps_them_in_a_second_launch(run, root):
    before = shown(run)
    assert list(before) == [27, 54]
    # [rows, height, images across, (whole, seen, filled in), width, RGB]
    first, last = (grid.reshape(4, 16, 2, 3, 16, 3).astype(int) for grid in before.values())
    assert (first[:, :, :, :2] == last[:, :, :, :2]).all()
    whole, seen, filled = np.moveaxis(last, 3, 0)
    assert (whole != seen).any(-1).mean() == pytest.approx(0.5, abs=0.01)
    assert np.abs(filled - whole).mean() < np.abs(seen - whole).mean() / 2
    assert main(["train", "--config-dir", str(run), "--config-name", "config"]) == 0
    assert (shown(run)[54] == before[54]).all()


def test_eval_repeats_the_loss_with_the_runs_masks_from_any_file(run, root, tmp_path):
    def loss(source, *more):
        words = f"checkpoint={source}", f"run.dir={tmp_path}/eval", "train.batch_size=5"
        return swinmesh.evaluate(*words, *more)["loss"]

    wanted = pytest.approx(jobs.result(run)["loss"], rel=1e-5)
    assert loss(run, "eval.predictions=true") == wanted
    rows = (tmp_path / "eval/predictions.csv").read_text().split()[1:]
    assert np.mean([float(row.split(",")[1]) for row in rows]) == wanted
    assert loss(run, "task=simmim") == wanted
    assert (
        loss(run, "task=simmim", "task.mask_ratio=0.9")
        == loss(run, "task.mask_ratio=0.9")
        != wanted
    )
    for format, name in ("safetensors", "m.safetensors"), ("hf", "hf"):
        words = f"checkpoint={run}", f"format={format}", f"out={tmp_path / name}"
        assert main(["export", *words, "model.window=2"]) == 0
        assert loss(tmp_path / name, "data=folder", f"data.root={root}") == wanted


def test_transformers_gets_the_decoder_and_the_others_the_backbone(run, tmp_path):
    import timm
    import transformers

    for format, name in ("hf", "hf"), ("timm", "timm.pth"):
        assert (
            main(["export", f"checkpoint={run}", f"format={format}", f"out={tmp_path / name}"]) == 0
        )
    ours = swinmesh.create_model("micro", pretrained=run, decoder="pixels", **SHAPE).eval()
    theirs = transformers.AutoModelForMaskedImageModeling.from_pretrained(tmp_path / "hf")
    backbone = timm.models.SwinTransformer(
        16, 2, num_classes=0, embed_dim=16, depths=(2, 2), num_heads=(4, 4), window_size=2
    ).eval()
    backbone.load_state_dict(torch.load(tmp_path / "timm.pth"))
    batch, hidden = images(16), torch.rand(2, 8, 8) < 0.5
    with torch.no_grad():
        wanted = theirs(batch, bool_masked_pos=hidden.flatten(1)).reconstruction
        torch.testing.assert_close(ours(batch, hidden=hidden), wanted)
        torch.testing.assert_close(ours.forward_head(ours.forward_features(batch)), backbone(batch))


@pytest.mark.parametrize(("more", "has_decoder"), [((), False), (("task.norm_window=0",), True)])
def test_transformers_gets_no_decoder_of_standardised_pixels(root, tmp_path, more, has_decoder):
    run = jobs.train(tmp_path / "run", *keys(root, "model.version=2", "train.max_steps=1", *more))
    assert main(["export", f"checkpoint={run}", "format=hf", f"out={tmp_path}/hf"]) == 0
    assert ("decoder.0.weight" in load_file(tmp_path / "hf/model.safetensors")) == has_decoder


def test_predict_draws_each_image_or_gives_its_embedding(run, root, tmp_path, capsys):
    def predict(path, *more):
        capsys.readouterr()
        words = f"checkpoint={run}", f"images={path}", f"run.dir={tmp_path}", "predict.jsonl=true"
        assert main(["predict", *words, *more]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    last = predict(root / "red")[-1]
    picture = np.asarray(Image.open(last["picture"])).astype(int)
    assert picture.shape == (16, 48, 3)
    (alone,) = predict(last["image"])
    assert np.abs(np.asarray(Image.open(alone["picture"])) - picture).max() <= 1
    (record,) = predict(last["image"], "predict.embeddings=true")
    assert (len(record["embedding"]), "picture" in record) == (32, False)
    assert main(["predict", f"checkpoint={run}", f"images={root}", "predict.heatmap=true"]) == 1


def test_fine_tuning_starts_from_it_and_scores_only_images_that_it_held_out(run, root, tmp_path):
    words = "data=folder", f"data.root={root}", f"model.weights={run}", "train.max_steps=1"
    tuned = jobs.train(tmp_path / "tuned", *words, "optim.lr=0")
    before, after = (Checkpoint.open(each).tensors("model") for each in (run, tuned))
    assert before.keys() - after.keys() == {"embed.mask_token", "decoder.weight", "decoder.bias"}
    assert all(after[name].equal(before[name]) for name in after if not name.startswith("head."))
    assert 9 <= jobs.result(tuned)["count"] == 12 - jobs.result(tuned)["copies"]


def test_images_that_pretraining_has_seen_are_scored_only_on_request(run, root, tmp_path, capsys):
    swinmesh.evaluate(f"checkpoint={run}", f"run.dir={tmp_path}/eval", "eval.predictions=true")
    rows = (tmp_path / "eval/predictions.csv").read_text().split()[1:]
    held = [row.split(",")[0].rpartition("/")[2] for row in rows]
    shutil.copytree(root, tmp_path / "seen", ignore=shutil.ignore_patterns(*held))
    words = "data=folder", f"data.root={tmp_path}/seen", f"model.weights={run}", "train.max_steps=1"
    assert "data.unseen=true" in jobs.refusal(capsys, tmp_path / "refused", *words)
    assert jobs.result(jobs.train(tmp_path / "all", *words, "data.unseen=true"))["count"] >= 10


def test_no_key_counts_images_that_an_ancestor_saw_with_labels_or_that_nothing_records(
    root, tmp_path, capsys
):
    words = "data=folder", f"data.root={root}", "train.max_steps=1"
    labelled = jobs.train(tmp_path / "labelled", *words)
    after = jobs.train(tmp_path / "after", *words, "task=simmim", f"model.weights={labelled}")
    more = f"model.weights={after}", "data.unseen=true", "data.holdout=0.5"
    assert jobs.result(jobs.train(tmp_path / "tuned", *words, *more))["count"] <= 12

    unrecorded = jobs.train(tmp_path / "kept", *words, "task=simmim", "data.copies=keep")
    refusal = jobs.refusal(capsys, tmp_path / "no", *words, f"model.weights={unrecorded}")
    assert "does not record on which images" in refusal


class Sparse(SimMIM):
    def __init__(self):
        super().__init__(mask_ratio=0.2)


def test_a_subclasses_masks_are_those_of_eval(root, tmp_path):
    run = jobs.train(tmp_path, *keys(root, f"task._target_={__name__}.Sparse", "train.max_steps=1"))
    found = swinmesh.evaluate(f"checkpoint={run}", f"run.dir={run}")
    assert found["loss"] == pytest.approx(jobs.result(run)["loss"], rel=1e-6)


def test_a_dataset_of_bare_images_and_a_module_from_python(root, tmp_path):
    bare = [Image.open(path).copy() for path in sorted(root.glob("*/*.png"))]
    model = swinmesh.create_model("micro", image_size=16, window=2, decoder="pixels", **SHAPE)
    token = model.embed.mask_token.clone()
    words = "train.max_steps=2", "train.batch_size=8", f"run.dir={tmp_path}/run"
    result = swinmesh.train(*words, train_data=bare, model=model, task=SimMIM(mask_ratio=0.25))
    assert not model.embed.mask_token.equal(token)
    assert result["count"] == 12
    model.reset_classifier(0)
    with pytest.raises(swinmesh.UserError, match='give create_model decoder="pixels"'):
        swinmesh.train(*words[:2], f"run.dir={tmp_path}/other", model=model, task=SimMIM())


class Around(torch.nn.Module):
    def __init__(self, swin):
        super().__init__()
        self.swin, swin.blocks()[0].mlp.act = swin, torch.nn.ReLU()

    def forward(self, images):
        return self.swin(images)


class Past(Around):
    def forward(self, images):
        return self.swin.decoder(self.swin.forward_features(images))


def test_a_changed_model_is_pretrained_with_masks_and_then_fine_tuned(root, tmp_path, capsys):
    change = f"model.modify._target_={__name__}.Around", "train.max_steps=2"
    run = jobs.train(tmp_path / "run", *keys(root, *change))
    words = f"checkpoint={run}", f"images={min(root.glob('red/*'))}", f"run.dir={tmp_path}/shown"
    assert main(["predict", *words]) == 0
    tuned = jobs.train(
        tmp_path / "tuned", *keys(root, *change)[1:], f"model.weights={run}", "optim.lr=0"
    )
    before, after = (Checkpoint.open(each).tensors("model") for each in (run, tuned))
    assert all(after[name].equal(before[name]) for name in after if ".head." not in name)
    past = keys(root, f"model.modify._target_={__name__}.Past")
    assert "must call the Swin itself" in jobs.refusal(capsys, tmp_path / "past", *past)


def test_tiles_without_data_count_in_no_score(tmp_path):
    tiles = list(np.random.default_rng(0).normal(size=(20, 16, 16, 5)).astype(np.float32))
    words = [*jobs.SMALL, "task=simmim", "train.max_steps=1", "train.batch_size=8"]
    result = swinmesh.train(
        *words, f"run.dir={tmp_path}", train_data=tiles[:12], val_data=tiles[12:]
    )
    with_empty = [*tiles[12:], *(tile * np.nan for tile in tiles[:3])]
    again = swinmesh.evaluate(f"checkpoint={tmp_path}", f"run.dir={tmp_path}", val_data=with_empty)
    assert (again["count"], again["loss"]) == (8, pytest.approx(result["loss"]))


def test_what_does_not_fit_is_refused(run, root, tmp_path, capsys):
    assert "task=simmim" in jobs.refusal(capsys, tmp_path, "model.decoder=pixels")
    assert "cannot be smoothed" in jobs.refusal(
        capsys, tmp_path, "task=simmim", "train.label_smoothing=0.1"
    )
    assert "no classifier" in jobs.refusal(capsys, tmp_path, "task=distill", f"task.teacher={run}")
    assert main(["eval", f"checkpoint={run}", "task=classify", f"run.dir={tmp_path}"]) == 1
    assert "trained for task=simmim" in capsys.readouterr().err


def test_plan_and_check_data_know_it(root, tmp_path, capsys):
    words = "task=simmim", "model=v2_micro", "world_size=4", "parallel.tp=2"
    assert main(["plan", *words, "parallel.stages=windows"]) == 0
    assert "decoder.weight" in capsys.readouterr().out
    assert main(["check-data", *keys(root)[:3], f"run.dir={tmp_path}"]) == 0


EXACT = "train.precision=fp64", "train.max_steps=4", "train.eval_every=0", "ema.enabled=true"


def assert_same_run(folder, reference):
    jobs.assert_same_run(folder, reference, scores=("val_loss", "ema_loss", "count"))
    assert np.abs(shown(folder)[4].astype(int) - shown(reference)[4]).max() <= 1


def test_graphs_micro_batches_and_a_resume_give_the_same_run(root, tmp_path):
    words = keys(root, *EXACT, "model.version=2", "task.norm_window=5")
    one = jobs.train(tmp_path / "one", *words, "model.kernels=plain")
    more = "train.cuda_graphs=true", "train.micro_batch_size=5", "model.kernels=fused"
    jobs.train(tmp_path / "other", *words, *more, "train.stop_at=2")
    assert_same_run(jobs.train(tmp_path / "other", *words, *more), one)
    assert "CUDA graphs: the whole step" in (tmp_path / "other/train.log").read_text()


@pytest.mark.slow
def test_every_layout_gives_the_same_run(root, tmp_path):
    sharded = "parallel.dp_mode=fsdp", "parallel.tp=2"
    layouts = {
        "ddp": ["train.cuda_graphs=true"],
        "heads": [*sharded, "parallel.stages=[heads,heads]"],
        "mixed": [*sharded, "parallel.stages=[windows,heads]"],
        "windows": ["parallel.tp=4", "parallel.stages=windows", "train.micro_batch_size=3"],
    }
    # Windows of the last stage are fewer than the ranks, and the cells do not tile the image.
    words = keys(root, *EXACT, "data.image_size=[22,17]", "model.absolute_position=true")
    one = jobs.train(tmp_path / "one", *words)
    jobs.train(tmp_path / "heads", *words, "train.stop_at=2")
    jobs.train_all({tmp_path / name: [*words, *own] for name, own in layouts.items()}, ranks=4)
    for name in layouts:
        assert_same_run(tmp_path / name, one)

    def predict(name, *more):
        where = (
            f"checkpoint={one}",
            f"images={min(root.glob('red/*'))}",
            f"run.dir={tmp_path / name}",
        )
        return ["predict", *where, *more]

    assert main(predict("alone")) == 0
    jobs.on_ranks(2, jobs.run_all, [predict("split", "parallel.tp=2", "parallel.stages=windows")])
    alone, split = (Image.open(min(tmp_path.glob(f"{n}/*.png"))) for n in ("alone", "split"))
    assert np.abs(np.asarray(alone).astype(int) - split).max() <= 1
