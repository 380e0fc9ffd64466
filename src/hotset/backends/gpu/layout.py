"""The GPU's part of the memory plan: context, scratch and hot set, chosen from what is free. Touches no GPU."""

import logging
from dataclasses import dataclass, replace

from hotset.backends.base import Capacity
from hotset.backends.gpu import sizes
from hotset.backends.gpu.launch import blocks
from hotset.backends.gpu.loan import LONG_ROWS, longest_batch
from hotset.backends.gpu.mailbox import MAX_CHOICES, MAX_EXPERTS
from hotset.backends.hardware import Gpu
from hotset.experts.host import blob_layout
from hotset.experts.hot_set import SizeClass, share_slots
from hotset.host.errors import DoesNotFitError, HotsetError
from hotset.plan import ops
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import PAGE_TOKENS, Plan
from hotset.weights.tensor import Tensor

log = logging.getLogger(__name__)

MIB = 1 << 20
DESKTOP_MARGIN = 768 * MIB  # a full GPU makes the desktop stutter, and Windows page out hotset's memory
CODE_BYTES = 64 * MIB  # kernels, graphs and small tables
CHUNK_ROWS = (2048, 1024, 512, 256)
LEAN_ROWS = 512  # that scratch is kept for, if the hot set is short of room and can lend the rest
OUTPUTS = 32
KV_SHARE = 1 / 3  # of the room, at most, while that leaves experts off the GPU
LONG_EXTRA_SHARE = 1 / 16  # of the hot set: the most that it gives up for good, so that long batches can be run
LEAST_CONTEXT = 2048  # that is chosen unasked
STAGING_BYTES = 64 * MIB


@dataclass(frozen=True)
class GpuLayout:
    """How the GPU's memory is shared out, and what it leaves to RAM."""

    gpu: Gpu
    context: int
    capacity: Capacity
    margin: int  # bytes left free on purpose
    dense_bytes: int
    kv_bytes: int
    state_bytes: int  # recurrent state and sliding windows
    scratch_bytes: int
    cache_bytes: int
    cache_budget: int  # from which `size_classes` gives that
    cached_experts: int
    staging_bytes: int
    deterministic: bool
    host_bytes: int  # RAM for what is not on the GPU
    host_expert_bytes: int  # the part of that which the disk tier could shrink
    host_tables: tuple[Tensor, ...]  # embeddings, which the GPU reads from RAM a row at a time
    chunk_rows: int  # of a prefill chunk that others may be waiting for. A lone prompt's may fill the capacity.
    own_rows: int | None = None  # the largest batch that borrows no scratch from the hot set; None if none does
    spare_bytes: int = 0  # that may be taken for a moment: the margin, and what is left of the budget

    @property
    def own_capacity(self) -> Capacity:
        return replace(self.capacity, rows=self.own_rows or self.capacity.rows)


def least_slots(op: ops.Experts, deterministic: bool) -> int:
    """Gives the fewest slots of a class: one row's experts, or a whole decode batch's, if the pool may compute none."""
    return min(len(op.experts), op.ids.width * (MAX_DECODE_ROWS if deterministic else 1))


def size_classes(plan: Plan, budget: int, deterministic: bool = False) -> list[SizeClass]:
    """Cuts `budget` bytes into slots. Each class has its least however small the budget is."""
    if not (layers := plan.expert_layers):
        return []
    strides = [blob_layout(op).stride for op in layers]
    return share_slots(strides, len(layers[0].experts), budget, least_slots(layers[0], deterministic))


def slots_bytes(classes: list[SizeClass]) -> int:
    return sum(len(size_class.slots) * size_class.slot_bytes for size_class in classes)


def staging_bytes(plan: Plan, deterministic: bool) -> int:
    """Sizes the staging buffer: at least the fewest slots' worth, and an expert in each half."""
    needs = (max(least_slots(op, deterministic), 2) * blob_layout(op).stride for op in plan.expert_layers)
    least = max(needs, default=0)
    weights = plan.expert_bytes + sum(tensor.nbytes for tensor in plan.dense_tensors)
    return max(least, min(STAGING_BYTES, sizes.padded(2 * weights + MIB)))


