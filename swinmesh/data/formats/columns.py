"""Find the label column of a list, and check that its values are valid classes."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats.names import TRAIN, VALIDATION, words
from swinmesh.data.formats.refusals import Unlabelled
from swinmesh.data.formats.tables import Row, label_text
from swinmesh.errors import UserError, first_few, suggest

ONE_HOT = "_classes.csv"
"""Roboflow's list, with a column for each class."""
_LABEL_HEADS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target"),
    *("classid", "labelid", "classindex", "labelindex", "categoryid"),
)
_SPLIT_HEADS = ("split", "set", "subset", "partition")
_OTHER_SPLIT_HEADS = (
    "isvalid",
    "isval",
    "istest",
    "istrain",
    "usage",
    "phase",
    "datasplit",
    "dataset",
)
_COUNTER_HEADS = ("id", "index", "unnamed", "no", "row")
_NO_VALUE = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "?", "-"})


class Columns(NamedTuple):
    labels: list[str] | None
    splits: list[str] | None


def position(name: str, heads: Sequence[str]) -> int | None:
    """The index of the column that `name` means: a header, or else a number from 1."""
    for spelt in (heads, [head.casefold() for head in heads]):
        for wanted in (name, name.casefold()):
            if wanted in spelt:
                return spelt.index(wanted)
    return int(name) - 1 if name.isdecimal() and 0 < int(name) <= len(heads) else None


def no_such_column(path: Path, key: str, name: str, heads: Sequence[str]) -> str:
    return (
        f"{path} has no column for {key}={name}.{suggest(name, heads)} "
        f"Its columns begin with {first_few(heads, 10)}."
    )


def find_columns(
    path: Path, above: list[Row], body: list[Row], paths: int, wanted: str | None
) -> Columns:
    """Each row's label and split, given the column of the paths, and perhaps the labels' name."""
    headed = [row for row in above if len(row.cells) > 1 and row.cell(paths)]
    known = [row for row in headed if wanted in row.cells] or list(filter(is_header, headed))
    header = (known or headed or [Row(0, [])])[-1]
    width = len(header.cells) if known else max(len(header.cells), len(body[0].cells))
    count = max(width, len(body[0].cells))
    values = {c: [row.cell(c) for row in body] for c in range(count) if c != paths}
    heads = {column: _head(header.cell(column)) for column in values}
    if wide := next((row for row in body if len(row.cells) > max(width, paths + 1)), None):
        raise UserError(
            f"{path}, line {wide.line}: there are more cells than in line "
            f"{header.line or body[0].line}. Put quotes around a value that holds the separator."
        )
    if wanted is None:
        values = {c: cells for c, cells in values.items() if any(cells) or heads[c] == "label"}
        named = [column for column in values if heads[column] in _LABEL_HEADS]
        if path.name == ONE_HOT:  # Its classes may be called anything, such as "target".
            named, heads = [], dict.fromkeys(heads, "")
        named.sort(key=lambda column: _LABEL_HEADS.index(heads[column]))
    elif (chosen := position(wanted, list(map(header.cell, range(count))))) in values:
        values = {c: cells for c, cells in values.items() if any(cells) or c == chosen}
        named = [column for column in values if column == chosen]
    else:
        cells = header.cells or body[0].cells
        raise Unlabelled(no_such_column(path, "data.label_column", wanted, cells))

    def names_splits(column: int) -> bool:
        return {cell.lower() for cell in values[column]} <= {*TRAIN, *VALIDATION}

    def counts_rows(column: int) -> bool:
        cells = values[column]
        counter = cells[0] in ("0", "1") and cells == [
            str(int(cells[0]) + n) for n in range(len(cells))
        ]
        return heads[column] in _COUNTER_HEADS or (counter and len(values) > 1 and column == 0)

    rest = [column for column in values if column not in named]
    split = next((c for c in rest if heads[c] in _SPLIT_HEADS or names_splits(c)), None)
    splits = None if split is None else [cell.lower() for cell in values[split]]
    options = named or [column for column in rest if column != split and not counts_rows(column)]
    if not options:
        return Columns(None, splits)
    every = [column for column in values if column != split and not counts_rows(column)]
    if wanted is None and len(every) > 2 and _one_flag_per_row(values[column] for column in every):
        named, options = [], every  # One-hot, even if a column is named class_0 or target.
    flags = {header.cell(column): values[column] for column in options}
    is_one_hot = not named and len(flags) == len(options) > 1 and all(flags)
    binary = ({*map(label_text, set(cells))} <= {"0", "1"} for cells in flags.values())
    if is_one_hot and (path.name == ONE_HOT or all(binary)):
        return Columns(list(_one_hot(path, body, flags)), splits)
    # Columns such as class_id and class_name may say the same thing.
    pairs = set(zip(*(values[column] for column in options), strict=True))
    agree = bool(named) and all(len(set(values[column])) == len(pairs) for column in options)
    if len(options) > 1 and not agree:
        raise UserError(
            f"{path}, line {body[0].line}: the label could be "
            f"{' or '.join(repr(body[0].cell(column)) for column in options[:10])}. Set "
            f"data.label_column, such as to {header.cell(options[0]) or options[0] + 1}."
        )
    if cut := next((row for row in body if "\n" in row.cell(options[0])), None):
        raise UserError(f"{path}, line {cut.line}: the label has a line break. Mend its quotes.")
    return Columns(list(map(label_text, values[options[0]])), splits)


