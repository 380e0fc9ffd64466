"""The host thread: it builds the backend, runs rounds while any request is open, and otherwise sleeps."""

import atexit
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Literal, TypeVar

import numpy as np

from hotset.backends.base import Backend, StepAbandonedError
from hotset.backends.memory import Limits
from hotset.engine.config import Config
from hotset.engine.drafting.base import Drafter
from hotset.engine.drafting.lookup import LookupDrafter
from hotset.engine.drafting.mtp import MtpDrafter
from hotset.engine.drafting.policy import Costs
from hotset.engine.drafting.speculator import Speculator
from hotset.engine.errors import EngineStoppedError, QueueFullError
from hotset.engine.events import Event
from hotset.engine.kv.pages import PagePool
from hotset.engine.kv.states import States, checkpoint_bytes
from hotset.engine.requests.request import Request, Schedule
from hotset.engine.scheduling.batches import build_batch, gather_masks
from hotset.engine.scheduling.pace import SHARED_SECONDS
from hotset.engine.scheduling.scheduler import Scheduler
from hotset.engine.stats import Counters, Stopwatch, Tally
from hotset.host.errors import HotsetError, ReadError
from hotset.plan.batch import Batch
from hotset.plan.ops import Buffer, Plan
from hotset.plan.outcome import Outcome

log = logging.getLogger(__name__)

State = Literal["ok", "failed", "closed"]
T = TypeVar("T")
Visit = tuple[Callable[[Backend], Any], Future[Any]]


