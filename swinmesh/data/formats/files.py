"""The files in a dataset's folders and archives. Each is listed once."""

import re
from pathlib import Path

from swinmesh.data.formats import webdataset
from swinmesh.data.formats.places import Place, Search
from swinmesh.data.storage.disk_cache import ARCHIVES, COMPRESSED_TARS, unpacked
from swinmesh.data.storage.entries import Entry, Remarks, Scan, is_image


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def archive_stem(name: str) -> str:
    return re.sub(r"(?i)\.(tar\.\w+|\w+)$", "", name)


def archive_of(path: Path) -> tuple[Path, str]:
    """Split a path into an archive and the path inside it; (path, "") if it is in none."""
    for above in path.parents:
        if is_archive(above.name) and above.is_file():
            return above, str(path.relative_to(above))
    return path, ""


class Files:
    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.shards: dict[Path, tuple[Path, ...]] = {}
        """For a folder that holds a split in numbered archives, those archives."""
        self._gathered: dict[Path, tuple[list[Entry], Remarks]] = {}
        self._places: dict[Path, Place] = {}
        self._searches: dict[tuple[Path, ...], Search] = {}

    def gather(self, *places: Path) -> list[Entry]:
        """The files in folders and archives. A folder without images stands for its archives."""
        entries = []
        for place in places:
            if place not in self._gathered:
                with self.scan.holding_remarks() as remarks:
                    self._gathered[place] = self._with_archives(place), remarks
            entries += self._gathered[place][0]
            self.scan.add(self._gathered[place][1])
        return entries

    def place(self, path: Path) -> Place:
        if path not in self._places:
            self._places[path] = Place(
                self.scan, path, None if path.is_dir() else self.gather(path)
            )
        return self._places[path]

    def search(self, paths: tuple[Path, ...]) -> Search:
        if paths not in self._searches:
            with self.scan.holding_remarks():
                self._searches[paths] = Search(paths, self.gather(*paths))
        return self._searches[paths]

    def _with_archives(self, place: Path) -> list[Entry]:
        """An archive counts as a folder, since ImageNet's training split is one tar per class.

        The exception is numbered parts such as `part1.tar`, whose own folders are the classes.
        """
        entries = self._entries(place)
        if not place.is_dir() or any(is_image(entry.name) for entry in entries):
            return entries
        archives = {
            self.scan.root / e.path: archive_stem(e.name) for e in entries if is_archive(e.name)
        }
        if not archives:
            return entries
        entries = [entry for entry in entries if not is_archive(entry.name)]
        found = [(stem, entry) for path, stem in archives.items() for entry in self._entries(path)]
        series, *others = {re.sub(r"\d+", "", stem) for stem in archives.values()}
        parts = not others and len(series) > 1 and "/" not in series  # Not 7.tar or n01440764.tar.
        parts = parts and all("/" in entry.name for _, entry in found if is_image(entry.name))
        if parts or any(webdataset.is_label(entry) for _, entry in found):
            self.shards[place] = tuple(archives)
        return entries + [e if parts else e._replace(within=f"{stem}/") for stem, e in found]

    def _entries(self, place: Path) -> list[Entry]:
        packed = place.name.lower().endswith(COMPRESSED_TARS) and place.is_file()
        return self.scan.entries(unpacked(self.scan.watch(place)) if packed else place)
