"""A window as the card reads it: packed into one block and sent in one copy.

Whatever changes from round to round lies here, since a graph freezes its kernels' arguments. Where each array starts
depends only on the counts of rows and outputs, which a graph is captured for.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hotset.backends.cuda.device import Device
from hotset.plan.ops import Buffer
from hotset.plan.window import DRAW, RUN, Window


class Fields(NamedTuple):
    """Where each part starts."""

    extras: int  # the word offsets of the edits and of the masks
    round_number: int
    draws: int
    outputs: int
    tokens: int
    positions: int
    first_page: int
    first_sliding_page: int  # the sliding pool's list follows the other, in `pages`
    sources: int
    runs: int
    pages: int


@lru_cache(maxsize=128)
def word_offsets(rows: int, outputs: int) -> Fields:
    lengths = (2, 2, outputs * DRAW.itemsize // 4, outputs, *[rows] * 5, rows * RUN.itemsize // 4)
    return Fields(*accumulate(lengths, initial=0))


def fields_at(address: int, rows: int, outputs: int) -> Fields:
    return Fields(*(address + 4 * words for words in word_offsets(rows, outputs)))


class Inputs:
    def __init__(self, device: Device, address: int, size: int) -> None:
        self._device, self._address = device, address
        self._words = device.allocate_mapped(size).array.view(np.int32)

    def send(self, window: Window, round_number: int) -> None:
        """The card must have finished with the last window."""
        words, at = self._words, word_offsets(len(window), len(window.outputs))
        by_row = (window.tokens, window.positions, window.first_page)
        np.concatenate(
            (window.draws.view(np.int32), window.outputs, *by_row), out=words[at.draws : at.first_sliding_page]
        )
        if len(window.sliding_pages):
            words[at.first_sliding_page : at.sources] = window.first_page + len(window.pages)
        if len(window.sources):
            words[at.sources : at.runs] = window.sources
        if len(window.runs):
            words[at.runs : at.runs + window.runs.nbytes // 4] = window.runs.view(np.int32)

        edits, masks = window.edits.view(np.int32), window.masks.view(np.int32).ravel()
        rest = (window.pages, window.sliding_pages, edits, masks)
        end = at.pages + sum(map(len, rest))
        np.concatenate(rest, out=words[at.pages : end])
        words[:3] = end - len(masks) - len(edits), end - len(masks), round_number
        self._device.upload(self._address, words[:end])


@dataclass(frozen=True)
class Shape:
    """All that a pass's launches depend on."""

    rows: int
    outputs: int
    fields: Fields
    sequences: tuple[range, ...] | None = None  # the rows of each, in a wide window; None in a narrow one
    step: int = 0  # of a chain of drafts

    def rows_of(self, buffer: Buffer) -> int:
        return self.outputs if buffer.outputs_only else self.rows
