"""The op set. A plan is a list of these over named buffers; `backends/reference.py` defines their results.

Ops are coarse, so that no backend needs a fusion pass. They hold where weights lie, never the weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset.weights.tensor import Tensor

PAGE_TOKENS = 32


@dataclass(frozen=True)
class Buffer:
    """[rows, width] values, float32 unless `integer`. Layers reuse buffers, so equal ones are one allocation."""

    name: str
    width: int
    integer: bool = False  # int32
    outputs_only: bool = False  # has a row for each of the window's outputs, not for each of its rows


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x^2) + eps) * weight."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class SwiGlu:
    """[gate | up] to silu(gate) * up, which is half as wide."""


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates a head's first 2 * len(frequencies) values by float32(position) * frequency, times `magnitude`."""

    frequencies: NDArray[np.float32]
    adjacent: bool  # pairs are (2i, 2i + 1); otherwise (i, i + len(frequencies))
    magnitude: float = 1.0


@dataclass(frozen=True)
class Heads:
    """The shape of one attention layer, which declares a paged f16 KV store."""

    store: int  # index into Plan.stores
    queries: int
    kv: int
    width: int

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * 2 * self.kv * self.width * 2


class Expert(NamedTuple):
    gate: Tensor  # [width, hidden]
    up: Tensor  # [width, hidden]
    down: Tensor  # [hidden, width]

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self)


@dataclass(frozen=True)
class Embed:
    """target = table[token] * scale."""

    table: Tensor
    target: Buffer
    scale: float = 1.0


@dataclass(frozen=True)
class Project:
    """target = (or +=) scale * [W0 x | W1 x | W2 x], where x = before(source).

    The one to three matrices may differ in format. Only quantised ones may take x as int8.
    """

    source: Buffer
    target: Buffer
    weights: tuple[Tensor, ...]
    before: Norm | SwiGlu | None = None
    scale: float = 1.0
    accumulate: bool = False


@dataclass(frozen=True)
class RopeStore:
    """Norms and rotates each head of q and k in [q | k | v], leaves q in place, and stores k and v in their page.

    Stored values are clamped to f16's range. What stays in the buffer's k and v columns is unspecified.
    """

    qkv: Buffer
    heads: Heads
    rope: Rope
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass(frozen=True)
class Attend:
    """Causal attention of each row's q over stored positions 0 to its own. Consecutive queries share a KV head."""

    qkv: Buffer
    target: Buffer
    heads: Heads
    scale: float


@dataclass(frozen=True)
class Route:
    """normed = norm(source); ids = the top `ids.width` of router x normed, best first and the lower id on a tie.

    `weights` is the softmax over the chosen experts if `renormalise`, and otherwise over all. All in float32.
    """

    source: Buffer
    norm: Norm
    router: Tensor
    normed: Buffer
    ids: Buffer
    weights: Buffer
    renormalise: bool = True


@dataclass(frozen=True, eq=False)
class Experts:
    """target += scale * sum over j, in routing order, of weights[j] * expert[ids[j]](source).

    An expert is down(silu(gate x) * up x). A layer's experts share shapes and formats. A negative id adds nothing.
    """

    source: Buffer
    ids: Buffer
    weights: Buffer
    target: Buffer
    layer: int  # index into Plan.expert_layers
    experts: tuple[Expert, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class Select:
    """target = the rows of source that the window wants logits for."""

    source: Buffer
    target: Buffer


@dataclass(frozen=True)
class Sample:
    """Draws a token for each output by the window's `Draw` records, and leaves `logits` as they are."""

    logits: Buffer
    tokens: Buffer


Op = Embed | Project | RopeStore | Attend | Route | Experts | Select | Sample


@dataclass(frozen=True)
class Plan:
    """One forward pass over a window. A whole model's ends with Select, the head's Project, and Sample."""

    ops: tuple[Op, ...]

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(part for part in self._parts() if isinstance(part, Buffer)))

    @property
    def dense_tensors(self) -> list[Tensor]:
        """Every tensor but the experts, once each."""
        parts = (part.weight if isinstance(part, Norm) else part for part in self._parts())
        return list(dict.fromkeys(part for part in parts if isinstance(part, Tensor)))

    @property
    def stores(self) -> list[Heads]:
        return list(dict.fromkeys(op.heads for op in self.ops if isinstance(op, RopeStore | Attend)))

    @property
    def expert_layers(self) -> list[Experts]:
        return [op for op in self.ops if isinstance(op, Experts)]

    @property
    def expert_bytes(self) -> int:
        return sum(len(op.experts) * op.experts[0].nbytes for op in self.expert_layers)

    @property
    def page_bytes(self) -> int:
        """What one page of KV takes, over all layers."""
        return sum(heads.page_bytes for heads in self.stores)

    @property
    def sample(self) -> Sample | None:
        """The last op of a whole model; a fragment may have none."""
        return self.ops[-1] if isinstance(self.ops[-1], Sample) else None

    def _parts(self) -> Iterator[object]:
        for op in self.ops:
            yield from vars(op).values()
            if isinstance(op, Project):
                yield from op.weights
