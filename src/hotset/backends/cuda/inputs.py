"""A window as the card reads it: packed into one block and sent in one copy.

Whatever changes from round to round lies here, since a graph freezes its kernels' arguments. Where each array starts
depends only on the counts of rows and outputs, which a graph is captured for.
"""

from typing import NamedTuple

import numpy as np

from hotset.backends.cuda.device import Device
from hotset.plan.window import DRAW, Window

_HEADER_WORDS = 4  # where the edits and the masks start, the round's number, and padding


class Fields(NamedTuple):
    """Addresses on the card."""

    extras: int
    round_number: int
    draws: int
    outputs: int
    tokens: int
    positions: int
    first_page: int
    pages: int


class Inputs:
    def __init__(self, device: Device, address: int, size: int) -> None:
        self._device, self._address = device, address
        self._words = device.allocate_mapped(size).array.view(np.int32)

    def fields(self, rows: int, outputs: int) -> Fields:
        draws = self._address + 4 * _HEADER_WORDS
        tokens = draws + outputs * (DRAW.itemsize + 4)
        by_row = (tokens + 4 * rows * index for index in range(4))
        return Fields(self._address, self._address + 8, draws, tokens - 4 * outputs, *by_row)

    def send(self, window: Window, round_number: int) -> None:
        """The card must have finished with the last window."""
        edits, masks = window.edits.view(np.int32), window.masks.view(np.int32).ravel()
        arrays = (
            window.draws.view(np.int32),
            window.outputs,
            window.tokens,
            window.positions,
            window.first_page,
            window.pages,
            edits,
            masks,
        )
        end = _HEADER_WORDS + sum(map(len, arrays))
        np.concatenate(arrays, out=self._words[_HEADER_WORDS:end])
        self._words[:3] = end - len(masks) - len(edits), end - len(masks), round_number
        self._device.upload(self._address, self._words[:end])
