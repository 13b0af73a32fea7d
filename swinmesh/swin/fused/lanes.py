"""Giving each of torch's CPU threads its own share of a batch.

When threads share each small operator, they synchronise after it and move its operands between
their caches. A lane is one thread that runs a whole branch on its own samples, which avoids both.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import TypeVar

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

Result = TypeVar("Result")

FEWEST_ROWS = 1024
"""The fewest rows for a lane. With fewer, its separate weight gradients cost more than it saves."""
MOST_IDLE = 0.1
"""The share of the threads' time that unequal lanes may leave unused."""


def count(samples: int, rows_in_sample: int) -> int:
    """One lane for each thread, or else one lane, whose operators share the threads."""
    threads = torch.get_num_threads()
    even = samples >= (1 - MOST_IDLE) * threads * -(-samples // threads)
    return threads if even and samples // threads * rows_in_sample >= FEWEST_ROWS else 1


def run(work: Callable[[int], Result], lanes: int) -> list[Result]:
    """`work(lane)` for each lane, without autograd."""
    # A profiler or a dispatch mode sees only the thread that started it.
    if lanes == 1 or is_in_torch_dispatch_mode() or torch.autograd._profiler_enabled():
        return [work(lane) for lane in range(lanes)]
    inference = torch.is_inference_mode_enabled()

    def in_thread(lane: int) -> Result:
        with torch.inference_mode(inference), torch.no_grad():
            return work(lane)

    futures = [_pool(lanes, os.getpid()).submit(in_thread, lane) for lane in range(lanes)]
    wait(futures)
    return [future.result() for future in futures]


@lru_cache(maxsize=1)
def _pool(lanes: int, process: int) -> ThreadPoolExecutor:
    """Threads whose operators start no threads of their own. A forked process needs new ones."""
    own, all_started = torch.get_num_threads(), threading.Barrier(lanes)

    def start(_: int) -> None:
        # torch sets a thread up on first use, which must not come after our setting.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    pool = ThreadPoolExecutor(lanes, "swinmesh-lane")
    list(pool.map(start, range(lanes)))
    torch.set_num_threads(own)  # The lanes' calls also changed the default for new threads.
    return pool
