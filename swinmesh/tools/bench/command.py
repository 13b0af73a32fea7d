"""Running the chosen parts, and reporting them as tables and as JSON."""

import gc
import json
import logging
import os
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from swinmesh.checkpoint import run_dir
from swinmesh.configs.schema import Config
from swinmesh.runtime import ranks
from swinmesh.runtime.devices import cpu_has_bf16, cpu_name
from swinmesh.runtime.errors import UserError
from swinmesh.runtime.outputs import Output, with_keys
from swinmesh.runtime.world import join
from swinmesh.tools.bench import loaders, loop, steps, timing
from swinmesh.tools.bench.contenders import Setup
from swinmesh.tools.bench.timing import Row

log = logging.getLogger(__name__)

PARTS: dict[str, tuple[str, Callable[[Setup], list[Row]]]] = {
    "train": ("Training step", steps.train),
    "inference": ("Inference", steps.inference),
    "techniques": ("Our training step, with one setting changed", steps.techniques),
    "kernels": ("The candidates that model.kernels=auto chooses from", steps.kernels),
    "loader": ("Loaders with the published recipe, per core", loaders.loader),
    "host": (f"The loop without model and pixels, at batch {loop.HOST_BATCH}", loop.host),
    "ddp": (f"Training step under DDP on {steps.RANKS} ranks", steps.ddp),
    "loop": ("The whole loop on blank images", loop.loop),
}


def run(config: Config) -> None:
    if config.nproc > 1 or ranks.size() > 1:
        raise UserError("bench starts the ranks that it needs. Run it without nproc or torchrun.")
    if config.model.modify:
        raise UserError("bench compares stock models, and would ignore model.modify. Leave it out.")
    config = config.changed("model", decoder=None)  # The peers are classifiers.
    if "nullgpu" in config.bench.parts:
        raise UserError(
            "bench no longer has the part nullgpu. Leave it out of bench.parts. For its counts, "
            "run `python -m benchmarks.gpu_pass` with the same keys in a clone of the repository."
        )
    # The profiler would otherwise log its start and stop among the results.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with join() as world:
        setup = Setup(config, world.device)
    path = run_dir.make(Path(config.run.dir)) / "bench.json"
    output = Output(path, with_keys("model", "drop_path", "threads", "versions"))
    output.check()
    report = _conditions(setup)
    log.info(
        "Swin {model} at {image_size[0]} x {image_size[1]} px, batch {batch_size}, {precision}, "
        "drop path {drop_path}, on {device} with {threads} threads".format(**report)
    )
    if setup.device.type == "cpu" and not cpu_has_bf16():
        log.info("This CPU has no bf16 instructions.")
    for part, title, measure in _measurements(setup):
        log.info(f"\n{title}")
        torch.manual_seed(config.seed)
        try:
            report[part] = measure()
        except torch.OutOfMemoryError:
            raise UserError(
                f"A batch of {setup.batch_size} does not fit on this device for every contender. "
                "Lower bench.batch_size."
            ) from None
        _show(report[part])
        steps.show_picks(report[part])
        output.write(json.dumps(report, indent=2) + "\n")
        gc.collect()
        torch.cuda.empty_cache()
    log.info(f"\nThe figures are in {path}.")


def _measurements(setup: Setup) -> Iterator[tuple[str, str, Callable[[], list[Row]]]]:
    """Each one's key in the report, and its title. A CPU on which `auto` is bf16 adds fp32."""
    config = setup.config
    has_two = config.train.precision == "auto" and setup.device.type == "cpu" and cpu_has_bf16()
    for part in dict.fromkeys(config.bench.parts):
        title, measure = PARTS[part]
        yield part, title, partial(measure, setup)
        if has_two and part in ("train", "inference"):
            in_fp32 = Setup(config.changed("train", precision="fp32"), setup.device)
            yield f"{part}_fp32", f"{title}, in fp32", partial(measure, in_fp32)


def _conditions(setup: Setup) -> dict[str, Any]:
    config = setup.config
    return {
        "model": config.model.name,
        "image_size": config.data.size,
        "batch_size": setup.batch_size,
        "precision": setup.precision.name,
        "drop_path": config.model.drop_path,
        "recompute": config.train.recompute,
        "device": _device_name(setup.device),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("torch", "torchvision", "timm")},
    }


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return cpu_name()


def _show(rows: list[Row]) -> None:
    # Two tables, to fit 80 columns.
    timing.show(rows, timing.SPEED)
    timing.show(rows, timing.MEMORY)
    if rows and "against" in rows[0]:
        log.info(f"Ratios are speeds over that of {rows[0]['against']}, round by round.")
