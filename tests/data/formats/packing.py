"""One small ImageNet, packed in each of the ways that its publishers and mirrors pack it."""

import io
import zipfile

import numpy as np
from scipy.io import savemat

from tests.data.samples import tar

DEVKIT = "ILSVRC2012_devkit_t12"


def zipped(files, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def devkit(wnids, truth):
    """Its ids follow neither the wnids' order nor its reverse, and inner synsets come last."""
    order = [*wnids[1::2], *wnids[::2], "n00001740"]
    fields = ["ILSVRC2012_ID", "WNID", "words", "gloss", "num_children"]
    rows = [(n, wnid, "a, b", "c", int(n == len(order))) for n, wnid in enumerate(order, 1)]
    meta = io.BytesIO()
    synsets = np.array(rows, dtype=[(field, "O") for field in fields])
    savemat(meta, {"synsets": synsets[:, None]}, do_compression=True)
    lines = "".join(f"{order.index(wnid) + 1}\n" for wnid in truth).encode()
    files = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": lines}
    return under(f"{DEVKIT}/data", files)


def formats(train, val):
    """{format: (files, data.root within them)} for two lists of (bytes, wnid)."""
    wnids = sorted({wnid for _, wnid in train})
    train = [(f"{wnid}_{n:05}.JPEG", content, wnid) for n, (content, wnid) in enumerate(train)]
    val = [(f"ILSVRC2012_val_{n:08}.JPEG", *sample) for n, sample in enumerate(val, 1)]
    sorted_train, sorted_val = ({f"{w}/{name}": c for name, c, w in s} for s in (train, val))
    flat_val = {name: content for name, content, _ in val}
    folders = under("train", sorted_train) | under("val", sorted_val)
    flat = under("train", sorted_train) | under("val", flat_val)
    kit = devkit(wnids, [wnid for _, _, wnid in val])
    packed_kit = {f"{DEVKIT}.tar.gz": tar(kit, "w:gz")}
    class_tars = {f"{w}.tar": tar({n: c for n, c, own in train if own == w}) for w in wnids}
    val_tar = {"ILSVRC2012_img_val.tar": tar(flat_val)}
    download = {"ILSVRC2012_img_train.tar": tar(class_tars)} | val_tar | packed_kit
    download |= {"ILSVRC2012_img_train_t3.tar": tar(class_tars)}
    solution = "ImageId,PredictionString\n" + "".join(
        f"{name[:-5]},{wnid} 1 2 30 40 {wnid} 5 6 7 8 \n" for name, _, wnid in reversed(val)
    )
    kaggle = under("ILSVRC/Data/CLS-LOC", flat | {"test/ILSVRC2012_test_00000001.JPEG": val[0][1]})
    kaggle |= {"LOC_val_solution.csv": solution, "LOC_train_solution.csv": "ImageId\n"}
    kaggle |= {
        "ILSVRC/Annotations/CLS-LOC/val/ILSVRC2012_val_00000001.xml": "<name>n0</name>",
        "ILSVRC/ImageSets/CLS-LOC/val.txt": "ILSVRC2012_val_00000001 1\n",
    }
    maps = {
        "train_map.txt": "".join(f"{w}/{name}\t{wnids.index(w)}\n" for name, _, w in train),
        "val_map.txt": "".join(f"{name}\t{wnids.index(w)}\n" for name, _, w in val),
    }

    def zips(compression):
        return maps | {
            "train.zip": zipped(sorted_train, compression),
            "val.zip": zipped(flat_val, compression),
        }

    def shards(pattern, samples, mode="w"):
        files = [{}, {}]
        for n, (name, content, wnid) in enumerate(samples):
            label = str(wnids.index(wnid)).encode()
            files[n % 2] |= {f"{name[:-5]}.cls": label, f"{name[:-5]}.jpg": content}
        return {pattern.format(n): tar(part, mode) for n, part in enumerate(files)}

    def table(split, samples):
        return "".join(f"{split}/{wnid}/{name},{wnid}\n" for name, _, wnid in samples)

    lists = {"train.csv": "path,label\n" + table("pool", train), "val.csv": table("pool", val)}
    return {
        "class folders": (folders, ""),
        "as downloaded": (download, ""),
        "as downloaded, by its tar": (download, "ILSVRC2012_img_train.tar"),
        "a tar per class": (under("train", class_tars) | val_tar | packed_kit, ""),
        "flat val and devkit": (flat | kit, ""),
        "kaggle": (kaggle, ""),
        "kaggle, from inside": (kaggle, "ILSVRC/Data/CLS-LOC"),
        "zip and map": (zips(zipfile.ZIP_STORED), ""),
        "deflated zip and map": (zips(zipfile.ZIP_DEFLATED), ""),
        "shards": (
            shards("in1k-train-{:04}.tar", train) | shards("in1k-validation-{:02}.tar", val),
            "",
        ),
        "shards in folders": (shards("train/{}.tar", train) | shards("val/{}.tar", val), ""),
        "compressed shards": (
            shards("train-{}.tgz", train, "w:gz") | shards("val-{}.tgz", val, "w:gz"),
            "",
        ),
        "lists": (under("pool", sorted_train | sorted_val) | lists, ""),
        "one tar": ({"all.tar": tar(under("./all", folders))}, "all.tar"),
        "one tar.gz": ({"all.tar.gz": tar(under("all", folders), "w:gz")}, "all.tar.gz"),
        "one zip": ({"all.zip": zipped(folders | {"__MACOSX/val/._x.jpg": b"x"})}, "all.zip"),
        "an archive per split": (
            {"train.tar": tar(under("train", sorted_train)), "val.zip": zipped(sorted_val)},
            "",
        ),
    }
