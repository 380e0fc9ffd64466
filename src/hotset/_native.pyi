from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

class Pool:
    def __init__(
        self, host_cpu: int | None, worker_cpus: Sequence[int | None], spare_cpus: Sequence[int] = ()
    ) -> None: ...
    @property
    def threads(self) -> int: ...
    def pin_host(self) -> None: ...
    def rest(self) -> None: ...
    def close(self) -> None: ...

READ_PIECE: int

def available_isas() -> list[str]: ...
def touch_memory(pool: Pool, memory: NDArray[np.uint8]) -> None: ...
def read_memory(pool: Pool, memory: NDArray[np.uint8], streams: int) -> int: ...
def start_trace() -> None: ...
def stop_trace() -> list[tuple[str, int, float, float]]:
    """Each span's name, its worker or layer, and when it began and ended by `perf_counter`."""

def load_codebook(name: str, table: NDArray[np.int8], /) -> None: ...

class Experts:
    SLAB_USES: ClassVar[int]
    def __init__(self, pool: Pool, isa: str) -> None: ...
    def add_layer(
        self, formats: Sequence[str], hidden: int, width: int, offsets: Sequence[int], blobs: Sequence[int]
    ) -> None: ...
    def copy(self, layer: int, experts: Sequence[int], target: NDArray[np.uint8]) -> None: ...
    def interleave(self, layer: int, /) -> None: ...
    def set_biases(self, layer: int, biases: Sequence[NDArray[np.float32]]) -> None: ...
    def set_clamp(self, layer: int, limit: float, slope: float) -> None: ...
    def run(
        self,
        layer: int,
        x: NDArray[np.float32],
        ids: NDArray[np.int32],
        weights: NDArray[np.float32],
        scale: float,
        target: NDArray[np.float32],
    ) -> int: ...

class Disk:
    def __init__(
        self,
        experts: Experts,
        paths: Sequence[bytes],
        direct: bool,
        probs: NDArray[np.float32],
        owner: NDArray[np.int32],
        uses: NDArray[np.int32],
        gain: float,
        recent_rows: int,
    ) -> None: ...
    @staticmethod
    def room_for(nbytes: int, /) -> int: ...
    @property
    def direct(self) -> bool: ...
    def add_layer(self, first: int, count: int, memory: int, slot_bytes: int, extents: NDArray[np.int64]) -> None: ...
    def load(self, layer: int, experts: Sequence[int], /) -> None: ...
    def take_counters(self) -> tuple[int, int, int, float, int, float, float]:
        """Since the last call: uses, misses, bytes and seconds read, the same awaited, and seconds awaiting copies."""

class Buffer:
    def __init__(self, address: int, width: int, outputs_only: bool, repeats: int, /) -> None: ...

class RmsNorm:
    def __init__(self, weight: NDArray[np.float32], eps: float, /) -> None: ...

class AttentionSpec:
    def __init__(
        self,
        address: int,
        page_bytes: int,
        queries: int,
        kv: int,
        width: int,
        sliding_window: int,
        gated: bool,
        quantised: bool,
        index_width: int,
        block: int,
        /,
    ) -> None: ...

class Rope:
    def __init__(self, frequencies: Sequence[float], magnitude: float, /) -> None: ...

class Slots:
    def __init__(self, address: int, stride: int, /) -> None: ...

class Matrix:
    def __init__(self, runner: Runner, format_name: str, address: int, rows: int, columns: int, /) -> None: ...
    def interleave(self, pool: Pool, /) -> None: ...

