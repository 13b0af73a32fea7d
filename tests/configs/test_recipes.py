"""Every shipped config builds, and the recipes hold the published numbers."""

import functools

import pytest
import torch

from swinmesh.configs import compose, composer
from swinmesh.run import build
from swinmesh.runtime.settings import flatten
from swinmesh.runtime.world import World
from swinmesh.swin.model import Swin

GROUPS = {group: options for group, options in composer.groups().items() if "/" not in group}
SHIPPED = [f"{group}={option}" for group, options in GROUPS.items() for option in options]

PUBLISHED = {
    "data.image_size": 224,
    "data.crop_pct": 0.875,
    "train.epochs": 300,
    "train.clip_grad": 5,
    "train.label_smoothing": 0.1,
    "optim._target_": "torch.optim.AdamW",
    "optim.betas": [0.9, 0.999],
    "optim.eps": 1e-8,
    "optim.weight_decay": 0.05,
    "schedule._target_": "swinmesh.engine.schedules.Cosine",
    "schedule.warmup_epochs": 20,
    "schedule.warmup_mode": "prefix",
    "schedule.warmup_factor": 5e-7 / 5e-4,
    "schedule.end_factor": 0.01,
    "mixup.enabled": True,
    "mixup.alpha": 0.8,
    "mixup.cutmix_alpha": 1,
    "mixup.cutmix_prob": 0.5,
    "augment.crop_scale": [0.08, 1],
    "augment.flip": 0.5,
    "augment.rand_ops": 2,
    "augment.rand_magnitude": 9,
    "augment.rand_magnitude_std": 0.5,
    "augment.erase": 0.25,
    "ema.enabled": False,
}
IMAGENET = PUBLISHED | {
    "data.kind": "imagenet",
    "data.mean": [0.485, 0.456, 0.406],
    "data.std": [0.229, 0.224, 0.225],
    "train.batch_size": 1024,
    "optim.lr": 1e-3,
    "mixup.group_size": 128,
}
CIFAR = PUBLISHED | {
    "data.kind": "cifar100",
    "train.batch_size": 256,
    "optim.lr": 5e-4,
    "mixup.group_size": 32,
}
TINY, SMALL, BASE = (
    {"model.name": name, "model.drop_path": rate}
    for name, rate in (("tiny", 0.2), ("small", 0.3), ("base", 0.5))
)
RECIPES = {
    "imagenet_tiny": IMAGENET | TINY,
    "imagenet_small": IMAGENET | SMALL,
    "imagenet_base": IMAGENET | BASE | {"mixup.group_size": 64},
    "cifar100_tiny_plain": CIFAR | TINY | {"mixup.enabled": False, "train.clip_grad": 0},
    "cifar100_tiny": CIFAR | TINY,
    "cifar100_small": CIFAR | SMALL,
    "cifar100_base": CIFAR | BASE,
}


@functools.cache
def load(*overrides):
    return compose.load(overrides)


@pytest.mark.slow
@pytest.mark.parametrize("choice", SHIPPED)
def test_every_shipped_config_builds(choice):
    config = load(choice, "model.weights=null")
    layout = build.check(config, 1)
    with torch.device("meta"):
        module = Swin(config.model, config.data.size, 0 if config.model.decoder else 10, "cheap")
    # The memory is never touched, so that even the large model costs nothing.
    module.to_empty(device="cpu")
    step = build.train_step(config, module, layout, World())
    trained = [p for group in step.optimizer.param_groups for p in group["params"]]
    assert set(trained) == set(module.parameters())
    schedule = build.schedule(config, 100)
    # Only EfficientTrain++ warms up from zero.
    from_zero = choice.startswith("experiment=imagenet") and choice.endswith("_fast")
    assert (schedule(0) == 0) == from_zero
    assert 0 <= schedule(0) < schedule(1) < schedule(schedule.warmup) == config.optim.lr
    assert 0 < schedule(schedule.length - 1) < config.optim.lr


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_has_the_published_numbers(name):
    config = load(f"experiment={name}")
    found = dict(flatten(config.plain()))
    assert {key: found[key] for key in RECIPES[name]} == RECIPES[name]
    assert build.check(config, 8).dp == 8


@pytest.mark.parametrize(
    ("name", "size", "window", "drop_path", "rates"),
    [
        ("simmim_base", 192, 6, 0, {0: 4e-6, 10: 8e-4, 100: 4e-5}),
        ("simmim_base_800", 192, 6, 0, {0: 2e-6, 10: 4e-4, 699: 4e-4, 700: 4e-5, 800: 4e-5}),
        ("simmim_base_finetune", 224, 7, 0.1, {0: 1e-6, 20: 5e-3, 100: 1e-6}),
    ],
)
def test_simmims_recipes_have_the_published_numbers(name, size, window, drop_path, rates):
    config = load(f"experiment={name}", "model.weights=RUN")
    model, schedule = config.model, build.schedule(config, 1)
    assert (config.data.image_size, model.window, model.drop_path) == (size, window, drop_path)
    assert (model.name, config.train.batch_size, schedule.length) == ("base", 2048, max(rates))
    assert {epoch: schedule(epoch) for epoch in rates} == pytest.approx(rates)
    assert config.mixup.enabled == (config.optim.layer_decay == 0.9) == (model.decoder is None)


def test_only_the_published_imagenet_rate_follows_the_batch():
    def rate(name):
        return load(f"experiment={name}", "train.batch_size=128", "nproc=4").optim.lr

    assert (rate("imagenet_base"), rate("cifar100_base")) == (1.25e-4, 5e-4)


def test_the_large_batch_recipe_differs_from_the_published_one_in_batch_and_optimizer():
    lamb, published = (
        dict(flatten(load(f"experiment={name}").plain()))
        for name in ("imagenet_tiny_lamb", "imagenet_tiny")
    )
    changed = {key for key in lamb if lamb[key] != published.get(key)} - {"run.dir"}
    assert changed == {"train.batch_size", "optim._target_", "optim.lr", "optim.trust_ratio"}
    assert lamb["optim._target_"] == "swinmesh.engine.Lamb"


def test_the_command_line_wins_over_a_recipe_that_builds_on_another():
    config = load("experiment=imagenet_tiny_lamb", "model=micro", "data=digits", "optim.lr=0.5")
    assert (config.model.name, config.data.kind, config.optim.lr) == ("micro", "digits", 0.5)
