"""The launches of the ops that write and read the KV cache."""

from collections.abc import Iterator
from typing import NamedTuple

from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Argument, Kernel, Launch, blocks
from hotset.backends.gpu.sizes import INDEX_ROWS, MAX_SPLITS, SPLIT_ROWS, most_blocks
from hotset.plan import ops

_WIDEST_FOR_A_WARP = 256  # head whose sums one warp can hold
_SCORERS = 64  # thread blocks that share one row's scores; four times as many if it is alone
_FIXED_SPLITS = 8  # of a prompt's attention under --deterministic: the order of its sums depends on their number


def rope_store(op: ops.RopeStore, addresses: Addresses, shape: Shape) -> Launch:
    attention = op.attention
    cache = attention.cache
    return kernel("rope_store", **_layout(cache)).launch(
        (blocks(attention.n_heads + 2 * cache.n_kv_heads, 4), shape.rows),
        128,
        qkv=addresses[op.qkv],
        n_heads=attention.n_heads,
        query_stride=attention.query_stride,
        n_kv_heads=cache.n_kv_heads,
        **_page_table(cache, addresses, shape),
        **addresses.rope(op.rope),
        **_mrope(op.rope, shape),
        **addresses.norm(op.query_norm, prefix="query_"),
        **addresses.norm(op.key_norm, prefix="key_"),
    )


def clip_heads(op: ops.ClipHeads, addresses: Addresses, shape: Shape) -> Launch:
    n_heads, cache = op.attention.n_heads, op.attention.cache
    return kernel("clip_heads", HEAD_DIM=cache.head_dim, RELATIVE=op.relative.width // n_heads).launch(
        (blocks(n_heads + 2 * cache.n_kv_heads, 4), shape.rows),
        128,
        queries=addresses[op.queries],
        keys=addresses[op.keys],
        values=addresses[op.values],
        qkv=addresses[op.qkv],
        relative=addresses[op.relative],
        n_heads=n_heads,
        n_kv_heads=cache.n_kv_heads,
        positions=shape.fields.positions,
        query_weight=addresses[op.query_weight],
        relative_weight=addresses[op.relative_weight],
        limit=float(op.limit),
        relative_limit=float(op.relative_limit),
        eps=float(op.eps),
        growth=float(op.growth),
        grows_from=op.grows_from,
    )


