"""Multi-head latent attention (MLA), absorbed: all heads attend to one cached row, which is both key and value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from hotset.models.decoder import MAX_HEAD_DIM, Branch, Decoder
from hotset.plan import ops
from hotset.plan.ops import Buffer, RmsNorm

LOW_RANK_EPS = 1e-6  # as in the models' own code, whatever the other norms have
_NO_ROTARY_PART = ops.Rope(np.empty(0, np.float32), adjacent=True)

# Adds the ops that choose a row's blocks. It takes the cache, the buffer that starts with the low-rank query, and that
# query's norm. It returns the cache with the indexer's part, and the buffer of chosen blocks.
Indexer = Callable[[ops.KvCacheSpec, Buffer, RmsNorm], tuple[ops.KvCacheSpec, Buffer]]


def latent_attention(
    model: Decoder,
    branch: Branch,
    rope: ops.Rope | None,
    *,
    score_factor: float = 1.0,
    eps: float = LOW_RANK_EPS,
    indexer: Indexer | None = None,
) -> None:
    """Adds a latent attention branch. A query's plain part is taken into the latent space, and the result back out.

    `eps` is that of the two low-rank norms. With an `indexer` the attention is sparse.
    """
    builder = model.builder
    rope = rope or _NO_ROTARY_PART
    prefix = branch.name("attn")
    if builder.has(f"{prefix}_kv_b"):
        raise builder.unsupported("attn_kv_b in one piece, as in GGUFs made before April 2025")
    n_heads = builder.count("attention.head_count", layer=branch.layer)
    rotated = 2 * len(rope.frequencies)
    latent_dim = builder.count("attention.kv_lora_rank", most=MAX_HEAD_DIM - rotated)
    key_dim = builder.count("attention.key_length_mla", least=rotated + 1)
    value_dim = builder.count("attention.value_length_mla")
    if latent_dim % 32 or rotated % 32 or value_dim % 16:
        raise builder.unsupported(f"a latent of {latent_dim}, a rotary key of {rotated} and values of {value_dim}")

    head_dim = latent_dim + rotated
    cache = ops.KvCacheSpec(builder.added(ops.Attend), 1, head_dim, latent_dim=latent_dim, quantised=model.quantised_kv)
    queries = Buffer("queries", n_heads * key_dim)
    absorbed = Buffer("absorbed", n_heads * head_dim)
    attended = Buffer("attended", n_heads * latent_dim)
    values = Buffer("values", n_heads * value_dim)

    def by_head(name: str, source: Buffer, target: Buffer, height: int, columns: int) -> ops.HeadLinear:
        stack = builder.tensor(f"{prefix}_{name}", n_heads, height, columns)
        return ops.HeadLinear(source, target, replace(stack, shape=(n_heads * height, columns)), n_heads)

    compressed, query_norm = _project(model, branch, queries, head_dim, eps)
    blocks = None
    if indexer:
        if query_norm is None:
            raise builder.damaged("its indexer has no low-rank query to read")
        cache, blocks = indexer(cache, compressed, query_norm)
    spec = ops.AttentionSpec(cache, n_heads)
    latent_norm = _norm(model, f"{prefix}_kv_a_norm", latent_dim, eps)
    output = builder.tensor(f"{prefix}_output", model.hidden, values.width)
    builder.add(
        by_head("k_b", queries, absorbed, latent_dim, key_dim - rotated),
        ops.LatentStore(compressed, queries, absorbed, spec, rope, latent_norm),
        ops.Attend(absorbed, attended, spec, score_factor * key_dim**-0.5, blocks=blocks),
        by_head("v_b", attended, values, value_dim, latent_dim),
        ops.Linear(values, branch.target, (output,), scale=branch.scale, accumulate=branch.accumulate),
    )


def _project(
    model: Decoder, branch: Branch, queries: Buffer, head_dim: int, eps: float
) -> tuple[Buffer, RmsNorm | None]:
    """Adds the products that give the queries and the row to cache.

    Returns the buffer that starts with any low-rank query and ends with that row, and that query's norm.
    """
    builder = model.builder
    prefix = branch.name("attn")
    key = builder.tensor(f"{prefix}_kv_a_mqa", head_dim, model.hidden)
    rank = builder.count("attention.q_lora_rank", 0, least=0)
    compressed = Buffer("compressed", rank + head_dim)
    norm = _norm(model, f"{prefix}_q_a_norm", rank, eps) if rank else None
    if rank:
        down = builder.tensor(f"{prefix}_q_a", rank, model.hidden)
        up = builder.tensor(f"{prefix}_q_b", queries.width, rank)
        builder.add(
            ops.Linear(branch.source, compressed, (down, key), norm=branch.norm),
            ops.Linear(compressed, queries, (up,), norm=norm),
        )
    else:
        query = builder.tensor(f"{prefix}_q", queries.width, model.hidden)
        builder.add(
            ops.Linear(branch.source, compressed, (key,), norm=branch.norm),
            ops.Linear(branch.source, queries, (query,), norm=branch.norm),
        )
    return compressed, norm


def _norm(model: Decoder, name: str, width: int, eps: float) -> RmsNorm:
    return replace(model.norm(name, width=width), eps=eps)
