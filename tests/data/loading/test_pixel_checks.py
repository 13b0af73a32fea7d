"""Files with more than 8 bits to a band, or with a fourth band."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import RAW, each_loader, encode, evaluated, opened, settings, write

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)
COLOURS = np.stack([RAMP, RAMP.T, 1 - RAMP], -1)


def grey(top, dtype, kind):
    return encode(Image.fromarray(np.rint(RAMP * top).astype(dtype)), kind)


def colour_png(top):
    """Pillow writes no 16-bit colour."""
    rows = b"".join(b"\0" + row.tobytes() for row in np.rint(COLOURS * top).astype(">u2"))
    header = struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def colour_tiff(top, order, compress):
    pixels = np.rint(COLOURS * top).astype(f"{order}u2").tobytes()
    pixels = zlib.compress(pixels) if compress else pixels
    tags = {
        256: 32,
        257: 32,
        258: 16,
        259: 8 if compress else 1,
        262: 2,
        273: 8,
        277: 3,
        278: 32,
        279: len(pixels),
    }
    entries = b"".join(
        struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items()
    )
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    return start + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def scans(root, content):
    return write(root, {f"val/{name}/1.png": content for name in "ab"})


SHALLOW = {
    "12 bits in 16": (grey(4095, "uint16", "PNG"), 12),
    "8 bits in 16": (grey(255, "uint16", "PNG"), 8),
    "8 bits in 32": (grey(255, "int32", "TIFF"), 8),
    "20 bits in 32": (grey(2**20 - 1, "int32", "TIFF"), 20),
    "12 bits in floats": (grey(4095, "float32", "TIFF"), 12),
    "colour, PNG": (colour_png(4095), 12),
    "colour, TIFF": (colour_tiff(4095, "<", False), 12),
    "colour, big-endian TIFF": (colour_tiff(1023, ">", False), 10),
    "colour, deflated TIFF": (colour_tiff(4095, ">", True), 12),
}


@each_loader
@pytest.mark.parametrize("name", SHALLOW)
def test_the_depth_that_the_warning_advises_gives_the_whole_range(tmp_path, caplog, name, loader):
    content, bits = SHALLOW[name]
    opened(root := scans(tmp_path, content), train=False)
    assert f"data.bit_depth={bits}." in caplog.text
    caplog.clear()
    source = opened(root, train=False, bit_depth=bits).val
    assert "Warning" not in caplog.text.title()
    images, _ = evaluated(source, settings(root, bit_depth=bits, loader=loader, crop_pct=1, **RAW))
    wanted = COLOURS if "colour" in name else RAMP[..., None]
    assert np.abs(images[0].permute(1, 2, 0).numpy() - 255 * wanted).max() < 0.7


@pytest.mark.parametrize(
    "content", [grey(65535, "uint16", "PNG"), grey(20, "uint8", "PNG"), colour_png(40000)]
)
def test_full_or_plain_images_get_no_warning(tmp_path, caplog, content):
    opened(scans(tmp_path, content), train=False)
    assert "Warning" not in caplog.text.title()


def test_float_images_with_two_white_levels_are_named(tmp_path, caplog):
    files = {f"val/{top}/1.tif": grey(top, "float32", "TIFF") for top in (1, 255)}
    opened(write(tmp_path, files), train=False)
    assert "1/1.tif have no value above 1" in caplog.text


def test_a_depth_that_is_too_small_is_named(tmp_path, caplog):
    opened(scans(tmp_path, grey(4095, "uint16", "PNG")), train=False, bit_depth=8)
    assert "outside 0 to 255 are clipped. Set data.bit_depth=12" in caplog.text


@pytest.mark.parametrize(
    ("band", "is_data"), [(20 + 200 * RAMP, True), (255 * (RAMP > 0.5), False)]
)
def test_a_fourth_band_that_is_no_mask_is_named(tmp_path, caplog, band, is_data):
    pixels = np.dstack([255 * COLOURS, band]).astype(np.uint8)
    opened(scans(tmp_path, encode(Image.fromarray(pixels), "TIFF")), train=False)
    assert ("is taken for alpha" in caplog.text) == is_data
