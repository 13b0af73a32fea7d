"""From the labels that a format has found to a target's values."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.source import BETWEEN_CELLS, Split, Splits, View
from swinmesh.data.targets.base import BadCell, Cells, Mismatch, Target
from swinmesh.runtime import ranks
from swinmesh.runtime.errors import UserError, first_few

log = logging.getLogger(__name__)

_TITLES = {"train": "training", "val": "validation", "test": "test"}


def with_values(
    found: Splits, target: Target, names: Sequence[str] | None, data: DataSettings
) -> Splits:
    """Every split with values for the model's `names`, or else for those of the first split.

    Its `labels` are then the strata of a hold-out. Images without any known value are left out.
    """
    owner = "the model" if names else "the training split"
    splits: dict[str, Any] = {}
    cells = {key: _cells(split) for key in _TITLES if (split := getattr(found, key))}
    every = (cell for columns in cells.values() for column in columns.values() for cell in column)
    data = target.notation(every, data)
    for key, columns in cells.items():
        split, title = getattr(found, key), _TITLES[key]
        source, named = split.source, names or ()
        if not data.label_column:  # An empty column is a class only if another split says so.
            used = {head: own for head, own in columns.items() if any(own) or head in named}
            columns = used or columns
        legend = split.legend if split.columns else split.classes
        try:
            names, table = target.read(columns, names, legend, data)
        except BadCell as bad:
            image = source.name(int(np.argmax(source.labels == bad.row)))
            cell = columns.get(bad.column, split.classes)[bad.row].replace(BETWEEN_CELLS, ", ")
            where = f" in the column {bad.column}" if len(columns) > 1 else ""
            raise UserError(f"{image} has the label {cell[:80]!r}{where}: {bad.why}.") from None
        except Mismatch as error:
            own, advice = error.args
            raise UserError(
                f"The {title} split has {own}, and {owner} has {first_few(names or ())}. {advice}"
            ) from None
        rows = np.flatnonzero(np.count_nonzero(~np.isnan(table), 1)[source.labels]).astype(np.int32)
        if not len(rows):
            raise UserError(f"No image of the {title} split has a label. Check data.label_column.")
        if len(rows) < len(source) and ranks.rank() == 0:
            log.info(f"{len(source) - len(rows):,} {title} images have no label, and are left out.")
        values = table[source.labels[rows]]
        view = View(source, target.strata(values).astype(np.int32), rows, values)
        splits[key] = Split(view, tuple(names))
    return found._replace(**splits)


def without_labels(found: Splits) -> Splits:
    splits: dict[str, Any] = {}
    for key in _TITLES:
        if split := getattr(found, key):
            count = len(split.source)
            view = View(split.source, np.zeros(count, np.int32), vectors=np.empty((count, 0)))
            splits[key] = Split(view, ())
    return found._replace(**splits)


def _cells(split: Split) -> Cells:
    """A format that has only classes, such as folders, gives each image a list of one."""
    if not split.columns:
        return {"0": [json.dumps([name]) for name in split.classes]}
    rows = (label.split(BETWEEN_CELLS) for label in split.classes)
    return dict(zip(split.columns, zip(*rows, strict=True), strict=True))
