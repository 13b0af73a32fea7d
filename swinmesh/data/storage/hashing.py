"""64-bit hashes of a source's samples, as quickly as its storage allows. 0 means unreadable."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swinmesh import heartbeat
from swinmesh.data.loading.decode import BadImage
from swinmesh.data.storage.entries import stamp
from swinmesh.data.storage.files import MOST_FILE_BYTES, patiently, read_file
from swinmesh.data.storage.index import FileSource
from swinmesh.data.storage.python_source import PythonSource, read_item
from swinmesh.data.storage.source import Pixels, Source
from swinmesh.terminal import progress

Numbers = NDArray[np.int64]
Work = Callable[[Numbers], list[int]]

_PROBE_BYTES = 512
_JPEG, _JPEG_BYTES = b"\xff\xd8\xff", 2**14
_CHUNK = 256
_SLOW_SECONDS, _THREADS = 0.05, 16
"""If a chunk waits this long, the files are on a cold or remote disk, and threads overlap the
waits. On a fast disk they would only compete for the interpreter."""


class Items:
    """A source whose samples can only be read whole."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._read: Callable[[int], bytes | Pixels] = source.read

    def digests(self, rows: Numbers) -> Numbers:
        """Of all of each sample's bytes."""
        return self._run(partial(self._each, lambda row: _digest(self._read(row))), rows)

    def marks(self, rows: Numbers) -> Numbers:
        """Like `digests`, but a large JPEG goes by its size and its middle, to spare reading it.

        Checkpoints store these, so their definition must not change.
        """
        return self._run(partial(self._each, self._mark), rows)

    def _mark(self, row: int) -> int:
        content = self._read(row)
        if isinstance(content, bytes) and len(content) > _JPEG_BYTES and content[:3] == _JPEG:
            start = (len(content) - _JPEG_BYTES) // 2
            return _digest(b"%d %b" % (len(content), content[start : start + _JPEG_BYTES]))
        return _digest(content)

    def _run(self, work: Work, rows: Numbers) -> Numbers:
        found: list[int] = []
        with heartbeat.Wait("the search for copies", heartbeat.last_read), progress() as bar:
            task = bar.add_task("Looking for copies", total=len(rows))
            for part in self._map(
                work, [rows[n : n + _CHUNK] for n in range(0, len(rows), _CHUNK)]
            ):
                found += part
                heartbeat.beat()
                bar.advance(task, len(part))
        return np.array(found, dtype=np.int64)

    def _map(self, work: Work, chunks: list[Numbers]) -> Iterator[list[int]]:
        """On one thread, since a user's dataset need not bear more."""
        return map(work, chunks)

    def _each(self, hash_of: Callable[[int], int], rows: Numbers) -> list[int]:
        return [self._attempt(partial(hash_of, row), row) for row in rows.tolist()]

    def _attempt(self, hash_it: Callable[[], int], row: int) -> int:
        try:
            return patiently(hash_it, partial(self._source.name, row))
        except (OSError, BadImage):  # The loader deals with those.
            return 0


class Files(Items):
    """A source whose samples are stored as they are, each at an offset in a file."""

    def __init__(
        self,
        source: Source,
        sizes: Numbers,
        locate: Callable[[Numbers], list[tuple[bytes, int]]],
        read: Callable[[int], bytes],
    ) -> None:
        super().__init__(source)
        self.sizes, self._locate, self._read = sizes, locate, read

    def probes(self, rows: Numbers) -> Numbers:
        """Of a few bytes of each file. They can be compared only within this process."""
        return self._run(partial(self._each_file, _probe), rows)

    def marks(self, rows: Numbers) -> Numbers:
        return self._run(partial(self._each_file, _mark), rows)

    def _map(self, work: Work, chunks: list[Numbers]) -> Iterator[list[int]]:
        for number, chunk in enumerate(chunks, 1):
            start, busy = time.monotonic(), time.thread_time()
            yield work(chunk)
            if time.monotonic() - start - (time.thread_time() - busy) > _SLOW_SECONDS:
                pool = ThreadPoolExecutor(_THREADS)
                try:
                    yield from pool.map(work, chunks[number:])
                finally:
                    pool.shutdown(cancel_futures=True)
                return

    def _each_file(self, hash_of: Callable[[int, int, int], int], rows: Numbers) -> list[int]:
        found = []
        located = zip(rows.tolist(), self._locate(rows), self.sizes[rows].tolist(), strict=True)
        for row, (path, offset), size in located:
            try:
                found.append(_in_file(hash_of, path, offset, size))
            except OSError:
                found.append(self._attempt(partial(_in_file, hash_of, path, offset, size), row))
        return found


