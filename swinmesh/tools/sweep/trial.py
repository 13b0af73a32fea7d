"""A trial's process: `swinmesh train`, which saves and stops when its sweep is gone."""

import os
import signal
import sys
import threading
import time

from swinmesh.tools.cli import main

GRACE_SECONDS = 120


def _follow_sweep() -> None:
    # Only the sweep holds the other end of this pipe, so it closes however the sweep ends.
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_follow_sweep, daemon=True).start()
    sys.exit(main(["train", *sys.argv[1:]]))
