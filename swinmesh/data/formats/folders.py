"""Labels from the files themselves: class folders, `.cls` files, or ImageNet's names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from swinmesh.data.formats import imagenet, shards
from swinmesh.data.formats.names import (
    LISTS,
    TABLES,
    are_splits,
    hinted_splits,
    is_held_out,
    is_masks,
    split_folders,
    split_word,
)
from swinmesh.data.formats.refusals import NoImages, Unlabelled
from swinmesh.data.storage.entries import Entry, Scan, is_array, is_image
from swinmesh.data.storage.index import Listing
from swinmesh.data.targets.base import NoLabels
from swinmesh.runtime.errors import UserError, first_few

CLASS_FOLDERS, IMAGES = "class folders", "images without labels"
WRAPPERS = ("images", "imgs", "data")
_WNID = re.compile(r"(n\d{8})_")
_UNREAD = (
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".raw"),
    *(".dcm", ".dicom", ".nii", ".nii.gz", ".svs", ".fits", ".exr", ".hdr", ".tga"),
    *(".jp2", ".jxl", ".svg", ".psd"),
)
MOST_PLOTS = 10
_NOT_A_CLASS = re.compile(
    r"(jpeg)?(images|imgs)|(.*[-_ ])?(images|imgs|part|batch|fold|shard|chunk|patient)[-_ ]?\d+"
    r"|plots|figures|outputs?|results|runs|unlabell?ed|no_label"
)
_MAY_BE_MASKS = re.compile(r"(mask|label|seg)([-_ ]?(images|imgs))?")
_MASK_SUFFIX = re.compile(r"[-_ ](mask|seg|segmentation|gt)(_\d+)?\.\w+$", re.I | re.M)
_THUMBNAILS = re.compile(r"thumb(nail)?s?", re.I)
_SPLIT_PREFIX = re.compile(r"/(train|test)[-_]", re.I)


def _images(scan: Scan, place: Path, entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The images among a split's files, and the other files."""
    images = [entry for entry in entries if is_image(entry.name)]
    others = [e for e in entries if not is_image(e.name)] if len(images) < len(entries) else []
    if unread := unreadable(images, [entry.name for entry in others]):
        problem = (
            f"{place} has images in a format that cannot be read: {first_few(unread, 3)}. "
            "Convert them to JPEG or PNG, or decode them in a dataset that you pass as train_data."
        )
        if not images:
            raise UserError(problem)
        scan.doubts.append(problem)
    if not images:
        raise NoImages(f"{place} holds no images.")
    return images, others


def unlabelled_files(
    scan: Scan, place: Path, entries: list[Entry], depth: int, trains: bool
) -> Listing:
    """Every image, in folders of any depth, which start `depth` folders down."""
    images, others = _images(scan, place, entries)
    if (arrays := sum(is_array(entry.name) for entry in others)) > len(images):
        scan.doubts.append(
            f"{place} has {arrays:,} .npy files, and only its {len(images):,} pictures would be "
            "read. To train on the arrays, move the pictures away."
        )
    paths = {(image.within + image.name).rpartition("/")[0] for image in images}
    inner = [path.split("/")[depth:] for path in sorted(paths)]
    if are_splits(tops := {parts[0] for parts in inner if parts}):
        scan.doubts.append(f"In {place}, some folders look like splits: {first_few(sorted(tops))}.")
    elif trains and (held := ["/".join(parts) for parts in inner if any(map(is_held_out, parts))]):
        scan.doubts.append(f"In {place}, some folders look held out: {first_few(held, 3)}.")
    scan.doubts += (f"In {place}, {why}." for why in _doubts_about_images(images, inner, 0))
    return Listing(IMAGES, images, [NoLabels.LABEL] * len(images))


