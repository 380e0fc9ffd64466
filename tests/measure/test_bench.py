import hashlib
import json
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from itertools import pairwise

import numpy as np
import pytest

from hotset import LLM, _native
from hotset.cli.bench import print_markdown, print_plain
from hotset.cli.output import markdown_table
from hotset.engine.stats import Tally
from hotset.host.spans import Span
from hotset.measure.anatomy import Term, largest_term, step_terms
from hotset.measure.ceilings import Ceilings, disk_rate, pcie_mode
from hotset.measure.load import load_warnings
from hotset.measure.profile import Profile, check_writable, write_trace
from hotset.measure.session import Session, run_warnings
from hotset.measure.workload import REPETITIVE, Prompts, Workload, repetition
from hotset.models import load_model
from hotset.weights.gguf import ModelFile
from support.machines import write_tree
from support.shapes import LATER_FAMILIES
from support.tiny import IM_END, IM_START, write_tiny

SMALL = ["--prompt-tokens", 80, "--tokens", 24]


@pytest.fixture
def known_ceilings(monkeypatch):
    monkeypatch.setattr("hotset.measure.bench.measure_ceilings", lambda path, gpu: Ceilings(20.0, 2, 1.0))


def test_the_report_and_the_trace_agree_with_the_runs(say, tiny, tmp_path, capsys):
    flags = ["--runs", 3, "--pool-workers", 1, "--spec", "off", "--trace", tmp_path / "trace.json", "--json"]
    report = say("bench", "-m", tiny, *SMALL, *flags)
    for name in ("prefill", "decode"):
        low, middle, high = sorted(run[f"{name}_tok_s"] for run in report["runs"])
        assert (report[f"{name}_tok_s"], report[f"{name}_range"]) == (middle, [low, high])
    assert report["rounds"] == 3 * 23
    terms = {term["name"]: term for term in report["terms"]}
    assert sum(term["ms"] for term in terms.values()) == pytest.approx(report["round_ms"], rel=0.003)
    pool, plan = terms["expert pool"], load_model(ModelFile.open(tiny)).plan
    assert {part["name"] for part in pool["parts"]} == {"gate/up", "down", "sort and sum"}
    assert sum(part["ms"] for part in pool["parts"]) == pytest.approx(pool["ms"])
    chosen = sum(op.ids.width * op.experts[0].nbytes for op in plan.expert_layers)
    least = chosen / report["ceilings"]["ram"] / 1e6  # so small a model may beat that from the processor's cache
    assert pool["ceiling_ms"] == (pytest.approx(least) if least <= pool["ms"] else None)
    assert {part["name"] for part in terms["dense"]["parts"]} >= {"projections", "attention", "routing", "head"}

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    host = [event for event in events if event["ph"] == "X" and tracks[event["tid"]] == "host"]
    assert sum(event["name"] == "decode x1" for event in host) == 23
    assert sum(event["name"] == "down" for event in host) >= 24 * len(plan.expert_layers)
    ends = []  # Perfetto drops a span that crosses the edge of another on its track
    for event in host:
        begin, end = round(1e3 * event["ts"]), round(1e3 * (event["ts"] + event["dur"]))
        ends = [*(other for other in ends if other > begin), end]
        assert all(outer >= inner for outer, inner in pairwise(ends))

    for show in (print_plain, print_markdown):
        show(report)
        printed = capsys.readouterr().out
        wanted = ("--pool-workers 1 --spec off", report["machine"]["version"], "█", "(RAM)", "2x faster: at most +")
        assert all(text in printed for text in wanted)
    assert "| --- | --- |" in printed


def test_workers_have_tracks_and_nothing_is_recorded_unasked(until):
    memory = np.zeros(32 * _native.READ_PIECE, np.uint8)
    with closing(_native.Pool(None, [None])) as pool:

        def traced():
            _native.start_trace()
            _native.touch_memory(pool, memory)
            return _native.stop_trace()

        assert {span[:2] for span in until(traced)} == {("work", 1)}
    _native.stop_trace()
    with closing(_native.Pool(None, [None])) as pool:
        _native.touch_memory(pool, memory)
    assert _native.stop_trace() == []


