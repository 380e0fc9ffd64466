"""Each op on a GPU against the reference. Up to eight rows take int8 activations, and more take f16 throughout."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from hotset.backends.reference.maths import swiglu
from hotset.plan import ops
from hotset.plan.ops import Buffer
from hotset.weights.formats import FORMATS
from support import emulator, fragments
from support.fragments import ROUNDING, assert_within, batch_of, project, results, with_reference
from support.gpus import GPUS, open_cuda, row_errors

HALF = 2.0**-11  # the rounding of f16
real_only = pytest.mark.parametrize("kind", GPUS[1:])  # the emulated GPU would compile too many kernels


@pytest.fixture
def on_gpu(kind):
    """A function from ops and a count of rows to the GPU's backend and the reference."""
    with ExitStack() as stack:

        def make(plan_ops, rows, pages=1, **options):
            def build(plan, capacity):
                return stack.enter_context(closing(open_cuda(kind, plan, capacity, **options)))

            return with_reference(build, plan_ops, rows, pages)

        yield make


@pytest.fixture
def streams_all(monkeypatch):
    """Has one row's quantised matrices streamed, however small they are."""
    monkeypatch.setattr("hotset.backends.cuda.lowering.streaming.LEAST_BYTES", 0)


def half_error(x, weight):
    """A bound on x @ weight.T with both rounded to f16, where weights below 2^-14 have a fixed step."""
    sizes = 2 * HALF * np.abs(weight.floats()).astype(np.float64) + 2.0**-25
    return fragments.float_error(x, weight) + np.abs(x) @ sizes.T


def columns_for(format_name):
    """An odd number of blocks, and more than a warp takes in one step."""
    return 5 * 256 if FORMATS[format_name].block == 256 else 19 * 64


@pytest.mark.usefixtures("streams_all")
@pytest.mark.parametrize("format_name", FORMATS)
def test_extreme_codes_and_scales(on_gpu, kind, tensors, format_name):
    op = project(tensors.extreme(37, columns_for(format_name), format_name))
    backends = on_gpu([op], 8)
    for rows in (1, 3, 8) if kind == "real" else (1,):
        x = fragments.exact_activations(tensors.random, rows, op.source.width)
        assert_within(*results(backends, {op.source: x}, op.target), fragments.float_error(x, op.weights[0]))


@real_only
@pytest.mark.parametrize("format_name", FORMATS)
def test_products_with_outliers(on_gpu, tensors, format_name):
    weight = tensors.matrix(300, columns_for(format_name), format_name)
    op = project(weight)
    backends = on_gpu([op], 150)
    for rows in (1, 2, 4, 5, 8, 9, 150):
        x = fragments.hard_activations(tensors.random, rows, op.source.width)
        bound = (half_error if rows > 8 else fragments.product_error)(x, weight)
        assert_within(*results(backends, {op.source: x}, op.target), bound)


@real_only
@pytest.mark.parametrize("format_name", FORMATS)
def test_extreme_weights_in_a_wide_batch(on_gpu, tensors, format_name):
    """Rows with a weight that f16 cannot hold are past the stated limit."""
    extreme = tensors.extreme(400, max(FORMATS[format_name].block, 32), format_name)
    weight = tensors.stored(extreme.read()[np.abs(extreme.floats()).max(1) <= 65504], format_name)
    op, x = project(weight), fragments.hard_activations(tensors.random, 20, weight.shape[1])
    assert_within(*results(on_gpu([op], 20), {op.source: x}, op.target), half_error(x, weight))


@real_only
@pytest.mark.parametrize("format_name", FORMATS)
def test_embedding_reads_each_tokens_row(on_gpu, tensors, format_name):
    columns = columns_for(format_name)
    op = ops.Embed(tensors.extreme(37, columns, format_name), Buffer("x", columns), scale=12.0)
    batch = batch_of((tensors.random.permutation(37), 0, []), outputs=[])
    got, expected = results(on_gpu([op], 37), {}, op.target, batch)
    assert_within(got, expected, 2 * ROUNDING * np.abs(expected).max(1, keepdims=True))


