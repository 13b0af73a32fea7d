"""The two loaders, each as workers that turn tasks into batches of uint8 images."""

import os
from functools import partial

import torch

from swinmesh.data.device import staged
from swinmesh.data.pil_reader import PilReader
from swinmesh.data.reader import Batch
from swinmesh.data.settings import AugmentSettings, DataSettings
from swinmesh.data.source import Source
from swinmesh.data.workers import Workers
from swinmesh.errors import UserError, require

_MOST_WORKERS = 16


def choose_loader(name: str, device: torch.device) -> tuple[str, str]:
    """The loader that `data.loader=name` means on this device, "dali" or "torch", and why."""
    if name == "torch":
        return "torch", "data.loader=torch"
    if name == "auto" and device.type != "cuda":
        return "torch", "the device is not a CUDA GPU"
    extra = "dali-cuda12" if (torch.version.cuda or "").startswith("12") else "dali"
    try:
        require("nvidia.dali", extra, "data.loader=dali")
    except UserError:
        if name == "dali":
            raise
        return "torch", f"DALI is not installed; pip install '.[{extra}]' decodes on the GPU"
    return (
        "dali",
        "data.loader=dali" if name == "dali" else "it is installed, and the device is CUDA",
    )


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def open_loader(
    source: Source,
    data: DataSettings,
    augment: AugmentSettings | None,
    *,
    seed: int,
    batch_size: int,
    device: torch.device,
) -> Workers:
    """Workers that map each Task of up to `batch_size` samples to a Batch."""
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    workers = data.workers
    if workers is None:
        # On a CPU the model has a use for every core, and loading is a small part of a step.
        workers = min(cores_per_rank(), _MOST_WORKERS) if device.type == "cuda" else 0
    if choose_loader(data.loader, device)[0] == "torch":
        return Workers(PilReader(source, data, augment, seed), partial(_as_tensor, device), workers)

    from swinmesh.data.dali.reader import DaliReader
    from swinmesh.data.dali.runner import Runner

    reader = DaliReader(source, data, augment, seed)
    return Workers(reader, Runner(reader, batch_size, device, threads=max(workers, 1)), workers)


def _as_tensor(device: torch.device, batch: Batch) -> Batch:
    return batch._replace(images=staged(batch.images, device))