@dataclass(frozen=True)
class _Sizer:
    """What each part of a model would take on the GPU, in bytes."""

    plan: Plan
    deterministic: bool
    parallel: int

    def capacity(self, rows: int, context: int) -> Capacity:
        return Capacity(min(rows, context), OUTPUTS, blocks(context, PAGE_TOKENS)).with_states(self.plan, self.parallel)

    def scratch(self, rows: int, context: int, long_rows: int = 0) -> int:
        """For batches of so many rows, and of up to `long_rows` with a loan."""
        pieces = sizes.row_pieces(self.plan, self.capacity(rows, context))
        pieces += sizes.fixed_pieces(self.plan, self.capacity(max(rows, long_rows), context))
        return sizes.offsets(pieces)[-1] + CODE_BYTES

    def long_extra(self, rows: int, context: int, long_rows: int) -> int:
        """What batches of `long_rows` need more than those of `rows`, and cannot borrow: inputs and sliding pages."""
        states = [self.capacity(count, context).state_bytes(self.plan) for count in (rows, long_rows)]
        return self.scratch(rows, context, long_rows) - self.scratch(rows, context) + states[1] - states[0]

    def long_rows(self, rows: int, context: int, budget: int) -> int:
        """The largest batch that a hot set of `budget` bytes can lend to, after paying for its `long_extra`."""
        most = min(context, LONG_ROWS[0])
        while most > rows:
            extra = self.long_extra(rows, context, most)
            if extra <= min(budget * LONG_EXTRA_SHARE, budget - self.hot_set(0)):
                classes = size_classes(self.plan, budget - extra, self.deterministic)
                return longest_batch(self.plan, self.capacity(rows, context), classes, most)
            most = most * 3 // 4
        return rows

    def kv(self, context: int) -> int:
        return blocks(context, PAGE_TOKENS) * self.plan.page_bytes

    def hot_set(self, budget: int) -> int:
        return slots_bytes(size_classes(self.plan, budget, self.deterministic))

    def longest_context(self, kv_bytes: float) -> int:
        return max(int(kv_bytes), 0) // max(self.plan.page_bytes, 1) * PAGE_TOKENS


