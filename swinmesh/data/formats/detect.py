"""Work out the format from what is in `data.root`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from swinmesh.data.formats import shards
from swinmesh.data.formats.folders import Unlabelled, gather, is_archive, label_files, splits_within
from swinmesh.data.formats.lists import LISTS, NotAList, by_position, read_list
from swinmesh.data.formats.names import TRAIN, VALIDATION, is_validation, split_folders, split_word
from swinmesh.data.storage.disk_cache import unpacked
from swinmesh.data.storage.entries import Scan, is_image
from swinmesh.data.storage.index import Listing, Listings
from swinmesh.errors import UserError, first_few
from swinmesh.text import shell

_KAGGLE = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")
_MOST_FOLDERS_TO_TRY = 20

Readers = dict[str, Callable[[], Listing | None]]
"""A way to list each split, by its word. The word is "" for a dataset that is not split."""


class NoImages(UserError):
    """There is nothing to read in `data.root`."""


def starting_point(root: Path) -> tuple[Path, Path | None]:
    """The folder that names start from, and the one file in it to read, if `root` names one."""
    name = root.name.lower()
    if root.is_dir():
        return root, None
    if name in ("ilsvrc2012_img_train.tar", "ilsvrc2012_img_val.tar"):
        return root.parent, None
    if name.endswith((*LISTS, ".tar")) and not name.endswith("-python.tar"):
        return root.parent, root
    if is_archive(name):
        return unpacked(root), None
    raise UserError(
        f"data.root={root} is a file, but not an archive (.tar, .tar.gz, .zip) or a list "
        "(.csv, .tsv, .txt). Set it to one of those, or to the dataset's folder."
    )


def find_splits(
    scan: Scan, given: Path, *, file: Path | None, train: bool, imagenet: bool
) -> Listings:
    """List the validation split, and the training split if it is wanted or must stand in."""
    finder = _Finder(scan, imagenet)
    readers = finder.in_file(file) if file else finder.in_folder(scan.root)
    if "" in readers:
        readers = {"val" if is_validation(given.name) else "train": readers[""]}
    val = _first(scan, readers, VALIDATION)
    listings = Listings(_first(scan, readers, TRAIN) if train or val is None else None, val)
    if not any(listings):
        raise NoImages(
            f"data.root={given} holds no images. It needs train/ and val/ with one folder per "
            "class, or another of the formats in docs/data.md."
        )
    if listings.train and len(set(listings.train.labels)) == 1:
        scan.warnings.append(
            f"The images are all of one class, {listings.train.labels[0]}. "
            "Does data.root point at the right level?"
        )
    if listings.train and val:
        paths = {entry.path for entry in val.entries}
        if shared := sum(entry.path in paths for entry in listings.train.entries):
            scan.warnings.append(f"{shared} files are in both splits, which flatters the score.")
    return listings


def _first(scan: Scan, readers: Readers, choices: tuple[str, ...]) -> Listing | None:
    for word in (word for word in choices if word in readers):
        try:
            if listing := readers[word]():
                return listing
            scan.warnings.append(f"The {word} split under {scan.root} has no images.")
        except Unlabelled as error:
            if not word.startswith("test") or not readers.keys() & set(TRAIN):
                raise
            scan.warnings.append(f"The test split is not used. {error}")  # As in competitions.
    return None


class _Finder:
    def __init__(self, scan: Scan, imagenet: bool) -> None:
        self._scan, self._imagenet = scan, imagenet

    def in_file(self, file: Path) -> Readers:
        if not is_archive(file.name):
            return self._in_list(file, [p for p in self._scan.children(file.parent) if p.is_dir()])
        entries = gather(self._scan, [file])
        lists = [e for e in entries if e.name.lower().endswith(LISTS) and split_word(e.name)]
        inner = [e for e in entries if e.name.lower().endswith((".csv", ".tsv", ".zip", ".tar.gz"))]
        if any(entry.name.count("/") < 2 for entry in lists + inner):
            return self.in_folder(unpacked(file))
        groups, depth = splits_within(entries)
        return {
            word: partial(label_files, self._scan, file, group, depth)
            for word, group in groups.items()
        }

    def in_folder(self, folder: Path) -> Readers:
        scan = self._scan
        if kaggle := next((folder / p for p in _KAGGLE if (folder / p).is_dir()), None):
            return self.in_folder(kaggle)
        children = [path for path in scan.children(folder) if not is_image(path.name)]
        folders = [path for path in children if path.is_dir()]
        files = [path for path in children if path.is_file()]
        lists = [path for path in files if path.name.lower().endswith(LISTS)]
        archives = [p for p in files if is_archive(p.name) and "_bbox_" not in p.name]

        splits = split_folders(path.name for path in folders)
        if len(splits) == 1 < len(folders) and self._is_class(folder, splits, folders):
            splits = {}
        readers: Readers = {}
        for word in TRAIN + VALIDATION:
            places = [[folder / splits[word]]] if word in splits else []
            own = (path.name for path in archives if split_word(path.name) == word)
            places += [[folder / name for name in names] for names in shards.series(own)]
            named = [path for path in lists if split_word(path.name) == word]
            if places or named:
                named.sort(key=lambda path: len(path.stem))
                readers[word] = partial(self._split, word, named, places, folders)
        alone = len(splits) == 1 < len(folders) and readers.keys() <= set(TRAIN)
        if alone and not lists:
            scan.warnings.append(
                f"{folder} has no validation split, and of its folders only the training split is "
                f"read, not {first_few(p.name for p in folders if p.name not in splits.values())}."
            )
        # In a competition's format, a list such as labels.csv has the labels of a flat train/.
        flat = "train" in splits and self._has_images(folder / splits["train"])
        if readers and not flat:
            return readers
        unnamed = [path for path in lists if split_word(path.name) is None]
        if readers and any(split_word(path.name) in TRAIN for path in lists):
            return readers

        if found := list(self._usable(unnamed, folders)):
            if len(found) > 1:
                raise UserError(
                    f"Both {found[0][0]} and {found[1][0]} list images. Set data.root to one of "
                    "them, or name them train and val."
                )
            return found[0][1]
        if readers:
            return readers
        if len(folders) == 1 and not self._has_images(folders[0]):
            return self.in_folder(folders[0])
        if not folders and len(archives) == 1:
            plain = archives[0].suffix.lower() == ".tar"
            return (
                self.in_file(archives[0])
                if plain
                else self.in_folder(unpacked(scan.watch(archives[0])))
            )
        return {"": lambda: label_files(scan, folder, gather(scan, [folder]))}

    def _is_class(self, folder: Path, splits: dict[str, str], folders: list[Path]) -> bool:
        """Beside bus/ and car/, a train/ that is full of images is a class."""
        (name,) = splits.values()
        other = next(path for path in folders if path.name != name)
        listed = any(path.name.lower().endswith((".csv", ".tsv")) for path in folder.iterdir())
        return not listed and self._has_images(folder / name) and self._has_images(other)

    def _has_images(self, folder: Path) -> bool:
        """Whether it has images of its own and no folders."""
        children = self._scan.children(folder)
        others = [path for path in children if not is_image(path.name)]
        return len(others) < len(children) and not any(map(Path.is_dir, others))

    def _split(
        self, word: str, lists: list[Path], places: list[list[Path]], folders: list[Path]
    ) -> Listing | None:
        """One split: by its list if it has one, or else from its folder or its archives."""
        for path in lists:
            near = [*(series[0] for series in places if len(series) == 1), path.parent]
            try:
                listings = read_list(self._scan, path, near, folders[:_MOST_FOLDERS_TO_TRY])
            except (NotAList, Unlabelled) as error:
                if not places:
                    raise
                self._scan.warnings.append(f"{path.name} is not used. {error}")
                continue
            if len(listings) > 1:
                raise UserError(
                    f"{path} has a column of splits. Set data.root={shell(path)} to use it."
                )
            self._pass_over(word, path, lists[lists.index(path) + 1 :])
            return self._labelled(path, word, *listings.values())
        for later, series in enumerate(places, 1):
            if listing := label_files(self._scan, series[0], gather(self._scan, series)):
                if not series[0].is_dir():  # A folder is most likely those archives, unpacked.
                    self._pass_over(word, series[0], [p for s in places[later:] for p in s])
                return listing
        return None

    def _pass_over(self, word: str, used: Path, others: list[Path]) -> None:
        if others:
            self._scan.warnings.append(
                f"The {word} split is read from {used.name}, and not from "
                f"{first_few((path.name for path in others), 3)}. If these are parts of it, join "
                f"the lists into one, or number the archives: {word}-0, {word}-1."
            )

    def _usable(self, lists: list[Path], folders: list[Path]) -> Iterator[tuple[Path, Readers]]:
        for path in lists:
            try:
                yield path, self._in_list(path, folders)
            except (NotAList, Unlabelled) as error:
                if path.suffix.lower() != ".txt":
                    self._scan.warnings.append(f"{path.name} is not used. {error}")

    def _in_list(self, path: Path, folders: list[Path]) -> Readers:
        word = split_word(path.name) or "train"
        own = [folder for folder in folders if folder.name.lower() == word]
        listings = read_list(self._scan, path, [*own, path.parent], folders[:_MOST_FOLDERS_TO_TRY])
        return {
            word: partial(self._labelled, path, word, found) for word, found in listings.items()
        }

    def _labelled(self, path: Path, word: str, listing: Listing) -> Listing:
        if self._imagenet or path.stem.endswith("_map"):
            return by_position(listing, train=word not in VALIDATION)
        return listing
