"""A CSV or text list of paths and labels."""

import csv
import posixpath
import re
import stat
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats import tables
from swinmesh.data.formats.folders import Unlabelled, gather
from swinmesh.data.formats.names import TRAIN, VALIDATION
from swinmesh.data.formats.tables import NotAList, Row
from swinmesh.data.storage.entries import Entry, Scan, is_image, is_litter, on_disk
from swinmesh.data.storage.files import patiently
from swinmesh.data.storage.index import Listing, numbered_listing
from swinmesh.errors import InputFailed, UserError

LISTS = (".csv", ".tsv", ".txt")
_SAMPLE_ROWS = 60
_MOST_COLUMNS = 50
_LEFT_OFF_SUFFIXES = (".jpg", ".JPEG", ".png", ".jpeg", ".JPG", ".tif")
_NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "-"})


class _Place(NamedTuple):
    """A folder or archive that a list's paths may start from."""

    path: Path
    find: Callable[[str], Entry | None]


class _Reading(NamedTuple):
    """A way to read a list. The first three fields say how well it does, in order of weight."""

    suffixed: bool
    files: int
    tidy: bool
    place: _Place
    delimiter: str
    column: int


def read_list(scan: Scan, path: Path, near: list[Path], far: list[Path]) -> dict[str, Listing]:
    """A listing for each word in the list's split column, or one under "" if it has none.

    Its paths start from the first of `near` that fits best, or else from one of `far`.
    """
    text = tables.read_text(scan.watch(path))
    *_, place, delimiter, column = _how_to_read(scan, path, text, near, far)
    try:
        rows = list(tables.rows(text, delimiter))
    except csv.Error as error:
        raise UserError(
            f"Cannot read {path}: {error}. Look for a quote that is not closed."
        ) from None
    for row in rows:
        # A note may run over several lines, but not over lines that belong to the table.
        if any(tables.IMAGE_SUFFIX.search(cell.partition("\n")[2]) for cell in row.cells):
            raise UserError(f"{path}, line {row.line}: a quote is not closed. Close or remove it.")
    above, body, entries = _locate(scan, path, rows, column, place)
    label_column, split_column = tables.find_columns(path, above, body, column)
    if label_column is None:
        labels = [posixpath.basename(posixpath.dirname(entry.name)) for entry in entries]
        if not all(labels) or len(set(labels)) < 2:
            raise Unlabelled(f"{path} has no labels. Add a column with each image's class.")
        scan.warnings.append(f"{path} has no labels, so each image's folder is taken as its class.")
    else:
        labels = [tables.label_text(row.cell(label_column)) for row in body]
        if cut := next((row for row in body if "\n" in row.cell(label_column)), None):
            raise UserError(
                f"{path}, line {cut.line}: the label has a line break. Mend its quotes."
            )
    _check_labels(path, body, labels)

    listings: dict[str, Listing] = {}
    seen: dict[tuple[str, str], tuple[int, str]] = {}
    for row, entry, label in zip(body, entries, labels, strict=True):
        split = "" if split_column is None else row.cell(split_column).lower()
        if split_column is not None and split not in TRAIN + VALIDATION:
            raise UserError(f"{path}, line {row.line}: the split is {split!r}. Write train or val.")
        line, first = seen.setdefault((split, entry.name), (row.line, label))
        if first != label:
            raise UserError(
                f"{path}, line {row.line}: {entry.name} is {label!r} here and {first!r} in line "
                f"{line}. An image has one label: remove one of the lines."
            )
        if line == row.line:
            listing = listings.setdefault(split, Listing(f"the list {path.name}", [], []))
            listing.entries.append(entry)
            listing.labels.append(label)
    if repeats := len(body) - len(seen):
        scan.warnings.append(f"{path} repeats {repeats} of its lines. Each image counts once.")
    return listings


