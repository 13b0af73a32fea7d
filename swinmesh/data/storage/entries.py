"""The files in a folder, a tar or a zip, each as an entry that can be read in place."""

import os
import posixpath
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import IO, NamedTuple

from swinmesh.data.decoding.decode import SUFFIXES
from swinmesh.data.files import MOST_FILE_BYTES, TOO_LARGE, patiently, read_file
from swinmesh.runtime import heartbeat
from swinmesh.runtime.errors import InputFailed, UserError

_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})
HEATMAPS = ".heatmaps"
"""An empty file that marks a folder as one that `predict` has drawn into."""
_OUR_OUTPUT = {
    ("data.json", "samples.png"): r"data\.json|samples\.png",
    ("result.json",): r"(predictions|per_class|confusion)\.csv|confusion\.png",
    ("train.log",): r"train\.log|config\.yaml|metrics\.jsonl|result\.json"
    r"|checkpoints|tensorboard|wandb",
    ("report.md",): r"(results|checkpoints)\.csv|(curves|compute|search)\.png",
    (HEATMAPS,): r"\d+-.*\.png",
}
"""The files by which a command's `run.dir` is known, and what the command writes there."""
_ZIP_HEADER = struct.Struct("<26xHH")
_PART_BYTES = 2**24


class Storage(IntEnum):
    FILE = 0
    TAR = 1
    ZIP = 2
    DEFLATED_ZIP = 3


class Entry(NamedTuple):
    container: str
    """The folder or archive that holds the file, from the dataset's root."""
    name: str
    length: int
    offset: int = 0
    storage: Storage = Storage.FILE
    within: str = ""
    """The folder that its archive stands for, if the archive is one of many in a split."""

    @property
    def path(self) -> str:
        return os.path.join(self.container, self.name)


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or is something that a desktop leaves behind."""
    return name.startswith(".") or name.lower() in _LITTER


@dataclass
class Arrays:
    """Whether `.npy` files are taken for images, and what `is_image` has been asked meanwhile."""

    are_images: bool
    names: set[str] = field(default_factory=set)
    has_pictures: bool = False


_arrays: ContextVar[Arrays | None] = ContextVar("arrays", default=None)


@contextmanager
def npy_files(are_images: bool) -> Iterator[Arrays]:
    """Beside pictures, arrays hold labels or features. So by default, they are no images."""
    token = _arrays.set(own := Arrays(are_images))
    try:
        yield own
    finally:
        _arrays.reset(token)


def is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


def is_image(name: str) -> bool:
    met = _arrays.get()
    if name[name.rfind(".") :].lower() in SUFFIXES:
        if met:
            met.has_pictures = True
        return True
    if met and is_array(name):
        met.names.add(name)
        return met.are_images
    return False


def on_disk(name: str) -> str:
    """A name from a list or a zip as the file system spells it, also in an ASCII locale."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode())
    return name


def read_entry(root: str, entry: Entry) -> bytes:
    if entry.storage == Storage.FILE:
        return read_file(os.path.join(root, entry.path))
    heartbeat.reading(os.path.join(root, entry.path))
    if entry.length > MOST_FILE_BYTES:
        raise OSError(TOO_LARGE)
    with open(os.path.join(root, entry.container), "rb") as archive:
        archive.seek(entry.offset)
        try:
            if entry.storage != Storage.TAR:
                archive.seek(sum(_ZIP_HEADER.unpack(archive.read(_ZIP_HEADER.size))), os.SEEK_CUR)
            content = archive.read(entry.length)
            return _inflate(content) if entry.storage == Storage.DEFLATED_ZIP else content
        except (struct.error, zlib.error) as error:
            raise OSError(f"its archive is damaged: {error}") from error


def _inflate(content: bytes) -> bytes:
    """Decompress in parts, up to a limit, because the size that a zip states may be wrong."""
    stream, parts = zlib.decompressobj(-15), list[bytes]()
    while not stream.eof:
        if len(parts) * _PART_BYTES > MOST_FILE_BYTES:
            raise OSError(TOO_LARGE)
        parts.append(stream.decompress(content, _PART_BYTES))
        content = stream.unconsumed_tail
        if not (parts[-1] or stream.eof):
            raise zlib.error("it ends early")
    return b"".join(parts)


