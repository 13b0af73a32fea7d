"""Text tables as people, spreadsheets and scripts save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from swinmesh.data.formats.names import JSON_LINES
from swinmesh.data.formats.refusals import NotAList, NotText
from swinmesh.data.loading.decode import SUFFIXES
from swinmesh.data.storage.files import open_regular
from swinmesh.errors import UserError

MOST_LIST_BYTES, MOST_LINE_BYTES = 2**31, 2**20
PATH_THEN_REST = ""
DELIMITERS = ("\t", ",", ";", "|", " ", PATH_THEN_REST)
IMAGE_SUFFIX = re.compile("|".join(map(re.escape, sorted(SUFFIXES))), re.IGNORECASE)
_PATH_THEN_REST = re.compile(rf"(.*?(?:{IMAGE_SUFFIX.pattern}))\s+(.*)", re.IGNORECASE)
# With more candidates, detection mistakes Windows-1252 for similar code pages.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_ENCODING_ADVICE = "set data.encoding, such as to shift_jis, gbk, cp1251 or utf-8"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    path: Path
    text: str
    doubt: str
    """A warning if the detected encoding may be wrong, or else ""."""

    @property
    def delimiters(self) -> tuple[str, ...]:
        return (JSON_LINES,) if self.path.suffix.lower() == JSON_LINES else DELIMITERS

    def rows(self, delimiter: str) -> Iterator[Row]:
        """The rows that hold anything, without the space around cells or empty cells at the end."""
        lines = io.StringIO(self.text, newline=None)
        found = self._objects(lines) if delimiter == JSON_LINES else _separated(lines, delimiter)
        for line, cells in found:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)

    def first_row(self) -> Row:
        """The first row, split by the delimiter that gives the most cells."""
        rows = [Row(0, [])]
        for delimiter in self.delimiters[:4]:
            with suppress(csv.Error, StopIteration):
                rows.append(next(self.rows(delimiter)))
        return max(rows, key=lambda row: len(row.cells))

    def _objects(self, lines: io.StringIO) -> Iterator[Row]:
        """The first object's keys are the header."""
        keys: list[str] = []
        for line, text in enumerate(lines, 1):
            if not text.strip():
                continue
            try:
                record = dict(json.loads(text).items())
            except (ValueError, AttributeError, RecursionError):
                raise UserError(f"{self.path}, line {line}: it is not a JSON object.") from None
            if not keys:
                yield Row(line, keys := list(record))
            values = ("" if record.get(key) is None else record[key] for key in keys)
            yield Row(line, [v if isinstance(v, str) else json.dumps(v) for v in values])


def _separated(lines: io.StringIO, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter or " ", skipinitialspace=True)
    line = 1
    for cells in reader if delimiter else map(_path_then_rest, lines):
        yield Row(line, cells)
        line = reader.line_num + 1 if delimiter else line + 1


def _path_then_rest(line: str) -> list[str]:
    match = _PATH_THEN_REST.fullmatch(line.strip())
    return list(match.groups()) if match else line.split()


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


def read_table(path: Path, encoding: str | None) -> Table:
    raw = _read(path)
    match = from_bytes(raw, cp_isolation=_ENCODINGS).best() if encoding is None else None
    if not (chosen := encoding or (match and match.encoding)):
        raise NotText(f"{path} is neither UTF nor Windows-1252: {_ENCODING_ADVICE}.")
    try:
        text = raw.decode(chosen)
    except UnicodeError as error:
        raise NotText(f"{path} is not {chosen} ({error}): {_ENCODING_ADVICE}.") from None
    doubt = ""
    if match and chosen == "cp1252" and (odd := re.search(r"[^\0-\x7f]\w{0,20}", text)):
        doubt = f"{path} is read as Windows-1252. If {odd[0]!r} is wrong, {_ENCODING_ADVICE}."
    return Table(path, text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a\0"), doubt)


def label_text(cell: str) -> str:
    """A spreadsheet may turn 3 into 3.0, and a space into a no-break space."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(unicodedata.normalize("NFC", cell).split()))