def hashers(sources: Sequence[Source]) -> list[Items]:
    """For sources that are compared. If one gives pixels, an ImageFolder is asked for its own."""
    found = list(map(_hasher, sources))
    pairs = list(zip(sources, found, strict=True))
    if any(not source.encoded and not isinstance(hasher, Files) for source, hasher in pairs):
        return [hasher if source.encoded else Items(source) for source, hasher in pairs]
    return found


def _in_file(hash_of: Callable[[int, int, int], int], path: bytes, offset: int, size: int) -> int:
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return hash_of(file, offset, size)
    finally:
        os.close(file)


def _middle(file: int, offset: int, size: int, count: int) -> bytes:
    """Headers and blank margins are least likely there."""
    if size <= count:
        return os.pread(file, size, offset)
    return os.pread(file, count, offset + (size - count) // 2)


def _probe(file: int, offset: int, size: int) -> int:
    return hash((size, _middle(file, offset, size, _PROBE_BYTES)))


def _mark(file: int, offset: int, size: int) -> int:
    if size > _JPEG_BYTES and os.pread(file, len(_JPEG), offset) == _JPEG:
        return _digest(b"%d %b" % (size, _middle(file, offset, size, _JPEG_BYTES)))
    return _digest(os.pread(file, size, offset)) if size <= MOST_FILE_BYTES else 0


def _digest(content: bytes | Pixels) -> int:
    if not isinstance(content, bytes):
        content = str(content.shape).encode() + content.tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True) if content else 0


def _hasher(source: Source) -> Items:
    if isinstance(source, FileSource) and source.is_stored_plainly:
        return Files(source, source.sizes, source.locate, source.read)
    if isinstance(source, PythonSource) and (paths := _paths(source)):
        sizes = np.array([(stamp(path) or [0])[0] for path in paths], dtype=np.int64)
        return Files(
            source,
            sizes,
            lambda rows: [(os.fsencode(paths[row]), 0) for row in rows.tolist()],
            lambda row: read_file(paths[row]),
        )
    return Items(source)


def _paths(source: PythonSource) -> list[Path] | None:
    """The files behind a Python dataset's items, if it says which they are."""
    if not source.has_paths:
        return _image_folder_paths(source.dataset)
    images = [read_item(source.dataset, source.title, row).image for row in range(len(source))]
    paths = [image for image in images if isinstance(image, Path)]
    return paths if len(paths) == len(images) else None


def _image_folder_paths(dataset: Any) -> list[Path] | None:
    """For torchvision's ImageFolder, also in a Subset or ConcatDataset. Its items are decoded."""
    if (folders := sys.modules.get("torchvision.datasets")) is None:
        return None
    getter, torch_data = type(dataset).__getitem__, sys.modules["torch.utils.data"]
    if getter is torch_data.Subset.__getitem__:
        paths = _image_folder_paths(dataset.dataset)
        return paths and [paths[index] for index in dataset.indices]
    if getter is torch_data.ConcatDataset.__getitem__:
        parts = list(map(_image_folder_paths, dataset.datasets))
        return None if None in parts else [path for part in parts for path in part or ()]
    is_stock = getter is folders.DatasetFolder.__getitem__
    return [Path(path) for path, _ in dataset.samples] if is_stock else None
