"""
The parts of hotset that must be native. `make format` generates the stub from native/bindings/.
"""

import enum
from collections.abc import Sequence
from typing import Annotated

import numpy
from numpy.typing import NDArray

class Pool:
    """
    The CPU thread pool: a host thread and its workers. A CPU of None is not pinned.
    """

    def __init__(
        self, host_cpu: int | None, worker_cpus: Sequence[int | None], spare_cpus: Sequence[int] = []
    ) -> None: ...
    @property
    def threads(self) -> int:
        """The number of workers, and one for the host."""

    def pin_host(self) -> None:
        """Pin the calling thread, which is to be the one that runs jobs."""

    def rest(self) -> None:
        """Park the workers until the next job."""

    def close(self) -> None: ...

class Activation(enum.Enum):
    NONE = 0

    SWIGLU = 1

    SILU = 2

    CLAMPED_SWIGLU = 3

    GEGLU = 4

    SITU = 8

class Gating(enum.Enum):
    SOFTMAX = 0

    SIGMOID = 1

    SIGMOID_BY_LOGIT = 2

    SQRT_SOFTPLUS = 3

class Buffer:
    """
    Rows of 4-byte values, `repeats` for each of a batch's rows or outputs.
    """

    def __init__(self, *, address: int, width: int, outputs_only: bool, repeats: int) -> None: ...

class RmsNorm:
    def __init__(
        self, *, weight: Annotated[NDArray[numpy.float32], dict(order="C", device="cpu")], eps: float
    ) -> None: ...

class Rope:
    def __init__(self, *, frequencies: Sequence[float], magnitude: float, axes: Sequence[int]) -> None: ...

class KvCacheSpec:
    """A layer's part of the KV cache, which starts at `address` in page 0."""

    def __init__(
        self,
        *,
        address: int,
        page_bytes: int,
        n_kv_heads: int,
        head_dim: int,
        latent_dim: int,
        sliding_window: int,
        quantised: bool,
        index_dim: int,
        index_block: int,
    ) -> None: ...

class AttentionSpec:
    def __init__(self, *, cache: KvCacheSpec, n_heads: int, gated: bool) -> None: ...

class RelativeBias:
    def __init__(self, *, weights: Buffer, sinks: Buffer, profiles: Sequence[float], width: int) -> None: ...

class StatePages:
    """A layer's recurrent state, which starts at `address` in page 0."""

    def __init__(self, *, address: int, page_bytes: int) -> None: ...

class Matrix:
    """A weight matrix in memory that the caller owns."""

    def __init__(
        self, *, isa: str, format_name: str, address: int, rows: int, columns: int, scale: float = 1.0
    ) -> None: ...
    def interleave(self, pool: Pool) -> None:
        """Rewrite the memory in the layout that the kernels read fastest."""

    def expand(self, source: Matrix) -> None:
        """Fill a matrix of an expanded format with the weights of `source`."""

def available_isas() -> list[str]:
    """Return the instruction sets that can run here, slowest first."""

def load_codebook(
    name: str, table: Annotated[NDArray[numpy.int8], dict(shape=(None, None), order="C", device="cpu", writable=False)]
) -> None:
    """
    Give the kernels a format's codebook, which a matrix in that format needs first.
    """

class Experts:
    """The experts op on the pool, over weights that the caller owns."""

    def __init__(self, pool: Pool, isa: str) -> None: ...
    def add_layer(
        self, formats: Sequence[str], hidden: int, width: int, offsets: Sequence[int], blobs: Sequence[int]
    ) -> None:
        """
        Append a layer. `formats` and `offsets` are of gate, up and down; `blobs` has each expert's address.
        """

    def set_biases(
        self,
        layer: int,
        biases: Sequence[
            Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu", writable=False)]
        ],
    ) -> None: ...
    def set_scales(self, layer: int, part: int, scales: Sequence[float]) -> None:
        """Scale each expert's gate, up or down."""

    def set_activation(self, layer: int, activation: Activation, limit: float, slope: float) -> None: ...
    def interleave(self, layer: int) -> None:
        """
        Rewrite a layer in the layout that the kernels read fastest, and that no GPU can read.
        """

    def copy(
        self,
        layer: int,
        experts: Sequence[int],
        target: Annotated[NDArray[numpy.uint8], dict(shape=(None, None), order="C", device="cpu")],
    ) -> None:
        """Write each expert to a row of `target`."""

    def run(
        self,
        layer: int,
        x: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu", writable=False)],
        ids: Annotated[NDArray[numpy.int32], dict(shape=(None, None), order="C", device="cpu", writable=False)],
        weights: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu", writable=False)],
        scale: float,
        target: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")],
        overwrite: bool = False,
    ) -> int:
        """
        Add each row's weighted experts to `target`, or overwrite it. Return the bytes of weights read.
        """

    def idle(self) -> None:
        """Take one step of this thread's own share of warming."""

    def warm(self, layer: int, experts: Sequence[int]) -> None:
        """Have waiting workers fetch their rows of these experts."""

    SLAB_USES: int = 4096

