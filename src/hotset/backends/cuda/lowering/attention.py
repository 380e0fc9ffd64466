"""The launches of the ops that write and read KV pages."""

from collections.abc import Iterator

from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch, blocks
from hotset.backends.gpu.sizes import INDEX_ROWS, MAX_SPLITS, SPLIT_ROWS, most_blocks
from hotset.plan import ops

_SHARED_BYTES = 48 << 10  # that a thread block may have on any GPU
_SCORERS = 64  # thread blocks that share one row's scores
_FIXED_SPLITS = 8  # of a prompt's attention under --deterministic: the order of its sums depends on their number


def rope_store(op: ops.RopeStore, at: Addresses, shape: Shape) -> Launch:
    heads = op.attention
    layout = (at[op.qkv], heads.n_heads, heads.query_stride, heads.cache.n_kv_heads)
    arguments = (
        *layout,
        *_paging(heads.cache, at, shape),
        *at.rope(op.rope),
        *at.norm(op.query_norm),
        *at.norm(op.key_norm),
    )
    grid = (blocks(heads.n_heads + 2 * heads.cache.n_kv_heads, 4), shape.rows)
    return Launch(
        kernel("rope_store", HEAD=heads.cache.head_dim, QUANTISED=int(heads.cache.quantised)), grid, 128, arguments
    )


def attend(op: ops.Attend, at: Addresses, shape: Shape) -> Iterator[Launch]:
    """In a decode batch each row is a run, so that none depends on its neighbours."""
    one_run = bool(shape.sequences) and not op.blocks
    for rows in shape.sequences if shape.sequences and one_run else [range(shape.rows)]:
        if shape.sequences and at.deterministic:
            splits, most_rows = _FIXED_SPLITS, SPLIT_ROWS // _FIXED_SPLITS
        else:
            splits, most_rows = max(1, min(MAX_SPLITS, SPLIT_ROWS // len(rows))), len(rows)
        for first in rows[::most_rows]:
            count = min(most_rows, rows.stop - first)
            run_rows, runs = (count, 1) if one_run else (1, count)
            yield from _attend_runs(op, at, shape, first, run_rows, runs, splits)


def index(op: ops.SparseIndexer, at: Addresses, shape: Shape) -> Iterator[Launch]:
    cache, budget, [scores] = op.cache, op.blocks.width, at.temporaries(op)
    queries, sizes = op.source.width // cache.index_dim - 1, {"WIDTH": cache.index_dim, "BLOCK": cache.index_block}
    for pooling, norm in enumerate((op.query_norm, op.key_norm)):
        paging = _paging(cache, at, shape, skip=cache.kv_bytes)
        arguments = (at[op.source], queries, pooling, *paging, *at.rope(op.rope), *at.norm(norm))
        yield Launch(kernel("index_store", **sizes), (1 if pooling else queries + 1, shape.rows), 32, arguments)
    scoring, most = kernel("index_score", **sizes, QUERIES=queries), most_blocks(op, at.capacity)
    for first in range(0, shape.rows, INDEX_ROWS):
        rows, paging = min(INDEX_ROWS, shape.rows - first), _paging(cache, at, shape, first, cache.kv_bytes)
        grid = (min(_SCORERS, blocks(most, 128)), rows)
        yield Launch(scoring, grid, 128, (at.row(op.source, first), *paging, budget, scores, most))
        choosing = (scores, most, paging[0], cache.index_block, budget, at.row(op.blocks, first))
        yield Launch(kernel("index_choose"), (rows,), 256, choosing)


def _paging(cache: ops.KvCacheSpec, at: Addresses, shape: Shape, row: int = 0, skip: int = 0) -> tuple[int, ...]:
    """Positions and first pages from that row on, the page list, the store less `skip` bytes, and a page's size."""
    fields = shape.fields
    first_page = fields.first_sliding_page if cache.sliding_window else fields.first_page
    return fields.positions + 4 * row, first_page + 4 * row, fields.pages, at[cache] + skip, at.page_bytes[cache.kind]


def _attend_runs(
    op: ops.Attend, at: Addresses, shape: Shape, first: int, run_rows: int, runs: int, splits: int
) -> Iterator[Launch]:
    heads, [partials] = op.attention, at.temporaries(op)
    tiles = blocks(run_rows * heads.n_heads // heads.cache.n_kv_heads, 16)
    warps = min(tiles, 4)
    qkv, target, paging = at.row(op.qkv, first), at.row(op.target, first), _paging(heads.cache, at, shape, first)
    reach, block = (op.blocks.width, heads.cache.index_block) if op.blocks else (heads.cache.sliding_window, 0)
    staged = run_rows > 1 and 2 * heads.cache.kv_bytes // heads.cache.n_kv_heads <= _SHARED_BYTES
    chosen = at.row(op.blocks, first) if op.blocks else 0
    layout = (qkv, target, partials, heads.n_heads, heads.query_stride, heads.cache.n_kv_heads)
    yield Launch(
        kernel(
            "attend", HEAD=heads.cache.head_dim, QUANTISED=int(heads.cache.quantised), BLOCK=block, STAGED=int(staged)
        ),
        (blocks(tiles, warps), splits * heads.cache.n_kv_heads, runs),
        32 * warps,
        (*layout, *paging, float(op.scale), run_rows, splits, reach, chosen, at[op.sinks]),
    )
    if splits > 1:
        merging = (partials, target, paging[0], splits, reach, at[op.sinks], qkv, op.qkv.width, heads.query_stride)
        yield Launch(
            kernel("merge_splits", HEAD=heads.cache.head_dim, BLOCK=block),
            (heads.n_heads, run_rows * runs),
            256,
            merging,
        )