@real_only
@pytest.mark.parametrize("before", [None, "norm", "swiglu"])
@pytest.mark.parametrize(
    ("formats", "heights", "columns"),
    [
        (("F32", "BF16"), (48, 21), 512),
        (("Q4_K", "Q8_0", "F16"), (4100, 21, 16), 512),
        (("Q4_0", "Q6_K", "Q5_K"), (8200, 3, 16), 256),
        (("Q8_0",), (20,), 14_336),  # staged a piece at a time
    ],
)
def test_a_projection_prepares_joins_scales_and_accumulates(on_gpu, tensors, formats, heights, columns, before):
    weights = [tensors.matrix(rows, columns, name) for rows, name in zip(heights, formats, strict=True)]
    step = {None: None, "norm": tensors.norm(columns), "swiglu": ops.Activation.SWIGLU}[before]
    op = project(*weights, before=step, scale=-0.5, accumulate=True)
    backends = on_gpu([op], 70)
    for rows in (1, 8, 70):
        x = fragments.hard_activations(tensors.random, rows, op.source.width)
        old = tensors.random.standard_normal((rows, op.target.width), np.float32)
        prepared = x.astype(np.float64)
        if before == "norm":
            prepared *= step.weight.floats() / np.sqrt(np.square(prepared).mean(1, keepdims=True) + step.eps)
        if before == "swiglu":
            prepared = swiglu(*np.split(prepared, 2, axis=1))
        errors = [
            half_error(prepared, weight)
            if rows > 8
            else fragments.product_error(prepared, weight, 8 * ROUNDING * prepared)
            for weight in weights
        ]
        assert_within(*results(backends, {op.source: x, op.target: old}, op.target), 0.5 * np.hstack(errors))


@pytest.mark.parametrize(("experts", "renormalise"), [(300, True), (300, False), (10, True), (1024, True)])
def test_routing_stays_in_float(on_gpu, tensors, experts, renormalise):
    buffers = Buffer("normed", 256), Buffer("ids", 10, integer=True), Buffer("weights", 10)
    op = ops.Route(Buffer("x", 256), tensors.norm(256), tensors.matrix(experts, 256), *buffers, renormalise=renormalise)
    backends = on_gpu([op], 12)
    for rows in (1, 12):
        x = tensors.random.standard_normal((rows, 256), np.float32)
        x[1:2] = 0  # every expert ties
        np.testing.assert_array_equal(*results(backends, {op.source: x}, op.ids))
        got, normed = (backend.read(op.normed, rows) for backend in backends)
        assert_within(got, normed, 8 * ROUNDING * np.abs(normed))
        got, weights = (backend.read(op.weights, rows) for backend in backends)
        assert_within(got, weights, 4 * fragments.float_error(normed, op.router).max() * weights)


@real_only
@pytest.mark.parametrize("options", [{}, {"cached": 0.25, "pcie_frac": 0.5}], ids=["hits", "misses"])
@pytest.mark.parametrize("formats", [*((name,) * 3 for name in FORMATS), ("Q4_K", "F16", "Q8_0")], ids="-".join)
def test_experts(on_gpu, tensors, formats, options):
    op = tensors.experts(16, 256, 512, formats, top_k=3, scale=0.7)
    backends, random = on_gpu([op], 150, **options), tensors.random
    for rows, outlier in ((1, 1), (1, 1000), (5, 1), (8, 1000), (150, 1), (150, 1000)):
        x = random.standard_normal((rows, 256), np.float32)
        x[:, 5] *= outlier
        ids = np.array([random.permutation(16)[:3] for _ in range(rows)])
        ids[1::2, 1] = -1
        inputs = {op.source: x, op.ids: ids, op.weights: random.uniform(0.1, 1, ids.shape), op.target: 0 * x}
        got, expected = results(backends, inputs, op.target)
        if FORMATS[formats[0]].quantised and (rows <= 8 or options):  # int8, which the pool takes too
            assert_within(got, expected, fragments.experts_error(op, x, ids, inputs[op.weights]))
        else:
            assert row_errors(got, expected).max() < 4 * HALF


def test_one_row_takes_shortcuts_that_change_no_bit(on_gpu, tensors):
    """Its down matrices are loaded early, and it has no dispatch."""
    experts = tensors.experts(10, 1280, 256, ("Q4_K",) * 3, top_k=8)
    route = ops.Route(
        experts.target, tensors.norm(1280), tensors.matrix(10, 1280), experts.source, experts.ids, experts.weights
    )
    gpu, _ = on_gpu([route, experts], 2)
    x = tensors.random.standard_normal((2, 1280), np.float32)
    [alone], [beside] = (results([gpu], {experts.target: x[:rows]}, experts.target) for rows in (1, 2))
    assert np.abs(alone - x[:1]).max() > 0
    np.testing.assert_array_equal(alone, beside[:1])


