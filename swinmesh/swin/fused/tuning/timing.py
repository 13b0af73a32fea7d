"""The time that a GPU takes for some work, in as few calls as give a steady figure."""

import time
from collections.abc import Callable
from itertools import pairwise

import torch

FEWEST_CALLS, MOST_CALLS, ENOUGH_SECONDS = 2, 4, 0.02
CYCLES_A_SECOND = 2e9


def best_time(work: Callable[[], object], device: torch.device) -> float:
    """The device's time for one call, without the host's, which CUDA graphs remove too."""
    if device.type != "cuda":
        return 0.0  # Under Triton's interpreter, the first picks that are right will do.
    work()  # It loads the kernels.
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    host = time.perf_counter() - start
    torch.cuda.synchronize()
    calls = int(ENOUGH_SECONDS / (time.perf_counter() - start))
    calls = min(max(calls, FEWEST_CALLS), MOST_CALLS)
    # The device spins until the calls are all queued, and then never waits for the host.
    torch.cuda._sleep(int(1.25 * calls * host * CYCLES_A_SECOND))
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
    marks[0].record()
    for mark in marks[1:]:
        work()
        mark.record()
    marks[-1].synchronize()
    return min(before.elapsed_time(after) for before, after in pairwise(marks)) / 1000
