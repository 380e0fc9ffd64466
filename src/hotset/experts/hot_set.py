"""Which experts deserve the card's slots. An expert's key is layer * experts a layer + its id."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

HALF_LIFE = 32  # tokens after which a use counts half
EMPTY = -1


@dataclass(frozen=True)
class SizeClass:
    """Layers whose experts are of one size, and the slots that they share."""

    layers: tuple[int, ...]
    slot_bytes: int
    slots: range


def share_slots(sizes: Sequence[int], experts: int, budget: int, least: int) -> list[SizeClass]:
    """Cut `budget` bytes into slots, so that every class holds the same share of its experts, and `least` or more.

    `sizes` has the bytes of one expert in each layer.
    """
    classes, first, whole = [], 0, sum(sizes) * experts
    for size in dict.fromkeys(sizes):
        layers = tuple(layer for layer, other in enumerate(sizes) if other == size)
        count = min(max(len(layers) * experts * budget // whole, least), len(layers) * experts)
        classes.append(SizeClass(layers, size, range(first, first + count)))
        first += count
    return classes


class HotSet:
    """Scores experts by decayed frequency of use, and names the slots to give up first.

    `owner` has each slot's key, or EMPTY. It belongs to the caller, and whoever fills a slot writes it.
    """

    def __init__(self, classes: Sequence[SizeClass], experts: int, owner: NDArray[np.int32]) -> None:
        self.classes, self.experts, self.owner = classes, experts, owner
        self.layers = sum(len(size_class.layers) for size_class in classes)
        self._scores = np.zeros(self.layers * experts + 1, np.float32)
        self._scores[EMPTY] = -1
        self._worth = 1.0  # of a use now. It grows, which spares decaying every score in every round.

    @property
    def scores(self) -> NDArray[np.float32]:
        """By key. Only their order means anything."""
        return self._scores[:-1]

    def spread(self) -> None:
        """Knowing nothing yet, give each layer an equal run of its class's slots, for its first experts."""
        for size_class in self.classes:
            runs = np.array_split(np.array(size_class.slots), len(size_class.layers))
            for layer, slots in zip(size_class.layers, runs, strict=True):
                self.owner[slots] = layer * self.experts + np.arange(len(slots))

    def observe(self, keys: NDArray[np.integer], tokens: int) -> None:
        """Note that `tokens` more tokens have used these experts, once for each time that a key is given."""
        self._worth *= 2 ** (tokens / HALF_LIFE)
        if self._worth > 1e20:
            self.scores[:] = np.where(self.scores > 1, self.scores / self._worth, 0)
            self._worth = 1.0
        np.add.at(self._scores, keys, np.float32(self._worth))

    def victims(self, size_class: SizeClass, count: int) -> NDArray[np.intp]:
        """The `count` slots that are least worth keeping, the least first."""
        scores = self._scores[self.owner[size_class.slots.start : size_class.slots.stop]]
        chosen = np.argpartition(scores, count - 1)[:count]
        return chosen[np.argsort(scores[chosen])] + size_class.slots.start

    def slot_table(self) -> NDArray[np.int32]:
        """[layer, expert]: its slot, or EMPTY."""
        table = np.full(len(self._scores), EMPTY, np.int32)
        table[self.owner] = np.arange(len(self.owner))
        return table[:-1].reshape(self.layers, self.experts)