def label_files(scan: Scan, place: Path, entries: list[Entry], depth: int) -> Listing:
    """A split's listing. Its classes start `depth` folders down."""
    images, others = _images(scan, place, entries)
    if labels := list(filter(shards.is_label, others)):
        return shards.shard_listing(scan, images, labels)

    while _is_wrapper(top := set(folders := _folders(images, depth)), place):
        depth += 1
    loose = (
        [e for e, folder in zip(images, folders, strict=True) if not folder] if "" in top else []
    )
    if any(imagenet.VALIDATION_IMAGE.fullmatch(image.name) for image in loose):
        return imagenet.validation_listing(scan, place, images)
    if top == {""}:
        wnids = [match[1] for e in images if (match := _WNID.match(e.name.rpartition("/")[2]))]
        if len(wnids) == len(images):
            return Listing("images named by their wnid", images, wnids)
        raise Unlabelled(
            f"The images in {place} have no labels. Put them in one folder per class, "
            "add a CSV file of paths and labels, or pre-train on them with task=simmim."
        )
    if loose:
        # Beside the classes of a whole dataset, a few images are plots. In a split, they are not.
        are_plots = not hinted_splits(place.name) and len(loose) < min(MOST_PLOTS, len(images) / 4)
        (scan.notes if are_plots else scan.doubts).append(
            f"{place} has images outside its class folders, which no split reads: "
            f"{first_few((image.name for image in loose), 3)}."
        )
        images = [image for image, folder in zip(images, folders, strict=True) if folder]
        folders = list(filter(None, folders))
    scan.doubts += (f"In {place}, {why}." for why in _doubts_about_classes(images, folders, depth))
    where = "" if place.is_dir() else f" in {place.name}"
    return Listing(f"{CLASS_FOLDERS}{where}", images, folders)


def unreadable(images: list[Entry], names: list[str]) -> list[str]:
    """Those of `names` that are images we cannot decode, less raw files beside their JPEGs."""
    names = [name for name in names if name.lower().endswith(_UNREAD)]
    stems = {entry.name.rpartition(".")[0] for entry in images} if names else set()
    return [name for name in names if name.rpartition(".")[0] not in stems]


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
        tops, below = (_folders(images, len(above.parts) + n) for n in range(2))
        splits = split_folders(top := set(tops))
        if len(splits) == 1 < len(top - {""}):
            # Beside bus/ and car/, a train/ that is full of images is a class.
            (name,) = splits.values()
            if not any(inner for own, inner in zip(tops, below, strict=True) if own == name):
                splits = {}
        if splits:
            return {word: above / name for word, name in splits.items()}
        if len(top) != 1 or not any(below):
            return {"": above}
        above /= top.pop()


def _folders(entries: list[Entry], depth: int) -> list[str]:
    """Each file's folder at that depth, or "" if it lies higher."""
    paths = ((entry.within + entry.name).split("/", depth + 1) for entry in entries)
    return [parts[depth] if len(parts) > depth + 1 else "" for parts in paths]


def _is_wrapper(top: set[str], place: Path) -> bool:
    """Whether a lone folder only wraps the split, as in `train/images/` or `train.zip/train/`."""
    if len(top) != 1 or not (name := next(iter(top)).lower()):
        return False
    repeats = split_word(name) is not None and split_word(name) == split_word(place.name)
    return repeats or name in (*WRAPPERS, place.name.lower().partition(".")[0])


def _doubts_about_classes(images: list[Entry], folders: list[str], depth: int) -> Iterator[str]:
    """Signs that a split's folders are not its classes, or that not every image is a sample.

    `folders` has each image's class, which is its folder at that depth.
    """
    classes = sorted(set(folders))
    # The folders of each class, from the class down.
    paths = {(image.within + image.name).rpartition("/")[0] for image in images}
    inner = [path.split("/")[depth:] for path in sorted(paths)]
    if len(classes) > 1 and (odd := _oddly_named(classes) or _mask_folders(images, folders)):
        yield f"some folders look like parts, splits, masks or output: {first_few(odd)}"
    elif held := ["/".join(parts) for parts in inner if any(map(is_held_out, parts[1:]))]:
        yield f"the class folders have splits inside them: {first_few(held, 3)}"
    elif nested := _inner_classes(inner, classes):
        yield (
            f"the classes may be the inner folders, such as {nested}. If so, set data.root to the "
            "folder above those"
        )
    elif all(map(_is_filed_by_letter, inner)):
        yield f"the folders only sort others by their first letter, as in {'/'.join(inner[0])}"
    yield from _doubts_about_images(images, inner, 1)