class Runner:
    def __init__(
        self, pool: Pool, isa: str, rows: int, outputs: int, pages: int, sliding_pages: int, states: int, /
    ) -> None: ...
    def begin_draft(self) -> None: ...
    def embed(self, table: Matrix, target: Buffer, scale: float, /) -> None: ...
    def project(
        self,
        source: Buffer,
        target: Buffer,
        weights: Sequence[Matrix],
        norm: RmsNorm | None,
        swiglu: bool,
        silu: bool,
        scale: float,
        accumulate: bool,
        bias: Sequence[float],
        row_scales: Buffer | None,
    ) -> None: ...
    def angles(self, rope: Rope, target: Buffer, /) -> None: ...
    def rope_store(
        self,
        qkv: Buffer,
        angles: Buffer,
        heads: AttentionSpec,
        adjacent: bool,
        query_norm: RmsNorm | None,
        key_norm: RmsNorm | None,
    ) -> None: ...
    def attend(
        self,
        qkv: Buffer,
        target: Buffer,
        heads: AttentionSpec,
        scale: float,
        sinks: Sequence[float],
        blocks: Buffer | None,
    ) -> None: ...
    def route(
        self,
        source: Buffer,
        norm: RmsNorm | None,
        router: Matrix,
        normed: Buffer,
        ids: Buffer,
        weights: Buffer,
        renormalise: bool,
        gating: int,
        bias: Sequence[float],
        shared_gate: Sequence[float],
        shared_weight: Buffer | None,
    ) -> None: ...
    def experts(
        self,
        experts: Experts,
        layer: int,
        source: Buffer,
        ids: Buffer,
        weights: Buffer,
        target: Buffer,
        scale: float,
        /,
    ) -> None: ...
    def select(self, source: Buffer, target: Buffer, /) -> None: ...
    def sample(self, logits: Buffer, tokens: Buffer, probs: Buffer | None) -> None: ...
    def normalise(self, source: Buffer, target: Buffer, norm: RmsNorm, streams: int, /) -> None: ...
    def add(
        self, source: Buffer, target: Buffer, norm: RmsNorm | None, gates: Buffer | None, accumulate: bool
    ) -> None: ...
    def mix(self, source: Buffer, gates: Buffer, target: Buffer, /) -> None: ...
    def lookup(self, target: Buffer, /) -> None: ...
    def recall(
        self, memory: Buffer, streams: Buffer, normed: Buffer, key: RmsNorm, query: RmsNorm, out: RmsNorm, /
    ) -> None: ...
    def join(
        self, embedded: Buffer, hidden: Buffer, target: Buffer, token_norm: RmsNorm, hidden_norm: RmsNorm, /
    ) -> None: ...
    def convolve(
        self, source: Buffer, target: Buffer, slots: Slots, weights: Sequence[float], dilation: int, accumulate: bool, /
    ) -> None: ...
    def delta_rule(
        self,
        qkv: Buffer,
        gates: Buffer,
        target: Buffer,
        slots: Slots,
        keys: int,
        values: int,
        width: int,
        rates: Sequence[float],
        shifts: Sequence[float],
        norm: RmsNorm,
        sigmoid: bool,
        /,
    ) -> None: ...
    def index(
        self,
        source: Buffer,
        blocks: Buffer,
        heads: AttentionSpec,
        rope: Rope,
        adjacent: bool,
        query: RmsNorm,
        key: RmsNorm,
        /,
    ) -> None: ...
    def run(
        self,
        tokens: NDArray[np.int32],
        positions: NDArray[np.int32],
        first_page: NDArray[np.int32],
        pages: NDArray[np.int32],
        outputs: NDArray[np.int32],
        params: NDArray[np.uint8],
        adjustments: NDArray[np.uint8],
        masks: NDArray[np.uint32],
        sliding_pages: NDArray[np.int32],
        runs: NDArray[np.uint8],
        ngrams: NDArray[np.float32],
        sources: NDArray[np.int32],
        draft: bool,
        /,
    ) -> tuple[float, float, float, int] | None: ...
    def set_patience(self, seconds: float, /) -> None: ...

class Doorbell:
    MAIL_BYTES: int
    def __init__(
        self, pool: Pool, experts: Experts, mailbox: Sequence[int], top_k: int, strides: Sequence[int]
    ) -> None: ...
    def serve(
        self, number: int, rows: int, first: int, stop: int, patience_ns: int
    ) -> tuple[bool, float, float, float]:
        """Whether the step stands, and the seconds spent waiting, computing and staging."""
    def tally(
        self, rows: int, first: int, stop: int, scores: NDArray[np.float32], worth: float
    ) -> tuple[list[int], list[int]]:
        """The experts and their bytes, each as hits, pulls and the pool's share. Each use adds `worth` to a score."""
    def take_link_ns(self, records: int, /) -> int: ...

def rank_victims(
    scores: NDArray[np.float32], owner: NDArray[np.int32], first: int, stop: int, victims: NDArray[np.int32]
) -> None:
    """Fills `victims` with those of slots `first` to `stop` whose owners score least, the least first."""
