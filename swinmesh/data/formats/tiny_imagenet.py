"""Tiny-ImageNet: val/val_annotations.txt has the file, the wnid and a box of each of val/images."""

from swinmesh.data.formats.description import Candidates, Origin
from swinmesh.data.formats.general import Folder, own_folder
from swinmesh.data.formats.reader import Reader


def describe(reader: Reader, folder: Folder, named: Candidates) -> Candidates | None:
    val = own_folder(named.get("val", [])) if named else folder.path
    if val is None or not (labels := val / "val_annotations.txt").is_file():
        return None
    reader.description.understood.add(labels)
    # Many copies have the images sorted into class folders, and still contain the list.
    listed = Origin((labels,), (val / "images",), label_column="2")
    return named | {"val": [Origin((val,)), listed]}