@pytest.mark.parametrize("family", ["llama", *LATER_FAMILIES])
@pytest.mark.usefixtures("known_ceilings")
def test_every_family_is_benched_within_its_own_context(say, tmp_path, family):
    path = write_tiny(tmp_path / "model.gguf", family, context=64)
    report = say("bench", "-m", path, "--runs", 1, "--pool-workers", 0, "--json")
    assert (report["prompt_tokens"], report["tokens"]) == (32, 32)
    assert ("expert pool" in {term["name"] for term in report["terms"]}) == (family != "llama")


@pytest.mark.usefixtures("known_ceilings")
def test_a_model_on_disk_gets_a_disk_term_and_leaves_no_hot_set(say, tiny, tmp_path):
    half = load_model(ModelFile.open(tiny)).plan.expert_bytes // 2
    flags = ["bench", "-m", tiny, *SMALL, "--runs", 1, "--pool-workers", 0, "--expert-ram", half, "--json"]
    assert {term["name"]: term["limit"] for term in say(*flags)["terms"]}["disk wait"] == "disk"
    assert not list(tmp_path.glob("cache/hotset/hot-sets/*"))
    say(*flags, "--warm-start", "auto")
    assert list(tmp_path.glob("cache/hotset/hot-sets/*"))


@pytest.mark.usefixtures("known_ceilings")
def test_planted_a_loop_is_flagged_and_varied_text_is_not(say, tiny):
    flags = ["bench", "-m", tiny, *SMALL, "--runs", 2]
    assert "Repetitive output in 2 of 2 runs" in say(*flags, "--logit-bias", "97=100")
    assert "Repetitive" not in say(*flags, "--temperature", 2)


def test_planted_a_loops_hit_rate_is_set_beside_that_of_the_other_runs(trial):
    looped = trial({}, 90, tokens=[*range(8)] * 8, counters={"expert_uses": 100, "expert_hits": 76}).run
    varied = trial({}, 40, counters={"expert_uses": 100, "expert_hits": 35}).run
    [warning] = run_warnings([looped, varied, varied])
    assert "Those runs had 90.0 tok/s and a hit rate of 76%; the others had 40.0 tok/s and a hit rate of 35%" in warning


@contextmanager
def spinning_thread():
    """Like a native pool's, it spins without the GIL."""
    stop, data = threading.Event(), bytes(1 << 22)

    def spin():
        while not stop.is_set():
            hashlib.sha256(data)

    thread = threading.Thread(target=spin, name="rival-pool")
    thread.start()
    try:
        yield "Another pool is spinning in this process: rival-pool took"
    finally:
        stop.set()
        thread.join()


@contextmanager
def spinning_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield f"(pid {process.pid})"
        finally:
            process.kill()


@pytest.mark.parametrize("rival", [spinning_thread, spinning_process])
def test_planted_a_spinning_rival_is_named(tiny, until, rival):
    with closing(Session(str(tiny), {"device": "cpu", "spec": "off"}, Workload(16, 1000))) as session:
        assert [each for each in session.run(1).rivals if each.kind == "thread"] == []
        with rival() as name:
            until(lambda: any(name in text for each in session.run(1).rivals for text in load_warnings([[each]])))


def test_prompts_have_the_length_asked_for_and_differ(tiny, tmp_path):
    no_chat = {"tokenizer.chat_template": "{{ raise_exception('A base model') }}"}  # with none, it would get ours
    base = write_tiny(tmp_path / "base.gguf", metadata=no_chat)
    for path in (tiny, base):
        with LLM(path, device="cpu", pool_workers=0) as llm:
            prompts = Prompts(llm)
            assert all(len(prompts.make(3, length)) == length for length in (*range(1, 70), 512, 20_000))
            made = [prompts.make(number, 2000) for number in range(30)]
        assert len({tuple(prompt[:32]) for prompt in made}) == 30
        assert max(map(repetition, made)) < REPETITIVE
        assert (made[0][0] == IM_START and IM_END in made[0][-16:]) == (path == tiny)


def test_only_the_main_models_decoding_counts_towards_the_split():
    spans = [("prefill x9", 0, 10), ("down", 1, 9), ("decode x1", 10, 20), ("down", 11, 13), ("drafter", 14, 19)]
    profile = Profile([*(Span("host", *each) for each in (*spans, ("down", 15, 18))), Span("GPU", "down", 11, 12)])
    assert profile.host_seconds()["down"] == 2


