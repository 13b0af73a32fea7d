"""What a dataset is made of: for each split, where its images and its labels are."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from glob import escape
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats.names import is_list
from swinmesh.data.settings import SPLITS, DataSettings
from swinmesh.text import shell


class Origin(NamedTuple):
    """Where a split is read from."""

    paths: tuple[Path, ...]
    """A list; or folders, archives or Parquet files. A path may lead into an archive."""
    images: tuple[Path, ...] = ()
    """Base folders to try for a list's paths. The first with the most matches is used."""
    elsewhere: tuple[Path, ...] = ()
    """Fallback base folders, for when none of `images` matches. A tie is an error."""
    label_column: str | None = None

    @property
    def is_list(self) -> bool:
        return is_list(self.paths[0].name)

    @property
    def is_in_meta(self) -> bool:
        """Whether the list is in a meta/ folder without images, as in Food-101 and OpenMMLab."""
        folder = self.paths[0].parent
        return folder.name == "meta" and not any(p.is_relative_to(folder) for p in self.images)


Candidates = dict[str, list[Origin]]
"""Origins by split name, such as "valid". The first that has labelled images is used."""


@dataclass
class Description:
    root: Path
    """The value of `data.root` in the overrides that `keys` returns."""
    base: Path
    """What the overrides' paths are relative to: `root`, or an archive or its unpacked files."""
    splits: Candidates = field(default_factory=dict)
    understood: set[Path] = field(default_factory=set)
    """Files that belong to the format but are not read, and so need no warning."""

    def keys(self, origins: Mapping[str, Origin], data: DataSettings) -> str:
        """The config overrides that select `origins` as the splits, to paste into a shell."""
        keys: dict[str, object] = {"data": data.kind, "data.root": self.root}
        for split in filter(origins.__contains__, SPLITS):
            origin = origins[split]
            keys[f"data.{split}"] = _pattern([self.spelt(path) for path in origin.paths])
            if len(origin.images) == 1:
                keys[f"data.{split}_images"] = self.spelt(origin.images[0])
            keys["data.label_column"] = keys.get("data.label_column") or origin.label_column
        for key in ("path_column", "label_column", "encoding"):
            keys[f"data.{key}"] = getattr(data, key) or keys.get(f"data.{key}")
        return shell(*(f"{key}={value}" for key, value in keys.items() if value))

    def spelt(self, path: Path) -> str:
        return str(path.relative_to(self.base) if path.is_relative_to(self.base) else path)


def _pattern(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    shapes = {re.sub(r"\d+", "[0-9]*", escape(name)) for name in names}
    if len(shapes) == 1:
        return shapes.pop()
    start = commonprefix(names)  # noqa: RUF071
    return f"{escape(start)}*{Path(names[0]).suffix}"
