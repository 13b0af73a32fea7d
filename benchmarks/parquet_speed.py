"""Class folders against the same images as Parquet: the run, the loading speed, and opening.

    python benchmarks/parquet_speed.py CIFAR10_DIR     # with train/CLASS/* and test/CLASS/*

`datasets` writes the shards, with the rows shuffled. Times are CPU time, with no loader workers.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import datasets
import torch

import swinmesh
from swinmesh.data.batches import TrainFeed
from swinmesh.data.dataset import open_dataset
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings

BATCH, STEPS, ROUNDS = 128, 10, 7


def convert(folders: Path, root: Path, every: int) -> Path:
    for split in ("train", "test"):
        names = sorted(path.name for path in (folders / split).iterdir())
        files = sorted((folders / split).glob("*/*"))[::every]
        random.Random(0).shuffle(files)
        columns = {
            "img": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
            "label": [names.index(file.parent.name) for file in files],
        }
        features = datasets.Features(img=datasets.Image(), label=datasets.ClassLabel(names=names))
        (root / "data").mkdir(parents=True, exist_ok=True)
        table = datasets.Dataset.from_dict(columns, features)
        table.to_parquet(root / f"data/{split}-00000-of-00001.parquet")
    return root


def settings(root: Path) -> DataSettings:
    return DataSettings(kind="cifar10", root=str(root), image_size=32, workers=0, loader="torch")


def seconds_to_open(root: Path) -> float:
    began = time.process_time()
    open_dataset(settings(root), seed=0)
    return time.process_time() - began


def images_a_second(root: Path, start: int) -> float:
    data = settings(root)
    feed = TrainFeed(
        open_dataset(data, seed=0),
        data,
        AugmentSettings(),
        MixupSettings(),
        batch_size=BATCH,
        share=range(BATCH),
        seed=0,
        label_smoothing=0.1,
        device=torch.device("cpu"),
        dtype=torch.float32,
    )
    with closing(feed):
        began = time.process_time()
        count = sum(len(images) for images, _ in islice(feed.batches(start), STEPS))
        return count / (time.process_time() - began)


def run(root: Path, folder: Path) -> list[float]:
    keys = "experiment=cifar10_micro", "train.max_steps=5", "train.log_every=1", "model.width=12"
    result = swinmesh.train(*keys, f"data.root={root}", f"run.dir={folder}")
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [*(record["loss"] for record in records if "loss" in record), result["loss"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n\n")[0])
    parser.add_argument("folders", type=Path)
    folders = parser.parse_args().folders
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tenth, whole = convert(folders, scratch / "tenth", 10), convert(folders, scratch / "all", 1)
        times = []
        for attempt in range(3):
            os.environ["SWINMESH_CACHE"] = str(scratch / f"cache{attempt}")
            times.append([seconds_to_open(root) for root in (tenth, whole)])
        small, large = map(statistics.median, zip(*times, strict=True))
        speeds = [[images_a_second(r, n * STEPS) for r in (folders, whole)] for n in range(ROUNDS)]
        theirs, ours = map(statistics.median, zip(*speeds, strict=True))
        same = run(folders, scratch / "a") == run(whole, scratch / "b")
    print(
        f"First opening: {small:.2f} s for a tenth, {large:.2f} s for all ({large / small:.1f} x)"
    )
    print(f"Images a second: folders {theirs:.0f}, Parquet {ours:.0f} ({ours / theirs:.2f} x)")
    print(f"The losses of 5 steps and of validation are {'equal' if same else 'NOT equal'}.")


if __name__ == "__main__":
    main()