def by_position(listing: Listing, train: bool) -> Listing:
    """ImageNet's lists give each class by its number, and the training paths give its name."""
    listing = numbered_listing(listing)
    if not (train and listing.numbered and listing.classes):
        return listing
    folders = [posixpath.basename(posixpath.dirname(entry.name)) for entry in listing.entries]
    pairs = set(zip(listing.labels, folders, strict=True))
    if not len(pairs) == len(set(folders)) == len(dict(pairs)) == len(listing.classes):
        return listing
    names = dict(pairs)
    return Listing(listing.format, listing.entries, folders, [names[n] for n in listing.classes])


def _how_to_read(scan: Scan, path: Path, text: str, near: list[Path], far: list[Path]) -> _Reading:
    """The place, delimiter and column that lead to the most files."""
    samples = {}
    for delimiter in tables.DELIMITERS:
        with suppress(csv.Error):
            samples[delimiter] = list(islice(tables.rows(text, delimiter), _SAMPLE_ROWS))

    for paths in (near, far):
        places = [_place(scan, where) for where in paths]
        readings = [reading for place in places for reading in _readings(place, samples)]
        if not readings:
            continue
        best = max(readings, key=lambda reading: reading[:3])
        for other in readings:
            if other.delimiter != best.delimiter or other.suffixed != best.suffixed:
                continue
            if other.place != best.place and other.files == best.files and paths is far:
                raise UserError(
                    f"The paths in {path} fit both {best.place.path} and {other.place.path}. "
                    "Write them from the list's own folder."
                )
            close = other.files > max(1, 0.9 * best.files)
            if other.place == best.place and other.column != best.column and close:
                raise UserError(
                    f"Columns {best.column + 1} and {other.column + 1} of {path} both name images. "
                    "Keep one column of paths, and write them with their extensions."
                )
        return best
    rows = samples.get(tables.PATH_THEN_REST, [])
    example = next((row for row in rows if "." in "".join(row.cells)), None)
    line = f" Line {example.line} is {' '.join(example.cells)[:120]!r}." if example else ""
    raise NotAList(
        f"{path} names no image that is there.{line} "
        f"Each line needs a label, and a path that is absolute or starts from {path.parent}."
    )


def _readings(place: _Place, samples: dict[str, list[Row]]) -> Iterator[_Reading]:
    for delimiter, rows in samples.items():
        for column in range(min(_MOST_COLUMNS, max((len(row.cells) for row in rows), default=0))):
            if hits := [row for row in rows if _find(place, row.cell(column))]:
                names = {row.cell(column) for row in hits}
                # Spaces separate columns only if no path or label has one of its own.
                even = delimiter != " " or len({len(row.cells) for row in hits}) == 1
                tidy = even and len(hits[0].cells) > 1
                yield _Reading(
                    any(map(is_image, names)), len(names), tidy, place, delimiter, column
                )


def _place(scan: Scan, path: Path) -> _Place:
    if not path.is_dir():
        entries = gather(scan, [path])
        unwrapped = {entry.name.partition("/")[2]: entry for entry in entries}
        return _Place(path, (unwrapped | {entry.name: entry for entry in entries}).get)
    container = scan.relative(path)

    def find(name: str) -> Entry | None:
        try:
            status = patiently((file := path / name).stat, lambda: file)
        except InputFailed:
            raise
        except (OSError, ValueError):
            return None
        return Entry(container, name, status.st_size) if stat.S_ISREG(status.st_mode) else None

    return _Place(path, find)


def _spelt(cell: str, folder: Path) -> str:
    """An absolute path is made relative where it can be, so that a copy has the same names."""
    return posixpath.normpath(cell.replace("\\", "/")).removeprefix(f"{folder}/")


def _find(place: _Place, cell: str) -> Entry | None:
    name = _spelt(cell, place.path)
    spellings = dict.fromkeys([name, *(unicodedata.normalize(f, name) for f in ("NFC", "NFD"))])
    for suffix in ("",) if is_image(name) else _LEFT_OFF_SUFFIXES:
        for spelling in spellings:
            if entry := place.find(on_disk(spelling + suffix)):
                return entry
    return None


