"""Writing big files safely: room is checked first, and a file appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BufferedWriter
from pathlib import Path

from hotset.host.errors import HotsetError
from hotset.host.memory import format_size


def check_room(subject: object, needs: Mapping[Path, int], remedy: str) -> None:
    """`needs` is the bytes to be written under each folder. Folders need not exist, and may share a disk."""
    disks: dict[int, int] = {}
    for folder, size in needs.items():
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        disk = existing.stat().st_dev
        disks[disk] = disks.get(disk, 0) + size
        if disks[disk] > (free := shutil.disk_usage(existing).free):
            raise HotsetError(
                f"{subject}: it needs {format_size(disks[disk])} on the disk of {folder}, "
                f"which has {format_size(free)} free. Make room, or {remedy}."
            )


@contextmanager
def whole_file(path: Path, durable: bool = True) -> Iterator[BufferedWriter]:
    """A file that replaces `path` if the block ends well, and otherwise vanishes.

    Where the file system allows, it has no name until then, so that even a killed process leaves nothing.
    If `durable`, it is on the disk before it has its name.
    """
    partial = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        unnamed = _open_unnamed(partial)
        with partial.open("xb") if unnamed is None else os.fdopen(unnamed, "wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if unnamed is not None:
                _give_name(unnamed, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
