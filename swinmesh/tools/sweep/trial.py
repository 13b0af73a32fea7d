"""A trial's process: `swinmesh train`, which saves and stops when its parent is gone."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from swinmesh.tools.cli import main

CONFIG = "trial.yaml"
"""The resolved config, so that edits to the user's files do not reach a trial that waits."""
OUTPUT = "output.log"
GRACE_SECONDS = 120


def start(
    folder: Path, environment: Mapping[str, str], pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    flags = f"--config-dir={folder}", f"--config-name={CONFIG}"
    with (folder / OUTPUT).open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-m", __name__, *flags],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=pass_fds,
            # Ctrl-C then reaches a trial once: a second signal cuts torchrun's wait short.
            start_new_session=True,
        )


def last_line(file: Path) -> str:
    """A log's error, even if torchrun has printed after it; otherwise its last line."""
    with suppress(OSError, IndexError), file.open("rb") as output:
        output.seek(max(0, output.seek(0, os.SEEK_END) - 4096))
        lines = output.read().decode(errors="replace").strip().splitlines()
        return next((line for line in lines[:-4:-1] if line.startswith("Error: ")), lines[-1])
    return ""


def _follow_parent() -> None:
    # Only the parent holds the other end of this pipe, so it closes however the parent ends.
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_follow_parent, daemon=True).start()
    sys.exit(main(["train", *sys.argv[1:]]))
