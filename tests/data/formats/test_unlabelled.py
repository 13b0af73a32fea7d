"""Datasets whose labels are ignored, or that have none."""

import io
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from swinmesh import UserError
from swinmesh.configs.compose import load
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
        (["", "sorted/a", "sorted/b"], (27, 3, "val")),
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


def test_images_that_a_list_or_a_folder_of_notes_leaves_out_still_train(tmp_path):
    names = fill(tmp_path / "flat", [""], 30)
    (tmp_path / "flat/docs").mkdir()
    assert sizes(tmp_path / "flat") == (27, 3, "val")
    (tmp_path / "flat/labels.csv").write_text("\n".join(f"{n},{n[0]}" for n in names[:9]))
    assert sizes(tmp_path / "flat") == (27, 3, "val")

    names = fill(tmp_path / "two", ["labelled", "unlabelled"], 20)
    (tmp_path / "two/labels.csv").write_text("\n".join(f"{name},cat" for name in names[:20]))
    assert sizes(tmp_path / "two") == (36, 4, "val")


def test_more_images_beside_the_splits_are_refused_with_keys_that_read_them(tmp_path):
    fill(tmp_path, ["train/cat", "test/cat", "unlabeled"], 20)
    with pytest.raises(UserError, match=r"(?s)unlabeled lie outside.*40 train, 20 test") as error:
        sizes(tmp_path)
    words = shlex.split(str(error.value).partition("40 train, 20 test images:")[2].splitlines()[0])
    assert len(open_dataset(load(words).data, seed=0, target=NoLabels()).train) == 40


def test_previews_do_not_take_the_place_of_arrays(tmp_path):
    fill(tmp_path, [""], 4)
    for number in range(12):
        np.save(tmp_path / f"tile{number}.npy", np.full((8, 8, 5), number, np.int16))
    with pytest.raises(UserError, match=r"12 \.npy files"):
        sizes(tmp_path)


def test_parquet_needs_no_column_of_labels(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    images = [{"bytes": png(n), "path": None} for n in range(20)]
    parquet.write_table(arrow.table({"image": images}), tmp_path / "train-00000-of-00001.parquet")
    assert sizes(tmp_path) == (18, 2, "val")
