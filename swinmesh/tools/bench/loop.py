"""The parts that time the whole loop of `swinmesh train`, on blank images."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swinmesh.configs.schema import Config, RunSettings
from swinmesh.data.augment.draws import draw_plans
from swinmesh.data.batches import TrainFeed
from swinmesh.data.dataset import Dataset
from swinmesh.data.loading.readers import Batch, Request
from swinmesh.data.loading.workers import Workers
from swinmesh.data.storage.source import ArraySource
from swinmesh.engine.hooks.base import Hook
from swinmesh.engine.trainer import Trainer
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.settings import ParallelSettings
from swinmesh.run import build, hooks, initial
from swinmesh.runtime.world import World
from swinmesh.swin import drop_path
from swinmesh.swin.model import Swin
from swinmesh.tools.bench.contenders import CLASSES, LR, Setup, changed
from swinmesh.tools.bench.timing import Clock, Row

log = logging.getLogger(__name__)

IMAGES = 1_281_167
"""As in ImageNet, so that ordering them costs what it does there."""
ROUND_STEPS = 30
HOST_BATCH = 128
HOST_SIZE = (8, 8)
"""Large enough for erasing and cutmix to have boxes, and so to issue their operators."""


class _BlankFeed(TrainFeed):
    """All that the main process does to a batch. The pixels are on the device, as DALI's are."""

    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype) -> None:
        source = ArraySource(
            "blank", np.zeros((IMAGES, 1, 1, 3), np.uint8), np.arange(IMAGES) % CLASSES
        )
        batch = config.train.batch_size
        super().__init__(
            Dataset(source, source, tuple(map(str, range(CLASSES))), "", ""),
            config.data.model_copy(update={"loader": "torch", "workers": 0}),
            config.augment,
            config.mixup,
            batch_size=batch,
            share=range(batch),
            seed=config.seed,
            label_smoothing=config.train.label_smoothing,
            device=device,
            dtype=dtype,
        )
        self._pixels = torch.zeros(batch, *config.data.size, 3, dtype=torch.uint8, device=device)
        self._loader = Workers(self.read, lambda batch: batch, 0)

    def read(self, request: Request) -> Batch:
        return Batch(request, request.samples, {}, self._pixels)


class Laps(Hook):
    """Reads the clock after each round."""

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self._clock = clock
        self._readings: list[float] = []
        self.captured = False

    def after_step(self, trainer: Trainer) -> None:
        self.captured = trainer.steps.captured is not None
        if trainer.step % ROUND_STEPS == 0:
            torch.get_device_module(trainer.world.device).synchronize()
            self._readings.append(self._clock())

    def row(self, name: str) -> Row:
        seconds = (np.diff(self._readings) / ROUND_STEPS).tolist()
        return {"name": name, "seconds": seconds, "step_seconds": float(np.median(seconds))}


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Send the loop's log to a file, so that it costs what it does in a run but is not shown."""
    logger, handler = logging.getLogger("swinmesh.engine"), logging.FileHandler(path)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
        handler.close()


def _with_training(config: Config, **keys: Any) -> Config:
    """A config for one warm-up round and `bench.rounds` timed rounds, without evaluation."""
    steps = ROUND_STEPS * (config.bench.rounds + 1)
    fixed = {"stop_at": steps, "max_steps": steps + 1, "eval_every": 0}
    return changed(config, train=fixed | keys, optim={"lr": LR})


def _run_loop(
    config: Config, module: nn.Module, feed: TrainFeed, device: torch.device, laps: Laps
) -> None:
    layout = Layout.choose(ParallelSettings(), config.model, config.data.size, 1)
    world = World(device=device)
    step = build.train_step(config, module, layout, world)
    step.watch = None
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        stack.enter_context(closing(feed))
        stack.enter_context(_logging_to(folder / "train.log"))
        here = config.model_copy(update={"run": RunSettings(dir=str(folder))})
        every = hooks.active(hooks.built_in(here), {"laps": laps})
        schedule = build.schedule(config, feed.steps_per_epoch)
        Trainer(step, schedule, feed.steps_per_epoch, world, every).run(feed.batches)


def timed_loop(setup: Setup, graphs: bool, laps: Laps) -> Row:
    config = _with_training(setup.config, batch_size=setup.batch_size, cuda_graphs=graphs)
    module = initial.initial_model(config, [""] * CLASSES, with_weights=False)
    feed = _BlankFeed(config, setup.device, setup.precision.dtype)
    _run_loop(config, module, feed, setup.device, laps)
    return laps.row(f"train.cuda_graphs={str(graphs).lower()}") | {"captured": laps.captured}


def loop(setup: Setup) -> list[Row]:
    if setup.device.type != "cuda":
        log.info("The loop is left out: it needs a GPU. `host` times its overhead on a CPU.")
        return []
    rows = [timed_loop(setup, graphs, Laps()) for graphs in (True, False)]
    return [row | {"images_per_second": setup.batch_size / row["step_seconds"]} for row in rows]


class _EmptyModel(Swin):
    """Plans drop path as compiled blocks need it, and returns the head's bias."""

    def forward(self, images: Tensor, keep: Any = None, hidden: Any = None) -> Tensor:
        drop_path.plan(keep, self.drop_rates, images, skip=True, compiled=True)
        return self.head.bias.expand(len(images), -1)


class _PlanningFeed(_BlankFeed):
    def read(self, request: Request) -> Batch:
        """Draw every sample's augmentation plan, without applying it."""
        draw_plans(self._augment, self._seed, request.epoch, request.samples)
        return super().read(request)


def host(setup: Setup) -> list[Row]:
    """The main process's own time for a step on a CPU, with the model and pixels left out.

    It includes drawing the augmentation plans, which a real run does in its workers.
    """
    keys = {"batch_size": HOST_BATCH, "precision": "fp32", "compile": False, "cuda_graphs": False}
    config, cpu = _with_training(setup.config, **keys), torch.device("cpu")
    config = changed(config, data={"image_size": HOST_SIZE})
    thin = config.model.model_copy(
        update={"width": 1, "patch": 1, "heads": (1,) * len(config.model.heads)}
    )
    module = _EmptyModel(thin, HOST_SIZE, CLASSES, "none")
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    threads, laps = torch.get_num_threads(), Laps()
    torch.set_num_threads(1)
    try:
        _run_loop(config, module, _PlanningFeed(config, cpu, torch.float32), cpu, laps)
    finally:
        torch.set_num_threads(threads)
    return [laps.row("main process")]
