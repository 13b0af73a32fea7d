"""Images as their stored bands: reading them, missing pixels, their geometry and their moments."""

import io
import re

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.nn.functional import interpolate

from swinmesh.data.augment.draws import Plan, centre_crop, draw_plans
from swinmesh.data.dataset import image_files, open_dataset
from swinmesh.data.decoding.bands import decode_bands
from swinmesh.data.decoding.decode import BadImage
from swinmesh.data.decoding.raster import AmbiguousImage
from swinmesh.data.loading.band_reader import BandReader
from swinmesh.data.loading.pixel_checks import check_pixels, sampled_bands, with_reading
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings
from swinmesh.data.storage.source import ArraySource
from swinmesh.data.targets.base import NoLabels
from swinmesh.runtime.errors import UserError
from tests.data.samples import (
    RAW,
    each_loader,
    encode,
    evaluated,
    jpeg,
    opened,
    photo,
    png,
    settings,
    tiff,
    train_batches,
    write,
)

DEEP = np.random.default_rng(0).integers(-2000, 30000, (24, 32, 13)).astype(np.int16)
UNSIGNED, FLOATS = (DEEP + 2000).astype(np.uint16), DEEP / np.float32(7e4)
BYTES = (UNSIGNED >> 7).astype(np.uint8)
NO_MIXUP = MixupSettings(enabled=False)


def first(values):
    return values.transpose(2, 0, 1)


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def planar(values, nodata=None):
    tags = [] if nodata is None else [(42113, "s", 0, nodata)]
    return tiff(first(values), planarconfig="separate", extratags=tags)


def bands(count, **keys):
    """Keys with which a feed gives the values themselves, and all of each image."""
    whole = {"crop_pct": 1.0, "crop_mode": "squash", "image_size": DEEP.shape[:2]}
    return settings(
        **{"read_as": "bands", "mean": (0,) * count, "std": (1,) * count} | whole | keys
    )


def files(root, *contents):
    return image_files(write(root, {f"{n:02}.tif": content for n, content in enumerate(contents)}))


def from_python(data, *images):
    items = [(image, n % 2) for n, image in enumerate(images)]
    return open_dataset(data, seed=0, train=False, val_data=items).val


def prepared(content, data, plan=Plan()):  # noqa: B008
    return BandReader(None, data).prepare(0, content, plan)


STORED = {
    "interleaved": (tiff(DEEP, planarconfig="contig"), DEEP),
    "planar": (planar(DEEP), DEEP),
    "LZW tiles": (tiff(DEEP, planarconfig="contig", compression="lzw", tile=(16, 16)), DEEP),
    "big-endian": (tiff(UNSIGNED, planarconfig="contig", byteorder=">"), UNSIGNED),
    "floats": (tiff(FLOATS, planarconfig="contig", compression="zlib", predictor=True), FLOATS),
    "half floats": (planar(FLOATS.astype("f2")), FLOATS.astype("f2")),
    "32 bits": (planar(DEEP.astype("i4") * 500), DEEP.astype("i4") * 500),
    "pages": (tiff(*first(DEEP)), DEEP),
    "8 bits": (planar(BYTES), BYTES / 255),
    "8-bit RGB": (tiff(BYTES[..., :3], photometric="rgb"), BYTES[..., :3] / 255),
    "8-bit grey PNG": (png(BYTES[..., 0]), BYTES[..., :1] / 255),
    "grey PNG": (png(UNSIGNED[..., 0]), UNSIGNED[..., :1]),
    "RGB PNG": (png(UNSIGNED[..., :3]), UNSIGNED[..., :3]),
    "RGBA PNG": (png(UNSIGNED[..., :4]), UNSIGNED[..., :4]),
    "npy": (npy(DEEP), DEEP),
    "npy, bands first": (npy(first(FLOATS).copy()), FLOATS),
    "npy, one band": (npy(DEEP[..., 0].astype(">f8")), DEEP[..., :1]),
}


@pytest.mark.parametrize(("content", "wanted"), STORED.values(), ids=STORED)
def test_a_file_arrives_at_its_full_depth(tmp_path, content, wanted):
    images, _ = evaluated(files(tmp_path, content), bands(wanted.shape[2]))
    np.testing.assert_allclose(images[0], first(wanted), rtol=1e-7, atol=2e-12)


GIVEN = {
    "array": lambda: DEEP,
    "bands first": lambda: first(DEEP),
    "tensor": lambda: torch.from_numpy(first(DEEP)).double().requires_grad_(),
    "bytes": lambda: planar(DEEP),
}


