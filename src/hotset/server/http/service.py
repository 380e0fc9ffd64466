"""What the requests of one server share, and the limits on all of them together."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from hotset.llm import LLM
from hotset.server.apis.common.job import Served
from hotset.server.http.connections import Connections
from hotset.server.http.metrics import Metrics
from hotset.server.http.workers import Workers
from hotset.server.protocol.errors import ApiError

MAX_BYTES_IN_FLIGHT = 128 << 20  # of bodies that are arriving or being prepared
SMALL_BYTES = 64 << 10  # a body of up to this is never refused for lack of room
LARGE_BYTES = 1 << 20  # a body of more waits for threads of its own

_SPARE_CONNECTIONS = 4  # that replies may not take, so that /health can be asked

T = TypeVar("T")


class OpenRequest(Protocol):
    """A request, from the end of its headers to the end of its reply."""

    uploading: bool

    def interrupt(self, cause: Exception) -> None: ...


class Service:
    """What requests share. It belongs to the event loop's thread."""

    def __init__(self, llm: LLM, parse_special: bool = True) -> None:
        self.llm = llm
        self.served = Served(llm, parse_special)
        self.metrics = Metrics(llm)
        self.open: set[OpenRequest] = set()
        self.draining = False
        self.bytes_in_flight = 0
        self._max_requests = llm.config.parallel + llm.config.max_queue
        self.connections = Connections(self._max_requests)
        self._bodies: dict[OpenRequest, int] = {}  # bytes
        self._preparing = 0
        self._workers = Workers(width=4, max_threads=16)
        self._large_workers = Workers(width=1, max_threads=2)  # few, since parsing takes several times a body's size

    @property
    def state(self) -> str:
        if self.llm.engine.state != "ok":
            return self.llm.engine.state
        if self.draining:
            return "draining"
        return "stalled" if self._workers.stalled or self._large_workers.stalled else "ok"

    def admit(self, request: OpenRequest) -> None:
        if self.draining:
            raise _shutting_down()
        self.open.add(request)

    def drain(self) -> None:
        """Refuses new requests from now on, and those whose bodies have not arrived."""
        self.draining = True
        for request in self.open:
            if request.uploading:
                request.interrupt(_shutting_down())

    def hold(self, request: OpenRequest, size: int) -> None:
        """Counts more bytes of a body. Past the limit, the largest body that is still arriving is refused."""
        self._bodies[request] = self._bodies.get(request, 0) + size
        self.bytes_in_flight += size
        if self.bytes_in_flight <= MAX_BYTES_IN_FLIGHT:
            return
        largest = max((sender for sender in self._bodies if sender.uploading), key=self._bodies.__getitem__)
        if self._bodies[largest] > SMALL_BYTES:
            self.release(largest)
            message = f"The bodies in flight exceed the limit of {MAX_BYTES_IN_FLIGHT >> 20} MiB in all. Retry soon."
            largest.interrupt(ApiError(429, message))

    def release(self, request: OpenRequest) -> None:
        self.bytes_in_flight -= self._bodies.pop(request, 0)

    async def prepare(self, work: Callable[[], T], size: int) -> T:
        """Runs the slow work on a body of `size` bytes in a thread. Its queue is bounded as the engine's is."""
        if self._preparing >= self._max_requests:
            raise ApiError(429, f"{self._preparing} requests are open already. Retry soon, or raise --max-queue.")
        if sum(not request.uploading for request in self.open) > self.connections.limit - _SPARE_CONNECTIONS:
            raise ApiError(429, "The server is at its limit of connections. Retry soon, or raise `ulimit -n`.")
        self._preparing += 1
        try:
            return await (self._large_workers if size > LARGE_BYTES else self._workers).run(work)
        finally:
            self._preparing -= 1


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Retry when it is back.")