class Engine:
    """`submit`, `visit`, `counters`, `close`, `state` and `failure` are for any thread. The rest is the host's."""

    def __init__(
        self,
        open_backend: Callable[[], Backend],
        plan: Plan,
        logits: Buffer,
        limits: Limits,
        config: Config,
        labels: Mapping[str, str],
    ) -> None:
        """Returns once the backend is built. `labels` go into every result's stats."""
        self.state: State = "ok"
        self.failure: str | None = None
        self._process = os.getpid()
        self._plan = plan
        self._logits = logits
        self._limits = limits
        self._config = config
        self._labels = labels
        self._inbox: SimpleQueue[Request | Visit | None] = SimpleQueue()  # None only wakes the thread
        self.observer: Callable[[Batch, Stopwatch, bool], None] | None = None  # of each step, and if it only decoded
        self._outbox: list[tuple[Request, Event]] = []
        self._lock = threading.Lock()  # for `state`, `_open` and `_abandonable`
        self._abandonable: Backend | None = None  # while it runs a step that a new request need not wait for
        self._open: set[Request] = set()
        self._closing = False
        self._decode, self._prefill = Tally(), Tally()
        self._finished: Counter[str] = Counter()
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0

        loaded: SimpleQueue[BaseException | None] = SimpleQueue()
        # A daemon, or the interpreter would wait for it before it runs the exit handler that ends it.
        self._thread = threading.Thread(target=self._main, args=(open_backend, loaded), name="hotset-host", daemon=True)
        atexit.register(self.close)
        try:
            self._thread.start()
            if error := loaded.get():
                raise error
        except BaseException:  # Ctrl-C too, which does not wait for the load to end
            self._ask_to_close()
            raise

    def submit(self, *requests: Request) -> None:
        """Takes all the requests or none. Unless this raises, each one's sink will get exactly one last event."""
        if os.getpid() != self._process:  # a fork has none of the threads, so the request would wait for ever
            raise HotsetError("This LLM was opened before the process forked. Open another in this process.")
        with self._lock:
            if self.state != "ok" or self._closing:
                raise self._stopped_error()
            if len(self._open) + len(requests) > self._limits.parallel + self._limits.queue:
                raise QueueFullError(f"{len(self._open)} requests are open already. Retry soon, or raise --max-queue.")
            self._open.update(requests)
            for request in requests:
                self._inbox.put(request)
            if self._abandonable:
                self._abandonable.set_patience(SHARED_SECONDS)

    def visit(self, job: Callable[[Backend], T]) -> T:
        """Runs an instrument's job on the host thread, between steps, and waits for its result."""
        result: Future[T] = Future()
        self._inbox.put((job, result))
        while not wait([result], timeout=0.5).done:
            if not self._thread.is_alive() and not result.done():
                raise self._stopped_error()
        return result.result()

    def counters(self) -> Counters:
        """Takes no lock, so figures read in mid-round may be a step apart."""
        pool, pages, running = self._pool, self._limits.capacity.pages, len(self._scheduler.running)
        return Counters(
            decode=self._decode.copy(),
            prefill=self._prefill.copy(),
            finished=dict(self._finished),
            preemptions=self._scheduler.preemptions,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            running=running,
            waiting=max(0, len(self._open) - running),
            pages=pages,
            pages_in_use=pages - pool.available,
            pages_idle=len(pool.idle),
            pages_saved=len(pool.saved),
            page_saves=pool.saves,
            page_restores=pool.restores,
            checkpoints=len(self._states.checkpoints) if self._states else 0,
        )

    def close(self) -> None:
        """Waits for the step in hand. Takes no lock, because the garbage collector may call it from anywhere."""
        self._ask_to_close()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _ask_to_close(self) -> None:
        self._closing = True
        self._inbox.put(None)

    def _stopped_error(self) -> EngineStoppedError:
        if self.failure is None:
            return EngineStoppedError("The model has been closed. Open a new LLM to go on.")
        return EngineStoppedError(f"The engine failed, so the model must be loaded again: {self.failure}")

    def _main(self, open_backend: Callable[[], Backend], loaded: SimpleQueue[BaseException | None]) -> None:
        backend = None
        try:
            backend = open_backend()
            self._assemble(backend)
            backend.claim_thread()
        except BaseException as error:
            loaded.put(error)
        else:
            loaded.put(None)
            self._serve(backend)
        finally:
            if backend is not None:
                backend.close()
            atexit.unregister(self.close)

    def _assemble(self, backend: Backend) -> None:
        plan, limits, config = self._plan, self._limits, self._config
        self._pool = PagePool(backend, limits.saved_pages)
        self._states = States(backend, plan, limits.checkpoints) if checkpoint_bytes(plan) else None
        self._scheduler = Scheduler(self._pool, self._states, limits, self._announce)
        costs = Costs(limits.verify_rows)
        drafters: list[Drafter] = [LookupDrafter()] if config.spec in ("auto", "lookup") else []
        if plan.draft:
            drafters.append(MtpDrafter(backend, costs, self._scheduler.reserve, config.spec_min_p))
        self.speculator = Speculator(drafters, costs, config, self._scheduler) if drafters else None

    def _serve(self, backend: Backend) -> None:
        try:
            while not self._closing:
                while not self._inbox.empty():
                    self._receive(backend, self._inbox.get())
                watch = Stopwatch()
                self._drop_cancelled()
                if self._scheduler.running or self._scheduler.waiting:
                    try:
                        self._round(backend, watch)
                    except ReadError as error:  # the lost batch settled nothing, so what is cached still holds
                        for request in self._scheduler.running.copy():
                            request.error = error.with_traceback(None)
                            self._finish(request, Event())
                else:
                    self._sleep(backend)
        except BaseException as error:
            self.failure = str(error) if isinstance(error, HotsetError) else repr(error)
            if not isinstance(error, HotsetError):
                log.exception("The engine failed")
        with self._lock:
            self.state = "closed" if self.failure is None else "failed"
            abandoned, self._open = self._open, set()
        self._finished.update("error" for _ in abandoned)
        self._outbox += [(request, Event(error=self._stopped_error())) for request in abandoned]
        self._scheduler.running.clear()
        self._scheduler.waiting.clear()
        self._pool.close()
        if self._states:
            self._states.checkpoints.clear()
        self._deliver()

    def _sleep(self, backend: Backend) -> None:
        self._deliver()
        backend.rest()
        if not self._closing:
            self._receive(backend, self._inbox.get())

    def _receive(self, backend: Backend, message: Request | Visit | None) -> None:
        if isinstance(message, Request):
            self._scheduler.add(message)
        elif message is not None:
            job, result = message
            try:
                result.set_result(job(backend))
            except Exception as error:
                result.set_exception(error)

    def _drop_cancelled(self) -> None:
        for request in (*self._scheduler.running, *self._scheduler.waiting):
            if request.cancelled:
                self._finish(request, Event())

    def _round(self, backend: Backend, watch: Stopwatch) -> None:
        watch.lap("python")
        schedule = self._scheduler.next_schedule()
        watch.lap("commit")
        decoding = [request for request, _ in schedule if request.decoding]
        pure = len(decoding) == len(schedule)
        if self.speculator and pure:
            self.speculator.give_drafts(decoding)
            watch.lap("drafter")
        masks = gather_masks(schedule, self._logits.width)
        watch.lap("sampling")
        batch = build_batch(schedule, masks, self._states, self._plan.ngrams)
        watch.lap("python")
        try:
            outcome = self._run(backend, batch)
        except StepAbandonedError:
            self._scheduler.abandon(schedule)
            self._scheduler.pace.observe_abandoned(perf_counter() - watch.began)
            return
        watch.take(outcome.seconds)
        if not pure:
            depth = max(request.lease.length + rows for request, rows in schedule if not request.decoding)
            self._scheduler.pace.observe(len(batch), depth, outcome.seconds)

        drafted = [len(request.drafts) for request in decoding]
        events = self._advance(backend, schedule, outcome, watch)
        if self.speculator:
            if pure:
                self.speculator.costs.observe(len(batch), perf_counter() - watch.began - watch.seconds["drafter"])
            else:
                self.speculator.costs.disturb()
            self.speculator.guess([request for request, _ in schedule])  # first, as a published page never changes
            watch.lap("drafter")
        for request, _ in schedule:
            self._scheduler.commit(request)
        watch.lap("commit")

        wall, yielded = perf_counter() - watch.began, 0
        for request, count in zip(decoding, drafted, strict=True):
            tokens = len(events[request].tokens)
            yielded += tokens
            request.tally.add(tokens, wall, watch.seconds, outcome.counters)
            if count:
                request.tally.add_drafts(count, tokens - 1)
                self._decode.add_drafts(count, tokens - 1)
        total = self._decode if pure else self._prefill
        total.add(yielded if pure else len(batch), wall, watch.seconds, outcome.counters)
        if self.observer:
            self.observer(batch, watch, pure)
        for request, _ in schedule:
            if request.over:
                self._finish(request, events.get(request) or Event())
            elif request in events:
                self._outbox.append((request, events[request]))

    def _run(self, backend: Backend, batch: Batch) -> Outcome:
        """Runs a step. If it was sized with nobody waiting, a request that arrives may have it abandoned."""
        if self._scheduler.hurried or self._limits.parallel == 1:
            return self._submit_and_wait(backend, batch)
        with self._lock:
            self._abandonable = backend
            if not self._inbox.empty():
                backend.set_patience(SHARED_SECONDS)
        try:
            return self._submit_and_wait(backend, batch)
        finally:
            with self._lock:
                self._abandonable = None
                backend.set_patience(math.inf)

    def _submit_and_wait(self, backend: Backend, batch: Batch) -> Outcome:
        backend.submit(batch)
        # A consumer that woke any sooner could take the GIL between two of the calls that start the batch.
        self._deliver()
        return backend.wait()

    def _advance(
        self, backend: Backend, schedule: Schedule, outcome: Outcome, watch: Stopwatch
    ) -> dict[Request, Event]:
        """Hand each request its part of the batch's results."""
        logits, drawn = None, outcome.tokens.tolist()
        # Token 0 is also what the sampler gives if no logit is a number.
        if drawn and (0 in drawn or any(request.needs_logits for request, _ in schedule)):
            logits = backend.read(self._logits, len(outcome.tokens))
            watch.lap("sampling")
        start, row, events = 0, 0, {}
        for request, rows in schedule:
            stop, length, width = start + request.outputs(rows), request.lease.length, rows + len(request.drafts)
            if event := request.advance(rows, drawn[start:stop], None if logits is None else logits[start:stop]):
                events[request] = event
            if logits is not None and drawn[start:stop][:1] == [0] and np.isnan(logits[start]).all():
                request.error = ReadError(
                    f"{self._plan.dense_tensors[0].path}: the model's logits are not numbers, so its weights are "
                    "probably damaged. Download or convert it again."
                )
            request.settled = range(row, row + request.lease.length - length)
            start, row = stop, row + width
        watch.lap("python")
        return events

    def _announce(self, request: Request) -> None:
        self._outbox.append((request, request.progress()))

    def _finish(self, request: Request, event: Event) -> None:
        self._scheduler.remove(request)
        event = request.conclude(event, self._labels)
        self._finished[event.result.finish_reason if event.result else "error"] += 1
        self._prompt_tokens += request.prompt_length
        self._cached_tokens += request.cached
        self._generated_tokens += request.generated
        with self._lock:
            self._open.remove(request)
        self._outbox.append((request, event))

    def _deliver(self) -> None:
        for request, event in self._outbox:
            try:
                request.sink(event)
            except Exception:
                log.exception("Cancelling a request whose sink failed")
                request.cancel()
        self._outbox.clear()
