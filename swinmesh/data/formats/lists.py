"""A list of paths and labels: how it is split into cells, and which images it names."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats.columns import Columns, as_labels, is_header, no_such_column, position
from swinmesh.data.formats.description import Origin
from swinmesh.data.formats.labels import Labelled, split_names
from swinmesh.data.formats.names import SPLIT_OF, hinted_splits
from swinmesh.data.formats.places import Files, Place, Search, tidy_path
from swinmesh.data.formats.refusals import NotAList, Refusal, Unlabelled
from swinmesh.data.formats.tables import IMAGE_SUFFIX, PATH_THEN_REST, Row, Table, read_table
from swinmesh.data.settings import SPLITS, DataSettings
from swinmesh.data.storage.entries import Entry, Scan, is_image, is_litter, on_disk
from swinmesh.data.storage.index import Listing, numbered_listing
from swinmesh.data.targets.base import Classes, NoLabels, Target
from swinmesh.runtime.errors import UserError, first_few

_SAMPLE_ROWS = 60
_MOST_COLUMNS = 50
_INDEX = "", "Unnamed: 0"


class Parsed(NamedTuple):
    columns: Columns
    origin: Origin
    """The origin, with `images` set to where the images were found."""
    was_searched: bool
    """Whether the paths do not all fit one folder as they are written."""


class _Reading(NamedTuple):
    """One way to parse a list. The first three fields rank it, the most important first."""

    suffixed: bool
    files: int
    tidy: bool
    place: Place | Search
    delimiter: str
    column: int
    lines: set[int]


def parse_list(files: Files, origin: Origin, data: DataSettings) -> Parsed:
    scan = files.scan
    table = read_table(scan.watch(origin.paths[0]), data.encoding)
    with scan.holding_remarks():
        reading = _how_to_read(files, table, origin, data.path_column)
    place, column, wanted = reading.place, reading.column, origin.label_columns(data)
    rows = _rows(table, reading, wanted)
    find, found = _finder(files, table.path, place, column), []
    with scan.holding_remarks() as ties:
        for row in rows:
            scan.tick()
            found.append(find(row))
    if ties.doubts:  # No key says which of two files is meant.
        raise UserError(
            f"In {table.path}, {ties.doubts[0]}. Write the extensions in the list, or move the "
            "other files away."
        )
    # The rows below the first image that name none may name images in other folders.
    first = next((n for n, row in enumerate(rows) if found[n] or is_image(row.cell(column))), 0)
    is_short = None in found[first:] or _lost_row(rows[:first], rows[first:], column)
    if isinstance(place, Place) and origin.search and is_short:
        search = files.search(origin.search)
        more = [search.find(row.cell(column)) for row in rows]
        pairs = zip(found, more, strict=True)
        if more.count(None) < found.count(None) and all(new for old, new in pairs if old):
            place, found = search, more
    if isinstance(place, Search):
        scan.notes.append(
            f"The images of {table.path} are found by their names, in {first_few(place.paths)}."
        )
    above, body, entries = _locate(scan, table.path, rows, found, column, place)
    return Parsed(
        Columns.of(table.path, above, body, entries, column, wanted),
        origin._replace(images=place.paths, elsewhere=(), search=()),
        isinstance(place, Search),
    )


def labelled(scan: Scan, parsed: Parsed, target: Target) -> Labelled:
    columns, origin, _ = parsed
    path, entries = columns.path, columns.entries
    split = columns.split_column(columns.named_labels(columns.wanted))
    splits = None if split is None else split_names(columns.values[split], columns.where)
    if splits is None and (implied := columns.implied_splits()):
        if origin.is_shared or path.stem == "metadata":  # Hugging Face's list serves all splits.
            splits = split_names(implied[0], columns.where)
        else:
            scan.doubts.append(f"{path} is read as one split, though {implied[1]} may divide it.")
    listing = Listing(f"the list {path.name}", entries, [])
    if isinstance(target, NoLabels):
        listing = listing._replace(labels=[target.LABEL] * len(entries))
        return Labelled(listing, splits, columns.where)
    if isinstance(target, Classes):
        if found := columns.labels(split):
            return Labelled(listing._replace(labels=found[0]), splits, columns.where, found[1])
    elif cells := columns.cells(split, target):
        listing = listing._replace(labels=as_labels(cells.values()), columns=list(cells))
        return Labelled(listing, splits, columns.where, first_few(cells))
    folders = listing.folders()
    if not all(folders) or len(set(folders)) < 2 or SPLIT_OF.keys() >= set(folders):
        raise Unlabelled(f"{path} has no labels. Add a column with each image's class.")
    scan.notes.append(f"{path} has no labels, so each image's folder is its class.")
    return Labelled(listing._replace(labels=folders), splits, columns.where)


def by_position(listing: Listing, train: bool) -> Listing:
    """ImageNet's lists give each class by its number, and the training paths give its name."""
    listing = numbered_listing(listing)
    if not (train and listing.numbered and listing.classes):
        return listing
    folders = listing.folders()
    pairs = set(zip(listing.labels, folders, strict=True))
    if not len(pairs) == len(set(folders)) == len(dict(pairs)) == len(listing.classes):
        return listing
    names = dict(pairs)
    return Listing(listing.format, listing.entries, folders, [names[n] for n in listing.classes])