class Disk:
    """
    The disk tier: slots in RAM over the model's files, which `experts` reads through.
    """

    def __init__(
        self,
        experts: Experts,
        paths: Sequence[bytes],
        direct: bool,
        probs: Annotated[NDArray[numpy.float32], dict(order="C", device="cpu", writable=False)],
        owner: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu")],
        uses: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu")],
        gain: float,
        recent_rows: int,
    ) -> None: ...
    @staticmethod
    def padded_bytes(nbytes: int) -> int:
        """Return what a matrix takes of a slot."""

    @property
    def direct(self) -> bool:
        """Whether reads bypass the page cache."""

    def add_layer(
        self,
        first: int,
        count: int,
        memory: int,
        slot_bytes: int,
        extents: Annotated[NDArray[numpy.int64], dict(order="C", device="cpu", writable=False)],
    ) -> None:
        """
        Give the next layer `count` slots from `first` on. `extents` has a file and an offset for each matrix.
        """

    def load(self, layer: int, experts: Sequence[int]) -> None:
        """Read these distinct experts into RAM."""

    def take_counters(self) -> tuple[int, int, int, float, int, float, float]:
        """
        Return and reset: uses, misses, bytes and seconds read, the same awaited, and seconds awaiting copies.
        """

class Runner:
    """Runs a plan on the pool. A method named after an op appends that op."""

    def __init__(
        self, pool: Pool, isa: str, *, rows: int, outputs: int, pages: int, sliding_pages: int, state_pages: int
    ) -> None: ...
    def begin_draft(self) -> None:
        """Send later ops to the draft pass."""

    def set_patience(self, seconds: float) -> None:
        """Abandon a batch whose rest looks like taking longer."""

    def run(
        self,
        tokens: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        positions: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        first_page: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        pages: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        outputs: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        params: Annotated[NDArray[numpy.uint8], dict(order="C", device="cpu", writable=False)],
        adjustments: Annotated[NDArray[numpy.uint8], dict(order="C", device="cpu", writable=False)],
        masks: Annotated[NDArray[numpy.uint32], dict(order="C", device="cpu", writable=False)],
        sliding_pages: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        runs: Annotated[NDArray[numpy.uint8], dict(order="C", device="cpu", writable=False)],
        ngrams: Annotated[NDArray[numpy.float32], dict(order="C", device="cpu", writable=False)],
        sources: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        rope_offsets: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        image_rows: Annotated[NDArray[numpy.int32], dict(order="C", device="cpu", writable=False)],
        image_embeddings: Annotated[NDArray[numpy.float32], dict(order="C", device="cpu", writable=False)],
        draft: bool,
    ) -> tuple[float, float, float, int] | None:
        """
        Run a batch. Return the seconds of experts, dense ops and sampling, and experts' bytes; None if abandoned.
        """

    def embed(self, *, table: Matrix, target: Buffer, scale: float) -> None: ...
    def linear(
        self,
        *,
        source: Buffer,
        target: Buffer,
        weights: Sequence[Matrix],
        norm: RmsNorm | None,
        activation: Activation,
        scale: float,
        accumulate: bool,
        bias: Sequence[float],
        row_scales: Buffer | None,
        cap: float,
        limit: float,
        first_column: int,
    ) -> None: ...
    def head_linear(self, *, source: Buffer, target: Buffer, weight: Matrix) -> None: ...
    def angles(self, *, rope: Rope, target: Buffer) -> None: ...
    def rope_store(
        self,
        *,
        qkv: Buffer,
        angles: Buffer,
        attention: AttentionSpec,
        adjacent: bool,
        query_norm: RmsNorm | None,
        key_norm: RmsNorm | None,
    ) -> None: ...
    def latent_store(
        self,
        *,
        source: Buffer,
        queries: Buffer,
        qkv: Buffer,
        angles: Buffer,
        attention: AttentionSpec,
        adjacent: bool,
        norm: RmsNorm,
    ) -> None: ...
    def attend(
        self,
        *,
        qkv: Buffer,
        target: Buffer,
        attention: AttentionSpec,
        scale: float,
        sinks: Sequence[float],
        blocks: Buffer | None,
        relative: RelativeBias | None,
    ) -> None: ...
    def compress(
        self,
        *,
        source: Buffer,
        cache: KvCacheSpec,
        state: StatePages,
        biases: Sequence[float],
        norm: RmsNorm,
        rope: Rope,
        adjacent: bool,
        overlap: bool,
    ) -> None: ...
    def rotate(self, *, heads: Buffer, angles: Buffer, n_heads: int, adjacent: bool) -> None: ...
    def attend_compressed(
        self,
        *,
        queries: Buffer,
        target: Buffer,
        attention: AttentionSpec,
        window: int,
        scale: float,
        sinks: Sequence[float],
        compressed: KvCacheSpec | None,
        blocks: Buffer | None,
    ) -> None: ...
    def route(
        self,
        *,
        source: Buffer,
        norm: RmsNorm | None,
        router: Matrix,
        normed: Buffer,
        ids: Buffer,
        weights: Buffer,
        renormalise: bool,
        gating: Gating,
        bias: Sequence[float],
        groups: int,
        groups_used: int,
        table: Sequence[float],
        shared_gate: Sequence[float],
        shared_weight: Buffer | None,
    ) -> None: ...
    def experts(
        self,
        *,
        experts: Experts,
        layer: int,
        source: Buffer,
        ids: Buffer,
        weights: Buffer,
        target: Buffer,
        scale: float,
    ) -> None: ...
    def gather_outputs(self, *, source: Buffer, target: Buffer) -> None: ...
    def sample(self, *, logits: Buffer, tokens: Buffer, probs: Buffer | None) -> None: ...
    def normalise(
        self, *, source: Buffer, target: Buffer, norm: RmsNorm, hc_copies: int, first_column: int
    ) -> None: ...
    def add(
        self,
        *,
        source: Buffer,
        target: Buffer,
        norm: RmsNorm | None,
        gates: Buffer | None,
        accumulate: bool,
        scale: float,
    ) -> None: ...
    def hyper_mix(self, *, source: Buffer, gates: Buffer | None, target: Buffer) -> None: ...
    def sinkhorn_mix(
        self,
        *,
        source: Buffer,
        target: Buffer,
        weight: Annotated[NDArray[numpy.float32], dict(order="C", device="cpu", writable=False)],
        base: Sequence[float],
        scale: Sequence[float],
        norm_eps: float,
        eps: float,
        shares: Buffer | None,
        iterations: int,
    ) -> None: ...
    def sinkhorn_add(self, *, source: Buffer, shares: Buffer, target: Buffer) -> None: ...
    def block_key_store(
        self,
        *,
        source: Buffer,
        cache: KvCacheSpec,
        norm: RmsNorm,
        norm_bias: Sequence[float],
        gate_bias: Sequence[float],
    ) -> None: ...
    def choose_blocks(
        self, *, queries: Buffer, weights: Buffer, blocks: Buffer, cache: KvCacheSpec, n_heads: int, keys_start: int
    ) -> None: ...
    def depth_mix(
        self,
        *,
        sources: Sequence[Buffer],
        messages: Sequence[Buffer],
        queries: Sequence[float],
        target: Buffer,
        normed: Buffer | None,
        eps: float,
    ) -> None: ...
    def blend(self, *, source: Buffer, gates: Buffer, target: Buffer) -> None: ...
    def clip_heads(
        self,
        *,
        queries: Buffer,
        keys: Buffer,
        values: Buffer,
        qkv: Buffer,
        relative: Buffer,
        attention: AttentionSpec,
        query_weight: Sequence[float],
        relative_weight: Sequence[float],
        limit: float,
        relative_limit: float,
        eps: float,
        growth: float,
        grows_from: int,
    ) -> None: ...
    def ngram_embed(self, *, target: Buffer) -> None: ...
    def ple_gate(
        self,
        *,
        memory: Buffer,
        residual: Buffer,
        normed: Buffer,
        key_norm: RmsNorm,
        query_norm: RmsNorm,
        out_norm: RmsNorm,
    ) -> None: ...
    def mtp_concat(
        self, *, embedded: Buffer, hidden: Buffer, target: Buffer, token_norm: RmsNorm, hidden_norm: RmsNorm
    ) -> None: ...
    def convolve(
        self,
        *,
        source: Buffer,
        target: Buffer,
        state: StatePages,
        weights: Sequence[float],
        dilation: int,
        accumulate: bool,
        silu: bool,
        scale: float,
    ) -> None: ...
    def delta_rule(
        self,
        *,
        qkv: Buffer,
        gates: Buffer,
        target: Buffer,
        state: StatePages,
        n_k_heads: int,
        n_v_heads: int,
        head_dim: int,
        ssm_a: Sequence[float],
        dt_bias: Sequence[float],
        norm: RmsNorm,
        sigmoid: bool,
        grouped: bool,
        decays: Buffer | None,
        strengths: Buffer | None,
        lower_bound: float,
    ) -> None: ...
    def sparse_indexer(
        self,
        *,
        source: Buffer,
        blocks: Buffer,
        cache: KvCacheSpec,
        rope: Rope,
        adjacent: bool,
        query_norm: RmsNorm,
        key_norm: RmsNorm,
    ) -> None: ...

