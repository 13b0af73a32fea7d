"""Datasets that come from Python."""

import io
import json
import os
import random
import subprocess
import sys
import threading
import traceback
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from swinmesh.data.dataset import open_dataset
from swinmesh.data.loading.messages import dump_job, packed, unpack
from swinmesh.runtime.errors import UserError
from tests.data.samples import (
    RAW,
    class_folders,
    each_loader,
    encode,
    evaluated,
    has_dali,
    jpeg,
    photo,
    settings,
    train_batches,
    write,
)

PIXELS = np.array(photo(0, 12, 10))
GREY = PIXELS[..., 0]


class Items:
    """A dataset with any attributes, which counts how often it is read."""

    def __init__(self, items, **attributes):
        self.items, self.reads = items, 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        return self.items[index]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write(tmp_path_factory.mktemp("folders"), class_folders())


def labelled(labels, /, **attributes):
    return Items([(PIXELS, label) for label in labels], **attributes)


def opened(train_data=None, val_data=None, **options):
    data = settings(kind="python")
    return open_dataset(data, **{"seed": 0} | options, train_data=train_data, val_data=val_data)


def scored(val_data, **options):
    return opened(val_data=val_data, train=False, **options)


def class_names(dataset, split="val"):
    return [dataset.classes[label] for label in getattr(dataset, split).labels]


def test_torchvisions_image_folder_gives_the_run_of_data_folder(root):
    ours = opened(ImageFolder(root / "train"), ImageFolder(root / "val"))
    theirs = open_dataset(settings(root), seed=0)
    assert ours.classes == theirs.classes == ("ant", "bee", "cow")
    first, second = (train_batches(settings(), 4, dataset=dataset) for dataset in (ours, theirs))
    assert all(map(torch.equal, first, second))
    assert torch.equal(evaluated(ours.val, settings())[0], evaluated(theirs.val, settings())[0])


@each_loader
@pytest.mark.parametrize("first", [0, 4])
def test_every_kind_of_image_gives_the_same_pixels_in_any_mix(tmp_path, loader, first):
    content = encode(photo(1, 32, 32), subsampling=0)
    path = write(tmp_path, {"a.jpg": content}) / "a.jpg"
    pixels = np.array(Image.open(path))
    chw = torch.from_numpy(pixels).permute(2, 0, 1)
    kinds = [content, bytearray(content), path, str(path), Image.open(io.BytesIO(content))]
    kinds += [pixels, torch.from_numpy(pixels), chw, chw.numpy(), np.asfortranarray(pixels)]
    source = scored([(image, 0) for image in kinds[first:] + kinds[:first]]).val
    assert source.encoded == (first == 0)
    images, skipped = evaluated(source, settings(loader=loader, crop_pct=1.0, **RAW))
    assert (len(images), skipped) == (len(kinds), [])
    assert (images - chw).abs().mean((1, 2, 3)).max() < (0.5 if loader == "dali" else 1e-4)


def test_grey_arrays_and_every_mode_become_rgb():
    def read(image):
        data = settings(read_as="rgb")
        return open_dataset(data, seed=0, train=False, val_data=[(image, 0)]).val.read(0)

    for grey in (GREY, GREY[..., None], GREY[None], torch.from_numpy(GREY)[None]):
        np.testing.assert_array_equal(read(grey), np.dstack([GREY] * 3))
    for mode in Image.MODES:
        assert read(Image.new(mode, (12, 10))).shape == (10, 12, 3), mode


def test_labels_of_any_integer_type_are_positions():
    dataset = scored(labelled([3, np.int64(1), torch.tensor(0), np.array([1]), True]))
    assert dataset.val.labels.tolist() == [3, 1, 0, 1, 1]
    assert (dataset.classes, dataset.numbered) == (("0", "1", "2", "3"), True)


