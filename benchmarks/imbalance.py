"""What class weights and the balanced sampler do on a long-tailed CIFAR-10.

python benchmarks/imbalance.py CIFAR10 RUNS, where CIFAR10 has train/ and test/ with class folders.
"""

import statistics
import sys
from pathlib import Path

from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import swinmesh

LARGEST, SMALLEST = 1000, 20
SEEDS = range(3)
RECIPE = ["experiment=cifar10_micro", "model.patch=4", "train.batch_size=64", "train.epochs=15"]
RECIPE += ["train.eval_every=0", "train.log_every=1000", "train.checkpoint_every=1000"]
REMEDIES = {
    "neither": [],
    "weights": ["task.class_weights=balanced"],
    "weights-unsmoothed": ["task.class_weights=balanced", "train.label_smoothing=0"],
    "sampler": ["data.sampler=balanced"],
}


def long_tail(folder: Path) -> Subset:
    """The first images of each class, in numbers that fall by a constant factor."""
    images, rows = ImageFolder(folder), []
    for label in range(10):
        count = round(LARGEST * (SMALLEST / LARGEST) ** (label / 9))
        rows += [row for row, target in enumerate(images.targets) if target == label][:count]
    return Subset(images, rows)


def main(root: Path, runs: Path) -> None:
    train, val = long_tail(root / "train"), long_tail(root / "test")
    rows = []
    for name, keys in REMEDIES.items():
        results = []
        for seed in SEEDS:
            run = [*RECIPE, *keys, f"seed={seed}", f"run.dir={runs}/{name}-{seed}"]
            results.append(swinmesh.train(*run, train_data=train, val_data=val))
        columns = ([r[field] for r in results] for field in ("top1", "balanced_top1", "macro_f1"))
        cells = [f"{statistics.mean(c):.1f} ± {statistics.stdev(c):.1f}" for c in columns]
        rows.append(" | ".join([name, *cells]))
    print("remedy | top1 | balanced_top1 | macro_f1", *rows, sep="\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
