"""How a wide window gets the experts that are not on the card: in batches, through slots borrowed from the hot set."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotset.experts.hot_set import EMPTY, HotSet

PARTS = 3  # of the borrowed slots: one is in use while the link fills the others


@dataclass(frozen=True)
class Batch:
    """Experts of one layer that arrive together. They may be copied once the last batch in `part` has been used."""

    part: tuple[int, int]  # size class, and part of its borrowed slots
    experts: list[int]
    slots: list[int]


@dataclass(frozen=True)
class Schedule:
    batches: list[list[Batch]]  # by layer; empty where all is on the card
    placements: NDArray[np.int32]  # [layer, expert, slot and batch]; those on the card count as of the first batch


def schedule_streaming(hot_set: HotSet) -> Schedule:
    """Plan one pass over all layers, and leave `hot_set.owner` as it will be afterwards."""
    absent = (hot_set.slot_table() == EMPTY).sum(axis=1)
    borrowed = {}
    for index, size_class in enumerate(hot_set.classes):
        # A layer and a half: the link then stays busy while the card attends.
        if wanted := PARTS * math.ceil(absent[list(size_class.layers)].max() / 2):
            slots = hot_set.victims(size_class, min(wanted, len(size_class.slots)))
            hot_set.owner[slots] = EMPTY
            borrowed[index] = np.array_split(slots, min(PARTS, len(slots)))

    table = hot_set.slot_table()
    schedule = Schedule([[] for _ in table], np.stack([table, np.zeros_like(table)], axis=-1))
    for index, parts in borrowed.items():
        turn = 0
        for layer in hot_set.classes[index].layers:
            waiting = np.flatnonzero(table[layer] == EMPTY)
            while len(waiting):
                part = turn % len(parts)
                experts, waiting = np.split(waiting, [len(parts[part])])
                slots = parts[part][: len(experts)]
                schedule.placements[layer, experts] = np.c_[slots, np.full(len(slots), len(schedule.batches[layer]))]
                schedule.batches[layer].append(Batch((index, part), experts.tolist(), slots.tolist()))
                hot_set.owner[slots] = layer * hot_set.experts + experts
                turn += 1
    return schedule
