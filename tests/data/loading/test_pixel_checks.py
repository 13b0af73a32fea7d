"""The framing that a dataset's shapes call for. `test_as_rgb` has the checks of its values."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from swinmesh.data.dataset import image_files, open_dataset
from swinmesh.data.loading.pixel_checks import framing
from tests.data.samples import RAW, encode, evaluated, settings, write


def photos(root, sizes, **options):
    files = {f"{n}.jpg": encode(Image.new("RGB", size), **options) for n, size in enumerate(sizes)}
    return image_files(write(root, files | {"damaged.jpg": b""}))


@pytest.mark.parametrize(
    ("sizes", "image_size", "is_whole"),
    [
        ([(40, 30), (30, 20), (20, 30)], 32, False),
        ([(32, 18)], 32, True),
        ([(40, 20), (20, 40)], 32, True),
        ([(30, 30), (30, 30), (90, 10)], 32, False),
        ([(40, 20)], (32, 64), False),
        ([(30, 30)], (32, 64), True),
        ([], 32, False),
    ],
)
def test_images_that_a_centre_crop_would_cut_are_framed_whole(
    tmp_path, sizes, image_size, is_whole
):
    assert bool(framing(photos(tmp_path, sizes), settings(image_size=image_size))) == is_whole


@pytest.mark.parametrize("exif", [True, False])
def test_the_shape_is_the_upright_one(tmp_path, exif):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = 6
    source = photos(tmp_path, [(40, 20)], exif=tags)
    assert bool(framing(source, settings(image_size=(32, 64), exif=exif))) == exif


def test_the_keys_keep_both_ends_of_a_datasets_arrays():
    image = np.zeros((32, 96, 3), np.uint8)
    image[:, :6, 0] = image[:, -6:, 2] = 255
    source = open_dataset(settings(), seed=0, train=False, val_data=[(image, 0), (image, 1)]).val
    for keys, level in ({}, 0), (framing(source, settings()), 255):
        images, _ = evaluated(source, settings(**keys, **RAW))
        assert images[0, ::2].amax((1, 2)).tolist() == [level, level]
