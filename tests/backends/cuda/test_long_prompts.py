"""A long prompt is read in large batches, whose scratch is borrowed from the hot set."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from hotset import LLM
from hotset.backends.base import StepAbandonedError
from hotset.backends.gpu import layout, loan, sizes, waves
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.gpu.streamer import ExpertStreamer
from hotset.engine import engine
from hotset.engine.scheduling import pace
from hotset.experts.hot_set import EMPTY, SizeClass
from hotset.experts.sharing import Sharing
from hotset.plan.batch import Batch, greedy_params
from support.gpus import feed, open_cuda, row_errors
from support.scripted import Call, random_ids
from support.tiny import write_tiny

FLOAT_ERROR = 3e-3
OWN_ROWS = 10


@pytest.fixture
def sent(monkeypatch):
    """Counts how often prefill batches send each (layer, expert)."""
    counts, send = Counter(), Offloaded.send

    def counting(self, layer, experts, targets):
        counts.update((layer, expert) for expert in experts)
        send(self, layer, experts, targets)

    monkeypatch.setattr(Offloaded, "send", counting)
    return counts


@pytest.fixture
def open_llm(gpu_in_use, tmp_path, monkeypatch):
    """A tiny model, with chunks of 16 rows and long ones of 48."""
    monkeypatch.setattr(layout, "CHUNK_ROWS", (16,))
    for module in (layout, loan):
        monkeypatch.setattr(module, "LONG_ROWS", range(48, 0, -16))

    def make(family, *, mtp=False, **options):
        shape = {"hidden": 128, "width": 128, "heads": 2, "kv_heads": 1, "experts": 16, "top_k": 2}
        path = write_tiny(tmp_path / f"{family}.gguf", family, mtp=mtp, **shape)
        options = {"expert_cache": "5M", "pool_workers": 0, "spec": "off", "warm_start": "off", "ctx": 256} | options
        return LLM(path, device="cuda", **options)

    return make


def lending(kind, case, **options):
    return closing(open_cuda(kind, case.plan, case.capacity, own_rows=OWN_ROWS, **options))


@pytest.mark.parametrize(("pcie_frac", "most_waves"), [(0.5, 32), (1, 2)])
def test_batches_with_and_without_a_loan_take_turns(kind, case, sent, monkeypatch, pcie_frac, most_waves):
    monkeypatch.setattr(waves, "MOST_WAVES", most_waves)
    with lending(kind, case, cached=0.6, pcie_frac=pcie_frac) as backend:
        logits, _ = feed(backend, case.plan, case.tokens, [1, 20, 2, 12, 9, 1])
        sent.clear()
        whole, counters = feed(backend, case.plan, case.tokens, [48])
        lent_slots = np.count_nonzero(backend._mode.cache.owner == EMPTY)
        after, _ = feed(backend, case.plan, case.tokens, [8, 8])
        assert np.count_nonzero(backend._mode.cache.owner == EMPTY) < lent_slots
    for found in (logits, whole, after):
        assert row_errors(found, case.logits).max() < FLOAT_ERROR
    assert max(sent.values()) == 1
    assert (counters["pool_bytes"] > 0) == (pcie_frac < 1)


def test_launches_are_reused_only_while_their_addresses_hold(case):
    def lowered(rows):
        shape = model.shape(rows, 1, (range(rows),))
        return [launch for op in case.plan.ops for launch in model.prefill_launches(op, shape)]

    with lending("emulated", case, cached=0.6) as backend:
        model = backend._model
        for rows in (9, 10, 20, 48, 10):
            backend._prefill.make_room(rows)
            known = len(model.addresses.lowered)
            launches = lowered(rows)
            assert (len(model.addresses.lowered) == known) == (rows <= OWN_ROWS)
            model.addresses.lowered.clear()
            assert lowered(rows) == launches


@pytest.mark.parametrize("cached", [0, 0.3, 0.8])
def test_experts_sent_ahead_of_the_routing_are_computed_once(kind, case, cached, monkeypatch):
    monkeypatch.setattr(Sharing, "guess", lambda self, layer, absent, size, most: absent[:most])
    with closing(open_cuda(kind, case.plan, case.capacity, cached=cached, pcie_frac=0.7)) as backend:
        logits, _ = feed(backend, case.plan, case.tokens, [30, 16, 1, 1])
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_a_batch_with_a_loan_is_abandoned_for_a_waiting_request(kind, case):
    rows = np.arange(40, dtype=np.int32)
    batch = Batch(case.tokens[:40].astype(np.int32), rows, 0 * rows, rows[:4], rows[:0], greedy_params(0))
    with lending(kind, case, cached=0.6) as backend:
        backend.set_patience(0)
        with pytest.raises(StepAbandonedError):
            backend.run(batch)
        logits, _ = feed(backend, case.plan, case.tokens, [1, OWN_ROWS])
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_with_no_pulls_the_slots_of_a_loan_are_filled_again(kind, case):
    with lending(kind, case, cached=0.6, pcie_frac=0) as backend:
        logits, _ = feed(backend, case.plan, case.tokens, [12, 1, 8])
        assert EMPTY not in backend._mode.cache.owner
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_a_loan_from_several_size_classes_leaves_its_pieces_apart(case):
    classes = [SizeClass((0,), 300_032, range(9)), SizeClass((1,), 7_040, range(9, 900)), SizeClass((2,), 64, range(0))]
    lent = loan.plan_loan(case.plan, case.capacity, classes)
    ends = [0] * len(classes)
    pieces = sizes.row_pieces(case.plan, case.capacity)
    for (index, offset), size in sorted(zip(lent.places, pieces, strict=True)):
        assert offset >= ends[index]
        assert offset % loan.ALIGNMENT == 0
        ends[index] = offset + size
    for size_class, slots, end in zip(classes[:2], lent.slots, ends, strict=False):
        assert 0 < end + loan.ALIGNMENT <= len(slots) * size_class.slot_bytes
        assert slots.stop == size_class.slots.stop
        assert len(slots) <= loan.LENT_SHARE * len(size_class.slots)
    assert not lent.slots[2]


def test_a_hot_set_too_small_to_lend_lowers_the_capacity(kind, case):
    with lending(kind, case, cached=0) as backend:
        assert backend.capacity == replace(case.capacity, rows=OWN_ROWS)


@pytest.mark.parametrize(("family", "mtp"), [("gpt-oss", False), ("qwen4exp", True)])
def test_a_long_prompt_sends_an_expert_once_a_long_chunk_and_gives_the_same_bits(open_llm, sent, family, mtp):
    def reply(**options):
        with open_llm(family, mtp=mtp, spec="mtp" if mtp else "off", deterministic=True, **options) as llm:
            call = Call(llm, random_ids(90), logprobs=3, max_tokens=4, temperature=0)
            stats = call.result().stats
            return (call.logprobs, stats["accepted_tokens"]), llm.engine.counters().prefill.steps

    wanted, short_steps = reply(expert_cache=None, prefix_cache=0)
    found, long_steps = reply(prefix_cache=0)
    assert found == wanted
    assert (short_steps, long_steps) == (6, 2)
    assert max(sent.values()) == 2


def test_a_request_that_arrives_during_a_long_chunk_is_served_before_the_prompt_ends(open_llm, monkeypatch):
    monkeypatch.setattr(engine, "SHARED_SECONDS", 0.0)
    monkeypatch.setattr(pace, "SHARED_SECONDS", 0.0)
    run, arrived, rows = ExpertStreamer.run, [], []

    def interrupted(self, *arguments, **named):
        if not arrived:
            arrived.append(Call(llm, random_ids(3, 1), max_tokens=2, ignore_eos=True))
        return run(self, *arguments, **named)

    monkeypatch.setattr(ExpertStreamer, "run", interrupted)
    with open_llm("gpt-oss", prefix_cache=0) as llm:
        llm.engine.observer = lambda batch, watch, decoded: rows.append((len(batch), len(batch.outputs)))
        Call(llm, random_ids(40), max_tokens=1).result()
        assert len(arrived[0].result().tokens) == 2
    assert rows[:2] == [(16, 1), (1, 1)]  # the long chunk was given up, and the newcomer's tokens came first