@pytest.mark.parametrize("image", GIVEN.values(), ids=GIVEN)
def test_a_datasets_bands_are_picked_and_ordered(image):
    data = bands(4, bands=(13, 2, 7, 2))
    images, _ = evaluated(from_python(data, image(), image()), data)
    np.testing.assert_allclose(images[1], first(DEEP)[[12, 1, 6, 1]], atol=2e-12)


def test_a_datasets_pil_images_keep_the_bits_that_pillow_would_cut():
    for image, wanted in [
        (Image.open(io.BytesIO(png(UNSIGNED[..., :3]))), UNSIGNED[..., :3]),
        (Image.fromarray(UNSIGNED[..., 0]), UNSIGNED[..., :1]),
    ]:
        data = bands(wanted.shape[2])
        images, _ = evaluated(from_python(data, image, image), data)
        np.testing.assert_allclose(images[0], first(wanted), atol=2e-12)


def test_doubles_keep_the_digits_that_vary():
    image = prepared(npy(1e9 + FLOATS.astype("f8")), bands(13, mean=(1e9,) * 13))
    np.testing.assert_allclose(image, first(FLOATS), atol=1e-6)


def test_a_deep_png_is_turned_upright():
    (tags := Image.Exif())[ExifTags.Base.Orientation] = 6
    content = encode(Image.fromarray(np.rot90(UNSIGNED[..., 0])), "PNG", exif=tags)
    assert (decode_bands(content, bands(1, exif=True)).planes[0] == UNSIGNED[..., 0]).all()


@pytest.mark.parametrize(
    ("shape", "count"),
    [((9, 9, 200), 200), ((200, 9, 9), 200), ((6, 40, 50), 6), ((50, 40, 2), 2), ((9, 11, 200), 0)],
)
def test_the_band_axis_is_told_by_the_shape_or_by_a_key(shape, count):
    content = npy(np.zeros(shape, np.int16))
    if count:
        assert len(decode_bands(content, bands(1)).planes) == count
    else:
        with pytest.raises(UserError, match=r"9 bands or 200.*data\.band_axis=last"):
            decode_bands(content, bands(1))
    assert len(decode_bands(content, bands(1, band_axis="last")).planes) == shape[2]


@pytest.mark.parametrize(
    "content",
    [npy(DEEP)[:999], npy(DEEP[None]), npy(np.array([[{}]])), planar(DEEP)[:9999]],
    ids=len,
)
def test_what_holds_no_image_is_damaged(content):
    with pytest.raises(BadImage):
        decode_bands(content, bands(13))


HOLE = np.zeros(DEEP.shape, bool)
HOLE[4:16, 8:24, ::2] = HOLE[..., 1] = True
LEVEL = np.full(DEEP.shape, 700, np.int16)
HOLED = {
    "tag": (planar(np.where(HOLE, -9999, LEVEL), "-9999"), {}),
    "tag of 0": (planar(np.where(HOLE, 0, LEVEL), "0"), {}),
    "key": (planar(np.where(HOLE, -1, LEVEL)), {"nodata": -1}),
    "NaN": (planar(np.where(HOLE, np.nan, LEVEL), "nan"), {}),
    "infinity": (npy(np.where(HOLE, -np.inf, LEVEL).astype("f2")), {}),
    "least float": (planar(np.where(HOLE, np.finfo("f4").min, LEVEL), "-3.40282e+38"), {}),
    "clipped": (planar(np.where(HOLE, 0, 9 * LEVEL), "0"), {"value_range": (100, 700)}),
    "masked array": (np.ma.array(LEVEL + 5 * HOLE, mask=HOLE), {}),
}


@pytest.mark.parametrize(("image", "keys"), HOLED.values(), ids=HOLED)
@pytest.mark.parametrize("size", [(24, 32), (12, 16), (7, 11), (50, 45)])
def test_missing_pixels_are_zero_and_leave_their_neighbours_alone(image, keys, size):
    data = bands(13, mean=(100,) * 13, std=(300,) * 13, image_size=size, **keys)
    source = from_python(data, image, image)
    found = evaluated(source, data)[0][0]
    assert (found[found != 0] - 2).abs().max() < 1e-5
    share = interpolate(torch.tensor(first(HOLE)[None]).float(), size, mode="area")[0]
    assert (found[share == 1] == 0).all()
    assert (found[share == 0] != 0).all()
    moments = sampled_bands(source, data)[1]
    assert moments.count.tolist() == (2 * (~HOLE).sum((0, 1))).tolist()
    assert set(moments.mean[moments.count > 0]) == {700}