@pytest.mark.parametrize(
    ("labels", "classes", "expected", "positions"),
    [
        (["b", np.str_("a")], None, ("a", "b"), [1, 0]),
        (["10", "9"], None, ("9", "10"), [1, 0]),
        (["b", "a"], ["c", "b", "a"], ("c", "b", "a"), [1, 2]),
        ([1, 0], np.array(["z", "y", "x"]), ("z", "y", "x"), [1, 0]),
        ([2, 1], [1, 2, 3], ("1", "2", "3"), [1, 0]),
        ([1, 0], 7, ("0", "1"), [1, 0]),
        ([2, 0], [("crane",), ("a", "b"), ("crane",)], ("crane (0)", "a, b", "crane (2)"), [2, 0]),
    ],
)
def test_class_names(labels, classes, expected, positions):
    dataset = scored(labelled(labels, classes=classes))
    assert (dataset.classes, dataset.val.labels.tolist()) == (expected, positions)
    assert dataset.val.read(0).shape == PIXELS.shape


@pytest.mark.parametrize(
    "val",
    [
        labelled([2, 0]),
        labelled(["cow", "ant"]),
        labelled([1, 0], classes=["ant", "cow"]),
        labelled([0, 2], classes=["cow", "yak", "ant"]),
    ],
)
def test_a_validation_split_that_lacks_a_class_is_labelled_right(root, val):
    assert class_names(opened(ImageFolder(root / "train"), val)) == ["cow", "ant"]
    assert class_names(scored(val, classes=["ant", "bee", "cow"])) == ["cow", "ant"]


def test_names_on_the_validation_split_alone_count_as_positions_only_if_none_is_missing():
    train = labelled([0, 1, 2])
    assert class_names(opened(train, labelled([2, 0], classes=list("zyx")))) == ["2", "0"]
    assert class_names(opened(train, labelled([1, 0], classes=["0", "2"]))) == ["2", "0"]
    with pytest.raises(UserError, match="classes that the training split does not: z, x"):
        opened(train, labelled([1, 0], classes=["z", "x"]))
    with pytest.raises(UserError, match=r"does not: 3 \(see val_data\[1\]\)"):
        opened(train, labelled([0, 3]))


def test_subsets_and_concatenations_keep_their_labels_and_names(root):
    train, val = ImageFolder(root / "train"), ImageFolder(root / "val")
    mixed = Subset(ConcatDataset([Subset(train, torch.tensor([11, 0, -6])), val]), [8, 2, 0, 1, 3])
    assert class_names(scored(mixed)) == ["cow", "bee", "cow", "ant", "ant"]


@pytest.mark.parametrize("attribute", ["targets", "labels"])
def test_declared_labels_spare_reading_every_item(attribute):
    labels = np.arange(1000) % 7
    whole = labelled(labels, **{attribute: torch.from_numpy(labels)})
    dataset = scored(Subset(ConcatDataset([whole, whole]), range(1999, 0, -2)))
    assert dataset.val.labels.tolist() == labels[999::-2].tolist() * 2
    assert whole.reads < 150


@pytest.mark.parametrize("declared", [[0] * 6, [0, 1], "labels.csv", None, [[0, 1]] * 6])
def test_a_declaration_that_is_wrong_is_passed_over(declared):
    assert scored(labelled([0, 1, 2] * 2, labels=declared)).val.labels.tolist() == [0, 1, 2] * 2


def test_a_target_transform_changes_the_labels_and_voids_the_names(root, caplog):
    dataset = scored(ImageFolder(root / "val", target_transform=torch.tensor))
    assert (dataset.classes, caplog.text) == (("ant", "bee", "cow"), "")
    dataset = scored(ImageFolder(root / "val", target_transform=lambda label: 2 - label))
    assert class_names(dataset) == list("221100")
    assert ".classes are not used" in caplog.text
    undeclared = labelled([1, 0], classes=["a", "b"], target_transform=lambda label: 1 - label)
    assert scored(Subset(undeclared, [0, 1])).classes == ("0", "1")


def test_a_wrong_label_that_the_probes_miss_is_found_when_it_is_read():
    source = scored(labelled([0, 1] + [0] * 198, targets=[0] * 200)).val
    with pytest.raises(UserError, match=r"val_data\[1\] has the label 1, but 0.*\.targets"):
        evaluated(source, settings())


def test_a_part_is_held_out_by_the_seed_as_for_folders(root):
    def held(source):
        return [source.read(n).tobytes() for n in range(len(source))]

    folder = ImageFolder(root / "train")
    ours, theirs = opened(folder, seed=3), open_dataset(settings(root / "train"), seed=3)
    expected = [Image.open(io.BytesIO(theirs.val.read(n))).tobytes() for n in range(3)]
    assert (len(ours.train), held(ours.val)) == (9, expected)
    assert opened(folder, seed=3, train=False).held_out == ours.held_out is not None


