"""Which folders pass for classes, and what may lie beside them."""

import json

import pytest

from tests.data.formats.packing import zipped
from tests.data.formats.test_publishers import found, images, listed, truth
from tests.data.samples import advised, described, opened, refusal, write

CLASSES = images("{c}/{n}.jpg", ["train"])
LOG = "epoch,loss\n" + "".join(f"{epoch},0.{epoch}\n" for epoch in range(1, 200))


@pytest.mark.parametrize(
    "extra",
    [
        dict.fromkeys(["results.csv", "train_log.csv", "val_results.txt"], LOG),
        {"history.json": json.dumps({"epoch": list(range(200)), "loss": []})},
        {"counts.csv": "class,n\nant,6\nbee,6\ncow,7\n"},
        {"confusion.csv": ",ant,bee,cow\nant,5,0,1\nbee,0,6,0\ncow,0,0,6\n"},
        {"test_scores.csv": "class,f1\nant,0.5\n", "test_output.zip": zipped({"a.csv": ""})},
        {"predictions.csv": "file,predicted\nant/100.jpg,bee\nbee/101.jpg,ant\n"},
        {"training/run.py": "", "test/test_run.py": "", "train_code.zip": zipped({"a.py": ""})},
        {"loss.png": "plot", "accuracy.png": "another"},
        {"train.yaml": "lr: 1", "label_encoder.pkl": "pickle"},
        {"imagenet_labels.txt": "tench\ngoldfish\nshark\nray\ncock\nhen\ncrane\ncrane\n"},
        {"env/pyvenv.cfg": "", "env/lib/logo.png": "logo", "env/lib/test.csv": "a,b\n"},
        listed("info.csv", "{c}/{n}.jpg,p{odd},http://a/{n}", "file,patient,url\n", ["train"]),
    ],
)
def test_what_people_keep_beside_class_folders_changes_nothing(tmp_path, extra):
    root = write(tmp_path / "photos", CLASSES)
    plain = opened(root)
    assert opened(write(root, extra)).fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    "names",
    [
        ("image", "text"),
        ("gloves", "masks"),
        ("bottles", "labels"),
        ("fake_images", "real_images"),
        ("negative test", "positive test"),
        ("invalid", "valid"),
    ],
)
def test_a_class_may_have_a_name_that_other_folders_have(tmp_path, names):
    files = {f"{names[n % 2]}/{n}.jpg": str(n) for n in range(6)}
    assert opened(write(tmp_path, files)).classes == names


def test_masks_that_people_wear_may_be_numbered_like_the_other_class(tmp_path):
    files = {f"{c}/{n}.jpg": f"{c}{n}" for c in ("mask", "no_mask") for n in range(3)}
    assert opened(write(tmp_path, files)).classes == ("mask", "no_mask")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("{c}/{n}.jpg plots/{n}.png", "output: plots"),
        ("{c}/{n}.jpg unlabeled/{n}.jpg", "output: unlabeled"),
        ("{c}/{n}.jpg more/{c}/{n}.jpg", "inner folders, such as more/ant"),
        ("color/{c}/{n}.jpg grey/{c}/{n}.jpg", "inner folders, such as color/ant"),
        ("a/abbey/{n}.jpg b/barn/{n}.jpg", "first letter, as in a/abbey"),
        ("{c}/{n}.jpg {c}/thumbnails/{n}.jpg", "thumbnails would count"),
        ("{c}/train_{n}.jpg {c}/test_{n}.jpg", "begin with different splits"),
        ("photo/{n}.png mask/m{n}.png", "output: mask"),
        ("raw_images/{n}.png mask_images/{n}.png", "output: mask_images"),
    ],
)
def test_a_folder_that_may_be_no_class_is_named(tmp_path, pattern, cause):
    files = {name: name for one in pattern.split() for name in images(one, ["train"])}
    assert cause in refusal(write(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (images("{c}/{s}/{n}.jpg"), "splits inside them: ant/test"),
        (images("data/{s}/{c}/{n}.jpg") | {"docs/a.png": "a"}, "splits inside them: data/test"),
        (images("{s}A/{n}.jpg") | images("{s}B/{n}.jpg"), "testA, testB"),
        (CLASSES | images("holdout/{c}/{n}.jpg", ["test"]), "holdout"),
        (CLASSES | images("test_images/{n}.jpg", ["test"]), "test_images"),
        (CLASSES | images("test/{n}.jpg", ["test"]), "output: test"),
        (CLASSES | images("{c}/masks/{n}.png", ["train"]), "masks would count"),
    ],
)
def test_no_advice_trains_on_held_out_images_or_masks(tmp_path, files, cause):
    message = refusal(write(tmp_path, files))
    assert cause in message
    assert advised(message) == []


