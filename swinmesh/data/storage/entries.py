"""The files in a folder, a tar or a zip, each as an entry that can be read in place."""

import os
import posixpath
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import IO, NamedTuple

from swinmesh import heartbeat
from swinmesh.data.loading.decode import SUFFIXES
from swinmesh.data.storage.files import MOST_FILE_BYTES, TOO_LARGE, patiently, read_file
from swinmesh.errors import UserError

_LITTER = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})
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


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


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


class Scan:
    """One scan of a dataset. It stamps each path that it opens, to validate the cached index."""

    def __init__(self, root: Path, tick: Callable[[], None] = lambda: None) -> None:
        self.root = root
        self._tick = tick
        self.stamps: dict[str, list[int] | None] = {}
        self.warnings: list[str] = []
        self.notes: list[str] = []
        """What the scan decided on the user's behalf, logged at each launch as plain lines."""

    def tick(self) -> None:
        heartbeat.beat()
        self._tick()

    @contextmanager
    def holding_warnings(self) -> Iterator[list[str]]:
        """Collect warnings in a separate list, for work whose result may be discarded."""
        before, self.warnings = self.warnings, []
        try:
            yield self.warnings
        finally:
            self.warnings = before

    def watch(self, path: Path) -> Path:
        heartbeat.reading(str(path))
        self.stamps.setdefault(str(path), stamp(path))
        return path

    def children(self, folder: Path) -> list[Path]:
        return [Path(child.path) for child in self._list(folder)]

    def relative(self, path: Path) -> str:
        if path == self.root:
            return ""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def entries(self, path: Path) -> list[Entry]:
        """Every file under a folder or in an archive. A tar in a tar counts as a folder."""
        container = self.relative(path)
        try:
            if path.is_dir():
                found = self._walk(path, container, "", frozenset())
            elif path.exists() and not path.is_file():
                raise UserError(f"{path} is not a regular file. Remove it.")
            elif path.suffix.lower() == ".zip":
                found = _zip_entries(self.watch(path), container, self.warnings)
            else:
                found = _tar_entries(self.watch(path), container)
            # An archive may hold a name many times. As in unpacking, the last one stays.
            last: dict[str, Entry] = {}
            repeats = 0
            for entry in found:
                self.tick()
                repeats += entry.name in last
                last[entry.name] = entry
        except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            raise damaged_archive(path, error) from error
        if repeats:
            self.warnings.append(f"{path} repeats {repeats} names. Each counts once, as the last.")
        return list(last.values())

    def _list(self, folder: Path) -> list[os.DirEntry[str]]:
        with os.scandir(self.watch(folder)) as children:
            return sorted((c for c in children if not is_litter(c.name)), key=lambda c: c.name)

    def _walk(self, folder: Path, container: str, prefix: str, above: frozenset) -> Iterator[Entry]:
        status = folder.stat()
        if (identity := (status.st_dev, status.st_ino)) in above:
            return  # A link back to a folder above this one.
        for child in self._list(folder):
            if child.is_dir():
                below = f"{prefix}{child.name}/"
                yield from self._walk(Path(child.path), container, below, above | {identity})
                continue
            size = stamp(child.path)
            if size is None and child.is_symlink() and not is_image(child.name):
                self.watch(Path(child.path))
                self.warnings.append(f"{child.path} is a link to nothing, and is left out.")
            yield Entry(container, prefix + child.name, size[0] if size else 0)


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


def _zip_entries(path: Path, container: str, warnings: list[str]) -> Iterator[Entry]:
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
        if member.file_size > MOST_FILE_BYTES and is_image(name):
            warnings.append(f"{name} in {path} counts as damaged: {TOO_LARGE}.")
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
