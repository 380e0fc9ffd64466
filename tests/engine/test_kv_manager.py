"""The KV manager and a request's parts, driven by hand with no engine."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from hotset.engine.config import Sampling
from hotset.engine.kv.manager import KvManager
from hotset.engine.kv.pages import PageTable
from hotset.engine.kv.store import RamStore
from hotset.engine.requests.output import Output
from hotset.engine.requests.prompt import Prompt
from hotset.engine.requests.request import Request
from hotset.engine.requests.sequence import Sequence
from support.scripted import ScriptedBackend, random_ids


@pytest.fixture
def open_kv(scripted):
    """Returns a manager of 8 pages with a store for 2, and a function that makes sequences for it."""

    def open_one(family="qwen3moe"):
        llm, backend = scripted(family=family, ctx=256)
        plan = llm.model.plan
        kv = KvManager(ScriptedBackend(plan, backend.capacity), plan, RamStore(limit=2), max_checkpoints=4)
        return kv, lambda ids, **options: Sequence(Prompt(tuple(ids)), Sampling(), 256, llm.tokenizer, **options)

    return open_one


def allocate(kv, sequence):
    kv.admit(sequence)
    kv.allocate(sequence, len(sequence.tokens))
    kv.allocate_states([(sequence, sequence.pending)])


def prefill_and_release(kv, sequence):
    allocate(kv, sequence)
    sequence.advance(sequence.pending, first_row=0)
    kv.commit(sequence)
    kv.release(sequence)


@pytest.mark.parametrize(("family", "position"), [("qwen3moe", 70), ("qwen35moe", 62), ("kolibri1", 62)])
def test_a_match_ends_where_the_model_can_resume_and_takes_nothing(open_kv, family, position):
    kv, new_sequence = open_kv(family)
    prefill_and_release(kv, new_sequence(random_ids(62)))
    prefill_and_release(kv, new_sequence(random_ids(100)))
    edited = new_sequence([*random_ids(70), 300, 301])
    match = kv.match(edited)
    assert (match.position, match.diverged_at) == (position, 70)
    assert (edited.computed, kv.available) == (0, 8)
    kv.admit(edited)
    assert (edited.computed, kv.available) == (position, 8 - -(-position // 32))


def test_the_cache_knows_a_prompt_by_its_keys_alone(open_kv):
    kv, new_sequence = open_kv()
    prefill_and_release(kv, new_sequence(random_ids(100)))
    same_tokens = new_sequence(random_ids(100))
    same_tokens.keys[40] = -1
    same_keys = new_sequence(random_ids(100, seed=1))
    same_keys.keys[:] = random_ids(100)
    assert [kv.match(sequence).position for sequence in (same_tokens, same_keys)] == [40, 99]


def test_a_sequence_for_all_logits_neither_reads_nor_fills_the_prefix_cache(open_kv):
    kv, new_sequence = open_kv()
    prefill_and_release(kv, new_sequence(random_ids(100), logits_from=0))
    assert len(kv.pages.free) == 8
    prefill_and_release(kv, new_sequence(random_ids(100)))
    assert kv.match(new_sequence(random_ids(100), logits_from=0)).position == 0


@pytest.mark.parametrize("family", ["qwen35moe", "kolibri1"])
def test_abandoning_a_step_frees_every_kind_of_page(open_kv, family):
    def free_pages():
        return kv.available, len(kv.states.free_states), len(kv.states.free_sliding)

    kv, new_sequence = open_kv(family)
    before = free_pages()
    sequence = new_sequence(random_ids(100))
    allocate(kv, sequence)
    assert kv.available == 4
    assert free_pages()[1:] != before[1:]
    kv.abandon(sequence)
    assert free_pages() == before


def test_the_store_keeps_the_first_pages_of_an_evicted_sequence(open_kv):
    kv, new_sequence = open_kv()
    prefill_and_release(kv, new_sequence(random_ids(128)))
    prefill_and_release(kv, new_sequence(random_ids(256, seed=1)))
    assert len(kv.pages.saved) == 2
    assert kv.match(new_sequence(random_ids(128))).position == 64


@pytest.mark.parametrize(("together", "calls"), [(1, [1, 1]), (3, [1, 1]), (16, [2])])
def test_saved_pages_come_back_in_groups_and_those_that_they_evict_take_their_places(
    open_kv, monkeypatch, together, calls
):
    monkeypatch.setattr("hotset.engine.kv.pages.RESTORED_TOGETHER", together)
    kv, new_sequence = open_kv()
    first, second = random_ids(128), random_ids(192, seed=1)
    for ids in (first, second):
        prefill_and_release(kv, new_sequence(ids))
    with mock.patch.object(ScriptedBackend, "write_pages") as write_pages:
        kv.pages.skip_to(PageTable(), kv.pages.find(PageTable(), [*first, 5]).nodes, 128)
    assert [len(call.args[0]) for call in write_pages.call_args_list] == calls
    assert (kv.pages.restores, len(kv.pages.saved)) == (2, 2)
    assert kv.match(new_sequence([*second, 5])).position == 192


def test_asking_for_masks_drops_no_draft_and_applying_the_grammar_does(open_kv):
    sequence = open_kv()[1]([1])
    grammar = SimpleNamespace(mask=lambda: np.array([0b0110], np.uint32), accept=lambda token: None)
    grammar.fork = lambda: grammar
    request = Request(sequence, Output(sequence, Sampling(), print, reader=None, grammar=grammar))
    sequence.set_drafts([1, 2, 3, 1])
    assert len(request.output.masks(sequence.drafts, words=1)) == 3
    assert sequence.drafts == [1, 2, 3, 1]
    assert len(request.apply_grammar(words=1)) == 3
    assert sequence.drafts == [1, 2]
