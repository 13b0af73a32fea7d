"""Lists that lie in a split's folder (Hugging Face, Roboflow) or in meta/ (OpenMMLab)."""

from contextlib import suppress
from pathlib import Path

from swinmesh.data.formats.columns import ONE_HOT, is_header
from swinmesh.data.formats.description import Candidates, Origin
from swinmesh.data.formats.general import Folder, own_folder
from swinmesh.data.formats.names import TEST, TRAIN
from swinmesh.data.formats.reader import Reader, has_positions
from swinmesh.data.formats.refusals import NoImages, NotAList, Unlabelled
from swinmesh.data.formats.tables import read_table
from swinmesh.data.storage.source import class_order
from swinmesh.errors import InputFailed, UserError

_METADATA = "metadata.csv", "metadata.jsonl"


def describe(
    reader: Reader, folder: Folder, named: Candidates, understood: set[Path]
) -> Candidates:
    lists = _in_splits(reader, folder, named) or _beside_splits(reader, folder, named)
    if named and _folders_agree(reader, named, lists, understood):
        return named | {word: [*named.get(word, []), origin] for word, origin in lists.items()}
    return named | {word: [origin] for word, origin in lists.items()}


def _in_splits(reader: Reader, folder: Folder, named: Candidates) -> dict[str, Origin]:
    lists = {}
    for word, origins in named.items():
        place = own_folder(origins)
        if place and (path := _list_of(reader, place, folder.path / "meta" / f"{word}.txt")):
            lists[word] = Origin((path,), (place, folder.path))
    return lists


def _beside_splits(reader: Reader, folder: Folder, named: Candidates) -> dict[str, Origin]:
    """One list for all splits, or for a dataset that has none."""
    path = _list_of(reader, folder.path)
    if path is None or any(origins[0].is_list for origins in named.values()):
        return {}
    try:
        words = reader.words(origin := folder.listed_alone(path))
    except (NotAList, Unlabelled):
        return {}
    return dict.fromkeys(words, origin) if len(words) > 1 or not named else {}


def _list_of(reader: Reader, place: Path, *apart: Path) -> Path | None:
    """Hugging Face's list may have captions or boxes, and leave the classes to the folders."""
    for path in (place / name for name in _METADATA):
        if not reader.scan.watch(path).is_file():
            continue
        if reader.data.label_column or Folder.of(reader.scan, place).is_flat:
            return path
        with suppress(UserError):  # A later warning reports it as unused, with the reason.
            if is_header(read_table(path, reader.data.encoding).first_row()):
                return path
    return next((p for p in (place / ONE_HOT, *apart) if reader.scan.watch(p).is_file()), None)


def _folders_agree(
    reader: Reader, named: Candidates, lists: dict[str, Origin], understood: set[Path]
) -> bool:
    """Whether the lists agree with the class folders, by name or by a one-to-one numbering.

    If so, the folders are read and the lists are only a fallback.
    """
    pairs: set[tuple[str, str]] = set()
    has_flat_split = False
    for word, origin in lists.items():
        split = "train" if word in TRAIN else "test" if word in TEST else "val"
        if split == "train" and split not in reader.wanted:
            continue
        if word not in named:
            return False
        try:
            folders = _labels(reader, named[word][0], split)
        except (Unlabelled, NoImages):
            has_flat_split = True
            continue
        try:
            listed = _labels(reader, origin, split)
        except InputFailed:
            raise
        except UserError as error:
            reader.scan.warnings.append(f"{origin.paths[0]} is not used. {error}")
            understood.add(origin.paths[0])
            continue
        pairs |= {(label, folders[path]) for path, label in listed.items() if path in folders}
        if listed.keys() == folders.keys():
            understood.add(origin.paths[0])
    if all(label == name for label, name in pairs):
        return True
    names = dict(pairs)
    is_one_to_one = len(pairs) == len(names) == len(set(names.values()))
    if not (is_one_to_one and all(map(str.isdecimal, names))):
        return False
    # A split without class folders has only numeric labels, so those must be the folders' indices.
    return not has_flat_split or all(_is_as_sorted(names, origin) for origin in lists.values())


def _is_as_sorted(names: dict[str, str], origin: Origin) -> bool:
    ordered = class_order(set(names.values()))
    return has_positions(origin) and names == {str(n): name for n, name in enumerate(ordered)}


def _labels(reader: Reader, origin: Origin, split: str) -> dict[str, str]:
    if (listing := reader.read(origin, split).part(split)) is None:
        raise NoImages
    return {entry.path: label for entry, label in zip(listing.entries, listing.labels, strict=True)}
