"""Messages between processes, in anonymous shared-memory files. Arrays are read in place."""

import io
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from pickle import PickleBuffer
from typing import IO, Any

import cloudpickle
import numpy as np

_ALIGNMENT = 64
_NUMPY_TYPES = {
    f"torch.{name}"
    for name in ("uint8", "uint16", "int16", "int32", "int64", "float16", "float32", "float64")
}


class FilePool:
    """Reusable message files. A used file's pages are allocated, so writing to it is faster."""

    def __init__(self) -> None:
        self._spare: deque[IO[bytes]] = deque()
        self._closed = False

    def take(self) -> IO[bytes]:
        try:
            return self._spare.pop()
        except IndexError:
            return new_file()

    def give_back(self, file: IO[bytes]) -> None:
        if self._closed:
            file.close()
        else:
            self._spare.append(file)

    def close(self) -> None:
        self._closed = True
        while self._spare:
            self._spare.pop().close()


def new_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # Not on macOS, nor in some conda builds of Python for Linux.
        return os.fdopen(os.memfd_create("swinmesh-loader"), "w+b")
    return tempfile.TemporaryFile()


def pack(message: Any, file: IO[bytes], dumps: Callable[..., bytes] = pickle.dumps) -> None:
    """Overwrite a file with the message's arrays, then its pickle, then where that starts."""
    spans = []
    file.seek(0)

    def write(buffer: PickleBuffer) -> None:
        start = file.tell()
        length = file.write(buffer.raw())
        spans.append((start, start + length))
        file.write(bytes(-length % _ALIGNMENT))

    body = dumps(message, protocol=5, buffer_callback=write)
    start = file.tell()
    file.write(pickle.dumps((body, spans)) + start.to_bytes(8))
    file.truncate()
    file.flush()


def packed(message: Any, dumps: Callable[..., bytes] = pickle.dumps) -> IO[bytes]:
    """A new file with the message."""
    file = new_file()
    try:
        pack(message, file, dumps)
    except BaseException:
        file.close()
        raise
    return file


def unpack(
    file: IO[bytes], on_release: Callable[[], None] | None = None, *, private: bool = False
) -> Any:
    """Read a message without copying: its arrays are views of the file.

    `on_release` is called when the last view is freed. With `private`, the mapping is
    copy-on-write, so the file's other readers do not see writes to the arrays.
    """
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE)
    if on_release:
        weakref.finalize(mapping, on_release)
    memory = memoryview(mapping)
    body, spans = pickle.loads(memory[int.from_bytes(memory[-8:]) : -8])
    return pickle.loads(body, buffers=[memory[start:stop] for start, stop in spans])


class _JobPickler(cloudpickle.Pickler):
    """Pickles what `__main__` defines by value, so that no worker runs the user's script."""

    def reducer_override(self, thing: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(thing) is torch.Tensor and str(thing.dtype) in _NUMPY_TYPES:
            # torch pickles a view with its whole storage, once for each image in a list of views.
            if thing.is_cpu and thing.layout == torch.strided and not thing.requires_grad:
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
    """Pickle a worker's job, which may hold a user's dataset and transform."""
    file = io.BytesIO()
    _JobPickler(file, protocol, buffer_callback).dump(job)
    return file.getvalue()