def latent_store(op: ops.LatentStore, addresses: Addresses, shape: Shape) -> Launch:
    cache = op.attention.cache
    return kernel("latent_store", **_layout(cache)).launch(
        (shape.rows, 2),
        cache.head_dim,
        source=addresses[op.source],
        source_width=op.source.width,
        queries=addresses[op.queries],
        query_width=op.queries.width // op.attention.n_heads,
        qkv=addresses[op.qkv],
        n_heads=op.attention.n_heads,
        **_page_table(cache, addresses, shape),
        **addresses.rope(op.rope),
        **addresses.norm(op.norm),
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
            splits = max(1, min(_most_splits(op.attention.cache), SPLIT_ROWS // len(rows)))
            most_rows = len(rows)
        for first in rows[::most_rows]:
            some = range(first, min(first + most_rows, rows.stop))
            yield from _attend_rows(op, addresses, shape, some, one_run=one_run, splits=splits)


def sparse_indexer(op: ops.SparseIndexer, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    """Store the tokens' keys and then the blocks', and choose blocks."""
    cache = op.cache
    n_heads = op.n_heads
    store = kernel("index_store", **_index_layout(cache))
    for pooling, norm in ((False, op.query_norm), (True, op.key_norm)):
        yield store.launch(
            (1 if pooling else n_heads + 1, shape.rows),
            32,
            source=addresses[op.source],
            n_heads=n_heads,
            pooling=pooling,
            **_page_table(cache, addresses, shape, skip_bytes=cache.kv_bytes),
            **addresses.rope(op.rope),
            **_mrope(op.rope, shape),
            **addresses.norm(norm),
        )
    yield from choose_blocks(op, addresses, shape)


def block_key_store(op: ops.BlockKeyStore, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    for pooling in (False, True):
        yield kernel("block_key_store", **_index_layout(op.cache)).launch(
            (shape.rows,),
            32,
            source=addresses[op.source],
            source_width=op.source.width,
            pooling=pooling,
            norm_weight=addresses[op.norm_weight],
            norm_bias=addresses[op.norm_bias],
            eps=float(op.eps),
            gate_bias=addresses[op.gate_bias],
            **_page_table(op.cache, addresses, shape, skip_bytes=op.cache.kv_bytes),
        )


def choose_blocks(op: ops.SparseIndexer | ops.ChooseBlocks, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    """Score and choose blocks for INDEX_ROWS rows at a time."""
    cache = op.cache
    queries, weights = (op.queries, op.weights) if isinstance(op, ops.ChooseBlocks) else (op.source, None)
    score = kernel("index_score", **_index_layout(cache), N_HEADS=op.n_heads)
    scores = addresses.temporaries(op).scores
    most = most_blocks(op, addresses.capacity)
    for first in range(0, shape.rows, INDEX_ROWS):
        rows = min(INDEX_ROWS, shape.rows - first)
        page_table = _page_table(cache, addresses, shape, first=first, skip_bytes=cache.kv_bytes)
        yield score.launch(
            (min(_SCORERS * (4 if rows == 1 else 1), blocks(most, 32)), rows),
            128,
            source=addresses.row(queries, first),
            source_width=queries.width,
            weights=addresses.row(weights, first + 1) - 4 * op.n_heads if weights else 0,
            weights_width=weights.width if weights else 0,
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


class Variant(NamedTuple):
    """An attention kernel, and how much one of its thread blocks takes."""

    kernel: Kernel
    threads: int
    items: int  # pairs of a row and a query head, which share a KV head


def row_variant(cache: ops.KvCacheSpec, group_size: int, block: int, **defines: int) -> Variant:
    items = 8 if group_size <= 8 else 16
    slabs = cache.head_dim // 32
    spare = 4 if cache.head_dim * items <= 2048 else 2  # slabs that fit in the registers that the sums leave
    piece = max(count for count in range(1, spare + 1) if slabs % count == 0)
    return Variant(kernel("attend", **_layout(cache), BLOCK=block, ITEMS=items, PIECE=piece, **defines), 128, items)


def run_variant(cache: ops.KvCacheSpec, **defines: int) -> Variant:
    """It needs at most 64 KiB of shared memory, which every GPU allows."""
    slabs = cache.head_dim // 32
    tiles, held = (2, min(slabs, 2)) if slabs <= 4 else (1, slabs)
    shared = 2 * cache.kv_bytes // cache.n_kv_heads + (slabs - held) * tiles * 4096
    variant = kernel("attend_run", **_layout(cache), BLOCK=0, TILES=tiles, HELD=held, SHARED_BYTES=shared, **defines)
    return Variant(variant, 128, 64 * tiles)


def wide_variant(cache: ops.KvCacheSpec, items: int, block: int, **more: int) -> Variant:
    warps = max(blocks(cache.head_dim, 64), items // 4)
    variant = kernel("attend_wide", **_layout(cache), BLOCK=block, ITEMS=items, WARPS=warps, **more)
    return Variant(variant, 32 * warps, items)


def _mrope(rope: ops.Rope, shape: Shape) -> dict[str, Argument]:
    row_pairs, column_pairs = rope.sections or (0, 0)
    offsets = shape.fields.rope_offsets if rope.sections else 0
    return {"rope_offsets": offsets, "row_pairs": row_pairs, "column_pairs": column_pairs}


def _most_splits(cache: ops.KvCacheSpec) -> int:
    """Enough for one row to keep a large GPU's memory busy. More only add to the merging."""
    return MAX_SPLITS if cache.quantised or cache.n_kv_heads < 4 else MAX_SPLITS // 2


def _layout(cache: ops.KvCacheSpec) -> dict[str, int]:
    """The macros of kv.cuh."""
    return {
        "HEAD_DIM": cache.head_dim,
        "VALUE_DIM": cache.value_dim,
        "LATENT": int(cache.latent_dim > 0),
        "QUANTISED": int(cache.quantised),
    }


def _index_layout(cache: ops.KvCacheSpec) -> dict[str, int]:
    """The macros of index.cuh."""
    return {"INDEX_DIM": cache.index_dim, "BLOCK": cache.index_block, "KEPT": cache.index_kept}


def _attend_rows(
    op: ops.Attend, addresses: Addresses, shape: Shape, rows: range, *, one_run: bool, splits: int
) -> Iterator[Launch]:
    attention = op.attention
    cache = attention.cache
    group_size = attention.n_heads // cache.n_kv_heads
    block = cache.index_block if op.blocks else 0
    page_table = _page_table(cache, addresses, shape, first=rows.start)
    bias = op.relative
    common = {
        "qkv": addresses.row(op.qkv, rows.start),
        "target": addresses.row(op.target, rows.start),
        "partials": addresses.temporaries(op).partials,
        "qkv_width": op.qkv.width,
        "query_stride": attention.query_stride,
        "gated": attention.gated,
        "reach": op.blocks.width if op.blocks else cache.sliding_window,
        "sinks": addresses.row(bias.sinks, rows.start) if bias else addresses[op.sinks],
    }
    defines = {"RELATIVE": bias.width} if bias else {}
    biased = {
        "relative": addresses.row(bias.weights, rows.start) if bias else 0,
        "profiles": addresses[bias.profiles] if bias else 0,
        "extent": bias.extent if bias else 0,
    }
    run_rows = len(rows) if one_run else 1
    own = {"blocks": addresses.row(op.blocks, rows.start) if op.blocks else 0}
    if cache.latent_dim or cache.head_dim > _WIDEST_FOR_A_WARP:
        variant = wide_variant(cache, 32 if shape.sequences else 16, block)
        own |= {"run_rows": run_rows, "block_first_page": 0, "block_cache": 0, "block_page_bytes": 0}
    elif one_run:
        variant = run_variant(cache, **defines)
        own = {"rows": run_rows} | biased
    else:
        variant = row_variant(cache, group_size, block, **defines)
        own |= biased
    yield variant.kernel.launch(
        (len(rows) // run_rows * blocks(run_rows * group_size, variant.items), cache.n_kv_heads, splits),
        variant.threads,
        n_heads=attention.n_heads,
        scale=float(op.scale),
        **own,
        **page_table,
        **common,
    )
    if splits > 1:
        yield kernel("merge_splits", VALUE_DIM=cache.value_dim, BLOCK=block, **defines).launch(
            (attention.n_heads, len(rows)),
            256,
            positions=page_table["positions"],
            splits=splits,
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
