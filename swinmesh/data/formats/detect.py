"""Detect a dataset's splits when the config names none: by known format, or by general rules."""

from pathlib import Path

from swinmesh.data.formats import competition, cub200, food101, inner_lists, tiny_imagenet
from swinmesh.data.formats.description import Candidates, Description, Origin
from swinmesh.data.formats.folders import is_to_be_unpacked, splits_within
from swinmesh.data.formats.general import Folder, in_series, named_splits, own_folder
from swinmesh.data.formats.imagenet import KAGGLE
from swinmesh.data.formats.names import (
    LISTS,
    PARQUET,
    TABLES,
    is_list,
    is_parquet,
    own_word,
    split_word,
)
from swinmesh.data.formats.parquet import holds_shards
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import NotAList, NotText, Unlabelled
from swinmesh.data.storage.disk_cache import unpacked
from swinmesh.errors import UserError

_FORMATS = cub200, food101, tiny_imagenet, inner_lists, competition


def describe(reader: Reader, description: Description, given: Path, file: Path | None) -> None:
    """Fill in the splits. `file` is the one file to read, if `data.root` names one."""
    if file is None:
        splits = _in_folder(reader, description, description.base)
    elif is_list(file.name):
        splits = _in_list(reader, Folder.of(reader.scan, file.parent).listed_alone(file))
    elif is_parquet(file.name):
        splits = _in_list(reader, Origin((file,)))
    else:
        splits = _in_tar(reader, description, file)
    description.splits = {word or own_word(given.name): found for word, found in splits.items()}


def _in_folder(reader: Reader, description: Description, path: Path) -> Candidates:
    scan = reader.scan
    folder = Folder.of(scan, next((path / p for p in KAGGLE if (path / p).is_dir()), path))
    named = named_splits(scan, folder)
    for format in _FORMATS:
        named = format.describe(reader, folder, named, description.understood) or named
    # A list such as labels.csv has the labels of a flat train/.
    train = own_folder(named.get("train", []))
    if not named or (train and Folder.of(scan, train).is_flat):
        named = _by_one_list(reader, folder) or named
    if named:
        return named
    if len(sharded := list(filter(holds_shards, folder.folders))) > 1:
        raise UserError(f"Both {sharded[0]} and {sharded[1]} have shards. Set data.root to one.")
    if sharded:
        return _in_folder(reader, description, sharded[0])
    if len(folder.folders) == 1 and not Folder.of(scan, folder.folders[0]).is_flat:
        return _in_folder(reader, description, folder.folders[0])
    if not folder.folders and len(folder.archives) == 1:
        (archive,) = folder.archives
        is_plain = archive.suffix.lower() == ".tar"
        return (_in_tar if is_plain else _unpacked)(reader, description, archive)
    tables = [] if folder.folders or folder.has_images else in_series(folder.ending(PARQUET))
    if len(tables) > 1:
        raise UserError(f"The names of {tables[0][0]} and {tables[1][0]} do not say their splits.")
    return _in_list(reader, Origin(tables[0])) if tables else {"": [Origin((folder.path,))]}


def _by_one_list(reader: Reader, folder: Folder) -> Candidates | None:
    found, refusal = {}, None
    for path in folder.ending(*LISTS):
        if split_word(path.name) or competition.is_submission(path):
            continue
        try:
            found[path] = _in_list(reader, folder.listed_alone(path))
        except (NotAList, Unlabelled, NotText) as error:
            if isinstance(error, NotText) and path.suffix.lower() in TABLES:
                raise
            refusal = error if path.suffix.lower() in TABLES else refusal
    if refusal and not found and (reader.data.path_column or reader.data.label_column):
        raise refusal
    if len(found) > 1:
        raise UserError("Both {} and {} list images.".format(*found))
    return next(iter(found.values()), None)


def _in_list(reader: Reader, origin: Origin) -> Candidates:
    return {word: [origin] for word in reader.words(origin)}


def _in_tar(reader: Reader, description: Description, file: Path) -> Candidates:
    if is_to_be_unpacked(entries := reader.gather((file,))):
        return _unpacked(reader, description, file)
    return {word: [Origin((file / inside,))] for word, inside in splits_within(entries).items()}


def _unpacked(reader: Reader, description: Description, archive: Path) -> Candidates:
    description.root, description.base = archive, unpacked(reader.scan.watch(archive))
    return _in_folder(reader, description, description.base)
