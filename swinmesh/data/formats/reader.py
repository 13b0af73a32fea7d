"""Read a split's images and labels, in any format, from the first origin that has both."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from swinmesh.data.formats import cub200, keys, parquet, shards
from swinmesh.data.formats.columns import agree, is_header
from swinmesh.data.formats.description import Candidates, Description, Origin
from swinmesh.data.formats.folders import label_files, unlabelled_files
from swinmesh.data.formats.labels import Labelled, check_are_classes, other_reading
from swinmesh.data.formats.lists import Parsed, by_position, labelled, parse_list
from swinmesh.data.formats.names import JSON_LINES, hinted_splits, is_parquet, own_split, split_word
from swinmesh.data.formats.places import Files, archive_of
from swinmesh.data.formats.refusals import NoImages, NotAList, Refusal, Unlabelled
from swinmesh.data.formats.tables import read_table
from swinmesh.data.settings import SPLITS, DataSettings
from swinmesh.data.storage.entries import Remarks, is_image
from swinmesh.data.storage.index import Listing, numbered_listing
from swinmesh.data.storage.source import BETWEEN_CELLS
from swinmesh.data.targets.base import NoLabels, Target
from swinmesh.runtime.errors import InputFailed, UserError, first_few


class Read(NamedTuple):
    labelled: Labelled
    origin: Origin
    """The origin, with `images` set to where a list's images were found."""
    remarks: Remarks


class Reader:
    """Reads each origin once. Its remarks are held back, since detection may discard it."""

    def __init__(
        self,
        files: Files,
        description: Description,
        data: DataSettings,
        wanted: tuple[str, ...],
        target: Target,
    ) -> None:
        self.files, self.scan, self.description = files, files.scan, description
        self.data, self.wanted, self.target = data, wanted, target
        self._read: dict[Origin, Read] = {}
        self._parsed: dict[Origin, tuple[Parsed, Remarks]] = {}

    @property
    def ignores_labels(self) -> bool:
        return isinstance(self.target, NoLabels)

    def refine(self, origin: Origin, split: str) -> Origin:
        return keys.refine(self.scan, self.description.base, self.data, origin, split)

    def parse(self, origin: Origin) -> Parsed:
        """A list's cells and images, whatever they mean."""
        if origin not in self._parsed:
            with self.scan.holding_remarks() as remarks:
                self._parsed[origin] = parse_list(self.files, origin, self.data), remarks
        return self._parsed[origin][0]

    def read(self, origin: Origin, split: str) -> Read:
        origin = self.refine(origin, split)
        if origin not in self._read:
            with self.scan.holding_remarks() as remarks:
                self._read[origin] = Read(*self._labelled(origin, split), remarks)
        return self._read[origin]

    def splits(self, origin: Origin) -> set[str]:
        """The splits in a list or a Parquet file, or "" if its rows name none."""
        return set(self.read(origin, own_split(origin.paths[0].name)).labelled.splits or [""])

    def prefers_folders(self, listed: Origin, folders: Origin, split: str) -> bool:
        """Whether class folders come before a list: one of captions, or one that only repeats them.

        A list of paths that fit as they are written comes first even then.
        """
        if self.data.label_column:
            return False
        is_loose, found = listed.paths[0].suffix.lower() == JSON_LINES, None
        with suppress(Refusal):
            is_loose |= self.parse(self.refine(listed, split)).was_searched
            found = self.read(listed, split).labelled
        if found and found.listing.columns:
            return False
        is_other = found and found.column and other_reading(found.column, found.listing.labels)
        with suppress(Refusal):
            if (is_loose or is_other) and not (read := self.read(folders, split)).remarks.doubts:
                own = read.labelled.listing
                if is_other or found is None or _is_legend(found.listing.labels, own.labels):
                    return len(set(own.labels)) > 1
                labels = own.by_path()
                of_rows = [labels.get(entry.path) for entry in found.listing.entries]
                return agree(of_rows, found.listing.labels)
        return False

    def listing(self, read: Read, split: str) -> Listing:
        found, origin, _ = read
        path, parts = origin.paths[0], set(found.splits or ())
        part: str | None = split
        if origin.is_shared and not parts:
            raise UserError(f"{path} is named for several splits, and has no column of splits.")
        if split == "val" and self.data.val and "val" not in parts and "test" in parts:
            part = "test"
            self.scan.notes.append(f"data.val is the test rows of {path}, which has no others.")
        elif len(parts) == 1 and not origin.is_shared:
            # Rows that are all marked as held out train only if the file's name says so.
            part = split if split == "train" and split not in hinted_splits(path.name) else None
        if parts and part and part not in parts:
            raise NoImages(f"{path} has no images for the {split} split.")
        listing = found.part(part)
        if self.ignores_labels:
            return Listing(listing.format, listing.entries, [NoLabels.LABEL] * len(listing.entries))
        if listing.columns:
            return listing
        is_numbered = origin.has_positions or (found.where and self.data.kind == "imagenet")
        if is_numbered and origin.is_list:
            listing = by_position(listing, train=split == "train")
        elif is_numbered and listing.classes is None:
            listing = numbered_listing(listing)
        return listing

    def _labelled(self, origin: Origin, split: str) -> tuple[Labelled, Origin]:
        scan, first = self.scan, origin.paths[0]
        if cub200.is_split_file(first):
            return cub200.read(scan, origin, self.data)
        if origin.is_list:
            parsed = self.parse(origin)
            scan.add(self._parsed[origin][1])
            return labelled(scan, parsed, self.target), parsed.origin
        if is_parquet(first.name):
            self._check_shards(origin, origin.paths, split)
            return parquet.read(scan, origin, self.data, self.target), origin

        archive, inside = archive_of(first)
        entries = self.files.gather(*((archive,) if inside else origin.paths))
        if inside:
            starts = tuple(f"{archive_of(path)[1]}/" for path in origin.paths)
            entries = [e for e in entries if (e.within + e.name).startswith(starts)]
        elif first.is_file() or first in self.files.shards:
            self._check_shards(origin, self.files.shards.get(first, origin.paths), split)
        elif not any(is_image(entry.name) for entry in entries):
            tables = tuple(scan.root / entry.path for entry in entries if is_parquet(entry.name))
            if len({split_word(str(table.relative_to(first))) for table in tables}) > 1:
                raise UserError(
                    f"{first} has Parquet files of several splits: {first_few(tables, 3)}."
                )
            if tables:
                return self._labelled(origin._replace(paths=tables), split)[0], origin
        place, depth = archive if inside else first, len(Path(inside).parts)
        if self.ignores_labels:
            return Labelled(unlabelled_files(scan, place, entries, depth, split == "train")), origin
        return Labelled(label_files(scan, place, entries, depth)), origin

    def _check_shards(self, origin: Origin, paths: tuple[Path, ...], split: str) -> None:
        if not origin.is_exact and (gap := shards.gap(self.scan, paths)):
            raise Refusal(
                f"{gap} Download what is missing, or name the shards to read.",
                [{split: self.description.spelt(*paths, exactly=True)}],
            )


