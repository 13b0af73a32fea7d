"""What detection would leave unread, though it could be labels or a part of a split."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from swinmesh.data.formats import keys
from swinmesh.data.formats.files import archive_stem, is_archive
from swinmesh.data.formats.folders import unreadable
from swinmesh.data.formats.names import hinted_splits, is_masks, is_parquet
from swinmesh.data.formats.places import file_id, stem_and_suffix
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import Keys
from swinmesh.data.formats.survey import Survey
from swinmesh.data.formats.unread_tables import UnreadTables
from swinmesh.data.storage.entries import file_size, is_image
from swinmesh.data.storage.files import open_regular
from swinmesh.errors import first_few


class Unused:
    def __init__(self, reader: Reader, survey: Survey) -> None:
        self._reader, self._survey, self._spelt = reader, survey, reader.description.spelt
        self.tables = UnreadTables(reader, survey)
        self._more: list[Keys] = []

    def doubts(self) -> Iterator[str]:
        survey = self._survey
        if not (survey.listings or survey.ids):
            by_size = sorted(survey.files, key=lambda path: -(file_size(str(path)) or 0))
            if kinds := list(filter(None, (keys.unread_kind(path.name) for path in by_size))):
                yield kinds[0]
                return
        suspects = self.tables.suspects()
        yield from self.tables.errors[:1]
        if names := self._names(suspects, 6):
            cause = f"{names} may hold labels or splits, and would go unread."
            if survey.by_folders and len(survey.classes) == 1:
                cause = f"The images are in one folder, and no labels were read from {names}."
            way = "A CSV file needs a path and a label in each line; from Python, pass train_data."
            yield f"{cause} {way}"
        if packed := list(filter(self._may_be_a_split, survey.files)):
            self._offer(packed[0])
            yield f"No split reads {self._names(packed)}."
        if survey.listings:
            yield from self._images()

    def options(self, current: Keys) -> list[Keys]:
        """Keys that would use the unread files: with the other splits of `current`, or alone."""
        for path in self._survey.lists:
            self.tables.add_family(path)
        found, families = [], self.tables.families
        for name in sorted(families, key=lambda name: (-len(families[name]), len(name), name)):
            family = families[name]
            if not family.items() <= current.items():
                kept = {k: v for k, v in current.items() if k.removesuffix("_images") not in family}
                is_whole = "train" in family and len(family) > 1
                found += [family] if is_whole and len(kept) < 2 else [kept | family]
        return found + [current | more for more in self._more]

    def _may_be_a_split(self, path: Path) -> bool:
        survey = self._survey
        if not (is_archive(path.name) or is_parquet(path.name)):
            return False
        # An archive beside a folder of its name, or of its split, has been unpacked into that.
        twins = [path.with_name(archive_stem(path.name))]
        twins += (o.paths[0] for s, o in survey.origins.items() if {s} == hinted_splits(path.name))
        is_unpacked = any(twin.parent == path.parent and twin.is_dir() for twin in twins)
        if (is_unpacked and is_archive(path.name)) or not survey.listings:
            return False
        if not survey.covered.isdisjoint(path.parents):
            return is_archive(path.name) and not self._is_unpacked(path)
        if any(path in origin.images for origin in survey.origins.values()):
            return False
        is_sibling = any((path.parent, path.suffix) == (p.parent, p.suffix) for p in survey.covered)
        return bool(is_sibling or hinted_splits(self._spelt(path))) and not self._is_unpacked(path)

    def _is_unpacked(self, path: Path) -> bool:
        """Whether a zip is the download itself, beside its files."""
        with suppress(OSError, zipfile.BadZipFile), open_regular(path)[0] as file:
            names = (n for n in zipfile.ZipFile(file).namelist() if is_image(n) and "/." not in n)
            ids = {file_id(stem_and_suffix(name.rpartition("/")[2])[0]) for name in names}
            return ids <= self._survey.ids
        return False

    def _images(self) -> Iterator[str]:
        survey, base = self._survey, self._reader.description.base
        strays = {
            folder: sorted(names)
            for folder, names in sorted(survey.images.items())
            if names and survey.passed.isdisjoint([folder, *folder.parents])
        }
        places = {place for origin in survey.origins.values() for place in origin.images} - {base}
        below = (f for f in strays if not (places.isdisjoint(f.parents) or hinted_splits(f.name)))
        labelled = survey.labelled | {folder for folder in below if not is_masks(folder.name)}
        unlisted = [f / name for f in strays if f in labelled for name in strays[f]]
        beside = [str(path) for path in survey.files if path.parent in labelled]
        if beside := unreadable([], beside):
            unlisted += (p for p in map(Path, beside) if file_id(p.stem) not in survey.ids)
        if unlisted:
            yield f"No list names {len(unlisted):,} of the images: {self._names(unlisted)}."
        others = (folder for folder in strays if folder not in labelled)
        outside = [f for f in others if not any(map(is_masks, self._spelt(f).split("/")))]
        parents = {folder.parent for folder in labelled if folder.name in survey.classes}
        more = [f for f in outside if f.parent in parents]
        above = (folder.parent for folder in outside if folder.name in survey.classes)
        more += (folder for folder in above if folder not in (base, *parents))
        if more := list(dict.fromkeys(more)):
            self._offer(more[0])
            yield f"The images in {self._names(more)} lie outside every split."
        elif outside:
            self._reader.scan.notes.append(
                f"The images in {self._names(outside)} are in no split, and are not used."
            )

    def _offer(self, path: Path) -> None:
        """Keys that read a folder or an archive as a split that is missing, or as more of one."""
        origins = self._survey.origins
        missing = [split for split in ("val", "test") if split not in origins]
        for split in hinted_splits(self._spelt(path)) or missing[:1]:
            own = origins[split].paths if split in origins and not origins[split].is_list else ()
            if all(other.parent == path.parent for other in own):  # Elsewhere, it may be a copy.
                self._more.append({split: self._spelt(*sorted([*own, path]))})

    def _names(self, paths: list[Path], limit: int = 3) -> str:
        return first_few(map(self._spelt, paths), limit)
