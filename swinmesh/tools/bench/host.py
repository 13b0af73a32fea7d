"""The main process's own time per step: the real loop, with the model and the pixels left out."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from swinmesh.data.dataset import Dataset
from swinmesh.data.feed import TrainFeed
from swinmesh.data.plan import draw_plans
from swinmesh.data.reader import Batch, Task
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings
from swinmesh.data.source import ArraySource
from swinmesh.data.workers import Workers
from swinmesh.engine.checkpoints import Checkpoints
from swinmesh.engine.history import History
from swinmesh.engine.hook import Hook
from swinmesh.engine.progress import Console, StepRecords
from swinmesh.engine.settings import TrainSettings
from swinmesh.engine.trainer import Trainer
from swinmesh.engine.validation import Validation
from swinmesh.parallel.layout import Layout
from swinmesh.parallel.settings import ParallelSettings
from swinmesh.parallel.world import World
from swinmesh.swin import drop_path
from swinmesh.swin.model import Swin
from swinmesh.tools import parts
from swinmesh.tools.bench.contenders import CLASSES, Setup
from swinmesh.tools.bench.timing import Row

BATCH = 128
IMAGES = 1_281_167
"""As in ImageNet, so that ordering them costs what it does there."""
SIZE = (8, 8)
"""Large enough for erasing and cutmix to have boxes, and so to issue their operators."""
ROUND_STEPS = 30


class _Hollow(Swin):
    """Plans drop path as compiled blocks need it, and answers with the head's bias."""

    def forward(self, images: Tensor, keep: Sequence[ArrayLike] | None = None) -> Tensor:
        assert keep is not None
        drop_path.plan(
            list(map(np.asarray, keep)), self.drop_rates, images, skip=True, compiled=True
        )
        return self.head.bias.expand(len(images), -1)


def _blank(augment: AugmentSettings, seed: int, task: Task) -> Batch:
    """Draw every sample's plan, and follow none."""
    plans = draw_plans(augment, seed, task.epoch, task.samples)
    return Batch(task, task.samples, {}, torch.zeros(len(plans), *SIZE, 3, dtype=torch.uint8))


class _BlankFeed(TrainFeed):
    def __init__(self, seed: int) -> None:
        pixels = np.zeros((IMAGES, 1, 1, 3), np.uint8)
        source = ArraySource("blank", pixels, np.arange(IMAGES) % CLASSES)
        data, augment = DataSettings(image_size=SIZE, loader="torch", workers=0), AugmentSettings()
        super().__init__(
            Dataset(source, source, tuple(map(str, range(CLASSES))), "", ""),
            data,
            augment,
            MixupSettings(),
            batch_size=BATCH,
            share=range(BATCH),
            seed=seed,
            label_smoothing=0.1,
            device=torch.device("cpu"),
            dtype=torch.float32,
        )
        self._loader = Workers(partial(_blank, augment, seed), lambda batch: batch, 0)


class _Laps(Hook):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_step(self, trainer: Trainer) -> None:
        if trainer.step % ROUND_STEPS == 0:
            self.ends.append(time.perf_counter())


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """The loop's lines are written as in a run, but not among the results."""
    logger, handler = logging.getLogger("swinmesh.engine"), logging.FileHandler(path)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.propagate = True
        logger.removeHandler(handler)
        handler.close()


def host(setup: Setup) -> list[Row]:
    """It includes the drawing of augmentation plans, which a run leaves to its workers."""
    steps = ROUND_STEPS * (setup.config.bench.rounds + 1)  # the first round warms up
    train = TrainSettings(batch_size=BATCH, stop_at=steps, precision="fp32", compile=False)
    config = setup.config.model_copy(update={"train": train})
    thin = config.model.model_copy(
        update={"width": 1, "patch": 1, "heads": (1,) * len(config.model.heads)}
    )
    layout, world = Layout.choose(ParallelSettings(), thin, SIZE, 1), World()
    module = _Hollow(thin, SIZE, CLASSES, "none")
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)
    step = parts.train_step(config, module, layout, world)
    feed, laps = _BlankFeed(config.seed), _Laps()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        stack.callback(feed.close)
        folder = Path(stack.enter_context(TemporaryDirectory()))
        stack.enter_context(_logging_to(folder / "train.log"))
        hooks = {
            "history": History(folder, config.data.mean, config.data.std),
            "console": Console(),
            "steps": StepRecords(),
            "validation": Validation([], [], None, {}),
            "checkpoints": Checkpoints(folder, {}, lambda: 0),
            "laps": laps,
        }
        schedule = parts.schedule(config, feed.steps_per_epoch)
        Trainer(step, schedule, feed.steps_per_epoch, world, hooks).run(feed.batches)
    seconds = np.diff(laps.ends) / ROUND_STEPS
    return [
        {
            "name": "main process",
            "step_seconds": float(np.median(seconds)),
            "seconds": seconds.tolist(),
        }
    ]
