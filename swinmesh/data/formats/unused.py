"""What detection would leave unread, though it could be labels or a part of a split."""

import csv
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from swinmesh.data.files import open_regular
from swinmesh.data.formats import keys
from swinmesh.data.formats.columns import Columns, agree, is_header
from swinmesh.data.formats.folders import MOST_PLOTS, unreadable
from swinmesh.data.formats.labels import may_be_classes, split_names
from swinmesh.data.formats.names import (
    JSON_LINES,
    LABEL_HINT,
    LISTS,
    SPLIT_HINT,
    TABLES,
    are_splits,
    hinted_splits,
    is_list,
    is_masks,
    is_parquet,
    is_predictions,
    words,
)
from swinmesh.data.formats.places import archive_stem, file_id, is_archive, stem_and_suffix
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import Keys, NotAList, Refusal
from swinmesh.data.formats.survey import Survey
from swinmesh.data.formats.tables import IMAGE_SUFFIX, head, is_training_log, read_table
from swinmesh.data.settings import SPLITS
from swinmesh.data.storage.entries import file_size, is_image
from swinmesh.runtime.errors import UserError, first_few

_MOST_TABLES = 100
_SHEETS = ".xls", ".xlsx", ".ods", ".mat", ".parquet"
_ARRAYS = ".npy", ".npz", ".pkl", ".h5"
_CONFIGS = ".yaml", ".yml"
_ANY_TABLE = (*LISTS, JSON_LINES, *_SHEETS, *_ARRAYS, *_CONFIGS, ".json", ".xml", ".lst", ".list")
_SPLIT_WORDS = {"split", "splits", "setid", "folds"}
_LIST_WORDS = {*_SPLIT_WORDS, "fold", "list", "set", "ids", "images", "data"}


