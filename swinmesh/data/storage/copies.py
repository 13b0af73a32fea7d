"""Find the samples that are byte-identical copies of each other.

Files are compared by size, then by a few bytes from their middle, and only then read whole.
"""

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
from swinmesh.cache import cache_dir
from swinmesh.data.loading.decode import BadImage
from swinmesh.data.storage.disk_cache import once
from swinmesh.data.storage.entries import stamp
from swinmesh.data.storage.files import patiently, read_file
from swinmesh.data.storage.index import FileSource
from swinmesh.data.storage.python_source import PythonSource, read_item
from swinmesh.data.storage.source import Pixels, Source, digest_of, underlying
from swinmesh.terminal import progress

Numbers = NDArray[np.int64]

_PROBE_BYTES = 512
_CHUNK = 256
_SLOW_SECONDS, _THREADS = 0.05, 16
"""If a chunk takes this long, the files are on a cold or remote disk, and threads overlap the
waits. On a fast disk they would only compete for the interpreter."""
_CACHED_ITEMS = 10_000
"""A Python dataset's fingerprint covers few of its images, so small ones are compared anew."""


def originals(source: Source) -> Numbers:
    """For each sample, the first one that has the same content."""
    (contents,) = _contents([source], across=False)
    first = np.full(contents.max() + 1, len(source))
    np.minimum.at(first, contents, np.arange(len(source)))
    return first[contents]


def found_in(source: Source, others: Sequence[Source]) -> NDArray[np.bool_]:
    """Which samples of `source` have the content of a sample of `others`."""
    if not others:
        return np.zeros(len(source), dtype=bool)
    own, *theirs = _contents([source, *others], across=True)
    return np.isin(own, np.concatenate(theirs), kind="table")


def _contents(sources: Sequence[Source], across: bool) -> list[Numbers]:
    """A number for each sample, which copies share.

    With `across`, only the copies between the first source and the others are sure to.
    """
    views = [underlying(source) for source in sources]
    bases = list({_place(base): base for base, _ in views}.values())
    # Parts of one source may hold copies of each other.
    across &= all(_place(base) != _place(bases[0]) for base, _ in views[1:])
    compare = partial(_compare, bases, across)
    if folder := _cache(bases, across):
        once(folder, lambda draft: np.save(draft / "copies.npy", compare()))
    repeats, firsts = np.load(folder / "copies.npy") if folder else compare()
    ends = np.cumsum([len(base) for base in bases])
    every = np.arange(ends[-1])
    every[repeats] = firsts
    parts = np.split(every, ends[:-1])
    by_place = dict(zip(map(_place, bases), parts, strict=True))
    return [by_place[_place(base)][rows] for base, rows in views]


def _place(base: Source) -> object:
    return base.folder if isinstance(base, FileSource) else base


def _cache(bases: Sequence[Source], across: bool) -> Path | None:
    """Where the comparison is kept: for files, in their index, so that it is replaced with it."""
    names = (str(b.folder) if isinstance(b, FileSource) else b.digest() for b in bases)
    name = f"copies-{digest_of(str(across), *names)}"
    if isinstance(first := bases[0], FileSource) and all(isinstance(b, FileSource) for b in bases):
        is_usable = os.access(first.folder, os.W_OK) or (first.folder / name).exists()
        return first.folder / name if is_usable else None
    items = sum(len(base) for base in bases if isinstance(base, PythonSource))
    return cache_dir() / "index" / name if items > _CACHED_ITEMS else None


def _compare(bases: Sequence[Source], across: bool) -> Numbers:
    """[2, n]: the samples that have a copy, counted through all `bases`, and the first of each."""
    stores = [_store(base) for base in bases]
    ends = np.cumsum([len(base) for base in bases])
    rows = np.arange(ends[-1], dtype=np.int64)

    def keep_matched(marks: Numbers) -> Numbers:
        """Drop the rows that match no other. A mark of 0 is that of an unreadable sample."""
        nonlocal rows
        _, group, counts = np.unique(marks, return_inverse=True, return_counts=True)
        own = np.bincount(group[rows < ends[0]], minlength=len(counts))
        matched = ((own > 0) & (own < counts) if across else counts > 1)[group] & (marks != 0)
        rows = rows[matched]
        return marks[matched]

    def hashed(whole: bool) -> Numbers:
        parts = np.split(rows, np.searchsorted(rows, ends[:-1]))
        found = (
            store.hashes(part - start, whole)
            for store, part, start in zip(stores, parts, (0, *ends), strict=False)
        )
        return np.concatenate(list(found))

    with heartbeat.Wait("the search for copies", heartbeat.last_read):
        sizes = [store.sizes for store in stores if store.sizes is not None]
        if len(sizes) == len(stores):
            keep_matched(np.concatenate(sizes))
            keep_matched(hashed(whole=False))
        marks = keep_matched(hashed(whole=True))
    _, first, group = np.unique(marks, return_index=True, return_inverse=True)
    return np.stack([rows, rows[first][group]])


