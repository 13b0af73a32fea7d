"""Lists that lie in a split's folder (Hugging Face, Roboflow) or in meta/ (OpenMMLab)."""

from pathlib import Path

from swinmesh.data.formats.columns import ONE_HOT, is_header
from swinmesh.data.formats.description import Candidates, Origin
from swinmesh.data.formats.general import Folder, own_folder
from swinmesh.data.formats.names import WORDS
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import NoImages, NotAList, Unlabelled
from swinmesh.data.formats.tables import read_table

_METADATA = "metadata.csv", "metadata.jsonl"


def describe(
    reader: Reader, folder: Folder, named: Candidates, understood: set[Path]
) -> Candidates:
    lists = _in_splits(reader, folder, named) or _beside_splits(reader, folder, named)
    # Where the folders say the same, they name the classes that a list may only number.
    if named and _folders_agree(reader, named, lists):
        understood.update(origin.paths[0] for origin in lists.values())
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


def _folders_agree(reader: Reader, named: Candidates, lists: dict[str, Origin]) -> bool:
    # A test split that is only counted must not change what training reads.
    for split in [s for s in reader.wanted if s != "test" or "val" not in reader.wanted]:
        word = next((word for word in WORDS[split] if word in named | lists), None)
        if word in lists and not (
            word in named and _agree(reader, split, named[word][0], lists[word])
        ):
            return False
    return True


def _list_of(reader: Reader, place: Path, *apart: Path) -> Path | None:
    """Hugging Face's list may have captions or boxes, and leave the classes to the folders."""
    for path in (place / name for name in _METADATA):
        if reader.scan.watch(path).is_file():
            table = read_table(path, reader.data.encoding)
            is_labelled = reader.data.label_column or is_header(table.first_row())
            if is_labelled or Folder.of(reader.scan, place).is_flat:
                return path
    return next((p for p in (place / ONE_HOT, *apart) if reader.scan.watch(p).is_file()), None)


def _agree(reader: Reader, split: str, folders: Origin, listed: Origin) -> bool:
    """Whether both have the same images, in the same classes."""
    try:
        theirs = reader.listing(reader.read(folders, split), split)
    except (Unlabelled, NoImages):
        return False
    try:
        ours = reader.listing(reader.read(listed, split), split)
    except (Unlabelled, NotAList):
        return True
    labels = {entry.path: label for entry, label in zip(ours.entries, ours.labels, strict=True)}
    pairs = {
        (labels.get(e.path), name) for e, name in zip(theirs.entries, theirs.labels, strict=True)
    }
    same_images = len(labels) == len(theirs.entries) and None not in dict(pairs)
    return same_images and len(pairs) == len(dict(pairs)) == len(set(theirs.labels))
