"""Hands some of a prefill layer's experts to the pool, through rows of pinned memory."""

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.backends.gpu.device import Device, launch_all
from hotset.backends.gpu.kernels import PoolAddresses
from hotset.backends.gpu.launch import Launch
from hotset.experts.host import HostExperts


class PoolShare:
    """The pool is given an input for each (row, choice) pair of its experts, and gives back a result for each.

    The GPU then sums those with its own, in routing order.
    """

    def __init__(self, device: Device, host: HostExperts, most_pairs: int, hidden: int) -> None:
        self._device = device
        ranks = device.allocate_mapped(4 * most_pairs)
        inputs, results = (device.allocate_mapped(4 * most_pairs * hidden) for _ in range(2))
        self.addresses = PoolAddresses(ranks.address, inputs.address, results.address)
        self.gathered = device.event()
        self.pairs = 0  # of the layer in hand
        self.native = _native.Pairs(
            host.pool, host.native, inputs=inputs.array.ctypes.data, results=results.array.ctypes.data
        )
        self._ranks = ranks.array.view(np.int32)

    def gather(self, layer: int, experts: NDArray[np.intp], counts: NDArray[np.int32], to_pool: Launch) -> None:
        """Has the GPU write out the inputs of these experts, and then reach `gathered`.

        `counts` has, for each of the layer's experts, how many rows chose it.
        """
        experts = np.sort(experts)
        uses = counts[experts]
        ends = uses.cumsum()
        self.pairs = int(ends[-1])
        skipped = counts.cumsum()[experts] - ends  # the GPU's own pairs that come before each expert's
        self._ranks[: self.pairs] = np.arange(self.pairs) + skipped.repeat(uses)
        launch_all(self._device, [to_pool.resized((self.pairs,))])
        self._device.record(self.gathered)
        self.native.assign(layer, experts.astype(np.int32).repeat(uses))

    def scatter(self, from_pool: Launch) -> None:
        """Has the GPU read the results."""
        launch_all(self._device, [from_pool.resized((self.pairs,))])
