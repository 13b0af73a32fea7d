"""Regression heads from elsewhere, and tasks that a user derives or writes."""

import copy
import json

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import swinmesh
from swinmesh import UserError
from swinmesh.configs.compose import load
from swinmesh.engine import Metric, Multilabel, Regress, Task
from swinmesh.run import tasks
from swinmesh.tools.cli import main
from tests import jobs

SHAPE = {"width": 16, "depths": (2, 2), "heads": (4, 4), "window": 2}
STILL = "train.batch_size=8", "train.max_steps=1", "optim.lr=0", "augment=none", "data.crop_pct=1"
IMAGES = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def dataset(label, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (16, 16, 16, 3), np.uint8)
    return [(Image.fromarray(own), label(n)) for n, own in enumerate(pixels)]


def year(n):
    return 2000.0 + n


def with_gaps(n):
    return [float(n % 2), float(n % 3 == 0) if n % 5 else np.nan]


def train(folder, task, *words, label=year, model=None):
    size = () if model else jobs.SMALL[:7]
    data = {"train_data": dataset(label), "val_data": dataset(label, 1)}
    return swinmesh.train(
        *size, *STILL, f"run.dir={folder}", *words, task=task, model=model, **data
    )


def evaluate(checkpoint, folder, task=None):
    words = f"checkpoint={checkpoint}", f"run.dir={folder}"
    return swinmesh.evaluate(*words, val_data=dataset(year, 1), task=task)


def new(classes=1, **more):
    return swinmesh.create_model("micro", classes, 16, seed=0, **SHAPE, **more).eval()


class WorstError(Regress):
    score_fields = (*Regress.score_fields, Metric("worst", minimize=True))

    def compute_scores(self, rows):
        return super().compute_scores(rows) | {"worst": abs(rows["predicted"] - rows["true"]).max()}


class Plain(Task):
    score_fields = (Metric("gap", minimize=True),)

    def loss(self, outputs, targets, images):
        return (outputs - targets).abs().mean(1)

    def compute_scores(self, rows):
        return {"gap": abs(rows["predicted"] - rows["true"]).mean()}


@pytest.fixture(scope="module")
def years(tmp_path_factory):
    """A run, and its weights as timm would save them: in years, and without a description."""
    folder = tmp_path_factory.mktemp("years")
    train(folder / "run", WorstError())
    out = folder / "export.safetensors"
    assert main(["export", f"checkpoint={folder}/run", "format=timm", f"out={out}"]) == 0
    save_file(load_file(out), folder / "bare.safetensors")
    return folder


@pytest.mark.parametrize("source", ["export.safetensors", "bare.safetensors", "hf", "state dict"])
def test_a_module_that_gives_the_datas_units_goes_on_from_them(years, tmp_path, source):
    if source == "state dict":
        model = new()
        model.load_state_dict(new(pretrained=years / "bare.safetensors").state_dict())
    elif source == "hf":
        assert main(["export", f"checkpoint={years}/run", "format=hf", f"out={tmp_path}/hf"]) == 0
        save_file(load_file(file := tmp_path / "hf/model.safetensors"), file)
        model = new(pretrained=tmp_path / "hf")
    else:
        model = new(pretrained=years / source)
    result = train(tmp_path / "run", Regress(), model=model)
    assert result["mae"] == pytest.approx(jobs.result(years / "run")["mae"], abs=1e-3)
    torch.testing.assert_close(model(IMAGES), new(pretrained=years / "run")(IMAGES))


def test_a_head_that_is_new_or_in_unknown_units_starts_at_the_mean(years, tmp_path):
    replaced = new(pretrained=years / "bare.safetensors")
    replaced.head = nn.Linear(replaced.num_features, 1)
    assert train(tmp_path / "module", Regress(), model=replaced)["mae"] < 8
    assert train(tmp_path / "file", Regress(), f"model.weights={years}/bare.safetensors")["mae"] < 8


def test_a_state_dicts_units_come_and_go_with_its_head(years):
    trained, model = new(pretrained=years / "run"), copy.deepcopy(new())
    wanted, state = trained(IMAGES), trained.state_dict()
    nn.Sequential(model).load_state_dict({f"0.{name}": t for name, t in state.items()})
    assert wanted.min() > 1990
    assert torch.equal(model(IMAGES), wanted)
    model.load_state_dict(new(pretrained=years / "bare.safetensors").state_dict())
    torch.testing.assert_close(model(IMAGES), wanted)

    other = new(3)
    other.load_state_dict({n: t for n, t in state.items() if "head." not in n}, strict=False)
    assert other(IMAGES).abs().max() < 5


class WideHead(Regress):
    def build_head(self, features, classes):
        return nn.Linear(features, 2 * classes)


class ScaledWideHead(WideHead):
    def setup(self, run):
        super().setup(run)
        means, deviations = self.output_units
        self.output_units = [*means, 0], [*deviations, 1]


class Gaussian(ScaledWideHead):
    def loss(self, outputs, targets, images):
        return (outputs[:, 0] - targets[:, 0]) ** 2 / outputs[:, 1].exp() + outputs[:, 1]

    def predicted_values(self, outputs):
        return outputs[:, :1]

    def metrics(self, outputs, targets, images):
        error = nn.functional.linear(outputs[:, :1] - targets, outputs.new_ones(1))
        return {"log_variance": outputs[:, 1], "squared": error**2}


