"""Datasets whose labels are ignored, or that have none."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from swinmesh import UserError
from swinmesh.data.dataset import open_dataset
from swinmesh.data.settings import DataSettings
from swinmesh.data.targets.base import NoLabels


def png(number):
    Image.fromarray(np.full((4, 4, 3), number, np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def fill(root, folders, count=10):
    """The images' paths from `root`. No two are alike."""
    names = [
        f"{folder}/{n}-{at}.png".lstrip("/")
        for at, folder in enumerate(folders)
        for n in range(count)
    ]
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(number))
    return names


def sizes(root, **keys):
    found = open_dataset(
        DataSettings(kind="folder", root=str(root), **keys), seed=0, target=NoLabels()
    )
    assert found.classes == ()
    return len(found.train), len(found.val), found.split


@pytest.mark.parametrize(
    ("folders", "wanted"),
    [
        ([""], (9, 1, "val")),
        (["images"], (9, 1, "val")),
        (["cat", "dog"], (18, 2, "val")),
        (["", "site1/2020", "site1/2021", "part_2"], (36, 4, "val")),
        (["train", "val"], (10, 10, "val")),
        (["train/cat", "train/dog", "val/cow"], (20, 10, "val")),
        (["train/train", "test/test"], (10, 10, "test")),
    ],
)
def test_folders_of_any_shape_and_their_archives(tmp_path, folders, wanted):
    fill(tmp_path / "root", folders)
    assert sizes(tmp_path / "root") == wanted
    for kind in ("tar", "zip"):
        assert sizes(shutil.make_archive(tmp_path / "all", kind, tmp_path / "root")) == wanted


@pytest.mark.parametrize("other", ["masks", "thumbnails", "more/holdout"])
def test_folders_that_may_not_be_for_training_are_refused_until_a_key_says(tmp_path, other):
    fill(tmp_path, ["photos", other])
    with pytest.raises(UserError, match=other):
        sizes(tmp_path)
    assert sizes(tmp_path, train="photos") == (9, 1, "val")


@pytest.mark.parametrize("cells", ["", ",cat", ",1.5,", ",a|b,NA"])
def test_a_lists_labels_are_ignored_and_its_splits_are_not(tmp_path, cells):
    names = fill(tmp_path, ["images"], 20)
    heads = ",".join(["path", *["label", "age"][: cells.count(",")], "split"])
    rows = (f"{name}{cells},{'val' if n < 5 else 'train'}" for n, name in enumerate(names))
    (tmp_path / "labels.csv").write_text("\n".join([heads, *rows]))
    assert sizes(tmp_path) == sizes(tmp_path / "labels.csv") == (15, 5, "val")


def test_parquet_needs_no_column_of_labels(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    images = [{"bytes": png(n), "path": None} for n in range(20)]
    parquet.write_table(arrow.table({"image": images}), tmp_path / "train-00000-of-00001.parquet")
    assert sizes(tmp_path) == (18, 2, "val")
