"""Describe a dataset from `data.train`, `data.val`, `data.test` and their `_images` keys."""

import os
from glob import glob
from pathlib import Path

from swinmesh.data.formats.description import Description, Origin
from swinmesh.data.formats.folders import archive_of, is_archive
from swinmesh.data.formats.general import MOST_FOLDERS_TO_TRY
from swinmesh.data.formats.names import WORDS, is_list, is_parquet
from swinmesh.data.settings import SPLITS, DataSettings
from swinmesh.data.storage.disk_cache import COMPRESSED_TARS, unpacked
from swinmesh.data.storage.entries import Scan
from swinmesh.errors import UserError, suggest


def describe(scan: Scan, description: Description, data: DataSettings) -> None:
    """Fill in the splits that the keys name, and no others."""
    base = scan.watch(description.base) if data.root else description.base
    for split in SPLITS:
        if not (value := getattr(data, split)):
            continue
        paths = _matching(scan, base, f"data.{split}", value)
        origin = Origin(paths)
        if any(is_list(path.name) for path in paths):
            if len(paths) > 1:
                raise UserError(f"data.{split}={value} matches several lists. Join them into one.")
            origin = _listed(base, paths[0], split)
        description.splits[split] = [origin]


def _listed(base: Path, path: Path, split: str) -> Origin:
    """A list, with the places where its paths may start."""
    above = dict.fromkeys([base, path.parent, path.parent.parent])
    around = [child for folder in above for child in sorted(folder.glob("[!.]*/"))]
    own = [folder for word in WORDS[split] for folder in around if folder.name.lower() == word]
    near = dict.fromkeys(filter(Path.is_dir, [*own[:1], path.parent, base]))
    return Origin((path,), tuple(near), tuple(dict.fromkeys(around))[:MOST_FOLDERS_TO_TRY])


def refine(
    scan: Scan, description: Description, data: DataSettings, origin: Origin, split: str
) -> Origin:
    """`origin` with the image folder from `data.SPLIT_images`, if that is set."""
    key = f"data.{split}_images"
    if not (value := getattr(data, f"{split}_images")):
        return origin
    if not (origin.is_list or is_parquet(origin.paths[0].name)):
        return origin
    place, *others = _matching(scan, description.base, key, value, whole=True)
    if others:
        raise UserError(f"{key}={value} matches several places. Give one folder or archive.")
    return origin._replace(images=(place,), elsewhere=())


def _matching(
    scan: Scan, base: Path, key: str, value: str, whole: bool = False
) -> tuple[Path, ...]:
    """The paths that a key's value matches. It may be a glob pattern, or lead into an archive.

    Class folders in an archive are read in place, unless it is a compressed tar or `whole` is set.
    For anything else the archive is unpacked.
    """
    path = Path(os.path.normpath(base / os.path.expanduser(value)))
    archive, inside = archive_of(path)
    if inside:
        is_file = is_list(inside) or is_parquet(inside) or is_archive(inside)
        if not (whole or is_file or archive.name.lower().endswith(COMPRESSED_TARS)):
            return (path,)
        base, value = unpacked(scan.watch(archive)), inside
        path = base / inside
    if path.exists():
        paths = [path]
    else:
        found = glob(os.path.expanduser(value), root_dir=base)
        paths = sorted(Path(os.path.normpath(base / name)) for name in found)
        for above in Path(value).expanduser().parents:  # A match may be added in any of them.
            for folder in glob(str(above), root_dir=base):
                scan.watch(base / folder)
    if not paths:
        near = suggest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else ""
        raise UserError(f"{key}={value} does not exist in {base}.{near}")
    for match in paths:
        name = scan.watch(match).name
        if not (
            match.is_dir()
            or is_archive(name)
            or (not whole and (is_list(name) or is_parquet(name)))
        ):
            forms = "" if whole else ", a list (.csv, .tsv, .txt, .jsonl), a Parquet file"
            raise UserError(f"{key}: {match} is not a folder{forms} or an archive.")
    return tuple(paths)
