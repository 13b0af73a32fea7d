"""From `data.root` and its keys to the listings of the splits, or to a refusal with advice."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from swinmesh.data.formats import detect
from swinmesh.data.formats import keys as by_keys
from swinmesh.data.formats.description import Description, Origin
from swinmesh.data.formats.folders import is_to_be_unpacked
from swinmesh.data.formats.names import (
    are_splits,
    hinted_splits,
    is_held_out,
    is_list,
    is_masks,
    is_parquet,
)
from swinmesh.data.formats.places import Files, is_archive
from swinmesh.data.formats.reader import Choice, Reader
from swinmesh.data.formats.refusals import Keys, NoImages, NotAList, Refusal, Unlabelled
from swinmesh.data.formats.survey import Survey
from swinmesh.data.formats.unused import Unused
from swinmesh.data.settings import DESCRIPTION, SPLITS, DataSettings
from swinmesh.data.storage.disk_cache import unpacked
from swinmesh.data.storage.entries import Scan
from swinmesh.data.storage.index import Listings
from swinmesh.data.targets.base import NoLabels, Target
from swinmesh.runtime.errors import UserError, first_few

_MOST_READINGS, _MOST_TRIALS = 3, 16


def starting_point(root: Path) -> tuple[Path, Path | None]:
    """The folder that names start from, and the one file in it to read, if `root` names one."""
    name = root.name.lower()
    if root.is_dir():
        return root, None
    if name in ("ilsvrc2012_img_train.tar", "ilsvrc2012_img_val.tar"):
        return root.parent, None
    in_place = name.endswith(".tar") and not name.endswith("-python.tar")
    if in_place or is_list(name) or is_parquet(name):
        return root.parent, root
    if is_archive(name):
        return unpacked(root), None
    way = by_keys.unread_kind(root.name) or "Set it to one of those, or to the dataset's folder."
    raise UserError(
        f"data.root={root} is a file, but not an archive (.tar, .tar.gz, .zip), a list "
        f"(.csv, .tsv, .txt, .jsonl) or Parquet. {way}"
    )


def find_splits(
    scan: Scan,
    given: Path,
    *,
    file: Path | None,
    data: DataSettings,
    wanted: tuple[str, ...],
    target: Target,
) -> Listings:
    """List the wanted splits. A missing `val` brings in `test`, and failing that `train`."""
    if file and is_archive(file.name):
        description = Description(file, file)
    else:
        description = Description(scan.root if scan.root == given.parent else given, scan.root)
    reader = Reader(Files(scan), description, data, wanted, target)
    choice = _by_keys(reader, file) if data.names_splits else _detected(reader, given, file)
    splits = {split: choice.listings[split] for split in SPLITS if split in choice.listings}
    overrides = description.overrides(description.keys(choice.origins), data)
    return Listings(splits, overrides, "test" in choice.origins)


def _by_keys(reader: Reader, file: Path | None) -> Choice:
    """The keys say what to read, so what would be a doubt is only noted."""
    scan, description, data = reader.scan, reader.description, reader.data
    with scan.holding_remarks():
        if description.base == file and is_to_be_unpacked(reader.files.gather(description.base)):
            description.base = unpacked(description.base)
    if "val" in reader.wanted and not (data.train or data.val):
        raise UserError("Only data.test is set. Name the other splits too, or set eval.split=test.")
    choice = Choice(reader, by_keys.describe(scan, description.base, data))
    try:
        choice.make()
    except Refusal as error:
        typed = {key: value for key in DESCRIPTION if (value := getattr(data, key))}
        advice = Advice(reader).text(typed | keys for keys in error.options)
        raise type(error)(str(error), advice=advice) from None
    scan.notes += scan.doubts
    return choice


def _detected(reader: Reader, given: Path, file: Path | None) -> Choice:
    """Detection must be certain: any doubt is a refusal, with the keys for each reading."""
    scan, description = reader.scan, reader.description
    choice, refusal = Choice(reader, {}), None
    try:
        choice = Choice(reader, detect.describe(reader, given, file))
        choice.make()
        if not choice.listings and "val" in reader.wanted:
            raise NoImages(f"{given} holds no images.")
    except Refusal as error:
        refusal = error
    # If data.root names a list, it says what to read. Scoring alone spares a look at train/.
    is_named = file is not None and not is_archive(file.name)
    is_partial = "train" in choice.origins and "train" not in choice.listings and not refusal
    if not (refusal or scan.doubts) and (is_named or is_partial):
        return choice
    survey = Survey(reader, choice, file if is_named else None, bool(refusal))
    unused = Unused(reader, survey)
    causes = [*scan.doubts, *unused.doubts()]
    if not (refusal or causes):
        return choice
    if isinstance(refusal, NoImages) and not causes:
        causes = ["It needs one folder per class, or another of the formats in docs/data.md."]
    if refusal and not isinstance(refusal, NoImages | NotAList | Unlabelled):
        causes = [str(refusal)]
    elif refusal:  # What lies unread may explain why nothing was found.
        causes = unused.errors[:1] or [str(refusal), *causes]
    current = description.keys(choice.origins)
    others, own = unused.options(current), refusal.options if refusal else [{}]
    advisor = Advice(reader, unused.is_divided, survey.held)
    advice = advisor.text(others, (current | keys for keys in own))
    raise (type(refusal) if refusal else Refusal)(" ".join(dict.fromkeys(causes)), advice=advice)


class Advice:
    """The keys that a refusal advises. Each set is first tried on the user's data.

    Files that are not read may set images apart: those in `held`, or some if `is_divided`.
    """

    def __init__(
        self, reader: Reader, is_divided: bool = False, held: Collection[str] = ()
    ) -> None:
        self._reader, self._is_divided, self._held = reader, is_divided, held
        self._tried: list[Keys] = []
        self._trials = _MOST_TRIALS

    def text(self, *groups: Iterable[Keys]) -> str:
        """A line for each of the first few readings of each group that work, or else ""."""
        lines: list[str] = []
        for group in groups:
            self._trials = _MOST_TRIALS
            lines += islice(_in_turns(map(self._try, group)), _MOST_READINGS)
        if not lines:
            return ""
        return "\n  ".join([" These keys were tried on your data:", *dict.fromkeys(lines)])

    def _try(self, keys: Keys) -> Iterator[str]:
        """The reading, or if it leaves something open, those that settle it."""
        typed, description = self._reader.data, self._reader.description
        keys = {
            key: keys[key] for key in keys if keys[key] and keys.get(key.removesuffix("_images"))
        }
        if keys in self._tried or not self._trials or not keys.keys() & set(SPLITS):
            return
        self._tried.append(keys)
        self._trials -= 1
        update = {key: getattr(typed, key) or keys.get(key) for key in DESCRIPTION}
        data = typed.model_copy(update=update | {split: keys.get(split) for split in SPLITS})
        reader = Reader(self._reader.files, description, data, SPLITS, self._reader.target)
        try:
            with reader.scan.holding_remarks():
                choice = Choice(reader, by_keys.describe(reader.scan, description.base, data))
                choice.make()
        except (UserError, OSError) as error:
            for option in error.options if isinstance(error, Refusal) else ():
                yield from self._try(keys | option)
            return
        if self._is_sound(choice, keys):
            found = {key: value for key, value in keys.items() if key.endswith("_column")}
            found = description.keys(choice.origins) | found
            yield f"{_summary(choice)}: {description.overrides(found, data)}"

    def _is_sound(self, choice: Choice, keys: Keys) -> bool:
        """Whether the splits fit each other, and training has no validation or test image."""
        others = {split: found for split, found in choice.listings.items() if split != "train"}
        if not (train := choice.listings.get("train")):
            return bool(others) and "train" not in keys
        paths, classes = {entry.path for entry in train.entries}, set(train.labels)
        has_classes = len(classes) > 1 and (len(classes) < len(paths) or train.columns)
        if not (has_classes or self._reader.ignores_labels):
            return False
        for other in others.values():
            has_known_classes = other.classes or train.classes or classes.issuperset(other.labels)
            if not (has_known_classes or train.columns) or any(
                entry.path in paths for entry in other.entries
            ):
                return False
        root = self._reader.scan.root
        if "test" not in others and any(os.path.join(root, path) in self._held for path in paths):
            return False
        return self._is_for_training(choice.origins["train"], paths, classes, bool(others))

    def _is_for_training(
        self, origin: Origin, paths: set[str], classes: set[str], has_others: bool
    ) -> bool:
        """Whether no name, of the origin or of a folder, marks images as held out or as masks."""
        description = self._reader.description
        hints = hinted_splits(description.spelt(*origin.paths))
        if origin.is_list and origin.is_shared:
            return True
        if origin.is_list and "train" in hints:  # trainval.txt may train.
            return "test" not in hints
        if hints - {"train"} or (self._is_divided and not hints and not has_others):
            return False
        base = f"{self._reader.scan.relative(description.base)}/"
        folders = {path.removeprefix(base).rpartition("/")[0] for path in paths}
        names = {name for folder in folders for name in folder.split("/")}
        has_masks = any(map(is_masks, names - classes))
        return not (has_masks or any(map(is_held_out, names)) or are_splits(classes))


def _in_turns(sources: Iterable[Iterator[str]]) -> Iterator[str]:
    """The first line of each source, then the second of each, and so on."""
    pending = deque(sources)
    while pending:
        if line := next(source := pending.popleft(), None):
            yield line
            pending.append(source)


def _summary(choice: Choice) -> str:
    counts = (f"{len(choice.listings[s].entries):,} {s}" for s in SPLITS if s in choice.listings)
    first = next(iter(choice.listings.values()))
    if first.columns:
        return f"{', '.join(counts)} images, labelled by {first_few(first.columns, 3)}"
    if (classes := sorted(set(first.labels))) == [NoLabels.LABEL]:
        return f"{', '.join(counts)} images"
    return f"{', '.join(counts)} images in {len(classes):,} classes ({first_few(classes, 3)})"