def test_val_data_alone_replaces_the_validation_split(root):
    for where in (root, root / "train"):
        dataset = open_dataset(settings(where), seed=0, val_data=labelled(["cow"]))
        assert (len(dataset.train), class_names(dataset), dataset.held_out) == (12, ["cow"], None)


@pytest.mark.parametrize("options", [{}, {"train": False}, {"val_data": labelled([0])}])
def test_a_run_whose_data_came_from_python_asks_for_it_again(options):
    with pytest.raises(UserError, match=r"came from Python.*train_data=.*data=folder data\.root="):
        opened(**options)


class Stream(IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        yield PIXELS, 0


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([(PIXELS, 0), (PIXELS.astype(int), 0)], r"train_data\[1\] is an array of int64"),
        ([(PIXELS, 0), (PIXELS > 0, 0)], r"train_data\[1\] gives an image of bool"),
        ([(np.zeros((8, 8, 8)), 0)], r"train_data\[0\] has the shape .*data.band_axis=first"),
        ([(PIXELS[None], 0)], r"shape \[1, 10, 12, 3\]"),
        ([(0, PIXELS)], "image of type int"),
        ([PIXELS], "of type ndarray. Make each item a pair"),
        ([(PIXELS, 0, "extra")], "tuple of length 3"),
        ([{"image": PIXELS, "label": 0}], "of type dict"),
        (labelled([1.0]), "label 1.0"),
        (labelled([np.array([0, 1])]), "task=multilabel"),
        (labelled([0, "a"]), "all labels as ints, or all as class names"),
        (labelled([0, -1]), r"train_data\[1\] has the label -1.*from 0"),
        (labelled([0, 2], classes=["a", "b"]), r"label 2. Its .classes has 2 entries"),
        (labelled(["c"], classes=["a", "b"]), "label 'c'"),
        (ConcatDataset([labelled([0], classes=[name]) for name in "ab"]), "different .classes"),
        (labelled([0, 1]), "pass val_data"),
        ([], "train_data is empty"),
        ("photos", "data=folder data.root=photos"),
        (Stream(), "not a map-style dataset"),
        (DataLoader(labelled([0])), r"DataLoader's \.dataset"),
    ],
)
def test_mistakes_are_named(dataset, message):
    with pytest.raises(UserError, match=message):
        opened(dataset)


def test_the_fingerprint_notices_other_data_but_not_another_place(tmp_path):
    def fingerprint(items, **attributes):
        return scored(Items(items, **attributes)).fingerprint

    items = [(jpeg(n), n % 2) for n in range(4)]
    write(tmp_path, {f"{n}.jpg": content for n, (content, _) in enumerate(items)})
    assert fingerprint([(tmp_path / f"{n}.jpg", n % 2) for n in range(4)]) == fingerprint(items)
    others = [items, items[:3], [*items[:3], (jpeg(9), 1)], [*items[:3], (jpeg(3), 0)]]
    assert len({*map(fingerprint, others), fingerprint(items, classes=["a", "b"])}) == 5


@pytest.mark.parametrize(
    "transform",
    [
        transforms.RandomHorizontalFlip(0.1),
        lambda image: image.rotate(random.uniform(0, 90)),
        lambda image: image.rotate(np.random.default_rng().uniform(0, 90)),
    ],
)
def test_a_random_dataset_gets_one_warning_and_a_stable_fingerprint(root, transform, caplog):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    train, val = (ImageFolder(root / split, transform) for split in ("train", "val"))
    first = opened(train, val)
    (warning,) = caplog.messages
    assert "train_data and of val_data" in warning
    assert "transform=" in warning
    assert states() == before
    torch.rand(1)
    assert opened(train, val).fingerprint == first.fingerprint


