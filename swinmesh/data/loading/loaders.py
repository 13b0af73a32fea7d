"""The two loaders, each as workers that turn requests into batches of images."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from swinmesh.data.augment.draws import jitter_strengths
from swinmesh.data.augment.on_device import staged
from swinmesh.data.loading.band_reader import BandReader
from swinmesh.data.loading.pil_reader import PilReader
from swinmesh.data.loading.readers import Batch, Transform
from swinmesh.data.loading.workers import Workers
from swinmesh.data.settings import AugmentSettings, DataSettings
from swinmesh.data.storage.source import Source
from swinmesh.runtime import ranks
from swinmesh.runtime.errors import UserError, require

log = logging.getLogger(__name__)

_MOST_WORKERS = 16


@dataclass
class _Trial:
    """Whether DALI works on this process's GPU. Every loader of a run must get the same answer."""

    done: bool = False
    fault: str | None = None
    """Why `data.loader=auto` does not use DALI, although it is installed."""


_trial = _Trial()


def choose_loader(name: str, device: torch.device) -> tuple[str, str]:
    """The loader that `data.loader=name` means on this device, "dali" or "torch", and why."""
    if name == "torch":
        return "torch", "data.loader=torch"
    if name == "dali":
        require("nvidia.dali", _dali_extra(), "data.loader=dali")
        return "dali", "data.loader=dali"
    if device.type != "cuda":
        return "torch", "the device is not a CUDA GPU"
    if not _has_dali():
        return (
            "torch",
            f"DALI is not installed; pip install '.[{_dali_extra()}]' decodes on the GPU",
        )
    if not _trial.done:
        agree_on_loader(DataSettings(), device)
    if _trial.fault:
        return "torch", _trial.fault
    return "dali", "it is installed, and works on this GPU"


def agree_on_loader(
    data: DataSettings,
    device: torch.device,
    rank: int = 0,
    gather: Callable[[str | None], list[str | None]] = lambda fault: [fault],
) -> None:
    """Settle `data.loader=auto` for this process: DALI only if it works on every rank.

    The loaders' pixels differ, so a mix of them would make the run depend on the layout. All ranks
    call this before they open a loader. `gather` returns every rank's value.
    """
    if data.loader != "auto" or device.type != "cuda" or data.is_bands:
        return
    installed = _has_dali()
    if not installed:
        own: str | None = "it is not installed"
    else:
        own = _trial.fault if _trial.done else _dali_fault(data, device)
    faults = gather(own)
    _trial.done = True
    if _trial.fault or not any(faults):
        return
    first, fault = next((index, fault) for index, fault in enumerate(faults) if fault)
    _trial.fault = f"DALI cannot run{'' if all(faults) else f' on rank {first}'}: {fault}"
    if rank == 0 and (installed or not all(faults)):
        log.warning(
            "%s. The torch loader takes its place, and needs many more CPU cores. "
            "To choose it without this warning, set data.loader=torch.",
            _trial.fault.rstrip("."),
        )


def uses_hardware_decoder(data: DataSettings, device: torch.device) -> bool:
    """Whether a loader with these settings asks for the GPU's hardware JPEG decoder."""
    wanted = data.hardware_decoder is True and device.type == "cuda"
    return wanted and choose_loader(data.loader, device)[0] == "dali"


def _dali_extra() -> str:
    return "dali-cuda12" if (torch.version.cuda or "").startswith("12") else "dali"


def _has_dali() -> bool:
    try:
        require("nvidia.dali", _dali_extra(), "data.loader=dali")
    except UserError:
        return False
    return True


def _dali_fault(data: DataSettings, device: torch.device) -> str | None:
    try:
        from swinmesh.data.loading.dali.pipeline import find_fault
    except ImportError as error:
        return str(error)
    return find_fault(device, data.hardware_decoder is True)


def check_reading(data: DataSettings, augment: AugmentSettings | None = None) -> None:
    """Refuse the keys that do not go with RGB, or with bands, whichever is read."""
    has_8_bits = data.value_type == "uint8" or not data.is_bands
    if has_8_bits and not all(0 <= mean <= 1 for mean in data.mean):
        raise UserError(
            f"data.mean={list(data.mean)} is not on a scale of 0 to 1, as that of 8-bit images is. "
            "Divide it and data.std by 255. For images of more bits, set data.read_as=bands."
        )
    if data.is_bands:
        if len(data.mean) != len(data.std):
            raise UserError("data.mean and data.std need one value for each band.")
        _refuse_keys_of_rgb(data, augment)
    elif data.asks_for_bands or {len(data.mean), len(data.std)} != {3}:
        raise UserError(
            "These images are read as RGB, which takes three values in data.mean and data.std, "
            "three or one in data.bands, and neither data.nodata nor data.value_type. Mend those "
            "keys, or set data.read_as=bands."
        )


def _refuse_keys_of_rgb(data: DataSettings, augment: AugmentSettings | None) -> None:
    remedies = {
        "data.loader=torch": data.loader == "dali",
        "data.bit_depth=null": data.bit_depth,
        "data.alpha=false": data.alpha,
        "augment.rand_ops=0": augment and augment.rand_ops,
        "augment.color_jitter=0": augment and jitter_strengths(augment),
    }
    if keys := [key for key, is_needed in remedies.items() if is_needed]:
        raise UserError(
            "RandAugment, colour jitter, DALI, data.bit_depth and data.alpha need 8-bit RGB, and "
            f"these images are read as bands. Set {' '.join(keys)}, or make pictures of them with "
            "data.read_as=rgb."
        )


def open_loader(
    source: Source,
    data: DataSettings,
    augment: AugmentSettings | None,
    *,
    seed: int,
    batch_size: int,
    device: torch.device,
    transform: Transform | None = None,
    shrinks: bool = False,
) -> Workers:
    """Workers that map each Request of up to `batch_size` samples to a Batch."""
    on_gpu = device.type == "cuda"
    if on_gpu and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    workers = data.workers
    if workers is None:
        # On a CPU the model has a use for every core, and loading is a small part of a step.
        workers = min(ranks.cores_each(), _MOST_WORKERS) if on_gpu else 0
    agree_on_loader(data, device)
    if data.is_bands or choose_loader(data.loader, device)[0] == "torch":
        kind = BandReader if data.is_bands else PilReader
        job = kind(source, data, augment, seed, transform=transform, shrinks=shrinks)
        return Workers(job, partial(_as_tensor, device), workers)

    from swinmesh.data.loading.dali.pipeline import Runner
    from swinmesh.data.loading.dali.reader import DaliReader

    # Under CUDA 12, nvImageCodec leaves a crop with fancy upsampling to the CPU.
    reader = DaliReader(
        source, data, augment, seed, transform=transform, shrinks=shrinks, decodes_whole=on_gpu
    )
    runner = Runner(reader, batch_size, device, threads=max(workers, 1))
    return Workers(reader, runner.finish, workers, start=runner.start, cleanup=runner.close)


def _as_tensor(device: torch.device, batch: Batch) -> Batch:
    return batch.finished(staged(batch.images, device))
