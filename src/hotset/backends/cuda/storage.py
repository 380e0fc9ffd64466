"""Everything on the card but the experts: dense weights, buffers, temporaries and KV pages."""

import contextlib

import numpy as np

from hotset.backends.cuda import sizes
from hotset.backends.cuda.device import Device, OutOfMemoryError
from hotset.backends.cuda.layout import CardLayout
from hotset.backends.cuda.ring import Ring
from hotset.plan.ops import Buffer, Heads, Norm, Op, Plan, Rope, RopeStore
from hotset.weights.tensor import Tensor


class Storage:
    """Allocates and loads them, and says where each is: `storage[buffer]`, `storage[tensor]`, and so on."""

    def __init__(self, device: Device, plan: Plan, layout: CardLayout, ring: Ring) -> None:
        self._capacity = layout.capacity
        self._addresses: dict[Buffer | Tensor | Heads | Rope, int] = {}

        def place(pieces: list[int]) -> list[int]:
            *starts, end = sizes.offsets(pieces)
            base = device.allocate(max(end, 1))
            return [base + start for start in starts]

        self._temporary, self.kept_logits, self.inputs, *buffers = place(sizes.scratch_pieces(plan, self._capacity))
        self._addresses.update(zip(plan.buffers, buffers, strict=True))

        # A page holds all layers, one after another, so that it is saved and restored in one copy.
        self.page_bytes = plan.page_bytes
        [self.pages] = place([self._capacity.pages * self.page_bytes])
        store = self.pages
        for heads in plan.stores:
            self._addresses[heads], store = store, store + heads.page_bytes

        ropes = list({op.rope: None for op in plan.ops if isinstance(op, RopeStore)})
        for rope, address in zip(ropes, place([rope.frequencies.nbytes for rope in ropes]), strict=True):
            self._addresses[rope] = address
            device.upload(address, np.ascontiguousarray(rope.frequencies))

        for table in layout.host_tables:
            with contextlib.suppress(OutOfMemoryError):  # then it goes on the card after all
                mapped = device.allocate_mapped(sizes.padded(table.nbytes))
                table.read_into(mapped.array[: table.nbytes])
                self._addresses[table] = mapped.address
        tensors = [tensor for tensor in plan.dense_tensors if tensor not in self._addresses]
        for tensor, address in zip(tensors, place(list(map(sizes.tensor_bytes, tensors))), strict=True):
            self._addresses[tensor] = address
            if len(tensor.shape) == 1:
                ring.send_array(address, tensor.floats().view(np.uint8))
            else:
                ring.send(address, tensor.nbytes, tensor.read_into)

    def __getitem__(self, thing: Buffer | Tensor | Heads | Rope) -> int:
        return self._addresses[thing]

    def norm(self, norm: object) -> tuple[int, float]:
        """A kernel's `norm` and `eps` arguments; null if this is no Norm."""
        return (self[norm.weight], float(norm.eps)) if isinstance(norm, Norm) else (0, 0.0)

    def temporaries(self, op: Op) -> list[int]:
        """In the order of `sizes.temporaries`."""
        return [self._temporary + start for start in sizes.offsets(sizes.temporaries(op, self._capacity))[:-1]]
