"""How a prefill batch finds room for the experts that are not on the GPU: in waves, in the hot set's own slots.

What arrives stays until a later wave takes its slot, so a prompt leaves the GPU with the experts that it used most.
"""

import math

import numpy as np
from numpy.typing import NDArray

from hotset.experts.hot_set import EMPTY, HotSet, SizeClass


def wave_size(wanted: int, size_class: SizeClass) -> int:
    """Equal waves, of which two take at most half of the slots."""
    most = max(len(size_class.slots) // 4, 1)
    return math.ceil(wanted / math.ceil(wanted / most)) if wanted else 0


def admit(
    hot_set: HotSet, size_class: SizeClass, layer: int, experts: NDArray[np.intp], busy: NDArray[np.int32], ahead: bool
) -> NDArray[np.intp]:
    """Gives slots to as many of the layer's `experts` as there is room for outside `busy`, and returns them.

    If every absent expert is sent (`ahead`), those of later layers are given up last: they would have to come back.
    """
    free = np.ones(len(hot_set.owner) + 1, bool)  # EMPTY marks the last
    free[busy] = False
    slots = size_class.slots.start + np.flatnonzero(free[size_class.slots.start : size_class.slots.stop])
    keys = hot_set.owner[slots]
    # No score is negative, so their bits order as they do.
    later = ahead & (keys >= (layer + 1) * hot_set.experts)
    worth = np.where(keys == EMPTY, -1, hot_set.scores[keys].view(np.int32) + later * (1 << 31))
    taken = slots[np.argpartition(worth, len(experts))[: len(experts)]] if len(experts) < len(slots) else slots
    hot_set.owner[taken] = layer * hot_set.experts + experts[: len(taken)]
    return taken
