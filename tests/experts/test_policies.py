"""The hot set, the split of misses and the streaming schedule, on made-up routing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset.experts.hot_set import EMPTY, HALF_LIFE, HotSet, share_slots
from hotset.experts.split import Rate, balanced_pulls, pool_cost, pooled_count, streams_ahead
from hotset.experts.streaming import admit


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


def test_only_longer_prompts_stream_ahead():
    assert [streams_ahead(rows, 8 / 128) for rows in (9, 100, 1000, 2048)] == [False, False, True, True]


@pytest.mark.parametrize("pool_rate", [1e-3, 0.5, 2, 1e3])
def test_pool_and_link_end_a_wide_layer_together(pool_rate):
    uses = np.sort(np.random.default_rng(0).geometric(0.2, 60))
    times = [max(pool_cost(uses[:count]).sum() / pool_rate, len(uses) - count) for count in range(len(uses) + 1)]
    assert times[pooled_count(uses, 1, pool_rate)] <= min(times) + 1


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([1, 2]), min_size=1, max_size=6), st.integers(2, 12), st.integers(0, 150), st.data())
def test_arrivals_take_the_worst_slots_that_are_not_busy(sizes, experts, budget, data):
    hot_set, layer = make_hot_set(sizes, experts, budget), data.draw(st.integers(0, len(sizes) - 1))
    hot_set.observe(np.array(data.draw(st.lists(st.integers(0, len(sizes) * experts - 1))), int), 1)
    [size_class] = [each for each in hot_set.classes if layer in each.layers]
    table, before = hot_set.slot_table()[layer], hot_set.owner.copy()
    wanted = np.flatnonzero(table == EMPTY)
    taken = admit(hot_set, size_class, layer, wanted, table, ahead=False)
    spared = sorted(set(size_class.slots) - set(table) - set(taken))
    assert set(taken) <= set(size_class.slots) - set(table)
    assert hot_set.slot_table()[layer, wanted[: len(taken)]].tolist() == taken.tolist()
    assert len(taken) == len(wanted) or not spared
    assert all(hot_set.scores[before[taken]] <= hot_set.scores[before[spared]].min(initial=np.inf))


def test_streaming_ahead_spares_the_layers_still_to_come():
    hot_set = make_hot_set([1] * 3, 8, 12)
    hot_set.observe(np.arange(8), 1)
    table = hot_set.slot_table()
    taken = admit(hot_set, hot_set.classes[0], 1, np.arange(4, 8), table[1], ahead=True)
    assert sorted(taken) == table[0, :4].tolist()
