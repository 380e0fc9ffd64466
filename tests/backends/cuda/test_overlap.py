"""Steps that the GPU begins before the engine has seen the last one's tokens give what one step at a time gives."""

import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from hotset import LLM
from hotset.backends.gpu import offload
from hotset.backends.gpu.backend import GpuBackend
from hotset.backends.gpu.overlap import OverlapRunner
from hotset.engine.requests import output
from hotset.engine.scheduling import lookahead
from hotset.host.errors import ReadError
from hotset.plan.ops import CacheKind
from support.drafts import ENDLESS
from support.scripted import Call
from support.tiny import write_tiny

SAMPLED = {"temperature": 0.9, "seed": 7, "repeat_penalty": 1.3, "frequency_penalty": 0.7, "logit_bias": ENDLESS}
MODES = {"resident": {}, "offloaded": {"expert_cache": "3M"}}
MODES["split"] = MODES["offloaded"] | {"device": "cuda:0,0"}


@contextmanager
def counting_steps_begun_ahead(mode):
    owner, name = (GpuBackend, "submit_ahead") if mode == "split" else (OverlapRunner, "_run_ahead")
    with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        yield spy


def open_llm(case, device="cuda", **options):
    return LLM(case.path, device=device, ctx=64, spec="off", pool_workers=1, warm_start="off", **options)


def replies(llm, case):
    """Two replies that cross a page's edge: one with penalties, a mask and its logits, and one that a token stops."""
    with mock.patch.object(output, "find_logprobs", lambda logits, token, count: logits.tobytes()):
        first = Call(llm, case.tokens[:29].tolist(), max_tokens=5, min_tokens=3, logprobs=1, **SAMPLED)
        first.result()
    second = Call(llm, case.tokens[:29].tolist(), stop_token_ids=first.tokens[2:3], max_tokens=6, **SAMPLED)
    return first.tokens, first.logprobs, second.result().tokens, first.result().stats


@pytest.mark.parametrize("mode", MODES)
def test_tokens_and_logits_are_those_of_one_step_at_a_time(gpu_in_use, case, mode, monkeypatch):
    monkeypatch.setattr(offload, "PATIENCE_SECONDS", 10)  # no step is begun after one that a busy machine has voided
    with open_llm(case, deterministic=True, **MODES[mode]) as llm:
        llm.generate(case.tokens[:29].tolist(), max_tokens=0)
        with counting_steps_begun_ahead(mode) as ahead:
            *got, stats = replies(llm, case)
        with mock.patch.object(GpuBackend, "can_submit_ahead", return_value=False):
            *wanted, _ = replies(llm, case)
    assert got == wanted
    assert ahead.call_count == 3 + 2  # the last of them is dropped
    assert min(stats["terms_ms"].values()) >= 0
    assert (stats["hit_rate"] < 1) == (mode != "resident")


@pytest.mark.parametrize("mode", ["resident", "offloaded"])
def test_an_ngram_table_is_read_while_the_first_layer_runs_and_may_fail(gpu_in_use, tmp_path, mode, monkeypatch):
    def fail_once(*arguments):
        monkeypatch.setattr(lookahead, "_gather_ngrams", gather)
        raise ReadError("The table is gone.")

    def reply():
        with mock.patch.object(output, "find_logprobs", lambda logits, token, count: logits.tobytes()):
            call = Call(llm, [7, 80, 9], max_tokens=4, logprobs=1, **SAMPLED)
            return call.result().tokens, call.logprobs

    case = SimpleNamespace(path=write_tiny(tmp_path / "tiny.gguf", "qwen4exp", experts=32, ngram_layer=1))
    gather = lookahead._gather_ngrams
    monkeypatch.setattr(offload, "PATIENCE_SECONDS", 10)
    with open_llm(case, deterministic=True, **({"expert_cache": 0} if mode == "offloaded" else {})) as llm:
        with mock.patch.object(GpuBackend, "can_submit_ahead", return_value=False):
            wanted = reply()
        monkeypatch.setattr(lookahead, "_gather_ngrams", fail_once)
        with pytest.raises(ReadError, match="is gone"):
            llm.generate([5, 6], max_tokens=4, **SAMPLED)
        with counting_steps_begun_ahead(mode) as ahead:
            assert reply() == wanted
    assert ahead.call_count == 2


def test_pages_can_be_staged_between_steps_that_overlap(gpu_in_use, case, monkeypatch):
    def read_and_submit(backend, batch, overlap):
        page = int(batch.pages[0])  # it is full, so no step writes it
        wanted = backend.read_page(page)
        ahead.append(backend._overlap.running_ahead)
        assert backend.read_pages([page])[0].tobytes() == wanted.tobytes()
        assert not backend._overlap.running_ahead
        backend.write_page(page, 0 * wanted)
        backend.write_pages([page], [wanted], CacheKind.FULL)
        submit(backend, batch, overlap)

    def reply():
        return Call(llm, case.tokens[:33].tolist(), max_tokens=4, **SAMPLED).result().tokens

    ahead, submit = [], GpuBackend.submit_overlapped
    with open_llm(case, deterministic=True) as llm:
        wanted = reply()
        monkeypatch.setattr("hotset.backends.gpu.backend.STAGED_BYTES", 0)
        monkeypatch.setattr(GpuBackend, "submit_overlapped", read_and_submit)
        assert reply() == wanted
    assert any(ahead)


def test_a_step_that_was_begun_ahead_and_is_void_is_run_again(gpu_in_use, case, caplog):
    def oversleep(self, step, records):
        """No worker answers, and the host comes late."""
        monkeypatch.undo()
        self.delegate(step, records._replace(stop=0))
        time.sleep(1.5 * offload.PATIENCE_SECONDS + 0.5)

    def logits(llm):
        call = Call(llm, case.tokens[:1].tolist(), max_tokens=4, temperature=0, logprobs=1)
        return call.result().tokens, call.logprobs

    with open_llm(case, expert_cache=0, pcie_frac=0) as llm, pytest.MonkeyPatch.context() as monkeypatch:
        wanted = logits(llm)
        monkeypatch.setattr(offload.Offloaded, "delegate", oversleep)
        assert logits(llm) == wanted
    assert "the step is run again" in caplog.text