def test_keys_cannot_put_a_test_folder_inside_the_training_folder(tmp_path):
    root = write(tmp_path, CLASSES | images("test/{c}/{n}.jpg", ["test"]))
    assert "data.test lies inside data.train" in refusal(root, train=".", test="test")


def test_a_list_goes_with_the_folder_of_its_split_under_another_word(tmp_path):
    files = images("{s}/{n}.jpg", ["train"]) | {"test/100.jpg": "test", "test/101.jpg": "too"}
    files |= listed("Training_set.csv", "{n}.jpg,{c}", "filename,label\n", ["train"])
    dataset = opened(write(tmp_path, files | {"Testing_set.csv": "filename\n100.jpg\n101.jpg\n"}))
    assert sorted(found(dataset, "train") + found(dataset, "val")) == truth("train")


def test_a_list_that_moves_images_to_other_class_folders_needs_keys(tmp_path):
    root = write(tmp_path, images("{s}/{c}/{n}.jpg", ["train", "val"]))
    paths = sorted(root.glob("val/*/*"))
    rows = [f"{path.relative_to(root)},{path.parent.name}" for path in paths]
    write(root, {"val_noisy.csv": "\n".join(["path,label", *rows])})
    assert found(opened(root), "val") == truth("val")
    write(root, {"val_noisy.csv": "\n".join(["path,label", f"{rows[0][:-3]}bee", *rows[1:]])})
    assert "val_noisy.csv labels 1 images otherwise than their folders" in refusal(root)
    assert described(root, train="train", val="val_noisy.csv").val.labels.sum() == (
        described(root, train="train", val="val").val.labels.sum() + 1
    )


def test_a_column_of_folds_is_no_label(tmp_path):
    files = images("im/{n}.jpg", ["train"])
    files |= listed("train.csv", "{n}.jpg,{k}", "file,fold\n", ["train"])
    assert "train.csv has no labels" in refusal(write(tmp_path, files))


def test_a_copy_of_the_dataset_inside_it_is_not_advised_as_more_test_images(tmp_path):
    files = images("{s}/{c}/{n}.jpg") | images("copy/{s}/{c}/{n}.jpg")
    (dataset,) = advised(refusal(write(tmp_path, files)), test=True)
    assert found(dataset, "test") == truth("test")


@pytest.mark.parametrize(("name", "head"), [("val_preds.csv", "class"), ("val_out.csv", "pred")])
def test_predictions_are_not_the_validation_labels(tmp_path, name, head):
    files = images("{s}/{c}/{n}.jpg") | listed(name, "{c}/{n}.jpg,cow", f"file,{head}\n", ["val"])
    assert found(opened(write(tmp_path, files)), "val") == truth("val")


def test_the_folders_are_advised_beside_a_list_of_some_of_their_images(tmp_path):
    files = images("{s}/{c}/{n}.jpg") | {"val_hard.txt": "val/ant/200.jpg\nval/bee/201.jpg\n"}
    by_folders, by_list = advised(refusal(write(tmp_path, files)))
    assert (found(by_folders, "val"), len(by_list.val)) == (truth("val"), 2)


def test_folders_that_hint_at_splits_are_advised_as_those(tmp_path):
    files = images("DataTrain/{c}/{n}.jpg", ["train"]) | images("DataTest/{c}/{n}.jpg", ["test"])
    (dataset,) = advised(refusal(write(tmp_path, files)))
    assert (found(dataset, "train"), found(dataset, "val")) == (truth("train"), truth("test"))


def test_a_list_with_a_column_of_epochs_is_no_log(tmp_path):
    files = images("im/{n}.jpg", ["train"]) | listed("a.csv", "{n},{c}", "id,epoch\n", ["train"])
    assert opened(write(tmp_path, files)).classes == ("ant", "bee", "cow")
