"""The `ab` rule, on simulated timings."""

import math
import random
from collections import Counter

import pytest

from hotset.measure.verdict import Estimate, compare, interleave, t_quantile


def simulate(seed, runs, gain=1.0, noise=0.2, noise_of_b=None, stalls=0.0):
    """Each run has its own noise, over a machine that slows steadily and also wanders, and prompts that differ."""
    generator, level = random.Random(seed), 0.0
    prompts = [generator.gauss(0, 0.3) for _ in range(runs + 1)]

    def run(arm, number):
        nonlocal level
        level += generator.gauss(-0.1 * noise, 0.15 * noise)
        own = generator.gauss(0, noise_of_b or noise if arm == "b" else noise) - (generator.random() < stalls)
        return math.exp(level + prompts[number] + own) * (gain if arm == "b" else 1)

    return compare(*interleave(runs, run).values())


def verdicts(runs, trials=1000, **options):
    return Counter(simulate(seed, runs, **options).change.verdict for seed in range(trials))


@pytest.mark.parametrize("runs", [2, 3, 5, 8, 20])
@pytest.mark.parametrize("stalls", [0, 0.05])
def test_equal_arms_are_called_different_in_at_most_one_trial_of_twenty(runs, stalls):
    assert verdicts(runs, stalls=stalls)["no difference"] >= 950


def test_an_arm_that_is_only_noisier_is_seldom_called_different():
    assert verdicts(8, noise=0.1, noise_of_b=0.2)["no difference"] >= 935  # 950, give or take two standard errors


@pytest.mark.parametrize(("noise", "runs"), [(0.02, 4), (0.05, 7), (0.1, 17), (0.2, 60)])
def test_the_documented_runs_see_ten_percent_four_times_in_five(noise, runs):
    found = verdicts(runs, gain=1.1, noise=noise)
    assert found["faster"] >= 800
    assert found["slower"] == 0


def test_the_runs_that_it_asks_for_suffice():
    asked = simulate(0, 400, noise=0.1).runs_to_see(0.1)
    assert 750 <= verdicts(asked, gain=1.1, noise=0.1)["faster"] <= 920


def test_steady_drift_cancels():
    clock = iter(range(100))
    change = compare(*interleave(4, lambda arm, _: 0.9 ** next(clock) * (1.2 if arm == "b" else 1)).values()).change
    assert change.ratio == pytest.approx(1.2)


def test_baselines_that_disagree_widen_the_interval():
    assert compare([100] * 4, [110] * 4, [100] * 4).change.verdict == "faster"
    assert compare([80, 125] * 2, [110] * 4, [125, 80] * 2).change.verdict == "no difference"


def test_the_order_turns_around():
    order = []
    interleave(2, lambda arm, number: order.append(f"{arm}{number}"))
    assert order == ["a1", "b1", "control1", "control2", "b2", "a2"]


@pytest.mark.parametrize(
    ("estimate", "verdict"),
    [
        ((1.04, 1.01, 1.07), "faster"),
        ((0.96, 0.93, 0.99), "slower"),
        ((1.02, 1.01, 1.03), "no difference"),
        ((0.98, 0.97, 0.99), "no difference"),
        ((1.5, 0.99, 2.2), "no difference"),
    ],
)
def test_a_verdict_needs_both_the_interval_and_three_percent(estimate, verdict):
    assert Estimate(*estimate).verdict == verdict


def test_t_quantiles_are_the_tables():
    quantiles = [t_quantile(freedom) for freedom in (1, 2, 3, 4, 9, 30, 999)]
    assert quantiles == pytest.approx([12.706, 4.303, 3.182, 2.776, 2.262, 2.042, 1.962], abs=1e-3)
