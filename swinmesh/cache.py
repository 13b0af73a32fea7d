"""The folders outside `run.dir` that swinmesh writes to."""

import os
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

_COMPILERS = {"TORCHINDUCTOR_CACHE_DIR": "", "TRITON_CACHE_DIR": "triton", "CUDA_CACHE_PATH": "ptx"}


def cache_dir() -> Path:
    """`$SWINMESH_CACHE`, or `swinmesh` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("SWINMESH_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "swinmesh"


def compile_dir() -> Path:
    """This host's folder for compiled code: in its temporary folder, or in `$SWINMESH_CACHE`.

    Either may be on NFS, where hosts that compile into one folder replace each other's open files.
    """
    root = Path(tempfile.gettempdir(), f"swinmesh-{os.geteuid()}")
    if os.environ.get("SWINMESH_CACHE") or not _can_hold_code(root):
        root = cache_dir().absolute() / "compiled"
    return root / socket.gethostname()


def _can_hold_code(folder: Path) -> bool:
    """Make `folder`. Code is loaded from it, so it must allow that and be this user's alone."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError:
        return False
    found = folder.lstat()
    private = stat.S_ISDIR(found.st_mode) and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    noexec = os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0)
    return private and found.st_uid == os.geteuid() and not noexec


def redirect_compilers() -> None:
    """Have Inductor, Triton and the CUDA driver cache here, unless the user has chosen a place."""
    _redirect(_COMPILERS)


def redirect_libraries() -> None:
    """The same for the compilers and Matplotlib, in a process that runs only swinmesh."""
    _redirect(_COMPILERS | {"MPLCONFIGDIR": "matplotlib"})


def _redirect(variables: dict[str, str]) -> None:
    with suppress(OSError):
        (folder := compile_dir()).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            for variable, name in variables.items():
                os.environ.setdefault(variable, str(folder / name))
