"""All of a plan's experts in host memory, and the native op that computes them."""

from dataclasses import dataclass

from hotset import _native
from hotset.backends.cpu.loading import LINE, fill, lay_out
from hotset.host.arena import Arena
from hotset.plan.ops import Plan
from hotset.weights.tensor import Tensor


@dataclass(frozen=True)
class ExpertLayer:
    """Expert e is the blob gate | up | down at `address + e * stride`, in the file's layout."""

    address: int
    stride: int  # a multiple of 64, as are the offsets
    offsets: tuple[int, int, int]
    count: int


class HostExperts:
    """One arena, layer after layer, with 64 readable bytes after the last blob.

    `native` reads the arena by address, so it must not be run once this is closed or gone.
    """

    def __init__(self, plan: Plan, pool: _native.Pool, isa: str) -> None:
        ops = plan.expert_layers
        blobs = [lay_out(part.nbytes for part in op.experts[0]) for op in ops]
        *starts, size = lay_out(len(op.experts) * blob[-1] for op, blob in zip(ops, blobs, strict=True))
        self.arena = Arena(size + LINE)
        self.native = _native.Experts(pool, isa)
        self.layers: list[ExpertLayer] = []  # as Plan.expert_layers
        places: list[tuple[Tensor, int]] = []
        for op, start, (gate, up, down, stride) in zip(ops, starts, blobs, strict=True):
            layer = ExpertLayer(self.arena.address + start, stride, (gate, up, down), len(op.experts))
            self.layers.append(layer)
            width, hidden = op.experts[0].gate.shape
            addresses = range(layer.address, layer.address + layer.count * stride, stride)
            self.native.add_layer([part.format.name for part in op.experts[0]], hidden, width, layer.offsets, addresses)
            for index, expert in enumerate(op.experts):
                places += zip(expert, (start + index * stride + offset for offset in layer.offsets), strict=True)
        fill(self.arena, places, pool.threads)

    def close(self) -> None:
        self.arena.close()
