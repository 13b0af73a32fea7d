"""The back end in PyTorch operators, for the CPU and for fp64.

It runs a whole branch on a few samples at a time. The branch's wide tensors then stay in the
cache, and are small enough for the allocator to reuse instead of mapping them afresh.

When threads share each small operator, they synchronise after it and move its operands between
their caches. A lane is one thread that runs a whole branch on its own samples, which avoids both.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from swinmesh.swin.fused import product_choice
from swinmesh.swin.fused.blocked_branch import Branch, Sums, buffers
from swinmesh.swin.fused.interface import NEIGHBOURS, Gradients, Held, Job, Weights
from swinmesh.swin.fused.products import Routines

BLOCK_ROWS = 3200
BLOCK_BYTES = 2**24
"""The most rows in a block and bytes in its widest tensor, unless one sample has more."""
ROW_BYTES = 1536
"""Shorter rows count for less, or the lanes would mostly wait for Python's lock."""
FEWEST_ROWS = 1024
"""The fewest rows for a lane. With fewer, its separate weight gradients cost more than it saves."""
MOST_IDLE = 0.1
"""The share of the threads' time that unequal lanes may leave unused."""

_LIBRARIES, _SOFT_PAUSE = ctypes.CDLL(None), 1

Result = TypeVar("Result")


class _Rows(NamedTuple):
    """One block's place in a tensor of [samples, tokens, channels]."""

    samples: slice
    """Among the kept ones."""
    flat: Tensor | None
    """The index of each row among all tokens; None if the rows are `samples`, unpermuted."""
    scale: Tensor | None

    def read(self, stream: Tensor) -> Tensor:
        """[samples, tokens, channels]; a view if `flat` is None."""
        if self.flat is None:
            return stream[self.samples]
        rows = stream.flatten(0, 1).index_select(0, self.flat.flatten())
        return rows.view(*self.flat.shape, -1)

    def write(self, stream: Tensor, rows: Tensor) -> None:
        if self.flat is None:
            stream[self.samples] = rows
        else:
            stream.flatten(0, 1).index_copy_(
                0, self.flat.flatten(), rows.flatten(0, 1).to(stream.dtype)
            )

    def add(self, out: Tensor, base: Tensor, rows: Tensor, scale: Tensor | None) -> None:
        """Write `base + rows * scale` into `out`, from which `base` may have been read.

        In 16 bits, `index_add_` may rewrite all of `out`, and so undo what another lane wrote.
        """
        place = out[self.samples] if self.flat is None else None
        if scale is None:
            total = torch.add(base, rows, out=place)
        else:
            total = torch.addcmul(base, rows, scale, out=place)
        if place is None:
            self.write(out, total)


def _rows(job: Job, stream: Tensor, block: slice) -> _Rows:
    (batch, tokens, _), (samples, scale), flat = stream.shape, job.kept, None
    if job.order is not None or samples is not None:
        samples = torch.arange(batch, device=stream.device) if samples is None else samples
        order = torch.arange(tokens, device=stream.device) if job.order is None else job.order
        flat = torch.add(order, samples[block, None], alpha=tokens)
    return _Rows(block, flat, None if scale is None else scale[block, None, None])


def _rows_in_sample(job: Job, weights: Weights, stream: Tensor) -> int:
    tokens = stream.shape[1] if job.order is None else len(job.order)
    return tokens // NEIGHBOURS if weights.second is None else tokens


