"""The loaders beside timm's: the published recipe, from a file's bytes to a mixed batch."""

import io
import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import timm.data
import torch
from PIL import Image

from swinmesh.configs.compose import load
from swinmesh.configs.schema import Config
from swinmesh.data.batches import TrainFeed
from swinmesh.data.dataset import open_dataset
from swinmesh.data.loading.loaders import choose_loader
from swinmesh.data.loading.pixel_checks import with_reading
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings
from swinmesh.data.storage.source import Source
from swinmesh.engine.curriculum import phases
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.world import World
from swinmesh.swin.settings import Size
from swinmesh.tools.bench.contenders import Setup
from swinmesh.tools.bench.timing import Row, Work, compare, race, warm_up

log = logging.getLogger(__name__)

BATCH = 64


class _TimmDataset(torch.utils.data.Dataset):
    """A source as a timm dataset. A small one is repeated, so that epoch ends are not timed."""

    transform: Any

    def __init__(self, source: Source) -> None:
        self.source = source

    def __len__(self) -> int:
        return max(len(self.source), 100_000)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        index %= len(self.source)
        try:
            content = self.source.read(index)
            encoded = isinstance(content, bytes)
            image = Image.open(io.BytesIO(content)) if encoded else Image.fromarray(content)  # type: ignore[arg-type]
            picture = image.convert("RGB")
        except OSError as error:
            raise UserError(
                f"timm's loader cannot read {self.source.name(index)}: {error}. Remove the file, "
                "or leave `loader` out of bench.parts."
            ) from error
        return self.transform(picture), int(self.source.labels[index])


def _timm_batches(
    source: Source, classes: int, data: DataSettings, batch: int, device: torch.device
) -> Iterator[Any]:
    """As timm's training script builds it: uint8 until the device, and mixed while collating."""
    loader = timm.data.create_loader(
        _TimmDataset(source),  # type: ignore[arg-type]
        (3, *data.size),
        batch,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
        collate_fn=timm.data.FastCollateMixup(0.8, 1.0, num_classes=classes),
        num_workers=0,
        persistent_workers=False,
        device=device,
    )
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _sizes(config: Config) -> list[Size]:
    """The full image size, then the curriculum's smaller ones (by default, `efficient`'s)."""
    wanted = (
        config.curriculum if config.curriculum.phases else load(["curriculum=efficient"]).curriculum
    )
    small = {p.reduced.size for p in phases(wanted, config.resolution) if p.reduced}
    return sorted({config.data.size, *small}, reverse=True)


def loader(setup: Setup) -> list[Row]:
    """Images per second of CPU time, with no workers, so that it is the rate of one core."""
    config, device = setup.config, setup.device
    dataset = open_dataset(config.data, seed=config.seed)
    assert dataset.train is not None
    if with_reading(dataset.train, config.data).is_bands:
        log.info("The loaders are left out: these images are bands, and timm's reads only RGB.")
        return []
    if not dataset.train.encoded:
        log.info(f"data={config.data.kind} has no files to decode; for that, add data.root.")
    batch = max(2, min(BATCH, len(dataset.train) // 2 * 2))
    names = ["torch"]
    try:
        names.append(choose_loader("dali", device)[0])
    except UserError as error:
        log.info(f"DALI is left out: {error}")

    data = config.data.for_precision(setup.precision.name)
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        contenders: dict[str, Work] = {}
        for name, size in itertools.product(names, _sizes(config)):
            feed = TrainFeed(
                dataset,
                data.model_copy(update={"loader": name, "workers": 0}),
                AugmentSettings(),
                MixupSettings(),
                batch_size=batch,
                share=range(batch),
                seed=config.seed,
                label_smoothing=0.1,
                device=device,
                dtype=torch.float32,
            )
            stack.callback(feed.close)
            feed.resize(size)
            batches = stack.enter_context(closing(feed.batches(0)))
            small = "" if size == data.size else f", {max(size)} px"
            contenders[f"data.loader={name}{small}"] = partial(next, batches)
        theirs = _timm_batches(dataset.train, len(dataset.classes), config.data, batch, device)
        contenders["timm"] = partial(next, theirs)
        warm_up(contenders)
        times = race(contenders, config.bench.rounds, World(device=device), time.process_time)
    return compare(times, batch, ["timm"])
