"""The host's side of experts that are not on the GPU: their home in RAM, the pool, and the doorbell."""

import logging
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.backends.gpu.device import CudaError, Device, Mapped, Stream
from hotset.backends.gpu.mailbox import MAIL, WANT_BITS
from hotset.backends.gpu.sizes import POOL_ROWS
from hotset.backends.gpu.staging import StagingBuffer
from hotset.experts.host import HostExperts, blob_layout
from hotset.host.isa import choose_isa
from hotset.host.placement import Placement
from hotset.plan.limits import MAX_DECODE_ROWS, MAX_DRAFTS
from hotset.plan.ops import Experts, Plan

log = logging.getLogger(__name__)

# How long the GPU waits for the host before it voids the step. Windows resets a GPU that is stuck for two seconds.
PATIENCE_SECONDS = 1.0


class Offload:
    def __init__(
        self,
        device: Device,
        plan: Plan,
        staging_buffer: StagingBuffer,
        placement: Placement,
        isa: str | None,
        expert_ram: int | None,
    ) -> None:
        layers = plan.expert_layers
        self._device, self._staging_buffer = device, staging_buffer
        self.experts = HostExperts(plan, placement, choose_isa(isa), expert_ram)
        self.pool = self.experts.pool
        self.pinned: list[Mapped] = []  # the first layers' experts; the others' go through the ring
        self.patience_ns = int(PATIENCE_SECONDS * 1e9)

        # Mail by layer, a line for the void flag, the pool's inputs, its answer, and what prefill batches chose.
        row_bytes = 4 * MAX_DECODE_ROWS * layers[0].source.width
        records = len(layers) + (MAX_DRAFTS - 1) * any(isinstance(op, Experts) for op in plan.draft)
        ends = np.cumsum([records * MAIL.itemsize, 128, row_bytes, row_bytes, 8 * len(layers) * len(layers[0].experts)])
        self.mailbox = device.allocate_mapped(int(ends[-1]))
        mail, self.voided, self.inputs, self.answer, uses = np.split(self.mailbox.array, ends[:-1])
        self.mail = mail.view(MAIL)
        self.uses = uses.view(np.int32).reshape(len(layers), -1, 2)  # [layer, expert, all rows and the last few]
        wide = device.allocate_mapped(2 * POOL_ROWS * row_bytes // MAX_DECODE_ROWS).array
        self.prefill_rows = wide.view(np.float32).reshape(2, POOL_ROWS, -1)  # the pool's inputs and answer, when wide
        self._strides = [blob_layout(op).stride for op in layers]
        self.doorbell = _native.Doorbell(
            self.experts.native,
            mail=mail.ctypes.data,
            voided=self.voided.ctypes.data,
            inputs=self.inputs.ctypes.data,
            answer=self.answer.ctypes.data,
            staging_buffer=staging_buffer.memory.array.ctypes.data,
            top_k=layers[0].ids.width,
            strides=self._strides,
        )

    def pin(self) -> None:
        """Pin as many layers as the system allows. Do it last: once it has refused, other allocations may fail too."""
        try:
            for blobs in self.experts.layers:
                self.pinned.append(self._device.pin(blobs))
        except CudaError as error:  # the driver also refuses with INVALID_VALUE and NOT_SUPPORTED
            log.debug("Pinning failed. %s", error)
            log.warning(
                "Only %d of %d layers' experts could be pinned in RAM. The others reach the GPU through a staging "
                "ring, which is slower.",
                len(self.pinned),
                len(self.experts.layers),
            )

    def staged(self, layer: int) -> bool:
        return layer >= len(self.pinned)

    def staged_pulls(self, step: int) -> list[int]:
        """The keys of the experts that this step pulled through the ring. The GPU must be idle."""
        layers, experts, _ = self.uses.shape
        keys = []
        for record, mail in enumerate(self.mail):
            layer = min(record, layers - 1)
            if mail["asked"] >> WANT_BITS == step and self.staged(layer):
                keys += (layer * experts + mail["pulled"][: mail["pulls"]]).tolist()
        return keys

    def source(self, layer: int) -> int:
        """Where the GPU reads this layer's pulls."""
        return (self._staging_buffer.memory if self.staged(layer) else self.pinned[layer]).address

    def most_pulls(self, layer: int, stride: int) -> int:
        return len(self._staging_buffer.memory.array) // stride if self.staged(layer) else self.uses.shape[1]

    def send(self, layer: int, experts: list[int], targets: list[int]) -> None:
        """Queue these experts on the copy stream."""
        stride = self._strides[layer]
        if self.staged(layer):
            self._staging_buffer.scatter(experts, targets, stride, partial(self.experts.native.copy, layer))
            return
        blobs = self.experts.layers[layer]
        for expert, target in zip(experts, targets, strict=True):
            self._device.upload(target, blobs[expert * stride : (expert + 1) * stride], Stream.COPY)

    def address(self, view: NDArray[Any]) -> int:
        return self.mailbox.address_of(view)

    def close(self) -> None:
        """After the device, which has this memory pinned."""
        self.experts.close()
