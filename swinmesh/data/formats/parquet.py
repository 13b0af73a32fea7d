"""Parquet shards as Hugging Face's `datasets` writes them: a column of images, one of labels.

Parquet compresses many images together, so one cannot be read without its neighbours. Each shard's
images are copied once into a flat file in the cache, where they are read like those of a tar.
"""

import json
import logging
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swinmesh import heartbeat
from swinmesh.cache import cache_dir
from swinmesh.data.formats import columns, imagenet, shards
from swinmesh.data.formats.description import Origin
from swinmesh.data.formats.names import TRAIN, VALIDATION
from swinmesh.data.formats.refusals import NotAList, Unlabelled
from swinmesh.data.formats.tables import Row, label_text
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.disk_cache import ALWAYS_UNPACKED, MOST_GROWTH, once
from swinmesh.data.storage.entries import Entry, Scan, Storage, damaged_archive, stamp
from swinmesh.data.storage.files import open_regular
from swinmesh.data.storage.index import Listing, numbered_listing
from swinmesh.data.storage.source import digest_of
from swinmesh.errors import UserError, first_few, require

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 64
_PATH_HEADS = "file_name", "path", "image"


def read(scan: Scan, origin: Origin, data: DataSettings) -> dict[str, Listing]:
    """The listings by split name, or one under "" if there is no split column."""
    arrow = require("pyarrow", "parquet", f"Reading {origin.paths[0].name}")
    scan.warnings += shards.gaps(path.name for path in origin.paths)
    found: list[tuple[str, Entry, str]] = []
    names: list[str] | None = None
    for path in origin.paths:
        try:
            shard = _Shard(scan.watch(path), data)
            if found and shard.classes != names:
                raise UserError(f"{path} has other classes than {origin.paths[0].name}.")
            names, labels = shard.classes, shard.labels()
            entries = shard.entries(scan, (*origin.images, path.parent)[0], labels, len(found))
            found += zip(shard.splits(), entries, labels, strict=True)
        except (arrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise damaged_archive(path, error) from error
    if not found:
        raise NotAList(f"{origin.paths[0]} has no rows.")
    if empty := [entry.path for _, entry, _ in found if not entry.length]:
        scan.warnings.append(
            f"{origin.paths[0]} has {len(empty):,} images that are missing: {first_few(empty, 3)}. "
            "If it names files, set data.train_images or data.val_images to their folder."
        )
    scan.warnings += columns.tags(origin.paths[0], [] if names else (row[2] for row in found))
    listings: dict[str, Listing] = {}
    for word, entry, label in found:
        if word not in listings:
            listings[word] = Listing("Parquet", [], [], names)
        listings[word].entries.append(entry)
        listings[word].labels.append(label)
    is_numbered = data.kind == "imagenet" and names is None
    return {w: numbered_listing(part) if is_numbered else part for w, part in listings.items()}


def holds_shards(folder: Path) -> bool:
    """Whether the folder has Parquet shards named as `datasets` or the hub names them."""
    return any(any(folder.glob(shape)) for shape in ("*-of-[0-9]*.parquet", "*/0000.parquet"))


class _Shard:
    def __init__(self, path: Path, data: DataSettings) -> None:
        from pyarrow.parquet import ParquetFile

        file, self._size = open_regular(path)
        self.path, self._file = path, ParquetFile(file)
        schema = self._file.schema_arrow
        try:
            features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
            named = {k: list(map(str, v["names"])) for k, v in features.items() if "names" in v}
        except (KeyError, TypeError, ValueError, AttributeError):
            named = {}
        held = [
            f.name for f in schema if re.match(r"struct<.*bytes: |(large_)?binary", str(f.type))
        ]
        images = held or [name for name in _PATH_HEADS if name in schema.names][:1]
        self._image = self._column("data.path_column", data.path_column, images, NotAList)
        headed = [name for name in schema.names if columns.is_header(Row(0, [name]))]
        fine = [name for name in named if name == "fine_label"]  # CIFAR-100 also has coarse ones.
        labels = [name for name in headed if name == "label"] or fine or list(named) or headed
        self._label = self._column("data.label_column", data.label_column, labels, Unlabelled)
        self.classes = imagenet.with_wnids(named[self._label]) if self._label in named else None
        if self.classes and len(set(self.classes)) < len(self.classes):
            self.classes = [f"{number} {name}" for number, name in enumerate(self.classes)]

    def _column(self, key: str, wanted: str | None, fit: list[str], lack: type[UserError]) -> str:
        heads = self._file.schema_arrow.names
        if wanted is not None:
            if (position := columns.position(wanted, heads)) is None:
                raise lack(columns.no_such_column(self.path, key, wanted, heads))
            return heads[position]
        if len(fit) != 1:
            message = f"{self.path} needs {key}, as one of {first_few(fit or heads, 10)}."
            raise UserError(message) if fit else lack(message)
        return fit[0]

    def _values(self, column: str) -> Iterator[Any]:
        for batch in self._file.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False):
            yield from batch.column(0).to_pylist()

    def splits(self) -> list[str]:
        if "split" in self._file.schema_arrow.names:
            words = [str(v).lower() for v in self._file.read(["split"]).column(0).to_pylist()]
            if set(words) <= {*TRAIN, *VALIDATION}:
                return words
        return [""] * self._file.metadata.num_rows

    def labels(self) -> list[str]:
        values = self._file.read([self._label]).column(0).to_pylist()
        if values and all(value in (-1, None) for value in values):  # As in a hidden test split.
            raise Unlabelled(f"{self.path} has no labels: {self._label} is -1 or empty throughout.")
        labels = []
        for row, value in enumerate(values, 1):
            if self.classes is not None:
                is_valid = isinstance(value, int) and 0 <= value < len(self.classes)
            else:
                is_valid = isinstance(value, str | int | float) and value not in (-1, "")
                is_valid = is_valid and value == value  # False for NaN.
            if not is_valid:
                raise UserError(f"{self.path}, row {row}: {self._label}={value!r:.80} is no class.")
            labels.append(self.classes[value] if self.classes else label_text(str(value)))
        return labels

    def entries(self, scan: Scan, place: Path, labels: list[str], before: int) -> Iterator[Entry]:
        """Entries named CLASS/FILE, as in class folders. An unnamed image gets its row number."""
        key = digest_of(str(self.path.resolve()), str((stamp(self.path) or [])[:2]), self._image)
        copy = cache_dir().absolute() / "unpacked" / f"{self.path.name}-{key}"
        once(copy, self._copy)
        container, offset = scan.relative(scan.watch(copy / "images")), 0
        rows = json.loads((copy / "rows.json").read_text())
        for row, ((name, length), label) in enumerate(zip(rows, labels, strict=True), before):
            scan.tick()
            if length is None and name:  # The table only names the file.
                scan.watch((file := place / name).parent)
                yield Entry(scan.relative(place), name, (stamp(file) or [0])[0])
                continue
            name = posixpath.basename(name or f"{row:09}")
            yield Entry(container, f"{label}/{name}", length or 0, offset, Storage.TAR)
            offset += length or 0

    def _copy(self, folder: Path) -> None:
        log.info("Copying the images of %s into %s, once.", self.path, folder.parent)
        rows = []
        with (folder / "images").open("wb") as file:
            for value in self._values(self._image):
                heartbeat.beat()
                if not isinstance(value, dict):
                    value = {"path" if isinstance(value, str) else "bytes": value}
                content = value.get("bytes")
                if not isinstance(content, bytes | None):
                    raise UserError(
                        f"{self._image} in {self.path} holds no images. Set data.path_column."
                    )
                rows.append((value.get("path"), None if content is None else file.write(content)))
                if file.tell() > max(MOST_GROWTH * self._size, ALWAYS_UNPACKED):
                    raise UserError(f"{self.path} grows to over {MOST_GROWTH} times its size.")
        (folder / "rows.json").write_text(json.dumps(rows))
