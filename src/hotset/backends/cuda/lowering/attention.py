"""The launches of the ops that write and read the KV cache."""

from collections.abc import Iterator

from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Argument, Launch, blocks
from hotset.backends.gpu.sizes import INDEX_ROWS, MAX_SPLITS, SPLIT_ROWS, most_blocks
from hotset.plan import ops

_SHARED_BYTES = 48 << 10  # that a thread block may have on any GPU
_SCORERS = 64  # thread blocks that share one row's scores
_FIXED_SPLITS = 8  # of a prompt's attention under --deterministic: the order of its sums depends on their number


def rope_store(op: ops.RopeStore, addresses: Addresses, shape: Shape) -> Launch:
    attention = op.attention
    cache = attention.cache
    return kernel("rope_store", HEAD_DIM=cache.head_dim, QUANTISED=int(cache.quantised)).launch(
        (blocks(attention.n_heads + 2 * cache.n_kv_heads, 4), shape.rows),
        128,
        qkv=addresses[op.qkv],
        n_heads=attention.n_heads,
        query_stride=attention.query_stride,
        n_kv_heads=cache.n_kv_heads,
        **_page_table(cache, addresses, shape),
        **addresses.rope(op.rope),
        **addresses.norm(op.query_norm, prefix="query_"),
        **addresses.norm(op.key_norm, prefix="key_"),
    )


def attend(op: ops.Attend, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    """Attention for a batch, in as many launches as the partial results need to fit.

    In a prefill batch a sequence's rows form one run, and share their reads of the KV cache. In a decode batch or a
    sparse layer each row is a run, so that none depends on its neighbours.
    """
    one_run = bool(shape.sequences) and not op.blocks
    groups = shape.sequences if shape.sequences and one_run else (range(shape.rows),)
    for rows in groups:
        if shape.sequences and addresses.deterministic:
            splits = _FIXED_SPLITS
            most_rows = SPLIT_ROWS // _FIXED_SPLITS
        else:
            splits = max(1, min(MAX_SPLITS, SPLIT_ROWS // len(rows)))
            most_rows = len(rows)
        for first in rows[::most_rows]:
            count = min(most_rows, rows.stop - first)
            run_rows, runs = (count, 1) if one_run else (1, count)
            yield from _attend_runs(op, addresses, shape, first=first, run_rows=run_rows, runs=runs, splits=splits)


def sparse_indexer(op: ops.SparseIndexer, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    """Store the tokens' keys and then the blocks', and score and choose blocks for INDEX_ROWS rows at a time."""
    cache = op.cache
    n_heads = op.source.width // cache.index_dim - 1
    store = kernel("index_store", INDEX_DIM=cache.index_dim, BLOCK=cache.index_block)
    for pooling, norm in ((False, op.query_norm), (True, op.key_norm)):
        yield store.launch(
            (1 if pooling else n_heads + 1, shape.rows),
            32,
            source=addresses[op.source],
            n_heads=n_heads,
            pooling=pooling,
            **_page_table(cache, addresses, shape, skip_bytes=cache.kv_bytes),
            **addresses.rope(op.rope),
            **addresses.norm(norm),
        )

    score = kernel("index_score", INDEX_DIM=cache.index_dim, BLOCK=cache.index_block, N_HEADS=n_heads)
    scores = addresses.temporaries(op).scores
    most = most_blocks(op, addresses.capacity)
    for first in range(0, shape.rows, INDEX_ROWS):
        rows = min(INDEX_ROWS, shape.rows - first)
        page_table = _page_table(cache, addresses, shape, first=first, skip_bytes=cache.kv_bytes)
        yield score.launch(
            (min(_SCORERS, blocks(most, 128)), rows),
            128,
            source=addresses.row(op.source, first),
            budget=op.blocks.width,
            scores=scores,
            most_blocks=most,
            **page_table,
        )
        yield kernel("index_choose").launch(
            (rows,),
            256,
            scores=scores,
            most_blocks=most,
            positions=page_table["positions"],
            block=cache.index_block,
            budget=op.blocks.width,
            chosen=addresses.row(op.blocks, first),
        )


def _attend_runs(
    op: ops.Attend, addresses: Addresses, shape: Shape, *, first: int, run_rows: int, runs: int, splits: int
) -> Iterator[Launch]:
    attention = op.attention
    cache = attention.cache
    tiles = blocks(run_rows * attention.n_heads // cache.n_kv_heads, 16)
    warps = min(tiles, 4)
    block = cache.index_block if op.blocks else 0
    staged = run_rows > 1 and 2 * cache.kv_bytes // cache.n_kv_heads <= _SHARED_BYTES
    page_table = _page_table(cache, addresses, shape, first=first)
    common = {
        "qkv": addresses.row(op.qkv, first),
        "target": addresses.row(op.target, first),
        "partials": addresses.temporaries(op).partials,
        "query_stride": attention.query_stride,
        "splits": splits,
        "reach": op.blocks.width if op.blocks else cache.sliding_window,
        "sinks": addresses[op.sinks],
    }
    variant = kernel("attend", HEAD_DIM=cache.head_dim, QUANTISED=int(cache.quantised), BLOCK=block, STAGED=int(staged))
    yield variant.launch(
        (blocks(tiles, warps), splits * cache.n_kv_heads, runs),
        32 * warps,
        n_heads=attention.n_heads,
        n_kv_heads=cache.n_kv_heads,
        scale=float(op.scale),
        run_rows=run_rows,
        blocks=addresses.row(op.blocks, first) if op.blocks else 0,
        **page_table,
        **common,
    )
    if splits > 1:
        yield kernel("merge_splits", HEAD_DIM=cache.head_dim, BLOCK=block).launch(
            (attention.n_heads, run_rows * runs),
            256,
            positions=page_table["positions"],
            qkv_width=op.qkv.width,
            **common,
        )


def _page_table(
    cache: ops.KvCacheSpec, addresses: Addresses, shape: Shape, *, first: int = 0, skip_bytes: int = 0
) -> dict[str, Argument]:
    """What a kernel needs to find the pages of rows `first` onwards, `skip_bytes` into the layer's part of each."""
    fields = shape.fields
    first_page = fields.first_sliding_page if cache.sliding_window else fields.first_page
    return {
        "positions": fields.positions + 4 * first,
        "first_page": first_page + 4 * first,
        "pages": fields.pages,
        "cache": addresses[cache] + skip_bytes,
        "page_bytes": addresses.page_bytes[cache.kind],
    }
