"""Food-101: images/CLASS/ID.jpg, and the lines CLASS/ID in meta/train.txt and meta/test.txt."""

from swinmesh.data.formats.description import Candidates, Origin
from swinmesh.data.formats.general import Folder, named_splits
from swinmesh.data.formats.reader import Reader


def describe(reader: Reader, folder: Folder, named: Candidates) -> Candidates | None:
    meta, images = folder.path / "meta", folder.path / "images"
    if named or not (meta.is_dir() and images.is_dir()):
        return None
    lists = named_splits(reader.scan, Folder.of(reader.scan, meta))
    return {
        split: [Origin(o.paths, (images, folder.path)) for o in origins if o.is_list]
        for split, origins in lists.items()
        if origins[0].is_list
    }
