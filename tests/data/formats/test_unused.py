"""Detection refuses to leave anything unread that matters, and advises keys that work."""

import json

import pytest

from swinmesh.data.storage.entries import HEATMAPS
from tests.data.formats.packing import under, zipped
from tests.data.formats.test_keys import as_bytes, assert_right, warnings
from tests.data.formats.test_publishers import FLAT, FOLDERS, FOOD, found, images, listed, truth
from tests.data.samples import advised, described, opened, refusal, tar, write

TWO = ["train", "val"]
TRAIN_ONLY, POOL = images("{s}/{c}/{n}.jpg", ["train"]), images("photos/{c}/{n}.jpg", TWO)
VAL = as_bytes(images("{c}/{n}.jpg", ["val"]))
BARE = images("images/a{n}.jpg", TWO)
BATCHES = images("site{odd}/a{n}.jpg", ["train"])
TRAIN_SITES, TRAIN_CLASSES = (images(f"{x}/{{n}}.jpg", ["train"]) for x in ("site{odd}", "{c}"))
LEFT_OUT = {
    "dev": TRAIN_ONLY | under("dev", VAL),
    "in/dev": {"x.tar": tar(under("in", as_bytes(TRAIN_ONLY) | under("dev", VAL)))},
    "splits/val1.txt": POOL | listed("splits/{s}1.txt", "{c}/{n}.jpg", splits=TWO),
    "ValImages.txt": POOL
    | listed("TrainImages.txt", "{c}/{n}.jpg", splits=["train"])
    | listed("ValImages.txt", "{c}/{n}.jpg", splits=["val"]),
    "val/answers.csv": TRAIN_ONLY
    | images("val/{n}.jpg", ["val"])
    | listed("val/answers.csv", "{n}.jpg,{c}", splits=["val"]),
    "more/val.tar": TRAIN_ONLY | {"more/val.tar": tar(VAL)},
    "val-b.tar": TRAIN_ONLY
    | {f"val-{x}.tar": tar(dict(list(VAL.items())[n::2])) for n, x in enumerate("ab")},
    "food/meta/test.txt": {"x.tar": tar(as_bytes(under("food", FOOD)))},
    "annotations/test.txt": BARE
    | images("annotations/trimaps/a{n}.png", TWO)
    | listed("annotations/trainval.txt", "a{n} {c} {odd}", splits=["train"])
    | listed("annotations/test.txt", "a{n} {c} {odd}", splits=["val"]),
    "notes/split.csv": POOL | listed("notes/split.csv", "{n}.jpg,{s}", splits=TWO),
}


@pytest.mark.parametrize("name", LEFT_OUT)
def test_an_unread_split_is_named_and_no_advice_trains_on_it(tmp_path, name):
    message = refusal(write(tmp_path, LEFT_OUT[name]))
    assert name in message.partition("data=")[0]
    first, *others = advised(message)
    assert (found(first, "train"), found(first, "val")) == (truth("train"), truth("val"))
    assert all(c.startswith(b"train") for other in others for c, _ in found(other, "train"))


def test_partitions_are_advised_whole(tmp_path):
    names = sorted(name.removeprefix("photos/") for name in POOL)
    lists = {
        f"labels/{split}{k}.txt": "\n".join(x for n, x in enumerate(names) if (n + k) % 3 == j)
        for k in range(1, 12)
        for j, split in enumerate(["train", "val", "test"])
    }
    readings = advised(refusal(write(tmp_path, POOL | lists)))
    for k, dataset in enumerate(readings, 1):
        assert f"train=labels/train{k}.txt data.val=labels/val{k}.txt" in dataset.keys
    assert len(readings) == 3


def test_each_level_of_labels_is_a_reading(tmp_path):
    files = BARE | listed("images_{s}.txt", "a{n}", splits=TWO)
    files |= listed("images_family_{s}.txt", "a{n} Type T{odd}", splits=TWO)
    files |= listed("images_variant_{s}.txt", "a{n} {c}", splits=TWO)
    readings = advised(refusal(write(tmp_path, files)))
    assert [dataset.classes for dataset in readings] == [
        ("Type T0", "Type T1"),
        ("ant", "bee", "cow"),
    ]


def test_each_column_that_could_be_the_label_is_a_reading_but_an_age_is_not(tmp_path):
    files = images("part_{odd}/a{n}.jpg", ["train"])
    files |= listed("info.csv", "L{n},a{n},3{odd},{c},x", "lesion,image,age,dx,sex\n", ["train"])
    (dataset,) = advised(refusal(write(tmp_path, files)))
    assert sorted(found(dataset, "train") + found(dataset, "val")) == truth("train")


