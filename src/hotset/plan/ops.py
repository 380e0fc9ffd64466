"""The op set. A plan is a list of these over named buffers; `backends/reference/backend.py` defines their results.

Ops are coarse, so that no backend needs a fusion pass. They hold where weights lie, never the weights.
"""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotset.plan.limits import MAX_DRAFTS
from hotset.plan.ngrams import NgramTable
from hotset.weights.tensor import Tensor

PAGE_TOKENS = 32


class CacheKind(Enum):
    """Where sequences keep their past. A pool is an array of equal pages, each over all the layers that use it."""

    FULL = 0  # KV of PAGE_TOKENS positions, kept for the whole sequence
    SLIDING = 1  # the same for sliding layers, needed only while it is inside their window
    STATE = 2  # one sequence's recurrent and convolution state; such a page is called a slot


@dataclass(frozen=True)
class Buffer:
    """[rows, width] values, float32 unless `integer`. Layers reuse buffers, so equal ones are one allocation."""

    name: str
    width: int
    integer: bool = False  # int32
    outputs_only: bool = False  # has a row for each of the batch's outputs, not for each of its rows


@dataclass(frozen=True)
class RmsNorm:
    """x / sqrt(mean(x^2) + eps) * weight."""

    weight: Tensor
    eps: float


class Activation(Enum):
    """What is applied to a matrix product's input. The GLUs take [gate | up], and give half as many values."""

    NONE = 0
    SWIGLU = 1  # silu(gate) * up
    SILU = 2  # silu of as many of the source's first values as the matrices have columns
    # (u + 1) * g * sigmoid(slope * g), where g = min(gate, limit) and u = clamp(up, -limit, limit). For experts only.
    CLAMPED_SWIGLU = 3


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates a head's first 2 * len(frequencies) values by float32(position) * frequency, times `magnitude`."""

    frequencies: NDArray[np.float32]
    adjacent: bool  # pairs are (2i, 2i + 1); otherwise (i, i + len(frequencies))
    magnitude: float = 1.0


@dataclass(frozen=True)
class KvCacheSpec:
    """What one attention layer stores for each position: its part of a page of the KV cache."""

    index: int  # counts the model's attention layers, so that no two specs are equal
    n_kv_heads: int
    head_dim: int
    _: KW_ONLY
    sliding_window: int = 0  # a sliding layer sees this many positions, its own included
    quantised: bool = False  # each 32 values of a head are stored as int8 times an f16 scale, max|x| / 127; else as f16
    # A layer with a SparseIndexer also stores in f16, after its KV, a key for each position and then for each block.
    index_dim: int = 0
    index_block: int = 0  # positions; it divides PAGE_TOKENS

    @property
    def kind(self) -> CacheKind:
        return CacheKind.SLIDING if self.sliding_window else CacheKind.FULL

    @property
    def kv_bytes(self) -> int:
        """The bytes of a page's keys and values, without the indexer's part."""
        head_bytes = self.head_dim // 32 * 34 if self.quantised else 2 * self.head_dim
        return PAGE_TOKENS * 2 * self.n_kv_heads * head_bytes

    @property
    def page_bytes(self) -> int:
        index_keys = PAGE_TOKENS + PAGE_TOKENS // self.index_block if self.index_block else 0
        return self.kv_bytes + 2 * self.index_dim * index_keys