@pytest.mark.usefixtures("streams_all")
@pytest.mark.parametrize(
    ("formats", "heights", "columns"),
    [(("Q6_K", "Q4_K"), (301, 45), 2304), (("Q8_0", "BF16"), (75, 9), 1056), (("F16",), (37,), 352)],
)
def test_a_row_alone_has_the_bits_that_it_has_in_a_batch(on_gpu, tensors, monkeypatch, formats, heights, columns):
    """Alone, its quantised matrices are streamed by a few blocks."""
    monkeypatch.setattr(emulator, "GPU", replace(emulator.GPU, processors=5))
    weights = [tensors.matrix(rows, columns, name) for rows, name in zip(heights, formats, strict=True)]
    op = project(*weights, before=tensors.norm(columns))
    backends = on_gpu([op], 3)
    x = tensors.random.standard_normal((3, columns), np.float32)
    (alone, expected), (beside, _) = (results(backends, {op.source: x[:rows]}, op.target) for rows in (1, 3))
    assert row_errors(alone, expected).max() < 0.02
    np.testing.assert_array_equal(alone, beside[:1])


QUANTISED = [name for name in FORMATS if FORMATS[name].quantised and name != "NVFP4"]
TRIPLES = [tuple((QUANTISED * 2)[first : first + 3]) for first in range(0, len(QUANTISED), 3)]
MIXES = [("Q4_K", "IQ2_XS", "Q5_1"), ("Q2_K", "MXFP4", "Q6_K")]  # every kind of block, in few kernels


