"""Parquet shards as Hugging Face's `datasets` writes them: a column of images, one of labels.

Parquet compresses many images together, so one cannot be read without its neighbours. Each shard's
images are copied once into a flat file in the cache, where they are read like those of a tar.
"""

import json
import logging
import posixpath
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from swinmesh.data.files import open_regular
from swinmesh.data.formats import columns, imagenet
from swinmesh.data.formats.description import Origin
from swinmesh.data.formats.labels import Labelled, is_split_column, label_text, split_names
from swinmesh.data.formats.names import is_of_one_split
from swinmesh.data.formats.refusals import NotAList, Refusal, Unlabelled
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.disk_cache import ALWAYS_UNPACKED, MOST_GROWTH, once
from swinmesh.data.storage.entries import Entry, Scan, Storage, damaged_archive, stamp
from swinmesh.data.storage.index import Listing
from swinmesh.data.storage.source import digest_of
from swinmesh.data.targets.base import Classes, NoLabels, Target
from swinmesh.data.targets.tags import are_flags
from swinmesh.runtime import heartbeat
from swinmesh.runtime.cache import cache_dir
from swinmesh.runtime.errors import UserError, first_few, require

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 64
_PATH_HEADS = "file_name", "path", "image"


def read(scan: Scan, origin: Origin, data: DataSettings, target: Target) -> Labelled:
    arrow = require("pyarrow", "parquet", f"Reading {origin.paths[0].name}")
    entries: list[Entry] = []
    labels: list[str] = []
    splits: list[str] = []
    starts, classes, heads = [], None, list[str]()
    by_class = isinstance(target, Classes)
    for path in origin.paths:
        try:
            shard = _Shard(scan.watch(path), data)
            if by_class:
                head, names, own = shard.classes()
                found = [head]
            elif isinstance(target, NoLabels):
                found, names, own = [""], None, [target.LABEL] * shard.rows
            else:
                cells = shard.cells(heads or data.label_columns, target)
                found, names, own = list(cells), None, columns.as_labels(cells.values())
            if entries and names != classes:
                raise UserError(f"{path} has other classes than {origin.paths[0].name}.")
            classes, heads, folders = names, found, own if by_class else [""] * len(own)
            starts.append(len(labels))
            entries += shard.entries(scan, (*origin.images, path.parent)[0], folders, len(labels))
            labels += own
            splits += shard.splits(heads)
        except (arrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise damaged_archive(path, error) from error
    if not entries:
        raise NotAList(f"{origin.paths[0]} has no rows.")

    def where(row: int) -> str:
        number = bisect_right(starts, row) - 1
        return f"{origin.paths[number]}, row {row - starts[number] + 1}"

    if missing := [entry.path for entry in entries if not entry.length]:
        problem = f"{origin.paths[0]} has {len(missing):,} images that are missing"
        if len(missing) == len(entries):
            raise NotAList(f"{problem}. Set data.train_images or data.val_images to their folder.")
        scan.notes.append(f"{problem}, and count as damaged: {first_few(missing, 3)}.")
    listing = Listing("Parquet", entries, labels, classes)
    if not (by_class or isinstance(target, NoLabels)):
        listing = listing._replace(columns=heads, legend=shard.legend(heads))
    return Labelled(listing, split_names(splits, where) if any(splits) else None, where, heads[0])


def holds_shards(folder: Path) -> bool:
    """Whether the folder has Parquet shards named as `datasets` or the hub names them."""
    return any(any(folder.glob(shape)) for shape in ("*-of-[0-9]*.parquet", "*/0000.parquet"))


def _as_cell(value: Any, names: dict[int, str]) -> str:
    """`names` are those of a column of class numbers."""
    if value is None or (names and value == -1):
        return ""
    if names and not isinstance(value, list):
        value = names.get(value, value) if are_flags(names.values()) else [value]
    if isinstance(value, list):
        return json.dumps([names.get(x, x) for x in value] if names else value, default=str)
    return str(value)


class _Shard:
    def __init__(self, path: Path, data: DataSettings) -> None:
        from pyarrow.parquet import ParquetFile

        file, self._size = open_regular(path)
        self.path, self._file = path, ParquetFile(file)
        schema, self.rows = self._file.schema_arrow, self._file.metadata.num_rows
        try:
            features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
            kinds = {
                k: v[0] if isinstance(v, list) else v.get("feature", v) for k, v in features.items()
            }
            named = {k: list(map(str, v["names"])) for k, v in kinds.items() if "names" in v}
        except (LookupError, TypeError, ValueError, AttributeError):
            named = {}
        self._named, self._wanted = named, next(iter(data.label_columns), None)
        held = [
            f.name for f in schema if re.match(r"struct<.*bytes: |(large_)?binary", str(f.type))
        ]
        images = held or [name for name in _PATH_HEADS if name in schema.names][:1]
        self._image = self._column("data.path_column", data.path_column, images, NotAList)
        self._headed = [name for name in schema.names if columns.is_header([name])]
        self._others = [name for name in schema.names if name not in (*held, self._image)]

    def _column(self, key: str, wanted: str | None, fit: list[str], lack: type[UserError]) -> str:
        heads = self._file.schema_arrow.names
        if wanted is not None:
            if (position := columns.position(wanted, heads)) is None:
                raise lack(columns.no_such_column(self.path, key, wanted, heads))
            return heads[position]
        if len(fit) != 1:
            message = f"{self.path} needs {key}, as one of {first_few(fit or heads, 10)}."
            options = ({key.removeprefix("data."): name} for name in fit)
            raise Refusal(message, options) if fit else lack(message)
        return fit[0]

    def _values(self, column: str) -> Iterator[Any]:
        for batch in self._file.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False):
            yield from batch.column(0).to_pylist()

    def _whole(self, column: str) -> list[Any]:
        return self._file.read([column]).column(0).to_pylist()

    def splits(self, labels: Sequence[str]) -> list[str]:
        """Each row's cell in the column of splits, if there is one beside those of the `labels`."""
        is_named = is_of_one_split(self.path)
        for field in self._file.schema_arrow:
            is_text = re.match(r"(large_)?string|dictionary", str(field.type)) and not is_named
            if field.name not in labels and (is_text or field.name.lower() == "split"):
                names = dict(enumerate(self._named.get(field.name, ())))
                cells = [str(names.get(value, value)).strip() for value in self._whole(field.name)]
                if cells and is_split_column(field.name, cells, self.path.name, True):
                    return cells
        return [""] * self.rows

    def cells(self, wanted: Sequence[str], target: Target) -> dict[str, list[str]]:
        """The columns that a target other than a class is in, as a list would have them."""

        def texts(column: str) -> list[str]:
            names = dict(enumerate(self._named.get(column, ())))
            return [_as_cell(value, names) for value in self._whole(column)]

        heads = [self._column("data.label_column", name, [], Unlabelled) for name in wanted]
        found = {head: texts(head) for head in heads or self._others}
        if not wanted:
            found = {head: own for head, own in found.items() if columns.may_be_labels(head, own)}
            found = columns.only_reading(self.path, found, self._headed, target)
        if not found:
            raise Unlabelled(f"{self.path} has no column of labels.")
        return found

    def legend(self, heads: Sequence[str]) -> Sequence[str]:
        """The tags that the only label column declares."""
        names = self._named.get(heads[0], ()) if len(heads) == 1 else ()
        return () if are_flags(names) else names

    def classes(self) -> tuple[str, list[str] | None, list[str]]:
        """The label column, the classes that it declares, and each row's class.

        That is "" for a row without one, as in a hidden test split.
        """
        named, headed = self._named, self._headed
        fine = [name for name in named if name == "fine_label"]  # CIFAR-100 also has coarse ones.
        fit = [name for name in headed if name == "label"] or fine or list(named) or headed
        column = self._column("data.label_column", self._wanted, fit, Unlabelled)
        classes = imagenet.with_wnids(named[column]) if column in named else None
        if classes and len(set(classes)) < len(classes):
            classes = [f"{number} {name}" for number, name in enumerate(classes)]
        labels = []
        for row, value in enumerate(self._whole(column), 1):
            if isinstance(value, list):
                raise UserError(
                    f"{self.path}, row {row}: {column} is a list. Use task=multilabel, or set "
                    "data.label_column to a column with one class for each image."
                )
            if value in (-1, None):
                labels.append("")
            elif classes is None and isinstance(value, str | int | float):
                labels.append(label_text(str(value)))
            elif classes and isinstance(value, int) and 0 <= value < len(classes):
                labels.append(classes[value])
            else:
                raise UserError(f"{self.path}, row {row}: {column}={value!r:.80} is no class.")
        return column, classes, labels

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