def _doubts_about_images(images: list[Entry], inner: list[list[str]], start: int) -> Iterator[str]:
    """Signs that not every image is a sample. The folders before `start` are classes."""
    if small := ["/".join(p) for p in inner if any(map(_THUMBNAILS.fullmatch, p[start:]))]:
        yield f"thumbnails would count as images: {first_few(small, 3)}"
    masks = ["/".join(parts) for parts in inner if any(map(is_masks, parts[start:]))]
    names = [image.name for image in images]
    text = "\n".join(names)
    if len({word.lower() for word in _SPLIT_PREFIX.findall(text)}) > 1:
        yield "the images' names begin with different splits, train_ and test_"
    if _MASK_SUFFIX.search(text):
        stems = {name.rpartition(".")[0] for name in names}
        masks += (name for name in names if _MASK_SUFFIX.sub("", name) in stems)
    if masks:
        yield f"masks would count as images: {first_few(sorted(masks), 3)}"


def _is_filed_by_letter(parts: list[str]) -> bool:
    """As SUN397 keeps `abbey` in `a`."""
    letter, name, *_ = *parts, ""
    return len(letter) == 1 and name.startswith(letter) and name.replace("_", "").isalpha()


def _oddly_named(classes: list[str]) -> list[str]:
    if are_splits(classes):
        return classes
    odd = [name for name in classes if _NOT_A_CLASS.fullmatch(name.lower())]
    if "invalid" not in map(str.lower, classes):
        odd += filter(is_held_out, classes)
    # real_images and fake_images are classes, but sample_images beside cat and dog is not.
    of_images = [name for name in classes if name.lower().endswith(("images", "imgs"))]
    if len(of_images) < len(classes):
        odd += of_images
    return sorted(set(odd))


def _mask_folders(images: list[Entry], folders: list[str]) -> list[str]:
    """Masks have their photos' numbers, in a folder that says so or with another extension."""
    classes = sorted(set(folders))
    named = [name for name in classes if is_masks(name) or _MAY_BE_MASKS.fullmatch(name.lower())]
    is_even_pair = len(classes) == 2 and 2 * folders.count(classes[0]) == len(folders)
    if not (named or is_even_pair):
        return []
    stems, suffixes = defaultdict(set), defaultdict(set)
    for image, folder in zip(images, folders, strict=True):
        stem, _, suffix = image.name.rpartition("/")[2].rpartition(".")
        stems[folder].add(stem)
        suffixes[folder].add(suffix.lower())
    first, second, *more = classes
    if not more and stems[first] == stems[second] and suffixes[first].isdisjoint(suffixes[second]):
        return classes
    # Beside no_mask, mask is a class, even if both number their files from 1.
    photos = [name for name in classes if name not in named and "mask" not in name.lower()]
    if len(named) + len(photos) < len(classes) or not named:
        return []
    of_photos = _numbers(stem for name in photos for stem in stems[name])
    own = {name: _numbers(stems[name]) for name in named}
    return [name for name in named if not photos or len(own[name] & of_photos) > len(own[name]) / 2]


def _numbers(stems: Iterable[str]) -> set[str]:
    return {re.sub(r"\D", "", stem) for stem in stems}


def _inner_classes(inner: list[list[str]], classes: list[str]) -> str | None:
    """A folder such as `color/cat` beside `grey/cat`, or such as `more/cat` beside `cat`."""
    below: dict[str, set[str]] = {name: set() for name in classes}
    for name, *rest in inner:
        below[name].update(rest[:1])
    in_every_class = set.intersection(*below.values()) if len(classes) > 1 else set()
    for name, own in below.items():
        repeated = own if own == in_every_class else own.intersection(classes)
        if len(repeated) > 1 and not any(map(is_masks, repeated)):
            return f"{name}/{min(repeated)}"
    return None