def test_the_bound_is_amdahls():
    pool = Term("pool", 30, parts=[Term("gate/up", 17), Term("down", 13, ceiling_ms=3)])
    bound = largest_term([pool, Term("GPU wait", 20, ceiling_ms=10)])
    assert (bound.term, bound.share) == ("GPU wait", 0.4)
    assert (bound.twice_as_fast, bound.at_ceiling) == pytest.approx((0.25, 0.25))
    others = [Term(str(index), 8.7) for index in range(10)]
    assert str(largest_term([Term("down", 13), *others])).endswith("down 2x faster: at most +7%.")


def test_each_term_is_set_against_the_ceiling_that_binds_it(tiny):
    seconds = {"expert_pool": 0.04, "gpu_wait": 0.03, "disk_wait": 0.02}
    tally = Tally(
        10, 10, 0.1, seconds, {"pool_bytes": 6e8, "link_bytes": 1e8, "disk_bytes": 3e7, "disk_seconds": 0.025}
    )
    ceilings, plan = Ceilings(40, 8, 2, 20, 30, 15), load_model(ModelFile.open(tiny)).plan
    pool, *others = step_terms(tally, plan, 0, {"gate/up": 3, "down": 1}, ceilings, {"attention": 2.5, "experts": 0.5})
    found = {term.name: (term.ms, term.ceiling_ms) for term in (pool, *pool.parts, *others)}
    wanted = {"expert pool": (4, 2), "gate/up": (3, 4 / 3), "down": (1, 2 / 3), "GPU wait": (3, 2.5)}
    wanted |= {"disk wait": (2, 1), "untimed": (1, None)}
    assert found == {name: pytest.approx(pair) for name, pair in wanted.items()}


@pytest.mark.parametrize("streams", [1, 4, 8])
def test_the_ram_probe_reads_every_line_once(streams):
    words = np.random.default_rng(0).integers(0, 1 << 40, 5 * _native.READ_PIECE // 8)
    with closing(_native.Pool(None, [None])) as pool:
        assert _native.read_memory(pool, words.view(np.uint8), streams) == words[::8].sum()
        with pytest.raises(ValueError, match="whole number of pieces"):
            _native.read_memory(pool, words.view(np.uint8)[:-1], streams)


def test_what_cannot_be_measured_is_not_made_up(tmp_path):
    assert disk_rate(tmp_path / "gone") is pcie_mode("0000:01:00.0", tmp_path) is None
    link = {"current_link_speed": "8.0 GT/s PCIe", "current_link_width": 4}
    link |= {"max_link_speed": "16.0 GT/s PCIe", "max_link_width": 16}
    write_tree(tmp_path / "sys/bus/pci/devices/0000:01:00.0", link)
    assert pcie_mode("0000:01:00.0", tmp_path) == "8.0 GT/s x4 of a possible 16.0 GT/s x16"


def test_a_models_name_stays_text_in_markdown():
    assert markdown_table([["model"], ["a|b\n<i>*"]]).splitlines()[2] == r"| a\|b \<i>\* |"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", 1], "--tokens cannot be '1'"),
        (["--runs", 0], "--runs cannot be '0'"),
        (["--json", "--markdown"], "Give one of them"),
        (["--prompt-tokens", 4090, "--tokens", 10], "needs a context of 4100 tokens, and this one is 4096"),
        (["--trace", "/no/such/folder/trace.json"], "--trace cannot be"),
        (["--trace", "~nobody9/trace.json"], "--trace cannot be"),
        (["--trace", "/proc/trace.json"], "cannot be written"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_are_read(say, tiny, monkeypatch, flags, message):
    monkeypatch.delattr("hotset.llm.Engine")
    assert message in say("bench", "-m", tiny, *flags, status=2)


def test_a_trace_replaces_only_an_earlier_one(say, tiny, tmp_path):
    write_trace(path := tmp_path / "trace.json", [Span("host", "decode x1", 0, 1)])
    check_writable(path)
    assert "is not a trace" in say("bench", "-m", tiny, "--trace", tiny, status=2)