class _Items:
    """A source whose samples can only be read whole."""

    sizes: Numbers | None = None

    def __init__(self, source: Source) -> None:
        self._source = source
        self._read: Callable[[int], bytes | Pixels] = source.read

    def hashes(self, rows: Numbers, whole: bool) -> Numbers:
        marks: list[int] = []
        with progress() as bar:
            task = bar.add_task("Looking for copies", total=len(rows))
            for part in self._map(partial(self._hash_chunk, whole=whole), rows):
                marks += part
                heartbeat.beat()
                bar.advance(task, len(part))
        return np.array(marks, dtype=np.int64)

    def _map(self, work: Callable[[Numbers], list[int]], rows: Numbers) -> Iterator[list[int]]:
        """On one thread, since a user's dataset need not bear more."""
        return (work(rows[at : at + _CHUNK]) for at in range(0, len(rows), _CHUNK))

    def _hash_chunk(self, rows: Numbers, whole: bool) -> list[int]:
        return [self._attempt(partial(_digest, self._read, row), row) for row in rows.tolist()]

    def _attempt(self, mark: Callable[[], int], row: int) -> int:
        try:
            return patiently(mark, partial(self._source.name, row))
        except (OSError, BadImage):  # The loader deals with those.
            return 0


class _Files(_Items):
    """A source whose samples are stored as they are, each at an offset in a file."""

    def __init__(
        self,
        source: Source,
        sizes: Numbers,
        locate: Callable[[Numbers], list[tuple[bytes, int]]],
        read: Callable[[int], bytes],
    ) -> None:
        super().__init__(source)
        self.sizes: Numbers = sizes
        self._locate, self._read = locate, read

    def _map(self, work: Callable[[Numbers], list[int]], rows: Numbers) -> Iterator[list[int]]:
        for at in range(0, len(rows), _CHUNK):
            start, busy = time.monotonic(), time.thread_time()
            yield work(rows[at : at + _CHUNK])
            if time.monotonic() - start - (time.thread_time() - busy) > _SLOW_SECONDS:
                rest = range(at + _CHUNK, len(rows), _CHUNK)
                pool = ThreadPoolExecutor(_THREADS)
                try:
                    yield from pool.map(work, (rows[at : at + _CHUNK] for at in rest))
                finally:
                    pool.shutdown(cancel_futures=True)
                return

    def _hash_chunk(self, rows: Numbers, whole: bool) -> list[int]:
        if whole:
            return super()._hash_chunk(rows, whole)
        marks = []
        located = zip(rows.tolist(), self._locate(rows), self.sizes[rows].tolist(), strict=True)
        for row, (path, offset), size in located:
            try:
                marks.append(_probe(path, offset, size))
            except OSError:
                marks.append(self._attempt(partial(_probe, path, offset, size), row))
        return marks


def _probe(path: bytes, offset: int, size: int) -> int:
    """A quick hash of the middle of a file, where headers and blank margins are least likely."""
    start = offset + (size - _PROBE_BYTES) // 2 if size > _PROBE_BYTES else offset
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return hash((size, os.pread(file, min(size, _PROBE_BYTES), start)))
    finally:
        os.close(file)


def _digest(read: Callable[[int], bytes | Pixels], row: int) -> int:
    if not isinstance(content := read(row), bytes):
        content = str(content.shape).encode() + content.tobytes()
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True) if content else 0


def _store(source: Source) -> _Items:
    if isinstance(source, FileSource) and source.is_stored_plainly:
        return _Files(source, source.sizes, source.locate, source.read)
    if isinstance(source, PythonSource) and (paths := _paths(source)):
        sizes = np.array([(stamp(path) or [0])[0] for path in paths], dtype=np.int64)
        return _Files(
            source,
            sizes,
            lambda rows: [(os.fsencode(paths[row]), 0) for row in rows.tolist()],
            lambda row: read_file(paths[row]),
        )
    return _Items(source)


def _paths(source: PythonSource) -> list[Path] | None:
    """The files behind a Python dataset's items, if it says which they are."""
    if not source.has_paths:
        return _image_folder_paths(source.dataset)
    images = [read_item(source.dataset, source.title, row).image for row in range(len(source))]
    paths = [image for image in images if isinstance(image, Path)]
    return paths if len(paths) == len(images) else None


def _image_folder_paths(dataset: Any) -> list[Path] | None:
    """For torchvision's ImageFolder, or a Subset of one, which would decode each item."""
    if (folders := sys.modules.get("torchvision.datasets")) is None:
        return None
    getter = type(dataset).__getitem__
    if getter is sys.modules["torch.utils.data"].Subset.__getitem__:
        paths = _image_folder_paths(dataset.dataset)
        return paths and [paths[index] for index in dataset.indices]
    is_stock = getter is folders.DatasetFolder.__getitem__
    return [Path(path) for path, _ in dataset.samples] if is_stock else None
