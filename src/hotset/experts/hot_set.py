"""Which experts deserve a cache's slots, on the GPU or in RAM.

An expert's key is layer * experts a layer + its id.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotset import _native

HALF_LIFE = 32  # tokens after which a use counts half
GAIN = 1 - 2 ** (-1 / HALF_LIFE)  # what a use adds to an expert's chance, so that one used by every token nears 1
LEAST_PROB = np.float32(1e-30)  # for whoever divides by one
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


def fit_slots(sizes: Sequence[int], experts: int, budget: int) -> list[SizeClass]:
    """The same with one slot a class to begin with. Those alone may be over the budget."""
    whole, least = sum(sizes) * experts, sum(set(sizes))
    classes, first = [], 0
    for each in share_slots(sizes, experts, whole, 0):
        count = 1 + (len(each.slots) - 1) * (min(max(budget, least), whole) - least) // max(whole - least, 1)
        classes.append(SizeClass(each.layers, each.slot_bytes, range(first, first + count)))
        first += count
    return classes


class HotSet:
    """Scores experts by decayed frequency of use, and names the slots to give up first.

    `owner` has each slot's key, or EMPTY. It belongs to the caller, and whoever fills a slot writes it.
    """

    def __init__(self, classes: Sequence[SizeClass], experts: int, owner: NDArray[np.int32]) -> None:
        self.classes, self.experts, self.owner = classes, experts, owner
        self.layers = sum(len(size_class.layers) for size_class in classes)
        self.scores = np.zeros(self.layers * experts, np.float32)  # by key; only their order means anything
        self._worth = 1.0  # of a use now. It grows, which spares decaying every score in every step.

    def probs(self) -> NDArray[np.float32]:
        """By key, an estimate of how likely the next token is to use it."""
        return self.scores * np.float32(GAIN / self._worth)

    def probs_below(self) -> NDArray[np.float32]:
        """The same for a cache beneath this one, which need not keep what lies in the safer half of these slots."""
        probs, held = self.probs(), self.owner[self.owner != EMPTY]
        probs[held[np.argpartition(probs[held], len(held) // 2)[len(held) // 2 :]] if len(held) else held] = 0
        return probs

    def restore(self, probs: NDArray[np.float32]) -> None:
        self.scores[:], self._worth = probs / np.float32(GAIN), 1.0

    def best(self, size_class: SizeClass) -> NDArray[np.intp]:
        """The keys that most deserve the class's slots, in rising order. On a tie the layers share them equally."""
        keys = np.add.outer(np.arange(self.experts), self.experts * np.array(size_class.layers)).ravel()
        return np.sort(keys[np.argsort(-self.scores[keys], kind="stable")[: len(size_class.slots)]])

    def observe(self, keys: NDArray[np.integer], tokens: int) -> None:
        """Note that `tokens` more tokens have used these experts, once for each time that a key is given."""
        np.add.at(self.scores, keys, np.float32(self.age(tokens)))

    def age(self, tokens: int) -> float:
        """Let that many tokens pass. Returns what each of their uses is to add to a score."""
        self._worth *= 2 ** (tokens / HALF_LIFE)
        if self._worth > 1e20:
            self.scores[:] = np.where(self.scores > 1, self.scores / self._worth, 0)
            self._worth = 1.0
        return self._worth

    def victims(self, size_class: SizeClass, count: int) -> NDArray[np.int32]:
        """The `count` slots that are least worth keeping, the least first."""
        slots = np.empty(count, np.int32)
        _native.rank_victims(self.scores, self.owner, size_class.slots.start, size_class.slots.stop, slots)
        return slots

    def slot_table(self) -> NDArray[np.int32]:
        """[layer, expert]: its slot, or EMPTY."""
        table = np.full(len(self.scores) + 1, EMPTY, np.int32)  # empty slots mark the last
        table[self.owner] = np.arange(len(self.owner))
        return table[:-1].reshape(self.layers, self.experts)