@pytest.mark.parametrize(
    ("kind", "formats"),
    [("emulated", mix) for mix in MIXES]
    + [pytest.param("real", mix, marks=pytest.mark.gpu) for mix in MIXES + TRIPLES],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_deterministic_experts_have_the_same_bits_on_the_gpu_and_the_pool(on_gpu, tensors, formats):
    hidden = 256 if "MXFP4" in formats else 9 * 256  # short of a warp's step, or past one tile
    width = 256 if FORMATS[formats[2]].block == 256 else 64
    op = tensors.experts(26, hidden, width, formats, top_k=3, scale=0.7)
    if "MXFP4" in formats:
        biases = tuple(tensors.norm(26 * rows).weight for rows in (width, width, hidden))
        op = replace(op, activation=ops.Activation.CLAMPED_SWIGLU, limit=2.0, slope=1.702, biases=biases)
    elif formats == MIXES[0]:
        op = replace(op, limit=0.7)
    random = tensors.random
    x = random.standard_normal((3, hidden), np.float32)
    x[1, 5] *= 1000
    ids = np.array([[24, 0, 25], [1, 25, -1], [25, 24, 2]])  # the smallest hot set lacks the last two
    inputs = {op.source: x, op.ids: ids, op.weights: random.uniform(0.1, 1, ids.shape), op.target: x}

    def run(**options):
        backend, _ = on_gpu([op], 3, deterministic=True, **options)
        for buffer, values in inputs.items():
            backend.write(buffer, values)
        counters = backend.run(batch_of(([0] * 3, 0, [0]), outputs=[])).counters
        return backend.read(op.target, 3), counters

    wanted, _ = run()
    got, counters = run(cached=0.01, pcie_frac=0)
    assert counters["pool_bytes"] > 0
    assert np.isfinite(wanted).all()
    np.testing.assert_array_equal(got, wanted)


def attention(queries, kv, width, rope=None, query_norm=None, key_norm=None):
    heads, qkv = ops.AttentionSpec(ops.KvCacheSpec(0, kv, width), queries), Buffer("qkv", (queries + 2 * kv) * width)
    store = ops.RopeStore(
        qkv, heads, rope or ops.Rope(np.zeros(1, np.float32), adjacent=True), query_norm=query_norm, key_norm=key_norm
    )
    return store, ops.Attend(qkv, Buffer("y", queries * width), heads, width**-0.5)


@real_only
@pytest.mark.parametrize(("queries", "kv", "width"), [(4, 2, 64), (8, 1, 128), (3, 3, 32), (24, 2, 256), (35, 1, 96)])
def test_attention_over_chunks_and_scattered_pages(on_gpu, tensors, queries, kv, width):
    store, attend = attention(queries, kv, width)
    backends, pages, start = on_gpu([store, attend], 1200, pages=80), tensors.random.permutation(80), 0
    for rows in (1, 1, 37, 210, 6, 1, 1, 8, 1200, 590, 7, 20, 1):  # the last are past one page for each split
        qkv = tensors.random.standard_normal((rows, store.qkv.width)).astype(np.float16)
        batch = batch_of(([0] * rows, start, pages), outputs=[])
        got, expected = results(backends, {store.qkv: qkv}, attend.target, batch)
        assert_within(got, expected, 4 * HALF)  # the scores' softmax is f16, on values of up to 4 or so
        start += rows


@pytest.mark.parametrize(
    "options",
    [
        {"quantised": True},
        {"sliding_window": 70, "gated": True},
        {"index_block": 4, "index_dim": 64, "quantised": True},
    ],
)
def test_quantised_sliding_and_sparse_attention(on_gpu, kind, tensors, options):
    stored = {name: value for name, value in options.items() if name != "gated"}
    heads = ops.AttentionSpec(ops.KvCacheSpec(0, 1, 64, **stored), 3, gated="gated" in options)
    qkv, rope = Buffer("qkv", 3 * heads.query_stride + 128), ops.Rope(np.zeros(1, np.float32), adjacent=True)
    blocks = Buffer("blocks", 10, integer=True) if heads.cache.index_block else None
    attend = ops.Attend(qkv, Buffer("y", 192), heads, 0.125, sinks=tensors.of(np.array([-9.0, 1, 4])), blocks=blocks)
    index = (
        [ops.SparseIndexer(Buffer("index", 128), blocks, heads.cache, rope, tensors.norm(64), tensors.norm(64))]
        if blocks
        else []
    )
    backends, pages, start = on_gpu([*index, ops.RopeStore(qkv, heads, rope), attend], 600, 80), range(80)[::-1], 0
    for rows in (1, 2, 37, 100, 5, *((600, 600, 600, 300, 8) if kind == "real" else ())):
        # Never half-way between two codes, where float32 and the reference may round apart.
        codes = tensors.random.integers(-126, 127, (rows, 4, 32)) + tensors.random.uniform(-0.4, 0.4, (rows, 4, 32))
        codes[..., 0] = 127
        kv = (codes * tensors.random.uniform(0.01, 0.02, (rows, 4, 1))).reshape(rows, -1)
        inputs = {qkv: np.hstack([tensors.random.standard_normal((rows, qkv.width - 128)), kv]).astype(np.float16)}
        # Keys of one sign, so that no score is cut to 0, and of few values, so that f16 holds their means exactly.
        inputs |= {op.source: tensors.random.integers(1, 64, (rows, 128)) for op in index}
        batch = batch_of(([0] * rows, start, pages), outputs=[])
        got, expected = results(backends, inputs, attend.target, replace(batch, sliding_pages=batch.pages))
        same = np.ones(rows, bool)
        if blocks:  # a block's key is rounded to f16, which can tip a near tie
            same = np.equal(*(backend.read(blocks, rows) for backend in backends)).all(axis=1)
        assert same.mean() > 0.95
        assert_within(got[same], expected[same], 8 * HALF)
        start += rows


@pytest.mark.parametrize(("adjacent", "pairs", "normed"), [(True, 32, False), (False, 32, True), (False, 8, False)])
def test_rope_and_head_norms_far_into_a_sequence(on_gpu, tensors, adjacent, pairs, normed):
    rope = ops.Rope((1e4 ** -(np.arange(pairs) / pairs)).astype(np.float32), adjacent, 1.1)
    store, _ = attention(4, 2, 64, rope, *(tensors.norm(64) for _ in range(2 * normed)))
    qkv = tensors.random.standard_normal((12, store.qkv.width), np.float32)
    far = batch_of(([0] * 12, 131_000, [0, 1, 2] * 1400), outputs=[])
    got, expected = results(on_gpu([store], 12, pages=3), {store.qkv: qkv}, store.qkv, far)
    assert_within(got[:, :256], expected[:, :256], 16 * ROUNDING * np.abs(expected).max())


def test_stored_values_clamp_and_scores_far_apart_pick_one(on_gpu, tensors):
    store, attend = attention(2, 1, 64)
    qkv = tensors.random.standard_normal((70, 256)).astype(np.float16).astype(np.float32)
    qkv[:, :128] *= 2.0**13
    qkv[:, 200:204] = 1e9, -1e9, 65521, 3 * 2**-25
    got, expected = results(on_gpu([store, attend], 70, pages=3), {store.qkv: qkv}, attend.target)
    assert_within(got, expected, 4 * ROUNDING * np.abs(expected))


def test_a_page_can_be_moved(on_gpu, tensors):
    store, attend = attention(4, 2, 64)
    backend, _ = on_gpu([store, attend], 40, pages=4)
    qkv = tensors.random.standard_normal((41, store.qkv.width), np.float32)
    fragments.run_on(backend, {store.qkv: qkv[:40]})
    (before,) = results([backend], {store.qkv: qkv[40:]}, attend.target, batch_of(([0], 40, [0, 1])))
    np.testing.assert_array_equal(saved := backend.read_pages([0, 1]), [backend.read_page(page) for page in (0, 1)])
    for old, new, data in zip((0, 1), (3, 2), saved, strict=True):
        backend.write_page(new, data)
        backend.write_page(old, np.zeros_like(data))
    (after,) = results([backend], {store.qkv: qkv[40:]}, attend.target, batch_of(([0], 40, [3, 2])))
    np.testing.assert_array_equal(after, before)