def test_a_wider_head_is_scaled_output_by_output(tmp_path):
    result = train(tmp_path / "run", Gaussian())
    assert (result["mae"] < 8, abs(result["log_variance"]) < 2) == (True, True)
    assert result["squared"] == pytest.approx(result["rmse"] ** 2, 1e-4)
    assert result["loss"] == pytest.approx(result["rmse"] ** 2 / np.var(range(16)))
    assert evaluate(tmp_path / "run", tmp_path / "eval")["mae"] == pytest.approx(result["mae"])


class Flat(Plain):
    def predicted_values(self, outputs):
        return outputs[:, 0]


class Careless(Multilabel):
    def loss(self, logits, targets, images):
        return (logits.sigmoid() - targets).square().mean(1)


class MaskedTooLate(Regress):
    def loss(self, outputs, targets, images):
        return (outputs - targets).square().nansum(1)


@pytest.mark.parametrize(
    ("task", "label", "message"),
    [
        (WideHead(), year, "gives 2 values, and its output_units scale 1"),
        (ScaledWideHead(), year, "needs a loss of your own"),
        (Flat(), year, r"Flat.predicted_values gives \[8\]"),
        (Careless(), with_gaps, "Careless.loss .* label cells are empty"),
        (MaskedTooLate(), with_gaps, "MaskedTooLate.loss .* label cells are empty"),
    ],
)
def test_code_that_would_give_a_wrong_number_is_refused(tmp_path, task, label, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, task, label=label)


class Counting(Multilabel):
    calls = 0

    def loss(self, logits, targets, images):
        self.calls += 1
        return super().loss(logits, targets, images)

    def metrics(self, logits, targets, images):
        return {"dot": (logits @ targets.nan_to_num().T).diagonal()}


def test_a_loss_that_masks_unknown_cells_trains_and_keeps_its_state(tmp_path):
    result = train(tmp_path, task := Counting(), label=with_gaps)
    assert (task.calls, np.isfinite(result["dot"])) == (1, True)


def test_a_task_reads_only_the_weights_of_one_that_it_derives_from(years, tmp_path):
    class Child(Plain):
        pass

    class Other(Task):
        loss = Plain.loss

    gap = train(tmp_path / "own", Plain())["gap"]
    export = tmp_path / "own.safetensors"
    assert main(["export", f"checkpoint={tmp_path}/own", f"out={export}"]) == 0
    for source in tmp_path / "own", export:
        assert evaluate(source, tmp_path / "eval", Child())["gap"] == pytest.approx(gap)
        for task in Other(), WorstError():
            with pytest.raises(UserError, match=r"a task of your own \(Plain\)"):
                evaluate(source, tmp_path / "eval", task)
    with pytest.raises(UserError, match="trained for task=regress"):
        evaluate(years / "run", tmp_path / "eval", Plain())


def test_another_score_leaves_it_a_regression(years, tmp_path):
    logged = jobs.result(years / "run")
    assert evaluate(years / "run", tmp_path)["worst"] == pytest.approx(logged["worst"])
    export = years / "export.safetensors"
    assert evaluate(export, tmp_path)["mae"] == pytest.approx(logged["mae"], abs=1e-3)
    worst = evaluate(export, tmp_path, WorstError())["worst"]
    assert worst == pytest.approx(logged["worst"], abs=1e-3)
    assert main(["export", f"checkpoint={years}/run", "format=hf", f"out={tmp_path}/hf"]) == 0
    assert json.loads((tmp_path / "hf/config.json").read_text())["problem_type"] == "regression"


class Quantile(Regress):
    def __init__(self, share=0.5):
        self.share = share


def test_a_class_need_not_take_the_options_of_its_groups_file():
    words = ["task=regress", f"task._target_={__name__}.Quantile"]
    assert tasks.of_config(load([*words, "task.share=0.9"])).share == 0.9
    assert load(["optim._target_=torch.optim.SGD"]).optim.options == {}
    with pytest.raises(UserError, match=r"no key task\.huber_delta"):
        tasks.of_config(load([*words, "task.huber_delta=2"]))


class Robust(Regress):
    def __init__(self, loss="l1", huber_delta=1.0):
        super().__init__(loss, huber_delta)


def test_a_subclasses_own_default_wins_over_its_groups_file_but_not_over_a_key():
    words = ["task=regress", f"task._target_={__name__}.Robust"]
    outputs, targets = torch.tensor([[3.0]]), torch.zeros(1, 1)
    assert tasks.of_config(load(words)).loss(outputs, targets, None) == 3
    assert tasks.of_config(load([*words, "task.loss=mse"])).loss(outputs, targets, None) == 9


@pytest.mark.parametrize("off", ["task=regress", "experiment=finetune_folder"])
def test_a_mixup_key_is_not_set_in_vain(off):
    with pytest.raises(UserError, match=r"add mixup\.enabled=true"):
        load([off, "mixup.alpha=0.2"])
    assert load([off, "mixup.alpha=0.2", "mixup.enabled=true"]).mixup.enabled
    assert not load(["experiment=cifar100_tiny", "task=regress"]).mixup.enabled
