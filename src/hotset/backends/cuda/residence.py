"""A plan made resident: everything that both kinds of window run on."""

import numpy as np

from hotset.backends.cuda import sizes
from hotset.backends.cuda.dense_ops import Shape, sample_launch
from hotset.backends.cuda.device import Device
from hotset.backends.cuda.inputs import Inputs
from hotset.backends.cuda.launch import Launch
from hotset.backends.cuda.layout import CardLayout, ring_bytes
from hotset.backends.cuda.offload import Offload
from hotset.backends.cuda.ring import Ring
from hotset.backends.cuda.slots import Slots
from hotset.backends.cuda.storage import Storage
from hotset.host.placement import Placement
from hotset.plan.ops import Plan


class Residence:
    def __init__(self, device: Device, plan: Plan, layout: CardLayout) -> None:
        self.device, self.plan = device, plan
        self.ring = Ring(device, ring_bytes(plan))
        self.storage = Storage(device, plan, layout, self.ring)
        self.inputs = Inputs(device, self.storage.inputs, sizes.input_bytes(plan, layout.capacity))
        self._drawn = device.allocate_mapped(4 * layout.capacity.outputs)
        self.tokens = self._drawn.array.view(np.int32)  # of the last window
        self.slots = Slots(device, plan, layout.cache_bytes) if plan.expert_layers else None
        self.offload: Offload | None = None

    def load_experts(self, placement: Placement, isa: str | None) -> None:
        """If all fit on the card they have no home in RAM, and there is no pool."""
        if self.slots is None:
            return
        if not self.slots.complete:
            self.offload = Offload(self.device, self.plan, self.ring, placement, isa)
        self.slots.fill(self.ring, self.offload.experts.layers if self.offload else None)
        if self.offload:
            self.offload.pin()

    def shape(self, rows: int, outputs: int, runs: tuple[range, ...] | None = None) -> Shape:
        return Shape(rows, outputs, self.inputs.fields(rows, outputs), runs)

    def sampling(self, shape: Shape) -> list[Launch]:
        op = self.plan.sample
        return [sample_launch(op, self.storage, shape, self._drawn.address)] if op and shape.outputs else []
