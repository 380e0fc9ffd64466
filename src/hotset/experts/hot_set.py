"""Which experts deserve a cache's slots, on the GPU or in RAM.

An expert's key is layer * n_experts + its id, where n_experts is the number in a layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotset import _native

HALF_LIFE = 32  # tokens after which a use counts half
GAIN = 1 - 2 ** (-1 / HALF_LIFE)  # what a use adds to an expert's probability, so that one used by every token nears 1
LEAST_PROB = np.float32(1e-30)  # for whoever divides by one
EMPTY = -1


@dataclass(frozen=True)
class SizeClass:
    """Layers whose experts are of one size, and the slots that they share."""

    layers: tuple[int, ...]
    slot_bytes: int
    slots: range


def share_slots(sizes: Sequence[int], experts: int, budget: int, least: int) -> list[SizeClass]:
    """Cuts `budget` bytes into slots, so that every class holds the same share of its experts, and `least` or more.

    `sizes` has the bytes of one expert in each layer, and a layer has `experts` of them.
    """
    total_bytes = sum(sizes) * experts
    classes = []
    first = 0
    for size in dict.fromkeys(sizes):
        layers = tuple(layer for layer, other in enumerate(sizes) if other == size)
        members = len(layers) * experts
        count = min(max(members * budget // total_bytes, least), members)
        classes.append(SizeClass(layers, size, range(first, first + count)))
        first += count
    return classes


def fit_slots(sizes: Sequence[int], experts: int, budget: int) -> list[SizeClass]:
    """Gives each class one slot, and shares out what is left of `budget`. The first slots alone may be over it."""
    total_bytes = sum(sizes) * experts
    least_bytes = sum(set(sizes))
    spare_bytes = min(max(budget, least_bytes), total_bytes) - least_bytes
    classes = []
    first = 0
    for full in share_slots(sizes, experts, total_bytes, least=0):
        count = 1 + (len(full.slots) - 1) * spare_bytes // max(total_bytes - least_bytes, 1)
        classes.append(SizeClass(full.layers, full.slot_bytes, range(first, first + count)))
        first += count
    return classes


class HotSet:
    """Scores experts by decayed frequency of use, and names the slots to give up first.

    `owner` has each slot's key, or EMPTY. It is only read here: the cache that holds this hot set writes it.
    """

    def __init__(self, classes: Sequence[SizeClass], n_experts: int, owner: NDArray[np.int32]) -> None:
        self.classes = classes
        self.n_experts = n_experts
        self.owner = owner
        n_layers = sum(len(size_class.layers) for size_class in classes)
        self.scores = np.zeros(n_layers * n_experts, np.float32)  # by key; only their order means anything
        self._gain = 1.0  # what a use adds to a score. It grows, which spares decaying every score in every step.

    def probs(self) -> NDArray[np.float32]:
        """By key, an estimate of how likely the next token is to use it."""
        return self.scores * np.float32(GAIN / self._gain)

    def probs_below(self) -> NDArray[np.float32]:
        """The same for a cache beneath this one, which need not keep what lies in the safer half of these slots."""
        probs = self.probs()
        held = self.owner[self.owner != EMPTY]
        if len(held):
            middle = len(held) // 2
            safer_half = held[np.argpartition(probs[held], middle)[middle:]]
            probs[safer_half] = 0
        return probs

    def restore(self, probs: NDArray[np.float32]) -> None:
        """Sets the scores to what `probs` once gave."""
        self.scores[:] = probs / np.float32(GAIN)
        self._gain = 1.0

    def best(self, size_class: SizeClass) -> NDArray[np.intp]:
        """The keys that most deserve the class's slots, in rising order. On a tie the layers share them equally."""
        keys = np.add.outer(np.arange(self.n_experts), self.n_experts * np.array(size_class.layers)).ravel()
        ranked = keys[np.argsort(-self.scores[keys], kind="stable")]
        return np.sort(ranked[: len(size_class.slots)])

    def observe(self, keys: NDArray[np.integer], tokens: int) -> None:
        """Notes that `tokens` more tokens have used these experts, once for each time that a key is given."""
        np.add.at(self.scores, keys, np.float32(self.age(tokens)))

    def age(self, tokens: int) -> float:
        """Lets that many tokens pass. Returns what each of their uses is to add to a score."""
        self._gain *= 2 ** (tokens / HALF_LIFE)
        if self._gain > 1e20:  # well before a float32 score overflows
            self.scores[:] = np.where(self.scores > 1, self.scores / self._gain, 0)
            self._gain = 1.0
        return self._gain

    def victims(self, size_class: SizeClass, count: int) -> NDArray[np.int32]:
        """The `count` slots to give up, the first to go first."""
        slots = np.empty(count, np.int32)
        _native.rank_victims(self.scores, self.owner, size_class.slots.start, size_class.slots.stop, slots)
        return slots

    def slot_table(self) -> NDArray[np.int32]:
        """A new table of [layer, expert]: its slot, or EMPTY."""
        table = np.full(len(self.scores) + 1, EMPTY, np.int32)  # empty slots mark the last
        table[self.owner] = np.arange(len(self.owner))
        return table[:-1].reshape(-1, self.n_experts)
