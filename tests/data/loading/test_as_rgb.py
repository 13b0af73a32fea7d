"""RGB from files with more bits, more bands, or a band that may be transparency."""

import io
import json
import re

import numpy as np
import pytest
import tifffile
from PIL import Image

from swinmesh.data.dataset import image_files, open_dataset
from swinmesh.data.decoding.decode import BadImage, as_picture
from swinmesh.data.loading.pixel_checks import Auditor, check_pixels
from swinmesh.runtime.errors import InputFailed, UserError
from tests.data.samples import RAW, each_loader, encode, evaluated, jpeg, png, settings, tiff, write

RAMP = np.linspace(0, 1, 24 * 32).reshape(24, 32)
COLOURS = np.dstack([RAMP, RAMP[::-1], 1 - RAMP])
RGB = np.rint(255 * COLOURS).astype(np.uint8)
INFRARED = np.rint(20 + 200 * RAMP[:, ::-1]).astype(np.uint8)
RGBN = np.dstack([RGB, INFRARED])
MANY = np.random.default_rng(0).integers(0, 256, (24, 32, 13), dtype=np.uint8)
PLANES = MANY.transpose(2, 0, 1)


def scaled(values, top, dtype="uint16"):
    return np.rint(values * top).astype(dtype)


def packed_tiff(values):
    """12 bits to a sample, which older releases of tifffile cannot write."""
    bits = values[..., None] >> np.arange(11, -1, -1) & 1
    file = io.BytesIO(tiff(np.packbits(bits.reshape(len(values), -1), axis=1)))
    with tifffile.TiffFile(file) as opened:
        opened.pages[0].tags["ImageWidth"].overwrite(values.shape[1])
        opened.pages[0].tags["BitsPerSample"].overwrite(12)
    return file.getvalue()


def pixels(content, **keys):
    return np.asarray(as_picture(content, settings(**keys)))


def assert_shows(found, wanted, within=0):
    assert np.abs(found - np.atleast_3d(wanted).astype(float)).max() <= within


def advised(function, *arguments):
    """The keys of each reading that a refusal prints."""
    with pytest.raises(UserError) as refusal:
        function(*arguments)
    found = re.findall(r"data\.(\w+)=(\[.*?\]|\w+)", str(refusal.value))
    return [{key: json.loads(value)} for key, value in found]


def on_white(values):
    white = Image.new("RGBA", values.shape[1::-1], "white")
    return np.asarray(Image.alpha_composite(white, Image.fromarray(values)))[..., :3]


def folder(root, *contents):
    return image_files(write(root, {f"{n:02}.png": content for n, content in enumerate(contents)}))


def from_python(images, **keys):
    items = [(image, n % 2) for n, image in enumerate(images)]
    return open_dataset(settings(read_as="rgb", **keys), seed=0, train=False, val_data=items).val


MANY_BANDS = {
    "interleaved": tiff(MANY, planarconfig="contig"),
    "planar": tiff(PLANES, planarconfig="separate"),
    "LZW tiles": tiff(MANY, planarconfig="contig", compression="lzw", tile=(16, 16)),
    "16 bits": tiff(257 * PLANES.astype("u2"), planarconfig="separate", byteorder=">"),
    "floats": tiff(MANY / 255, planarconfig="contig"),
    "pages": tiff(*PLANES),
    "RGB pages": tiff(MANY[..., :3], MANY[..., 3:6], photometric="rgb"),
    "RGB and more": tiff(MANY, photometric="rgb", planarconfig="contig", extrasamples=[0] * 10),
    "volume": tiff(PLANES, volumetric=True, tile=(16, 16)),
}


@pytest.mark.parametrize("content", MANY_BANDS.values(), ids=MANY_BANDS)
def test_many_bands_are_refused_until_some_are_chosen(content):
    three, one = advised(pixels, content)
    assert_shows(pixels(content, **three), MANY[..., :3])
    assert_shows(pixels(content, **one), MANY[..., 0])
    assert_shows(pixels(content, bands=(6, 2, 4)), MANY[..., [5, 1, 3]])
    with pytest.raises(UserError, match="no band 14"):
        pixels(content, bands=(14,))


def test_a_thumbnail_or_a_mask_is_no_band():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB[::4, ::4], subfiletype=1)
        writer.write(RGB)
        writer.write(RAMP > 0.5, subfiletype=4, photometric="mask")
        writer.write(RGB[::2, ::2])
    assert_shows(pixels(file.getvalue()), RGB)