@each_loader
def test_damaged_bytes_paths_and_lazy_images_follow_bad_files(tmp_path, loader):
    good = write(tmp_path, {"good.jpg": jpeg(0)}) / "good.jpg"
    cut = Image.open(io.BytesIO(jpeg(1)[:700]))
    source = scored([(image, 0) for image in (good, tmp_path / "gone.jpg", b"?", cut)]).val
    images, skipped = evaluated(source, settings(loader=loader))
    assert (len(images), skipped) == (1, [f"{tmp_path}/gone.jpg", "val_data[2]", "val_data[3]"])
    with pytest.raises(UserError, match=r"gone\.jpg: it is missing.*data\.bad_files=skip"):
        evaluated(source, settings(loader=loader, bad_files="error"))


@pytest.mark.parametrize("workers", [0, 1])
def test_an_exception_in_getitem_is_no_damaged_file_and_shows_its_cause(workers):
    def fetch_from_the_store(index):
        if index == 1:
            raise OSError("the store is offline")
        return b"", 0

    class Failing:
        targets = (0,) * 200

        def __len__(self):
            return 200

        def __getitem__(self, index):
            return fetch_from_the_store(index)

    with pytest.raises(
        UserError, match=r"val_data\[1\] raised OSError: the store is off"
    ) as caught:
        evaluated(scored(Failing()).val, settings(workers=workers))
    assert "in fetch_from_the_store" in "".join(traceback.format_exception(caught.value))


def test_a_dataset_that_cannot_be_pickled_needs_no_workers():
    source = scored(labelled([0, 1], lock=threading.Lock())).val
    with pytest.raises(UserError, match=r"cannot be pickled.*lock.*data\.workers=0"):
        evaluated(source, settings(workers=1))
    assert len(evaluated(source, settings(workers=0))[0]) == 2


def test_a_failure_to_unpickle_in_a_worker_shows_its_cause(monkeypatch):
    module = types.ModuleType("only_here")
    module.Pairs = type("Pairs", (list,), {"__module__": "only_here"})
    monkeypatch.setitem(sys.modules, "only_here", module)
    with pytest.raises(UserError, match=r"No module named 'only_here'.*data\.workers=0"):
        evaluated(scored(module.Pairs([(PIXELS, 0)])).val, settings(workers=1))


def test_views_of_a_tensor_and_mapped_files_are_not_copied_whole_for_the_workers(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 3, 32, 32), dtype=np.uint8)
    np.save(tmp_path / "pixels.npy", pixels)
    views = list(TensorDataset(torch.from_numpy(pixels), torch.arange(50)))
    with packed([views, np.load(tmp_path / "pixels.npy", mmap_mode="r")], dump_job) as file:
        assert os.fstat(file.fileno()).st_size < 1.2 * pixels.nbytes
        copies, mapped = unpack(file)
    np.testing.assert_array_equal(mapped, pixels)
    np.testing.assert_array_equal(torch.stack([image for image, _ in copies]), pixels)
    assert [label.item() for _, label in copies] == list(range(50))


SCRIPT = """
import json, sys
import numpy as np, torch
from swinmesh.data.dataset import open_dataset
from tests.data.samples import photo, settings, train_batches

print("started", flush=True)  # There is no guard, so a worker that ran this would say so too.
IMAGES = [photo(n) for n in range(12)]

class Photos:
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index], "abc"[index % 3]

def darken(image, rng):
    return np.asarray(image) // rng.integers(1, 4, 3, dtype=np.uint8)

dataset = open_dataset(settings(), seed=0, train_data=Photos())
same = []
for loader in sys.argv[1:]:
    options = {"dataset": dataset, "transform": darken}
    whole = train_batches(settings(loader=loader, workers=0), 5, **options)
    resumed = train_batches(settings(loader=loader, workers=2), 3, start=2, **options)
    same += [torch.equal(a[2:], b) for a, b in zip(whole, resumed)]
print(json.dumps([all(same), dataset.fingerprint]))
"""


@pytest.mark.slow
def test_a_scripts_own_class_and_transform_work_in_workers_and_resume(tmp_path, pytestconfig):
    script = write(tmp_path, {"script.py": SCRIPT}) / "script.py"
    done = subprocess.run(
        [sys.executable, script, "torch", *(["dali"] if has_dali else [])],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
    )
    assert done.returncode == 0, done.stderr
    here = opened([(photo(n), "abc"[n % 3]) for n in range(12)])
    assert done.stdout.splitlines() == ["started", json.dumps([True, here.fingerprint])]
