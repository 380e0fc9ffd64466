"""Downloads into the hub's usual cache, where other programs find the files too.

    models--org--repo/blobs/HASH                    a whole file, named by the hub's hash of it
    models--org--repo/blobs/HASH.TAG.incomplete     a *part*: the start of one, where TAG stands for the file's name
    models--org--repo/snapshots/REVISION/NAME       a link to the blob
    .locks/models--org--repo/HASH.lock              held by whoever writes the blob

A part is only ever appended to, so however its process ends, the next goes on from its size.
"""

import errno
import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from huggingface_hub import constants

from hotset.host.errors import HubError
from hotset.weights.hub.client import Listing, RemoteFile
from hotset.weights.storage import locked

log = logging.getLogger(__name__)

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_BYTES = 1 << 20


def repo_folder(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")


def cached_listing(repo: str) -> Listing | None:
    """Returns the newest revision of which weights were downloaded."""
    wanted = repo_folder(repo)
    folders = (folder for folder in wanted.parent.glob("models--*") if folder.name.lower() == wanted.name.lower())
    snapshots = (snapshot for folder in folders for snapshot in folder.glob("snapshots/*") if snapshot.is_dir())
    for snapshot in sorted(snapshots, key=os.path.getmtime, reverse=True):
        files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        if any(file.lower().endswith((".gguf", ".safetensors")) for file in files):
            spelled = snapshot.parents[1].name.removeprefix("models--").replace("--", "/", 1)
            return Listing(spelled, snapshot.name, files)
    return None


class Store:
    """One revision of a repository in the cache."""

    def __init__(self, listing: Listing) -> None:
        self._listing = listing
        self._folder = repo_folder(listing.repo)
        self._blobs = self._folder / "blobs"
        self._locks = self._folder.parent / ".locks" / self._folder.name
        self.snapshot = self._folder / "snapshots" / listing.revision

    def tidy(self, wanted: list[RemoteFile]) -> None:
        """Takes over the parts of these files, whoever began them, and deletes parts that nobody could finish.

        Those are the parts of files that have since changed or gone, and what the hub's own client left when it was
        killed. A part of any other file of this revision stays, as does whatever is being written.
        """
        by_hash = {file.etag: file for file in wanted}
        others = set(self._listing.files) - {file.name for file in wanted}
        resumable = {_tag(name) for name in others if not os.path.exists(self.snapshot / name)}  # noqa: PTH110 (never raises)
        for part in self._blobs.glob("*.incomplete"):
            etag, _, tag = part.stem.partition(".")
            with suppress(OSError), FileLock(self._locks / f"{etag}.lock", timeout=0):
                if (self._blobs / etag).exists():
                    part.unlink()
                elif file := by_hash.get(etag):
                    self._take_over(part, file)
                elif tag and tag not in resumable:  # older clients write no tag, and do go on
                    part.unlink()

    def bytes_held(self, file: RemoteFile) -> int:
        """Returns how much of the file is already here."""
        for path in (self._blobs / file.etag, self._part(file)):
            with suppress(OSError):
                return min(path.stat().st_size, file.size)
        return 0

    def fetch(self, file: RemoteFile, advance: Callable[[int], None]) -> None:
        """Puts the file in the snapshot. `advance` is told of the bytes that arrive."""
        blob = self._blobs / file.etag
        link = self.snapshot / file.name
        with self._explained():
            for folder in (self._blobs, self._locks, link.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with locked(self._locks / f"{file.etag}.lock", f"download {file.name}"):
                if link.exists():
                    return
                if not blob.exists() or blob.stat().st_size != file.size:
                    self._download(file, advance).replace(blob)
                _link(link, blob)
            main = self._folder / "refs" / "main"
            if not main.exists():  # moving it would hide an older revision's files
                main.parent.mkdir(exist_ok=True)
                main.write_text(self._listing.revision)

    def _part(self, file: RemoteFile) -> Path:
        return self._blobs / f"{file.etag}.{_tag(file.name)}.incomplete"

    def _take_over(self, part: Path, file: RemoteFile) -> None:
        own = self._part(file)
        if part == own:
            return
        if part.stat().st_size > self.bytes_held(file):
            part.replace(own)
        else:
            part.unlink()

    def _download(self, file: RemoteFile, advance: Callable[[int], None]) -> Path:
        """Downloads the rest of a part, and returns it once it is whole and has the right hash."""
        part = self._part(file)
        while True:
            resumed = part.exists()
            if _complete(part, file, advance):
                return part
            part.unlink()
            if not resumed:
                raise HubError(
                    f"{file.repo}: {file.name} arrived with another hash than the hub gives for it, and was deleted. "
                    "Try again, and if it happens again, check HF_ENDPOINT and any proxy."
                )
            log.warning("%s: the part of %s that was here was damaged. Downloading all of it.", file.repo, file.name)
            advance(-file.size)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Set HF_HOME to another folder"
            if error.errno in _FULL:
                remedy = "Make room and try again, and the download goes on from where it was"
            raise HubError(
                f"{self._listing.repo}: cannot write to {self._folder.parent} ({error.strerror}). {remedy}."
            ) from error


def _tag(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]


def _complete(part: Path, file: RemoteFile, advance: Callable[[int], None]) -> bool:
    """Appends what the part lacks, and says whether it is then the hub's file."""
    # The hub names a large file by its SHA-256, and a small one as Git does.
    in_git = len(file.etag) == 40
    digest = hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False) if in_git else hashlib.sha256()
    with part.open("a+b") as out:
        out.seek(0)
        while chunk := out.read(_READ_BYTES):
            digest.update(chunk)
        for chunk in file.rest(out.tell()):
            out.write(chunk)
            out.flush()
            digest.update(chunk)
            advance(len(chunk))
        os.fsync(out.fileno())
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", file.etag):
        log.warning("%s: the server gives no hash for %s, so only its size was checked.", file.repo, file.name)
        return part.stat().st_size == file.size
    return digest.hexdigest() == file.etag


def _link(link: Path, blob: Path) -> None:
    link.unlink(missing_ok=True)  # one whose blob was deleted
    try:
        link.symlink_to(os.path.relpath(blob, link.parent))
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        blob.replace(link)  # on a disk without links, such as exFAT, the snapshot holds the file itself
