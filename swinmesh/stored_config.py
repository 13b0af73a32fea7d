"""Upgrade a config that an earlier release wrote to the current keys."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

RENAMED: dict[str, str] = {}
"""Old keys and their new names. The old ones keep working, in stored runs, files and commands."""

ADDED = {"data.hardware_decoder": False}
"""New keys whose default changes behaviour, each with the value that older runs used."""


def upgrade(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Every config that is read from a run or a checkpoint passes through here."""
    tree = rename(stored)
    for key, value in ADDED.items():
        section, name = _place(tree, key)
        section.setdefault(name, value)
    return tree


def rename(config: Mapping[str, Any]) -> dict[str, Any]:
    tree = deepcopy(dict(config))
    for old, new in RENAMED.items():
        section, name = _place(tree, old)
        if name in section:
            home, new_name = _place(tree, new)
            home[new_name] = section.pop(name)
    return tree


def _place(tree: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    section, _, name = key.rpartition(".")
    return tree.setdefault(section, {}) if section else tree, name