class Doorbell:
    """The host's side of the doorbell, over memory that the GPU has mapped."""

    def __init__(
        self,
        experts: Experts,
        *,
        mail: int,
        voided: int,
        inputs: int,
        answer: int,
        staging_buffer: int,
        top_k: int,
        apart: bool,
        strides: Sequence[int],
        layers: Sequence[int],
    ) -> None: ...
    def serve(self, step: int, rows: int, first: int, stop: int, patience_ns: int) -> tuple[bool, float, float, float]:
        """
        Answer mail `first` to `stop`. Return whether the step stands, and seconds waiting, computing and staging.
        """

    def tally(
        self,
        rows: int,
        first: int,
        stop: int,
        scores: Annotated[NDArray[numpy.float32], dict(order="C", device="cpu")],
        gain: float,
    ) -> tuple[list[int], list[int], list[int]]:
        """
        Count hits, pulls and the pool's share; their bytes; and guesses, those used, and bytes wasted.
        Each use adds `gain` to a score.
        """

    def take_pcie_ns(self, records: int) -> int:
        """Return and reset the time that pulls kept the PCIe link busy."""

    MAIL_BYTES: int = 2432

class Relay:
    """Has a worker answer the doorbell while the host thread runs Python."""

    def __init__(self, pool: Pool, doorbell: Doorbell) -> None: ...
    def start(self, step: int, rows: int, first: int, stop: int, patience_ns: int) -> None:
        """
        Start on mail `first` to `stop`. Leave the pool and the doorbell alone until `stop`.
        """

    def stop(self) -> tuple[int, bool, float, float]:
        """
        Return the first record that is left, whether the step stands, and seconds computing and staging.
        """

