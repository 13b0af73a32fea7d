"""Labels from the files themselves: class folders, `.cls` files, or ImageNet's names."""

import re
from pathlib import Path

from swinmesh.data.formats import imagenet, shards, webdataset
from swinmesh.data.formats.names import LISTS, TABLES, split_folders, split_word
from swinmesh.data.formats.refusals import Unlabelled
from swinmesh.data.storage.disk_cache import ARCHIVES, COMPRESSED_TARS, unpacked
from swinmesh.data.storage.entries import Entry, Scan, is_image
from swinmesh.data.storage.index import Listing
from swinmesh.errors import first_few

_WRAPPERS = ("images", "imgs", "data")
_WNID = re.compile(r"(n\d{8})_")
_UNREAD = (".heic", ".heif", ".jp2", ".jxl", ".dng", ".cr2", ".nef", ".svg", ".dcm", ".psd")


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVES)


def archive_of(path: Path) -> tuple[Path, str]:
    """Split a path into an archive and the path inside it; (path, "") if it is in none."""
    for above in path.parents:
        if is_archive(above.name) and above.is_file():
            return above, str(path.relative_to(above))
    return path, ""


def gather(scan: Scan, places: list[Path]) -> list[Entry]:
    """The files in some folders and archives. A folder without images stands for its archives."""
    entries = [entry for place in places for entry in _entries(scan, place)]
    scan.warnings += shards.gaps(place.name for place in places if is_archive(place.name))
    archives = [entry for entry in entries if is_archive(entry.name)]
    if not archives:
        return entries
    if places[0].is_dir() and not any(is_image(entry.name) for entry in entries):
        return entries + _from_archives(scan, archives)
    folders = {entry.name.rpartition("/")[0] for entry in entries}
    if packed := [archive.name for archive in archives if _stem(archive) not in folders]:
        scan.warnings.append(
            f"{places[0]} has archives beside its images, which are left out: "
            f"{first_few(packed, 3)}. Unpack or remove them."
        )
    return entries


def _from_archives(scan: Scan, archives: list[Entry]) -> list[Entry]:
    """An archive counts as a folder, since ImageNet's training split is one tar per class.

    The exception is numbered parts such as `part1.tar`, whose own folders are the classes.
    """
    found = [(_stem(a), entry) for a in archives for entry in _entries(scan, scan.root / a.path)]
    series, *others = {re.sub(r"\d+", "", _stem(archive)) for archive in archives}
    parts = not others and len(series) > 1 and "/" not in series  # Not 7.tar or n01440764.tar.
    parts = parts and all("/" in entry.name for _, entry in found if is_image(entry.name))
    if parts or any(webdataset.is_label(entry) for _, entry in found):
        scan.warnings += shards.gaps(archive.name for archive in archives)
    if parts:
        return [entry for _, entry in found]
    return [entry._replace(within=f"{stem}/") for stem, entry in found]


def _stem(archive: Entry) -> str:
    return re.sub(r"(?i)\.(tar\.\w+|\w+)$", "", archive.name)


def _entries(scan: Scan, place: Path) -> list[Entry]:
    packed = place.name.lower().endswith(COMPRESSED_TARS) and place.is_file()
    return scan.entries(unpacked(scan.watch(place)) if packed else place)


def label_files(scan: Scan, place: Path, entries: list[Entry], depth: int = 0) -> Listing | None:
    """A split's listing, or None if it has no images. Its classes start `depth` folders down."""
    images = [entry for entry in entries if is_image(entry.name)]
    if unread := [entry.name for entry in entries if entry.name.lower().endswith(_UNREAD)]:
        scan.warnings.append(
            f"{place} has images in a format that cannot be read, which are left out: "
            f"{first_few(unread, 3)}. Convert them to JPEG or PNG."
        )
    if not images:
        return None
    if labels := [entry for entry in entries if webdataset.is_label(entry)]:
        return webdataset.shard_listing(scan, images, labels)

    while _is_wrapper(top := {_folder(image, depth) for image in images}, place):
        depth += 1
    folders = [_folder(image, depth) for image in images]
    loose = [image for image, folder in zip(images, folders, strict=True) if not folder]
    if any(imagenet.VALIDATION_IMAGE.fullmatch(image.name) for image in loose):
        return imagenet.validation_listing(scan, place, images)
    if top == {""}:
        wnids = [match[1] for e in images if (match := _WNID.match(e.name.rpartition("/")[2]))]
        if len(wnids) == len(images):
            return Listing("images named by their wnid", images, wnids)
        raise Unlabelled(
            f"The images in {place} have no labels. Put them in one folder per class, "
            "or add a CSV file of paths and labels."
        )
    if loose:
        scan.warnings.append(
            f"{place} has images outside its class folders, which are left out: "
            f"{first_few((image.name for image in loose), 3)}."
        )
    inside = [image for image, folder in zip(images, folders, strict=True) if folder]
    where = "" if place.is_dir() else f" in {place.name}"
    return Listing(f"class folders{where}", inside, [folder for folder in folders if folder])


def is_to_be_unpacked(entries: list[Entry]) -> bool:
    """Whether a whole dataset's tar holds lists or archives, which cannot be read in place."""
    return any(
        name.endswith((*TABLES, ".zip", ".tar.gz")) or (name.endswith(LISTS) and split_word(name))
        for name in (entry.name.lower() for entry in entries if entry.name.count("/") < 2)
    )


def splits_within(entries: list[Entry]) -> dict[str, Path]:
    """The folder of each split in an archive, by its word, which is "" if there are no splits."""
    images, above = [entry for entry in entries if is_image(entry.name)], Path()
    while True:
        depth = len(above.parts)
        top = {_folder(image, depth) for image in images}
        splits = split_folders(top)
        if len(splits) == 1 < len(top - {""}):
            # Beside bus/ and car/, a train/ that is full of images is a class.
            (name,) = splits.values()
            if not any(_folder(e, depth + 1) for e in images if _folder(e, depth) == name):
                splits = {}
        if splits:
            return {word: above / name for word, name in splits.items()}
        if len(top) != 1 or not any(_folder(image, depth + 1) for image in images):
            return {"": above}
        above /= top.pop()


def _folder(entry: Entry, depth: int) -> str:
    parts = (entry.within + entry.name).split("/", depth + 1)
    return parts[depth] if len(parts) > depth + 1 else ""


def _is_wrapper(top: set[str], place: Path) -> bool:
    """Whether a lone folder only wraps the split, as in `train/images/` or `train.zip/train/`."""
    if len(top) != 1 or not (name := next(iter(top)).lower()):
        return False
    repeats = split_word(name) is not None and split_word(name) == split_word(place.name)
    return repeats or name in (*_WRAPPERS, place.name.lower().partition(".")[0])