def plan_gpu(
    plan: Plan,
    gpu: Gpu,
    *,
    model_context: int,
    ctx: int | None = None,
    vram: int | None = None,
    expert_cache: int | None = None,
    deterministic: bool = False,
    parallel: int = 1,
) -> GpuLayout:
    """Shares the GPU out: dense weights first, then scratch, the KV cache, and the rest for the hot set."""
    _check_shapes(plan)
    sizer = _Sizer(plan, deterministic, parallel)
    margin = DESKTOP_MARGIN if vram is None else 0
    budget = gpu.free - margin if vram is None else min(gpu.free, vram - gpu.driver_bytes)
    tables = _untied_embeddings(plan)
    dense = sizes.offsets(sizes.tensor_bytes(tensor) for tensor in plan.dense_tensors if tensor not in tables)[-1]

    longest = ctx or model_context
    rows = next((rows for rows in CHUNK_ROWS if sizer.scratch(rows, longest) <= (budget - dense) / 4), CHUNK_ROWS[-1])
    # For the KV cache and the hot set together.
    free = budget - dense - sizer.scratch(rows, longest) - sizer.capacity(rows, longest).state_bytes(plan)

    least_cache = sizer.hot_set(0)
    full_cache = sizer.hot_set(1 << 60)
    wanted_cache = full_cache if expert_cache is None else sizer.hot_set(expert_cache)
    kv_budget = max(free - wanted_cache, free * KV_SHARE if expert_cache is None else 0)
    context = ctx or min(model_context, max(sizer.longest_context(kv_budget), LEAST_CONTEXT))
    kv = sizer.kv(context)
    missing = kv + least_cache - free
    if missing > 0:
        limit = f"{gpu.free / MIB:,.0f} MiB are free"
        if vram is not None and budget < gpu.free:
            limit = f"--vram allows {vram / MIB:,.0f} MiB"
        fits = sizer.longest_context(free - least_cache)
        remedy = f"Use --ctx {fits} or less" if fits else "Use a smaller model"
        raise DoesNotFitError(
            f"The model does not fit on {gpu.name}: {limit}, and its dense weights ({dense / MIB:,.0f} MiB), scratch "
            f"and KV for {context:,} tokens ({kv / MIB:,.0f} MiB) need {blocks(missing, MIB):,} MiB more. "
            f"{remedy}, give it more of the GPU, or use --device cpu."
        )

    cache_budget = min(full_cache if expert_cache is None else expert_cache, free - kv)
    own_rows = long_rows = rows
    if least_cache < cache_budget < full_cache:
        long_rows = sizer.long_rows(rows, context, cache_budget)
        free -= sizer.long_extra(rows, context, long_rows)
        spared = sizer.scratch(rows, context, long_rows) - sizer.scratch(min(rows, LEAN_ROWS), context, long_rows)
        if long_rows > rows and free - kv < wanted_cache and free - kv + spared < full_cache:
            own_rows = min(rows, LEAN_ROWS)
            free += spared
        cache_budget = min(full_cache if expert_cache is None else expert_cache, free - kv)
    while (excess := sizer.hot_set(cache_budget) - (free - kv)) > 0:  # a small class got more than its share
        cache_budget -= max(excess, MIB)
    classes = size_classes(plan, cache_budget, deterministic)
    cache = slots_bytes(classes)
    if expert_cache is not None and cache < wanted_cache:
        log.warning("--expert-cache is cut to %d MiB, which is what the GPU has room for.", cache // MIB)
    capacity = sizer.capacity(long_rows, context)
    staging = staging_bytes(plan, deterministic)
    host_experts = full_cache if cache < full_cache else 0
    return GpuLayout(
        gpu=gpu,
        context=context,
        capacity=capacity,
        margin=margin,
        dense_bytes=dense,
        kv_bytes=kv,
        state_bytes=capacity.state_bytes(plan),
        scratch_bytes=sizer.scratch(own_rows, context, long_rows),
        cache_bytes=cache,
        cache_budget=cache_budget,
        staging_bytes=staging,
        deterministic=deterministic,
        cached_experts=sum(len(size_class.slots) for size_class in classes),
        host_bytes=host_experts + sum(table.nbytes for table in tables) + staging,
        host_expert_bytes=host_experts,
        host_tables=tables,
        chunk_rows=min(rows, context),
        own_rows=own_rows if long_rows > own_rows else None,
        spare_bytes=margin + free - kv - cache,
    )


def _untied_embeddings(plan: Plan) -> tuple[Tensor, ...]:
    multiplied = {weight for op in plan.all_ops if isinstance(op, ops.Linear) for weight in op.weights}
    tables = dict.fromkeys(op.table for op in plan.all_ops if isinstance(op, ops.Embed))
    return tuple(table for table in tables if table not in multiplied)


def _check_shapes(plan: Plan) -> None:
    matrices = [tensor for tensor in plan.dense_tensors if len(tensor.shape) > 1]
    matrices += [matrix for op in plan.expert_layers for matrix in op.experts[0]]
    faults = [f"{m.name} has rows of {m.shape[1]}, not a multiple of 32" for m in matrices if m.shape[1] % 32]
    heads = [width for cache in plan.kv_caches for width in (cache.head_dim, cache.value_dim)]
    faults += [f"heads are {n} wide, not a multiple of 32 up to 640" for n in heads if n % 32 or n > 640]
    indexed = [op.cache for op in plan.all_ops if isinstance(op, ops.SparseIndexer | ops.ChooseBlocks)]
    widths = [cache.index_dim for cache in indexed]
    widths += [op.head_dim for op in plan.ops if isinstance(op, ops.DeltaRule)]
    faults += [f"heads are {n} wide, not a multiple of 32 up to 256" for n in widths if n % 32 or n > 256]
    kda_heads = [op.n_v_heads for op in plan.ops if isinstance(op, ops.DeltaRule) and op.decays]
    faults += [f"it has {n} heads of KDA, not a multiple of 4" for n in kda_heads if n % 4]
    faults += [f"its indexer has blocks of {h.index_block}, not a multiple of 4" for h in indexed if h.index_block % 4]
    queries = [op.queries.width for op in plan.all_ops if isinstance(op, ops.ChooseBlocks)]
    faults += [f"its indexer's heads have {n} values in all; the limit is 12288" for n in queries if n > 12288]
    routes = [op for op in plan.all_ops if isinstance(op, ops.Route)]
    faults += [f"its experts are in {op.groups} groups; the limit is 32" for op in routes if op.groups > 32]
    for op in plan.expert_layers:
        if len(op.experts) > MAX_EXPERTS or op.ids.width > MAX_CHOICES:
            limits = f"{MAX_CHOICES} and {MAX_EXPERTS}"
            faults.append(f"it chooses {op.ids.width} of {len(op.experts)} experts; the limits are {limits}")
    if faults:
        raise HotsetError(f"The GPU's kernels cannot run this model: {faults[0]}. Use --device cpu.")
