"""Where log lines go: the console, and a file in the run directory."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_root = logging.getLogger("swinmesh")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        rank = os.environ.get("RANK", "0")
        # All ranks say the same, except about the files that each of them reads.
        if rank != "0" and not (record.levelno > logging.INFO and ".data." in record.name):
            return
        warns = record.levelno > logging.INFO
        # The streams are looked up now, because a progress bar replaces them while it shows.
        stream = sys.stderr if warns else sys.stdout
        try:
            print("Warning: " * warns + record.getMessage(), file=stream, flush=True)
        except OSError:
            # The reader is gone, as `tee` is after Ctrl-C. The run still has to save.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the write that the run depends on."""


def to_console() -> None:
    _root.setLevel(logging.DEBUG)
    if not any(isinstance(handler, _Console) for handler in _root.handlers):
        _root.addHandler(_Console(logging.INFO))


@contextmanager
def to_file(path: Path) -> Iterator[None]:
    """Append what is logged meanwhile to `path`, and the error that ends it, if one does."""
    handler = _File(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    _root.addHandler(handler)
    try:
        yield
    except Exception as error:
        handler.handle(_root.makeRecord(_root.name, logging.ERROR, "", 0, "%s", (error,), None))
        raise
    finally:
        _root.removeHandler(handler)
        with suppress(OSError):
            handler.close()
