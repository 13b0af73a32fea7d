"""The files in and beside a dataset's splits that no split reads."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from swinmesh.data.formats import imagenet, keys
from swinmesh.data.formats.columns import Columns
from swinmesh.data.formats.folders import CLASS_FOLDERS, IMAGES
from swinmesh.data.formats.names import hinted_splits, is_list, is_parquet, is_predictions, is_prose
from swinmesh.data.formats.places import archive_of, file_id
from swinmesh.data.formats.reader import Choice, Reader
from swinmesh.data.settings import SPLITS
from swinmesh.data.storage.entries import Entry, children, is_image
from swinmesh.runtime.errors import UserError


class Survey:
    """`only` is the list that `data.root` names. Nothing beside it is then looked at."""

    def __init__(self, reader: Reader, choice: Choice, only: Path | None, failed: bool) -> None:
        self.origins, self.listings = choice.origins, choice.listings
        self.classes = {label for found in self.listings.values() for label in set(found.labels)}
        first = next(iter(self.listings.values()), None)
        self.by_folders = first is None or first.format.startswith(CLASS_FOLDERS)
        """Whether the labels are only the names of folders."""
        # If detection has failed, a split's folder may hold the cause.
        unread = [
            p for origin in choice.unread for p in origin.paths if not (failed and p.is_dir())
        ]
        self.covered = {*unread, *(p for split in self.listings for p in self.origins[split].paths)}
        self.passed = self.covered | reader.description.understood
        self.lists = [only] if only else [o.paths[0] for o in self.origins.values() if o.is_list]
        self.images: dict[Path, set[str]] = {}
        """By folder, the images that no list names and no split's folder holds."""
        self._reader, self._scan, self._files = reader, reader.scan, list[Path]()
        if only is None:
            self._look_inside()
            self._walk(reader.description.base)
        self._real = {os.path.realpath(folder): folder for folder in self.images}
        listed = (
            x for x in self.listings.values() if not x.format.startswith((CLASS_FOLDERS, IMAGES))
        )
        self.labelled = {
            folder for listing in listed for folder in self.strike_out(listing.entries)
        }
        """The folders that hold images which a split's list names."""
        self.held: set[str] = set()
        """The images of unread lists that are named for validation or testing."""
        self._unread_folders = tuple(f"{path}/" for path in unread)
        self._unread_files: set[str] = set()
        for path in [*unread, *(path for path in self.files if is_predictions(path.name))]:
            with suppress(UserError, OSError):
                self._set_aside(path, failed)

    def _set_aside(self, path: Path, failed: bool) -> None:
        """The images of an unlabelled test list, or of a submission, are not forgotten ones."""
        entries = self.parse(path).entries if is_list(path.name) else []
        if (hints := self.hints(path)) and "train" not in hints:
            self.held.update(map(self.path, entries))
        if not failed:
            self.strike_out(entries)
            self._unread_files.update(map(self.path, entries))

    def parse(self, path: Path) -> Columns:
        """A list, as a key would find its images."""
        split = next((split for split in SPLITS if split in self.hints(path)), "train")
        return self._reader.parse(keys.listed(self._reader.description.base, path, split)).columns

    def hints(self, path: Path) -> set[str]:
        """The splits that a file's name hints at, or else the name of its folder."""
        folder = Path(self._reader.description.spelt(path)).parent
        return hinted_splits(path.name) or hinted_splits(folder.name)

    def is_of_unread_split(self, file: str) -> bool:
        return file in self._unread_files or file.startswith(self._unread_folders)

    @cached_property
    def files(self) -> list[Path]:
        """The files that are not images, the highest first."""
        twins = {path.with_suffix(".json") for path in self.passed if is_list(path.name)}
        left = set(self._files) - self.passed - twins
        left = {path for path in left if not (imagenet.is_extra(path) or is_prose(path.name))}
        return sorted(left, key=lambda path: (len(path.parts), len(str(path)), path))

    @cached_property
    def read(self) -> dict[str, tuple[str, str]]:
        """The split and the label of each image that is read, by its `path`."""
        return {
            self.path(entry): (split, label)
            for split, listing in self.listings.items()
            for entry, label in zip(listing.entries, listing.labels, strict=True)
        }

    @cached_property
    def ids(self) -> set[str]:
        """What a table could call the images."""
        read = (entry.name for listing in self.listings.values() for entry in listing.entries)
        names = (*read, *(name for names in self.images.values() for name in names))
        return {file_id(name[name.rfind("/") + 1 : name.rfind(".")]) for name in names}

    def path(self, entry: Entry) -> str:
        return os.path.join(self._scan.root, entry.container, entry.name)

    def strike_out(self, entries: Iterable[Entry]) -> set[Path]:
        """Return their folders, which are matched by real path, as a list may go through a link."""
        names, found = defaultdict(list), set()
        for entry in entries:
            inside, _, name = entry.name.rpartition("/")
            names[entry.container, inside].append(name)
        for (container, inside), listed in names.items():
            if folder := self._real.get(os.path.realpath(self._scan.root / container / inside)):
                self.images[folder].difference_update(listed)
                found.add(folder)
        return found

    def _look_inside(self) -> None:
        """Add the other files of a split's folder or archive, or of an archive of splits."""
        for split in self.listings:
            origin = self.origins[split]
            archive, inside = archive_of(origin.paths[0])
            if origin.is_list or is_parquet(archive.name) or not (self.by_folders or inside):
                continue
            with self._scan.holding_remarks():
                entries = self._reader.files.gather(*((archive,) if inside else origin.paths))
            if len(entries) > len(self.listings[split].entries):
                others = _others([entry.path for entry in entries])
                self._files += (self._scan.root / name for name in others)
            outside = defaultdict[str, set[str]](set)
            for entry in entries if inside else ():
                folder, _, name = entry.name.rpartition("/")
                outside[folder].update(filter(is_image, [name]))
            self.images |= {archive / folder: names for folder, names in outside.items()}

    def _walk(self, base: Path) -> None:
        pending, seen = [base] if base.is_dir() else [], set[str]()
        while pending:
            real = os.path.realpath(folder := pending.pop())
            if real in seen or folder in self.passed or not os.access(folder, os.R_OK | os.X_OK):
                continue
            seen.add(real)
            found = children(folder)
            pending += (Path(child.path) for child in found if child.is_dir())
            # A folder without files is not watched, so a new run in runs/ keeps the index valid.
            if names := [child.name for child in found if not child.is_dir()]:
                self.images[self._scan.watch(folder)] = set(filter(is_image, names))
                self._files += (folder / name for name in _others(names))


def _others(names: list[str]) -> list[str]:
    """The names that are not images. Of the files named like an image, one of each kind will do."""
    others = [name for name in names if not is_image(name)]
    stems = {name.rpartition(".")[0] for name in names if is_image(name)} if others else set()
    parts = {name: name.rpartition(".") for name in others}
    sidecars = {parts[name][2]: name for name in reversed(others) if parts[name][0] in stems}
    return [*sidecars.values(), *(name for name in others if parts[name][0] not in stems)]
