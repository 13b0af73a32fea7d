"""The cost of loading a many-band TIFF, beside tifffile's read of it and one resize.

python -m benchmarks.band_speed [FILE.tif]

Without a file, it generates 13 int16 bands of 512 x 512 px. Times are CPU time on one core.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from swinmesh.data.batches import EvalFeed
from swinmesh.data.dataset import image_files
from swinmesh.data.loading.pixel_checks import sampled_bands
from swinmesh.data.settings import DataSettings

SIZE, BATCH, ROUNDS = 224, 8, 15
STORAGE = {
    "planar, deflate": {"planarconfig": "separate", "compression": "zlib"},
    "planar, uncompressed": {"planarconfig": "separate"},
    "interleaved, LZW": {"planarconfig": "contig", "compression": "lzw", "predictor": True},
    "interleaved, uncompressed": {"planarconfig": "contig"},
}


def planes_of(path: Path) -> np.ndarray:
    with tifffile.TiffFile(path) as file:
        values = file.asarray(maxworkers=1)
        return values.transpose(2, 0, 1) if file.pages.first.axes == "YXS" else values


def with_pillow(paths: list[Path]) -> None:
    for path in paths:
        planes = (Image.fromarray(plane.astype(np.float32)) for plane in planes_of(path))
        np.stack([plane.resize((SIZE, SIZE), Image.Resampling.BICUBIC) for plane in planes])


def with_torch(paths: list[Path]) -> None:
    for path in paths:
        values = torch.from_numpy(planes_of(path)).float()[None]
        torch.nn.functional.interpolate(values, SIZE, mode="bicubic", antialias=True)


def compare(title: str, content: bytes, folder: Path, stack: ExitStack) -> None:
    """Ours resizes the whole image too, and also normalises it and puts it in a batch."""
    folder.mkdir()
    paths = [folder / f"{n}.tif" for n in range(BATCH)]
    for path in paths:
        path.write_bytes(content)
    source = image_files(folder)
    data = DataSettings(read_as="bands", image_size=SIZE, crop_pct=1.0, workers=0)
    data = data.model_copy(update=sampled_bands(source, data)[1].keys())
    options = {"batch_size": BATCH, "device": torch.device("cpu"), "dtype": torch.float32}
    feed = stack.enter_context(closing(EvalFeed(source, data, indices=range(BATCH), **options)))
    contenders: list[Callable[[], object]] = [partial(list, feed)]
    contenders += partial(with_pillow, paths), partial(with_torch, paths)
    times = np.empty((ROUNDS + 1, len(contenders)))
    for turn, contender in np.ndindex(times.shape):
        start = time.process_time()
        contenders[contender]()
        times[turn, contender] = 1000 * (time.process_time() - start) / BATCH
    ours, pillow, tensors = np.median(times[1:], axis=0)
    _, to_pillow, to_torch = np.median(times[1:, :1] / times[1:], axis=0)
    print(
        f"{title:<30}{ours:>9.1f}{pillow:>9.1f}{tensors:>9.1f}{to_pillow:>12.2f}{to_torch:>12.2f}"
    )


def main() -> None:
    torch.set_num_threads(1)
    print(f"{'ms an image':<30}{'ours':>9}{'Pillow':>9}{'torch':>9}{'x Pillow':>12}{'x torch':>12}")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if sys.argv[1:]:
            planes = planes_of(Path(sys.argv[1]))
            compare("as given", Path(sys.argv[1]).read_bytes(), home / "given", stack)
        else:
            noise = np.random.default_rng(0).standard_normal((13, 512, 512))
            planes = (2000 + 4000 * gaussian_filter(noise, (0, 3, 3))).astype(np.int16)
        for title, options in STORAGE.items():
            values = planes.transpose(1, 2, 0) if options["planarconfig"] == "contig" else planes
            tifffile.imwrite(home / "draft.tif", values, photometric="minisblack", **options)
            compare(title, (home / "draft.tif").read_bytes(), home / title, stack)
        planes[:, :100] = 0
        options = STORAGE["planar, deflate"] | {"extratags": [(42113, "s", 0, "0")]}
        tifffile.imwrite(home / "draft.tif", planes, photometric="minisblack", **options)
        compare("planar, deflate, no-data", (home / "draft.tif").read_bytes(), home / "gaps", stack)


if __name__ == "__main__":
    main()
