"""The files in and beside a dataset's splits that no split reads."""

import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from swinmesh.data.formats import cub200
from swinmesh.data.formats.description import Description, Origin
from swinmesh.data.formats.names import JSON_LINES, TABLES
from swinmesh.data.formats.reader import Reader
from swinmesh.data.storage.entries import is_image, is_litter
from swinmesh.data.storage.index import Listing

_MOST_STRAYS = 100_000
_OUR_OUTPUT = {"metrics.jsonl", "train.log", "result.json", "samples.png"}


class Survey:
    """`origins` has every split, and `listings` those that were read."""

    def __init__(
        self,
        reader: Reader,
        description: Description,
        origins: Mapping[str, Origin],
        listings: Mapping[str, Listing],
    ) -> None:
        self.images: dict[Path, list[Path]] = defaultdict(list)
        """Unused images, by a list's base folder, or else by the topmost unused folder."""
        self.files: list[Path] = []
        self.covered = {path for o in origins.values() for path in o.paths} | description.understood
        for path in filter(cub200.is_split_file, list(self.covered)):
            self.covered |= cub200.other_files(path)
        self.places = {o.images[0] for o in origins.values() if len(o.images) == 1}
        """Where the lists' paths start."""
        self.needed = {
            above for path in self.covered | self.places for above in (path, *path.parents)
        }

        self._scan, self._base = reader.scan, description.base
        self._unread = [p for s, o in origins.items() if s not in listings for p in o.images[:1]]
        self._listed = self._by_folder([v for s, v in listings.items() if origins[s].images])
        self._seen: set[str] = set()
        self._budget = _MOST_STRAYS
        roots = [self._base] if reader.data.root else []
        for top in [*roots, *sorted(self.places)]:
            if top.is_dir() and top not in self.covered:
                self._walk(top, top)
        for (place, *_), entries in reader.gathered.items():
            if place in self.needed:
                self._add_gathered(place, [entry.within + entry.name for entry in entries])

    @property
    def is_whole(self) -> bool:
        return self._budget >= 0

    def _by_folder(self, listings: list[Listing]) -> dict[str, set[str]]:
        """By the folder's real path, since a list may reach it through a link."""
        spelt, real = defaultdict(set), defaultdict[str, set[str]](set)
        for entry in (entry for listing in listings for entry in listing.entries):
            folder, name = os.path.split(entry.path)
            spelt[folder].add(name)
        for folder, names in spelt.items():
            real[os.path.realpath(self._scan.root / folder)] |= names
        return real

    def _walk(self, folder: Path, top: Path) -> None:
        """Stamps nothing, so that a change beside the dataset does not invalidate its index."""
        if (real := os.path.realpath(folder)) in self._seen or not self.is_whole:
            return
        self._seen.add(real)
        self._scan.tick()
        _, folders, files = next(os.walk(folder), ("", [], []))
        if folder not in self.needed and _OUR_OUTPUT.intersection(files):
            return
        files = sorted(name for name in files if not is_litter(name))
        strays = [n for n in files if is_image(n) and n not in self._listed.get(real, ())]
        if strays and not any(map(folder.is_relative_to, self._unread)):
            self.images[top] += (folder / name for name in strays)
            self._budget -= len(strays)
        if real not in self._listed:
            self._budget -= 1
        self.files += (folder / name for name in _others(files))
        in_place = folder in self.places and (folder != self._base or real in self._listed)
        for child in (folder / name for name in sorted(folders) if not is_litter(name)):
            if child not in self.covered:
                is_top = child in self.places or (folder in self.needed and not in_place)
                self._walk(child, child if is_top else top)

    def _add_gathered(self, place: Path, names: list[str]) -> None:
        """Add the unused files of a split's folder or archive, or of an archive of splits."""
        inside = tuple(f"{p.relative_to(place)}/" for p in self.covered if place in p.parents)
        holds_splits = bool(inside) and place.is_file()
        for name in names if holds_splits else ():
            if is_image(name) and not name.startswith(inside):
                image = place / name
                above = (p for p in reversed(image.parents) if p not in self.needed)
                self.images[next(above, image.parent)].append(image)
        if others := _others([name for name in names if name.count("/") < 3]):
            classes = {name.partition("/")[0] for name in names if is_image(name)}
            self.files += (
                place / name
                for name in others
                if holds_splits
                or name.partition("/")[0] not in classes
                or name.endswith((*TABLES, JSON_LINES))
            )


def _others(names: list[str]) -> list[str]:
    """The names that are neither images nor an image's sidecar file, such as its caption."""
    others = [name for name in names if not is_image(name)]
    stems = {name.rpartition(".")[0] for name in names if is_image(name)} if others else set()
    return [name for name in others if name.rpartition(".")[0] not in stems]
