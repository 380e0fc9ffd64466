"""RopeStore, Attend and the KV pool against the reference."""

import numpy as np
import pytest

from hotset.plan import ops
from hotset.plan.ops import Buffer
from support.fragments import ROUNDING, assert_within, batch_of, plain_batch, results, run_on, with_reference

NO_ROPE = ops.Rope(np.zeros(1, np.float32), adjacent=True)


def attention(queries, kv, width, rope=NO_ROPE, query_norm=None, key_norm=None):
    heads, qkv = ops.AttentionSpec(ops.KvCacheSpec(0, kv, width), queries), Buffer("qkv", (queries + 2 * kv) * width)
    store = ops.RopeStore(qkv, heads, rope, query_norm=query_norm, key_norm=key_norm)
    return store, ops.Attend(qkv, Buffer("y", queries * width), heads, width**-0.5)


def halves(random, rows, buffer):
    """Values that f16 holds exactly, so that without a rope every backend stores the same ones."""
    return random.standard_normal((rows, buffer.width)).astype(np.float16).astype(np.float32)


@pytest.mark.parametrize(("queries", "kv", "width"), [(4, 2, 64), (8, 1, 128), (3, 3, 2), (6, 2, 22), (35, 1, 80)])
def test_attention_over_chunks_and_scattered_pages(make_backend, tensors, queries, kv, width):
    store, attend = attention(queries, kv, width)
    backends = with_reference(make_backend, [store, attend], 250, pages=20)
    pages, start = tensors.random.permutation(20), 0
    for rows in (1, 1, 37, 210, 6, 1, 1, 1, 250, 7, 3, 1):  # past 32, 256 and 512 positions, in and between batches
        qkv = halves(tensors.random, rows, store.qkv)
        got, expected = results(backends, {store.qkv: qkv}, attend.target, batch_of(([0] * rows, start, pages)))
        assert_within(got, expected, 4 * (16 + width) * ROUNDING)  # a score's error, on values of up to 4 or so
        start += rows


def test_sequences_in_one_batch_see_only_themselves(make_backend, tensors):
    store, attend = attention(4, 2, 64)
    backends = with_reference(make_backend, [store, attend], 340, pages=16)
    pages, starts = [range(10), [12, 10], [11, 15]], np.zeros(3, int)
    for counts in ((300, 1, 35), (1, 1, 1), (2, 40, 4)):
        batch = batch_of(*zip(([0] * count for count in counts), starts, pages, strict=True))
        qkv = halves(tensors.random, len(batch), store.qkv)
        assert_within(*results(backends, {store.qkv: qkv}, attend.target, batch), 320 * ROUNDING)
        starts += counts


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("adjacent", "width", "pairs"), [(True, 64, 32), (False, 128, 64), (False, 22, 7), (True, 22, 7)]
)
def test_rope_and_head_norms(make_backend, tensors, adjacent, width, pairs, normed):
    rope = ops.Rope((1e4 ** -(np.arange(pairs) / pairs)).astype(np.float32), adjacent, 1.1)
    store, attend = attention(4, 2, width, rope, *(tensors.norm(width) for _ in range(2 * normed)))
    inputs = {store.qkv: halves(tensors.random, 40, store.qkv)}

    far = batch_of(([0] * 40, 131_000, [0, 1, 2] * 1400))
    got, expected = results(with_reference(make_backend, [store], 40, pages=3), inputs, store.qkv, far)
    assert_within(got[:, : 4 * width], expected[:, : 4 * width], 16 * ROUNDING * np.abs(expected).max())

    # Keys show only through attention. One that lies between two f16 values may be stored as either.
    got, expected = results(with_reference(make_backend, [store, attend], 40, pages=2), inputs, attend.target)
    assert_within(got, expected, 2.0**-10)


def test_stored_values_round_to_f16_and_clamp(make_backend):
    store, attend = attention(1, 1, 16)
    values = [1e9, -1e9, 65519, 65521, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, -6e-5, 6.1e-5, 1e-12, 0.1]
    qkv = np.zeros((1, 48), np.float32)
    qkv[0, 16:32], qkv[0, 32:44] = 1e9, values
    backends = with_reference(make_backend, [store, attend], 1)
    np.testing.assert_array_equal(*results(backends, {store.qkv: qkv}, attend.target))


def test_scores_far_apart_pick_one_value(make_backend, tensors):
    store, attend = attention(2, 1, 64)
    qkv = halves(tensors.random, 300, store.qkv)
    qkv[:, :128] *= 2.0**30
    backends = with_reference(make_backend, [store, attend], 300, pages=10)
    assert_within(*results(backends, {store.qkv: qkv}, attend.target), 0)


def test_what_a_page_held_before_is_never_read(make_backend, tensors):
    store, attend = attention(4, 2, 22)
    backends = with_reference(make_backend, [store, attend], 35, pages=3)
    for page in range(3):
        backends[0].write_page(page, np.full(store.attention.cache.page_bytes, 0xFF, np.uint8))  # NaNs
    qkv = halves(tensors.random, 35, store.qkv)
    assert_within(*results(backends, {store.qkv: qkv}, attend.target), 320 * ROUNDING)


def test_a_page_can_be_moved(make_backend, tensors):
    store, attend = attention(4, 2, 64)
    backend, _ = with_reference(make_backend, [store, attend], 40, pages=4)
    run_on(backend, {store.qkv: halves(tensors.random, 40, store.qkv)})
    step = {store.qkv: halves(tensors.random, 1, store.qkv)}
    (before,) = results([backend], step, attend.target, plain_batch(1, start=40))
    for old, new in ((0, 3), (1, 2)):
        data = backend.read_page(old)
        assert data.shape == (store.attention.cache.page_bytes,)
        backend.write_page(old, np.zeros_like(data))
        backend.write_page(new, data)
    (after,) = results([backend], step, attend.target, batch_of(([0], 40, [3, 2])))
    np.testing.assert_array_equal(after, before)