def _cut(job: Job, weights: Weights, x: Tensor) -> list[list[slice]]:
    """The kept samples, by lane and then by block. All lanes have as many blocks."""
    count = len(x if job.kept.samples is None else job.kept.samples)
    rows = _rows_in_sample(job, weights, x)
    if not x.is_cpu or type(x) is not Tensor:
        # A GPU is fastest on large operands, and fake tensors have no cache to stay in.
        return [[slice(0, count)]]
    ways = _count_lanes(count, rows)
    size = max(weights.first.shape) * job.dtype.itemsize
    # Lanes share the cache.
    most = min(BLOCK_ROWS * max(1, ROW_BYTES // size), BLOCK_BYTES // size) // min(ways, 2)
    blocks = min(count // ways, -(-count // (ways * max(1, most // rows))))
    return [_split(lane, blocks) for lane in _split(slice(0, count), ways)]


def _split(whole: slice, parts: int) -> list[slice]:
    edges = [whole.start + (whole.stop - whole.start) * i // parts for i in range(parts + 1)]
    return [slice(*pair) for pair in pairwise(edges)]


class Blocked:
    """With `timed`, it takes the product routines that are fastest on this CPU, and else `mm`."""

    name = "blocked"

    def __init__(self, *, timed: bool) -> None:
        self.timed = timed

    def _routines(self, job: Job, weights: Weights, x: Tensor, blocks: int) -> Routines:
        # A dispatch mode, such as a counter of FLOPs, knows only torch's own operators.
        if not x.is_cpu or type(x) is not Tensor or torch._C._len_torch_dispatch_stack():
            return Routines()
        purpose = "training" if job.recompute else "latency" if blocks == 1 else "inference"
        return product_choice.choose(job.dtype, min(weights.first.shape), purpose, self.timed)

    def forward(self, job: Job, weights: Weights, x: Tensor, out: Tensor) -> Held:
        cut = _cut(job, weights, x)
        length = _rows_in_sample(job, weights, x)
        held = [[buffers(job, weights, x, b.stop - b.start, length) for b in lane] for lane in cut]
        routines = self._routines(job, weights, x, sum(map(len, cut)))

        def run_lane(lane: int) -> None:
            branch = Branch(job, weights, routines)
            for block, own in zip(cut[lane], held[lane], strict=True):
                rows = _rows(job, x, block)
                inputs = rows.read(x)
                outputs = branch.forward(inputs, own)
                if job.adds:
                    rows.add(out, inputs, outputs.view_as(inputs), rows.scale)
                elif weights.second is not None:
                    rows.write(out, outputs.view_as(inputs))
                else:
                    out[block] = outputs.view(-1, *out.shape[1:])

        run_lanes(run_lane, len(cut))
        return list(chain(*held))

    def backward(
        self,
        job: Job,
        weights: Weights,
        held: Held,
        d_out: Tensor,
        d_x: Tensor | None,
        wanted: tuple[bool, ...],
    ) -> Gradients:
        source: Any = held
        stream = d_out if d_x is None else d_x
        # The blocks are those of forward, though the number of threads may have changed since.
        rows_in_sample = _rows_in_sample(job, weights, stream)
        edges = [0, *accumulate(len(normed) // rows_in_sample for normed, *_ in source)]
        blocks = [slice(*pair) for pair in pairwise(edges)]
        ways = min(len(blocks), _count_lanes(edges[-1], rows_in_sample))
        shares = _split(slice(0, len(blocks)), ways)
        routines = self._routines(job, weights, stream, len(blocks))

        def run_lane(lane: int) -> dict[str, Tensor]:
            branch = Branch(job, weights, routines)
            sums = Sums(wanted, branch.exact)
            for block, kept in zip(blocks[shares[lane]], source[shares[lane]], strict=True):
                rows = _rows(job, stream, block)
                taken = d_out[block] if weights.second is None else rows.read(d_out)
                d_rows = taken if rows.scale is None else taken * rows.scale
                d_in, factor = branch.backward(d_rows.flatten(0, 1), kept, sums, d_x is not None)
                if d_x is not None and job.adds:
                    factor = factor if factor is None else factor.view(*taken.shape[:2], 1)
                    rows.add(d_x, taken, d_in.view_as(taken), factor)
                elif d_x is not None:
                    d_in = d_in if factor is None else d_in.mul_(factor)
                    rows.write(d_x, d_in.view(len(taken), -1, d_x.shape[2]))
            branch.finish(sums)
            return sums.totals

        totals, *others = run_lanes(run_lane, ways)

        def add_up(lane: int) -> None:
            for other in others:
                for name, part in other.items():
                    totals[name].tensor_split(ways)[lane].add_(part.tensor_split(ways)[lane])

        if others:
            run_lanes(add_up, ways)
        return [totals[name].contiguous() if name in totals else None for name in Weights._fields]


def _count_lanes(samples: int, rows_in_sample: int) -> int:
    """One lane for each thread, or else one lane, whose operators share the threads."""
    threads = torch.get_num_threads()
    even = samples >= (1 - MOST_IDLE) * threads * -(-samples // threads)
    return threads if even and samples // threads * rows_in_sample >= FEWEST_ROWS else 1


def run_lanes(work: Callable[[int], Result], lanes: int) -> list[Result]:
    """`work(lane)` for each lane, without autograd."""
    # A profiler or a dispatch mode sees only the thread that started it.
    if lanes == 1 or torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled():
        return [work(lane) for lane in range(lanes)]
    _rest_openmp()
    inference = torch.is_inference_mode_enabled()

    def in_thread(lane: int) -> Result:
        with torch.inference_mode(inference), torch.no_grad():
            return work(lane)

    futures = [_pool(lanes, os.getpid()).submit(in_thread, lane) for lane in range(lanes)]
    wait(futures)
    return [future.result() for future in futures]


def _rest_openmp() -> None:
    """After an operator, its OpenMP threads spin for milliseconds, on the cores that lanes need."""
    if pause := getattr(_LIBRARIES, "omp_pause_resource_all", None):
        pause(_SOFT_PAUSE)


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
