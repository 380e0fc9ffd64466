"""A request's events as an iterator, for a caller that has a thread to wait in."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

from hotset.engine.events import Event, Result, Sink
from hotset.engine.requests.request import Request
from hotset.host.errors import HotsetError


class _Inbox(SimpleQueue[Event]):
    """The queue of events. It is apart from the stream, which the engine must not keep alive."""

    every_event = True

    def take(self, event: Event) -> None:
        if self.every_event or event.last:
            self.put(event)


class Stream:
    """A reply's events. Closing it, dropping it, or an interrupt while it waits, cancels the request."""

    _request: Request | None = None

    def __init__(self, submit: Callable[[Sink], Request]) -> None:
        self._submit = submit  # kept, so that the model stays open while its stream is read
        self._events = _Inbox()
        self._request = submit(self._events.take)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            while self._request is not None:
                event = self._events.get()
                if event.last:
                    self._request = None
                if event.error is not None:
                    raise event.error
                if event.last or event.tokens:
                    return event
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def result(self) -> Result:
        """Waits for the end, without waking for each token: that would take a core from the thread pool each step."""
        self._events.every_event = False
        with self:
            for event in self:
                if event.result is not None:
                    return event.result
        raise HotsetError("This stream has been closed or read to its end. Start another.")

    def close(self) -> None:
        request = self._request
        self._request = None
        if request is not None:
            request.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()
