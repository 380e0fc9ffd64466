"""The families with sliding, recurrent and sparse layers on a GPU that holds a part of their experts."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from hotset.backends.gpu import offload
from hotset.backends.reference.backend import ReferenceBackend
from hotset.models import load_model
from hotset.plan.batch import RUN
from hotset.plan.ops import CacheKind
from hotset.weights.gguf import ModelFile
from support.gpus import open_cuda, real_gpu
from support.guesses import guess_always, guess_never
from support.logits import capacity_for, cpu_backend, row_errors, sequence_batch
from support.shapes import LATER_FAMILIES, MAY_DRAFT, RECURRENT
from support.ties import tokens_without_ties
from support.tiny import write_tiny

FLOAT_ERROR = 3e-3
TOKENS = np.random.default_rng(0).integers(0, 320, 100).tolist()  # past the batch and the indexer's budget
WIDTHS = [1, 3, 60, 1, 4, 24, 1]
_GATED = {"head": 256, "rotated": 64, "delta_keys": 16, "delta_head": 128}
_INDEXER = {"index_heads": 64, "index_head": 128}


def _with_less_rounding(tensors):
    """Latent attention is a long chain of products, whose f16 operands alone could use up the bound.

    So weights are exact in f16. And attn_k_b, which is drawn for its transpose, does not lengthen keys 1.6 times.
    """
    for name in (name for name in tensors if "attn_k_b" in name):
        _, latent, plain_key = tensors[name].shape
        tensors[name] *= np.float32((plain_key / latent) ** 0.5)
    for values in tensors.values():
        values[:] = values.astype(np.float16)


_LATENT = {"query_rank": 768, "latent": 512, "plain_key": 192, "rotary_key": 64, "value_head": 256}
RELEASED_HEADS = {
    "deepseek2": {"heads": 20, "edit": _with_less_rounding, **_LATENT},
    "deepseek4": {"layers": 3, "heads": 64, "head": 512, "rotated": 64, "output_groups": 8, "top_k": 6, **_INDEXER},
    "gemma4": {"heads": 16, "kv_heads": 8, "head": 256, "experts": 32, "top_k": 8},
    "glm5-next": {
        "heads": 64,
        "delta_head": 128,
        "index_heads": 32,
        "index_head": 128,
        "query_rank": 1536,
        "latent": 512,
        "plain_key": 256,
        "value_head": 256,
        "experts": 32,
        "top_k": 8,
    },
    "qwen2": {"heads": 28, "kv_heads": 4, "head": 128},
    "qwen3": {"heads": 32, "kv_heads": 8, "head": 128},
    "qwen35": {"heads": 24, "kv_heads": 4, "delta_values": 48, **_GATED},
    "qwen3next": {"heads": 16, "kv_heads": 2, "delta_values": 32, "experts": 32, "top_k": 10, **_GATED},
    "minimax-m2": {"heads": 48, "kv_heads": 8, "head": 128, "rotated": 64, "experts": 32, "top_k": 8},
}


def batches(plan, widths, tokens=TOKENS, **options):
    starts = np.cumsum([0, *widths]).tolist()
    for step, (start, width) in enumerate(zip(starts, widths, strict=False)):
        source = 1 - step % 2 if step else -1
        yield sequence_batch(plan, tokens, start, start + width, source=source, target=step % 2, **options)


def on_both(kind, plan, work):
    """What `work(backend)` gives on the GPU, and on the reference."""
    capacity = capacity_for(plan, 128, 64, states=4)
    with closing(open_cuda(kind, plan, capacity, cached=0.3, pcie_frac=0.5)) as backend:
        return work(backend), work(ReferenceBackend(plan, capacity))


def logits_of(backend, plan, batch):
    backend.run(batch)
    return backend.read(plan.sample.logits, len(batch.outputs))


def assert_close(got, wanted):
    errors = row_errors(got, wanted)
    assert errors.max() < FLOAT_ERROR, errors


def assert_logits_match(kind, plan):
    tokens = tokens_without_ties(plan, sum(WIDTHS)).tolist()

    def work(backend):
        return np.concatenate([logits_of(backend, plan, batch) for batch in batches(plan, WIDTHS, tokens)])

    assert_close(*on_both(kind, plan, work))


@pytest.mark.parametrize("family", [*LATER_FAMILIES, "qwen3next", "minimax-m2", "gemma4", "deepseek4"])
def test_logits_match_the_reference(kind, plan_of, family):
    assert_logits_match(kind, plan_of(family))


@pytest.mark.parametrize(("family", "small"), [("deepseek4", "F16"), ("glm5-next", "Q8_0")])
def test_routers_and_mixers_may_be_stored_as_publishers_have_them(kind, plan_of, family, small):
    plan = plan_of(family, small=small)
    tokens = tokens_without_ties(plan, 13).tolist()

    def work(backend):
        return np.concatenate([logits_of(backend, plan, batch) for batch in batches(plan, [12, 1], tokens)])

    on_gpu, wanted = on_both(kind, plan, work)
    assert_close(on_gpu, wanted)
    with closing(cpu_backend(plan, capacity_for(plan, 13, 12))) as backend:
        assert_close(work(backend), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("family", RELEASED_HEADS)
def test_logits_match_at_the_released_head_sizes(tmp_path, family):
    real_gpu()  # skips at once if there is none
    path = write_tiny(tmp_path / "m.gguf", family, **RELEASED_HEADS[family])
    assert_logits_match("real", load_model(ModelFile.open(path)).plan)


def test_the_guesses_for_hashed_layers_are_all_right(kind, plan_of, monkeypatch):
    guess_always(monkeypatch)
    plan = plan_of("deepseek4", hashed_layers=3, budget=128)

    def work(backend):
        for batch in batches(plan, [1, 3, 1]):
            counters.update(backend.run(batch).counters)
        return backend.read(plan.sample.logits, 1)

    counters = Counter()
    assert_close(*on_both(kind, plan, work))
    assert counters["guesses_used"] == counters["guesses"] > 0


@pytest.mark.parametrize("family", MAY_DRAFT)
def test_chains_of_drafts_match_the_reference(kind, plan_of, family, monkeypatch):
    monkeypatch.setattr(offload, "PATIENCE_SECONDS", 10)  # a draft that a busy machine stalls is void, and is not rerun
    plan = plan_of(family, experts=3, top_k=3, budget=128)  # a tie in any row's choices would show in every later draft

    def work(backend):
        chains = []
        for batch, steps in zip(batches(plan, [30, 20, 1, 4, 4], spare=8), (0, 2, 3, 0, 2), strict=True):
            backend.run(batch)
            outputs = batch.outputs[-1:][:steps]
            following = np.array(TOKENS, np.int32)[batch.positions + 1]
            draft = replace(batch, tokens=following, outputs=outputs, params=batch.params[: len(outputs)])
            drafts = backend.draft(draft, max(steps, 1))
            if steps:
                chains.append((drafts, backend.read(plan.draft_sample.logits, 1)))
        return chains

    for (got, logits), (wanted, wanted_logits) in zip(*on_both(kind, plan, work), strict=True):
        np.testing.assert_array_equal(got.tokens, wanted.tokens)
        np.testing.assert_allclose(got.probs, wanted.probs, rtol=10 * FLOAT_ERROR)
        assert_close(logits, wanted_logits)


@pytest.mark.parametrize("family", [*RECURRENT, "deepseek4"])
def test_state_can_be_taken_back_copied_and_kept_in_mid_batch(kind, plan_of, family):
    plan = plan_of(family)
    batch = partial(sequence_batch, plan, TOKENS)
    with closing(open_cuda(kind, plan, capacity_for(plan, 64, 8, states=4), cached=0.3, deterministic=True)) as backend:
        wanted = np.concatenate([logits_of(backend, plan, each) for each in batches(plan, [1] * 9)])
        cut = replace(batch(0, 4), runs=np.array([(1, -1, 0, 0, 0), (3, 0, 0, 1, 3)], RUN))
        np.testing.assert_array_equal(logits_of(backend, plan, cut), wanted[:4])
        backend.write_page(2, backend.read_page(1, CacheKind.STATE), CacheKind.STATE)
        for start, source, replay in ((1, 0, 0), (1, 1, 0), (3, 2, 2), (4, 1, 3)):
            resumed = batch(start, start + 4, source=source, replay=replay, target=3, tentative=2)
            np.testing.assert_array_equal(logits_of(backend, plan, resumed), wanted[start : start + 4])
        last = batch(7, 8, source=3, replay=1, target=0)
        np.testing.assert_array_equal(logits_of(backend, plan, last), wanted[7:8])


def test_early_routing_through_a_sinkhorn_mix_changes_no_bit(kind, plan_of, monkeypatch):
    plan = plan_of("glm5-next", layers=3)

    def run(guessing):
        guessing(monkeypatch)
        with closing(open_cuda(kind, plan, capacity_for(plan, 8, 8), cached=0.2, deterministic=True)) as backend:
            guesses = sum(backend.run(batch).counters.get("guesses", 0) for batch in batches(plan, [1] * 3))
            return backend.read(plan.sample.logits, 1), guesses

    (wanted, none), (got, some) = run(guess_never), run(guess_always)
    assert none == 0 < some
    np.testing.assert_array_equal(got, wanted)
