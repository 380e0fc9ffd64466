"""Turns a batch into the arrays of a window. This runs every round, so it makes few NumPy calls."""

from array import array
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.engine.request import Batch, Mask, Request
from hotset.engine.states import States
from hotset.plan.ngrams import NgramTable
from hotset.plan.window import DRAW, EDIT, Window

NO_EDITS = np.empty(0, EDIT)
NO_MASKS = np.empty((0, 0), np.uint32)


def gather_masks(batch: Batch, vocabulary: int) -> list[list[Mask | None]]:
    """For each request of the batch that has a grammar, the masks of the tokens that it is about to draw."""
    words = -(-vocabulary // 32)
    return [request.masks(words) if rows == request.pending else [] for request, rows in batch]


class WindowBuilder:
    """Gathers in lists, since a NumPy call for each request would cost more than all the rest."""

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._first_page: list[int] = []
        self._pages = array("i")
        self._outputs: list[int] = []
        self._draws: list[tuple[float, ...]] = []
        self._masks: list[Mask] = []
        self._edits = bytearray()
        self._last_edits = (0, 0)  # their start and their count

    @property
    def edits(self) -> int:
        return sum(self._last_edits)

    def add_rows(self, request: Request, tokens: list[int], start: int) -> None:
        self._tokens += tokens
        self._positions += range(start, start + len(tokens))
        self._first_page += [len(self._pages)] * len(tokens)
        self._pages += request.lease.pages

    def add_output(
        self, request: Request, back: int, position: int, edits: NDArray[np.void] | None, mask: Mask | None = None
    ) -> None:
        """For the row `back` from the end, drawn as at `position`. Given no edits, it shares the last output's."""
        if edits is not None:
            self._last_edits = (self.edits, len(edits))
            self._edits += edits.data if len(edits) else b""
        self._outputs.append(len(self._tokens) - back)
        self._draws.append((*request.draw, *self._last_edits, -1 if mask is None else len(self._masks), position))
        if mask is not None:
            self._masks.append(mask)

    def finish(self, **more: Any) -> Window:
        return Window(
            np.array(self._tokens, np.int32),
            np.array(self._positions, np.int32),
            np.array(self._first_page, np.int32),
            np.frombuffer(self._pages, np.int32),
            np.array(self._outputs, np.int32),
            np.array(self._draws, DRAW),
            np.frombuffer(self._edits, EDIT) if self._edits else NO_EDITS,
            np.stack(self._masks) if self._masks else NO_MASKS,
            **more,
        )


def gather_ngrams(batch: Batch, table: NgramTable) -> NDArray[np.float32]:
    parts = []
    for request, rows in batch:
        start = request.lease.length
        back = min(start, len(table.multipliers) - 1)
        line = request.tokens[start - back : start + rows] + request.drafts
        parts.append(table.gather(line, back, len(line)))
    return np.concatenate(parts)


def build_window(
    batch: Batch, request_masks: list[list[Mask | None]], states: States | None, ngrams: NgramTable | None
) -> Window:
    builder = WindowBuilder()
    for (request, rows), masks in zip(batch, request_masks, strict=True):
        start = request.lease.length
        stop = start + rows + len(request.drafts)
        builder.add_rows(request, request.tokens[start : start + rows] + request.drafts, start)
        edits = [request.edits.records, *request.edits.after_each(request.drafts)]
        for back, own_edits, mask in zip_longest(range(request.outputs(rows), 0, -1), edits, masks):
            if back is not None:
                builder.add_output(request, back, stop - back, own_edits, mask)
    more = states.open_window(batch) if states else {}
    if ngrams:
        more["ngrams"] = gather_ngrams(batch, ngrams)
    prompt = all(request.lease.length + rows <= request.prompt_length for request, rows in batch)
    return builder.finish(prompt=prompt, **more)
