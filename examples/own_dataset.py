"""Train on a Dataset of your own: python examples/own_dataset.py [key=value ...]"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import swinmesh


class Digits:
    """Any map-style dataset of (image, label) will do. Leave out ToTensor and Normalize."""

    classes = ("even", "odd")

    def __init__(self, rows):
        digits = load_digits()
        self.images = (digits.images[rows] * 15).astype(np.uint8)
        self.targets = digits.target[rows] % 2

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return self.images[index], self.targets[index]


def tilt(image, rng):
    """Draw only from `rng`, and the seed repeats the run."""
    return image.rotate(rng.uniform(-10, 10))


train, val = Digits(slice(0, 1500)), Digits(slice(1500, None))
keys = ["experiment=digits", "train.epochs=10", "run.dir=runs/own_dataset", *sys.argv[1:]]
result = swinmesh.train(*keys, train_data=train, val_data=val, transform=tilt)
print(f"top-1 {result['top1']:.1f} %")