def test_ground_truth_is_preferred_to_a_table_of_patients(tmp_path):
    files = images("Training_Input/a{n}.jpg", ["train"])
    files |= listed("Training_GroundTruth.csv", "a{n},{hot}", "image,ant,bee,cow\n", ["train"])
    files |= listed("Training_Info.csv", "a{n},3{odd},x", "image,age,sex\n", ["train"])
    assert opened(write(tmp_path, files)).classes == ("ant", "bee", "cow")


def test_a_list_of_bare_names_comes_before_the_folders_unless_it_repeats_them(tmp_path):
    files = listed("labels.csv", "{n}.jpg,{k}", splits=["train"])
    assert opened(write(tmp_path / "a", files | TRAIN_SITES)).classes == ("0", "1", "2")
    assert opened(write(tmp_path / "b", files | TRAIN_CLASSES)).classes == ("ant", "bee", "cow")


@pytest.mark.parametrize(
    "text", ["", "path,label\n", listed("a", "im/{n}.jpg", "", ["train"])["a"]]
)
def test_a_list_without_labels_does_not_make_its_folder_a_class(tmp_path, text):
    files = images("im/{n}.jpg", ["train"]) | {"data.csv": text}
    assert "no labels were read from data.csv" in refusal(write(tmp_path, files))


NAMES = [name.rpartition("/")[2] for name in BATCHES]
OTHER_LABELS = {
    "docs/table.tsv": listed("docs/table.tsv", "a{n}\t{c}", splits=["train"]),
    "site0/info.csv": {"site0/info.csv": "a100.jpg,ant\na102.jpg,cow\n"},
    "sites.csv": {"sites.csv": "id,sick\nsite0,no\nsite1,no\nsite2,yes\n"},
    "labels.txt": {"labels.txt": "1\n2\n3\n" * 3},
    "coco.json": {"coco.json": json.dumps({"images": [{"file_name": x} for x in NAMES]})},
    "y.json": {"y.json": json.dumps({name[:-4]: "ant" for name in NAMES})},
    "Annotations/a100.xml": {f"Annotations/{name[:-4]}.xml": "<annotation/>" for name in NAMES},
    "site0/a100.json": {"site0/a100.json": '{"label": "ant"}'},
    "survey.xlsx": {"survey.xlsx": "PK"},
    "devkit/cars_annos.mat": {"devkit/cars_annos.mat": "MATLAB"},
    "info.parquet": {"info.parquet": "PAR1"},
    "labels.npy": {"labels.npy": "NUMPY"},
}


@pytest.mark.parametrize("name", OTHER_LABELS)
def test_folders_are_not_classes_while_a_file_could_be_the_labels(tmp_path, name):
    plain = opened(write(tmp_path, BATCHES))
    message = refusal(write(tmp_path, OTHER_LABELS[name]))
    assert f"{name} may hold labels" in message or f"{name}, " in message
    *lists, folders = advised(message)
    assert folders.fingerprint == plain.fingerprint
    if name == "docs/table.tsv":
        assert lists[0].classes == ("ant", "bee", "cow")


@pytest.mark.parametrize(
    "pattern",
    [
        "images/{n}.jpg masks/{n}.png",
        "JPEGImages/{n}.jpg SegmentationClass/{n}.png",
        "photos/{n}.jpg outlines/{n}.png",
        "images_part_{odd}/{n}.jpg",
        "{c}/images/{n}.png {c}/masks/{n}.png",
        "{c}/{n}.png {c}/{n}_mask.png",
    ],
)
def test_masks_and_parts_are_not_classes_unless_a_key_says_so(tmp_path, pattern):
    files = {name: name for one in pattern.split() for name in images(one, ["train"])}
    assert "masks" in refusal(write(tmp_path, files))
    dataset = described(tmp_path, train=".")
    assert len(dataset.train) + len(dataset.val) == len(files)


@pytest.mark.parametrize(
    "name", ["train/stray.jpg", "val/ant/1.DNG", "train/bee/1.dcm", "val/doe.tar"]
)
def test_an_image_that_a_split_would_leave_out_is_refused_until_keys_say_so(tmp_path, caplog, name):
    message = refusal(write(tmp_path, FOLDERS | {name: tar({"1.jpg": b"1"})}))
    assert name.rpartition("/")[2] in message
    assert_right(advised(message, test=True)[-1])
    assert warnings(caplog) == []


