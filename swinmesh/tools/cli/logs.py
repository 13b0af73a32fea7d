"""Where log lines go: the console, and a file in the run directory."""

import logging
import os
import sys
from contextlib import suppress
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Self

from swinmesh import ranks

_root = logging.getLogger("swinmesh")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno > logging.INFO
        # All ranks say the same, except about the files that each of them reads.
        if ranks.rank() and not (
            hasattr(record, "own_rank") or (warns and ".data." in record.name)
        ):
            return
        # The streams are looked up now, because a progress bar replaces them while it shows.
        stream = sys.stderr if warns else sys.stdout
        try:
            print(("Warning: " if warns else "") + record.getMessage(), file=stream, flush=True)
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


class Transcript(MemoryHandler):
    """What is logged, and the error that ends it. It is held until there is a file to append to."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def write_to(self, path: Path) -> None:
        file = _File(path, encoding="utf-8")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.setTarget(file)
        self.flush()

    def __enter__(self) -> Self:
        _root.addHandler(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self.handle(_root.makeRecord(_root.name, logging.ERROR, "", 0, "%s", (error,), None))
        _root.removeHandler(self)
        if self.target:
            with suppress(OSError):
                self.target.close()
