"""The server's life: it binds, serves, and ends on a signal or when the engine fails."""

import asyncio
import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import uvicorn

from hotset.engine.errors import EngineStoppedError
from hotset.host.errors import HotsetError
from hotset.llm import LLM
from hotset.server.app import make_app
from hotset.server.errors import ApiError
from hotset.server.exchange import Service
from hotset.server.guard import Access

log = logging.getLogger(__name__)

FAILED_SECONDS = 3.0  # for which /health reports a failure before the process ends


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is a quick refusal."""
    # asyncio turns off Nagle's algorithm only if the socket names its protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, TypeError) as error:  # TypeError: not a host name at all
        listener.close()
        raise _cannot_listen(host, port, error) from error
    return listener


def _cannot_listen(host: str, port: int, error: Exception) -> HotsetError:
    cause = getattr(error, "strerror", error)
    return HotsetError(f"Cannot listen on {host} port {port} ({cause}). Choose another --port or --host.")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._ticked = asyncio.Event()

    async def on_tick(self, counter: int) -> bool:
        self._ticked.set()
        return await super().on_tick(counter)

    async def until(self, condition: Callable[[], object]) -> None:
        """Looks ten times a second, when uvicorn wakes the loop anyway."""
        while not condition():
            self._ticked.clear()
            await self._ticked.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """`_run` takes them."""
        yield


def serve(llm: LLM, listener: socket.socket, access: Access, drain_seconds: float) -> None:
    """Returns after SIGTERM. Ctrl-C and a failure of the engine are raised once the open requests have been told."""
    llm.chats.warm()
    with closing(Service(llm)) as service:
        config = uvicorn.Config(
            make_app(service, access),
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_level="error",
            proxy_headers=False,
            timeout_keep_alive=120,  # longer than clients keep theirs, so that none reuses a connection as it closes
            timeout_graceful_shutdown=2,
        )
        config.load()
        # When a round ends the engine needs the GIL back soon, and a full collection would hold it for many rounds.
        sys.setswitchinterval(2e-4)
        gc.freeze()
        signals = asyncio.run(_run(_Server(config), service, listener, drain_seconds))
    if llm.engine.failure is not None:
        raise EngineStoppedError(f"The engine failed, so the server has stopped: {llm.engine.failure}")
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


async def _run(server: _Server, service: Service, listener: socket.socket, drain_seconds: float) -> list[int]:
    loop = asyncio.get_running_loop()
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.append, number)
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:  # another server bound it too, and loaded sooner
        raise _cannot_listen(host, port, error) from error
    log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    await asyncio.gather(server.serve([listener]), _stop(server, service, signals, drain_seconds))
    return signals


async def _stop(server: _Server, service: Service, signals: list[int], drain_seconds: float) -> None:
    await server.until(lambda: signals or service.state != "ok")
    service.draining = True
    if signals == [signal.SIGTERM]:
        log.info("Draining: %d requests are open.", len(service.open))
        deadline = time.monotonic() + drain_seconds
        await server.until(lambda: not service.open or len(signals) > 1 or time.monotonic() > deadline)
    elif not signals:
        await asyncio.sleep(FAILED_SECONDS)
    for exchange in service.open:
        exchange.interrupt(ApiError(503, "The server was shut down before the reply was complete."))
    server.should_exit = True
