"""The files of the prefix cache on disk: checksummed, private, and within one bound for all processes.

Nothing is flushed to the disk. A file that a crash has cut or garbled fails its checksum, and counts as absent.
A file's path is a string, since pathlib interns each name, and Python 3.12 never frees those.
"""

import logging
import os
import shutil
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from hotset.engine.kv.store import PageData

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER_VARIABLE = "HOTSET_DISK_CACHE_DIR"
KINDS = ("pages", "states", "replies")  # the subfolders. A file's name is "kind/digest"
MOST_BY_DEFAULT = 20 << 30
KEPT_SHARE = 0.9  # of the bound, after an eviction, so that the folder is not listed for every file
LOCK_SECONDS = 5
BLOCK = 4096  # a file is counted in whole blocks

# A file is this header, the size of each part as a uint64, and the parts. The checksum also covers the file's name.
_HEADER = struct.Struct("<4sIII")  # magic, version, CRC-32, parts
_MAGIC = b"HSKV"


def cache_path() -> Path:
    chosen = os.environ.get(FOLDER_VARIABLE)
    parent = Path(os.path.expanduser(chosen)).absolute() if chosen else user_cache_path("hotset")
    return parent / f"prefixes-v{FORMAT_VERSION}"


class Folder:
    """Files of byte arrays, of which those with the oldest stamps are evicted. Any thread or process may use it."""

    def __init__(self, path: Path, limit: int | None) -> None:
        """Raises OSError if the folder cannot be made, or made private. A `limit` of None is the default."""
        self.path = path
        self._unreadable: set[str] = set()
        self._counted = False  # whether this process has checked the tally against the files
        self._make()
        status = path.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(0, "it belongs to another user")
        if status.st_mode & 0o077:
            path.chmod(0o700)
            if path.stat().st_mode & 0o077:
                raise PermissionError(0, "its file system cannot keep it from other users")
        if limit is None:
            limit = min(MOST_BY_DEFAULT, (shutil.disk_usage(path).free + (self._tally() or 0)) // 10)
        self.limit = limit

    def has(self, name: str) -> bool:
        return name not in self._unreadable and os.access(self._file(name), os.F_OK)

    def names(self, kind: str) -> set[str]:
        try:
            return {f"{kind}/{name}" for name in os.listdir(self.path / kind)} - self._unreadable
        except OSError:
            return set()

    def touch(self, name: str, stamp: int) -> bool:
        """Raises a file's stamp, in nanoseconds since the epoch. Returns whether the file is there."""
        path = self._file(name)
        try:
            older = os.stat(path).st_mtime_ns < stamp
        except OSError:
            return False
        if older:
            with suppress(OSError):  # a read-only disk
                os.utime(path, ns=(stamp, stamp))
        return name not in self._unreadable

    def read(self, name: str) -> list[PageData] | None:
        """Returns a file's parts, or None if it is absent or damaged. A damaged one is absent from then on."""
        try:
            with open(self._file(name), "rb") as file:
                data = np.empty(os.fstat(file.fileno()).st_size, np.uint8)
                data = data[: file.readinto(data.data)]
            return _unpack(name, data)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, MemoryError, struct.error) as error:
            if not self._unreadable:
                log.warning("Ignoring %s (%s). That costs a prefill, and no more.", self._file(name), error)
            self._unreadable.add(name)
            return None

    def write(self, name: str, parts: Sequence[PageData], stamp: int) -> None:
        """Writes a file whole or not at all, and evicts others to make room. Raises OSError."""
        pieces = _pack(name, parts)
        size = _blocks(sum(map(len, pieces)))
        if size > self.limit * KEPT_SHARE:
            return
        self._make()  # the user may have deleted it
        partial = self.path / "partial"  # only the lock's holder writes it, so a killed process leaves no other
        with _locked(self.path):
            (self.path / os.path.dirname(name)).mkdir(0o700, exist_ok=True)
            self._reserve(size)
            try:
                with open(partial, "wb", opener=_private) as file:
                    file.writelines(pieces)
                os.utime(partial, ns=(stamp, stamp))
                os.replace(partial, self._file(name))
            except OSError:
                partial.unlink(missing_ok=True)
                raise
        self._unreadable.discard(name)

    def _file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def _make(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def _reserve(self, size: int) -> None:
        """Counts a file before it is written, so that after a crash the tally can only be too high."""
        used = self._tally() if self._counted else None
        if used is None or used + size > self.limit:
            used = self._evict(size)
            self._counted = True
        # Written in place: ext4 flushes a file that is emptied and written again.
        with open(_private(self.path / "tally", os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"%020d" % (used + size))

    def _tally(self) -> int | None:
        try:
            return int((self.path / "tally").read_bytes())
        except (OSError, ValueError):
            return None

    def _evict(self, wanted: int) -> int:
        """Counts the files, and deletes the oldest if so many more bytes would not fit. Returns the bytes left."""
        files = sorted(stored_files(self.path))
        used = sum(size for _, size, _ in files)
        if used + wanted > self.limit:
            for _, size, path in files:
                if used + wanted <= self.limit * KEPT_SHARE:
                    break
                with suppress(FileNotFoundError):
                    os.unlink(path)
                used -= size
        return used


def stored_files(path: Path) -> Iterator[tuple[int, int, str]]:
    """Yields the stamp, the size and the path of each file of a cache."""
    for kind in KINDS:
        with suppress(FileNotFoundError), os.scandir(path / kind) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    yield status.st_mtime_ns, _blocks(status.st_size), entry.path


def erase(path: Path) -> None:
    """Deletes all that a cache holds, also while it is in use. Raises OSError."""
    if path.is_dir():
        with _locked(path):
            for kind in KINDS:
                with suppress(FileNotFoundError):
                    shutil.rmtree(path / kind)
            for name in ("partial", "tally"):
                (path / name).unlink(missing_ok=True)


def _locked(path: Path) -> AbstractContextManager[object]:
    from filelock import FileLock  # slow to import

    return FileLock(path / "lock", mode=0o600).acquire(LOCK_SECONDS, poll_interval=0.005)


def _private(path: str | Path, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _blocks(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def _pack(name: str, parts: Sequence[PageData]) -> list[bytes | memoryview]:
    body: list[bytes | memoryview] = [struct.pack(f"<{len(parts)}Q", *(part.nbytes for part in parts))]
    body += (part.ravel().data for part in parts)
    checksum = zlib.crc32(name.encode())
    for piece in body:
        checksum = zlib.crc32(piece, checksum)
    return [_HEADER.pack(_MAGIC, FORMAT_VERSION, checksum, len(parts)), *body]


def _unpack(name: str, data: PageData) -> list[PageData]:
    magic, version, checksum, count = _HEADER.unpack_from(data.data)
    body = data[_HEADER.size :]
    if (magic, version, checksum) != (_MAGIC, FORMAT_VERSION, zlib.crc32(body.data, zlib.crc32(name.encode()))):
        raise ValueError("it is damaged")
    bounds = list(accumulate(struct.unpack_from(f"<{count}Q", body.data), initial=8 * count))
    if bounds[-1] != len(body):
        raise ValueError("it is damaged")
    return np.split(body, bounds)[1:-1]