@dataclass(frozen=True)
class AttentionSpec:
    """How one layer attends to a KV cache. Consecutive query heads share a KV head (GQA)."""

    cache: KvCacheSpec
    n_heads: int
    _: KW_ONLY
    gated: bool = False  # in [q | k | v], each head of q is followed by its gate, which is as wide

    @property
    def query_stride(self) -> int:
        """The values from one query head to the next."""
        return self.cache.head_dim * (2 if self.gated else 1)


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
    _: KW_ONLY
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    """target = (or +=) scale * [W0 x + b0 | W1 x + b1 | W2 x + b2], where x = norm(source) or activation(source).

    The one to three matrices may differ in format. Only quantised ones may take x as int8.
    """

    source: Buffer
    target: Buffer
    weights: tuple[Tensor, ...]
    _: KW_ONLY
    norm: RmsNorm | None = None  # not with an activation
    activation: Activation = Activation.NONE
    scale: float = 1.0
    accumulate: bool = False
    biases: tuple[Tensor, ...] = ()  # one for each matrix, or none
    row_scales: Buffer | None = None  # [rows, 1], which multiplies `scale`; not with biases
    hc_copies: int = 1  # each row of the source and of the target is this many rows of the product


@dataclass(frozen=True)
class RopeStore:
    """Norms and rotates each head of q and k in [q | k | v], leaves q in place, and stores k and v in their page.

    Stored values are clamped to f16's range. What stays in the buffer's k and v columns is unspecified.
    """

    qkv: Buffer
    attention: AttentionSpec
    rope: Rope
    _: KW_ONLY
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None


@dataclass(frozen=True)
class Attend:
    """Causal attention of each row's q over stored positions 0 to its own. Consecutive queries share a KV head.

    A sliding layer sees only its window. A gated one multiplies the result by sigmoid(gate).
    """

    qkv: Buffer
    target: Buffer
    attention: AttentionSpec
    scale: float
    _: KW_ONLY
    sinks: Tensor | None = None  # [queries]: one more score in each softmax, not scaled, whose value is 0
    blocks: Buffer | None = None  # from Index: the row sees these, and its own block if that is unfinished


class Gating(Enum):
    """How a router's logits l and its bias b choose experts, and weigh them."""

    SOFTMAX = 0  # by l + b; softmax(l + b) over all experts
    SIGMOID = 1  # by sigmoid(l) + b; sigmoid(l)
    SIGMOID_BY_LOGIT = 2  # by l + b; sigmoid(l)


@dataclass(frozen=True)
class Route:
    """normed = norm(source); ids = the top `ids.width` of router x normed, best first and the lower id on a tie.

    `weights` follow `gating`, and are divided by their sum if `renormalise`. All in float32.
    """

    source: Buffer
    norm: RmsNorm | None
    router: Tensor
    normed: Buffer
    ids: Buffer
    weights: Buffer
    _: KW_ONLY
    renormalise: bool = True
    gating: Gating = Gating.SOFTMAX
    bias: Tensor | None = None
    shared_gate: Tensor | None = None  # [hidden]
    shared_weight: Buffer | None = None  # [rows, 1] = sigmoid(dot(shared_gate, normed))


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
    _: KW_ONLY
    scale: float = 1.0
    biases: tuple[Tensor, ...] = ()  # of gate, up and down, each [experts * rows]; or none
    activation: Activation = Activation.SWIGLU
    limit: float = 0.0  # of CLAMPED_SWIGLU
    slope: float = 0.0


@dataclass(frozen=True)
class GatherOutputs:
    """target = the rows of source that the batch wants logits for."""

    source: Buffer
    target: Buffer


@dataclass(frozen=True)
class Sample:
    """Draws a token for each output by the batch's `SamplingParams` records, and leaves `logits` as they are."""

    logits: Buffer
    tokens: Buffer
    _: KW_ONLY
    probs: Buffer | None = None  # [outputs, 1]: the token's share of the plain softmax of `logits`


@dataclass(frozen=True)
class Normalise:
    """target = norm(source). Each of `streams` equal parts has its own mean, and its own part of the weight."""

    source: Buffer
    target: Buffer
    norm: RmsNorm
    _: KW_ONLY
    hc_copies: int = 1


@dataclass(frozen=True)
class Add:
    """target[s] += (or =) c[s] * norm(source), for each stream s: a part of the target as wide as the source.

    c is 2 * sigmoid of the last values of `gates`, one a stream, or else 1.
    """

    source: Buffer
    target: Buffer
    _: KW_ONLY
    norm: RmsNorm | None = None
    gates: Buffer | None = None
    accumulate: bool = True