@pytest.mark.parametrize("turn", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_plain_one(turn):
    options = {"photometric": "rgb", "extratags": [(274, "H", 1, turn)]}
    upright = np.asarray(Image.open(io.BytesIO(tiff(RGB, **options))))
    assert_shows(pixels(tiff(257 * RGB.astype("u2"), **options), exif=True), upright)


@pytest.mark.parametrize("name", ["interleaved", "LZW tiles", "16 bits"])
def test_a_truncated_tiff_is_damaged(name):
    with pytest.raises(BadImage):
        pixels(MANY_BANDS[name][:5000], bands=(11, 12, 13))


FOURTH_BAND = {
    "unspecified": tiff(RGBN, photometric="rgb", extrasamples=["unspecified"]),
    "marked": tiff(RGBN, photometric="rgb", extrasamples=["unassalpha"]),
    "PNG": png(RGBN),
    "16-bit PNG": png(257 * RGBN.astype("u2")),
}


@pytest.mark.parametrize("content", FOURTH_BAND.values(), ids=FOURTH_BAND)
def test_a_fourth_band_of_data_is_refused_with_both_readings(content):
    as_data, as_alpha = advised(pixels, content)
    assert_shows(pixels(content, **as_data), RGB)
    assert_shows(pixels(content, **as_alpha), on_white(RGBN))
    assert_shows(pixels(content, bands=(4, 1, 2)), RGBN[..., [3, 0, 1]])


def test_a_band_that_would_hide_the_picture_is_refused():
    content = png(np.dstack([RGB, 0 * INFRARED]))
    assert_shows(pixels(content, **advised(pixels, content)[0]), RGB)


@pytest.mark.parametrize("alpha", [255 * (RAMP > 0.5), 128 + 0 * RAMP, 250 + 5 * RAMP])
def test_a_mask_that_is_marked_as_one_is_transparency(alpha):
    values = np.dstack([RGB, alpha]).astype(np.uint8)
    assert_shows(pixels(png(values)), on_white(values))
    content = tiff(values, photometric="rgb", extrasamples=["assocalpha"])
    assert_shows(pixels(content), on_white(np.asarray(Image.open(io.BytesIO(content)))))


def test_an_arrays_fourth_band_is_refused_unless_it_is_opaque():
    with pytest.raises(UserError, match=r"^val_data\[0\] has a fourth band"):
        from_python([RGBN] * 2)
    as_data, as_alpha = advised(from_python, [RGBN] * 2)
    assert_shows(from_python([RGBN] * 2, **as_data).read(0), RGB)
    assert_shows(from_python([RGBN] * 2, **as_alpha).read(0), on_white(RGBN))
    assert_shows(from_python([np.dstack([RGB, 0 * INFRARED + 255])] * 2).read(0), RGB)


def test_a_tiff_that_a_dataset_opens_with_pillow_keeps_its_bands():
    def opened(**keys):
        return from_python([Image.open(io.BytesIO(FOURTH_BAND["unspecified"]))] * 2, **keys)

    assert advised(opened)[0] == {"bands": [1, 2, 3]}
    assert_shows(opened(bands=(4,)).read(0), INFRARED)


@each_loader
def test_bands_apply_to_ordinary_images_too(tmp_path, loader):
    source = folder(tmp_path, jpeg(0), encode(Image.fromarray(INFRARED)), png(scaled(RAMP, 65535)))
    plain, _ = evaluated(source, settings(loader="torch", **RAW))
    turned, _ = evaluated(source, settings(loader=loader, bands=(3, 1, 2), **RAW))
    assert (turned == plain[:, [2, 0, 1]]).all()
    with pytest.raises(UserError, match=r"data\.bands does not apply"):
        check_pixels([open_dataset(settings(), seed=0).val], settings(bands=(1,)))


SHALLOW = {
    "12 bits in 16": (png(scaled(RAMP, 4095)), 12),
    "8 bits in 16": (png(scaled(RAMP, 255)), 8),
    "8 bits in 32": (tiff(scaled(RAMP, 255, "int32")), 8),
    "20 bits in 32": (tiff(scaled(RAMP, 2**20 - 1, "int32")), 20),
    "8 bits in floats": (tiff(scaled(RAMP, 255, "float32")), 8),
    "colour, PNG": (png(scaled(COLOURS, 4095)), 12),
    "colour, TIFF": (tiff(scaled(COLOURS, 1023), photometric="rgb", compression="zlib"), 10),
}


@pytest.mark.parametrize("name", SHALLOW)
def test_an_unknown_depth_is_refused_with_keys_that_give_the_whole_range(tmp_path, name):
    content, bits = SHALLOW[name]
    sources = [folder(tmp_path, content)]
    by_range, by_depth, as_it_is = advised(check_pixels, sources, settings())
    assert by_depth == {"bit_depth": bits}
    for keys in (by_range, by_depth, as_it_is):
        check_pixels(sources, settings(**keys))
    for keys in (by_range, by_depth):
        assert_shows(pixels(content, **keys), 255 * (COLOURS if "colour" in name else RAMP), 1)


def test_the_depth_is_checked_in_a_datasets_pil_images():
    def check(**keys):
        scans = from_python([Image.fromarray(scaled(RAMP, 4095))] * 2, **keys)
        check_pixels([scans], settings(**keys))
        return scans.read(0)

    assert_shows(check(**advised(check)[1]), 255 * RAMP, 0.6)


def test_the_advice_suits_the_whole_sample_and_a_few_dark_images_are_only_noted(tmp_path):
    floats = folder(tmp_path / "a", *(tiff(top * RAMP) for top in (200, 1000)))
    assert {"bit_depth": 10} in advised(check_pixels, [floats], settings())
    scans = folder(tmp_path / "b", *(png(scaled(RAMP, top)) for top in (900, 40000, 65535)))
    check_pixels([scans], settings())
    findings = Auditor(scans, settings())(range(3))
    assert ["nearly black" in str(f.remarks) for f in findings] == [True, False, False]


STATED = {
    "packed TIFF": (packed_tiff(scaled(RAMP, 4095)), RAMP),
    "sBIT": (png(scaled(RAMP, 4095), bits=12), RAMP),
    "sBIT, colour": (png(scaled(COLOURS, 1023), bits=10), COLOURS),
    "sBIT, shifted and dark": (png(scaled(RAMP, 200) << 4, bits=12), RAMP * 200 / 4095),
    "sBIT, stretched": (png(scaled(scaled(RAMP, 200), 65535 / 4095), bits=12), RAMP * 200 / 4095),
}


@pytest.mark.parametrize(("content", "wanted"), STATED.values(), ids=STATED)
def test_a_stated_depth_is_used(content, wanted):
    assert_shows(pixels(content), 255 * wanted, 0.7)


@pytest.mark.parametrize("keys", [{}, {"value_range": (0, 65535)}])
def test_16_bit_colour_is_pillows(keys):
    values = scaled(COLOURS, 65535)
    for content in (png(values), tiff(values, photometric="rgb")):
        assert_shows(pixels(content, **keys), np.asarray(Image.open(io.BytesIO(content))))


def test_negative_values_are_refused_and_a_missing_one_is_black():
    values = np.where(RAMP == 1, np.nan, 1400 * RAMP - 1000)
    whole, clipped = advised(pixels, tiff(values))
    assert_shows(pixels(tiff(values), **whole), 255 * RAMP * (RAMP < 1), 1)
    assert_shows(pixels(tiff(values), **clipped), 255 * np.nan_to_num(values).clip(0, 1), 0.5)


@each_loader
@pytest.mark.parametrize("odd", [MANY_BANDS["planar"], png(RGBN), tiff(2 * RAMP)], ids="abc")
def test_a_file_outside_the_sample_is_refused_when_it_is_decoded(tmp_path, loader, odd):
    source = folder(tmp_path, png(RGB), odd, *[png(RGB)] * 32)
    check_pixels([source], data := settings(loader=loader))
    for read in (lambda: evaluated(source, data), lambda: Auditor(source, data)(range(2))):
        with pytest.raises(InputFailed, match=r"01\.png has .*data\.\w+="):
            read()


@pytest.mark.parametrize(
    "keys", [{"bands": (0, 1, 2)}, {"bands": ()}, {"value_range": (4, 4)}], ids=str
)
def test_impossible_keys_are_named(keys):
    with pytest.raises(ValueError, match=f"data.{next(iter(keys))} "):
        settings(**keys)
