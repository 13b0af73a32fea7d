"""Whether a table that detection did not read could change the labels or the splits."""

import csv
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from swinmesh.data.formats.columns import Columns, agree
from swinmesh.data.formats.labels import may_be_classes, split_names
from swinmesh.data.formats.names import (
    JSON_LINES,
    LABEL_HINT,
    LISTS,
    SPLIT_HINT,
    TABLES,
    hinted_splits,
    is_list,
    is_submission,
    words,
)
from swinmesh.data.formats.places import file_id, stem_and_suffix
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import Keys, NotAList, Refusal
from swinmesh.data.formats.survey import Survey
from swinmesh.data.formats.tables import IMAGE_SUFFIX, read_table
from swinmesh.data.settings import SPLITS
from swinmesh.data.storage.files import open_regular
from swinmesh.errors import UserError

_MOST_TABLES, _HEAD_BYTES = 100, 2**18
_SHEETS = ".xls", ".xlsx", ".ods", ".mat", ".parquet"
_ARRAYS = ".npy", ".npz", ".pkl", ".h5"
_MARKUP = ".json", ".xml", ".lst", ".list", ".yaml", ".yml"
_ANY_TABLE = (*LISTS, JSON_LINES, *_SHEETS, *_ARRAYS, *_MARKUP)
_SPLIT_WORDS = {"split", "splits", "setid", "folds"}
_LIST_WORDS = {*_SPLIT_WORDS, "fold", "list", "set", "ids", "images", "data"}


