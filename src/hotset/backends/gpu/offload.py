"""The mode in which only some experts are on the GPU: the mailbox, the doorbell, and what crosses PCIe."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.backends.gpu.device import Device, Mapped, Stream
from hotset.backends.gpu.kernels import HostAddresses
from hotset.backends.gpu.launch import blocks
from hotset.backends.gpu.loan import ALIGNMENT, Loan
from hotset.backends.gpu.mailbox import MAIL, WANT_BITS
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.pinning import pin_while_allowed
from hotset.backends.gpu.slots import Slots
from hotset.backends.gpu.staging import StagingBuffer
from hotset.experts.host import HostExperts, blob_layout
from hotset.experts.hot_set import EMPTY
from hotset.experts.split import Rate
from hotset.plan.limits import MAX_DECODE_ROWS, MAX_DRAFTS
from hotset.plan.ops import Experts, Plan

log = logging.getLogger(__name__)

# How long the GPU waits for the host before it voids the step. Windows resets a GPU that is stuck for two seconds.
PATIENCE_SECONDS = 1.0

_FLAG_BYTES = 128  # the void flag has a cache line to itself


class Records(NamedTuple):
    """Consecutive mail records of a decode step, whose batches have equally many rows."""

    rows: int
    first: int
    stop: int


class Transfer(NamedTuple):
    """A stretch of a decode step in which PCIe was busy, by the GPU's clock."""

    name: str
    begin_ns: int
    end_ns: int


def pool_matches_gpu(plan: Plan, isa: str) -> bool:
    """Whether a GPU can decode these experts to the pool's very bits.

    The pool sums float weights in an order that depends on its vectors, and the portable kernels fuse no multiply-add.
    """
    return isa != "portable" and all(op.experts[0].integer_sums for op in plan.expert_layers)


