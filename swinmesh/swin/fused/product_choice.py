"""Choosing the product routines by timing them on this CPU, once, and remembering the choice."""

import hashlib
import json
import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial, reduce

import torch
from filelock import FileLock
from torch import Tensor

from swinmesh.runtime import atomic
from swinmesh.runtime.cache import cache_dir
from swinmesh.runtime.devices import cpu_has_bf16, cpu_kind
from swinmesh.swin.fused.products import MM, Convolution, OneDnn, Routine, Routines, Widened
from swinmesh.swin.numerics import LIMITS

_LINEAR, _CONVOLUTION = OneDnn("oneDNN"), Convolution("oneDNN convolution")
_FOR_INFERENCE = [
    each
    for routine in (_LINEAR, _CONVOLUTION)
    for each in (replace(routine, name=f"{routine.name} with GELU", fuses_gelu=True), routine)
]
CANDIDATES = {
    "forward": (MM, _LINEAR, _CONVOLUTION),
    "input_gradient": (MM, _LINEAR, _CONVOLUTION),
    "weight_gradient": (MM, _LINEAR),
    "inference": (MM, *_FOR_INFERENCE),
    "latency": (MM, *_FOR_INFERENCE),
}
"""By use, in order of preference. `latency` is inference on a single block of images."""
LEAST_WIDTH = 48
"""In narrower layers, oneDNN's cost for each call outweighs its rate."""
LEAD = 1.05
"""How much faster than a preferred one a routine must be. Near a tie, noise should not decide."""
_LOCK_SECONDS = 60
_ROUNDS = 3


def choose(dtype: torch.dtype, width: int, purpose: str, timed: bool) -> Routines:
    """For layers of `width` channels or more. `purpose` is "training", "inference" or "latency"."""
    if not _is_native(dtype):
        return Routines(Widened(), Widened(), Widened())
    if not (timed and width >= LEAST_WIDTH and has_choice(dtype)):
        return Routines()
    uses = Routines._fields if purpose == "training" else (purpose,)
    return Routines(*(fastest(use, dtype) for use in uses))


def _is_native(dtype: torch.dtype) -> bool:
    return dtype.itemsize >= 4 or (dtype == torch.bfloat16 and cpu_has_bf16())


def has_choice(dtype: torch.dtype) -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return has_onednn and dtype != torch.float64 and _is_native(dtype)


@cache
def fastest(use: str, dtype: torch.dtype) -> Routine:
    found = seconds(use, dtype)
    return reduce(lambda a, b: b if found[b.name] * LEAD < found[a.name] else a, CANDIDATES[use])


def seconds(use: str, dtype: torch.dtype) -> dict[str, float]:
    """Each candidate's time. Processes that share the cache get the same figures."""
    names = [routine.name for routine in CANDIDATES[use]]
    case = json.dumps([cpu_kind(), torch.__version__, str(dtype), use, names])
    path = cache_dir() / "kernels" / f"cpu-{hashlib.sha256(case.encode()).hexdigest()[:16]}.json"
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock"), _LOCK_SECONDS))
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(path.read_bytes())["seconds"]
            return {name: float(stored[name]) for name in names}
        found = _measure(use, dtype)
        with suppress(OSError):
            atomic.write(path, json.dumps({"case": case, "seconds": found}, indent=2))
    return found


def _measure(use: str, dtype: torch.dtype) -> dict[str, float]:
    """In one thread's own time, which other processes disturb little. A wrong result takes inf."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            work = {routine.name: _work(use, routine, dtype) for routine in CANDIDATES[use]}
            wanted = work[MM.name]()
            times = {name: list[float]() for name in work if _agrees(work[name], wanted)}
            for name in [*times] * _ROUNDS:
                start = time.thread_time()
                work[name]()
                times[name].append(time.thread_time() - start)
    finally:
        torch.set_num_threads(threads)
        _operands.cache_clear()
    return {name: min(times.get(name, [math.inf])) for name in work}


def _agrees(work: Callable[[], list[Tensor]], wanted: list[Tensor]) -> bool:
    try:
        pairs = zip(work(), wanted, strict=True)
        return all((a - b).float().norm() < LIMITS[b.dtype] * b.float().norm() for a, b in pairs)
    except RuntimeError:  # This build of oneDNN lacks the operator.
        return False


@cache
def _operands(rows: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    """An MLP's narrow and wide rows, and its two weights."""
    shapes = (rows, width), (rows, 4 * width), (4 * width, width), (width, 4 * width)
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(s, generator=generator, dtype=dtype, device="cpu") - 0.5 for s in shapes]


def _work(use: str, routine: Routine, dtype: torch.dtype) -> Callable[[], list[Tensor]]:
    """An MLP of each of Swin-T's last two stages: for one image, or else for a lane's four."""
    rows = (196, 49) if use == "latency" else (784, 196)
    mlps = [
        _mlp(use, routine, *_operands(*size, dtype)) for size in zip(rows, (384, 768), strict=True)
    ]
    return lambda: [result for mlp in mlps for result in mlp()]


def _mlp(
    use: str, routine: Routine, narrow: Tensor, wide: Tensor, first: Tensor, second: Tensor
) -> Callable[[], list[Tensor]]:
    if use in ("inference", "latency"):
        first, second = routine.pack(first), routine.pack(second)
        hidden = partial(routine.linear_gelu, narrow, first, wide[0])
        return lambda: [routine.linear(hidden(), second, narrow[0])]
    if use == "weight_gradient":
        layers = (wide, narrow), (narrow, wide)
        return lambda: [routine.weight_gradient(d_y, x).contiguous() for d_y, x in layers]
    if use == "forward":
        held = torch.empty_like(wide)
        return lambda: [
            routine.linear(narrow, routine.pack(first), wide[0], held),
            routine.linear(wide, routine.pack(second), narrow[0]),
        ]
    pairs = (narrow, second.t()), (wide, first.t())
    return lambda: [routine.linear(d_y, routine.pack(weight)) for d_y, weight in pairs]
