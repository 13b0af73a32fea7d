"""Lists whose cells name their images loosely. An image's bytes say which one it is."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.samples import advised, contents, described, opened, pasted, refusal, write

LABELS = ["Boeing 707", "A320", "Cessna 172 Skyhawk"]
EXPECTED = sorted((str(n).encode(), LABELS[n % 3]) for n in range(7, 16))


def dataset(root, file, cell, separator=",", name="val.csv"):
    def fields(n):
        return {"n": n, "odd": n % 2, "k": n % 3}

    files = {file.format(**fields(n)): str(n) for n in range(7, 16)}
    lines = (cell.format(**fields(n)) + separator + LABELS[n % 3] for n in range(7, 16))
    return write(root, files | {name: "\n".join(lines)})


@pytest.mark.parametrize(
    ("file", "cell"),
    [
        ("im/{n}.webp", "{n}"),
        ("im/{n}.JPG", "im/{n}.jpg"),
        ("im/{n:03}.jpg", "{n}"),
        ("im/{n}.jpg", "{n:03}.jpg"),
        ("im/{n}.jpg", "{n}.0"),
        ("im/{n}.jpg", "/home/x/data/im/{n}.jpg"),
        ("im/{n}.jpg", "/home/x/pictures/{n}.jpg"),
        ("im/c{k}/{n}.jpg", "C:\\Users\\x\\im\\c{k}\\{n}.jpg"),
        ("val/p{n}/view.jpg", "Scans-v1/val/p{n}/view.jpg"),
        ("part_{odd}/a{n}.jpg", "a{n}"),
        ("part_{odd}/a{n}.jpg", "a{n}.jpg"),
        ("images_00{odd}/images/a{n}.png", "a{n}.png"),
    ],
)
@pytest.mark.parametrize("separator", [",", " "])
def test_a_cell_finds_its_image(tmp_path, file, cell, separator):
    found = opened(dataset(tmp_path, file, cell, separator), train=False)
    assert sorted(contents(found, "val")) == EXPECTED
    assert pasted(found.keys, train=False).fingerprint == found.fingerprint


@given(
    st.lists(st.text("ab_ 1", min_size=1, max_size=4).map("d{}x".format), max_size=3),
    st.sampled_from([("/", "/"), ("D:\\", "\\"), ("", "/")]),
    st.integers(0, 4),
    st.sampled_from([".jpg", ""]),
    st.sampled_from([",", "\t", ";"]),
)
def test_any_prefix_padding_and_extension(folders, style, width, suffix, separator):
    cell = style[0] + style[1].join([*folders, "c{k}", f"{{n:0{width}}}{suffix}"])
    with tempfile.TemporaryDirectory() as root:
        found = opened(dataset(Path(root), "im/c{k}/{n}.jpg", cell, separator), train=False)
        assert sorted(contents(found, "val")) == EXPECTED


def test_a_pattern_names_several_folders_of_images(tmp_path):
    root = write(dataset(tmp_path, "part_{odd}/{n}.jpg", "{n}"), {"thumbs/7.jpg": "small"})
    found = opened(root, train=False, val="val.csv", val_images="part_*")
    assert sorted(contents(found, "val")) == EXPECTED


@pytest.mark.parametrize("cell", ["{}", "{:03}"])
def test_the_row_numbers_that_pandas_writes_are_not_the_ids(tmp_path, cell):
    text = ",id,label\n" + "".join(f"{5 - n},{cell.format(n)},{'ab'[n % 2]}\n" for n in range(6))
    root = write(tmp_path, {f"{n}.jpg": str(n) for n in range(6)} | {"val.csv": text})
    assert contents(opened(root, train=False), "val")[:3] == [(b"%d" % n, "a") for n in (0, 2, 4)]


def test_masks_are_not_taken_for_the_images(tmp_path):
    write(tmp_path, {f"masks/{n}.png": "mask" for n in range(7, 16)})
    assert sorted(contents(opened(dataset(tmp_path, "im/{n}.jpg", "{n}"), train=False), "val")) == (
        EXPECTED
    )


def test_two_folders_that_fit_are_two_readings(tmp_path):
    write(tmp_path, {f"small/{n}.jpg": f"{n}s" for n in range(7, 16)})
    message = refusal(dataset(tmp_path, "large/{n}.jpg", "{n}", name="train.csv"))
    assert [contents(d, "val")[0][0].endswith(b"s") for d in advised(message)] == [False, True]


@pytest.mark.parametrize("cell", ["/x/dogs/1.jpg", "/x/val/cats/1.jpg"])
def test_a_missing_file_is_not_replaced_by_one_of_its_name(tmp_path, cell):
    files = {"train/cats/1.jpg": "a", "train/dogs/2.jpg": "b"}
    root = write(tmp_path, files | {"a.csv": f"/x/dogs/2.jpg,dog\n{cell},cat\n"})
    assert f"line 2: '{cell}' is not the name of just one image" in refusal(root / "a.csv")


@pytest.mark.parametrize("keys", [{}, {"train": "train.csv"}])
def test_an_id_that_two_files_have_is_refused(tmp_path, keys):
    root = write(dataset(tmp_path, "{n}.jpg", "{n}", name="train.csv"), {"9.png": "mask"})
    assert "the id 9 fits both 9.jpg and 9.png" in refusal(root, **keys)
    found = described(dataset(root, "{n}.jpg", "{n}.jpg", name="train.csv"), train="train.csv")
    assert sorted(contents(found, "train") + contents(found, "val")) == EXPECTED


def test_one_list_may_name_each_image_from_its_own_splits_folder(tmp_path):
    rows = [(split, n) for split in ("train", "val") for n in (1, 2)]
    files = {f"{split}/{n}.jpg": f"{split}{n}" for split, n in rows}
    files["all.csv"] = "".join(f"{n}.jpg,{'ab'[n - 1]},{split}\n" for split, n in rows)
    found = described(write(tmp_path, files))
    assert contents(found, "val") == [(b"val1", "a"), (b"val2", "b")]
    assert pasted(found.keys).fingerprint == found.fingerprint


def test_words_after_a_space_are_one_label_but_never_with_a_split(tmp_path):
    files = {"1.jpg": "1", "2.jpg": "2", "val.txt": "1.jpg red fox\n2.jpg grey seal\n"}
    assert opened(write(tmp_path / "a", files), train=False).classes == ("grey seal", "red fox")
    files["val.txt"] = "1.jpg red fox train\n2.jpg seal test\n"
    assert "a split and a label with spaces" in refusal(write(tmp_path / "b", files))