def _is_legend(labels: list[str], folders: list[str]) -> bool:
    """A table of the classes has a line for each, and its numbers may look like images' ids."""
    return len(set(labels)) == len(labels) <= len(set(folders))


class Choice:
    """For each split, the first of its possible origins that has labelled images."""

    def __init__(self, reader: Reader, candidates: Candidates) -> None:
        self.listings: dict[str, Listing] = {}
        self.origins = {split: candidates[split][0] for split in SPLITS if split in candidates}
        """The origins that were read, and the likeliest one for each other split."""
        self._reader, self._candidates, self._scan = reader, candidates, reader.scan

    @property
    def unread(self) -> list[Origin]:
        """The candidates for the splits that were not wanted, or that gave no listing."""
        splits = self._candidates.keys() - self.listings
        return [origin for split in splits for origin in self._candidates[split]]

    def make(self) -> None:
        """Read the wanted splits. A missing `val` brings in `test`, and failing that `train`."""
        wanted = self._reader.wanted
        if "train" in wanted:
            self._choose("train")
        if "val" in wanted:
            self._choose("val")
        needs_other = "val" in wanted and "val" not in self.listings
        if "test" in wanted or needs_other:
            self._choose("test")
        if needs_other and "train" not in wanted and "test" not in self.listings:
            self._choose("train")
        self._check_keys_are_used()

    def _choose(self, split: str) -> None:
        if split not in self.origins:
            return
        wanted = self._reader.wanted
        try:
            self._take_first(split, self._candidates[split])
            return
        except UserError as error:
            is_spare = split == "test" and "val" in wanted and not isinstance(error, InputFailed)
            is_empty = isinstance(error, NoImages) and not self._reader.data.names_splits
            is_unlabelled = is_spare and isinstance(error, Unlabelled) and len(self.origins) > 1
            can_go = is_unlabelled or (is_spare and "val" in self.listings)
            if split == "train" or not (is_empty or can_go):
                raise
            self._scan.notes.append(f"The {split} split is not used. {error}")
        del self.origins[split]

    def _take_first(self, split: str, origins: list[Origin]) -> None:
        reader, errors = self._reader, []
        folder = next((origin for origin in origins if origin.paths[0].is_dir()), None)
        for origin in origins:
            is_first_list = origin.is_list and folder in origins[origins.index(origin) :]
            if folder and is_first_list and reader.prefers_folders(origin, folder, split):
                continue
            try:
                self._take(split, reader.read(self._with_train_column(origin, split), split))
            except (NoImages, NotAList, Unlabelled) as error:
                errors.append(error)
            else:
                if is_first_list and (count := _moved(self.listings[split])):
                    self._scan.doubts.append(
                        f"{origin.paths[0]} labels {count:,} images otherwise than their folders."
                    )
                return
        raise next((error for error in errors if not isinstance(error, NoImages)), errors[0])

    def _take(self, split: str, read: Read) -> None:
        listing, path = self._reader.listing(read, split), read.origin.paths[0]
        if train := self.listings.get("train"):
            listing = self._as_in_training(listing, read, set(train.labels), split)
        elif (column := read.labelled.column) and listing.classes is None and not listing.columns:
            is_named = bool(self._reader.data.label_column)
            note = check_are_classes(path, column, listing.labels, is_named)
            self._scan.notes += filter(None, [note])
        parts = set(read.labelled.splits or ())
        unused = parts - {own for own, origin in self.origins.items() if origin.paths[0] == path}
        if unused and len(parts) > 1:
            self._scan.doubts.append(f"No split reads the {min(unused)} rows of {path}.")
        self._scan.add(read.remarks)
        self.origins[split], self.listings[split] = read.origin, listing

    def _as_in_training(self, listing: Listing, read: Read, known: set[str], split: str) -> Listing:
        """Spell 7 as 007 if the training split does, and refuse a test split's dummy labels."""
        names, path = set(listing.labels), read.origin.paths[0]
        if listing.classes is not None:
            return listing
        numbers = {int(name): name for name in known if name.isdecimal()}
        are_numbers = len(numbers) == len(known) and all(map(str.isdecimal, names))
        if are_numbers and not (names <= known or listing.columns):
            same = {name: numbers.get(int(name), name) for name in names}
            listing = listing._replace(labels=[same[label] for label in listing.labels])
            names = set(same.values())
        if split != "test":
            return listing
        by_folder = not read.labelled.column and (read.origin.is_list or len(names) == 1)
        if names.isdisjoint(known) and by_folder:
            raise Unlabelled(f"The folders of the images in {path} are not classes.")
        is_constant = len(names) == 1 < min(len(known), len(listing.labels))
        if is_constant and read.labelled.column and not self._reader.data.names_splits:
            label = listing.labels[0].replace(BETWEEN_CELLS, ", ")
            raise Refusal(
                f"Every image in {path} has the label {label}, which may be a dummy.",
                [{"test": ""}, {}],
            )
        return listing

    def _with_train_column(self, origin: Origin, split: str) -> Origin:
        """A test list that lacks a column of the training list has no labels.

        Its other columns, such as `age`, could otherwise be mistaken for them.
        """
        train, data = self._candidates.get("train", [origin])[0], self._reader.data
        if split != "test" or not (origin.is_list and train.is_list) or data.label_column:
            return origin
        with suppress(UserError):
            own, all_ = (
                read_table(o.paths[0], data.encoding).first_row()[1] for o in (origin, train)
            )
            if len(own) > 1 and set(own) < set(all_) and not is_header(own):
                lacking = ", ".join(head for head in all_ if head not in own)
                origin = origin._replace(label_column=lacking)
        return origin

    def _check_keys_are_used(self) -> None:
        data = self._reader.data
        tables = [
            split
            for split, origins in self._candidates.items()
            if any(origin.is_list or is_parquet(origin.paths[0].name) for origin in origins)
        ]
        for split in set(SPLITS).difference(tables):
            if getattr(data, f"{split}_images"):
                raise UserError(
                    f"data.{split}_images is where a list's paths start, and the {split} split has "
                    f"no list. For class folders, set data.{split}."
                )
        is_parquet_folder = any(found.format == "Parquet" for found in self.listings.values())
        if (data.path_column or data.label_column) and not (tables or is_parquet_folder):
            raise Refusal(
                "data.label_column and data.path_column name columns of a list, and no split has "
                "one. Name the list with data.train, or leave those keys out."
            )


def _moved(listing: Listing) -> int:
    """If a list's images lie in folders named after its classes: how many lie in another's."""
    if not set(listing.labels).issuperset(folders := listing.folders()):
        return 0
    return sum(map(str.__ne__, folders, listing.labels))
