"""The general rules: what the names in a folder say about its splits."""

from pathlib import Path
from typing import NamedTuple, Self

from swinmesh.data.formats import shards
from swinmesh.data.formats.description import Candidates, Origin
from swinmesh.data.formats.folders import is_archive
from swinmesh.data.formats.names import (
    JSON_LINES,
    LISTS,
    PARQUET,
    TABLES,
    TRAIN,
    VALIDATION,
    split_folders,
    split_word,
)
from swinmesh.data.storage.entries import Scan, is_image

MOST_FOLDERS_TO_TRY = 20


class Folder(NamedTuple):
    path: Path
    folders: list[Path]
    files: list[Path]
    """The files that are not images."""
    has_images: bool

    @classmethod
    def of(cls, scan: Scan, path: Path) -> Self:
        children = scan.children(path)
        others = [child for child in children if not is_image(child.name)]
        folders, files = list(filter(Path.is_dir, others)), list(filter(Path.is_file, others))
        return cls(path, folders, files, len(others) < len(children))

    @property
    def is_flat(self) -> bool:
        return self.has_images and not self.folders

    def ending(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.name.lower().endswith(suffixes)]

    @property
    def archives(self) -> list[Path]:
        return [path for path in self.files if is_archive(path.name) and "_bbox_" not in path.name]

    def listed(self, path: Path, *near: Path) -> Origin:
        """A list of this folder, whose paths may start in `near`, here, or in a sub-folder."""
        return Origin((path,), (*near, self.path), tuple(self.folders[:MOST_FOLDERS_TO_TRY]))

    def listed_alone(self, path: Path) -> Origin:
        word = split_word(path.name) or "train"
        return self.listed(
            path, *(folder for folder in self.folders if folder.name.lower() == word)
        )


def named_splits(scan: Scan, folder: Folder) -> Candidates:
    """For each word: its lists, its folder, its archives, its Parquet files and its JSON lines."""
    splits = split_folders(path.name for path in folder.folders)
    if len(splits) == 1 < len(folder.folders) and _is_class(scan, folder, *splits.values()):
        splits = {}
    found: Candidates = {}
    for word in TRAIN + VALIDATION:
        places: list[tuple[Path, ...]] = [(folder.path / splits[word],)] if word in splits else []
        places += in_series(_named(word, folder.archives))
        near = [paths[0] for paths in places if len(paths) == 1]
        lists = sorted(_named(word, folder.ending(*LISTS)), key=lambda path: len(path.stem))
        if origins := [
            *(folder.listed(path, *near) for path in lists),
            *map(Origin, places),
            *map(Origin, in_series(_named(word, folder.ending(PARQUET)))),
            *(folder.listed(path, *near) for path in _named(word, folder.ending(JSON_LINES))),
        ]:
            found[word] = origins
    return found


def in_series(files: list[Path]) -> list[tuple[Path, ...]]:
    by_name = {path.name: path for path in files}
    return [tuple(map(by_name.__getitem__, names)) for names in shards.series(by_name)]


def own_folder(origins: list[Origin]) -> Path | None:
    """A split's folder, unless a list comes before it."""
    return origins[0].paths[0] if origins and origins[0].paths[0].is_dir() else None


def _named(word: str, paths: list[Path]) -> list[Path]:
    return [path for path in paths if split_word(path.name) == word]


def _is_class(scan: Scan, folder: Folder, name: str) -> bool:
    """Beside bus/ and car/, a train/ that is full of images is a class."""
    pair = folder.path / name, next(path for path in folder.folders if path.name != name)
    return not folder.ending(*TABLES) and all(Folder.of(scan, path).is_flat for path in pair)
