"""Batches under `data.sampler=balanced`. test_sampler.py checks the order by itself."""

from itertools import islice

import pytest
import torch

from swinmesh.data.dataset import open_dataset
from swinmesh.data.settings import AugmentSettings
from tests.data.samples import each_loader, jpeg, settings, train_batches, train_feed

BARE = {"crop": False, "flip": 0, "rand_ops": 0, "erase": 0}
LARGE = [(jpeg(n), "large") for n in range(20)]


def epoch(items, **options):
    """The images and labels of one epoch of 24."""
    data = settings(sampler="balanced", max_bad_share=1, copies="keep")
    dataset = open_dataset(data, seed=0, train_data=items, val_data=LARGE)
    with train_feed(data, 8, dataset=dataset, **options) as feed:
        assert feed.steps_per_epoch == 3
        images, labels, _ = zip(*islice(feed.unmixed(0), 3), strict=True)
    return torch.cat(images), torch.cat(labels)


@pytest.mark.parametrize(
    ("keys", "transform", "distinct"),
    [
        ({}, None, 1),
        ({"flip": 0.5}, None, 2),
        ({"crop": True}, None, 12),
        ({"erase": 1}, None, 12),
        ({"color_jitter": 0.4}, None, 12),
        ({}, lambda image, rng: image.rotate(rng.uniform(0, 360)), 12),
    ],
)
def test_an_image_that_is_drawn_again_is_augmented_anew(keys, transform, distinct):
    items = LARGE + LARGE[:3] + [(jpeg(50), "small")]
    images, labels = epoch(items, augment=AugmentSettings(**BARE | keys), transform=transform)
    assert labels.bincount().tolist() == [12, 12]
    assert len(images[labels == 1].unique(dim=0)) == distinct


def test_a_substitute_is_of_the_same_class():
    _, labels = epoch(LARGE + [(b"damaged", "small")] * 3 + [(jpeg(50), "small")])
    assert labels.bincount().tolist() == [12, 12]


def test_a_class_with_no_sound_image_gives_way_to_the_others():
    _, labels = epoch(LARGE + [(b"damaged", "small")] * 4)
    assert labels.bincount().tolist() == [24]


@each_loader
def test_no_bit_depends_on_share_workers_or_start(loader):
    items = [*LARGE, (jpeg(50), "small"), (b"damaged", "small")]
    augment = AugmentSettings(vflip=0.5, color_jitter=0.4)

    def batches(workers, start, share):
        data = settings(sampler="balanced", loader=loader, workers=workers)
        dataset = open_dataset(data, seed=0, train_data=items, val_data=LARGE)
        options = {"batch_size": 10, "share": share, "dataset": dataset, "augment": augment}
        return train_batches(data, 5 - start, start, **options)

    for whole, part in zip(batches(0, 0, range(10)), batches(1, 3, range(4, 10)), strict=True):
        assert torch.equal(whole[3:, 4:], part)
