"""Read a split's images and labels from its origin, in any format."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats import cub200, parquet
from swinmesh.data.formats.description import Origin
from swinmesh.data.formats.folders import archive_of, gather, label_files
from swinmesh.data.formats.lists import by_position, read_list, start_of
from swinmesh.data.formats.names import TRAIN, WORDS, is_parquet, own_word, split_word
from swinmesh.data.formats.refusals import NoImages
from swinmesh.data.settings import DataSettings
from swinmesh.data.storage.entries import Entry, Scan, is_image
from swinmesh.data.storage.index import Listing
from swinmesh.errors import UserError, first_few


class Read(NamedTuple):
    parts: dict[str, Listing]
    """The listings by split name, or one under "" if there is no split column."""
    origin: Origin
    """The origin, with `images` set to where a list's images were found."""
    warnings: list[str]

    def part(self, split: str) -> Listing | None:
        if len(self.parts) == 1:
            return next(iter(self.parts.values()))
        return next((self.parts[word] for word in WORDS[split] if word in self.parts), None)


def has_positions(origin: Origin) -> bool:
    """Whether a list's numbers are positions, as in a map file and in OpenMMLab's meta/."""
    path = origin.paths[0]
    return origin.is_list and (
        path.stem.endswith("_map") or (origin.is_in_meta and path.suffix == ".txt")
    )


class Reader:
    """Reads each origin once. Its warnings are deferred, since detection may discard it."""

    def __init__(
        self,
        scan: Scan,
        data: DataSettings,
        wanted: tuple[str, ...],
        refine: Callable[[Origin, str], Origin],
    ) -> None:
        self.scan, self.data, self.wanted, self._refine = scan, data, wanted, refine
        self.gathered: dict[tuple[Path, ...], list[Entry]] = {}
        self._gather_warnings: dict[tuple[Path, ...], list[str]] = {}
        self._read: dict[Origin, Read] = {}

    def gather(self, places: tuple[Path, ...]) -> list[Entry]:
        if places not in self.gathered:
            with self.scan.holding_warnings() as self._gather_warnings[places]:
                self.gathered[places] = gather(self.scan, list(places))
        return self.gathered[places]

    def words(self, origin: Origin) -> list[str]:
        """The names of the splits in a list."""
        split = "train" if own_word(origin.paths[0].name) in TRAIN else "val"
        return list(self.read(origin, split).parts)

    def read(self, origin: Origin, split: str) -> Read:
        origin = self._refine(origin, split)
        if origin not in self._read:
            with self.scan.holding_warnings() as warnings:
                self._read[origin] = Read(*self._parts(origin), warnings)
        return self._read[origin]

    def probe(self, origin: Origin, split: str) -> Origin:
        """`origin` with `images` set to where a list's paths start, if its first rows show it."""
        origin = self._refine(origin, split)
        with suppress(UserError, OSError), self.scan.holding_warnings():
            if origin.is_list and not cub200.is_split_file(origin.paths[0]):
                place = start_of(self.scan, origin, self.data)
                return origin._replace(images=(place,), elsewhere=())
        return origin

    def listing(self, read: Read, split: str) -> Listing:
        path = read.origin.paths[0]
        if (listing := read.part(split)) is None:
            raise NoImages(f"{path} has no images for the {split} split.")
        if has_positions(read.origin) or (read.origin.is_list and self.data.kind == "imagenet"):
            return by_position(listing, train=split == "train")
        return listing

    def _parts(self, origin: Origin) -> tuple[dict[str, Listing], Origin]:
        scan, first = self.scan, origin.paths[0]
        if cub200.is_split_file(first):
            return cub200.read(scan, origin, self.data)
        if origin.is_list:
            parts, place = read_list(scan, origin, self.data)
            return parts, origin._replace(images=(place,), elsewhere=())
        if is_parquet(first.name):
            return parquet.read(scan, origin, self.data), origin

        archive, inside = archive_of(first)
        places = (archive,) if inside else origin.paths
        entries = self.gather(places)
        scan.warnings += self._gather_warnings[places]
        if inside:
            entries = [e for e in entries if (e.within + e.name).startswith(f"{inside}/")]
        elif first.is_dir() and not any(is_image(entry.name) for entry in entries):
            tables = tuple(scan.root / entry.path for entry in entries if is_parquet(entry.name))
            if len({split_word(str(table.relative_to(first))) for table in tables}) > 1:
                raise UserError(
                    f"{first} has Parquet files of several splits: {first_few(tables, 3)}."
                )
            if tables:
                return parquet.read(scan, origin._replace(paths=tables), self.data), origin
        listing = label_files(scan, archive, entries, len(Path(inside).parts))
        return {"": listing} if listing else {}, origin
