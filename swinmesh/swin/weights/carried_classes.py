"""The class names that a training script saved beside its weights."""

import argparse
import logging
from collections.abc import Iterator, Mapping
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np

log = logging.getLogger(__name__)

_KEYS = {"classes", "class_names", "classnames", "label_names", "labels", "categories"}
_KEYS |= {"class_to_idx", "idx_to_class", "id2label", "label2id", "label_map", "class_map"}
_HOLDERS = ("meta", "dataset_meta", "hyper_parameters", "hparams", "args", "config")


def find(content: Mapping[Any, Any], count: int, source: str) -> tuple[str, ...] | None:
    """The names of a head's `count` rows, from a list or an index map; None if there are none."""
    maps: dict[tuple[str, ...], str] = {}
    lists: dict[tuple[str, ...], str] = {}
    for key, value in _entries(content, levels=3):
        if (names := _in_order(value)) is None:
            continue
        if len(names) == count and len(set(names)) > count // 2:
            (maps if isinstance(value, Mapping) else lists).setdefault(names, key)
        elif count > 1:
            log.warning(f"{source}: {key} does not name the head's {count} rows, and is not used.")
    found = maps or lists  # An index map says which row is which, and a list only suggests it.
    if len(set(map(frozenset, found))) < len(found):
        log.warning(
            f"{source} orders its classes differently in {' and '.join(found.values())}, so its "
            "rows have no names. Remove the wrong one."
        )
        return None
    for names, key in found.items():
        log.info(f"Taking the class names from {key} in {source}.")
        return names
    return None


def _entries(content: Any, levels: int) -> Iterator[tuple[str, Any]]:
    content = (
        vars(content) if isinstance(content, argparse.Namespace | SimpleNamespace) else content
    )
    if levels and isinstance(content, Mapping):
        for key, value in content.items():
            if str(key).lower() in _KEYS:
                yield key, value
            elif key in _HOLDERS:
                yield from ((f"{key}.{k}", v) for k, v in _entries(value, levels - 1))


def _in_order(value: Any) -> tuple[str, ...] | None:
    """The names in row order. None if `value` holds no names; empty if its indices have gaps."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple):
        return (
            tuple(map(str, value))
            if value and all(isinstance(name, str) for name in value)
            else None
        )
    if not isinstance(value, Mapping) or not value:
        return None
    by_name = all(isinstance(index, Integral) for index in value.values())
    pairs = [(index, name) for name, index in value.items()] if by_name else list(value.items())
    if not all(isinstance(name, str) and str(index).isdecimal() for index, name in pairs):
        return None
    rows = {int(index): str(name) for index, name in pairs}
    whole = sorted(rows) == list(range(len(pairs)))
    return tuple(rows[row] for row in range(len(rows))) if whole else ()