class Offloaded:
    """Serves the GPU's misses from `host`: some cross PCIe into slots, and the pool computes the others.

    With `apart`, the pool answers for each pair by itself, and leaves it to the GPU to weigh and add them.
    """

    def __init__(
        self, device: Device, plan: Plan, slots: Slots, host: HostExperts, staging_buffer: StagingBuffer, *, apart: bool
    ) -> None:
        layers = plan.expert_layers
        self.slots = slots
        self.cache = slots.cache
        self.host = host
        self.guessing = slots.cache.guessing
        self._device = device
        self._staging_buffer = staging_buffer
        self._pinned: list[Mapped] = []  # the first layers' experts; the others' go through the staging buffer
        self._patience_ns = int(PATIENCE_SECONDS * 1e9)
        self._strides = [blob_layout(op).stride for op in layers]
        self._mean_stride = sum(self._strides) / len(layers)
        self._pool_seconds = 0.0  # of the decode step under way
        self._staging_seconds = 0.0
        self._guessed = False
        self._pcie_bytes = 0

        # A mail record for each visit and each later draft, the void flag, the pool's inputs and answer, and `uses`.
        hidden = layers[0].source.width
        input_bytes = 4 * MAX_DECODE_ROWS * hidden
        answer_bytes = input_bytes * (layers[0].ids.width if apart else 1)
        self._record_of = {op: record for record, op in enumerate(plan.expert_visits)}
        later_drafts = [op for op in plan.draft if isinstance(op, Experts)] * (MAX_DRAFTS - 1)
        self._layer_of = [op.layer for op in plan.expert_visits + later_drafts]  # by record
        uses_bytes = 8 * len(layers) * self.cache.n_experts
        ends = np.cumsum([len(self._layer_of) * MAIL.itemsize, _FLAG_BYTES, input_bytes, answer_bytes, uses_bytes])
        self._mailbox = device.allocate_mapped(int(ends[-1]))
        mail, voided, self._inputs, self._answer, uses = np.split(self._mailbox.array, ends[:-1])
        self.mail = mail.view(MAIL)
        self._voided = voided.view(np.uint32)
        # [layer, expert, 2]: how many of a prefill batch's rows chose it, and how many of its recent rows
        self.uses = uses.view(np.int32).reshape(len(layers), -1, 2)

        self._doorbell = _native.Doorbell(
            host.native,
            mail=mail.ctypes.data,
            voided=voided.ctypes.data,
            inputs=self._inputs.ctypes.data,
            answer=self._answer.ctypes.data,
            staging_buffer=staging_buffer.memory.array.ctypes.data,
            top_k=layers[0].ids.width,
            apart=apart,
            strides=self._strides,
            layers=self._layer_of,
        )
        self._relay = _native.Relay(host.pool, self._doorbell)

    def pin(self) -> None:
        """Pins as many layers as the system allows."""
        self._pinned = pin_while_allowed(self._device, self.host.layers)
        if len(self._pinned) < len(self.host.layers):
            self.cache.staging_rate = Rate()
            log.warning(
                "Only %d of %d layers' experts could be pinned in RAM. The others reach the GPU through a staging "
                "buffer, which is slower.",
                len(self._pinned),
                len(self.host.layers),
            )

    def addresses(self, op: Experts, depth: int) -> HostAddresses:
        """For the decode kernels of one of the plan's ops, `depth` drafts into a chain."""
        layer = op.layer
        staged = self.is_staged(layer)
        source = self._staging_buffer.memory if staged else self._pinned[layer]
        return HostAddresses(
            mail=self._mailbox.address_of(self.mail[self._record_of[op] + depth :]),
            voided=self._mailbox.address_of(self._voided),
            inputs=self._mailbox.address_of(self._inputs),
            answer=self._mailbox.address_of(self._answer),
            experts=source.address,
            staged=staged,
            most_pulls=len(source.array) // self._strides[layer] if staged else self.cache.n_experts,
            patience_ns=self._patience_ns,
        )

    def uses_address(self, layer: int) -> int:
        return self._mailbox.address_of(self.uses[layer])

    def send(self, layer: int, experts: list[int], targets: list[int]) -> None:
        """Queues these experts on the copy stream."""
        stride = self._strides[layer]
        if self.is_staged(layer):
            self._staging_buffer.scatter(experts, targets, stride, partial(self.host.native.copy, layer))
            return
        blobs = self.host.layers[layer]
        for expert, target in zip(experts, targets, strict=True):
            self._device.upload(target, blobs[expert * stride : (expert + 1) * stride], Stream.COPY)

    def begin_loan(self, loan: Loan) -> list[int]:
        """Empties a loan's slots, and returns the address of each of its pieces."""
        cache = self.cache
        keys = np.concatenate([cache.owner[lent.start : lent.stop] for lent in loan.slots])
        cache.invalidate(keys[keys != EMPTY].tolist())
        self.slots.send_owners()
        starts = []
        for size_class, lent in zip(cache.classes, loan.slots, strict=True):
            [start] = self.slots.targets(size_class.layers[0], np.array([lent.start]))
            starts.append(blocks(start, ALIGNMENT) * ALIGNMENT)
        return [starts[index] + offset for index, offset in loan.places]

    def end_loan(self) -> None:
        """Leaves the slots empty, so that they are the first that later misses are brought into."""
        if self.cache.pcie_frac == 0:  # and so no miss ever is
            self.refill()

    @contextmanager
    def lent(self, loan: Loan) -> Iterator[list[int]]:
        """Lends slots between two steps, to work on any stream. The GPU must be idle when the context ends."""
        self._device.finish()
        try:
            yield self.begin_loan(loan)
        finally:
            self.slots.publish()
            self._device.finish()
            self.end_loan()

    def refill(self) -> None:
        """Brings each layer's best absent experts into an equal part of the empty slots. The GPU must be idle."""
        cache = self.cache
        for layer, table in enumerate(cache.slot_table()):
            size_class = self.slots.size_class(layer)
            empty = np.count_nonzero(cache.owner[size_class.slots.start : size_class.slots.stop] == EMPTY)
            count = empty // (len(size_class.layers) - size_class.layers.index(layer))
            absent = np.flatnonzero(table == EMPTY)
            best = absent[np.argsort(-cache.scores[layer * cache.n_experts + absent], kind="stable")[:count]]
            slots = cache.admit(size_class, layer, best, np.empty(0, np.int32), ahead=False)
            self.send(layer, best.tolist(), self.slots.targets(layer, slots))
            cache.mark_ready()
        self.slots.send_owners()
        self.slots.publish()
        self._device.finish()

    def begin_step(self, *, guessed: bool) -> None:
        self._guessed = guessed
        self._pool_seconds = self._staging_seconds = 0.0

    def serve(self, step: int, records: Records, meter: Meter) -> bool:
        """Answers the doorbell for these records, and makes no call to the driver. False if the GPU fell silent."""
        served, waiting, computing, staging = self._doorbell.serve(step, *records, 2 * self._patience_ns)
        meter.timed_elsewhere(gpu_wait=waiting, expert_pool=computing, commit=staging)
        self._pool_seconds += computing
        self._staging_seconds += staging
        return served

    def delegate(self, step: int, records: Records) -> None:
        """Has a worker answer the doorbell until `recall`. Nothing else may use the pool meanwhile."""
        self._relay.start(step, *records, 2 * self._patience_ns)

    def recall(self, records: Records, meter: Meter) -> Records | None:
        """Returns those of the delegated records that are left to `serve`, or None if the GPU fell silent."""
        first, served, computing, staging = self._relay.stop()
        meter.timed_elsewhere(expert_pool=computing, commit=staging)
        self._pool_seconds += computing
        self._staging_seconds += staging
        return Records(records.rows, first, records.stop) if served else None

    def learn(self, served: Sequence[Records], tokens: int, meter: Meter) -> None:
        """Scores what a decode step chose, and sends the policy for the next.

        The last layer's pulls may not show in `cache.owner` yet, which can only make for a worse victim.
        """
        self._pcie_bytes, pool_bytes = self.cache.observe_by(partial(self._tally, served, meter), tokens)
        self.cache.decode_rates.pool.observe(pool_bytes, self._pool_seconds)
        if self.cache.staging_rate:
            self.cache.staging_rate.observe(self._pcie_bytes, self._staging_seconds)
        if tokens and not self._guessed:
            self.guessing.rest()
        self.slots.publish()

    def end_step(self, step: int, meter: Meter) -> bool:
        """Times the step's pulls, once its last layer has ended. False if the GPU voided the step."""
        if self._voided[0] == step:
            return False
        seconds = self._take_pcie_seconds()
        self.cache.decode_rates.pcie.observe(self._pcie_bytes, seconds)
        meter.count(link_bytes=self._pcie_bytes, link_seconds=seconds)
        return True

    def transfers(self) -> list[Transfer]:
        """The step's guesses and other pulls. Valid until `end_step`."""
        found = []
        for mail in self.mail:
            wasted = "guess, some wasted" if mail["foreseen"] else "guess, wasted"
            names = (wasted if mail["wasted"] else "guess, used", "pull")
            for name, busy, end in zip(names, mail["pcie_ns"].tolist(), mail["pcie_ended"].tolist(), strict=True):
                if busy:
                    found.append(Transfer(name, end - busy, end))
        return found

    def recover(self, step: int) -> None:
        """Empties the slots whose bytes may never have arrived, after a void or lost step. The GPU must be idle."""
        self.cache.invalidate(self._staged_pulls(step))
        self.slots.send_owners()
        self.slots.publish()
        self._take_pcie_seconds()  # or the next step would count them

    def _tally(
        self, served: Sequence[Records], meter: Meter, scores: NDArray[np.float32], gain: float
    ) -> tuple[int, int]:
        """Returns the bytes that crossed PCIe, and those that the pool read."""
        pcie_bytes = pool_bytes = 0
        for records in served:
            experts, (resident, pulled, pooled), (made, used, wasted) = self._doorbell.tally(*records, scores, gain)
            meter.count(expert_uses=sum(experts), expert_hits=experts[0], card_bytes=resident, pool_bytes=pooled)
            pcie_bytes += pulled + wasted
            pool_bytes += pooled
            if self._guessed:
                meter.count(guesses=made, guesses_used=used, link_wasted=wasted)
                rates = self.cache.decode_rates
                expert_seconds = self._mean_stride / (rates.pcie.value + rates.pool.value)
                self.guessing.observe(records.stop - records.first, made, used, expert_seconds)
        return pcie_bytes, pool_bytes

    def _take_pcie_seconds(self) -> float:
        return self._doorbell.take_pcie_ns(len(self.mail)) * 1e-9

    def is_staged(self, layer: int) -> bool:
        return layer >= len(self._pinned)

    def _staged_pulls(self, step: int) -> list[int]:
        """The keys of the experts that this step pulled through the staging buffer."""
        keys = []
        for layer, mail in zip(self._layer_of, self.mail, strict=True):
            if mail["asked"] >> WANT_BITS == step and self.is_staged(layer):
                keys += (layer * self.cache.n_experts + mail["pulled"][: mail["pulls"]]).tolist()
        return keys
