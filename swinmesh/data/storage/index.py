"""The index of a dataset's files: flat arrays in the cache, which every process maps."""

import hashlib
import json
import logging
import os
import shutil
import time
import unicodedata
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from rich.progress import TextColumn

from swinmesh.data.files import patiently
from swinmesh.data.settings import SPLITS
from swinmesh.data.storage.disk_cache import fill, locked
from swinmesh.data.storage.entries import (
    Entry,
    Scan,
    Storage,
    is_array,
    npy_files,
    read_entry,
    stamp,
)
from swinmesh.data.storage.source import Source, Split, Splits, class_order, digest_of
from swinmesh.runtime import heartbeat, ranks
from swinmesh.runtime.cache import cache_dir
from swinmesh.runtime.errors import InputFailed, UserError
from swinmesh.runtime.startup import without_collection
from swinmesh.runtime.terminal import progress
from swinmesh.runtime.text import as_unicode, one_line

log = logging.getLogger(__name__)

_FORMAT = "8"
MOST_CLASSES = 1_000_000
_COLUMNS = {
    "container": np.int32,
    "length": np.int64,
    "offset": np.int64,
    "storage": np.int8,
}
_SIZES_CHECKED, _CONTENTS_CHECKED = 10_000, 64
"""How many files of a split are checked at start-up. Each file's size is checked when read."""
# A run that is still going may yet start workers on an index that has been replaced.
_FEW_ARRAYS = 8
"""So many are more likely whole splits and their labels than images."""
_KEEP_STALE_SECONDS = 7 * 24 * 3600


class Listing(NamedTuple):
    """One split as a format finds it: files, and the name of each one's class."""

    format: str
    entries: list[Entry]
    labels: list[str]
    classes: Sequence[str] | None = None
    """All classes in the order of their labels, if the format sets one."""
    numbered: bool = False
    columns: Sequence[str] = ()
    """If it is set, each label is a row of these columns' cells."""
    legend: Sequence[str] = ()

    def by_path(self) -> dict[str, str]:
        return {entry.path: label for entry, label in zip(self.entries, self.labels, strict=True)}

    def folders(self) -> list[str]:
        return [entry.name.rpartition("/")[0].rpartition("/")[2] for entry in self.entries]


class Listings(NamedTuple):
    splits: dict[str, Listing]
    keys: str = ""
    has_test: bool = False


def numbered_listing(listing: Listing) -> Listing:
    """Treat all-numeric labels as class indices, so that a class without images keeps its own."""
    names = set(listing.labels)
    if not all(name.isdecimal() and int(name) < MOST_CLASSES for name in names):
        return listing
    plain = {name: str(int(name)) for name in names}
    return listing._replace(
        labels=[plain[label] for label in listing.labels],
        classes=[str(number) for number in range(max(map(int, names)) + 1)],
        numbered=True,
    )


