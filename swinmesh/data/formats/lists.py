"""A list of paths and labels: which images it names, and where they are."""

import csv
import posixpath
import re
import stat
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats import columns, tables
from swinmesh.data.formats.description import Origin
from swinmesh.data.formats.folders import gather
from swinmesh.data.formats.names import TRAIN, VALIDATION, split_folders
from swinmesh.data.formats.refusals import NotAList, Unlabelled
from swinmesh.data.formats.tables import Row, Table, read_table
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.entries import Entry, Scan, is_image, is_litter, on_disk
from swinmesh.data.storage.files import patiently
from swinmesh.data.storage.index import Listing, numbered_listing
from swinmesh.errors import InputFailed, UserError

METADATA = "metadata"
"""What Hugging Face calls its lists."""
_SAMPLE_ROWS = 60
_MOST_COLUMNS = 50
_LEFT_OFF_SUFFIXES = (".jpg", ".JPEG", ".png", ".jpeg", ".JPG", ".tif")


class _Place(NamedTuple):
    """A folder or archive that a list's paths may start from."""

    path: Path
    find: Callable[[str], Entry | None]


class _Reading(NamedTuple):
    """One way to parse a list. The first three fields rank it, the most important first."""

    suffixed: bool
    files: int
    tidy: bool
    place: _Place
    delimiter: str
    column: int


def read_list(scan: Scan, origin: Origin, data: DataSettings) -> tuple[dict[str, Listing], Path]:
    """The listings by split name, and the folder or archive that the list's paths start from.

    A list without a split column gives one listing, under "".
    """
    table = read_table(scan.watch(origin.paths[0]), data.encoding)
    try:
        found = _read(scan, table, origin, data)
    except UserError as error:
        raise type(error)(f"{error} {table.doubt}".rstrip()) from None
    scan.warnings += filter(None, [table.doubt])
    return found


def start_of(scan: Scan, origin: Origin, data: DataSettings) -> Path:
    """The folder or archive that a list's paths start from, judged by its first rows."""
    table = read_table(origin.paths[0], data.encoding)
    return _how_to_read(scan, table, origin, data.path_column).place.path


def _read(
    scan: Scan, table: Table, origin: Origin, data: DataSettings
) -> tuple[dict[str, Listing], Path]:
    path = table.path
    *_, place, delimiter, column = _how_to_read(scan, table, origin, data.path_column)
    try:
        rows = list(table.rows(delimiter))
    except csv.Error as error:
        raise UserError(
            f"Cannot read {path}: {error}. Look for a quote that is not closed."
        ) from None
    for row in rows:
        # A quoted cell may span lines, but an image name in a later line means an unclosed quote.
        if any(tables.IMAGE_SUFFIX.search(cell.partition("\n")[2]) for cell in row.cells):
            raise UserError(f"{path}, line {row.line}: a quote is not closed. Close or remove it.")
    above, body, entries = _locate(scan, path, rows, column, place)
    wanted = data.label_column or origin.label_column
    labels, splits = columns.find_columns(path, above, body, column, wanted)
    if labels is None:
        labels = [posixpath.basename(posixpath.dirname(entry.name)) for entry in entries]
        if not all(labels) or len(set(labels)) < 2:
            raise Unlabelled(f"{path} has no labels. Add a column with each image's class.")
        if not origin._replace(images=(place.path,)).is_in_meta:
            scan.warnings.append(
                f"{path} has no labels, so each image's folder is taken as its class."
            )
    if splits is None:
        scan.warnings += columns.unused_splits(path, above, body)
    columns.check_labels(path, body, labels)
    scan.warnings += columns.tags(path, labels)
    if splits is None and path.stem == METADATA:
        splits = _by_top_folder(entries)
    return _listings(scan, path, body, entries, labels, splits), place.path