def _one_flag_per_row(columns: Iterable[list[str]]) -> bool:
    return all(
        sorted(filter("0".__ne__, map(label_text, row))) == ["1"]
        for row in zip(*columns, strict=True)
    )


def _one_hot(path: Path, body: list[Row], flags: dict[str, list[str]]) -> Iterator[str]:
    for row, *cells in zip(body, *flags.values(), strict=True):
        if odd := [cell for cell in cells if label_text(cell) not in ("0", "1")]:
            raise UserError(f"{path}, line {row.line}: {odd[0]!r} is neither 0 nor 1.")
        marked = [name for name, cell in zip(flags, cells, strict=True) if label_text(cell) == "1"]
        if len(marked) != 1:
            raise UserError(
                f"{path}, line {row.line}: it is marked as {first_few(marked) or 'nothing'}. "
                "An image has one class: mend or remove the line, or set data.label_column to the "
                "one column to learn."
            )
        yield label_text(marked[0])


def is_header(row: Row) -> bool:
    return any(_head(cell) in _LABEL_HEADS for cell in row.cells)


def _head(cell: str) -> str:
    return "".join(words(cell))


def check_labels(path: Path, body: list[Row], labels: list[str]) -> None:
    if {label.lower() for label in set(labels)} <= {*_NO_VALUE, "-1"}:  # As in a hidden test split.
        raise Unlabelled(
            f"{path}, line {body[0].line}: {labels[0]!r} is no label, nor is any other."
        )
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


def unused_splits(path: Path, above: list[Row], body: list[Row]) -> Iterator[str]:
    """A warning for a column such as fastai's `is_valid`."""
    for column, head in enumerate(above[-1].cells if above else ()):
        if _head(head) in _OTHER_SPLIT_HEADS and len({row.cell(column) for row in body}) > 1:
            yield (
                f"The column {head} of {path} looks like a split, and is not used. Head it split "
                "and write train, val or test in it, or make lists for data.train and data.val."
            )


def tags(path: Path, labels: Iterable[str]) -> Iterator[str]:
    """A warning if labels such as `cat|animal`, `[1, 4]` or `haze road` look like several."""
    names = set(labels)

    def is_several(label: str) -> bool:
        parts = re.split(r"[ ,+/]+", label)
        known = all(part in names or part.isdecimal() for part in parts)
        return bool(re.search(r"\w\s*[|;]\s*\w|^\[.*,.*]$", label)) or (len(parts) > 1 and known)

    if several := sorted(filter(is_several, names)):
        yield (
            f"Labels in {path} look like several tags: {first_few(several, 3)}. Each combination "
            "is taken as a class of its own. If an image has one class, name its column with "
            "data.label_column."
        )
