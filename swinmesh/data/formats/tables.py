"""Text tables as people and spreadsheets save them, and which of their columns is which."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats.names import TRAIN, VALIDATION, words
from swinmesh.data.loading.decode import SUFFIXES
from swinmesh.data.storage.files import open_regular
from swinmesh.errors import UserError

MOST_LIST_BYTES, MOST_LINE_BYTES = 2**31, 2**20
PATH_THEN_REST = ""
DELIMITERS = ("\t", ",", ";", "|", " ", PATH_THEN_REST)
IMAGE_SUFFIX = re.compile("|".join(map(re.escape, sorted(SUFFIXES))), re.IGNORECASE)
_PATH_THEN_REST = re.compile(rf"(.*?(?:{IMAGE_SUFFIX.pattern}))\s+(.*)", re.IGNORECASE)
_LABEL_HEADS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target"),
    *("classid", "labelid", "classindex", "labelindex", "categoryid"),
)
_SPLIT_HEADS = ("split", "set", "subset", "partition")
_COUNTER_HEADS = ("id", "index", "unnamed", "no", "row")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class NotAList(UserError):
    """A text file that names no image which is there."""


def _read(path: Path) -> bytes:
    file, size = open_regular(path)
    with file:
        if size > MOST_LIST_BYTES:
            raise NotAList(f"{path} is too large for a list: over {MOST_LIST_BYTES >> 30} GiB.")
        line = 1
        while part := file.read(MOST_LINE_BYTES):
            if len(part) == MOST_LINE_BYTES and b"\n" not in part and b"\r" not in part:
                raise NotAList(f"{path}, line {line}: it is over {MOST_LINE_BYTES >> 20} MiB long.")
            line += part.count(b"\n")
        file.seek(0)
        return file.read()


def read_text(path: Path) -> str:
    raw = _read(path)
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), "utf-8")
    if encoding == "utf-8" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")  # What Excel saves on Windows.
    return text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a\0")


def rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, without the space around cells or empty cells at the end."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter or " ", skipinitialspace=True)
    line = 1
    for cells in reader if delimiter else map(_path_then_rest, lines):
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)
        line = reader.line_num + 1 if delimiter else line + 1


def _path_then_rest(line: str) -> list[str]:
    match = _PATH_THEN_REST.fullmatch(line.strip())
    return list(match.groups()) if match else line.split()


def label_text(cell: str) -> str:
    """A spreadsheet may turn 3 into 3.0, and a space into a no-break space."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(unicodedata.normalize("NFC", cell).split()))


def find_columns(
    path: Path, above: list[Row], body: list[Row], paths: int
) -> tuple[int | None, int | None]:
    """The columns of the labels and of the splits, given that of the paths."""
    headed = [row for row in above if len(row.cells) > 1 and row.cell(paths)]
    known = [row for row in headed if is_header(row)]
    header = (known or headed or [Row(0, [])])[-1]
    width = len(header.cells) if known else max(len(header.cells), len(body[0].cells))
    values = {
        column: [row.cell(column) for row in body]
        for column in range(max(width, len(body[0].cells)))
        if column != paths
    }
    heads = {column: _head(header.cell(column)) for column in values}
    values = {c: cells for c, cells in values.items() if any(cells) or heads[c] == "label"}
    if wide := next((row for row in body if len(row.cells) > max(width, paths + 1)), None):
        raise UserError(
            f"{path}, line {wide.line}: there are more cells than in line "
            f"{header.line or body[0].line}. Put quotes around a value that holds the separator."
        )

    def names_splits(column: int) -> bool:
        return {cell.lower() for cell in values[column]} <= {*TRAIN, *VALIDATION}

    def counts_rows(column: int) -> bool:
        cells = values[column]
        counter = cells[0] in ("0", "1") and cells == [
            str(int(cells[0]) + n) for n in range(len(cells))
        ]
        return heads[column] in _COUNTER_HEADS or (counter and len(values) > 1 and column == 0)

    named = sorted(
        (column for column in values if heads[column] in _LABEL_HEADS),
        key=lambda column: _LABEL_HEADS.index(heads[column]),
    )
    rest = [column for column in values if column not in named]
    split = next((c for c in rest if heads[c] in _SPLIT_HEADS or names_splits(c)), None)
    options = named or [column for column in rest if column != split and not counts_rows(column)]
    # Columns such as class_id and class_name may say the same thing.
    pairs = set(zip(*(values[column] for column in options), strict=True))
    agree = bool(named) and all(len(set(values[column])) == len(pairs) for column in options)
    if len(options) > 1 and not agree:
        raise UserError(
            f"{path}, line {body[0].line}: the label could be "
            f"{' or '.join(repr(body[0].cell(column)) for column in options)}. "
            "Give the file a header in which one column alone is named label."
        )
    return (options[0] if options else None), split


def is_header(row: Row) -> bool:
    return any(_head(cell) in _LABEL_HEADS for cell in row.cells)


def _head(cell: str) -> str:
    return "".join(words(cell))
