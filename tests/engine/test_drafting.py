"""Verify batches on a scripted backend, prompt lookup, and the policy that chooses a batch's length."""

import random
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset.engine.drafting import speculator
from hotset.engine.drafting.lookup import LONGEST, SHORTEST, Match
from hotset.engine.drafting.policy import Costs, choose_lengths
from support.drafts import script_drafts
from support.scripted import Call, continuation, play, random_ids
from support.tiny import IM_END

PROMPT = random_ids(29)  # so that the first batch of drafts reaches into a new page


@pytest.mark.parametrize(
    ("reply", "options", "text", "reason"),
    [
        ([*b"ab", IM_END, *b"cdefg"], {}, "ab", "stop"),
        (b"ab!cdefg", {"stop": "b!"}, "a", "stop"),
        (b"ab!cdefg", {"max_tokens": 3}, "ab!", "length"),
    ],
    ids=["end token", "stop string", "max_tokens"],
)
@pytest.mark.parametrize("family", ["qwen3moe", "qwen35moe", "gpt-oss"])
def test_an_end_inside_an_accepted_batch_ends_output_usage_and_state(scripted, family, reply, options, text, reason):
    llm, backend = scripted(play(reply), family=family, spec="lookup")
    script_drafts(llm, partial(continuation, script=play(reply)), verified=5)
    result = llm.generate(PROMPT, **options)
    assert len(backend.batches[1]) == (2 if reason == "length" else 5)
    assert (result.tokens, result.text, result.finish_reason) == ([*reply[:3]], text, reason)
    assert (result.stats["generated_tokens"], result.stats["rounds"], result.stats["accepted_tokens"]) == (3, 1, 1)
    assert (llm.engine.counters().generated_tokens, llm.engine.counters().pages_idle) == (3, 1)
    assert llm.generate([*PROMPT, *result.tokens, *b"next"], max_tokens=0).stats["cached_tokens"] == 31
    drafted = llm.generate([*PROMPT, *reply], max_tokens=0).stats  # with the drafts that came after the end
    assert drafted["diverged_at"] == 32


def test_a_reply_may_fill_the_context_and_drafts_preempt_nobody(scripted):
    llm, _ = scripted(spec="lookup", ctx=64)
    script_drafts(llm, kind="random")
    assert llm.generate(PROMPT).tokens == continuation(PROMPT, 35)
    calls = [Call(llm, random_ids(5, seed), max_tokens=26) for seed in (1, 2)]
    assert [call.result().tokens for call in calls] == [continuation(random_ids(5, seed), 26) for seed in (1, 2)]
    assert (llm.engine.counters().preemptions, llm.engine.counters().pages_in_use) == (0, 0)


def test_stats_give_acceptance_by_depth(scripted):
    llm, _ = scripted(spec="lookup", spec_window=4)
    script_drafts(llm, lambda tokens, count: [*continuation(tokens, 2), 0][:count])
    stats = llm.generate(PROMPT, max_tokens=31).stats
    assert (stats["acceptance"], stats["tokens_per_round"]) == ([1, 1, 0], 3)
    assert (stats["drafted_tokens"], stats["accepted_tokens"]) == (29, 20)
    assert stats["terms_ms"]["drafter"] > 0
    totals = llm.engine.counters().decode
    assert (totals.drafted[:4], totals.accepted[:4], totals.tokens) == ([10, 10, 9, 0], [10, 10, 0, 0], 30)


@pytest.mark.parametrize(
    ("options", "max_rows"), [({"spec_window": 3}, 3), ({"spec_min_p": 1}, 1), ({"spec": "off"}, 1)]
)
def test_flags_bound_the_batch_of_a_quotation(scripted, options, max_rows):
    llm, backend = scripted(lambda history: history[-29], **{"spec": "auto"} | options)
    assert llm.generate(PROMPT, max_tokens=87).tokens == PROMPT * 3
    assert max(len(batch) for batch in backend.batches[1:]) == max_rows


def test_penalties_shorten_a_batch_whose_adjustments_would_overflow(scripted, monkeypatch):
    monkeypatch.setattr(speculator, "MAX_ADJUSTMENTS", 100)
    llm, backend = scripted(spec="lookup")
    script_drafts(llm)
    assert llm.generate(PROMPT, max_tokens=6, repeat_penalty=1.1).tokens == continuation(PROMPT, 6)
    assert len(backend.batches[1]) == 3
    assert max(len(batch.adjustments) for batch in backend.batches) <= 100


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([0, 1, 255, 0xD800, 250_000]), min_size=1, max_size=60))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens):
    copies = [
        (length, end)
        for length in range(SHORTEST, LONGEST + 1)
        for end in range(length, len(tokens))
        if tokens[end - length : end] == tokens[-length:]
    ]
    wanted = (tokens[max(copies)[1] :] * 5)[:5] if copies else []
    assert list(Match(tokens).draft(5, set()).tokens) == wanted


def test_lookup_follows_a_copy_finds_it_again_and_stops_at_an_end_token():
    tokens = [*range(100, 130), 100, 101]
    match = Match(tokens)
    assert match.draft(3, set()).tokens == [102, 103, 104]
    tokens += [102, 103, 7]
    assert not match.draft(3, set()).tokens
    tokens += [105, 106]
    assert match.draft(7, {110}).tokens == [107, 108, 109]


def test_lookup_learns_how_far_to_trust_a_match():
    tokens = [1, 2, 100, 1, 2]
    match = Match(tokens)
    first = match.draft(1, set()).probs[0]
    for fresh in range(101, 120):
        tokens += [fresh, 1, 2]
        last = match.draft(1, set()).probs[0]
    assert last < first / 3


@pytest.mark.parametrize(
    ("probs", "per_row", "options", "lengths"),
    [
        ([[0.9] * 7], 0.05, {}, [7]),
        ([[0.9] * 7], 0.6, {}, [2]),
        ([[0.9] * 7], 0.9, {}, [0]),
        ([[0.3] * 7], 0.3, {}, [0]),
        ([[0.9, 0.9, 0.4, 0.9]], 0.01, {"min_p": 0.5}, [2]),
        ([[0.9] * 7], 0.05, {"depth_cost": 0.55}, [2]),
        ([[0.1] * 7, [0.95] * 7, []], 0.1, {}, [0, 7, 0]),
        ([[0.9] * 7, [0.9] * 7], 0.01, {}, [4, 3]),
    ],
)
def test_the_policy_takes_the_most_tokens_for_the_time(probs, per_row, options, lengths):
    assert choose_lengths(probs, [1 + per_row * rows for rows in range(8)], **options) == lengths


@pytest.mark.parametrize(("right", "per_row"), [(0.9, 0.1), (0.8, 0.5), (0.5, 0.1), (0.5, 0.8), (0.9, 1.0), (0.2, 0.0)])
def test_with_costs_that_it_has_to_learn_the_policy_nears_the_best_fixed_batch(right, per_row):
    """It has 100 steps to learn. The machine is noisy, and three times slower from step 200."""
    yields, truth = np.cumsum(right ** np.arange(8)), 1 + per_row * np.arange(8)
    rng, lengths = random.Random(0), []
    for _ in range(5):
        costs = Costs(8)
        for step in range(400):
            (length,) = choose_lengths([[right] * 7], costs.relative(1))
            costs.observe(length + 1, truth[length] * (0.01 if step < 200 else 0.03) * rng.lognormvariate(0, 0.15))
            lengths += [length] * (step >= 100)
    assert yields[lengths].sum() / truth[lengths].sum() > 0.97 * max(yields / truth)
