"""Pickle a worker's job, which may hold a user's dataset and transform."""

import io
import mmap
import os
import sys
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any

import cloudpickle
import numpy as np


class _JobPickler(cloudpickle.Pickler):
    """Pickles what `__main__` defines by value, so that no worker runs the user's script."""

    def reducer_override(self, thing: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(thing) is torch.Tensor and thing.dtype in (torch.uint8, torch.int64):
            # torch pickles a view with its whole storage, once for each image in a list of views.
            if thing.is_cpu and thing.layout == torch.strided:
                return _tensor, (thing.numpy(),)
        elif type(thing) is np.memmap and _is_whole_file_map(thing):
            order = "C" if thing.flags.c_contiguous else "F"
            mode = "r" if thing.mode == "r" else "c"
            return np.memmap, (thing.filename, thing.dtype, mode, thing.offset, thing.shape, order)
        return super().reducer_override(thing)


def _is_whole_file_map(array: np.memmap) -> bool:
    """Whether mapping the file again gives the same array. A pickle would copy all of it."""
    named = array.filename is not None and os.path.exists(array.filename)
    return named and array.mode != "c" and isinstance(array.base, mmap.mmap)


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


def dump_job(job: Any, *, protocol: int, buffer_callback: Callable[[PickleBuffer], None]) -> bytes:
    file = io.BytesIO()
    _JobPickler(file, protocol, buffer_callback).dump(job)
    return file.getvalue()
