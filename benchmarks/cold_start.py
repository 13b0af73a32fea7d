"""How long `model.kernels=auto` takes with empty caches, on the null GPU. Use an idle machine.

    python -m benchmarks.cold_start --model tiny --batch 128 --cores 8 16 32

Kernels take no time there. A card adds its own time for the timings and checks, and makes one more
check for each option that is faster than the one before.
"""

import argparse
import heapq
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks import nullgpu
from swinmesh import create_model
from swinmesh.runtime import ranks
from swinmesh.swin.passes import prepare


class Start(NamedTuple):
    wall: float
    parts: dict[str, float]
    """The seconds in some of the functions."""
    calls: dict[str, int]
    builds: list[tuple[str, float]]
    """Each build's kernel and CPU seconds, in the order in which the workers take them."""
    worker_start: float


def _cpu_seconds() -> float:
    """With those of ptxas."""
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime


def _start(name: str, batch: int, folder: Path, one_by_one: bool) -> Start:
    """`one_by_one` builds in this process instead of the workers, and times each build."""
    os.environ.update(SWINMESH_CACHE=str(folder), TRITON_CACHE_DIR=str(folder / "triton"))
    from swinmesh.swin.fused.tuning import building, trial, workers

    model = create_model(name).cuda()
    images = torch.zeros(batch, *model.resolution.shape, device="cuda")
    parts: dict[str, float] = {}
    calls: dict[str, int] = {}
    builds: list[tuple[str, float]] = []
    batches: list[Any] = []

    def timed(owner: Any, attribute: str, label: str) -> None:
        function = getattr(owner, attribute)

        def call(*args: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args)
            finally:
                parts[label] = parts.get(label, 0) + time.perf_counter() - start
                calls[label] = calls.get(label, 0) + 1

        patch.object(owner, attribute, call).start()

    def each(todo: list[Any], count: int, report: Callable[[], object]) -> None:
        batches.append(todo)
        for build in todo:
            start = _cpu_seconds()
            workers._build_each([build])
            builds.append((build.source.name, _cpu_seconds() - start))

    in_workers = workers._in_workers
    if one_by_one:
        patch.object(workers, "_in_workers", each).start()
        patch.object(ranks, "cores", lambda: [0, 1]).start()
    timed(building, "needed", "dry runs")
    timed(workers, "_in_workers", "workers")
    timed(trial.Trial, "seconds", "timings")
    timed(trial.Trial, "gap", "checks")
    start = time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        prepare(model, images, None)
    wall, start = time.perf_counter() - start, time.perf_counter()
    if batches:
        # All is built, so the worker only starts, and finds one kernel in Triton's cache.
        (workers.notes() / batches[0][0].name).unlink()
        in_workers(batches[0], 1, str)
    return Start(wall, parts, calls, builds, time.perf_counter() - start)


def _on_cores(seconds: list[float], cores: int) -> float:
    """Each worker takes the next build when it is free."""
    ends = [0.0] * cores
    for one in seconds:
        heapq.heapreplace(ends, ends[0] + one)
    return max(ends)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="tiny")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--cores", type=int, nargs="+", default=[4, 8, 16, 32])
    parser.add_argument("--list", action="store_true", help="print every build's seconds")
    asked = parser.parse_args()

    def run(folder: Path, one_by_one: bool = False) -> Start:
        options = nullgpu.Options(zero_reads=True)
        return nullgpu.call(_start, asked.model, asked.batch, folder, one_by_one, options=options)

    with tempfile.TemporaryDirectory() as root:
        cold, warm, serial = run(Path(root, "a")), run(Path(root, "a")), run(Path(root, "b"), True)
    seconds = [one for _, one in serial.builds]
    for name, one in serial.builds if asked.list else ():
        print(f"{one:6.2f} s  {name}")
    rest = cold.wall - cold.parts.get("workers", 0)
    print(f"Measured on {len(ranks.cores())} cores: cold {cold.wall:.1f} s, warm {warm.wall:.2f} s")
    print(f"{len(seconds)} builds: {sum(seconds):.0f} CPU-s, the longest {max(seconds):.1f} s")
    print(f"Serial: {serial.worker_start:.1f} s to start the workers, and {rest:.1f} s, of which")
    for label in ("dry runs", "timings", "checks"):
        print(f"  {cold.parts[label]:.1f} s in {cold.calls[label]} {label}")
    for cores in asked.cores:
        total = rest + serial.worker_start + _on_cores(seconds, cores)
        print(f"Follows for {cores} cores: {total:.1f} s")


if __name__ == "__main__":
    # The null GPU's process imports `_start` by its module's name.
    from benchmarks import cold_start

    cold_start.main()
