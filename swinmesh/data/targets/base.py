"""What every kind of target does, and the kind that is one class."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.source import Floats, Integers, Source
from swinmesh.runtime.errors import UserError, first_few

if TYPE_CHECKING:  # Loader workers import this module, and no torch.
    import torch
    from torch import Tensor

Cells = Mapping[str, Sequence[str]]
"""Columns by name, each with one cell for every distinct label of a split."""
Values = tuple[tuple[str, ...], Floats]
"""The names of a model's outputs, and each distinct label's value for them: [labels, names]."""

NO_VALUE = re.compile(r"(?i)|na|#?n/a|nan|null|\?|-|#[a-z/0]+[!?]")
"""How people and spreadsheets write that a value is unknown."""
_QUOTED = re.compile("'[^']*'|\"[^\"]*\"")
_BETWEEN_ITEMS = r",|(?<=[\d.])\s+(?=[\d-])|\s+(?=True|False|nan)|(?<=nan)\s"
_STRATA, _LEAST_IN_STRATUM = 10, 20


class BadCell(Exception):
    """A label that cannot be read. `row` counts the distinct labels, and `why` follows the cell."""

    def __init__(self, column: str, row: int, why: str) -> None:
        self.column, self.row, self.why = column, row, why


class Mismatch(Exception):
    """A split has other columns or tags than are wanted. It holds what it has, and advice."""


class Target:
    """One number for each label column, or NaN if it is unknown. Override `parse` to read them."""

    can_be_smoothed = False

    def parse(self, cell: str) -> float:
        """The value of a cell that is not empty. Raise ValueError if it has none."""
        return float(cell)

    def readings(self, columns: Cells, headed: Sequence[str]) -> list[Sequence[str]]:
        """Each set of a list's columns that may be meant. `headed` are named like labels."""
        return [[name] for name in headed or columns]

    def notation(self, cells: Iterable[str], data: DataSettings) -> DataSettings:
        """`data`, with what the cells of all splits tell about how they are written."""
        return data

    def read(
        self, columns: Cells, names: Sequence[str] | None, legend: Sequence[str], data: DataSettings
    ) -> Values:
        """`names` are the outputs, if they are settled. `legend` names the places in a vector."""
        columns = in_order(as_vectors(columns, legend) or columns, names)
        values = [self.read_column(name, cells, data) for name, cells in columns.items()]
        return tuple(names or columns), np.stack(values, 1)

    def read_column(self, name: str, cells: Sequence[str], data: DataSettings) -> Floats:
        values = dict.fromkeys(cells, math.nan)
        for cell in values:
            if NO_VALUE.fullmatch(cell):
                continue
            try:
                if "\n" in cell:
                    raise ValueError("its lines in the list disagree")
                values[cell] = self.parse(cell) + 0.0
                if math.isinf(values[cell]):
                    raise ValueError("it is not finite")
            except ValueError as error:
                raise BadCell(name, cells.index(cell), str(error)) from None
        return np.array([values[cell] for cell in cells], np.float64)

    def strata(self, values: Floats) -> Integers:
        """The groups of images that each give their share to a hold-out: the deciles."""
        first = values[:, 0]
        known = first[~np.isnan(first)]
        count = min(_STRATA, len(known) // _LEAST_IN_STRATUM)
        edges = np.quantile(known, np.arange(1, count) / count) if count > 1 else known[:0]
        return np.searchsorted(edges, first)

    def statistics(self, train: Source, names: Sequence[str]) -> dict[str, list[Any]]:
        """What a task may know of the training split, with one entry for each output."""
        values = np.ma.masked_invalid(train.targets)
        moments = {"mean": values.mean(0), "std": values.std(0)}
        return {"counts": values.count(0).tolist()} | {k: v.tolist() for k, v in moments.items()}

    def check(self, train: Source, names: Sequence[str]) -> None:
        """Refuse a training split that there is nothing to learn from."""
        low, high = np.fmin.reduce(train.targets), np.fmax.reduce(train.targets)
        if constant := list(compress(names, ~(low < high))):
            raise UserError(
                f"No two training images differ in {first_few(constant)}, so there is nothing to "
                "learn. Set data.label_column to the columns that vary."
            )

    def remark(self, scored: Source, names: Sequence[str]) -> str:
        """What a reader of the scores must know about the split."""
        if scored.vectors is None or not (unknown := np.isnan(scored.vectors).all(0)).any():
            return ""
        return f"no scored image has a value for {first_few(compress(names, unknown.flat))}"

    def encode(self, labels: "Tensor", count: int, smooth: float, dtype: "torch.dtype") -> "Tensor":
        """[n, count] What the loss gets. Mixup then blends the rows of two images."""
        return labels.to(dtype)

    def caption(self, label: Any, names: Sequence[str]) -> str:
        return ", ".join(f"{value:.4g}" for value in label)


class Classes(Target):
    """One class for each image. The formats read it themselves, as a position among the names."""

    can_be_smoothed = True

    def statistics(self, train: Source, names: Sequence[str]) -> dict[str, list[Any]]:
        return {"counts": np.bincount(train.labels, minlength=len(names)).tolist()}

    def check(self, train: Source, names: Sequence[str]) -> None:
        if len(names) < 2:
            raise UserError(
                f"All images are of one class, {names[0]}, so any model would score 100 %. "
                "Point data.root at the folder that holds the class folders, or give the labels."
            )

    def encode(self, labels: "Tensor", count: int, smooth: float, dtype: "torch.dtype") -> "Tensor":
        targets = labels.new_full((len(labels), count), smooth / count, dtype=dtype)
        return targets.scatter_(1, labels[:, None], 1 - smooth + smooth / count)

    def caption(self, label: Any, names: Sequence[str]) -> str:
        return names[label]


class NoLabels(Target):
    """The images alone. Any labels are ignored, and the formats give each image `LABEL`."""

    LABEL = "image"

    def statistics(self, train: Source, names: Sequence[str]) -> dict[str, list[Any]]:
        return {"counts": []}


CLASSES = Classes()


def items(cell: str) -> list[str] | None:
    """The entries of a cell that holds a list or a set, as JSON, Python or NumPy writes one."""
    if cell == "set()":
        return []
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}") or re.match(r"\{[^,]*:", cell):
        return None
    with suppress(ValueError):
        return [v if isinstance(v, str) else json.dumps(v) for v in json.loads(cell)]
    inner = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell[1:-1]).strip()
    if quoted := _QUOTED.findall(inner):
        return None if _QUOTED.sub("", inner).strip(", ") else [text[1:-1] for text in quoted]
    return [part.strip() for part in re.split(_BETWEEN_ITEMS, inner) if part.strip()]


def as_vectors(columns: Cells, legend: Sequence[str]) -> Cells | None:
    """A column for each place, if the only column holds lists of one length."""
    cells, *others = columns.values()
    rows = [None if NO_VALUE.fullmatch(cell) else items(cell) or [] for cell in cells]
    lengths = {len(row) for row in rows if row is not None}
    if others or len(lengths) != 1 or not (length := lengths.pop()):
        return None
    names = next((own for own in (legend, columns) if len(own) == length), map(str, range(length)))
    return {name: [row[n] if row else "" for row in rows] for n, name in enumerate(names)}


def in_order(columns: Cells, names: Sequence[str] | None) -> Cells:
    """The columns for `names`: by their headers, or by position if one side has none."""
    if names is None:
        return columns
    heads = {head.casefold(): head for head in columns} | {head: head for head in columns}
    found = [heads.get(name) or heads.get(name.casefold(), "") for name in names]
    if len(names) == len(columns) and set(found) == set(columns):
        return {head: columns[head] for head in found}
    if len(names) == len(columns) and any(all(map(str.isdecimal, n)) for n in (names, columns)):
        return columns
    advice = "Give them the same names, or choose the columns with data.label_column."
    raise Mismatch(f"the columns {first_few(columns)}", advice)