def test_images_that_a_list_leaves_out_are_refused_unless_it_is_named(tmp_path):
    root = write(tmp_path, BARE | listed("labels.csv", "a{n},{c}", splits=["train"]))
    message = refusal(root)
    assert "No list names 6 of the images: images/a200.jpg" in message
    assert advised(message)[0].fingerprint == opened(root / "labels.csv").fingerprint
    write(root, listed("sample_submission.csv", "a{n},ant", splits=["val"]))
    assert opened(root).fingerprint == opened(root / "labels.csv").fingerprint


def test_a_pool_is_not_advised_beside_a_file_that_divides_it(tmp_path):
    message = refusal(write(tmp_path, POOL | {"train_list.mat": "", "test_list.mat": ""}))
    assert "test_list.mat" in message
    assert "train_data" in message
    assert advised(message) == []


def test_a_list_of_all_images_is_not_advised_beside_the_ids_of_the_test_split(tmp_path):
    files = BARE | listed("labels.csv", "a{n},{c}", splits=TWO) | listed("{s}.txt", "a{n}", "", TWO)
    message = refusal(write(tmp_path, files))
    assert "labels.csv may hold labels" in message
    assert advised(message) == []


HARMLESS = [
    dict.fromkeys(["README.txt", "classes.txt", "labels.txt", "dataset_info.json"], "ant\n"),
    {"banner.png": "b", "unlabelled/1.jpg": "u", "training_log.csv": "step,loss\n" + "1,2\n" * 9},
    {"train/ant/100.txt": "A photo", "train/ant/100.json": "{}", "train/ant/100.dng": "raw"},
    {"names.csv": "folder,latin\nant,Formica\nbee,Apis\ncow,Bos\n", "label_map.json": '{"ant": 0}'},
    {"download.zip": zipped(FOLDERS), "train.zip": zipped(TRAIN_ONLY)},
    {"Annotations/ant/annotation_1.mat": "", "Annotations/ant/100.xml": "<name>ant</name>"},
    listed("docs/all.csv", "{s}/{c}/{n}.jpg,{k},{s}"),
]


@pytest.mark.parametrize("extra", HARMLESS)
def test_files_that_change_nothing_are_passed_over(tmp_path, caplog, extra):
    assert_right(described(write(tmp_path, FOLDERS | extra)))
    assert warnings(caplog) == []


def test_lists_that_repeat_the_splits_are_passed_over_and_one_that_differs_is_not(tmp_path):
    files = FLAT | listed("{s}.csv", "{s}/{n}.jpg,{c}")
    files |= listed("trainval.csv", "{s}/{n}.jpg,{c}", splits=TWO)
    assert_right(described(write(tmp_path, files | listed("boxes.csv", "{s}/{n}.jpg,1,{odd},{n}"))))
    write(tmp_path, {"train_fixed.csv": files["train.csv"].replace("ant", "bee", 1)})
    assert "train_fixed.csv may hold labels" in refusal(tmp_path)


@pytest.mark.parametrize("folder", ["runs/check-data-1a2b3c", "out", "."])
@pytest.mark.parametrize(
    "output",
    [
        "data.json samples.png",
        "result.json confusion.png predictions.csv",
        "train.log config.yaml metrics.jsonl result.json checkpoints/step-1/a.png",
        "report.md results.csv curves.png",
        f"{HEATMAPS} 0-100.png",
    ],
)
def test_our_own_output_is_no_part_of_the_dataset(tmp_path, folder, output):
    files = images("{c}/{n}.jpg", ["train"])
    plain = opened(write(tmp_path, files))
    ours = dict.fromkeys(output.split(), "\n".join(f"{name},bee" for name in files))
    ours |= dict.fromkeys(ours.keys() & {"result.json", "config.yaml"}, "{}")
    assert opened(write(tmp_path, under(folder, ours))).fingerprint == plain.fingerprint


def test_a_users_image_may_have_the_name_of_one_of_ours(tmp_path):
    assert len(opened(write(tmp_path, FOLDERS | {"train/ant/samples.png": "mine"})).train) == 10


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("train/data-00000-of-00001.arrow", "to_parquet"),
        ("blood.npz", "arrays"),
        ("patches.h5", "arrays"),
        ("train_lmdb/data.mdb", "database"),
        ("train.tfrecord-00000-of-00004", "database"),
        ("ant/1.dcm", "cannot be read"),
    ],
)
def test_a_dataset_in_another_form_is_named_with_the_way_to_use_it(tmp_path, name, cause):
    write(tmp_path, {name: "content", "state.json": "{}"})
    for root in [tmp_path, tmp_path / name][: 1 + (cause != "cannot be read")]:
        message = refusal(root)
        assert all(part in message for part in (name.rpartition("/")[2], cause, "train_data"))
