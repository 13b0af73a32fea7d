"""Datasets that come from Python."""

import numpy as np
import torch

from swinmesh.data.dataset import open_dataset
from swinmesh.data.settings import AugmentSettings
from tests.data.samples import each_loader, photo, settings, train_batches


def pairs(count=12, classes=3, first=0):
    return [(photo(first + n), n % classes) for n in range(count)]


@each_loader
def test_smoke(loader):
    def noise(image, rng):
        return np.asarray(image) // 2 + rng.integers(0, 100, dtype=np.uint8)

    augment = AugmentSettings(vflip=0.5, color_jitter=0.4)
    runs = []
    for workers in (0, 1):
        data = settings(kind="python", loader=loader, workers=workers, sampler="balanced")
        dataset = open_dataset(data, seed=0, train_data=pairs())
        runs.append(train_batches(data, 3, dataset=dataset, augment=augment, transform=noise)[0])
    assert torch.equal(*runs)
