"""Experts read from disk give the same bits, cost what the counters say, and fail one request at a time."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from hotset import LLM, HotsetError
from hotset.backends.cpu import available_isas
from hotset.backends.memory import RESERVE
from hotset.engine.loading import devices
from hotset.experts import host as experts
from hotset.experts.disk import DiskTier
from hotset.experts.saved import SavedHotSet
from hotset.host.errors import ReadError
from support.tiny import write_tiny

SHAPE = {"layers": 3, "experts": 40, "top_k": 10, "hidden": 128, "head": 32, "width": 96}
TOKENS = np.random.default_rng(0).integers(0, 256, 500).tolist()
SECTORS = 3 * 2 * 4096  # the most that alignment adds to an expert


def mixed(name):
    """Two sizes of expert, and both float and quantised matrices."""
    return "F16" if "1.ffn_down" in name else "Q4_0" if "gate_exps" in name else "Q8_0"


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("disk") / "split.gguf", formats=mixed, shard_tensors=8, **SHAPE)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("disk") / "plain.gguf", formats="Q8_0", **SHAPE)


@pytest.fixture(params=["direct", "buffered"])
def reads(request, monkeypatch):
    monkeypatch.setattr(experts, "DiskTier", partial(DiskTier, direct=request.param == "direct"))


def opened(path, **options):
    return LLM(path, **{"device": "cpu", "spec": "off", "temperature": 0, "pool_workers": 1} | options)


def answers(llm):
    """Of a prefill batch, and of batches of one row."""
    return llm.logits(TOKENS[:40]).tobytes(), llm.generate(TOKENS[40:45], max_tokens=12).tokens


def least_budget(path):
    with pytest.raises(HotsetError, match="too little") as refusal:
        opened(path, expert_ram=0)
    return int(re.search(r"--expert-ram (\d+)K or more", str(refusal.value))[1]) << 10


def totals(llm):
    counters = llm.engine.counters()
    return Counter(counters.prefill.counters) + Counter(counters.decode.counters)


def process_reads():
    return int(re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.parametrize("isa", available_isas())
def test_logits_are_the_same_bits_at_every_budget(split, reads, isa):
    with opened(split, isa=isa) as llm:
        expected, whole = answers(llm), llm.model.plan.expert_bytes
    for budget in (least_budget(split), whole // 10, whole // 4, whole // 2):
        with opened(split, isa=isa, expert_ram=budget) as llm:
            assert answers(llm) == expected
            assert llm.device.memory.expert_ram <= budget
            assert totals(llm)["disk_bytes"] > 0


def test_one_byte_less_than_the_stated_figure_is_refused(split):
    least = least_budget(split)
    with pytest.raises(HotsetError, match=f"{least} bytes"):
        opened(split, expert_ram=least - 1)


def test_it_turns_on_by_itself_and_says_so(plain, monkeypatch, caplog):
    with opened(plain, ctx=512) as llm:
        expected, memory = answers(llm), llm.device.memory

    # The tier's own scratch is more than these few experts, so it is left out of the sum.
    free = RESERVE + sum(memory.ram.values()) - memory.ram["prefix_cache"] - memory.ram["experts"] // 2
    monkeypatch.setattr(devices, "available_memory", lambda: free)
    monkeypatch.setattr("hotset.backends.cpu.provider.wave_bytes", lambda *_: 0)
    with caplog.at_level("INFO", "hotset"), opened(plain, ctx=512) as llm:
        assert answers(llm) == expected
        assert 0.3 < llm.device.memory.expert_ram / memory.ram["experts"] <= 0.5
    assert re.search("do not fit .* from disk", caplog.text)


def test_bytes_read_are_misses_times_the_size_of_an_expert(plain):
    with plain.open("rb") as file:
        os.fsync(file.fileno())
    with opened(plain, expert_ram="1M") as llm:
        answers(llm)  # whatever Python loads lazily is loaded now
        before, earlier = process_reads(), totals(llm)
        stats = llm.generate(TOKENS[:60], max_tokens=100).stats
        read, counted = process_reads() - before, totals(llm) - earlier
        size = llm.model.plan.expert_layers[0].experts[0].nbytes
    misses = counted["ram_uses"] - counted["ram_hits"]
    assert misses * size <= counted["disk_bytes"] <= misses * (size + SECTORS)
    assert 0 < stats["hit_rate"] == stats["ram_hit_rate"] < 1
    assert stats["terms_ms"]["disk_wait"] > 0
    assert counted["disk_awaited"] <= counted["disk_bytes"]
    if not read:
        pytest.skip("the temporary folder is on no disk that /proc/self/io counts")
    assert read == pytest.approx(counted["disk_bytes"], rel=0.02)


def test_a_chunk_reads_each_expert_once_with_a_single_slot(plain):
    """The chunk has more uses than the experts op takes at a time."""
    with opened(plain, expert_ram=least_budget(plain)) as llm:
        llm.generate(TOKENS, max_tokens=1)
        assert llm.engine.counters().prefill.steps == 1
        counted, size = totals(llm), llm.model.plan.expert_layers[0].experts[0].nbytes
    assert 100 < counted["ram_uses"] <= 3 * 40
    assert counted["disk_bytes"] <= counted["ram_uses"] * (size + SECTORS)
    assert counted["disk_awaited"] == counted["disk_bytes"]  # with one slot, no read is hidden behind other work


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize(("spoil", "words"), [(truncate, "has changed"), (overwrite, "has changed"), (None, "deleted")])
def test_a_spoiled_file_fails_the_request_and_leaves_no_false_hit(plain, tmp_path, reads, spoil, words):
    path = Path(shutil.copy2(plain, tmp_path / "model.gguf"))
    with opened(plain) as llm:
        expected = answers(llm)
    with opened(path, expert_ram="3M") as llm:
        llm.generate(TOKENS[:1], max_tokens=1)
        spoil(path) if spoil else path.rename(tmp_path / "away")
        for _ in range(3):
            with pytest.raises(ReadError, match=f"model.gguf: cannot read an expert .*{words}"):
                llm.generate(TOKENS[:40], max_tokens=4)
        shutil.copy2(plain, path) if spoil else (tmp_path / "away").rename(path)  # with its old time
        assert answers(llm) == expected
        assert llm.engine.counters().pages_in_use == 0


@pytest.mark.parametrize("family", ["qwen4exp", "gpt-oss", "glm4moe"])
def test_state_biases_and_drafts_survive_lost_batches(tmp_path, family):
    drafts = family != "gpt-oss"
    path = write_tiny(tmp_path / "model.gguf", family, formats="Q8_0", mtp=drafts, hidden=128, width=64)
    with opened(path) as llm:
        expected = answers(llm)
    with opened(path, expert_ram="100K", spec="mtp" if drafts else "off", parallel=1) as llm:
        assert answers(llm) == expected
        path.rename(tmp_path / "away")
        for _ in range(12):  # more than there are slots of state
            with pytest.raises(ReadError):
                llm.generate(TOKENS[40:90], max_tokens=4)
        (tmp_path / "away").rename(path)
        assert answers(llm) == expected


def test_a_short_read_is_an_error(plain, tmp_path, reads, monkeypatch):
    path = Path(shutil.copy2(plain, tmp_path / "model.gguf"))

    def cut_short(*arguments, build=experts.DiskTier):
        truncate(path)  # before the tier opens it, so that it is never seen to change
        return build(*arguments)

    monkeypatch.setattr(experts, "DiskTier", cut_short)
    monkeypatch.setattr("hotset.backends.cpu.program.fill", lambda *_: None)  # the dense weights are read later
    monkeypatch.setattr("hotset.weights.tensor.Tensor.floats", lambda tensor: np.ones(tensor.shape, np.float32))
    with opened(path, expert_ram="3M") as llm, pytest.raises(ReadError, match="ends too soon"):
        llm.logits(TOKENS[:40])


def test_the_saved_hot_set_warms_the_next_start(plain, tmp_path):
    def misses(path):
        with opened(path, expert_ram="3M") as llm:
            llm.generate(TOKENS[:2], max_tokens=1)
            return totals(llm)["ram_uses"] - totals(llm)["ram_hits"]

    assert misses(plain) >= 30
    assert misses(shutil.copy(plain, tmp_path / "moved.gguf")) == 0
    assert misses(write_tiny(tmp_path / "other.gguf", formats="Q8_0", seed=1, **SHAPE)) >= 30


def test_a_damaged_hot_set_is_ignored_with_a_warning(plain, caplog):
    with opened(plain, expert_ram="1M") as llm:
        expected, saved = answers(llm), SavedHotSet(llm.model.plan)
    good, generator = saved.path.read_bytes(), np.random.default_rng(0)
    flipped = [
        good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in (0, 8, *generator.integers(len(good), size=40))
    ]
    for damaged in (b"", good[:-1], good + b"\0", generator.bytes(len(good)), *flipped):
        caplog.clear()
        saved.path.write_bytes(damaged)
        assert saved.load() is None
        assert "Ignoring the saved hot set" in caplog.text
    with opened(plain, expert_ram="1M") as llm:
        assert answers(llm) == expected
    assert saved.path.read_bytes() == good


def test_a_hot_set_that_cannot_be_saved_is_only_a_warning(plain, tmp_path, caplog):
    (tmp_path / "cache").write_text("in the way")
    with opened(plain, expert_ram="1M") as llm:
        answers(llm)
    assert "could not be saved" in caplog.text


def test_granite_stays_under_750_mb(granite, tmp_path):
    flags = ["--device", "cpu", "--expert-ram", "300M", "--ctx", "512", "--max-tokens", "8"]
    script = "from hotset.cli import invoke; import sys; invoke(sys.argv[1:]); print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", script, "run", "-m", granite, *flags, "Count on: " + "one two three four " * 100]
    output = subprocess.check_output(command, text=True, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})
    assert 400e6 < 1024 * int(re.search(r"VmHWM:\s*(\d+)", output)[1]) < 750e6
