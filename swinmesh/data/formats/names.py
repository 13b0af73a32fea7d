"""What the name of a folder or file says about it."""

import re
from collections.abc import Iterable

TRAIN = ("train", "training")
TEST = ("test", "testing")
VALIDATION = ("val", "valid", "validation", *TEST)
"""In order of preference."""
WORDS = {"train": TRAIN, "val": VALIDATION, "test": TEST}
"""The words that each split may go by."""

TABLES = (".csv", ".tsv")
LISTS = (*TABLES, ".txt")
JSON_LINES, PARQUET = ".jsonl", ".parquet"


def is_list(name: str) -> bool:
    return name.lower().endswith((*LISTS, JSON_LINES))


def is_parquet(name: str) -> bool:
    return name.lower().endswith(PARQUET)


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def split_word(name: str) -> str | None:
    """ "val" for `val`, `Val.csv`, `val_map.txt` or `imagenet-val-0007.tar`."""
    found = [word for word in words(name) if word in TRAIN + VALIDATION]
    return found[0] if len(found) == 1 else None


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
        family = families[rest]
        paired = family.keys() & set(TRAIN) and family.keys() & set(VALIDATION)
        if paired or rest in ("", "ilsvrc2012_img_"):
            found |= family
    return found


def own_word(name: str) -> str:
    """The split that the name of `data.root` suggests, for a root with no splits inside."""
    stem = name.partition(".")[0].removesuffix("_map")
    of_shard = re.sub(r"-\d+-of-\d+.*", "", stem) if is_parquet(name) else stem
    return next(iter(split_folders([of_shard])), "train")
