"""Copies in RAM of what cannot be cut back to an earlier position: recurrent state and sliding windows.

A model that has either resumes from the prefix cache only where there is a checkpoint.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hotset.engine.kv.pages import Key, Node, page_key
from hotset.plan.limits import MAX_VERIFY_ROWS
from hotset.plan.ops import PAGE_TOKENS

BYTES_A_TOKEN = 128 << 10  # the most copying that checkpoints add to a prefill
CLOSEST = 64  # tokens between two checkpoints, however small they are
INTERVAL = 4  # spacings between checkpoints inside a turn
THINNING = 16  # the spacing is at least the distance from the prompt's end, over this


def spacing_for(checkpoint_bytes: int) -> int:
    return max(CLOSEST, checkpoint_bytes // BYTES_A_TOKEN)


def choose_marks(tokens: list[int], start: int, spacing: int, is_control: Callable[[int], bool]) -> list[int]:
    """The positions after `start` at which reading a prompt leaves checkpoints, ascending.

    The last is one decode batch from the end. That serves the same prompt again, and a next turn whose template has
    rewritten the opening of the reply. The others follow a control token where they can, as the text of a turn does.
    """
    marks, at = [], len(tokens) - MAX_VERIFY_ROWS
    while at > start:
        marks.append(at)
        gap = max(spacing, (len(tokens) - at) // THINNING)
        furthest = at - INTERVAL * gap
        places = range(at - gap, max(furthest, start + spacing // 2), -1)
        at = next((place for place in places if is_control(tokens[place - 1])), furthest)
    return marks[::-1]


@dataclass(eq=False, slots=True)
class Checkpoint:
    position: int
    node: Node | None  # the last full page before that position,
    tail: Key  # and the tokens after it
    before: "Checkpoint | None"  # the one that its sequence would fall back on
    used: int = 0
    state: NDArray[np.uint8] | None = None
    replay: int = 0
    sliding: list[NDArray[np.uint8]] = field(default_factory=list)


class Checkpoints:
    """Keeps up to `limit`. Those that save few tokens for their age go first, so they thin out with age."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._kept: dict[Checkpoint, None] = {}
        self._clock = 0

    def __len__(self) -> int:
        return len(self._kept)

    def latest(self, nodes: list[Node], tokens: list[int], reach: int) -> Checkpoint | None:
        """Of those on the way to `reach` in a sequence whose cached full pages are `nodes`."""

        def on_the_way(checkpoint: Checkpoint) -> bool:
            return checkpoint.position <= reach and self._place(nodes, tokens, checkpoint.position) == (
                checkpoint.node,
                checkpoint.tail,
            )

        return max(filter(on_the_way, self._kept), key=lambda checkpoint: checkpoint.position, default=None)

    def touch(self, checkpoint: Checkpoint) -> None:
        self._clock += 1
        checkpoint.used = self._clock

    def add(self, nodes: list[Node], tokens: list[int], position: int) -> Checkpoint | None:
        """Make room for one, and return it for the caller to fill. None if it is there already."""
        before = self.latest(nodes, tokens, position)
        if before and before.position == position:
            self.touch(before)
            return None
        checkpoint = Checkpoint(position, *self._place(nodes, tokens, position), before)
        self.touch(checkpoint)
        self._kept[checkpoint] = None
        if len(self._kept) > self.limit:
            self._drop(min((other for other in self._kept if other is not checkpoint), key=self._worth))
        return checkpoint

    def clear(self) -> None:
        self._kept.clear()

    def _place(self, nodes: list[Node], tokens: list[int], position: int) -> tuple[Node | None, Key]:
        full = position // PAGE_TOKENS
        return nodes[full - 1] if full else None, page_key(tokens, full, position)

    def _worth(self, checkpoint: Checkpoint) -> float:
        if checkpoint.node and checkpoint.node.forgotten:
            return 0.0
        saves = checkpoint.position - (checkpoint.before.position if checkpoint.before else 0)
        return saves / (self._clock - checkpoint.used)

    def _drop(self, checkpoint: Checkpoint) -> None:
        del self._kept[checkpoint]
        for other in self._kept:
            if other.before is checkpoint:
                other.before = checkpoint.before
