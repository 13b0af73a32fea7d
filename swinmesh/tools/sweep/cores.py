"""Dividing the CPU cores among trials. Only Linux lets a process be confined to some."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

_SYSFS = Path("/sys/devices/system/cpu")


def divide(count: int) -> list[list[int]]:
    """This process's cores in `count` even shares, which overlap only if there are too few."""
    cores = sorted(os.sched_getaffinity(0), key=_place) if sys.platform == "linux" else []
    starts = [len(cores) * index // count for index in range(count)]
    return [cores[start : max(end, start + 1)] for start, end in pairwise([*starts, len(cores)])]


def _place(core: int) -> list[int]:
    """Sorts by socket and physical core. Linux often numbers a core's hyperthreads far apart."""
    files = (_SYSFS / f"cpu{core}/topology/{name}" for name in ("physical_package_id", "core_id"))
    return [*(int(file.read_text()) for file in files if file.exists()), core]


@contextmanager
def confined_to(cores: set[int]) -> Iterator[None]:
    """Processes that this thread starts meanwhile run on `cores`, as do their children."""
    if sys.platform != "linux":
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
