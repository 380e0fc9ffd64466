"""Turns a batch into the arrays of a window. This runs every round, so it makes few NumPy calls."""

from array import array

import numpy as np
from numpy.typing import NDArray

from hotset.engine.request import Batch, Mask
from hotset.engine.states import States
from hotset.plan.ngrams import NgramTable
from hotset.plan.window import DRAW, EDIT, Window

NO_EDITS = np.empty(0, EDIT)
NO_MASKS = np.empty((0, 0), np.uint32)


def gather_masks(batch: Batch, vocabulary: int) -> list[list[Mask | None]]:
    """For each request of the batch that has a grammar, the masks of the tokens that it is about to draw."""
    words = -(-vocabulary // 32)
    return [request.masks(words) if rows == request.pending else [] for request, rows in batch]


def join_edits(edits: list[NDArray[np.void]]) -> NDArray[np.void]:
    """As bytes, which is many times faster than concatenating records."""
    joined = bytearray().join(records.data for records in edits)
    return np.frombuffer(joined, EDIT) if joined else NO_EDITS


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
    tokens: list[int] = []
    positions: list[int] = []
    first_page: list[int] = []
    outputs: list[int] = []
    pages = array("i")
    masks: list[Mask] = []
    edits: list[NDArray[np.void]] = []
    draws, edits_end = [], 0
    for (request, rows), own_masks in zip(batch, request_masks, strict=True):
        start = request.lease.length
        stop = start + rows + len(request.drafts)
        tokens += request.tokens[start : start + rows] + request.drafts
        positions += range(start, stop)
        first_page += [len(pages)] * (stop - start)
        pages += request.lease.pages
        if not (wanted := request.outputs(rows)):
            continue
        outputs += range(len(tokens) - wanted, len(tokens))
        own_edits = [request.edits.records, *request.edits.after_each(request.drafts)]
        for index, position in enumerate(range(stop - wanted, stop)):
            if index < len(own_edits):  # or else it shares the last output's
                edits.append(own_edits[index])
                edits_end += len(edits[-1])
            mask_row = -1
            if own_masks and (mask := own_masks[index]) is not None:
                mask_row = len(masks)
                masks.append(mask)
            draws.append((*request.draw, edits_end - len(edits[-1]), len(edits[-1]), mask_row, position))
    more = states.open_window(batch) if states else {}
    if ngrams:
        more["ngrams"] = gather_ngrams(batch, ngrams)
    return Window(
        np.array(tokens, np.int32),
        np.array(positions, np.int32),
        np.array(first_page, np.int32),
        np.frombuffer(pages, np.int32),
        np.array(outputs, np.int32),
        np.array(draws, DRAW),
        join_edits(edits),
        np.stack(masks) if masks else NO_MASKS,
        **more,
    )
