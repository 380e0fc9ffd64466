"""Writing big files safely: free space is checked first, and a file appears whole or not at all."""

import fcntl
import glob
import logging
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

from hotset.host.errors import HotsetError
from hotset.host.memory import format_size

log = logging.getLogger(__name__)


def check_free_space(subject: object, needs: Mapping[Path, int], remedy: str) -> None:
    """Raises unless the disks have space for `needs`, the bytes to be written under each folder.

    Folders need not exist, and may share a disk.
    """
    disks: dict[int, int] = {}
    for folder, size in needs.items():
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        disk = existing.stat().st_dev
        disks[disk] = disks.get(disk, 0) + size
        free = shutil.disk_usage(existing).free
        if disks[disk] > free:
            raise HotsetError(
                f"{subject}: it needs {format_size(disks[disk])} on the disk of {folder}, "
                f"which has {format_size(free)} free. Make room, or {remedy}."
            )


@contextmanager
def whole_file(path: Path, durable: bool = True) -> Iterator[BufferedWriter]:
    """Opens a file that replaces `path` if the block ends well, and otherwise vanishes.

    Where the file system allows, it has no name until then, so that even a killed process leaves nothing.
    Elsewhere, the next writer of `path` deletes what a killed one left.
    If `durable`, it is on the disk before it has its name.
    """
    delete_leftovers(path.parent, glob.escape(path.name[:100]))
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        unnamed = _open_unnamed(partial)
        with partial.open("xb") if unnamed is None else os.fdopen(unnamed, "wb") as file:
            with suppress(OSError):  # without locks, nobody takes the file for a leftover either
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if unnamed is not None:
                _give_name(unnamed, partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def delete_leftovers(folder: Path, names: str) -> None:
    """Deletes what killed processes left of `whole_file` for the names that match a pattern."""
    for partial in folder.glob(f".{names}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), partial.open("r+b") as file:
            if partial.stat().st_size:  # a writer takes its lock before its first byte
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()


@contextmanager
def locked(path: Path, work: str) -> Iterator[None]:
    """Holds a lock between processes, and says so if it must wait for another to do the `work`."""
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.warning("Waiting for another process to %s.", work)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _open_unnamed(name: Path) -> int | None:
    try:
        flags = os.O_TMPFILE | os.O_WRONLY
        with os.fdopen(os.open(name.parent, flags, 0o666), "wb") as trial:  # some systems open one, but cannot name it
            _give_name(trial.fileno(), name)
        name.unlink()
        return os.open(name.parent, flags, 0o666)
    except (AttributeError, OSError):
        return None


def _give_name(descriptor: int, path: Path) -> None:
    # The source is absolute, so src_dir_fd is ignored, but without it Python would not follow the link.
    os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor, follow_symlinks=True)
