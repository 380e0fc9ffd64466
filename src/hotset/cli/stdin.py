"""Reads prompts from standard input, as UTF-8 and nothing else."""

import fcntl
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hotset.host.errors import HotsetError

MAX_BYTES = 32 << 20  # more than any context holds
_CONVERT = "Convert it first, as with `iconv -f UTF-16 -t UTF-8` or `iconv -f cp1252 -t UTF-8`."


def decoded(data: bytes, source: str) -> str:
    """Decodes UTF-8, less any byte order mark. `source` is how an error names the data."""
    if len(data) > MAX_BYTES:
        raise HotsetError(f"{source} is over the limit of {MAX_BYTES >> 20} MiB. Give a shorter text.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        cause = f"it has the byte {error.object[error.start]:#04x} at offset {error.start}"
        raise HotsetError(f"{source} is not UTF-8: {cause}, so it may be UTF-16 or cp1252. {_CONVERT}") from None
    if "\0" in text:
        raise HotsetError(f"{source} is not UTF-8 text: it has NUL bytes, so it may be UTF-16 or binary. {_CONVERT}")
    return text


def checked_text(text: str, source: str) -> str:
    """Refuses an argument or a typed line in which Python has kept bytes that it could not decode."""
    return decoded(text.encode("utf-8", "surrogateescape"), source)


def read_all() -> str:
    with _explained():
        return decoded(sys.stdin.buffer.read(MAX_BYTES + 1), "Standard input")


def read_lines() -> Iterator[str]:
    """Gives each line as soon as it has come, so that another program can hold a conversation."""
    with _explained():
        for number, line in enumerate(iter(lambda: sys.stdin.buffer.readline(MAX_BYTES + 1), b""), 1):
            yield decoded(line, f"Line {number} of standard input")


def has_unread_input() -> bool:
    """Whether a pipe or a file holds input now. Nothing is read or awaited, since the input may be a script's own."""
    with suppress(OSError, ValueError):
        return not sys.stdin.isatty() and any(fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, bytes(4)))
    return False


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HotsetError(f"Cannot read standard input ({error.strerror}). Give it a pipe or a file.") from error