class Unused:
    def __init__(self, reader: Reader, survey: Survey) -> None:
        self._reader, self._survey, self._spelt = reader, survey, reader.description.spelt
        self.is_divided = False
        """Whether a table sets some images apart for validation or testing."""
        self.errors: list[str] = []
        self._families: dict[str, Keys] = defaultdict(dict)
        """Lists whose names differ only in the split, as keys."""
        self._more: list[Keys] = []

    def doubts(self) -> Iterator[str]:
        survey = self._survey
        if not (survey.listings or survey.ids):
            by_size = sorted(survey.files, key=lambda path: -(file_size(str(path)) or 0))
            if kinds := list(filter(None, (keys.unread_kind(path.name) for path in by_size))):
                yield kinds[0]
                return
        suspects = self._suspects()
        yield from self.errors[:1]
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
            self._add_family(path)
        found, families = [], self._families
        for name in sorted(families, key=lambda name: (-len(families[name]), len(name), name)):
            family = families[name]
            if not family.items() <= current.items():
                kept = {k: v for k, v in current.items() if k.removesuffix("_images") not in family}
                is_whole = "train" in family and len(family) > 1
                found += [family] if is_whole and len(kept) < 2 else [kept | family]
        return found + [current | more for more in (*self._more, self._as_class_folders()) if more]

    def _as_class_folders(self) -> Keys:
        """The folders that a list only picks images from, or that were taken for classes."""
        survey, found = self._survey, dict[str, str]()
        for split, listing in survey.listings.items():
            origin = survey.origins[split]
            if origin.is_list:
                folders = {os.path.dirname(survey.path(entry)) for entry in listing.entries}
                above = set(map(os.path.dirname, folders))
                if len(above) == 1 and survey.classes.issuperset(map(os.path.basename, folders)):
                    found |= {split: self._spelt(Path(*above)), f"{split}_images": ""}
            elif are_splits(names := set(listing.labels)):
                named = {min(hinted_splits(n)): self._spelt(origin.paths[0] / n) for n in names}
                found |= named if len(named) == len(names) else {}
        return found

    def _may_be_a_split(self, path: Path) -> bool:
        """Whether a file is an archive or Parquet, and may have images that are not read."""
        survey, origins = self._survey, self._survey.origins
        if not (survey.listings and (is_archive(path.name) or is_parquet(path.name))):
            return False
        # An archive beside a folder of its name, or of its split, has been unpacked into that.
        twins = [path.with_name(archive_stem(path.name))]
        twins += (origins[s].paths[0] for s in origins if {s} == hinted_splits(path.name))
        if is_archive(path.name) and any(t.parent == path.parent and t.is_dir() for t in twins):
            return False
        is_in_split = not survey.covered.isdisjoint(path.parents)
        if is_in_split:
            return is_archive(path.name) and not self._is_unpacked(path)
        if any(path in origin.images for origin in origins.values()):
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
        """Images that no split has: beside those that a list names, or in folders of their own."""
        survey, base = self._survey, self._reader.description.base
        strays = {
            folder: sorted(names)
            for folder, names in sorted(survey.images.items())
            if names and survey.passed.isdisjoint([folder, *folder.parents])
        }
        # A list should name all that is beside its images, or below where its paths start.
        starts = {start for origin in survey.origins.values() for start in origin.images} - {base}
        listed = survey.labelled | {
            folder
            for folder in strays
            if not starts.isdisjoint(folder.parents)
            and not (hinted_splits(folder.name) or is_masks(folder.name))
        }
        unlisted = [f / name for f in strays if f in listed for name in strays[f]]
        undecodable = unreadable([], [str(p) for p in survey.files if p.parent in listed])
        unlisted += (p for p in map(Path, undecodable) if file_id(p.stem) not in survey.ids)
        if unlisted:
            yield f"No list names {len(unlisted):,} of the images: {self._names(unlisted)}."

        # Other folders matter if they lie among a split's classes, or are named like classes.
        others = (folder for folder in strays if folder not in listed)
        outside = [f for f in others if not any(map(is_masks, self._spelt(f).split("/")))]
        splits = {folder.parent for folder in listed if folder.name in survey.classes}
        more_classes = [folder for folder in outside if folder.parent in splits]
        above = (folder.parent for folder in outside if folder.name in survey.classes)
        more_splits = [folder for folder in above if folder not in (base, *splits)]
        if more := list(dict.fromkeys(more_classes + more_splits)):
            self._offer(more[0])
            yield f"The images in {self._names(more)} lie outside every split."
        elif unused := [f for f in outside if self._is_more_to_learn(f, len(strays[f]))]:
            own = survey.origins["train"].paths if not survey.origins["train"].is_list else ()
            for paths in ([*own, *unused], unused):
                self._more.append({"train": self._spelt(*sorted(paths)), "train_images": ""})
            yield f"The images in {self._names(unused)} lie outside every split."
        elif outside:
            self._reader.scan.notes.append(
                f"The images in {self._names(outside)} are in no split, and are not used."
            )

    def _is_more_to_learn(self, folder: Path, images: int) -> bool:
        """Without labels, any images may be meant to train, if they are more than a few plots."""
        trains = self._reader.ignores_labels and "train" in self._survey.listings
        return trains and images > MOST_PLOTS and not hinted_splits(folder.name) - {"train"}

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

    def _suspects(self) -> list[Path]:
        """The unread tables that could change the labels or the splits."""
        survey, tables, sidecars = self._survey, [], dict[str, Path]()
        for path in survey.files:
            suffix = path.suffix.lower()
            if suffix not in _ANY_TABLE or is_predictions(path.name):
                continue
            # A class's own text file has its boxes or notes.
            is_notes = path.parent.name in survey.classes and suffix in (".txt", ".xml", ".mat")
            if file_id(path.stem) in survey.ids:
                sidecars.setdefault(suffix, path)
            elif not is_notes or hinted_splits(path.name):
                tables.append(self._reader.scan.watch(path))
        found = [path for path in tables[:_MOST_TABLES] if self._matters(path)]
        self.is_divided |= any(map(_is_about_held_images, found))
        return found + [path for path in sidecars.values() if self._is_annotation(path)]

    def _add_family(self, path: Path) -> list[str] | None:
        """Note the keys that would read a list. Return each row's split, if it has them."""
        splits = None
        with suppress(UserError, OSError):
            columns = self._survey.parse(path)
            column = columns.split_column(columns.named_labels())
            implied = (columns.implied_splits() or [[]])[0]
            cells = implied if column is None else columns.values[column]
            self.is_divided |= len(set(cells)) > 1
            splits = split_names(cells, columns.where) or None
        name, hints, inside = self._spelt(path), self._survey.hints(path), set(splits or ())
        family = self._families[name if len(inside) > 1 else SPLIT_HINT.sub("", name.lower())]
        if inside or len(hints) == 1:
            family |= dict.fromkeys(inside or hints, name)
        elif "test" not in hints:  # trainval.txt trains, unless there is a train.txt.
            family.setdefault("train", name)
        return splits

    def _matters(self, path: Path) -> bool:
        if is_training_log(path):
            return False
        if not is_list(path.name):
            return self._may_matter(path)
        if not path.exists():  # It is in an archive, which is unpacked only to try the keys.
            self._add_family(path)
            return _is_about_splits(path) or path.suffix.lower() != ".txt"
        try:
            return self._list_matters(path)
        except NotAList:
            return _is_about_splits(path) or (self._survey.by_folders and self._is_long(path))
        except (UserError, OSError, csv.Error) as error:
            if isinstance(error, Refusal) and error.options:
                return True
            self.errors.append(str(error))
            return False

    def _may_matter(self, path: Path) -> bool:
        """A file that cannot be read as a list is judged by its name, and by the ids in it."""
        survey, suffix = self._survey, path.suffix.lower()
        if not survey.by_folders:  # A list has the labels, so only a split can be missing.
            return _is_about_held_images(path) and len(survey.origins) < 2
        if suffix in _SHEETS or (suffix in _ARRAYS and self._is_about_labels(path)):
            return True
        return (_is_about_splits(path) and suffix not in _CONFIGS) or self._names_images(path)

    def _list_matters(self, path: Path) -> bool:
        survey = self._survey
        has_no_classes = survey.by_folders and len(survey.classes) == 1
        if _is_about_splits(path) or self._names_images(path):
            splits = self._add_family(path)
            return self._contradicts(survey.parse(path), splits) or has_no_classes
        if not survey.by_folders or has_no_classes:
            return has_no_classes
        is_table = path.suffix.lower() in TABLES
        if self._is_about_labels(path) and self._is_long(path):
            # Labels repeat, and the names of a model's classes do not.
            ends = [line.rpartition(" ")[2] for line in head(path).splitlines()]
            return is_table or 2 * len(set(ends)) <= len(ends)
        return is_table and self._labels_folders(path)

    def _is_about_labels(self, path: Path) -> bool:
        return bool(LABEL_HINT.search(self._spelt(path).lower()))

    def _is_long(self, path: Path) -> bool:
        """Whether it has more lines than a table of the classes has."""
        return head(path).count("\n") > len(self._survey.classes) + 2

    def _names_images(self, path: Path) -> bool:
        """One file name is enough. Ids may be chance numbers, so it takes more of those."""
        survey, text = self._survey, head(path)
        cells = re.split(r"""[\r\n\t,;"/\\<>]""", text)
        tokens = re.split(r"""[\s,;|"'/\\<>:]""", text)
        count = len(survey.ids & {file_id(stem_and_suffix(cell)[0]) for cell in {*cells, *tokens}})
        if IMAGE_SUFFIX.search(text):
            return count > 0
        has_telling_name = hinted_splits(path.name) or self._is_about_labels(path)
        if has_telling_name and is_list(path.name) and self._is_long(path):
            return count > 2
        return count > max(len(survey.classes) + 2, min(len(survey.ids) // 2, 100))

    def _contradicts(self, columns: Columns, splits: list[str] | None) -> bool:
        """Whether a list has labelled images, labels or splits that the dataset as read has not."""
        survey, hints = self._survey, self._survey.hints(columns.path)
        named = columns.named_labels()
        others = named or columns.others(columns.split_column(named))
        others = [column for column in others if not _are_captions(columns.values[column])]
        files = list(map(survey.path, columns.entries))
        read = {row: survey.read[file] for row, file in enumerate(files) if file in survey.read}

        # More images count if the list labels them, by a column or as a split of class folders.
        if sum(not survey.is_of_unread_split(file) for file in files) > len(read):
            if others or (hints and len(set(map(os.path.dirname, files))) > 1):
                return True
            survey.strike_out(columns.entries)

        # It may put an image in another split.
        for row, (split, _) in read.items():
            if split not in ({splits[row]} if splits else hints or SPLITS):
                return True

        # A part of a split is another reading, if its name has as good a claim as what is read.
        is_peer = bool(hints) if survey.by_folders else not any(map(survey.hints, survey.lists))
        whole = sum(len(survey.listings[s].entries) for s in {split for split, _ in read.values()})
        others = [] if self._reader.ignores_labels else others
        if is_peer and (hints or others) and len(read) < whole:
            return True

        # Its labels may group the images differently. Beside a better list, they only describe.
        has_claim = bool(survey.by_folders or is_peer or named)
        if not (read and others and (has_claim or len(others) == 1)):
            return False
        labels = [label for _, label in read.values()]
        cells = {c: [columns.values[c][row] for row in read] for c in others}
        rivals = [c for c in others if not agree(labels, cells[c])]
        is_one_hot = agree(labels, list(zip(*cells.values(), strict=True)))
        has_same_labels = len(rivals) < len(others)
        if is_one_hot or (has_same_labels and self._reader.data.label_column):
            return False
        if has_claim and not has_same_labels:
            return True
        return any(may_be_classes(columns.heads[c], cells[c]) for c in rivals)

    def _labels_folders(self, path: Path) -> bool:
        """Whether a table gives labels to the folders, as to patients with several images each."""
        table, classes = read_table(path, self._reader.data.encoding), self._survey.classes
        heads, *rows = [row.cells for row in table.rows(table.first_row()[0])] or [[]]
        columns = dict(zip(heads, map(list, zip(*rows, strict=False)), strict=False))
        own = [name for name in columns if 2 * len(classes & {*columns[name]}) > len(classes)]
        others = (name for name in columns.keys() - own if not _are_counts(name, columns[name]))
        return bool(own) and any(may_be_classes(name, columns[name]) for name in others)

    def _is_annotation(self, path: Path) -> bool:
        """Whether the file of one image could give it another label than its folder's name."""
        folder, name, text = path.parent.name, self._spelt(path).lower(), head(path)
        is_apart = folder not in self._survey.classes and LABEL_HINT.search(name)
        has_label = re.search(r'<name>|"(label|class|category)"', text) and folder not in text
        return self._survey.by_folders and bool(is_apart or has_label)


def _is_about_splits(path: Path) -> bool:
    """Whether a file is named like `test_list.mat` or `splits.json`, not like `train_log.txt`."""
    stem = path.stem.lower()
    rest = {word for word in words(SPLIT_HINT.sub(" ", stem)) if not LABEL_HINT.search(word)}
    return bool(hinted_splits(stem) or rest & _SPLIT_WORDS) and rest <= _LIST_WORDS


def _is_about_held_images(path: Path) -> bool:
    return bool(hinted_splits(path.name) - {"train"} or _SPLIT_WORDS.intersection(words(path.stem)))


def _are_counts(name: str, cells: list[str]) -> bool:
    """As in a table of the classes' sizes, or a confusion matrix. Grades start at 0 or 1."""
    numbers = sorted({int(cell) for cell in cells if cell.isdecimal()})
    are_grades = numbers in (list(range(len(numbers))), list(range(1, len(numbers) + 1)))
    return all(map(str.isdecimal, cells)) and not (are_grades or is_header([name]))


def _are_captions(cells: list[str]) -> bool:
    return len(set(cells)) > 0.8 * len(cells) and all(" " in cell for cell in cells)