def test_a_scans_transparent_value_is_missing_and_one_at_the_mean_is_not():
    values = np.array([[5, 700, 900]], np.uint16)
    content = encode(Image.fromarray(values), "PNG", transparency=5)
    missing, at_mean, _ = prepared(content, bands(1, mean=(700,), image_size=(1, 3)))[0, 0]
    assert missing == 0
    assert 0 < at_mean < 1e-9


def by_torch(values, plan, data):
    """A plan on [bands, height, width], in fp64, with whole-pixel crops and pads alone."""
    image = torch.from_numpy(values).double().rot90(plan.turns, (1, 2))
    image = (image - torch.tensor(data.mean)[:, None, None]) / torch.tensor(data.std)[:, None, None]

    def resized(image, size):
        return interpolate(image[None], size, mode=data.interpolation, antialias=True)[0]

    def cut(image, left, top, right, bottom):
        sides = -left, right - image.shape[2], -top, bottom - image.shape[1]
        return torch.nn.functional.pad(image, sides)

    if plan.crop:
        image = resized(cut(image, *plan.crop.box(*image.shape[1:])), data.size)
    else:
        size, box = centre_crop(*image.shape[1:], data)
        image = cut(resized(image, size[::-1]), *box)
    image = image.flip([axis for axis, wanted in ((1, plan.vflip), (2, plan.flip)) if wanted])
    (x, y), (height, width) = plan.shift, data.size
    return cut(image, x, y, x + width, y + height)


@pytest.mark.parametrize("seed", range(40))
def test_any_plan_gives_what_torch_does(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 8))
    values = rng.integers(-3000, 9000, (count, *rng.integers(5, 60, 2))).astype(np.int16)
    data = bands(
        count,
        mean=tuple(rng.uniform(0, 4000, count)),
        std=tuple(rng.uniform(1000, 4000, count)),
        image_size=tuple(rng.integers(8, 40, 2).tolist()),
        crop_pct=rng.choice([1, 0.875, 0.6]),
        crop_mode=["center", "squash", "border"][seed % 3],
        interpolation=rng.choice(["bicubic", "bilinear"]),
        band_axis="first",
    )
    augment = AugmentSettings(
        crop=bool(seed % 2), padding=3 * (seed % 5 == 0), vflip=0.5, rot90=0.8, rand_ops=0
    )
    for plan in draw_plans(augment, seed, 0, np.arange(4)):
        wanted = by_torch(values, plan, data)
        np.testing.assert_allclose(prepared(npy(values), data, plan), wanted, atol=2e-4)


def test_turns_are_even_and_change_no_other_draw():
    keys = np.arange(4000)
    plain, turned = (draw_plans(AugmentSettings(rot90=p), 3, 1, keys) for p in (0, 0.8))
    assert plain == [plan._replace(turns=0) for plan in turned]
    shares = np.bincount([plan.turns for plan in turned]) / len(keys)
    np.testing.assert_allclose(shares, [0.4, 0.2, 0.2, 0.2], atol=0.025)


@each_loader
def test_rgb_is_turned_too(tmp_path, loader):
    picture = photo(0, 32, 32)
    write(
        tmp_path,
        {f"{s}/{n % 2}/{n}.jpg": jpeg(0, 32, 32) for s in ("train", "val") for n in range(16)},
    )
    data = settings(tmp_path, loader=loader, crop_pct=1.0, copies="keep", **RAW)
    augment = AugmentSettings(crop=False, flip=0, rot90=1, rand_ops=0, erase=0)
    images = train_batches(data, 1, batch_size=16, augment=augment, mixup=NO_MIXUP)[0][0]
    every = np.array([first(np.rot90(np.asarray(picture), turns)) for turns in range(4)])
    gaps = np.abs(images.numpy()[:, None] - every).mean((2, 3, 4))
    assert gaps.min(1).max() < 8
    assert set(gaps.argmin(1)) == {0, 1, 2, 3}


def levels(count):
    """Each image is flat, with its number times 1, 2, 3, 4 and 5 in its bands."""
    images = [np.full((12, 12, 5), n + 1, np.int16) * np.arange(1, 6) for n in range(count)]
    items = [(image, n) for n, image in enumerate(images)]
    data = bands(5, image_size=16, copies="keep")
    return data, open_dataset(data, seed=0, train_data=items, val_data=items)


