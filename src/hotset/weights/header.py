"""The header of one GGUF file, parsed from its bytes. Nothing in it is believed before it is checked."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hotset.host.errors import HotsetError

MAGIC = b"GGUF"
FETCH_AGAIN = "Download or convert it again."

# Far above any real model, and low enough that a damaged count costs little time or memory.
MAX_BYTES = 256 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_STRINGS = 1 << 22

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}

_CONVERT = "Pass the Hugging Face folder that holds it, with its config.json and tokenizer."
_FOREIGN = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model itself. Run `git lfs pull`, or pass the hub name."),
    ((b"<!doctype", b"<html", b"<?xml"), "a web page, not a model. Download the file itself, or pass the hub name."),
    ((b"lmgg", b"fmgg", b"tjgg", b"algg"), "in the old GGML format, which GGUF replaced. Get a GGUF of the model."),
    ((b"pk\x03\x04", b"\x80\x02"), "a PyTorch checkpoint or a zip archive. Get the model as GGUF or safetensors."),
    (b"{", "JSON, not a model. Pass a GGUF file, or the Hugging Face folder that holds this one."),
)


class ShortHeaderError(HotsetError):
    """The header goes on past the bytes that were given."""


class Entry(NamedTuple):
    """A tensor as the header lists it."""

    name: str
    shape: tuple[int, ...]  # PyTorch order
    type: int
    offset: int  # bytes from the start of the data


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: list[Entry]
    alignment: int
    end: int  # the data starts here, once rounded up to the alignment


def unreadable_ollama_layout(source: object, layout: str) -> HotsetError:
    return HotsetError(
        f"{source}: the model is in a layout of Ollama's own, with {layout}, which hotset does not read. "
        "Run `ollama pull` for a newer copy, or get a GGUF of it from the hub."
    )


def damaged(source: object, cause: str) -> HotsetError:
    return HotsetError(f"{source}: the file is damaged: {cause}. {FETCH_AGAIN}")


def parse_header(data: bytes | mmap.mmap, source: object) -> Header:
    """Parses the header at the start of `data`. `source` names the file in messages."""
    cursor = _Cursor(data, source)
    n_tensors, n_keys = cursor.counts()
    metadata: dict[str, Any] = {}
    for key, value in cursor.pairs(n_keys):
        if key in metadata:
            raise damaged(source, f"the key {key!r} appears twice")
        metadata[key] = value
    entries = [cursor.entry() for _ in range(n_tensors)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(source, "general.alignment is not a power of two")
    return Header(metadata, entries, alignment, cursor.position)


def peek_family(start: bytes) -> str | None:
    """Returns the architecture, if a file's first bytes tell it."""
    cursor = _Cursor(start, "")
    with suppress(HotsetError):
        _, n_keys = cursor.counts()
        for key, value in cursor.pairs(n_keys):
            if key == "general.architecture":
                return str(value)
    return None


def _identify(start: bytes) -> str:
    """Says what a file without the magic number is, and what to do about it."""
    if not start:
        return f"empty. {FETCH_AGAIN}"
    if start[4:9] == b"\0\0\0\0{":
        return f"in safetensors format, not GGUF. {_CONVERT}"
    known = (advice for signs, advice in _FOREIGN if start.lstrip().lower().startswith(signs))
    return next(known, "not a GGUF model. Pass a GGUF file, a Hugging Face folder or a hub name.")


class _Cursor:
    """Reads a header's fields in turn, and never past its end."""

    def __init__(self, data: bytes | mmap.mmap, source: object) -> None:
        self._data = data
        self._source = source
        self._limit = min(len(data), MAX_BYTES)
        self.position = 0

    def counts(self) -> tuple[int, int]:
        """Checks the magic number and version, and gives the numbers of tensors and of keys."""
        if self._data[:4] != MAGIC:
            raise HotsetError(f"{self._source}: the file is {_identify(self._data[:256])}")
        self.position = len(MAGIC)
        version = self._scalar("I")
        if version in (2 << 24, 3 << 24):
            raise HotsetError(f"{self._source}: the file is for big-endian machines. Get the little-endian one.")
        if version not in (2, 3):
            raise HotsetError(
                f"{self._source}: the file is GGUF version {version}, and hotset reads versions 2 and 3. "
                "Convert the model again from its Hugging Face folder."
            )
        return self._count("tensors", MAX_TENSORS), self._count("keys", MAX_KEYS)

    def pairs(self, count: int) -> Iterator[tuple[str, Any]]:
        for _ in range(count):
            key = self._name()
            yield key, self._value(key)

    def entry(self) -> Entry:
        name = self._name()
        rank = self._scalar("I")
        if not 1 <= rank <= 4:
            raise damaged(self._source, f"the tensor {name!r} has {rank} dimensions")
        shape = tuple(self._scalar("Q") for _ in range(rank))[::-1]
        return Entry(name, shape, self._scalar("I"), self._scalar("Q"))

    def _value(self, key: str) -> Any:
        kind = self._scalar("I")
        if kind in _SCALARS:
            return self._scalar(_SCALARS[kind])
        if kind == _STRING:
            return self._strings(1)[0]
        if kind == _ARRAY:
            kind = self._scalar("I")
            if kind == _STRING:
                return self._strings(self._count(f"strings in {key!r}", MAX_STRINGS))
            if kind in _SCALARS:
                dtype = np.dtype("<" + _SCALARS[kind])
                return np.frombuffer(self._take(self._scalar("Q") * dtype.itemsize), dtype)
        raise damaged(self._source, f"the key {key!r} has values of unknown type {kind}")

    def _name(self) -> str:
        return self._take(self._count("bytes in a name", 1024)).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        # Written out, because this loop over the vocabulary is nearly all the time that opening a file takes.
        data = self._data
        limit = self._limit
        end = self.position
        read_length = struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                start = end + 8
                end = start + read_length(data, end)[0]
                if end > limit:
                    raise self._overrun()
                strings.append(data[start:end].decode("utf-8", "replace"))
        except struct.error:
            raise self._overrun() from None
        self.position = end
        return strings

    def _count(self, what: str, most: int) -> int:
        count: int = self._scalar("Q")
        if count > most:
            raise damaged(self._source, f"it claims {count:,} {what}")
        return count

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _take(self, size: int) -> bytes:
        if self.position + size > self._limit:
            raise self._overrun()
        self.position += size
        return self._data[self.position - size : self.position]

    def _overrun(self) -> HotsetError:
        return ShortHeaderError(f"{self._source}: the header is cut short or damaged. {FETCH_AGAIN}")