def _how_to_read(files: Files, table: Table, origin: Origin, wanted: str | None) -> _Reading:
    """The place, delimiter and column that lead to the most files."""
    path, samples = table.path, {}
    for delimiter in table.delimiters:
        with suppress(csv.Error):
            samples[delimiter] = list(islice(table.rows(delimiter), _SAMPLE_ROWS))
    choices = {delimiter: _path_columns(rows, wanted) for delimiter, rows in samples.items()}
    if wanted and not any(choices.values()):
        raise NotAList(no_such_column(path, "data.path_column", wanted, table.first_row()[1]))

    def rounds() -> Iterator[list[Place] | list[Search]]:
        yield list(map(files.place, origin.images))
        yield list(map(files.place, origin.elsewhere))
        yield [files.search(origin.search)] if origin.search else []

    for number, places in enumerate(rounds()):
        if not (readings := [r for place in places for r in _readings(place, samples, choices)]):
            continue
        readings = _without_row_numbers(readings, samples)
        best = max(readings, key=lambda reading: reading[:3])
        _refuse_ties(path, best, readings, are_places_guessed=number > 0)
        return best
    rows = samples.get(table.delimiters[-1], [])
    example = next((row for row in [*rows, *rows[-1:]] if "." in "".join(row.cells)), None)
    line = f" Line {example.line} is {' '.join(example.cells)[:120]!r}." if example else ""
    raise NotAList(
        f"{path} names no image that is there.{line} Each line needs the path of an image, or a "
        f"name that only one image in {first_few(origin.search or origin.images)} has."
    )


def _without_row_numbers(readings: list[_Reading], samples: dict[str, list[Row]]) -> list[_Reading]:
    """pandas writes the rows' numbers first, and those may be images' ids too."""
    most = max(reading.files for reading in readings)
    named = [r for r in readings if r.column or samples[r.delimiter][0].cells[0] not in _INDEX]
    return named if any(2 * reading.files > most for reading in named) else readings


def _refuse_ties(
    path: Path, best: _Reading, readings: list[_Reading], are_places_guessed: bool
) -> None:
    for other in readings:
        if other.suffixed != best.suffixed or other.delimiter != best.delimiter:
            continue
        if are_places_guessed and other.place != best.place and other.lines == best.lines:
            pair = best.place.paths[0], other.place.paths[0]
            raise Refusal(
                f"The paths in {path} fit both {pair[0]} and {pair[1]}. Set "
                "data.train_images, data.val_images or data.test_images to the right one.",
                ({f"{split}_images": str(place) for split in SPLITS} for place in pair),
            )
        is_close = other.files > max(1, 0.9 * best.files)
        if other.place == best.place and other.column != best.column and is_close:
            numbers = sorted((best.column + 1, other.column + 1))
            raise Refusal(
                f"Columns {numbers[0]} and {numbers[1]} of {path} both name images. "
                "Set data.path_column to the right one.",
                ({"path_column": str(number)} for number in numbers),
            )


def _path_columns(rows: list[Row], wanted: str | None) -> list[int]:
    if wanted is None:
        return list(range(min(_MOST_COLUMNS, max((len(row.cells) for row in rows), default=0))))
    found = (position(wanted, row.cells) for row in rows)
    return list(islice((column for column in found if column is not None), 1))


def _readings(
    place: Place | Search, samples: dict[str, list[Row]], choices: dict[str, list[int]]
) -> Iterator[_Reading]:
    for delimiter, rows in samples.items():
        for column in choices[delimiter]:
            names = set(filter(place.find, {row.cell(column) for row in rows}))
            if hits := [row for row in rows if row.cell(column) in names]:
                # Spaces separate columns only if no path or label has one of its own.
                even = delimiter != " " or len({len(row.cells) for row in hits}) == 1
                rank = any(map(is_image, names)), len(names), even and len(hits[0].cells) > 1
                yield _Reading(*rank, place, delimiter, column, {row.line for row in hits})


