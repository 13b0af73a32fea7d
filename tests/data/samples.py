"""Pictures, datasets and feeds for the tests of this package."""

import io
import os
import re
import shlex
import struct
import tarfile
import zlib
from contextlib import closing
from importlib.util import find_spec
from itertools import islice

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from swinmesh.data.batches import EvalFeed, TrainFeed
from swinmesh.data.dataset import open_dataset
from swinmesh.data.settings import AugmentSettings, DataSettings, MixupSettings
from swinmesh.runtime.errors import UserError

CPU = torch.device("cpu")
has_dali = find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None
needs_dali = pytest.mark.skipif(not has_dali, reason="needs DALI")
LOADERS = ["torch", pytest.param("dali", marks=needs_dali)]
each_loader = pytest.mark.parametrize("loader", LOADERS)
RAW = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}
"""With these, a feed's images are the pixel values themselves."""


def photo(seed, width=60, height=48):
    """Like a photograph: large shapes, some texture, and neither pure black nor pure white."""
    rng = np.random.default_rng(seed)

    def layer(cells):
        coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), dtype=np.uint8))
        return np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))

    mixed = 12 + 0.75 * layer(4) + 0.15 * layer(max(2, min(width, height) // 4))
    return Image.fromarray(mixed.astype(np.uint8))


def encode(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def jpeg(seed, *size):
    return encode(photo(seed, *size), quality=92)


def tiff(*pages, **options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file, byteorder=options.pop("byteorder", None)) as writer:
        for page in pages:
            writer.write(page, **{"photometric": "minisblack", "metadata": None} | options)
    return file.getvalue()


def png(values, bits=None):
    content = bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))
    if bits is None:
        return content
    body = b"sBIT" + bytes([bits] * np.atleast_3d(values).shape[2])
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return content[:33] + chunk + content[33:]


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def tar(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def class_folders(train=4, val=2, classes=("ant", "bee", "cow")):
    names = [
        f"{split}/{name}/{name}{n}.jpg"
        for split, count in (("train", train), ("val", val))
        for name in classes
        for n in range(count)
    ]
    return {name: jpeg(seed, 40 + seed % 30, 64 - seed % 20) for seed, name in enumerate(names)}


def settings(root=None, **keys):
    where = {} if root is None else {"kind": "folder", "root": os.fspath(root)}
    return DataSettings(**{"image_size": 32, "workers": 0} | where | keys)


def opened(root, seed=0, train=True, classes=None, hold_out=True, **keys):
    return open_dataset(
        settings(root, **keys), seed=seed, train=train, classes=classes, hold_out=hold_out
    )


def described(root, **keys):
    """With the test split, as check-data opens it. Here `train` is the key."""
    return open_dataset(settings(root, **keys), seed=0, test=True)


def pasted(text, **options):
    """The dataset that the keys at the end of a message give."""
    words = shlex.split(
        text[re.search(r"data=\w+ data\.root=|data=\w+ 'data", text).start() :].splitlines()[0]
    )
    keys = dict(word.removeprefix("data.").split("=", 1) for word in words)
    return open_dataset(settings(kind=keys.pop("data"), **keys), seed=0, **options)


def refusal(root, **keys):
    """The message with which a dataset is refused."""
    with pytest.raises(UserError) as caught:
        described(root, **keys)
    return str(caught.value)


def advised(message, **options):
    """The dataset of each line of keys in a refusal."""
    return [pasted(line, **options) for line in message.splitlines()[1:] if "data.root=" in line]


def contents(dataset, split):
    """Each sample's bytes and the name of its class, in order."""
    source = getattr(dataset, split)
    return [(source.read(n), dataset.classes[source.labels[n]]) for n in range(len(source))]


def train_feed(data, batch_size=4, share=None, dataset=None, augment=None, mixup=None, **options):
    defaults = {"seed": 0, "label_smoothing": 0.1, "device": CPU, "dtype": torch.float64}
    feed = TrainFeed(
        dataset or open_dataset(data, seed=0),
        data,
        augment or AugmentSettings(),
        mixup or MixupSettings(),
        batch_size=batch_size,
        share=share or range(batch_size),
        **defaults | options,
    )
    return closing(feed)


def train_batches(data, steps, start=0, **options):
    """Images [steps, n, 3, height, width] and targets [steps, n, classes]."""
    with train_feed(data, **options) as feed:
        return tuple(map(torch.stack, zip(*islice(feed.batches(start), steps), strict=True)))


def eval_feed(source, data, batch_size=8, indices=None, device=CPU):
    indices = range(len(source)) if indices is None else indices
    options = {"batch_size": batch_size, "device": device, "dtype": torch.float32}
    return closing(EvalFeed(source, data, indices=indices, **options))


def evaluated(source, data, **options):
    """All images, and the names of the files that were left out."""
    with eval_feed(source, data, **options) as feed:
        batches = list(feed)
    return torch.cat([b.images for b in batches]), [name for b in batches for name in b.skipped]