def stamp(path: str | Path) -> list[int] | None:
    """The size and times by which a change is noticed; None for a path that is not there."""
    try:
        status = patiently(lambda: os.stat(path), lambda: path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def file_size(path: str) -> int | None:
    """The size of a regular file; None if there is none at `path`."""
    try:
        try:
            status = os.stat(path)
        except OSError:  # The first attempt is kept plain, since it is made for every image.
            status = patiently(lambda: os.stat(path), lambda: path)
    except InputFailed:
        raise
    except (OSError, ValueError):
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def children(folder: str | Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, less litter and less the output of our own commands."""
    with os.scandir(folder) as listed:
        found = {child.name: child for child in listed}
    if "pyvenv.cfg" in found:  # A virtual environment has its packages' images and tables.
        return []
    names = [name for name in found if not is_litter(name)]
    for marks, ours in _OUR_OUTPUT.items():
        if all(mark in found for mark in marks):
            names = [name for name in names if not re.fullmatch(ours, name)]
    return [found[name] for name in sorted(names)]


class Remarks(NamedTuple):
    notes: list[str]
    doubts: list[str]


class Scan:
    """One scan of a dataset. It stamps each path that it opens, to validate the cached index."""

    def __init__(self, root: Path, show: Callable[[int], None] = lambda count: None) -> None:
        """`show` is given the number of files so far, now and then."""
        self.root = root
        self._show, self._count = show, 0
        self.stamps: dict[str, list[int] | None] = {}
        self.notes: list[str] = []
        """What the scan decided on the user's behalf, logged at each launch as plain lines."""
        self.doubts: list[str] = []
        """What may make a reading wrong. A refusal, unless keys say what to read: then a note."""

    def tick(self) -> None:
        heartbeat.beat()
        self._count += 1
        if not self._count % 100:
            self._show(self._count)

    @contextmanager
    def holding_remarks(self) -> Iterator[Remarks]:
        """Collect notes and doubts apart, for work whose result may be discarded."""
        before, held = (self.notes, self.doubts), Remarks([], [])
        self.notes, self.doubts = held
        try:
            yield held
        finally:
            self.notes, self.doubts = before

    def add(self, remarks: Remarks) -> None:
        self.notes += remarks.notes
        self.doubts += remarks.doubts

    def watch(self, path: Path) -> Path:
        heartbeat.reading(str(path))
        self.stamps.setdefault(str(path), stamp(path))
        return path

    def relative(self, path: Path) -> str:
        if path == self.root:
            return ""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def entries(self, path: Path) -> list[Entry]:
        """Every file under a folder or in an archive. A tar in a tar counts as a folder."""
        container, found = self.relative(path), list[Entry]()
        if path.is_dir():
            self._walk(path, container, "", frozenset(), found)
            return found
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is not a regular file. Remove it.")
        read = _zip_entries if path.suffix.lower() == ".zip" else _tar_entries
        try:
            for entry in read(self.watch(path), container):
                self.tick()
                found.append(entry)
        except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            raise damaged_archive(path, error) from error
        # An archive may hold a name many times. As in unpacking, the last one stays.
        last = {entry.name: entry for entry in found}
        if repeats := len(found) - len(last):
            self.notes.append(f"{path} repeats {repeats} names. Each counts once, as the last.")
        return list(last.values())

    def _walk(
        self, folder: Path, container: str, prefix: str, above: frozenset, found: list[Entry]
    ) -> None:
        status = folder.stat()
        if (identity := (status.st_dev, status.st_ino)) in above:
            return  # A link back to a folder above this one.
        for child in children(self.watch(folder)):
            if child.is_dir():
                below = f"{prefix}{child.name}/"
                self._walk(Path(child.path), container, below, above | {identity}, found)
                continue
            size = file_size(child.path)
            if size is None and not is_image(child.name) and not os.path.exists(child.path):
                self.doubts.append(f"{self.watch(Path(child.path))} is a link to nothing.")
            self.tick()
            found.append(Entry(container, prefix + child.name, size or 0))


def damaged_archive(path: Path, error: Exception) -> UserError:
    reason = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
    return UserError(f"{path} is damaged or incomplete ({reason}). Download or copy it again.")


def _member_name(name: str) -> str | None:
    name = posixpath.normpath(on_disk(name).replace("\\", "/")).lstrip("/")
    return None if any(map(is_litter, name.split("/"))) else name


def _tar_entries(path: Path, container: str) -> Iterator[Entry]:
    with path.open("rb") as file:
        yield from _tar_members(file, 0, path.stat().st_size, container, "")


def _tar_members(
    file: IO[bytes], start: int, stop: int, container: str, prefix: str
) -> Iterator[Entry]:
    file.seek(start)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        members = []
        for member in archive:
            heartbeat.beat()
            members.append(member)
        # tarfile takes a file that is cut short between two members for a whole one.
        file.seek(archive.offset)
        if archive.offset >= stop or any(file.read(tarfile.BLOCKSIZE)):
            raise tarfile.ReadError("it has no end marker")
    regular = {posixpath.normpath(m.name): m for m in members if m.isreg()}
    for member in members:
        name = _member_name(member.name)
        if member.islnk() or member.issym():
            base = posixpath.dirname(member.name) if member.issym() else ""
            member = regular.get(posixpath.normpath(posixpath.join(base, member.linkname)), member)
        if name is None or member.isdir():
            continue
        first, size = member.offset_data, member.size
        if name.lower().endswith(".tar"):
            yield from _tar_members(file, first, first + size, container, f"{prefix}{name[:-4]}/")
        else:
            yield Entry(container, prefix + name, size, first, Storage.TAR)


def _zip_entries(path: Path, container: str) -> Iterator[Entry]:
    storages = {zipfile.ZIP_STORED: Storage.ZIP, zipfile.ZIP_DEFLATED: Storage.DEFLATED_ZIP}
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    for member in members:
        name = _member_name(zip_name(member))
        if name is None or member.is_dir():
            continue
        if member.flag_bits & 1 or member.compress_type not in storages:
            raise UserError(
                f"{path} is encrypted, or compressed by another method than deflate. "
                "Unpack it, and point data.root at the result."
            )
        storage = storages[member.compress_type]
        yield Entry(container, name, member.compress_size, member.header_offset, storage)


def zip_name(member: zipfile.ZipInfo) -> str:
    """Many zip programs write UTF-8 names without setting the flag that says so."""
    try:
        return (
            member.filename
            if member.flag_bits & 0x800
            else member.filename.encode("cp437").decode()
        )
    except UnicodeError:
        return member.filename