def _rows(table: Table, reading: _Reading, wanted: Sequence[str]) -> list[Row]:
    try:
        rows = list(table.rows(reading.delimiter))
    except csv.Error as error:
        raise UserError(
            f"Cannot read {table.path}: {error}. Look for a quote that is not closed."
        ) from None
    for row in rows if '"' in table.text else ():
        # A quoted cell may span lines, but an image name in a later line means an unclosed quote.
        if any("\n" in cell and IMAGE_SUFFIX.search(cell.partition("\n")[2]) for cell in row.cells):
            raise UserError(f"{table.path}, line {row.line}: a quote is not closed. Close it.")
    if reading.delimiter not in (" ", PATH_THEN_REST) or reading.column:
        return rows
    body = [row.cells for row in rows if row.line >= min(reading.lines) and row.cells[0][0] != "#"]
    if reading.delimiter == " ":
        # The rest of the line is one label, unless it is the same few columns throughout.
        sample = [cell for cells in body[:_SAMPLE_ROWS] for cell in cells[1:]]
        are_words = all(cell[0].isalpha() and cell.lower() not in SPLIT_OF for cell in sample)
        has_header = len(rows[0].cells) == len(body[0]) and rows[0].line not in reading.lines
        is_phrase = len(body[0]) > 2 and are_words and not (wanted or has_header)
        if len(set(map(len, body))) == 1 and not is_phrase:
            return rows
        rows = list(table.rows(PATH_THEN_REST))
    labels = {cells[-1] for _, cells in rows if len(cells) > 1 and not is_header(cells)}
    if all(" " in text and SPLIT_OF.keys() & {*text.lower().split()} for text in labels or [""]):
        raise UserError(
            f"{table.path} has a split and a label with spaces in each line. Separate the columns "
            "with commas or tabs."
        )
    return rows


def _finder(
    files: Files, path: Path, place: Place | Search, column: int
) -> Callable[[Row], Entry | None]:
    """One list may serve train/ and val/, with names that start from each row's own split."""
    folder, beside = place.paths[0], {}
    if folder.name.lower() in SPLIT_OF and folder.is_dir() and not hinted_splits(path.name):
        named = {SPLIT_OF.get(other.name.lower()): other for other in folder.parent.glob("*/")}
        others = {word: named.get(split, folder) for word, split in SPLIT_OF.items()}
        beside = {word: files.place(other) for word, other in others.items() if other != folder}

    def find(row: Row) -> Entry | None:
        for cell in row.cells if beside else ():
            if (own := beside.get(cell.lower())) and (entry := own.find(row.cell(column))):
                return entry
        return place.find(row.cell(column))

    return find


def _locate(
    scan: Scan,
    path: Path,
    rows: list[Row],
    found: list[Entry | None],
    column: int,
    place: Place | Search,
) -> tuple[list[Row], list[Row], list[Entry]]:
    """The rows above the table, the rows that name an image, and those images."""
    above: list[Row] = []
    body: list[Row] = []
    entries, missing, folder = [], [], place.paths[0]
    for row, entry in zip(rows, found, strict=True):
        name = entry.name if entry else tidy_path(row.cell(column)).removeprefix(f"{folder}/")
        if name != "." and is_litter(name[name.rfind("/") + 1 :]):
            continue
        if entry is None:
            is_comment = row.cells[0].startswith("#")
            if (is_comment and body) or any(row.cells == other.cells for other in above):
                continue
            if not body and (is_comment or not is_image(name)):
                above.append(row)
                continue
            if not is_image(name) or "\n" in name or isinstance(place, Search) or folder.is_file():
                raise _not_an_image(path, row, column, place)
            missing.append(row)
            entry = Entry(scan.relative(folder), on_disk(name), 0)
        body.append(row)
        entries.append(entry)
    if lost := _lost_row(above, body, column):
        raise _not_an_image(path, lost, column, place)
    marked = [row for row in body if row.cells[0].startswith("#")] if column else []
    if 0 < len(marked) < len(body):
        raise UserError(
            f"{path}, line {marked[0].line}: is this a comment, or is {marked[0].cells[0]!r} a "
            "value? Remove the line, or put the paths in the first column."
        )
    if folder.is_dir():
        for container, inside in {(e.container, e.name.rpartition("/")[0]) for e in entries}:
            scan.watch(scan.root / container / inside)
    if missing:
        scan.notes.append(
            f"{path} names {len(missing)} files that are missing and count as damaged, the first "
            f"in line {missing[0].line}: {missing[0].cell(column)}."
        )
    return above, body, entries


def _not_an_image(path: Path, row: Row, column: int, place: Place | Search) -> UserError:
    what = "the name of just one image" if isinstance(place, Search) else "an image"
    return UserError(
        f"{path}, line {row.line}: {row.cell(column)[:120]!r} is not {what} in "
        f"{first_few(place.paths)}. Mend or remove the line."
    )


def _lost_row(above: list[Row], body: list[Row], column: int) -> Row | None:
    """A data row that was mistaken for a title, as its file is missing and has no extension."""
    body = body[:1000]
    if not above or all(is_image(row.cell(column)) for row in body):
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
        if (fits and not is_header(row.cells)) or values & set(enumerate(row.cells)):
            return row
        below_header |= len(row.cells) > 1 and is_header(row.cells)
    return None
