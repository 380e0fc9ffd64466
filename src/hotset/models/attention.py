"""Attention layers: full, sliding, gated and sparse."""

from dataclasses import replace

from hotset.host.errors import HotsetError
from hotset.models.decoder import WIDEST_HEAD, Branch, Decoder
from hotset.plan import ops
from hotset.plan.ops import PAGE_TOKENS, Buffer


def sliding_layers(model: Decoder, period: int | None = None) -> list[int]:
    """Each layer's batch, or 0 if it is full. A `period` says that all but the last of each so many slide."""
    builder, key = model.builder, "attention.sliding_window_pattern"
    if (pattern := builder.integers(key, model.layers)) is None:
        period = builder.count(key, period)
        pattern = [(layer + 1) % period for layer in range(model.layers)]
    if all(pattern[: model.layers]):
        raise builder.unsupported("no layer of full attention")
    model.context = builder.count("context_length")
    return [builder.count("attention.sliding_window") if slides else 0 for slides in pattern]


def attention(
    model: Decoder,
    branch: Branch,
    rope: ops.Rope,
    *,
    head_norms: bool = False,
    gated: bool = False,
    sinks: bool = False,
    sliding_window: int = 0,
    block: int = 0,
) -> None:
    """Biases are used if the file has them. With a `block` of positions, an indexer chooses which a row sees."""
    builder, prefix = model.builder, branch.name("attn")
    if model.quantised_kv and model.head % 32:
        raise HotsetError(f"--kv q8_0 needs heads of a multiple of 32 values, and these have {model.head}. Use f16.")
    cache = ops.KvCacheSpec(
        builder.added(ops.Attend), model.kv, model.head, sliding_window=sliding_window, quantised=model.quantised_kv
    )
    blocks = None
    if block:
        cache, blocks = _index(model, branch, cache, rope, block)
    heads = ops.AttentionSpec(cache, model.queries, gated=gated)
    kv = heads.cache.n_kv_heads * heads.cache.head_dim
    heights = {f"{prefix}_q": heads.n_heads * heads.query_stride, f"{prefix}_k": kv, f"{prefix}_v": kv}
    qkv, attended = Buffer("qkv", sum(heights.values())), Buffer("attended", heads.n_heads * heads.cache.head_dim)
    weights = model.stacked(f"{prefix}_qkv", heights, model.hidden)
    query_norm, key_norm = (
        model.norm(f"{prefix}_{part}_norm", width=cache.head_dim) if head_norms else None for part in "qk"
    )
    output = builder.tensor(f"{prefix}_output", model.hidden, attended.width)
    biases = model.biases(heights, f"{prefix}_qkv")
    last_biases = model.biases({f"{prefix}_output": model.hidden})
    sink = builder.tensor(f"{prefix}_sinks", heads.n_heads) if sinks else None
    builder.add(
        ops.Linear(branch.source, qkv, weights, norm=branch.norm, biases=biases),
        ops.RopeStore(qkv, heads, rope, query_norm=query_norm, key_norm=key_norm),
        ops.Attend(
            qkv,
            attended,
            heads,
            builder.number("attention.scale", heads.cache.head_dim**-0.5),
            sinks=sink,
            blocks=blocks,
        ),
        ops.Linear(
            attended, branch.target, (output,), scale=branch.scale, accumulate=branch.accumulate, biases=last_biases
        ),
    )


def _index(
    model: Decoder, branch: Branch, cache: ops.KvCacheSpec, rope: ops.Rope, block: int
) -> tuple[ops.KvCacheSpec, Buffer]:
    builder, prefix = model.builder, branch.name("indexer")
    count, budget = (builder.count(f"attention.indexer.{key}", most=1 << 20) for key in ("head_count", "top_k"))
    width = builder.count("attention.indexer.key_length", least=2 * len(rope.frequencies), most=WIDEST_HEAD)
    if PAGE_TOKENS % block or budget % block or width % 16:
        raise builder.unsupported(f"an indexer with heads of {width} that picks {budget} tokens in blocks of {block}")
    cache = replace(cache, index_dim=width, index_block=block)
    source, blocks = Buffer("index", (count + 1) * width), Buffer("blocks", budget // block, integer=True)
    query, key = (
        builder.tensor(f"{prefix}.{part}_proj", n * width, model.hidden) for part, n in (("q", count), ("k", 1))
    )
    query_norm, key_norm = (model.norm(f"{prefix}.{part}_norm", width=width) for part in "qk")
    builder.add(
        ops.Linear(branch.source, source, (query, key), norm=branch.norm),
        ops.SparseIndexer(source, blocks, cache, rope, query_norm, key_norm),
    )
    return cache, blocks
