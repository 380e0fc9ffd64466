"""A plan made resident: everything that both kinds of batch run on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu import sizes
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.device import Device
from hotset.backends.gpu.inputs import Inputs, Shape, fields_at
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.layout import GpuLayout
from hotset.backends.gpu.offload import Offload
from hotset.backends.gpu.slots import Slots
from hotset.backends.gpu.staging import StagingBuffer
from hotset.experts.disk import DiskTier
from hotset.experts.saved import SavedHotSet
from hotset.host.errors import ReadError
from hotset.host.placement import Placement
from hotset.plan.batch import Batch
from hotset.plan.limits import MAX_DRAFTS
from hotset.plan.ops import NgramEmbed, Op, Plan, RopeStore, Sample


class GpuModel:
    def __init__(self, device: Device, plan: Plan, layout: GpuLayout) -> None:
        self.device, self.plan = device, plan
        self.staging_buffer = StagingBuffer(device, layout.staging_bytes)
        self.storage = Addresses(device, plan, layout, self.staging_buffer)
        self._inputs = Inputs(device, self.storage.inputs, sizes.input_bytes(plan, layout.capacity))
        self._ngrams = [self.storage[op.target] for op in plan.ops if isinstance(op, NgramEmbed)]
        self._drawn = device.allocate_mapped(8 * MAX_DRAFTS * layout.capacity.outputs)
        tokens, probs = self._drawn.array.reshape(2, MAX_DRAFTS, -1)
        self.tokens, self.probs = tokens.view(np.int32), probs.view(np.float32)  # [step, output], of the last pass
        self.slots = Slots(device, plan, layout) if plan.expert_layers else None
        self.offload: Offload | None = None
        self._step = 0  # the number of the last batch sent; 0 if it was wide

    def load_experts(
        self, placement: Placement, isa: str | None, expert_ram: int | None, saved: SavedHotSet | None
    ) -> None:
        """If all fit on the GPU they have no home in RAM, and there is no pool. `saved` warms both caches."""
        if self.slots is None:
            return
        if not self.slots.complete:
            self.offload = Offload(self.device, self.plan, self.staging_buffer, placement, isa, expert_ram)
            if saved and (probs := saved.load()) is not None:
                self.slots.hot_set.restore(probs)
        self.slots.fill(self.staging_buffer, self.offload.experts.native if self.offload else None)
        if self.disk:
            self.disk.warm(self.slots.hot_set.probs_below())

    @property
    def disk(self) -> DiskTier | None:
        return self.offload.experts.disk if self.offload else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around a pass. If a read from disk fails, some slots have been promised bytes that never came."""
        try:
            yield
        except ReadError:
            self.drop_staged_pulls()
            raise

    def drop_staged_pulls(self) -> None:
        """Empty the slots that the last step filled through the ring. Call it if that step was void or lost."""
        self.device.finish()
        if self.slots and self.offload:
            self.slots.drop(self.offload.staged_pulls(self._step))
            self.offload.doorbell.take_pcie_ns(len(self.offload.mail))  # or the next step would count them

    def pin(self) -> None:
        if self.offload:
            self.offload.pin()

    def send(self, batch: Batch, step_number: int) -> None:
        self._step = step_number
        self._inputs.send(batch, step_number)
        if len(batch.ngrams):
            for target in self._ngrams:
                self.device.upload(target, np.ascontiguousarray(batch.ngrams))

    def shape(self, rows: int, outputs: int, sequences: tuple[range, ...] | None = None) -> Shape:
        return Shape(rows, outputs, fields_at(self.storage.inputs, rows, outputs), sequences)

    def sampling(self, op: Sample | None, shape: Shape) -> list[Launch]:
        if not (op and shape.outputs):
            return []
        at, fields = self.storage, shape.fields
        tokens, probs = (self._drawn.address_of(array[shape.step]) for array in (self.tokens, self.probs))
        inputs = (at[op.logits], op.logits.width, fields.params, fields.extras, *at.temporaries(op))
        return [Launch(kernel("sample"), (shape.outputs,), 1024, (*inputs, at[op.tokens], tokens, at[op.probs], probs))]

    def draft_ops(self, shape: Shape) -> Sequence[Op]:
        """With no outputs, a draft is only there to fill its KV."""
        ops = self.plan.draft
        return ops if shape.outputs else ops[: 1 + max(i for i, op in enumerate(ops) if isinstance(op, RopeStore))]

    def next_draft(self, last: Shape) -> tuple[Launch, Shape]:
        """The launch that makes the batch of a draft's next step, and that batch's shape."""
        sample, count, old = self.plan.draft_sample, last.outputs, last.fields
        assert sample is not None
        new = fields_at(self.storage.chain, count, count)._replace(step_number=old.step_number, pages=old.pages)
        reads = (self.storage[sample.tokens], old.params, old.outputs, old.positions, old.first_page)
        writes = (new.params, new.outputs, new.tokens, new.positions, new.first_page, new.sources)
        launch = Launch(kernel("next_draft"), (1,), 32, (count, *reads, *writes))
        return launch, Shape(count, count, new, step=last.step + 1)
