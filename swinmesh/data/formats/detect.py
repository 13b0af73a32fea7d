"""Detect a dataset's splits when the config names none: by known format, or by general rules."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

from swinmesh.data.formats import cub200, publishers
from swinmesh.data.formats.description import (
    Candidates,
    Folder,
    Origin,
    holds_images,
    in_series,
    named_splits,
    own_folder,
)
from swinmesh.data.formats.folders import WRAPPERS, is_to_be_unpacked, splits_within
from swinmesh.data.formats.imagenet import KAGGLE
from swinmesh.data.formats.names import (
    JSON_LINES,
    LISTS,
    PARQUET,
    SPLIT_OF,
    TABLES,
    is_list,
    is_parquet,
    is_prose,
    own_split,
    split_folders,
    split_word,
)
from swinmesh.data.formats.parquet import holds_shards
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import NoImages, NotAList, Refusal, Unlabelled
from swinmesh.data.formats.tables import is_training_log
from swinmesh.data.storage.disk_cache import unpacked
from swinmesh.data.storage.entries import is_image
from swinmesh.runtime.errors import UserError

_FORMATS = publishers.food101, publishers.tiny_imagenet, publishers.inner_lists


def describe(reader: Reader, given: Path, file: Path | None) -> Candidates:
    """The splits. `file` is the one file to read, if `data.root` names one."""
    if file is None:
        splits = _in_folder(reader, reader.description.base)
    elif is_list(file.name):
        splits = _in_list(reader, Folder.of(reader.scan, file.parent).listed_alone(file))
    elif is_parquet(file.name):
        splits = _in_list(reader, Origin((file,), is_exact=True))
    else:
        splits = _in_tar(reader, file)
    return {split or own_split(given.name): found for split, found in splits.items()}


def _in_folder(reader: Reader, path: Path) -> Candidates:
    scan = reader.scan
    folder = Folder.of(scan, next((path / p for p in KAGGLE if (path / p).is_dir()), path))
    if folder.path.name == KAGGLE[-1]:
        extras = (folder.path.parent.with_name(name) for name in ("Annotations", "ImageSets"))
        reader.description.understood.update(extras)
    named = named_splits(scan, folder)
    named = cub200.describe(reader.description, folder, named) or named
    for format in _FORMATS:
        named = format(reader, folder, named) or named
    if _are_no_splits(reader, folder, named):
        named = {}
    # A list such as labels.csv has the labels of a flat train/.
    train = own_folder(named.get("train", []))
    if not named or (train and Folder.of(scan, train).is_flat):
        named = _by_one_list(reader, folder, bool(named)) or named
    elif "val" not in named and "train" in named and named["train"][0].is_list:
        with suppress(Refusal):  # Its rows may be divided further.
            parts = _in_list(reader, named["train"][0])
            named = parts | named if "train" in parts else named
    if named:
        return named
    if len(sharded := list(filter(holds_shards, folder.folders))) > 1:
        raise Refusal(f"Both {sharded[0]} and {sharded[1]} have shards. Set data.root to one.")
    if inner := sharded or _only_folder(reader, folder):
        return _in_folder(reader, inner[0])
    if not any(map(holds_images, folder.folders)) and len(folder.archives) == 1:
        (archive,) = folder.archives
        return (_in_tar if archive.suffix.lower() == ".tar" else _unpacked)(reader, archive)
    tables = [] if holds_images(folder.path) else in_series(folder.ending(PARQUET))
    if len(tables) > 1:
        raise Refusal(f"The names of {tables[0][0]} and {tables[1][0]} do not say their splits.")
    return _in_list(reader, Origin(tables[0])) if tables else {"": [Origin((folder.path,))]}


def _are_no_splits(reader: Reader, folder: Folder, named: Candidates) -> bool:
    """Whether these are only the likes of test_scores.csv or training/run.py, beside classes."""
    origins = [(origin, split) for split in named for origin in named[split]]
    paths = [origin.paths[0] for origin, _ in origins]
    has_train_list = any(origin.is_list for origin in named.get("train", []))
    if not named or has_train_list or any(p.is_dir() and holds_images(p) for p in paths):
        return False
    if len(list(islice(filter(holds_images, folder.folders), 2))) < 2:
        return False
    for origin, split in origins:
        try:
            reader.read(origin, split)
        except (NoImages, NotAList):
            continue
        except UserError:  # It has images, and its fault is reported when it is chosen.
            pass
        return False
    return True


def _only_folder(reader: Reader, folder: Folder) -> list[Path]:
    """The one folder that holds the dataset, if there is one, and if it is not a class."""
    found = [] if reader.ignores_labels and folder.has_images else folder.folders
    if len(found) > 1:
        found = list(islice(filter(holds_images, found), 2))
    if len(found) != 1 or (inner := Folder.of(reader.scan, found[0])).is_flat:
        return []
    # Among other folders, images/ is read as a wrapper of the classes, and stays in their names.
    is_wrapper = len(folder.folders) > 1 and found[0].name.lower() in WRAPPERS
    return [] if is_wrapper and not split_folders(p.name for p in inner.folders) else found


def _by_one_list(reader: Reader, folder: Folder, is_flat: bool) -> Candidates | None:
    """The fullest list of labelled images. Any other must not contradict it."""
    found, data = {}, reader.data
    for path in folder.ending(*LISTS, JSON_LINES):
        if split_word(path.name) or is_prose(path.name) or is_training_log(path):
            continue
        origin = folder.listed_alone(path)
        with suppress(UserError):  # The search for unread tables reports it, if it matters.
            found[origin] = reader.parse(reader.refine(origin, "train"))
    if len(found) > 1:  # One of them may only name the images, or describe them.
        found = {o: parsed for o, parsed in found.items() if parsed.columns.others(None)} or found
        headed = {o: parsed for o, parsed in found.items() if parsed.columns.named_labels()}
        found = headed if headed and not data.label_column else found
    folders = Origin(tuple(_only_folder(reader, folder)) or (folder.path,))
    for origin in sorted(found, key=lambda origin: -len(found[origin].columns.entries)):
        if not is_flat and reader.prefers_folders(origin, folders, "train"):
            continue
        try:
            splits = _in_list(reader, origin)
            if reader.ignores_labels and "" in splits and _leaves_out(reader, origin, folder):
                continue
            return splits
        except Unlabelled:
            if data.label_column and len(found) == 1 and origin.paths[0].suffix.lower() in TABLES:
                raise
    return None


def _leaves_out(reader: Reader, listed: Origin, folder: Folder) -> bool:
    """Whether the folder has more images than the list, as when only some have labels."""
    with reader.scan.holding_remarks():
        count = sum(is_image(entry.name) for entry in reader.files.gather(folder.path))
    return len(set(reader.read(listed, "train").labelled.listing.entries)) < count


def _in_list(reader: Reader, origin: Origin) -> Candidates:
    return {split: [origin] for split in reader.splits(origin)}


def _in_tar(reader: Reader, file: Path) -> Candidates:
    with reader.scan.holding_remarks():
        entries = reader.files.gather(file)
    if is_to_be_unpacked(entries):
        return _unpacked(reader, file)
    found: Candidates = {}
    for word, inside in sorted(splits_within(entries).items()):
        found.setdefault(SPLIT_OF.get(word, ""), []).append(Origin((file / inside,)))
    return found


def _unpacked(reader: Reader, archive: Path) -> Candidates:
    description = reader.description
    description.root, description.base = archive, unpacked(reader.scan.watch(archive))
    return _in_folder(reader, description.base)