@dataclass(frozen=True)
class HyperMix:
    """target = the mean over streams s of sigmoid(gates[s]) * source[s]. A stream is as wide as the target."""

    source: Buffer
    gates: Buffer
    target: Buffer


@dataclass(frozen=True)
class NgramEmbed:
    """target = Batch.ngrams, which the host has gathered from `table`. No backend loads the table."""

    table: NgramTable
    target: Buffer


@dataclass(frozen=True)
class PleGate:
    """Adds a value to each stream, as far as the stream matches its key. `memory` is [a key a stream | value].

    a = dot(key_norm(key)[s], query_norm(streams)[s]) / sqrt(width), and u[s] = sigmoid(root(a)) * value, where
    root(a) = sign(a) * sqrt(max(|a|, 1e-6)). streams += u, and normed = out_norm(u). Norms are as in Normalise.
    """

    memory: Buffer
    residual: Buffer
    normed: Buffer
    key_norm: RmsNorm
    query_norm: RmsNorm
    out_norm: RmsNorm


@dataclass(frozen=True)
class MtpConcat:
    """target[s] = [token_norm(embedded) | hidden_norm(hidden)[s]] for each stream s, as wide as `embedded`.

    Row r reads row Batch.sources[r] of `hidden`, as the batch before left it.
    """

    embedded: Buffer
    hidden: Buffer
    target: Buffer
    token_norm: RmsNorm
    hidden_norm: RmsNorm


