"""A request that generates, from its submission to its last byte, whatever the API."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from starlette.requests import ClientDisconnect, Request

from hotset.engine.events import Event, Progress, Result
from hotset.engine.requests import request as engine
from hotset.server.apis.common.job import Body, Frames, Reply
from hotset.server.http.intake import Intake
from hotset.server.http.progress import PrefillLog
from hotset.server.http.service import Service
from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.wire import UNBUFFERED_HEADERS, Json, frame_pieces, json_pieces, line_pieces

PING_SECONDS = 5.0  # of silence in a stream
# Between two writes of a stream. Waking this thread and the client costs the pool 0.7 ms where it has every core.
GAP_SECONDS = 0.05
HOLD_SECONDS = 2 * GAP_SECONDS  # at most; steps shorter than the gap always write sooner
START_SECONDS = 0.2  # that a stream's first event waits for the count of cached tokens
WRITE_BYTES = 64 << 10  # after which a reply lets the others have the event loop
# An event with 100 logprobs takes 11 KiB until the reply has packed it.
PACK_EVENTS = 32
MAX_UNSENT_EVENTS = 16_384

_JSON_HEADERS = [(b"content-type", b"application/json")]
_EVENTS_TYPE = (b"content-type", b"text/event-stream; charset=utf-8")
_LINES_TYPE = (b"content-type", b"application/x-ndjson")


class Exchange(Intake[Reply]):
    """Submits a request's choices to the engine, and sends their events on as its API's reply."""

    _service: Service

    def __init__(self, service: Service, kind: type[Body], request: Request) -> None:
        super().__init__(service, request)
        self._kind = kind
        self._running: list[engine.Request] = []
        self._events: deque[tuple[int, Event]] = deque()  # the engine's thread appends
        self._quiet_until = 0.0  # that thread's own
        self._wake = asyncio.Event()
        self._reply: Reply | None = None
        self._stream = False
        self._began = False  # the headers have gone
        self._progress: dict[int, Progress] = {}  # by choice; the engine's thread writes this and the next two
        self._generated = 0
        self._prefills: defaultdict[int, PrefillLog] = defaultdict(partial(PrefillLog, request.scope["path"]))

    def interrupt(self, cause: Exception) -> None:
        super().interrupt(cause)
        self._cancel()
        self._wake.set()

    def describe(self) -> Json:
        if not self._running:
            return self._entry("preparing")
        progress = self._progress.copy().values()
        state = "decode" if self._generated else "prefill" if progress else "queued"
        return self._entry(state) | {
            "prompt_tokens": sum(len(request.prompt.tokens) for request in self._running),
            "cached_tokens": sum(one.cached for one in progress),
            "prefilled_tokens": sum(one.done for one in progress),
            "generated_tokens": self._generated,
        }

    def _leave(self) -> None:
        super()._leave()
        self._drop_running()

    def _drop_running(self) -> None:
        self._cancel()
        self._running = []  # they point back here

    def _cancel(self) -> None:
        for request in list(self._running):
            request.cancel()

    def _prepare(self, data: bytearray) -> Reply:
        body = self._kind.parse(data)
        job = body.translate(self._service.served)
        self._stream = body.stream
        self._reply = job.reply
        for request in job.submit(self._service.llm, self._post):
            self._running.append(request)
            if self._over:  # read after the append, so that either this or `_leave` cancels it
                request.cancel()  # it may have gone into a list that `_leave` has dropped
                self._drop_running()
        return job.reply

    def _post(self, choice: int, event: Event) -> None:
        """Hands an event to the loop.

        It runs on the engine's thread just as a batch starts, which is the best time for the loop to take the GIL.
        """
        self._events.append((choice, event))
        if event.progress:
            self._prefills[choice].note(event.progress)
            self._progress[choice] = event.progress
        elif event.tokens and (last := self._progress.get(choice)) and last.done < last.total:
            self._progress[choice] = last._replace(done=last.total)
        self._generated += len(event.tokens)
        piled_up = event.logprobs and len(self._events) % PACK_EVENTS == 0
        if not (event.last or piled_up):
            if not (self._stream and (event.parts or event.progress)):
                return
            now = time.monotonic()
            if now < self._quiet_until:
                return
            self._quiet_until = now + GAP_SECONDS if event.parts else 0.0
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._notice, event)

    def _notice(self, event: Event) -> None:
        """Takes note of an event on the loop's thread, and wakes the writer."""
        if event.result is not None:  # even if the client has left
            self._service.metrics.record(self._request.scope["path"], event.result)
        if event.logprobs and len(self._events) > MAX_UNSENT_EVENTS and not self._over:
            message = f"The client is over {MAX_UNSENT_EVENTS:,} tokens behind. Read faster, or ask for fewer logprobs."
            self.interrupt(ApiError(400, message))
        self._wake.set()

    async def _wait(self, deadline: float) -> None:
        """Waits for an event or the deadline, and raises any interruption."""
        if self._events:
            await asyncio.sleep(0)  # a reply that is always behind must still let the others run
        elif not self._interruption:
            self._wake.clear()
            timer = self._loop.call_at(deadline, self._wake.set)
            await self._wake.wait()
            timer.cancel()
        if self._interruption:
            raise self._interruption

    async def _answer(self, reply: Reply) -> None:
        if self._stream:
            await self._begin_stream(reply)
        if self._running:  # Ollama's request to load a model has no prompt
            await self._wait(self._loop.time() + START_SECONDS)
            known = (event.progress for choice, event in self._events.copy() if event.progress and not choice)
            await self._write(reply.start(next(known, Progress(0, len(self._running[0].prompt.tokens), 0))))
        results: dict[int, Result] = {}
        ping_due = self._loop.time() + PING_SECONDS
        wake_time = ping_due
        last_write = -math.inf
        while len(results) < len(self._running):
            await self._wait(wake_time)
            events = [self._events.popleft() for _ in range(min(len(self._events), 4 * PACK_EVENTS))]
            wrote = await self._write(_frames(reply, events, results))
            now = self._loop.time()
            if wrote:
                last_write = now
            if wrote or now >= ping_due:
                ping_due = now + PING_SECONDS
                if not wrote:
                    await self._write(reply.ping())
            # What comes in the gap wakes nobody, and must not wait for a slow step or the end of a call.
            hold_end = last_write + HOLD_SECONDS
            wake_time = hold_end if now < hold_end else ping_due
            for _, event in events:
                if event.error is not None:
                    raise event.error
        ordered = [results[choice] for choice in sorted(results)]
        await self._write(reply.finish(ordered), last=True)
        if not self._stream:
            await self._send_pieces(json_pieces(reply.whole(ordered)), last=True)

    async def _fail(self, error: ApiError) -> None:
        reply = self._reply
        if not (self._began or (reply and self._stream and reply.streams_refusal(error))):
            await super()._fail(error)
            return
        self._service.metrics.refusal(self._request, error)
        if reply and not self._began:
            await self._begin_stream(reply)
            await self._write(reply.start(Progress(0, 0, 0)))
        if reply:
            await self._write(reply.fail(error), last=True)

    async def _begin_stream(self, reply: Reply) -> None:
        await self._begin([_LINES_TYPE if reply.JSON_LINES else _EVENTS_TYPE, *UNBUFFERED_HEADERS, self._number_header])

    async def _begin(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._began = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, frames: Frames, last: bool = False) -> bool:
        """Sends events, and says whether there were any. A reply that is not streamed is built by the same frames."""
        encode = line_pieces if self._reply and self._reply.JSON_LINES else frame_pieces
        return await self._send_pieces((piece for data in frames if self._stream for piece in encode(data)), last)

    async def _send_pieces(self, pieces: Iterable[str], last: bool) -> bool:
        """Sends text as it is made, and says whether there was any."""
        gathered = bytearray()
        for piece in pieces:
            if len(gathered) >= WRITE_BYTES:
                await self._send_bytes(bytes(gathered), last=False)
                gathered.clear()
                await asyncio.sleep(0)
                if isinstance(self._interruption, ClientDisconnect):
                    raise self._interruption
            gathered += piece.encode()
        if gathered:
            await self._send_bytes(bytes(gathered), last)
        return bool(gathered)

    async def _send_bytes(self, data: bytes, last: bool) -> None:
        if not self._began:
            await self._begin([*_JSON_HEADERS, (b"content-length", b"%d" % len(data))] if last else _JSON_HEADERS)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


def _frames(reply: Reply, events: list[tuple[int, Event]], results: dict[int, Result]) -> Frames:
    for choice, event in events:
        yield from reply.add(choice, event)
        if event.result is not None:
            results[choice] = event.result
