"""The measurements of each case, cached by card, versions and shape."""

import contextvars
import hashlib
import json
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from swinmesh.cache import cache_dir
from swinmesh.swin.fused.candidates import Shape
from swinmesh.swin.geometry import StageGeometry
from swinmesh.swin.settings import Recompute

log = logging.getLogger(__name__)

PLAIN = "plain"
LARGEST_TRIAL = 2**24
"""Values in a trial's input: far more than a card's cache holds, and a small part of its memory."""

_logged: set[str] = set()


class Case(NamedTuple):
    shape: Shape
    stream: torch.dtype
    weights: torch.dtype
    """The weights' dtype as the kernels get them. Triton builds a kernel anew for each dtype of its
    tensors."""
    rows: int
    split: bool
    """Whether tensor parallel shards the branch."""
    tf32: bool
    recompute: Recompute | None
    """None for inference."""
    compiled: bool
    attention: str
    """This and `compiled` say how the plain form would run."""


class Result(NamedTuple):
    """One candidate's measurements. What could not be measured is None."""

    name: str
    gap: float | None = None
    """The largest relative error in the output and the gradients, against plain fp32."""
    limit: float | None = None
    seconds: float | None = None
    error: str | None = None
    retry: bool = False
    """Whether the error may be transient, as running out of memory is. It is then not cached."""

    @property
    def fault(self) -> str | None:
        if self.gap is not None and self.limit is not None and not self.gap <= self.limit:
            return (
                f"it differs from the plain form by {self.gap:.2g}, and the limit is {self.limit:g}"
            )
        return self.error


Verdict = list[Result]
"""A result for each candidate, and last for the plain form."""


def fastest(group: list[Verdict]) -> list[str]:
    """The choice for each of some branches that are either all fused or all plain."""

    def seconds(result: Result) -> float:
        return math.inf if result.seconds is None else result.seconds

    fused = [min(verdict[:-1], key=seconds, default=Result(PLAIN)) for verdict in group]
    total, plain = sum(map(seconds, fused)), sum(seconds(verdict[-1]) for verdict in group)
    if math.isfinite(total) and total <= plain:
        return [result.name for result in fused]
    return [PLAIN] * len(group)


def rows_to_measure(rows: int, shape: Shape) -> int:
    """A power of two, so that batches of about one size share a verdict."""
    width = shape.width // 4 if shape.kind == "merge" else shape.width
    return 1 << (min(rows, max(1, LARGEST_TRIAL // width)).bit_length() - 1)


def measure(case: Case, where: StageGeometry, device: torch.device) -> Verdict:
    """Check and time every candidate now."""
    from swinmesh.swin.fused import trial

    # A new thread has none of the caller's autocast, grad mode, checkpoints or dispatch modes.
    with ThreadPoolExecutor(1) as thread:
        run = contextvars.copy_context().run
        return thread.submit(run, trial.run, case, where, device).result()


def verdict(case: Case, where: StageGeometry, device: torch.device) -> Verdict:
    """The stored verdict, or else a new one. Each faulty candidate gets one warning."""
    conditions = _conditions(device) | {"case": repr(case)}
    digest = hashlib.sha256(json.dumps(conditions).encode()).hexdigest()[:24]
    path = cache_dir() / "kernels" / f"{digest}.json"
    with ExitStack() as stack:
        # Ranks that share the cache wait for one of them to measure, so all make the same choice.
        with suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        found = _read(path)
        if found is None:
            _log_once(
                logging.INFO, "Measuring the kernels on this GPU. Later runs reuse the result."
            )
            found = measure(case, where, device)
            if not any(result.retry for result in found):
                stored = conditions | {"results": [result._asdict() for result in found]}
                with suppress(OSError):
                    path.write_text(json.dumps(stored, indent=2))
    for result in found:
        if result.fault:
            subject = f"The {result.name} kernels for {case.shape.kind}"
            what = "could not be timed" if result.name == PLAIN else "are left out where they fail"
            details = f". At {case.shape.width} channels, {result.fault}. See `swinmesh doctor`."
            _log_once(logging.WARNING, f"{subject} {what}", details)
    return found


def _read(path: Path) -> Verdict | None:
    try:
        return [Result(**result) for result in json.loads(path.read_text())["results"]]
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _log_once(level: int, message: str, details: str = "") -> None:
    if message not in _logged:
        _logged.add(message)
        log.log(level, message + details)


@lru_cache
def _conditions(device: torch.device) -> dict[str, str]:
    code = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        code.update(source.read_bytes())
    import triton

    return {
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter",
        "torch": torch.__version__,
        "cuda": str(torch.version.cuda),
        "triton": triton.__version__,
        "kernels": code.hexdigest(),
    }
