import json

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from swinmesh import UserError
from swinmesh.engine import Distill
from swinmesh.swin.weights.class_names import imagenet
from tests import jobs
from tests.engine.tasks.test_classify import run
from tests.tools.test_api import train


def batch(classes, size=8):
    random = torch.Generator().manual_seed(0)
    logits, scores = torch.randn(2, 6, classes, generator=random, dtype=torch.float64)
    images = torch.randn(6, 3, size, size, generator=random, dtype=torch.float64)
    return logits, scores.softmax(1), images


def linear_teacher():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(3 * 8 * 8, 5)).double()


def test_the_soft_loss_is_hintons():
    (logits, targets, images), teacher = batch(5), linear_teacher()
    (task := Distill(teacher, alpha=0.3, temperature=4)).setup(run([1] * 5))
    taught = teacher.eval()(images)
    gap = F.kl_div((logits / 4).log_softmax(1), (taught / 4).softmax(1), reduction="batchmean")
    wanted = 0.7 * F.cross_entropy(logits, targets) + 0.3 * 16 * gap
    torch.testing.assert_close(
        task.loss(logits, targets, images).mean(), wanted, rtol=0, atol=1e-12
    )
    assert teacher[2].weight.requires_grad


def test_the_hard_loss_is_deits():
    (logits, targets, images), teacher = batch(5), linear_teacher()
    (task := Distill(teacher, "hard")).setup(run([1] * 5))
    choices = teacher.eval()(images).argmax(1)
    wanted = (F.cross_entropy(logits, targets) + F.cross_entropy(logits, choices)) / 2
    torch.testing.assert_close(
        task.loss(logits, targets, images).mean(), wanted, rtol=0, atol=1e-12
    )


@pytest.fixture
def resnet(tmp_path):
    """A timm repository in a folder, with ImageNet's classes and colours of its own."""
    model = timm.create_model("test_resnet").eval()
    stated = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7]}
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    return f"local-dir:{tmp_path}", model.double()


def test_a_timm_teacher_gets_its_own_size_and_colours_and_its_rows_go_by_name(resnet):
    (name, model), rows, (logits, targets, images) = resnet, [7, 900, 3], batch(3, size=16)
    facts = run([1] * 3, [imagenet()[row] for row in rows])
    (task := Distill(name, alpha=1)).setup(facts)

    def channels(values):
        return torch.tensor(values, dtype=torch.float64).view(3, 1, 1)

    pixels = images * channels(facts.std) + channels(facts.mean)
    pixels = F.interpolate(pixels, 32, mode="bicubic", antialias=True)
    taught = model((pixels - channels([0.1, 0.2, 0.3])) / channels([0.5, 0.6, 0.7]))[:, rows]
    wanted = F.kl_div(logits.log_softmax(1), taught.softmax(1), reduction="none").sum(1)
    torch.testing.assert_close(task.loss(logits, targets, images), wanted, rtol=0, atol=1e-12)
    for classes in (["cat", "dog"], ["0", "1"]):
        with pytest.raises(UserError, match=r"knows 1000 classes.*Fine-tune the teacher"):
            task.setup(run([1, 1], classes))


def test_a_teacher_that_has_changed_is_refused_at_a_resume(tmp_path):
    keys = ["task=distill", f"task.teacher={tmp_path}/teacher"]
    train(tmp_path / "teacher", "train.stop_at=1")
    train(tmp_path / "student", *keys, "train.stop_at=1")
    train(tmp_path / "teacher", "train.stop_at=2")
    with pytest.raises(UserError, match=r"teacher's weights differ.*run.accept=\[teacher\]"):
        train(tmp_path / "student", *keys)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ([], "task.teacher is not set"),
        (["task.teacher=/no/such/run"], "/no/such/run does not exist"),
        (["task.teacher=x", "task.mode=firm"], "soft or hard"),
        (["task.teacher=x", "task.alpha=2"], "from 0 to 1"),
        (["task.teacher=x", "task.mode=hard", "task.temperature=2"], "no effect"),
        (["task.teacher=x", "task.temprature=2"], "Did you mean task.temperature?"),
        (["task=classify", "task.teacher=x"], "There is no key task.teacher"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, keys, words):
    assert words in jobs.refusal(capsys, tmp_path, "task=distill", *keys)
