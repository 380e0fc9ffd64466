"""All of a plan's experts in host memory, and the native op that computes them."""

import mmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset import _native
from hotset.experts.disk import DiskTier
from hotset.host.arena import Arena
from hotset.plan.ops import Experts, Plan
from hotset.weights.loading import LINE, fill, lay_out, load_codebooks
from hotset.weights.tensor import Tensor


class Blob(NamedTuple):
    """An expert is gate | up | down, in the file's layout, in RAM and on a GPU alike. Bytes, in multiples of 64."""

    gate: int
    up: int
    down: int
    stride: int


def blob_layout(op: Experts) -> Blob:
    return Blob(*lay_out(part.nbytes for part in op.experts[0]))


class HostExperts:
    """One arena, with 64 readable bytes after the last blob. Each layer has whole pages, so a GPU can pin it alone.

    With `expert_ram`, `disk` holds that many bytes of them instead, and `layers` is empty.
    `native` reads the arena by address, so it must not be run once this is closed or gone.
    """

    def __init__(self, plan: Plan, pool: _native.Pool, isa: str, expert_ram: int | None = None) -> None:
        ops = plan.expert_layers
        starts = lay_out((len(op.experts) * blob_layout(op).stride for op in ops), mmap.PAGESIZE)
        whole = expert_ram is None
        self.arena = Arena(starts[-1] + LINE if whole else 0)
        self.native = _native.Experts(pool, isa)
        self.layers: list[NDArray[np.uint8]] = np.split(self.arena.array, starts[1:])[:-1] if ops and whole else []
        places: list[tuple[Tensor, int]] = []
        for op, start in zip(ops, starts, strict=False):
            gate, up, down, stride = blob_layout(op)
            width, hidden = op.experts[0].gate.shape
            blobs = range(start, start + len(op.experts) * stride, stride)
            addresses = [self.arena.address + at if whole else 0 for at in blobs]
            formats = [part.format.name for part in op.experts[0]]
            load_codebooks(formats)
            self.native.add_layer(formats, hidden, width, (gate, up, down), addresses)
            index = ops.index(op)
            if op.biases:
                self.native.set_biases(index, [bias.floats().reshape(len(op.experts), -1) for bias in op.biases])
            if op.clamped:
                self.native.set_clamp(index, op.clamped.limit, op.clamped.slope)
            for expert, at in zip(op.experts, blobs, strict=True):
                places += zip(expert, (at + gate, at + up, at + down), strict=True)
        self.disk = None if expert_ram is None else DiskTier(plan, self.native, expert_ram)
        if whole:
            fill(self.arena, places, pool.threads)

    def interleave(self) -> None:
        """Rewrite the arena in the layout that the kernels read fastest, and that no GPU can read."""
        for layer in range(len(self.layers)):
            self.native.interleave(layer)

    def close(self) -> None:
        self.disk = None
        self.layers.clear()
        self.arena.close()
