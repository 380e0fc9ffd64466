"""The threads that parse, render and tokenise requests, away from the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from hotset.server.http.countdown import Countdown
from hotset.server.protocol.errors import ApiError

SLOW_SECONDS = 1.0  # after which a job no longer holds up the next
STUCK_SECONDS = 60.0

T = TypeVar("T")


class Workers:
    """Runs `width` jobs at once, and more beside those that are slow, up to `max_threads` in all.

    A thread cannot be stopped. So each is a daemon, which the process does not wait for, and counts until it ends.
    """

    def __init__(self, width: int, max_threads: int) -> None:
        self._max_threads = max_threads
        self._turns = asyncio.Semaphore(width)
        self._threads = asyncio.Semaphore(max_threads)
        self._stuck: set[threading.Thread] = set()

    @property
    def stalled(self) -> bool:
        """Whether every thread is stuck."""
        return len(self._stuck) == self._max_threads

    async def run(self, work: Callable[[], T]) -> T:
        """Waits for a turn, and then for the result. If this is cancelled, work that has begun goes on."""
        if self.stalled:
            raise ApiError(503, "Every thread that prepares requests is stuck. Restart the server.")
        loop = asyncio.get_running_loop()
        ended = asyncio.Event()
        results: list[T] = []
        errors: list[Exception] = []
        watchdog = Countdown()

        def main() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            except BaseException as error:  # a panic in a library written in Rust
                errors.append(RuntimeError(repr(error)))
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(end, threading.current_thread())

        def end(thread: threading.Thread) -> None:
            watchdog.stop()
            self._stuck.discard(thread)
            self._threads.release()
            ended.set()

        async with self._turns:
            await self._threads.acquire()
            thread = threading.Thread(target=main, name="hotset-prepare", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                self._threads.release()
                raise ApiError(503, "The server cannot start a thread, for lack of memory. Retry soon.") from None
            watchdog.start(STUCK_SECONDS, partial(self._stuck.add, thread))
            with suppress(TimeoutError):
                async with asyncio.timeout(SLOW_SECONDS):
                    await ended.wait()
        await ended.wait()
        if errors:
            raise errors.pop()  # left in the list, it would form a cycle with its traceback
        return results.pop()
