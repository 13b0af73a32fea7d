"""The one folder outside `run.dir` that swinmesh writes to."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """`$SWINMESH_CACHE`, or `swinmesh` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("SWINMESH_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swinmesh"
