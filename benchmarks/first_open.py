"""The time to open a list of files for the first time, with the check for copies, and again.

    python benchmarks/first_open.py FOLDER 1000000

The files are generated in FOLDER unless they are there. They are small and share a few hundred
sizes, which is the worst case: sizes tell none apart, so the check opens every one.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from swinmesh.data.dataset import open_dataset
from swinmesh.data.settings import DataSettings

CLASSES = 1000


def generate(root: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for label in range(CLASSES):
        (root / "images" / f"class{label}").mkdir(parents=True)
    rows = []
    for number in range(count):
        label = f"class{number % CLASSES}"
        (root / (path := f"images/{label}/{number}.jpg")).write_bytes(
            random.bytes(700 + number % 499)
        )
        rows.append(f"{path},{label}\n")
    last = count // 20
    lists = {"one/labels.csv": rows, "two/train.csv": rows[:-last], "two/val.csv": rows[-last:]}
    for name, lines in lists.items():
        if not (folder := (root / name).parent).exists():
            folder.mkdir()
            (folder / "images").symlink_to("../images")
        (root / name).write_text("path,label\n" + "".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        generate(arguments.folder, arguments.count)
    for title, name in {"One list": "one", "Two lists": "two", "Class folders": "images"}.items():
        data, seconds = DataSettings(kind="folder", root=str(arguments.folder / name)), []
        with tempfile.TemporaryDirectory() as os.environ["SWINMESH_CACHE"]:
            for _ in range(2):
                start = time.perf_counter()
                open_dataset(data, seed=0)
                seconds.append(time.perf_counter() - start)
        print("{}: {:.1f} s at first, then {:.2f} s".format(title, *seconds), flush=True)


if __name__ == "__main__":
    main()
