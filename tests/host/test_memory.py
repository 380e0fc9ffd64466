import mmap
import os
from types import SimpleNamespace

import psutil
import pytest

from hotset.host.arena import HUGE_PAGE, Arena, huge_pages_are_cheap
from hotset.host.errors import HotsetError
from hotset.host.memory import available_memory, total_memory
from support.machines import cgroup1, cgroup2, write_tree

MIB, GIB = 1 << 20, 1 << 30


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        pytest.param({}, 20, id="no-group"),
        pytest.param(cgroup2("/a", {"a/memory.max": "max", "a/memory.current": GIB}), 20, id="unlimited"),
        pytest.param(cgroup2("/a", {"a/memory.max": 64 * GIB, "a/memory.current": GIB}), 20, id="machine-is-smaller"),
        pytest.param(cgroup2("/a", {"a/memory.high": GIB, "a/memory.current": 2 * GIB}), 0, id="past-the-limit"),
        pytest.param(
            cgroup2("/a/b", {"a/memory.max": 8 * GIB, "a/memory.current": 6 * GIB, "a/b/memory.max": 4 * GIB}),
            2,
            id="parent-is-fuller",
        ),
        pytest.param(
            cgroup2(
                "/",
                {
                    "memory.max": 8 * GIB,
                    "memory.current": 7 * GIB,
                    "memory.stat": f"anon {GIB}\nactive_file {2 * GIB}\ninactive_file {4 * GIB}",
                },
            ),
            7,
            id="cached-files-are-free",
        ),
        pytest.param(
            cgroup1(
                "/a",
                {
                    "memory/memory.limit_in_bytes": 9223372036854771712,
                    "memory/a/memory.limit_in_bytes": 8 * GIB,
                    "memory/a/memory.usage_in_bytes": 5 * GIB,
                    "memory/a/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
                },
            ),
            5,
            id="version-1",
        ),
    ],
)
def test_available_memory_obeys_control_groups(tmp_path, monkeypatch, files, gibibytes):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * GIB))
    assert available_memory(write_tree(tmp_path, files)) == gibibytes * GIB


def test_available_memory_without_proc(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert total_memory() == os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    assert 0 < available_memory(tmp_path) <= os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


@pytest.mark.parametrize("huge", [True, False])
@pytest.mark.parametrize("size", [0, 1, HUGE_PAGE, 5 * MIB + 3])
def test_an_arena_is_aligned_zeroed_and_writable(size, huge):
    arena = Arena(size, huge)
    assert arena.address % HUGE_PAGE == 0
    assert size == 0 or arena.array.ctypes.data == arena.address
    arena.array[:] += 1
    assert arena.array.sum() == size


def test_an_arena_takes_ram_as_it_is_touched_and_gives_it_back():
    before = psutil.Process().memory_info().rss

    def grown():
        return (psutil.Process().memory_info().rss - before) / MIB

    arena = Arena(GIB)
    arena.array[: 64 * MIB] = 1
    assert grown() == pytest.approx(64, abs=8)
    arena.close()
    assert grown() < 8


def test_a_view_outlives_its_arena():
    arena = Arena(MIB)
    view = arena.array[:4]
    view[:] = 7
    arena.close()
    arena.close()
    assert view.tolist() == [7] * 4


@pytest.mark.parametrize("size", [1 << 60, 1 << 70])
def test_an_arena_that_cannot_be_mapped_says_so(size):
    with pytest.raises(HotsetError, match=r"GiB of RAM.*smaller model"):
        Arena(size)


@pytest.mark.skipif(mmap.PAGESIZE != 4096, reason="the counts below are for pages of 4 KiB")
@pytest.mark.parametrize(
    ("enabled", "defrag", "free_huge_blocks", "cheap"),
    [
        ("always [madvise] never", "defer [madvise] never", 512, True),
        ("always [madvise] never", "defer [madvise] never", 100, False),
        ("always [madvise] never", "[defer] madvise never", 100, True),
        ("[always] madvise never", "defer [madvise] never", 512, False),
        ("always madvise [never]", "defer [madvise] never", 512, False),
    ],
)
def test_huge_pages_are_not_asked_of_fragmented_memory(tmp_path, enabled, defrag, free_huge_blocks, cheap):
    files = {
        "sys/kernel/mm/transparent_hugepage/enabled": enabled,
        "sys/kernel/mm/transparent_hugepage/defrag": defrag,
        "proc/buddyinfo": f"Node 0, zone   Normal {'90000 ' * 9} {free_huge_blocks} 0",
    }
    assert huge_pages_are_cheap(GIB, write_tree(tmp_path, files)) == cheap