class FileSource(Source):
    """Files in folders and archives. It pickles as a path, so workers share the mapped index."""

    encoded = True

    def __init__(self, root: str, folder: Path) -> None:
        self._root, self.folder = root, folder
        self.facts = json.loads((folder / "facts.json").read_text())
        self._arrays = {
            name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in (*_COLUMNS, "label", "names", "name_start")
        }
        self.labels = self._arrays["label"]

    def __reduce__(self) -> tuple[Any, ...]:
        return FileSource, (self._root, self.folder)

    def name(self, index: int) -> str:
        return as_unicode(self._entry(index).path)

    def read(self, index: int) -> bytes:
        entry = self._entry(index)
        if entry.storage == Storage.FILE:
            content = read_entry(self._root, entry)
            self._check_size(entry.path, len(content), entry.length)
            return content
        size = os.stat(os.path.join(self._root, entry.container)).st_size
        self._check_size(entry.container, size, self.facts["archives"][entry.container])
        return read_entry(self._root, entry)

    @property
    def sizes(self) -> NDArray[np.int64]:
        return self._arrays["length"]

    @property
    def is_stored_plainly(self) -> bool:
        """Whether each sample is a file or in a tar, so that `sizes` and `locate` describe it."""
        return bool(np.isin(self._arrays["storage"], (Storage.FILE, Storage.TAR)).all())

    def locate(self, rows: NDArray[np.int64]) -> list[tuple[bytes, int]]:
        """The file that holds each of these samples, and where in it the sample starts."""
        homes, names, starts = self._homes, self._arrays["names"].data, self._arrays["name_start"]
        columns = [self._arrays[name][rows] for name in ("container", "storage", "offset")]
        found = zip(*(c.tolist() for c in (*columns, starts[rows], starts[rows + 1])), strict=True)
        places = []
        for home, storage, offset, start, stop in found:
            name = bytes(names[start:stop])
            if storage != Storage.FILE:
                places.append((homes[home], offset))
            else:  # A list may name a file outside the dataset's folder.
                places.append((name if name[:1] == b"/" else homes[home] + b"/" + name, 0))
        return places

    @cached_property
    def _homes(self) -> list[bytes]:
        return [os.fsencode(os.path.join(self._root, name)) for name in self.facts["containers"]]

    def _check_size(self, name: str, size: int, indexed: int) -> None:
        if size != indexed:
            with suppress(OSError):
                (self.folder.parent / "stale").touch()
            raise InputFailed(
                f"{one_line(name)} has changed since {self._root} was indexed, from {indexed:,} "
                f"bytes to {size:,}. The next launch indexes it again."
            )

    def is_current(self) -> bool:
        """Spot-check file sizes, because overwriting a file does not change its folder's mtime."""
        for entry in map(self._entry, self._spread(_SIZES_CHECKED)):
            heartbeat.beat()
            if entry.storage == Storage.FILE:
                size, *_ = stamp(os.path.join(self._root, entry.path)) or [0]
                if size != entry.length:
                    return False
        return True

    def spot_check(self) -> str:
        digest = hashlib.sha256()
        for index in self._spread(_CONTENTS_CHECKED):
            with suppress(OSError):
                digest.update(patiently(partial(self.read, index), partial(self.name, index)))
        return digest.hexdigest()

    def _spread(self, count: int) -> range:
        return range(0, len(self), -(-len(self) // count))

    def digest(self) -> str:
        return self.facts["digest"]

    def _entry(self, index: int) -> Entry:
        container, length, offset, storage = (self._arrays[name].item(index) for name in _COLUMNS)
        start, stop = self._arrays["name_start"][index : index + 2]
        name = os.fsdecode(self._arrays["names"][start:stop].tobytes())
        return Entry(self.facts["containers"][container], name, length, offset, Storage(storage))


class LooseFiles(Source):
    """Files without labels or an index. Their paths start from the working directory."""

    encoded = True

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._workdir = os.getcwd()
        self.labels = np.full(len(entries), -1, dtype=np.int32)

    def name(self, index: int) -> str:
        return self._entries[index].path

    def read(self, index: int) -> bytes:
        entry = self._entries[index]
        if not entry.container:  # It was named by itself, so it may be a pipe.
            return Path(self._workdir, entry.name).read_bytes()
        return read_entry(self._workdir, entry)

    def digest(self) -> str:
        return digest_of(*(f"{entry.name} {entry.length}" for entry in self._entries))


def indexed(root: Path, key: str, find: Callable[[Scan], Listings]) -> Splits:
    """What `find` finds under `root`: from the cache, unless something it looked at has changed."""
    home = cache_dir().absolute() / "index" / digest_of(_FORMAT, str(root), key)
    if found := _load(root, home):
        return found
    # The garbage collector would go through a million entries again and again, and free none.
    with locked(home), without_collection():
        if found := _load(root, home):
            return found
        log.info("Indexing %s, once.", root)
        waiting = heartbeat.Wait(f"the files in {root}", heartbeat.last_read)
        with waiting, progress(TextColumn("{task.completed:,} files")) as bar:
            task = bar.add_task(f"Indexing {root.name}", total=None)
            scan, listings = _scanned(root, find, lambda count: bar.update(task, completed=count))
        for stale in home.glob("*"):
            if time.time() - stale.stat().st_mtime > _KEEP_STALE_SECONDS:
                shutil.rmtree(stale, ignore_errors=True)
        version = home / f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}"
        with heartbeat.Wait("the index to be written", is_progress=True):
            fill(version, lambda folder: _write(folder, scan, listings))
        record = json.loads((version / "scan.json").read_text())
        _report(record["notes"])
        return _open(root, version, record)


def _scanned(
    root: Path, find: Callable[[Scan], Listings], show: Callable[[int], None]
) -> tuple[Scan, Listings]:
    """Where `find` makes no dataset of the pictures, it may find one of nothing but arrays."""
    scan = Scan(root, show)
    try:
        with npy_files(are_images=False) as met:
            return scan, find(scan)
    except UserError as error:
        refusal = error
    if met.names and not isinstance(refusal, InputFailed):
        again = Scan(root, show)
        try:
            with npy_files(are_images=True):
                listings = find(again)
            if all(is_array(e.name) for own in listings.splits.values() for e in own.entries):
                return again, listings
        except UserError as error:
            if len(met.names) > _FEW_ARRAYS and not met.has_pictures:
                scan, refusal = again, error
    _report(scan.notes)  # They may say why a useful file was not used.
    raise refusal


def _load(root: Path, home: Path) -> Splits | None:
    try:
        version = max(path for path in home.iterdir() if not path.suffix)
        record = json.loads((version / "scan.json").read_text())
        splits = _open(root, version, record)
    except (OSError, ValueError, EOFError):  # There is none, or a part of it has been lost.
        return None
    with heartbeat.Wait(f"the files in {root}"):
        for path, then in record["stamps"].items():
            heartbeat.beat()
            if stamp(path) != then:
                return None
        sources = [cast(FileSource, getattr(splits, name).source) for name in record["splits"]]
        if (version / "stale").exists() or not all(source.is_current() for source in sources):
            return None
    _report(record["notes"])
    if os.access(version, os.W_OK):
        os.utime(version)
    return splits


def _open(root: Path, version: Path, record: dict[str, Any]) -> Splits:
    splits, formats = {}, []
    for name in record["splits"]:
        source = FileSource(str(root), version / name)
        facts = source.facts
        classes, columns, legend = (tuple(facts[key]) for key in ("classes", "columns", "legend"))
        splits[name] = Split(source, classes, facts["numbered"], columns, legend)
        formats.append(facts["layout"])
    train, val, test = map(splits.get, SPLITS)
    format = "; ".join(dict.fromkeys(formats))
    return Splits(format, train, val, test, record["keys"], record["has_test"])


def _report(notes: list[str]) -> None:
    if ranks.rank() == 0:  # Every rank has the same ones.
        for note in dict.fromkeys(notes):
            log.info("%s", note)


def _write(folder: Path, scan: Scan, listings: Listings) -> None:
    for name, listing in listings.splits.items():
        (folder / name).mkdir()
        _write_split(folder / name, listing, scan.root)
    record = listings._asdict() | {"splits": list(listings.splits)}
    record |= {"stamps": scan.stamps, "notes": scan.notes}
    (folder / "scan.json").write_text(json.dumps(record))


def _class_name(name: str) -> str:
    """One printable spelling, whatever the locale, and however macOS or a list writes accents."""
    return unicodedata.normalize("NFC", as_unicode(name))


def _write_split(folder: Path, listing: Listing, root: Path) -> None:
    spelling = {name: _class_name(name) for name in set(listing.labels)}
    if listing.classes is None:
        classes = class_order(set(spelling.values()))
    else:
        classes = tuple(map(_class_name, listing.classes))
    position = {name: label for label, name in enumerate(classes)}
    labels = np.array([position[spelling[name]] for name in listing.labels], dtype=np.int32)

    # By class and then by name, so that the order does not depend on how the files are packed.
    order = np.array(sorted(range(len(labels)), key=lambda row: listing.entries[row].name))
    # Cells have many spellings, so they count only once a target has read them.
    if not listing.columns:
        order = order[np.argsort(labels[order], kind="stable")]
    entries = [listing.entries[row] for row in order]
    containers = {name: n for n, name in enumerate(dict.fromkeys(e.container for e in entries))}
    names = [os.fsencode(entry.name) for entry in entries]
    arrays = {
        "label": labels[order],
        "names": np.frombuffer(b"".join(names), dtype=np.uint8),
        "name_start": np.cumsum([0, *map(len, names)], dtype=np.int64),
    }
    for column, dtype in _COLUMNS.items():
        values = (getattr(entry, column) for entry in entries)
        arrays[column] = np.fromiter(
            map(containers.get, values) if column == "container" else values, dtype
        )
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    archives = {entry.container for entry in entries if entry.storage != Storage.FILE}
    parts = [arrays["names"]] if listing.columns else [*classes, arrays["names"], arrays["label"]]
    facts = {
        "columns": listing.columns,
        "legend": listing.legend,
        "layout": listing.format,
        "classes": classes,
        "numbered": listing.numbered,
        "containers": list(containers),
        "archives": {name: (root / name).stat().st_size for name in archives},
        "digest": digest_of(*parts, arrays["length"]),
    }
    (folder / "facts.json").write_text(json.dumps(facts))
