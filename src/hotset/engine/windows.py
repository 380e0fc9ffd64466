"""Turns a batch into the arrays of a window. This runs every round, so it makes few NumPy calls."""

from array import array

import numpy as np
from numpy.typing import NDArray

from hotset.engine.scheduler import Batch
from hotset.plan.window import DRAW, EDIT, Window

NO_EDITS = np.empty(0, EDIT)
NO_MASKS = np.empty((0, 0), np.uint32)


def gather_masks(batch: Batch, vocabulary: int) -> list[NDArray[np.uint32] | None]:
    """For each request of the batch, the mask of the token that it is about to draw."""
    words = -(-vocabulary // 32)
    return [request.mask(words) if rows == request.pending else None for request, rows in batch]


def build_window(batch: Batch, request_masks: list[NDArray[np.uint32] | None]) -> Window:
    tokens: list[int] = []
    positions: list[int] = []
    first_page: list[int] = []
    outputs: list[int] = []
    pages = array("i")
    masks: list[NDArray[np.uint32]] = []
    draws, edits, first_edit = [], [], 0
    for (request, rows), mask in zip(batch, request_masks, strict=True):
        stop = request.lease.length + rows
        tokens += request.tokens[stop - rows : stop]
        positions += range(stop - rows, stop)
        first_page += [len(pages)] * rows
        pages += request.lease.pages
        if not (wanted := request.outputs(rows)):
            continue
        outputs += range(len(tokens) - wanted, len(tokens))
        count = len(request.edits)
        draw = (*request.draw, first_edit, count, -1 if mask is None else len(masks))
        draws += [(*draw, position) for position in range(stop - wanted, stop)]
        if count:
            edits.append(request.edits.records)
            first_edit += count
        if mask is not None:
            masks.append(mask)
    return Window(
        np.array(tokens, np.int32),
        np.array(positions, np.int32),
        np.array(first_page, np.int32),
        np.frombuffer(pages, np.int32),
        np.array(outputs, np.int32),
        np.array(draws, DRAW),
        np.frombuffer(bytearray().join(records.data for records in edits), EDIT) if edits else NO_EDITS,
        np.stack(masks) if masks else NO_MASKS,
    )