class Pairs:
    """
    The pool's share of a prefill layer, over rows that the GPU has mapped.
    """

    def __init__(self, pool: Pool, experts: Experts, *, inputs: int, results: int) -> None: ...
    def assign(
        self,
        layer: int,
        ids: Annotated[NDArray[numpy.int32], dict(shape=(None,), order="C", device="cpu", writable=False)],
    ) -> None:
        """Set the work: an expert for each row, with equal ones adjacent."""

    def start(self) -> None:
        """Have the workers begin. Leave the pool alone until `finish`."""

    def finish(self) -> float:
        """Compute what is left, and return the seconds that all of it took."""

def rank_victims(
    scores: Annotated[NDArray[numpy.float32], dict(shape=(None,), order="C", device="cpu", writable=False)],
    owner: Annotated[NDArray[numpy.int32], dict(shape=(None,), order="C", device="cpu", writable=False)],
    first: int,
    stop: int,
    victims: Annotated[NDArray[numpy.int32], dict(shape=(None,), order="C", device="cpu")],
) -> None:
    """
    Fill `victims` with those of slots `first` to `stop` whose owners score least, the least first.
    """

def start_trace() -> None: ...
def stop_trace() -> list[tuple[str, int, float, float]]:
    """
    Return each span's name, its worker or layer, and when it began and ended by `perf_counter`.
    """

READ_PIECE: int = 524288

def touch_memory(
    pool: Pool, memory: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order="C", device="cpu")]
) -> None:
    """Write to every page, each from the thread that is to read it."""

def read_memory(
    pool: Pool, memory: Annotated[NDArray[numpy.uint8], dict(shape=(None,), order="C", device="cpu")], cursors: int
) -> int:
    """
    Read each cache line once, a thread at 1, 4 or 8 places at a time. Sum each line's first word.
    """

class Gelu(enum.Enum):
    NONE = 0

    TANH = 1

    EXACT = 2

class TowerOps:
    """A vision tower's ops, on any run of an image's rows."""

    def __init__(self, pool: Pool, isa: str) -> None: ...
    def set_weights(self, weights: Sequence[Matrix]) -> None:
        """Take the matrices for the calls of `multiply` that follow."""

    def multiply(
        self,
        source: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")],
        target: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")],
        *,
        norm_weight: Annotated[NDArray[numpy.float32], dict(shape=(None,), order="C", device="cpu", writable=False)],
        norm_bias: Annotated[NDArray[numpy.float32], dict(shape=(None,), order="C", device="cpu", writable=False)],
        eps: float,
        gelu: Gelu,
        bias: Annotated[NDArray[numpy.float32], dict(shape=(None,), order="C", device="cpu", writable=False)],
        accumulate: bool,
    ) -> None:
        """A vector that the op lacks is empty."""

    def set_keys(
        self,
        qkv: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")],
        angles: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")] | None,
        n_heads: int,
    ) -> None:
        """Take all rows' keys and values, for the calls of `attend` that follow."""

    def attend(
        self,
        qkv: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")],
        angles: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")] | None,
        target: Annotated[NDArray[numpy.float32], dict(shape=(None, None), order="C", device="cpu")],
    ) -> None: ...