def test_all_bands_are_mixed_as_their_targets_are_and_erased_in_one_box():
    data, dataset = levels(8)
    options = {"dataset": dataset, "batch_size": 8, "label_smoothing": 0}
    images, targets = train_batches(
        data, 6, augment=AugmentSettings(rand_ops=0, erase=0), **options
    )
    wanted = (targets @ torch.arange(1.0, 9).double())[..., None] * torch.arange(1, 6)
    torch.testing.assert_close(images.mean((3, 4)), wanted, atol=1e-4, rtol=0)

    augment = AugmentSettings(rand_ops=0, erase=1)
    images, targets = train_batches(data, 1, augment=augment, mixup=NO_MIXUP, **options)
    flat = (targets[0].argmax(1) + 1)[:, None] * torch.arange(1, 6)
    erased = (images[0] - flat[..., None, None]).abs() > 1e-4
    assert erased.any((2, 3)).all()
    assert (erased == erased[:, :1]).all()


def test_a_transform_gets_the_chosen_bands_once_with_nan_for_no_data():
    data = bands(2, bands=(3, 1), nodata=-1, copies="keep")
    items = [(np.where(HOLE, -1, DEEP), n % 2) for n in range(4)]
    options = {"dataset": open_dataset(data, seed=0, train_data=items, val_data=items)}
    options |= {"augment": AugmentSettings(crop=False, flip=0, rand_ops=0, erase=0)}
    wanted = first(np.where(HOLE, 0, -DEEP))[[2, 0]]
    for change in (np.negative, lambda image: torch.from_numpy(-image).permute(2, 0, 1)):
        images, _ = train_batches(data, 1, transform=lambda i, _, f=change: f(i), **options)
        np.testing.assert_allclose(images[0, 0], wanted, atol=1e-9)
    with pytest.raises(UserError, match=r"must return an array \[height, width, 2\]"):
        train_batches(data, 1, transform=lambda image, rng: image[..., :1], **options)


@pytest.mark.parametrize(
    ("keys", "augment", "remedy"),
    [
        ({}, {}, "augment.rand_ops=0"),
        ({}, {"rand_ops": 0, "color_jitter": 0.4}, "augment.color_jitter=0"),
        ({"loader": "dali"}, {"rand_ops": 0}, "data.loader=torch"),
        ({"bit_depth": 12}, {"rand_ops": 0}, "data.bit_depth=null"),
        ({"read_as": "rgb"}, {}, "data.read_as=bands"),
    ],
)
def test_what_needs_rgb_is_refused(keys, augment, remedy):
    data, dataset = levels(4)
    with pytest.raises(UserError, match=f"[Ss]et {remedy}[,.]"):
        train_batches(
            data.model_copy(update=keys), 1, dataset=dataset, augment=AugmentSettings(**augment)
        )


FOUR = tiff(BYTES[..., :4], photometric="rgb", extrasamples=["unspecified"])
CUT_OUT = png(np.dstack([BYTES[..., :3], 255 * HOLE[..., 0].astype(np.uint8)]))


@pytest.mark.parametrize(
    ("contents", "keys", "wanted"),
    [
        ([jpeg(0), png(BYTES[..., 0]), CUT_OUT, npy(BYTES[..., :3])], {}, "rgb"),
        ([jpeg(0), jpeg(1), png(UNSIGNED[..., :3])], {}, "rgb"),
        ([png(UNSIGNED[..., :3])], {}, "bands"),
        ([png(UNSIGNED[..., 0])], {"bit_depth": 15}, "rgb"),
        ([FOUR, png(BYTES[..., :4])], {}, "bands"),
        ([FOUR], {"bands": (1, 2, 3)}, "rgb"),
        ([FOUR], {"alpha": True}, "rgb"),
        ([planar(DEEP)], {"bands": (4, 3, 2)}, "bands"),
        ([planar(DEEP)], {"bands": (4, 3, 2), "value_range": (0, 3000)}, "rgb"),
        ([planar(DEEP)], {"value_range": (0, 3000)}, "bands"),
        ([b"", b"", planar(DEEP)], {}, "bands"),
    ],
)
def test_auto_takes_bands_where_a_picture_would_lose_something(tmp_path, contents, keys, wanted):
    assert with_reading(files(tmp_path, *contents), settings(**keys)).read_as == wanted


