"""Connections: how many may be open, and how long each may keep the server waiting."""

import asyncio
import contextlib
import errno
import logging
import math
import resource
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from hotset.server.http.countdown import Countdown

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024  # besides one for each request that the engine can hold
MAX_HEADER_BYTES = 64 << 10
HEADER_SECONDS = 30.0  # from a connection's opening, or from the first byte of a later request
IDLE_SECONDS = 120  # between requests; longer than clients keep theirs, so that none reuses a connection as it closes
READ_SECONDS = 60.0  # that a client may leave its reply unread, once the socket's buffers are full
LINGER_SECONDS = 30.0  # for the rest of a body that has been refused

_SPARE_FILES = 16  # for lazy imports, and for what /metrics reads
_FEWEST_CONNECTIONS = 8
_READ_BYTES = 16 << 10  # parsed in one turn of the loop; in chunks of one byte, that takes 30 ms
_MAX_PIPELINED_BYTES = 1 << 20
_WARNING_SECONDS = 60.0  # between two warnings of one kind
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Connections:
    """Accepts connections. At the limit, each new one replaces the one that has kept the server waiting longest."""

    def __init__(self, requests: int, files_each: int = 1) -> None:
        """Sets the limit on connections. `requests` is how many the engine can hold. A relayed one takes two files."""
        self.open: set[Connection] = set()
        self.buffer = memoryview(bytearray(_READ_BYTES))  # shared, since each read is copied out at once
        self._wanted = MAX_CONNECTIONS + requests
        self._other_files = len(list(Path("/proc/self/fd").iterdir())) + _SPARE_FILES
        self._files_each = files_each
        self._warned: dict[str, float] = {}

    @property
    def limit(self) -> int:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return max(_FEWEST_CONNECTIONS, min(self._wanted, (files - self._other_files) // self._files_each))

    async def accept(self, listener: socket.socket, make: Callable[[], "Connection"]) -> None:
        """Runs until it is cancelled. asyncio's own server would accept until no file could be opened."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await loop.sock_accept(listener)
            except OSError as error:  # any other is the fault of one connection
                if error.errno in _EXHAUSTED:
                    self.warn("Cannot accept a connection (%s). Raise `ulimit -n`.", error.strerror)
                    self._evict()
                await asyncio.sleep(0.01)
                continue
            while len(self.open) >= self.limit:
                self.warn("%d connections are open, which is the limit, so idle ones are being closed.", len(self.open))
                await asyncio.sleep(0 if self._evict() else 0.05)
            try:
                await loop.connect_accepted_socket(make, accepted)
            except OSError:
                accepted.close()

    async def close(self, seconds: float) -> None:
        """Gives clients that long to finish sending and to read their last bytes, and then cuts them off."""
        deadline = time.monotonic() + seconds
        while any(connection.busy for connection in self.open) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        for connection in self.open:
            if connection.busy:
                connection.transport.abort()

    def warn(self, message: str, *values: object) -> None:
        """Logs a warning, unless one of its kind was logged lately."""
        now = time.monotonic()
        if now - self._warned.get(message, -math.inf) >= _WARNING_SECONDS:
            self._warned[message] = now
            log.warning(message, *values)

    def _evict(self) -> bool:
        waiting = [connection for connection in self.open if connection.awaits_client]
        if waiting:
            min(waiting, key=lambda connection: connection.heard).transport.abort()
        return bool(waiting)


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's HTTP/1.1 with time limits. Its other parser, httptools, loses the body after `Upgrade: h2c`."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.heard = time.monotonic()  # when the client last sent anything
        self._all = connections
        self._inner: ASGIApp = self.app
        self.app = self._run
        self._sending = Countdown()  # of headers, or of a refused body; intake.py times the other bodies
        self._reading = Countdown()
        self._between_requests = False
        self._pipelined = 0  # bytes sent ahead of their turn

    @property
    def busy(self) -> bool:
        """Whether a request or its reply is under way."""
        return self._answering or self.flow.write_paused

    @property
    def awaits_client(self) -> bool:
        """Whether the next move is the client's."""
        return not self._answering or self._uploading or self.flow.write_paused

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _uploading(self) -> bool:
        return self.conn.their_state is h11.SEND_BODY

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._all.open.add(self)
        transport.set_write_buffer_limits(0)  # or a few unread bytes could keep a closing connection for ever
        self._sending.start(HEADER_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._all.open.discard(self)
        self._unset_keepalive_if_required()
        self._sending.stop()
        self._reading.stop()
        self.app = self._inner  # `_run` points back here

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._all.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.heard = time.monotonic()
        if self._between_requests:
            self._between_requests = False
            self._sending.start(HEADER_SECONDS, self.transport.abort)
        if self._answering and not self._uploading:
            self._pipelined += nbytes
            if self._pipelined > _MAX_PIPELINED_BYTES:  # HTTP has the client send them again on a new connection
                self.cycle.keep_alive = False
                return
        self.data_received(bytes(self._all.buffer[:nbytes]))

    def on_response_complete(self) -> None:
        self._between_requests = True
        self._sending.stop()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading.start(READ_SECONDS, self._drop_reader)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reading.stop()

    def send_400_response(self, msg: str) -> None:
        """Answers what is not HTTP. It may come in a body, after the reply has begun."""
        self._all.warn("A client sent something that is not HTTP/1.1. Check that its URL begins with http://.")
        if self._answering:
            self.cycle.disconnected = True
        with contextlib.suppress(h11.LocalProtocolError):
            super().send_400_response(f"This is not HTTP/1.1, or its headers are over {MAX_HEADER_BYTES >> 10} KiB.")
        self.transport.close()

    def _drop_reader(self) -> None:
        self._all.warn("Closed a connection whose client had read nothing for %g s.", READ_SECONDS)
        self.transport.abort()

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app on a request whose headers have arrived."""
        self._between_requests = False
        self._sending.stop()

        async def send_lingering(message: Message) -> None:
            # Most clients send all before they read, and would see a reset in place of an early refusal.
            if self._uploading and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                self._sending.start(LINGER_SECONDS, self.transport.abort)
                while (await receive()).get("more_body"):
                    pass
                message = {"type": "http.response.body"}
            await send(message)

        await self._inner(scope, receive, send_lingering)
