"""Errors that a user can mend, and the wording that they share."""

import difflib
import errno
import re
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

_DISK_ADVICE = dict.fromkeys(
    (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    "The disk is full. Earlier checkpoints are intact: make room, and run the same command again.",
) | dict.fromkeys(
    (errno.EACCES, errno.EPERM, errno.EROFS),
    "Mend the permissions, or choose another place (run.dir, for a run's files).",
)


class UserError(ValueError):
    """A mistake in a setting, a file or the environment.

    The command line prints the message alone, so it names the key or file and the way out.
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence " Did you mean x?" for the nearest known word, or "" if none is near."""
    near = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + rest


def require(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f"{needed_by} needs {module}, which could not be imported ({error}). "
            f"In your clone of swinmesh, run: pip install '.[{extra}]'"
        ) from error


def explain(error: BaseException) -> str | None:
    """The message for an error that is no fault of the code; None if it needs its traceback."""
    text = str(error)
    if isinstance(error, UserError):
        return text
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        return (
            "Out of memory. Lower train.micro_batch_size, which leaves the run the same, or set "
            "train.recompute=full or parallel.dp_mode=fsdp. `swinmesh plan` with the same keys "
            "and world_size=RANKS "
            f"shows what a rank needs. ({text.splitlines()[0] if text else 'MemoryError'})"
        )
    if isinstance(error, OSError) and error.errno in _DISK_ADVICE:
        where = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{where}. {_DISK_ADVICE[error.errno]}"
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer", text):
        return "Another rank has died. Run the same command again to resume."
    if isinstance(error, RuntimeError) and "connectFullMesh" in text:
        return (
            "The ranks cannot reach each other over gloo, which they use beside NCCL too. Set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the hosts."
        )
    if type(error).__name__ in ("InductorError", "BackendCompilerFailed"):
        return (
            f"Compiling the model failed: {text.strip().splitlines()[0]} It needs a C and C++ "
            "compiler. If an earlier compile was killed, delete compiled/ in swinmesh's cache. "
            "To train without compiling, set train.compile=false."
        )
    return None