@pytest.mark.parametrize(
    ("odd", "message"),
    [(DEEP[..., :12], "12 integer bands, but .* 13"), (FLOATS, "13 float bands, but .* integer")],
)
def test_a_file_that_disagrees_is_named_in_the_sample_and_outside_it(tmp_path, odd, message):
    source = files(tmp_path, planar(DEEP), planar(odd), planar(DEEP))
    data = bands(13, value_type="integer")
    for read in (sampled_bands, evaluated, lambda *own: check_pixels([own[0]], own[1])):
        with pytest.raises(UserError, match=rf"01\.tif has {message}"):
            read(source, data)
    assert len(evaluated(source, bands(2, bands=(1, 2), value_type="any"))[0]) == 3


def test_the_moments_are_those_of_all_pixels_that_have_data():
    rng = np.random.default_rng(1)
    images = [1e4 + rng.normal(n, 0.01 + n, (9 + n, 30, 5)) for n in range(7)]
    for image in images:
        image[rng.random(image.shape) < 0.3], image[..., 4] = np.nan, 3
    every = np.concatenate([image.reshape(-1, 5) for image in images])
    kind, moments = sampled_bands(from_python(bands(5), *images), bands(5))
    assert kind == (5, "float")
    np.testing.assert_allclose(moments.keys()["mean"], np.nanmean(every, 0), atol=1e-5, rtol=0)
    np.testing.assert_allclose(moments.keys()["std"], [*np.nanstd(every, 0)[:4], 1], rtol=1e-5)
    assert moments.most.tolist() == np.nanmax(every, 0).tolist()


@pytest.mark.parametrize(
    ("mean", "std", "values"), [(0.485, 0.229, DEEP), (14000, 9000, FLOATS)], ids=["up", "down"]
)
def test_a_mean_in_other_units_is_refused_unless_it_is_vouched_for(mean, std, values):
    source = ArraySource("scans", np.stack([values] * 8), np.zeros(8, int))
    keys = {"mean": (mean,) * 13, "std": (std,) * 13}
    with pytest.raises(UserError, match=r"other units than scans/0.*data\.value_type=any"):
        check_pixels([source], bands(13, **keys))
    check_pixels([source], bands(13, value_type="any", **keys))


NAMES = [f"{split}/{name}/{n}" for split in ("train", "val") for name in "ab" for n in range(3)]
ARRAYS = {f"{name}.npy": npy(DEEP + n) for n, name in enumerate(NAMES)}


@pytest.mark.parametrize("line", [None, "{0}.npy,{1}", "{0},{1}", "{0}.npy {1}"])
def test_npy_files_are_a_dataset_in_folders_or_by_a_list(tmp_path, line):
    if line:
        arrays = {f"chips/{n}.npy": content for n, content in enumerate(ARRAYS.values())}
        rows = [line.format(f"chips/{n}", name.split("/")[1]) for n, name in enumerate(NAMES)]
        write(tmp_path, arrays | {"train.txt": "\n".join(rows[:6]), "val.txt": "\n".join(rows[6:])})
    dataset = opened(tmp_path if line else write(tmp_path, ARRAYS))
    assert (dataset.classes, len(dataset.train), len(dataset.val)) == (("a", "b"), 6, 6)
    assert dataset.val.read(0) == npy(DEEP + 6)


def test_npy_files_beside_pictures_are_no_images_even_if_those_are_refused(tmp_path):
    write(tmp_path, ARRAYS | {f"{name}.jpg": jpeg(n) for n, name in enumerate(NAMES)})
    assert [re.sub(r".*\.", "", opened(tmp_path).train.name(n)) for n in range(6)] == ["jpg"] * 6
    assert len(opened(tmp_path).train) == 6
    with pytest.raises(UserError, match=r"labels\.npy"):
        opened(write(tmp_path, {"labels.npy": npy(np.arange(12))}))


def test_without_labels_an_item_may_be_an_image_alone():
    items = [DEEP, (DEEP + 1,), (DEEP + 2, {"any": "label"})]
    source = open_dataset(bands(13), seed=0, target=NoLabels(), train=False, val_data=items).val
    assert (evaluated(source, bands(13))[0][:, 0, 0, 0] - DEEP[0, 0, 0]).tolist() == [0, 1, 2]


def test_a_deep_ppm_is_not_cut_to_eight_bits():
    data = DataSettings(read_as="bands")
    assert len(decode_bands(b"P6 2 2 255\n" + bytes(12), data).planes) == 3
    with pytest.raises(AmbiguousImage, match="cut to 8 bits"):
        decode_bands(b"P6 2 2 4095\n" + bytes(24), data)
