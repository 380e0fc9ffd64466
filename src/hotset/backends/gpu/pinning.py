"""Pins RAM on a system that may limit it, as WSL2 does."""

import logging
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu.device import CudaError, Device, Mapped
from hotset.host.arena import Arena

log = logging.getLogger(__name__)

DRIVER_PINNED_BYTES = 128 << 20  # left for the CUDA graphs and copies to come


def pin_while_allowed(device: Device, arrays: Sequence[NDArray[np.uint8]]) -> list[Mapped]:
    """Pins as many of the first arrays as the system allows, with room to spare for the driver."""
    if not arrays:  # as with the disk tier
        return []
    reserve = Arena(DRIVER_PINNED_BYTES).array
    pinned: list[Mapped] = []
    try:
        for array in (reserve, *arrays):
            pinned.append(device.pin(array))  # noqa: PERF401 (those before a refusal are kept)
    except CudaError as error:  # the driver also refuses with INVALID_VALUE and NOT_SUPPORTED
        log.debug("Pinning failed. %s", error)
    if pinned:
        device.unpin(reserve)
    return pinned[1:]
