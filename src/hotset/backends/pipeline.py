"""Runs a plan's segments in turn, each on a backend of its own, so that the engine sees one backend.

Page numbers are global. Every segment has every page, and holds its own layers' part of it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.base import Backend, Drafts
from hotset.plan.batch import Batch
from hotset.plan.ops import Buffer, CacheKind
from hotset.plan.outcome import Outcome
from hotset.plan.segments import Segment


class PipelineBackend(Backend):
    """Owns one backend for each segment. All have the same capacity."""

    def __init__(self, segments: Sequence[Segment], backends: Sequence[Backend]) -> None:
        self.capacity = backends[0].capacity
        self._segments = list(segments)
        self._backends = list(backends)
        self._holders: dict[Buffer, list[Backend]] = {}  # the backends that have a buffer, in order
        for segment, backend in zip(segments, backends, strict=True):
            for buffer in segment.plan.buffers:
                self._holders.setdefault(buffer, []).append(backend)

    def run(self, batch: Batch) -> Outcome:
        self.submit(batch)
        return self.wait()

    def submit(self, batch: Batch) -> None:
        self._submitted = batch
        self._backends[0].submit(batch)

    def wait(self) -> Outcome:
        """Finishes the first segment and runs the rest. The outcome has the last one's tokens, and the costs of all."""
        batch = self._submitted
        crossing: dict[Buffer, NDArray[Any]] = {}
        outcomes = []
        copy_seconds = 0.0
        for index, (segment, backend) in enumerate(zip(self._segments, self._backends, strict=True)):
            if index:
                began = perf_counter()
                for buffer in segment.inputs:
                    backend.write(buffer, crossing[buffer])
                copy_seconds += perf_counter() - began
                backend.submit(batch)
            outcomes.append(backend.wait())
            began = perf_counter()
            for buffer in segment.outputs:
                crossing[buffer] = backend.read(buffer, len(batch))
            copy_seconds += perf_counter() - began

        began = perf_counter()
        self.record_routing(len(batch))
        total = Outcome(outcomes[-1].tokens, seconds={"python": copy_seconds})
        for outcome in outcomes:
            _add_into(total.seconds, outcome.seconds)
            _add_into(total.counters, outcome.counters)
        total.seconds["python"] += perf_counter() - began
        return total

    def draft(self, batch: Batch, steps: int, least: float = 0.0) -> Drafts:
        return self._backends[-1].draft(batch, steps, least)

    def read(self, buffer: Buffer, rows: int) -> NDArray[Any]:
        return self._holders[buffer][-1].read(buffer, rows)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        for backend in self._holders[buffer]:
            backend.write(buffer, values)

    def read_page(self, page: int, kind: CacheKind = CacheKind.FULL) -> NDArray[np.uint8]:
        """Copies the segments' parts of a page, end to end."""
        return np.concatenate([backend.read_page(page, kind) for backend in self._backends])

    def write_page(self, page: int, data: NDArray[np.uint8], kind: CacheKind = CacheKind.FULL) -> None:
        ends = list(accumulate(segment.plan.bytes_of(kind) for segment in self._segments))
        for backend, part in zip(self._backends, np.split(data, ends[:-1]), strict=True):
            backend.write_page(page, part, kind)

    def set_patience(self, seconds: float) -> None:
        for backend in self._backends:
            backend.set_patience(seconds)

    def claim_thread(self) -> None:
        for backend in self._backends:
            backend.claim_thread()

    def rest(self) -> None:
        for backend in self._backends:
            backend.rest()

    def close(self) -> None:
        with ExitStack() as stack:  # so that all are closed, even if one fails
            for backend in self._backends:
                stack.callback(backend.close)


def _add_into(totals: dict[str, float], amounts: dict[str, float]) -> None:
    for name, amount in amounts.items():
        totals[name] = totals.get(name, 0) + amount