def _locate(
    scan: Scan, path: Path, rows: list[Row], column: int, place: _Place
) -> tuple[list[Row], list[Row], list[Entry]]:
    """The rows above the table, the rows that name an image, and those images."""
    above: list[Row] = []
    body: list[Row] = []
    entries, missing = [], []
    in_folder = place.path.is_dir()
    for row in rows:
        scan.tick()
        name = _spelt(row.cell(column), place.path)
        entry = _find(place, name)
        if name != "." and is_litter(posixpath.basename(name)):
            continue
        if entry is None:
            if (row.cells[0].startswith("#") and body) or any(row.cells == r.cells for r in above):
                continue
            if not body and (not is_image(name) or row.cells[0].startswith("#")):
                above.append(row)
                continue
            if not is_image(name) or "\n" in name or not in_folder:
                raise _not_an_image(path, row, column, place)
            missing.append(row)
            entry = Entry(scan.relative(place.path), on_disk(name), 0)
        body.append(row)
        entries.append(entry)
    if lost := _lost_row(above, body, column):
        raise _not_an_image(path, lost, column, place)
    marked = [row for row in body if column and row.cells[0].startswith("#")]
    if 0 < len(marked) < len(body):
        raise UserError(
            f"{path}, line {marked[0].line}: is this a comment, or is {marked[0].cells[0]!r} a "
            "value? Remove the line, or put the paths in the first column."
        )
    if in_folder:
        for folder in {posixpath.dirname(entry.name) for entry in entries}:
            scan.watch(place.path / folder)
    if missing:
        scan.warnings.append(
            f"{path} names {len(missing)} files that are missing, the first in line "
            f"{missing[0].line}: {missing[0].cell(column)}."
        )
    return above, body, entries


def _not_an_image(path: Path, row: Row, column: int, place: _Place) -> UserError:
    return UserError(
        f"{path}, line {row.line}: {row.cell(column)[:120]!r} is not an image in {place.path}. "
        "Mend or remove the line."
    )


def _lost_row(above: list[Row], body: list[Row], column: int) -> Row | None:
    """Where names have no extension, a first row whose file is missing could pass for a title."""
    if all(is_image(row.cell(column)) for row in body):
        return None

    def pattern(row: Row) -> str:
        return re.sub(r"\w*\d\w*", "0", re.sub(r"[^/\\]*[/\\]", "/", row.cell(column)))

    patterns = {form for form in map(pattern, body) if "0" in form or "/" in form}
    values = {(n, cell) for row in body for n, cell in enumerate(row.cells) if n != column and cell}
    below_header = False
    for row in above:
        if row.cells[0].startswith("#") or not row.cell(column):
            continue
        fits = len(row.cells) == len(body[0].cells) and (below_header or pattern(row) in patterns)
        if (fits and not tables.is_header(row)) or values & set(enumerate(row.cells)):
            return row
        below_header |= len(row.cells) > 1 and tables.is_header(row)
    return None


def _check_labels(path: Path, body: list[Row], labels: list[str]) -> None:
    spellings: dict[str, tuple[int, str]] = {}
    for row, label in zip(body, labels, strict=True):
        if label.lower() in _NO_VALUE:
            raise UserError(
                f"{path}, line {row.line}: {label!r} is no label. Write the image's class, "
                "or remove the line. A class of that very name needs another."
            )
        key = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", label)))
        key = str(int(key)) if key.isdecimal() else key.casefold().rstrip(".")
        line, first = spellings.setdefault(key, (row.line, label))
        if first != label:
            raise UserError(
                f"{path}, line {row.line}: is {label!r} the class {first!r} of line {line}? "
                "Spell them the same way, or give them clearly different names."
            )