class UnreadTables:
    def __init__(self, reader: Reader, survey: Survey) -> None:
        self.is_divided = False
        """Whether a table sets some images apart for validation or testing."""
        self.families: dict[str, Keys] = defaultdict(dict)
        """Lists whose names differ only in the split, as keys."""
        self.errors: list[str] = []
        self._reader, self._survey, self._spelt = reader, survey, reader.description.spelt

    def suspects(self) -> list[Path]:
        survey, tables, sidecars = self._survey, [], dict[str, Path]()
        for path in survey.files:
            suffix = path.suffix.lower()
            if suffix not in _ANY_TABLE or is_submission(path.name):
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

    def add_family(self, path: Path) -> list[str] | None:
        """Note the keys that would read a list. Return each row's split, if it has them."""
        splits = None
        with suppress(UserError, OSError):
            columns = self._survey.parse(path)
            column = columns.split_column(columns.named_labels(None))
            implied = (columns.implied_splits() or [[]])[0]
            cells = implied if column is None else columns.values[column]
            self.is_divided |= len(set(cells)) > 1
            splits = split_names(cells, columns.where) or None
        name, hints, inside = self._spelt(path), self._survey.hints(path), set(splits or ())
        family = self.families[name if len(inside) > 1 else SPLIT_HINT.sub("", name.lower())]
        if inside or len(hints) == 1:
            family |= dict.fromkeys(inside or hints, name)
        elif "test" not in hints:  # trainval.txt trains, unless there is a train.txt.
            family.setdefault("train", name)
        return splits

    def _matters(self, path: Path) -> bool:
        survey, text, suffix = self._survey, _head(path), path.suffix.lower()
        is_about_splits = _is_about_splits(path)
        is_about_labels = bool(LABEL_HINT.search(self._spelt(path).lower()))
        tokens = {*re.split(r"""[\s,;|"'/\\<>:]""", text), *re.split(r"""[\r\n\t,;"/\\<>]""", text)}
        mentions = len(survey.ids & {file_id(stem_and_suffix(token)[0]) for token in tokens})
        # A table of the classes has a line for each, and its numbers may look like images' ids.
        few = len(survey.classes) + 2
        many = max(few, min(len(survey.ids) // 2, 100))
        names_images = mentions > (0 if IMAGE_SUFFIX.search(text) else many)
        if not is_list(suffix):
            if not survey.by_folders:
                return _is_about_held_images(path) and len(survey.origins) < 2
            is_opaque = suffix in _SHEETS or (suffix in _ARRAYS and is_about_labels)
            return is_about_splits or names_images or is_opaque
        if not path.exists():  # It is in an archive, which is unpacked only to try the keys.
            self.add_family(path)
            return is_about_splits or suffix != ".txt"
        has_no_classes = survey.by_folders and len(survey.classes) == 1
        is_long = text.count("\n") > few
        seems_labels = is_long and is_about_labels
        may_name_images = mentions > 2 and (seems_labels or hinted_splits(path.name))
        try:
            if names_images or is_about_splits or may_name_images:
                splits = self.add_family(path)
                return self._contradicts(survey.parse(path), splits) or has_no_classes
            if not survey.by_folders:
                return False
            is_table = suffix in TABLES
            return has_no_classes or seems_labels or (is_table and self._labels_folders(path))
        except (UserError, OSError, csv.Error) as error:
            if isinstance(error, NotAList):
                return is_about_splits or (is_long and survey.by_folders)
            if isinstance(error, Refusal) and error.options:
                return True
            self.errors.append(str(error))
            return False

    def _contradicts(self, columns: Columns, splits: list[str] | None) -> bool:
        """Whether a list has labelled images, labels or splits that the dataset as read has not."""
        survey, hints = self._survey, self._survey.hints(columns.path)
        named = columns.named_labels(None)
        others = named or columns.others(columns.split_column(named))
        others = [column for column in others if not _are_captions(columns.values[column])]
        files = list(map(survey.path, columns.entries))
        rows = [row for row, file in enumerate(files) if file in survey.read]
        if sum(not survey.is_of_unread_split(file) for file in files) > len(rows):
            if others or (hints and len(set(map(os.path.dirname, files))) > 1):
                return True
            survey.strike_out(columns.entries)
        found = [survey.read[files[row]] for row in rows]
        said = [{splits[row]} if splits else hints or set(SPLITS) for row in rows]
        if any(split not in own for (split, _), own in zip(found, said, strict=True)):
            return True
        # A part of a split is another reading, if its name has as good a claim as what is read.
        is_peer = bool(hints) if survey.by_folders else not any(map(survey.hints, survey.lists))
        whole = sum(len(survey.listings[split].entries) for split in {split for split, _ in found})
        if is_peer and (hints or others) and len(rows) < whole:
            return True
        if not (rows and others and (survey.by_folders or is_peer or named or len(others) == 1)):
            return False
        labels = [label for _, label in found]
        cells = {c: [columns.values[c][row] for row in rows] for c in others}
        rivals = [c for c in others if not agree(labels, cells[c])]
        if not rivals or agree(labels, list(zip(*cells.values(), strict=True))):  # Or one-hot.
            return False
        if self._reader.data.label_column and len(rivals) < len(others):
            return False
        if len(rivals) == len(others) and (survey.by_folders or is_peer or named):
            return True
        return any(may_be_classes(columns.heads[c], cells[c]) for c in rivals)

    def _labels_folders(self, path: Path) -> bool:
        """Whether a table gives labels to the folders, as to patients with several images each."""
        table, classes = read_table(path, self._reader.data.encoding), self._survey.classes
        heads, *rows = [row.cells for row in table.rows(table.first_row()[0])] or [[]]
        columns = dict(zip(heads, map(list, zip(*rows, strict=False)), strict=False))
        own = [head for head in columns if 2 * len(classes & {*columns[head]}) > len(classes)]
        return bool(own) and any(may_be_classes(h, columns[h]) for h in columns.keys() - own)

    def _is_annotation(self, path: Path) -> bool:
        """Whether the file of one image could give it another label than its folder's name."""
        folder, name, text = path.parent.name, self._spelt(path).lower(), _head(path)
        is_apart = folder not in self._survey.classes and LABEL_HINT.search(name)
        has_label = re.search(r'<name>|"(label|class|category)"', text) and folder not in text
        return self._survey.by_folders and bool(is_apart or has_label)


def _head(path: Path) -> str:
    """The start of a file, to search for names that are in ASCII, whatever the encoding."""
    with suppress(OSError), open_regular(path)[0] as file:
        return file.read(_HEAD_BYTES).replace(b"\0", b"").decode(errors="replace")
    return ""


def _is_about_splits(path: Path) -> bool:
    """Whether a file is named like `test_list.mat` or `splits.json`, not like `train_log.txt`."""
    stem = path.stem.lower()
    rest = {word for word in words(SPLIT_HINT.sub(" ", stem)) if not LABEL_HINT.search(word)}
    return bool(hinted_splits(stem) or rest & _SPLIT_WORDS) and rest <= _LIST_WORDS


def _is_about_held_images(path: Path) -> bool:
    return bool(hinted_splits(path.name) - {"train"} or _SPLIT_WORDS.intersection(words(path.stem)))


def _are_captions(cells: list[str]) -> bool:
    return len(set(cells)) > 0.8 * len(cells) and all(" " in cell for cell in cells)
