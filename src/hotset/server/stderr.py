"""A standard error that never blocks whoever writes to it."""

import atexit
import io
import logging
import os
import select
import sys
import threading
from collections import deque
from typing import TextIO, cast

from hotset.host.terminal import escaped

MAX_BYTES = 1 << 20  # waiting to be written
DRAIN_SECONDS = 1.0


class DroppingStream(io.TextIOBase):
    """Hands text to a thread that writes it to a file. What does not fit is dropped, and later counted in the file.

    Control characters are spelled out, even in a file, since a log is read in a terminal sooner or later.
    """

    def __init__(self, descriptor: int, encoding: str) -> None:
        self._descriptor = descriptor
        self._encoding = encoding
        self._changed = threading.Condition()  # for the three below
        self._waiting: deque[bytes] = deque()
        self._size = 0  # bytes, with those being written
        self._dropped = 0  # lines
        threading.Thread(target=self._main, name="hotset-log", daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        data = escaped(text).encode(self._encoding, "backslashreplace")
        with self._changed:
            if self._dropped or self._size + len(data) > MAX_BYTES:
                self._dropped += text.count("\n")
            else:
                self._waiting.append(data)
                self._size += len(data)
            self._changed.notify_all()
        return len(text)

    def drain(self, seconds: float = DRAIN_SECONDS) -> None:
        """Waits that long at most for everything to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._size or self._dropped), seconds)

    def _main(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._dropped)
                if self._waiting:
                    data = self._waiting.popleft()
                else:
                    notice = f"Dropped {self._dropped} lines of this log, because standard error was not being read.\n"
                    data = notice.encode(self._encoding)
                    self._size += len(data)
                    self._dropped = 0
            self._write_all(data)
            with self._changed:
                self._size -= len(data)
                self._changed.notify_all()

    def _write_all(self, data: bytes) -> None:
        """Writes past Python's buffer, whose lock the interpreter needs in order to exit."""
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # the reader has gone, or the disk is full
                return


def unblock_stderr() -> DroppingStream:
    """Sends `sys.stderr`, and every log that goes there, through a `DroppingStream` for the rest of the process."""
    old = sys.stderr
    stream = DroppingStream(old.fileno(), old.encoding)
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(stream)
    sys.stderr = cast(TextIO, stream)
    atexit.register(stream.drain)
    return stream
