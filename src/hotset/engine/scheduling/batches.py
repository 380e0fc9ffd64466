"""Turns a batch into the arrays of a batch. This runs every step, so it makes few NumPy calls."""

from array import array
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.engine.kv.states import States
from hotset.engine.requests.request import Mask, Request, Schedule
from hotset.plan.batch import LOGIT_ADJUSTMENT, SAMPLING_PARAMS, Batch
from hotset.plan.ngrams import NgramTable

NO_ADJUSTMENTS = np.empty(0, LOGIT_ADJUSTMENT)
NO_MASKS = np.empty((0, 0), np.uint32)


def gather_masks(schedule: Schedule, vocabulary: int) -> list[list[Mask | None]]:
    """For each request of the batch that has a grammar, the masks of the tokens that it is about to draw."""
    words = -(-vocabulary // 32)
    return [request.masks(words) if rows == request.pending else [] for request, rows in schedule]


class BatchBuilder:
    """Gathers in lists, since a NumPy call for each request would cost more than all the rest."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._first_page: list[int] = []
        self._pages = array("i")
        self._outputs: list[int] = []
        self._params: list[tuple[float, ...]] = []
        self._masks: list[Mask] = []
        self._adjustments = bytearray()
        self._last_adjustments = (0, 0)  # their start and their count

    @property
    def adjustments(self) -> int:
        return sum(self._last_adjustments)

    def add_rows(self, request: Request, tokens: list[int], start: int) -> None:
        self._tokens += tokens
        self._positions += range(start, start + len(tokens))
        self._first_page += [len(self._pages)] * len(tokens)
        self._pages += request.lease.pages

    def add_output(
        self, request: Request, back: int, position: int, adjustments: NDArray[np.void] | None, mask: Mask | None = None
    ) -> None:
        """For the row `back` from the end, drawn as at `position`. Given no edits, it shares the last output's."""
        if adjustments is not None:
            self._last_adjustments = (self.adjustments, len(adjustments))
            self._adjustments += adjustments.data if len(adjustments) else b""
        self._outputs.append(len(self._tokens) - back)
        self._params.append(
            (*request.draw, *self._last_adjustments, -1 if mask is None else len(self._masks), position)
        )
        if mask is not None:
            self._masks.append(mask)

    def finish(self, **more: Any) -> Batch:
        return Batch(
            np.array(self._tokens, np.int32),
            np.array(self._positions, np.int32),
            np.array(self._first_page, np.int32),
            np.frombuffer(self._pages, np.int32),
            np.array(self._outputs, np.int32),
            np.array(self._params, SAMPLING_PARAMS),
            np.frombuffer(self._adjustments, LOGIT_ADJUSTMENT) if self._adjustments else NO_ADJUSTMENTS,
            np.stack(self._masks) if self._masks else NO_MASKS,
            **more,
        )


def gather_ngrams(schedule: Schedule, table: NgramTable) -> NDArray[np.float32]:
    parts = []
    for request, rows in schedule:
        start = request.lease.length
        back = min(start, len(table.multipliers) - 1)
        line = request.tokens[start - back : start + rows] + request.drafts
        parts.append(table.gather(line, back, len(line)))
    return np.concatenate(parts)


def build_batch(
    schedule: Schedule, request_masks: list[list[Mask | None]], states: States | None, ngrams: NgramTable | None
) -> Batch:
    builder = BatchBuilder()
    for (request, rows), masks in zip(schedule, request_masks, strict=True):
        start = request.lease.length
        stop = start + rows + len(request.drafts)
        builder.add_rows(request, request.tokens[start : start + rows] + request.drafts, start)
        adjustments = [request.adjustments.records, *request.adjustments.after_each(request.drafts)]
        for back, own_adjustments, mask in zip_longest(range(request.outputs(rows), 0, -1), adjustments, masks):
            if back is not None:
                builder.add_output(request, back, stop - back, own_adjustments, mask)
    more = states.open_batch(schedule) if states else {}
    if ngrams:
        more["ngrams"] = gather_ngrams(schedule, ngrams)
    prompt = all(request.lease.length + rows <= request.prompt_length for request, rows in schedule)
    return builder.finish(prompt=prompt, **more)
