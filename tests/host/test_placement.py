import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset.host.errors import HotsetError
from hotset.host.placement import AFFINITIES, Placement, place_threads
from support.machines import CPU, cgroup1, cgroup2, cores, intel_hybrid, ratings, write_tree

P_CORES, E_CORES = list(range(0, 16, 2)), list(range(16, 24))


@pytest.fixture
def place(tmp_path):
    return lambda files, allowed, *arguments: place_threads(
        *arguments, allowed=allowed, root=write_tree(tmp_path, files)
    )


def cpus(placement):
    return [placement.host, *placement.workers]


@pytest.mark.parametrize(
    ("affinity", "expected"),
    [("auto", P_CORES), ("p-cores", P_CORES), ("all", P_CORES + E_CORES), ("none", [None] * 16)],
)
def test_eight_performance_cores_with_smt_and_eight_efficiency_cores(place, affinity, expected):
    placement = place(intel_hybrid(8, 8), range(24), None, affinity)
    assert (cpus(placement), placement.warnings) == (expected, ())


def test_more_workers_take_efficiency_cores_and_then_siblings_with_the_hosts_last(place):
    assert cpus(place(intel_hybrid(8, 8), range(24), 23)) == P_CORES + E_CORES + list(range(15, 0, -2))


def test_p_cores_never_touches_an_efficiency_core(place):
    placement = place(intel_hybrid(8, 8), range(24), 9, "p-cores")
    assert (cpus(placement), placement.spare) == ([*P_CORES, 15, 13], ())


def test_a_laptop_with_two_performance_cores_uses_the_others_too(place):
    assert cpus(place(intel_hybrid(2, 8), range(12))) == [0, 2, *range(4, 12)]


def test_a_mask_of_efficiency_cores_alone_still_works(place):
    assert cpus(place(intel_hybrid(8, 8), {20, 21}, None, "p-cores")) == [20, 21]


@pytest.mark.parametrize(
    ("allowed", "expected"), [(range(8), [0, 1, 2, 3]), ({0, 4}, [0]), ({1, 4, 5, 7}, [1, 4, 7]), ({6}, [6])]
)
def test_one_thread_a_physical_core_inside_the_mask(place, allowed, expected):
    assert cpus(place(cores((0, 4), (1, 5), (2, 6), (3, 7)), allowed)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        pytest.param(ratings("cpu_capacity", [400, 400, 1024, 950]), [2, 3], id="big-and-little"),
        pytest.param(ratings("cpufreq/cpuinfo_max_freq", [5100, 3300, 5100, 3300]), [0, 2], id="compact-cores"),
        pytest.param(ratings("cpufreq/cpuinfo_max_freq", [5250, 5250, 5750, 5600]), [0, 1, 2, 3], id="favoured-cores"),
        pytest.param(
            ratings("cpu_capacity", [1024] * 4) | ratings("cpufreq/cpuinfo_max_freq", [5100, 5100, 3300, 3300]),
            [0, 1],
            id="capacity-says-nothing",
        ),
    ],
)
def test_kinds_of_core_are_told_by_their_ratings(place, files, expected):
    assert cpus(place(files, range(4), None, "p-cores")) == expected


@pytest.mark.parametrize("files", [{}, {f"{CPU}0/topology/thread_siblings_list": "-,x", f"{CPU}1/cpu_capacity": "?"}])
def test_without_a_usable_sysfs_each_cpu_is_a_core(place, files):
    assert place(files, range(3)) == Placement(0, (1, 2))


def version_1_quota(folder, quota):
    return {f"cpu,cpuacct/{folder}cpu.cfs_quota_us": quota, f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        pytest.param(cgroup2("/", {"cpu.max": "150000 100000"}), 1, id="rounded-down"),
        pytest.param(cgroup2("/", {"cpu.max": "20000 100000"}), 1, id="at-least-one"),
        pytest.param(cgroup2("/", {"cpu.max": "6400000 100000"}), 8, id="mask-is-smaller"),
        pytest.param(cgroup2("/a", {"a/cpu.max": "max 100000"}), 8, id="unlimited"),
        pytest.param(cgroup2("/a/b", {"a/cpu.max": "150000 50000", "a/b/cpu.max": "600000 100000"}), 3, id="parent"),
        pytest.param(cgroup2("/a", {"b/cpu.max": "100000 100000"}), 8, id="another-group"),
        pytest.param(cgroup2("/pod/a", {"a/cpu.max": "200000 100000"}, top="/pod"), 2, id="subtree-mounted"),
        pytest.param(cgroup1("/a", version_1_quota("a/", -1)), 8, id="v1-unlimited"),
        pytest.param(cgroup1("/a/b", version_1_quota("a/", 400_000) | version_1_quota("a/b/", -1)), 4, id="v1-parent"),
        pytest.param(cgroup1("/docker/f00", version_1_quota("", 250_000), top="/docker/f00"), 2, id="v1-container"),
    ],
)
def test_threads_are_the_smaller_of_mask_and_quota(place, files, threads):
    placement = place(files, range(8))
    assert (cpus(placement), placement.spare) == (list(range(threads)), tuple(range(threads, 8)))


@pytest.mark.parametrize(
    ("files", "allowed", "cause"),
    [({}, range(2), "mask leave 2"), (cgroup2("/", {"cpu.max": "250000 100000"}), range(8), "quota is 2.5")],
)
def test_workers_past_the_allowance_are_honoured_unpinned_with_a_warning(place, files, allowed, cause):
    placement = place(files, allowed, 4)
    assert cpus(placement) == [None] * 5
    (warning,) = placement.warnings
    assert "--pool-workers 4" in warning
    assert cause in warning
    assert "--pool-workers 1." in warning


@pytest.mark.parametrize(
    ("workers", "affinity", "flag"),
    [(-1, "auto", "--pool-workers"), (10**9, "auto", "--pool-workers"), (1, "fast", "--pool-affinity")],
)
def test_bad_flags_are_named(workers, affinity, flag):
    with pytest.raises(HotsetError, match=flag):
        place_threads(workers, affinity)


def test_this_machine_gets_cpus_that_it_has():
    assert set(cpus(place_threads())) <= os.sched_getaffinity(0)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("hybrid"), intel_hybrid(8, 8))


@settings(derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 23), min_size=1), st.none() | st.integers(0, 30), st.sampled_from(AFFINITIES))
def test_no_cpu_is_given_twice_or_outside_the_mask(hybrid, allowed, workers, affinity):
    placement = place_threads(workers, affinity, allowed=allowed, root=hybrid)
    given_out = [cpu for cpu in [*cpus(placement), *placement.spare] if cpu is not None]
    assert len(given_out) == len(set(given_out) & allowed)
    assert workers in (None, len(placement.workers))