@dataclass(frozen=True)
class Convolve:
    """target = (or +=) silu of a causal convolution of each column of the source, over the batch's runs.

    Tap t weighs the row (taps - 1 - t) * dilation positions back. A slot holds, in float32, the `reach` rows before
    the first tentative one, and then the tentative rows.
    """

    source: Buffer
    target: Buffer
    weight: Tensor  # [width * taps], taps innermost
    _: KW_ONLY
    dilation: int = 1
    accumulate: bool = False

    @property
    def taps(self) -> int:
        return self.weight.shape[0] // self.source.width

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation

    @property
    def page_bytes(self) -> int:
        return 4 * (self.reach + MAX_DRAFTS) * self.source.width


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet over the batch's runs. `qkv` is [q | k | v], and `gates` [z | b | a] with a b and an a a head.

    Value head j uses head j % keys of q and k, each divided by sqrt(sum of squares + 1e-6), and q by sqrt(width) too.
    S = exp(rates * softplus(a + shifts)) * S; S += outer(k, sigmoid(b) * (v - k S)); target = norm(q S) * gate(z).
    A slot holds, in float32, each head's S before the first tentative row, and then [q | k | v | b | a] of those rows.
    """

    qkv: Buffer
    gates: Buffer
    target: Buffer
    n_k_heads: int  # of q too
    n_v_heads: int
    head_dim: int
    ssm_a: Tensor  # [values], negative
    dt_bias: Tensor  # [values]
    norm: RmsNorm
    _: KW_ONLY
    sigmoid: bool = False  # the gate; otherwise silu

    @property
    def logged(self) -> int:
        """The values that a slot holds for each tentative row."""
        return self.qkv.width + 2 * self.n_v_heads

    @property
    def page_bytes(self) -> int:
        return -(-(self.n_v_heads * self.head_dim**2 + MAX_DRAFTS * self.logged) // 16) * 64


@dataclass(frozen=True)
class SparseIndexer:
    """Chooses the blocks that each row attends to. `source` is [heads of q | k]; what stays in it is unspecified.

    Stores k. A row that ends a block stores the block's key: rope(key_norm(mean of its stored k)), at its first
    position. A block scores the sum over heads of relu(dot(rope(query_norm(q)), stored key)). Of the n blocks that end
    at or before the row, `blocks` gets the best min(n, blocks.width), the earlier on a tie, in ascending order.
    """

    source: Buffer
    blocks: Buffer
    cache: KvCacheSpec
    rope: Rope
    query_norm: RmsNorm
    key_norm: RmsNorm


Op = (
    Embed | Linear | RopeStore | Attend | Route | Experts | GatherOutputs | Sample
    | Normalise | Add | HyperMix | NgramEmbed | PleGate | MtpConcat | Convolve | DeltaRule | SparseIndexer
)  # fmt: skip
CacheSpec = KvCacheSpec | Convolve | DeltaRule  # whatever has a part in a pool's pages


@dataclass(frozen=True)
class Plan:
    """One forward pass over a batch. A whole model's ends with Select, the head's Project, and Sample.

    `draft` is a second such pass, the model's MTP layer. The two share buffers, weights and pages, and every list here
    covers both.
    """

    ops: tuple[Op, ...]
    draft: tuple[Op, ...] = ()

    @property
    def all_ops(self) -> tuple[Op, ...]:
        return self.ops + self.draft

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(part for part in self._parts() if isinstance(part, Buffer)))

    @property
    def dense_tensors(self) -> list[Tensor]:
        """Every tensor but the experts' matrices and the n-gram table, once each. Only what is multiplied is 2-D."""
        parts = (part.weight if isinstance(part, RmsNorm) else part for part in self._parts())
        return list(dict.fromkeys(part for part in parts if isinstance(part, Tensor)))

    @property
    def kv_caches(self) -> list[KvCacheSpec]:
        caches = (
            op.cache if isinstance(op, SparseIndexer) else op.attention.cache
            for op in self.all_ops
            if isinstance(op, RopeStore | Attend | SparseIndexer)
        )
        return list(dict.fromkeys(caches))

    @property
    def expert_layers(self) -> list[Experts]:
        return [op for op in self.all_ops if isinstance(op, Experts)]

    @property
    def expert_bytes(self) -> int:
        return sum(len(op.experts) * op.experts[0].nbytes for op in self.expert_layers)

    def places(self, pool: CacheKind) -> dict[CacheSpec, int]:
        """Where each layer's part starts in one of the pool's pages, in bytes."""
        keepers = self._keepers[pool]
        return dict(zip(keepers, accumulate((keeper.page_bytes for keeper in keepers), initial=0), strict=False))

    def bytes_of(self, pool: CacheKind) -> int:
        """What one of the pool's pages takes; 0 if the model has no use for the pool."""
        return sum(keeper.page_bytes for keeper in self._keepers[pool])

    @property
    def page_bytes(self) -> int:
        return self.bytes_of(CacheKind.FULL)

    @cached_property
    def sliding_window(self) -> int:
        """The most positions that a sliding layer sees; 0 if none slides."""
        return max((heads.sliding_window for heads in self.kv_caches), default=0)

    @cached_property
    def ngrams(self) -> NgramTable | None:
        return next((op.table for op in self.ops if isinstance(op, NgramEmbed)), None)

    @property
    def sample(self) -> Sample | None:
        """The last op of a whole model; a fragment may have none."""
        return self.ops[-1] if isinstance(self.ops[-1], Sample) else None

    @property
    def draft_sample(self) -> Sample | None:
        return self.draft[-1] if self.draft and isinstance(self.draft[-1], Sample) else None

    @cached_property
    def _keepers(self) -> dict[CacheKind, list[CacheSpec]]:
        keepers: dict[CacheKind, list[CacheSpec]] = {pool: [] for pool in CacheKind}
        for heads in self.kv_caches:
            keepers[heads.kind].append(heads)
        keepers[CacheKind.STATE] += (op for op in self.ops if isinstance(op, Convolve | DeltaRule))
        return keepers

    def _parts(self) -> Iterator[object]:
        for op in self.all_ops:
            yield from vars(op).values()
            if isinstance(op, Linear):
                yield from op.weights
            if isinstance(op, Linear | Experts):
                yield from op.biases
