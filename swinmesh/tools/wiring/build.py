"""Building the parts of a training run from a config."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import ValidationError

from swinmesh.configs.compose import explain
from swinmesh.configs.schema import Config
from swinmesh.data.batches import EvalFeed, TrainFeed
from swinmesh.data.dataset import Dataset
from swinmesh.data.loading.loaders import agree_on_loader, choose_loader, uses_hardware_decoder
from swinmesh.data.settings import DataSettings
from swinmesh.engine.evaluation import shard
from swinmesh.engine.hooks.base import Hook
from swinmesh.engine.optimizers import build_optimizer, construct, freeze
from swinmesh.engine.precision import Precision
from swinmesh.engine.schedules import Schedule
from swinmesh.engine.step import TrainStep
from swinmesh.errors import UserError
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.model import ParallelModel
from swinmesh.parallel.world import World
from swinmesh.plugins import resolve
from swinmesh.settings import Plugin
from swinmesh.swin.factory import create_model
from swinmesh.swin.model import Swin
from swinmesh.swin.weights.load import load_weights
from swinmesh.swin.weights.sources import open_weights

log = logging.getLogger(__name__)

BUILT_IN_HOOKS = ("history", "console", "ema", "profile", "steps", "validation", "checkpoints")


def _instance(plugin: Plugin, section: str) -> Any:
    kind = resolve(plugin, section)
    try:
        return kind(**plugin.options)
    except ValidationError as error:
        raise UserError(explain(error, section)) from None
    except (TypeError, ValueError) as error:
        raise UserError(f"{section}._target_={plugin.target} refuses its keys: {error}") from None


def user_hooks(config: Config) -> dict[str, Hook]:
    hooks = {name: _instance(hook, f"hooks.{name}") for name, hook in config.hooks.items() if hook}
    for name, hook in hooks.items():
        if name in BUILT_IN_HOOKS:
            raise UserError(f"hooks.{name} has the name of a built-in hook. Choose another.")
        if not isinstance(hook, Hook):
            raise UserError(f"hooks.{name}._target_ must be a subclass of swinmesh.engine.Hook.")
    return hooks


def check(config: Config, ranks: int) -> Layout:
    """Make every check that needs no data and no device, and return the layout."""
    layout = Layout.choose(config.parallel, config.model, config.data.size, ranks)
    layout.shares(config.train.batch_size, 0, pairs=config.mixup.enabled)
    layout.pass_size(config.train.batch_size, config.train.micro_batch_size)
    trial = [{"params": [torch.zeros(2, 2, requires_grad=True)]}]
    construct(resolve(config.optim, "optim"), config.optim, trial)
    if not callable(_instance(config.schedule, "schedule")):
        raise UserError(
            f"schedule._target_={config.schedule.target} needs a method __call__(time, length)."
        )
    return layout


def schedule(config: Config, epoch_steps: int) -> Schedule:
    length = config.train.max_steps or config.train.epochs * epoch_steps
    decay = _instance(config.schedule, "schedule")
    return Schedule(decay, config.schedule, config.optim.lr, length, epoch_steps)


def initial_model(
    config: Config,
    classes: Sequence[str],
    *,
    with_weights: bool = True,
    held_out: str | None = None,
) -> Swin:
    """The whole model as a run starts: drawn from the seed, then loaded from `model.weights`.

    `held_out` is the digest of the validation images, if they were drawn from the training ones.
    """
    model = create_model(
        config.model,
        len(classes),
        config.data.size,
        recompute=config.train.recompute,
        seed=config.seed,
        weights=None,
    )
    if config.train.precision == "fp64":
        model.double()
    if config.model.weights and with_weights:
        weights = open_weights(config.model.weights)
        load_weights(model, weights, classes=classes)
        metadata = weights.metadata
        redrawn = held_out and metadata.held_out and metadata.held_out["digest"] != held_out
        if redrawn and set(classes) & set(metadata.classes or ()):
            log.warning(
                f"{weights.source} trained on these classes with other images held out. If it saw "
                "the ones that are held out now, the score will be too high: put unseen images "
                "in val/."
            )
        for key in ("mean", "std"):
            ours, theirs = getattr(config.data, key), metadata.preprocessing.get(key)
            if theirs and tuple(theirs) != ours:
                log.warning(
                    f"{weights.source} was trained with data.{key}={list(theirs)}, and this run "
                    f"has {list(ours)}. Set it to keep the weights' own."
                )
    freeze(model, config.optim.freeze_stages)
    return model


def compiles(config: Config, device: torch.device) -> bool:
    wanted = config.train.compile
    return device.type == "cuda" if wanted == "auto" else wanted


def arithmetic(config: Config, device: torch.device) -> dict[str, str]:
    """The choices outside the recipe that show in the numbers, with `auto` resolved.

    On several ranks the loader is known once they have opened a feed.
    """
    precision = Precision.choose(config.train.precision, device).name
    hardware = uses_hardware_decoder(config.data.for_precision(precision), device)
    return {
        "precision": precision,
        "loader": choose_loader(config.data.loader, device)[0],
        "hardware_decoder": "on" if hardware else "off",
    }


def train_step(config: Config, module: Swin, layout: Layout, world: World) -> TrainStep:
    """Shard `module` in place, and give it an optimizer."""
    precision = Precision.choose(config.train.precision, world.device)
    compiled = compiles(config, world.device)
    model = ParallelModel(module, layout, world.device, compile=compiled, half=precision.half)
    factory = resolve(config.optim, "optim")
    return TrainStep(
        model,
        build_optimizer(factory, config.optim, module, model.parameters),
        config.train,
        precision,
        layout.shares(config.train.batch_size, world.rank, pairs=config.mixup.enabled),
        config.seed,
    )


def _loader_settings(config: Config, world: World) -> DataSettings:
    """The `data` keys for a feed. Every rank calls this, since they agree on the loader here."""
    data = config.data.for_precision(Precision.choose(config.train.precision, world.device).name)
    agree_on_loader(data, world.device, world.rank, world.gather)
    return data


def train_feed(config: Config, dataset: Dataset, layout: Layout, world: World) -> TrainFeed:
    shares = layout.shares(config.train.batch_size, world.rank, pairs=config.mixup.enabled)
    return TrainFeed(
        dataset,
        _loader_settings(config, world),
        config.augment,
        config.mixup,
        batch_size=config.train.batch_size,
        share=shares[world.rank % layout.tp],
        seed=config.seed,
        label_smoothing=config.train.label_smoothing,
        device=world.device,
        dtype=Precision.choose(config.train.precision, world.device).dtype,
    )


def eval_feed(
    config: Config, dataset: Dataset, layout: Layout, world: World, limit: int | None = None
) -> EvalFeed:
    """This rank's part of the validation split, or of at most `limit` images spread over it."""
    count, batch = len(dataset.val), config.train.batch_size
    size = min(-(-batch // world.size), layout.pass_size(batch, config.train.micro_batch_size))
    return EvalFeed(
        dataset.val,
        _loader_settings(config, world),
        indices=shard(range(0, count, -(-count // (limit or count))), world),
        batch_size=size,
        device=world.device,
        dtype=Precision.choose(config.train.precision, world.device).dtype,
    )
