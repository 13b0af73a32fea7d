"""What the name of a folder or file says about it."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
"""The words that each split goes by, in order of preference."""
SPLIT_OF = {word: split for split, names in WORDS.items() for word in names}

TABLES = (".csv", ".tsv")
LISTS = (*TABLES, ".txt")
JSON_LINES, PARQUET = ".jsonl", ".parquet"
OTHER_DATASETS = {
    r"\.arrow$": "an Arrow file, as save_to_disk writes it. Write each split with to_parquet, or",
    r"\.(npz|npy|h5|hdf5|mat|pt|pkl)$|-ubyte(\.gz)?$": "a file of arrays. Load them, and",
    r"\.(mdb|lmdb|tfrecords?|tfrec|rec|beton)(-\d+-of-\d+)?$": "a database. Open it, and",
}
"""Files that may hold a whole dataset and that no format reads, with what they are."""

SPLIT_HINT = re.compile(
    r"(?<![a-z])(train(?:ing)?(?:[-_]?val)?|val(?:id(?:ation)?)?|dev|test(?:ing)?)"
    r"(?=$|[^a-z]|list|set|images|ids|labels|data)"
)
LABEL_HINT = re.compile("label(?!.?(encoder|map|names))|annot|truth|solution")
_HELD_OUT = re.compile(
    r"(images?[-_ ])?(val|valid|validation|dev|test|testing|eval|evaluation|hold.?out)"
    r"([-_ ]?(set|data|images|imgs|\d+))?"
)
_MASKS = re.compile(
    r"(.*[-_ ])?(masks|trimaps?|segmentations?)|annotations?|labels|gt|ground[-_ ]?truths?"
    r"|segmentation(class|object)|(train|val|test)annot"
)


def is_list(name: str) -> bool:
    return name.lower().endswith((*LISTS, JSON_LINES))


def is_parquet(name: str) -> bool:
    return name.lower().endswith(PARQUET)


def is_masks(folder: str) -> bool:
    """Whether a folder's images annotate other images. A class may be called `mask`."""
    return _MASKS.fullmatch(folder.lower()) is not None


def is_held_out(folder: str) -> bool:
    """Whether a folder is named like `test_images` or `holdout`, and not like `test tube`."""
    return _HELD_OUT.fullmatch(folder.lower()) is not None


def is_predictions(name: str) -> bool:
    """A model's predictions and a sample submission name images, but have no true labels."""
    return "submission" in name.lower() or not {"preds", "predictions"}.isdisjoint(words(name))


def is_prose(name: str) -> bool:
    return name.lower().startswith(("readme", "licen", "requirements"))


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_word(name: str) -> str | None:
    """ "val" for `val`, `Val.csv`, `val_map.txt` or `imagenet-val-0007.tar`."""
    found = [word for word in words(name) if word in SPLIT_OF]
    return found[0] if len(found) == 1 else None


def hinted_splits(name: str) -> set[str]:
    """The splits that a name such as `TestImages.txt`, `dev` or `trainval.txt` hints at.

    That is enough to refuse a dataset and to suggest keys, but not to read it.
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    hints = " ".join(SPLIT_HINT.findall(spaced.lower())).replace("dev", "val")
    return {split for split in WORDS if split in hints}


def are_splits(names: Collection[str]) -> bool:
    """Whether all are named for splits, like `DataTrain` and `DataTest`, and not for the same."""
    return all(map(hinted_splits, names)) and len({min(hinted_splits(n)) for n in names}) > 1


def is_of_one_split(path: Path) -> bool:
    """Whether a file is named for a split, or lies in a split's folder."""
    return bool(hinted_splits(path.name)) or path.parent.name.lower() in SPLIT_OF


def split_folders(names: Iterable[str]) -> dict[str, str]:
    """The folders that are splits, by their word.

    `seg_train` is a split if there is a `seg_test`. Without a partner, `test_tube` is a class.
    """
    families: dict[str, dict[str, str]] = {}
    for name in names:
        if word := split_word(name):
            families.setdefault(name.lower().replace(word, ""), {})[word] = name
    found: dict[str, str] = {}
    for rest in sorted(families, key=len, reverse=True):
        splits = {SPLIT_OF[word] for word in families[rest]}
        if splits > {"train"} or rest in ("", "ilsvrc2012_img_"):
            found |= families[rest]
    return found


def own_split(name: str) -> str:
    """The split that the name of `data.root` suggests, for a root with no splits inside."""
    stem = name.partition(".")[0].removesuffix("_map")
    of_shard = re.sub(r"-\d+-of-\d+.*", "", stem) if is_parquet(name) else stem
    return SPLIT_OF[next(iter(split_folders([of_shard])), "train")]
