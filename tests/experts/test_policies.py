"""The hot set, the split of misses and the streaming schedule, on made-up routing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset.experts.hot_set import EMPTY, HALF_LIFE, HotSet, share_slots
from hotset.experts.split import Rate, balanced_pulls, streaming_pays
from hotset.experts.streaming import schedule_streaming


def make_hot_set(sizes, experts, budget, least=2):
    classes = share_slots(sizes, experts, budget, least)
    hot_set = HotSet(classes, experts, np.empty(classes[-1].slots.stop, np.int32))
    hot_set.spread()
    return hot_set


def test_each_size_class_holds_the_same_share():
    classes = share_slots([10, 30, 10, 10], experts=8, budget=240, least=2)
    assert [(each.layers, len(each.slots)) for each in classes] == [((0, 2, 3), 12), ((1,), 4)]


def test_unused_and_stale_experts_are_given_up_first():
    hot_set = make_hot_set([1], experts=8, budget=4)
    hot_set.observe(np.array([0, 0, 0, 3]), tokens=1)
    hot_set.observe(np.array([1]), tokens=3 * HALF_LIFE)
    assert hot_set.victims(hot_set.classes[0], 4).tolist() == [2, 3, 0, 1]


def test_scores_stay_finite_and_ordered_for_ever():
    hot_set = make_hot_set([1], experts=4, budget=4)
    for _ in range(500):
        hot_set.observe(np.array([2, 2, 1]), tokens=HALF_LIFE)
    assert 0 == hot_set.scores[0] < hot_set.scores[1] < hot_set.scores[2] < np.inf


@pytest.mark.parametrize("share", [0.2, 0.4, 0.5, 0.75])
def test_balanced_pulls_end_the_slower_side_soonest(share):
    for misses, pulls in list(enumerate(balanced_pulls(share, 40)))[1:]:
        times = [max(count / share, (misses - count) / (1 - share)) for count in range(misses + 1)]
        assert times[round(pulls)] == pytest.approx(min(times))
        assert 0 < pulls < misses


def test_a_rate_follows_measurements_but_not_one_stall():
    rate = Rate()
    for _ in range(100):
        rate.observe(50e6, 1e-2)
    rate.observe(50e6, 60)
    assert rate.value == pytest.approx(5e9, rel=0.2)


def test_only_longer_prompts_stream():
    assert [streaming_pays(rows, 8, 8 / 128, 0.5) for rows in (9, 24, 100, 2048)] == [False, False, True, True]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([1, 2]), min_size=1, max_size=6), st.integers(2, 12), st.integers(0, 150))
def test_streaming_puts_each_expert_in_its_slot_when_it_is_used(sizes, experts, budget):
    hot_set = make_hot_set(sizes, experts, budget)
    held = hot_set.owner.copy()
    schedule = schedule_streaming(hot_set)
    for layer, batches in enumerate(schedule.batches):
        used = []
        for index, batch in enumerate(batches or [None]):
            if batch:
                held[batch.slots] = layer * experts + np.array(batch.experts)
            now = np.flatnonzero(schedule.placements[layer, :, 1] == index)
            assert held[schedule.placements[layer, now, 0]].tolist() == (layer * experts + now).tolist()
            used += now.tolist()
        assert sorted(used) == list(range(experts))
    assert ((hot_set.owner == held) | (hot_set.owner == EMPTY)).all()
