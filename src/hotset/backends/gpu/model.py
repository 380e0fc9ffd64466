"""A plan loaded onto a GPU: everything that decode and prefill batches both run on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.backends.gpu import sizes
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.device import Device
from hotset.backends.gpu.inputs import Packer, Shape, fields_at
from hotset.backends.gpu.kernels import HostAddresses, Kernels, Turn
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.layout import GpuLayout
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.gpu.slots import Slots
from hotset.backends.gpu.staging import StagingBuffer
from hotset.experts.disk import DiskTier
from hotset.experts.host import HostExperts
from hotset.experts.saved import SavedHotSet
from hotset.plan.batch import Batch
from hotset.plan.early_routing import early_routes
from hotset.plan.limits import MAX_DECODE_ROWS, MAX_DRAFTS
from hotset.plan.ops import Buffer, Experts, LatentStore, NgramEmbed, Op, Plan, RopeStore, Sample


@dataclass(frozen=True)
class Dense:
    """The mode of a model with no experts."""


@dataclass(frozen=True)
class Resident:
    """The mode in which every expert is on the GPU. They have no home in RAM, and there is no pool."""

    slots: Slots


Mode = Dense | Resident | Offloaded


class GpuModel:
    """Owns the device and all that is loaded for it, and closes them, even if loading fails.

    `open_host` is called only if some experts turn out not to fit. `saved` then warms the GPU's cache and the disk's.
    """

    def __init__(
        self,
        device: Device,
        kernels: Kernels,
        plan: Plan,
        layout: GpuLayout,
        *,
        open_host: Callable[[], HostExperts],
        pcie_frac: float | None,
        saved: SavedHotSet | None,
    ) -> None:
        self.device = device
        self.kernels = kernels
        self.plan = plan
        self._host: HostExperts | None = None
        self._written: dict[Buffer, NDArray[Any]] = {}
        self.step = 0  # the number of the last batch launched; 0 for a prefill batch
        self.input_bytes = sizes.input_bytes(plan, layout.capacity)
        try:
            self.staging_buffer = StagingBuffer(device, layout.staging_bytes)
            self.addresses = Addresses(device, plan, layout, self.staging_buffer)
            self._packer = Packer(device, self.input_bytes)
            self._ngram_targets = [op.target for op in plan.ops if isinstance(op, NgramEmbed)]
            self._sampled = device.allocate_mapped(8 * MAX_DRAFTS * layout.capacity.outputs)
            tokens, probs = self._sampled.array.reshape(2, MAX_DRAFTS, -1)
            self.tokens = tokens.view(np.int32)  # [depth, output], of the last pass
            self.probs = probs.view(np.float32)
            self.early_routes = early_routes(plan)[1:]  # of the layers that a decode step can guess
            self.addresses.place_decode_ops([op for early in self.early_routes for op in early.ops])
            self.mode = self._load_experts(layout, open_host, pcie_frac, saved)
        except BaseException:
            self.close()
            raise

    @property
    def disk(self) -> DiskTier | None:
        return self._host.disk if self._host else None

    @property
    def can_guess(self) -> bool:
        return isinstance(self.mode, Offloaded) and bool(self.early_routes)

    @property
    def guesses_next(self) -> bool:
        """Whether the next decode step should guess its layers' experts."""
        return self.can_guess and isinstance(self.mode, Offloaded) and self.mode.guessing.wanted

    def pull_launch(self, step: int) -> Launch:
        """What runs beside a step that guesses. It is launched after the step's graph, which need not wait for it."""
        assert isinstance(self.mode, Offloaded)
        return self.kernels.pull(self.mode.slots.link, step)

    @property
    def runs_unattended(self) -> bool:
        """Whether a step can go on without the host thread. That takes a worker, and the disk tier rules it out."""
        return self._host is None or (self._host.pool.threads > 1 and not self._host.disk)

    def send(self, batch: Batch, step: int) -> None:
        """Uploads a batch's inputs. The GPU must have finished with the last."""
        self.step = step
        self.device.upload(self.addresses.inputs, self._packer.pack(batch, step))
        if len(batch.ngrams):
            self.send_ngrams(batch.ngrams)

    def send_ngrams(self, ngrams: NDArray[np.float32]) -> None:
        for target in self._ngram_targets:
            self.device.upload(self.addresses[target], np.ascontiguousarray(ngrams))

    def send_image_rows(self, batch: Batch, target: Buffer) -> None:
        """Queues a copy of each run of the batch's image rows, over what Embed has looked up for them."""
        rows = batch.image_rows
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        for start, stop in pairwise([*starts, len(rows)]):
            values = np.ascontiguousarray(batch.image_embeddings[start:stop])
            self.device.upload(self.addresses.row(target, int(rows[start])), values)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """Sets a buffer's first rows, and keeps those of a decode batch for `write_again`."""
        self._written.pop(buffer, None)
        if len(values) <= MAX_DECODE_ROWS:
            self._written[buffer] = values
        self.device.upload(self.addresses[buffer], values)

    def write_again(self) -> None:
        """Puts a segment's inputs back, which a void step has added to."""
        for buffer, values in self._written.items():
            self.device.upload(self.addresses[buffer], values)

    def recover(self) -> None:
        """Sets the expert cache right after a step that was void, or was lost to a failed read."""
        self.device.finish()
        if isinstance(self.mode, Offloaded):
            self.mode.recover(self.step)

    def shape(self, rows: int, outputs: int, sequences: tuple[range, ...] | None = None) -> Shape:
        return Shape(rows, outputs, fields_at(self.addresses.inputs, rows, outputs), sequences)

    def decode_launches(self, op: Op, shape: Shape, turn: Turn | None = None) -> Iterable[Launch]:
        """The op's launches in a decode batch. Of an Experts op's, the first rings the doorbell."""
        mode = self.mode
        if isinstance(mode, Dense) or not isinstance(op, Experts):
            return self.kernels.lower(op, self.addresses, shape)
        host = mode.addresses(op, shape.depth) if isinstance(mode, Offloaded) else HostAddresses()
        return self.kernels.decode_experts(
            op, self.addresses, shape, mode.slots.addresses(op.layer), host, turn or Turn()
        )

    def prefill_launches(self, op: Op, shape: Shape) -> Iterable[Launch]:
        """The op's launches in a prefill batch, as they are when no expert is absent."""
        mode = self.mode
        if isinstance(mode, Dense) or not isinstance(op, Experts):
            return self.kernels.lower(op, self.addresses, shape)
        base = mode.slots.addresses(op.layer).base
        table = mode.slots.table_address(op.layer)
        return [
            *self.kernels.prefill_opening(op, self.addresses, shape.rows),
            *self.kernels.prefill_wave(op, self.addresses, shape.rows, base=base, table=table),
            self.kernels.prefill_closing(op, self.addresses, shape.rows),
        ]

    def sampling_launches(self, op: Sample | None, shape: Shape) -> list[Launch]:
        if not (op and shape.outputs):
            return []
        tokens = self._sampled.address_of(self.tokens[shape.depth])
        probs = self._sampled.address_of(self.probs[shape.depth])
        return [self.kernels.sample(op, self.addresses, shape, tokens=tokens, probs=probs)]

    def draft_ops(self, shape: Shape) -> Sequence[Op]:
        """The ops of one draft. With no outputs, it is only there to fill its KV cache."""
        ops = self.plan.draft
        if shape.outputs:
            return ops
        last_store = max(index for index, op in enumerate(ops) if isinstance(op, RopeStore | LatentStore))
        return ops[: last_store + 1]

    def next_draft(self, last: Shape) -> tuple[Launch, Shape]:
        """The launch that makes the next batch in a chain of drafts, and that batch's shape."""
        sample = self.plan.draft_sample
        assert sample is not None
        count = last.outputs
        fields = fields_at(self.addresses.chain, count, count)
        fields = fields._replace(step_number=last.fields.step_number, pages=last.fields.pages)
        launch = self.kernels.next_draft(count, self.addresses[sample.tokens], last.fields, fields)
        return launch, Shape(count, count, fields, depth=last.depth + 1)

    def close(self) -> None:
        self.device.close()  # first, since it has the host's experts pinned
        if self._host:
            self._host.close()

    def _load_experts(
        self,
        layout: GpuLayout,
        open_host: Callable[[], HostExperts],
        pcie_frac: float | None,
        saved: SavedHotSet | None,
    ) -> Mode:
        if not self.plan.expert_layers:
            return Dense()
        slots = Slots(self.device, self.plan, layout, pcie_frac)
        if slots.complete:
            slots.fill(self.staging_buffer, host=None)
            return Resident(slots)

        self._host = open_host()
        offloaded = Offloaded(
            self.device, self.plan, slots, self._host, self.staging_buffer, apart=layout.deterministic
        )
        probs = saved.load() if saved else None
        if probs is not None:
            slots.cache.restore(probs)
        slots.fill(self.staging_buffer, self._host)
        if self.disk:
            self.disk.warm(slots.cache.probs_below())
        self.device.load([self.kernels.pull(slots.link, step=0).kernel])
        return offloaded
