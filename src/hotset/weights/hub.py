"""Downloads from the Hugging Face hub into its usual cache, after checking that the model will be of use."""

import fnmatch
import logging
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from hotset.host.errors import HotsetError, HubError
from hotset.host.memory import available_memory, format_size
from hotset.weights.convert.checkpoint import INDEX, SINGLE, weight_files
from hotset.weights.convert.config import Config
from hotset.weights.families import check_family
from hotset.weights.formats import Format
from hotset.weights.gguf import FormatError, entry_format
from hotset.weights.header import parse_header, peek_family
from hotset.weights.listing import choose_gguf, table_name
from hotset.weights.storage import check_room

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 20
HEADER_BYTES = 16 << 20  # enough for the header of a GGUF with the largest vocabulary in use

# What conversion reads, besides config.json and the weights.
SIDE_FILES = (
    INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)


def fetch_checkpoint(repo: str, *, families: Collection[str], progress: bool) -> Path:
    """The folder of a repository's safetensors checkpoint."""
    return Repo(repo, families, progress).fetch_checkpoint()


class Repo:
    """A repository's newest revision, or if the hub cannot be asked, the newest that was downloaded."""

    def __init__(self, name: str, families: Collection[str], progress: bool) -> None:
        self._name, self._families, self._progress = name, families, progress
        try:
            with self._explained():
                info = hub.HfApi().model_info(name, timeout=TIMEOUT_SECONDS)
        except HubError:
            snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*")
            if (folder := max(snapshots, key=os.path.getmtime, default=None)) is None:
                raise
            self.revision = folder.name
            self.files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            if not any(file.endswith((".gguf", ".safetensors")) for file in self.files):
                raise
        else:
            self._name, self.revision = info.id, info.sha or "main"
            self.files = [sibling.rfilename for sibling in info.siblings or []]

    @property
    def has_checkpoint(self) -> bool:
        return "config.json" in self.files and (INDEX in self.files or SINGLE in self.files)

    def fetch_gguf(self, quant: str | None) -> list[Path]:
        """With no quant named, passes over those that turn out to hold a format that hotset does not read."""
        files = set(self.files)
        while True:
            shards = choose_gguf(files, quant)
            first = PurePosixPath(shards[0])
            shards += files & {str(first.with_name(table_name(first.name)))}
            size, absent = self._measure(shards)
            try:
                if absent:
                    self._check_header(shards[0])
                    self._check_memory(size)
                return self._download(shards, absent, {})
            except FormatError:
                files -= set(shards)
                if quant or not choose_gguf(files, None):
                    raise

    def fetch_files(self, files: list[str]) -> list[Path]:
        return self._download(files, self._measure(files)[1], {})

    def fetch_checkpoint(self, converted: tuple[Path, Format] | None = None) -> Path:
        """`converted` is where a conversion will go and its format, if hotset is about to run the model."""
        if not self.has_checkpoint:
            raise HotsetError(f"{self._name}: the repository has no safetensors checkpoint. Choose one that has.")
        folder = self._fetch("config.json", progress=False).parent
        config = Config(folder, self._name)
        check_family(self._name, config.family, self._families)
        config.settings()  # refuses what the converter does not implement
        for file in (file for pattern in SIDE_FILES for file in fnmatch.filter(self.files, pattern)):
            self._fetch(file, progress=False)
        weights = weight_files(folder) if INDEX in self.files else [SINGLE]
        size, absent = self._measure(weights)
        also = {}
        if converted:
            also[converted[0]] = converted[1].nbytes(size // config.weight_bytes)
            if absent:
                self._check_memory(also[converted[0]])
        self._download(weights, absent, also)
        return folder

    def _measure(self, files: list[str]) -> tuple[int, int]:
        """Bytes in all, and bytes still to download."""
        with self._explained():
            found = [hub.hf_hub_download(self._name, file, revision=self.revision, dry_run=True) for file in files]
        return sum(file.file_size or 0 for file in found), sum(
            file.file_size or 0 for file in found if file.will_download
        )

    def _check_header(self, file: str) -> None:
        start = bytearray()
        url = hub.hf_hub_url(self._name, file, revision=self.revision)
        headers = {**build_hf_headers(), "Range": f"bytes=0-{HEADER_BYTES - 1}"}
        with (
            self._explained(),
            hub.get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
            ) as reply,
        ):
            hub.hf_raise_for_status(reply)
            for chunk in reply.iter_bytes():
                start += chunk
                if len(start) >= HEADER_BYTES:  # a mirror may ignore the range
                    break
        source = f"{self._name}/{file}"
        if family := peek_family(bytes(start)):
            check_family(source, family, self._families)
        try:
            entries = parse_header(bytes(start), source).entries
        except HotsetError:
            if family:  # only a longer header, which is checked when the file is opened
                return
            raise
        for entry in entries:
            entry_format(source, entry)

    def _check_memory(self, size: int) -> None:
        if size > (memory := available_memory()):
            log.warning(
                "%s takes %s, and %s of memory is free. Experts that do not fit will be read from disk, more slowly.",
                self._name,
                format_size(size),
                format_size(memory),
            )

    def _download(self, files: list[str], size: int, also: dict[Path, int]) -> list[Path]:
        needs = {Path(constants.HF_HUB_CACHE): size, **also}
        check_room(self._name, needs, "set HF_HOME and XDG_CACHE_HOME to folders on another disk")
        if size and self._progress:
            print(f"Downloading {self._name} ({format_size(size)})", file=sys.stderr)
        return [self._fetch(file, self._progress) for file in files]

    def _fetch(self, file: str, progress: bool) -> Path:
        bar: Any = None if progress else partial(tqdm, disable=True)
        with self._explained():
            return Path(hub.hf_hub_download(self._name, file, revision=self.revision, tqdm_class=bar))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client lets through its HTTP library's errors, and its downloader's
            raise HubError(f"{self._name}: {_explain(error, self._name)}") from error


def _explain(error: BaseException, repo: str) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return f"the model is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then run `hf auth login`."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"the repository lacks {error.response.url.path.rpartition('/')[2]}. Choose another model or quant."
    if status in (401, 404) or isinstance(error, errors.HFValidationError):
        return (
            "there is no such file or folder, and no such model on the hub. "
            "Check the name, and if the model is private, run `hf auth login`."
        )
    if status:
        return f"the hub refused (HTTP {status}). Try again later, or pass a local file or folder."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "the model is not on this machine, and HF_HUB_OFFLINE is set. Unset it, or pass a local file or folder."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"cannot write to {constants.HF_HUB_CACHE} ({error.strerror}). Set HF_HOME to another folder."
    cause = str(error).partition("\n")[0][:200] or type(error).__name__
    return f"the download failed ({cause}). Check the network and try again, or pass a local file or folder."
