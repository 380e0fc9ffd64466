"""One request, from its body to its last byte, whatever the API."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from hotset.engine import request as engine
from hotset.engine.events import Event, Progress, Result
from hotset.llm import LLM
from hotset.server.body import read_body
from hotset.server.errors import ApiError, as_api_error
from hotset.server.job import Body, Frames, Job, Reply
from hotset.server.metrics import Metrics
from hotset.server.wire import Json, frame, json_response

PING_SECONDS = 5.0  # of silence in a stream
# Between two writes of a stream. Waking this thread and the client costs the pool 0.7 ms where it has every core.
GAP_SECONDS = 0.05
HOLD_SECONDS = 2 * GAP_SECONDS  # at most; rounds shorter than the gap always write sooner
START_SECONDS = 0.2  # that a stream's first event waits for the count of cached tokens

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]

T = TypeVar("T")


class Service:
    """What requests share. It belongs to the event loop's thread."""

    def __init__(self, llm: LLM) -> None:
        self.llm, self.metrics = llm, Metrics(llm)
        self.open: set[Exchange] = set()
        self.draining = False
        self._most = llm.config.parallel + llm.config.max_queue
        self._preparing = 0
        self._threads = ThreadPoolExecutor(4, "hotset-prepare")

    @property
    def state(self) -> str:
        return "draining" if self.draining and self.llm.engine.state == "ok" else self.llm.engine.state

    async def prepare(self, work: Callable[[], T]) -> T:
        """Parsing, rendering and tokenising, away from the streams. Their queue is bounded as the engine's is."""
        if self.draining:
            raise ApiError(503, "The server is shutting down. Retry when it is back.")
        if self._preparing >= self._most:
            raise ApiError(429, f"{self._preparing} requests are open already. Retry soon, or raise --max-queue.")
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._preparing -= 1

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Exchange:
    """An ASGI response. It ends with the reply, an error in the API's form, or the client's leaving."""

    def __init__(self, service: Service, kind: type[Body], request: Request) -> None:
        self._service, self._kind, self._request = service, kind, request
        self._loop = asyncio.get_running_loop()
        self._running: list[engine.Request] = []
        self._events: deque[tuple[int, Event]] = deque()  # the engine's thread appends
        self._quiet_until = 0.0  # that thread's own
        self._wake = asyncio.Event()
        self._interruption: Exception | None = None
        self._reply: Reply | None = None
        self._stream = False
        self._began = False  # the stream's headers have gone

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            data = await read_body(self._request)
            with self._watched(receive):
                job = await self._service.prepare(partial(self._submit, data))
                await self._answer(job.reply)
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._fail(as_api_error(error))
        finally:  # these point back here, and the collector may not come for hundreds of long prompts
            self._running, self._interruption = [], None

    def interrupt(self, cause: Exception) -> None:
        self._interruption = self._interruption or cause
        self._cancel()
        self._wake.set()

    @contextmanager
    def _watched(self, receive: Receive) -> Iterator[None]:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.interrupt(ClientDisconnect())

        watcher = self._loop.create_task(watch())
        self._service.open.add(self)
        try:
            yield
        finally:
            watcher.cancel()
            self._cancel()
            self._service.open.remove(self)

    def _cancel(self) -> None:
        for request in list(self._running):
            request.cancel()

    def _submit(self, data: bytes) -> Job:
        """On a worker thread."""
        llm, body = self._service.llm, self._kind.parse(data)
        job = body.job(llm)
        self._reply, self._stream = job.reply, body.stream
        seed = llm.sampling.updated(job.sampling).seed
        for choice, prompt in enumerate(job.prompts):
            if self._interruption:
                break
            sampling: Json = job.sampling | {"seed": None if seed is None else (seed + choice) % 2**64}
            self._running.append(llm.submit(prompt, partial(self._post, choice), logprobs=job.logprobs, **sampling))
        return job

    def _post(self, choice: int, event: Event) -> None:
        """On the engine's thread, just as a window starts: the best time for this loop to take the GIL."""
        self._events.append((choice, event))
        if not event.last:
            if not (self._stream and (event.parts or event.progress)) or (now := time.monotonic()) < self._quiet_until:
                return
            self._quiet_until = now + GAP_SECONDS if event.parts else 0.0
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._notice, event)

    def _notice(self, event: Event) -> None:
        if event.result is not None:  # even if the client has left
            self._service.metrics.record(self._request.scope["path"], event.result)
        self._wake.set()

    async def _wait(self, deadline: float) -> None:
        if not (self._events or self._interruption):
            self._wake.clear()
            timer = self._loop.call_at(deadline, self._wake.set)
            await self._wake.wait()
            timer.cancel()
        if self._interruption:
            raise self._interruption

    async def _answer(self, reply: Reply) -> None:
        await self._begin()
        await self._wait(self._loop.time() + START_SECONDS)
        known = (event.progress for choice, event in self._events.copy() if event.progress and not choice)
        await self._write(reply.start(next(known, Progress(0, self._running[0].prompt_length, 0))))
        results: dict[int, Result] = {}
        due = look = self._loop.time() + PING_SECONDS
        written = -math.inf
        while len(results) < len(self._running):
            await self._wait(look)
            events = [self._events.popleft() for _ in range(len(self._events))]
            wrote, now = await self._write(_frames(reply, events, results)), self._loop.time()
            written = now if wrote else written
            if wrote or now >= due:
                due = now + PING_SECONDS
                if not wrote:
                    await self._write(reply.ping())
            # What comes in the gap wakes nobody, and must not wait for a slow round or the end of a call.
            look = written + HOLD_SECONDS if now < written + HOLD_SECONDS else due
            for _, event in events:
                if event.error is not None:
                    raise event.error
        ordered = [results[choice] for choice in sorted(results)]
        await self._write(reply.finish(ordered), last=True)
        if not self._stream:
            await json_response(reply.whole(ordered))(self._request.scope, self._request.receive, self._send)

    async def _fail(self, error: ApiError) -> None:
        response = self._service.metrics.refusal(self._request, error)
        reply = self._reply
        if reply and self._stream and not self._began and reply.streams_refusal(error):
            await self._begin()
            await self._write(reply.start(Progress(0, 0, 0)))
        if reply and self._began:
            await self._write(reply.fail(error), last=True)
        else:
            await response(self._request.scope, self._request.receive, self._send)

    async def _begin(self) -> None:
        if self._stream:
            self._began = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def _write(self, frames: Frames, last: bool = False) -> bool:
        """Whether there was anything to send. A reply that is not streamed is built by the same frames."""
        text = "".join(frame(data) for data in frames if self._stream)
        if text:
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
        return bool(text)


def _frames(reply: Reply, events: list[tuple[int, Event]], results: dict[int, Result]) -> Frames:
    for choice, event in events:
        yield from reply.add(choice, event)
        if event.result is not None:
            results[choice] = event.result
