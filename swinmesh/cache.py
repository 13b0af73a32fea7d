"""The one folder outside `run.dir` that swinmesh writes to."""

import os
from contextlib import suppress
from pathlib import Path


def cache_dir() -> Path:
    """`$SWINMESH_CACHE`, or `swinmesh` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("SWINMESH_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swinmesh"


def redirect_libraries() -> None:
    """Have torch, Triton and Matplotlib write here, unless the user has chosen a place."""
    with suppress(OSError):
        (folder := cache_dir() / "compiled").mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder))
            os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))
            os.environ.setdefault("MPLCONFIGDIR", str(folder / "matplotlib"))
