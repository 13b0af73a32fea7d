"""From `data.root` and its keys to the listings of the splits."""

from functools import partial
from pathlib import Path

from swinmesh.data.formats import detect, keys
from swinmesh.data.formats.choice import Choice
from swinmesh.data.formats.description import Description
from swinmesh.data.formats.folders import is_archive, is_to_be_unpacked
from swinmesh.data.formats.names import is_list, is_parquet
from swinmesh.data.formats.reader import Reader
from swinmesh.data.formats.refusals import NoImages, NotAList, Unlabelled
from swinmesh.data.formats.unused import Unused
from swinmesh.data.settings import SPLITS, DataSettings
from swinmesh.data.storage.disk_cache import unpacked
from swinmesh.data.storage.entries import Scan
from swinmesh.data.storage.index import Listing, Listings
from swinmesh.errors import UserError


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
    raise UserError(
        f"data.root={root} is a file, but not an archive (.tar, .tar.gz, .zip), a list "
        "(.csv, .tsv, .txt, .jsonl) or Parquet. Set it to one of those, or to the dataset's folder."
    )


def find_splits(
    scan: Scan, given: Path, *, file: Path | None, data: DataSettings, wanted: tuple[str, ...]
) -> Listings:
    """List the wanted splits. A missing `val` brings in `test`, and failing that `train`."""
    if file and is_archive(file.name):
        description = Description(file, file)
    else:
        description = Description(scan.root if scan.root == given.parent else given, scan.root)
    reader = Reader(scan, data, wanted, partial(keys.refine, scan, description, data))
    if data.names_splits:
        if description.base == file and is_to_be_unpacked(reader.gather((description.base,))):
            description.base = unpacked(description.base)
        if "val" in wanted and not (data.train or data.val):
            raise UserError(
                "Only data.test is set. Name the other splits too, or set eval.split=test."
            )
        keys.describe(scan, description, data)
    else:
        detect.describe(reader, description, given, file)

    choice = Choice(reader, description)
    try:
        choice.make()
        if not choice.listings and ("val" in wanted or "test" in description.splits):
            raise NoImages(
                f"data.root={given} holds no images. It needs train/ and val/ with one folder per "
                "class, or another of the formats in docs/data.md."
            )
    except (NoImages, NotAList, Unlabelled):  # An unused file may be what is missing.
        scan.warnings += Unused(reader, description, choice.origins()).warnings(choice.listings)
        raise
    origins, listings = choice.origins(), choice.listings
    scan.warnings += Unused(reader, description, origins).warnings(listings)
    for split in SPLITS:
        if getattr(data, f"{split}_images") and not choice.has_table(split):
            raise UserError(
                f"data.{split}_images is where a list's paths start, and the {split} split has no "
                f"list. For class folders, set data.{split}."
            )
    if (data.path_column or data.label_column) and not any(map(choice.has_table, SPLITS)):
        scan.warnings.append("No split has a list, so the keys for its columns are not used.")
    _check(scan, listings)
    train, val, test = map(listings.get, SPLITS)
    return Listings(train, val, test, description.keys(origins, data), "test" in origins)


def _check(scan: Scan, listings: dict[str, Listing]) -> None:
    if not (train := listings.get("train")):
        return
    if len(set(train.labels)) == 1:
        scan.warnings.append(
            f"The images are all of one class, {train.labels[0]}. "
            "Does data.root point at the right level?"
        )
    for split in listings.keys() - {"train"}:
        if len(classes := set(listings[split].labels)) == 1 < len(set(train.labels)):
            scan.warnings.append(f"Every image of the {split} split has the label {classes.pop()}.")
