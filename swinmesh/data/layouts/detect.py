"""Work out the layout from what is in `data.root`."""

from pathlib import Path

from swinmesh.data.files import Scan, is_image
from swinmesh.data.index import Listing, Listings
from swinmesh.data.store import ARCHIVES, unpacked
from swinmesh.errors import UserError


def starting_point(root: Path) -> tuple[Path, Path | None]:
    return (unpacked(root) if root.name.endswith(ARCHIVES) else root), None


def find_splits(scan: Scan, *, file: Path | None, train: bool, imagenet: bool) -> Listings:
    def listing(*names: str) -> Listing | None:
        for folder in (scan.watch(scan.root) / name for name in names):
            if folder.is_dir():
                found = [e for e in scan.entries(folder) if is_image(e.name) and "/" in e.name]
                if found:
                    return Listing("class folders", found, [e.name.split("/")[0] for e in found])
        return None

    listings = Listings(listing("train"), listing("val", "test"))
    if not any(listings):
        raise UserError(f"data.root={scan.root} has no images in train/CLASS or val/CLASS.")
    return listings