def _by_top_folder(entries: list[Entry]) -> list[str] | None:
    """Hugging Face lets one list beside train/ and test/ serve both."""
    tops = [entry.name.partition("/")[0] for entry in entries]
    words = {name: word for word, name in split_folders(set(tops)).items()}
    return [words[top] for top in tops] if 1 < len(words) == len(set(tops)) else None


def _listings(
    scan: Scan,
    path: Path,
    body: list[Row],
    entries: list[Entry],
    labels: list[str],
    splits: list[str] | None,
) -> dict[str, Listing]:
    listings: dict[str, Listing] = {}
    seen: dict[tuple[str, str], tuple[int, str]] = {}
    for row, entry, label, split in zip(body, entries, labels, splits or repeat(""), strict=False):
        if splits and split not in TRAIN + VALIDATION:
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


def _how_to_read(scan: Scan, table: Table, origin: Origin, wanted: str | None) -> _Reading:
    """The place, delimiter and column that lead to the most files."""
    path, samples = table.path, {}
    for delimiter in table.delimiters:
        with suppress(csv.Error):
            samples[delimiter] = list(islice(table.rows(delimiter), _SAMPLE_ROWS))

    choices = {delimiter: _path_columns(rows, wanted) for delimiter, rows in samples.items()}
    if wanted and not any(choices.values()):
        heads = table.first_row().cells
        raise NotAList(columns.no_such_column(path, "data.path_column", wanted, heads))

    for paths in (origin.images, origin.elsewhere):
        places = [_place(scan, where) for where in paths]
        readings = [reading for place in places for reading in _readings(place, samples, choices)]
        if not readings:
            continue
        best = max(readings, key=lambda reading: reading[:3])
        for other in readings:
            if other.delimiter != best.delimiter or other.suffixed != best.suffixed:
                continue
            if (
                other.place != best.place
                and other.files == best.files
                and paths is origin.elsewhere
            ):
                raise UserError(
                    f"The paths in {path} fit both {best.place.path} and {other.place.path}. "
                    "Set data.train_images, data.val_images or data.test_images to the right one."
                )
            close = other.files > max(1, 0.9 * best.files)
            if other.place == best.place and other.column != best.column and close:
                raise UserError(
                    f"Columns {best.column + 1} and {other.column + 1} of {path} both name images. "
                    "Set data.path_column to the right one."
                )
        return best
    rows = samples.get(table.delimiters[-1], [])
    example = next((row for row in rows if "." in "".join(row.cells)), None)
    line = f" Line {example.line} is {' '.join(example.cells)[:120]!r}." if example else ""
    raise NotAList(
        f"{path} names no image that is there.{line} "
        f"Each line needs a label, and a path that is absolute or starts from {origin.images[-1]}."
    )


def _path_columns(rows: list[Row], wanted: str | None) -> list[int]:
    if wanted is None:
        return list(range(min(_MOST_COLUMNS, max((len(row.cells) for row in rows), default=0))))
    found = (columns.position(wanted, row.cells) for row in rows)
    return list(islice((column for column in found if column is not None), 1))


def _readings(
    place: _Place, samples: dict[str, list[Row]], choices: dict[str, list[int]]
) -> Iterator[_Reading]:
    for delimiter, rows in samples.items():
        for column in choices[delimiter]:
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


def _normalised_path(cell: str, folder: Path) -> str:
    """An absolute path is made relative where it can be, so that a copy has the same names."""
    return posixpath.normpath(cell.replace("\\", "/")).removeprefix(f"{folder}/")


def _find(place: _Place, cell: str) -> Entry | None:
    name = _normalised_path(cell, place.path)
    forms = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    # Competitions write /train/1.jpg for a path from the dataset's folder.
    spellings = dict.fromkeys([*forms, *(form.lstrip("/") for form in forms)])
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
        name = _normalised_path(row.cell(column), place.path)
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
    """A data row that was mistaken for a title, as its file is missing and has no extension."""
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
        if (fits and not columns.is_header(row)) or values & set(enumerate(row.cells)):
            return row
        below_header |= len(row.cells) > 1 and columns.is_header(row)
    return None
