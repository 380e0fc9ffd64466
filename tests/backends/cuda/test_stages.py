"""A model's layers split over several GPUs, and over the CPU and a GPU."""

import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

from hotset import LLM, _native
from hotset.backends.base import StepAbandonedError
from hotset.backends.cuda import gpus
from hotset.backends.cuda.lowering.kernels import CudaKernels
from hotset.backends.gpu import offload
from hotset.backends.gpu.device import CudaError, Stream
from hotset.backends.gpu.launch import blocks
from hotset.backends.pipeline import PipelineBackend
from hotset.engine.requests import output
from hotset.host.errors import HotsetError, ReadError
from hotset.host.placement import Placement
from hotset.plan.segments import split
from support import emulator, inkling
from support.drafts import ENDLESS, from_texts, script_drafts
from support.gpus import feed, open_cuda, row_errors
from support.guesses import assert_slots_hold_their_owners
from support.pipelines import cutting_finely
from support.scripted import Call, random_ids
from support.shapes import WITH_MTP
from support.tiny import EVERY_FAMILY, write_tiny

FLOAT_ERROR = 3e-3
SMALL = {"ctx": 64, "pool_workers": 1, "warm_start": "off", "parallel": 1}


@pytest.fixture
def listing(kind, gpu_in_use, monkeypatch):
    """Gives --device for so many GPUs: unequal emulated ones, or parts of the real one."""
    if kind == "real":
        return lambda count: "cuda:" + ",".join([str(gpu_in_use.index)] * count)

    def choose(index):
        return replace(emulator.GPU, index=index or 0, free=(8 - 2 * (index or 0)) << 30)

    monkeypatch.setattr(gpus, "choose_gpu", choose)
    return lambda count: "cuda:" + ",".join(map(str, range(count)))


def reply(llm, prompt, count):
    """Returns the tokens, the bytes of their logits, and the stats."""
    with mock.patch.object(output, "find_logprobs", lambda logits, token, count: logits.tobytes()):
        call = Call(llm, prompt, max_tokens=count, logprobs=1, seed=5, repeat_penalty=1.2, logit_bias=ENDLESS)
        stats = call.result().stats
    return call.tokens, call.logprobs, stats


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_two_and_three_stages_give_the_bits_of_one(kind, listing, tmp_path, family):
    """The emulator runs a prompt of one token, and one step more. A real GPU's second prompt is also pipelined."""
    shape = {"layers": 3, "hidden": 128, "width": 128, "heads": 2, "kv_heads": 1, "mtp": family in WITH_MTP}
    shape |= inkling.LEAST if family == inkling.FAMILY else {}
    path = write_tiny(tmp_path / "tiny.gguf", family, experts=12, top_k=1, **shape)
    asked = [(random_ids(1), 2)] if kind == "emulated" else [(random_ids(10, 1), 2), (random_ids(35), 20)]
    replies = []
    for count in (1, 2, 3):
        with cutting_finely(9), LLM(path, device=listing(count), deterministic=True, expert_cache=0, **SMALL) as llm:
            assert len(llm.device.layouts) == count
            replies.append([reply(llm, *each)[:2] for each in asked])
    assert replies[1] == replies[2] == replies[0]


@contextmanager
def pipelined(path, device, **options):
    """An LLM that has read one prompt, and so cuts the next. It comes with the backend of each stage."""
    with cutting_finely(2), LLM(path, device=device, **SMALL | {"expert_cache": 0, "spec": "off"} | options) as llm:
        llm.generate(random_ids(2, 1), max_tokens=0)
        yield llm, llm.engine.visit(lambda backend: backend.backends)


def test_stages_work_on_a_prompt_at_once_and_give_the_bits_of_one(listing, case):
    def noting(stage, run_in_turns, batch):
        under_way.add(stage)
        together.append(len(under_way))
        outcome = yield from run_in_turns(batch)
        under_way.remove(stage)
        return outcome

    prompt, under_way, together = case.tokens[:6].tolist(), set(), []
    with LLM(case.path, device=listing(1), deterministic=True, **SMALL) as llm:
        *wanted, _ = reply(llm, prompt, 2)
    with pipelined(case.path, listing(2), deterministic=True) as (llm, stages):
        for index, stage in enumerate(stages):
            stage.run_in_turns = partial(noting, index, stage.run_in_turns)
        *found, _ = reply(llm, prompt, 2)
    assert found == wanted
    assert len(together) == 2 * 3
    assert max(together) == 2


@pytest.mark.parametrize("fault", [StepAbandonedError(), ReadError("The disk failed.")], ids=["abandoned", "lost"])
def test_a_stage_that_gives_up_a_pipelined_prompt_leaves_the_other_as_it_should_be(listing, case, fault):
    """The first stage then has experts on their way."""

    def fail(batch):
        del last.run_in_turns
        yield lambda: True
        raise fault

    prompt = case.tokens[:6].tolist()
    with pipelined(case.path, listing(2), pcie_frac=1) as (llm, (first, last)):
        last.run_in_turns = fail
        with suppress(ReadError):
            llm.generate(prompt, max_tokens=0)
        assert "run_in_turns" not in vars(last)
        llm.engine.visit(lambda _: assert_slots_hold_their_owners(first))
        assert row_errors(llm.logits(prompt[:4]), case.logits).max() < FLOAT_ERROR


def test_drafts_the_prefix_cache_and_the_disk_tier_work_across_a_cut(listing, case):
    prompt = case.tokens[:6].tolist()
    options = SMALL | {"deterministic": True, "expert_cache": 0, "spec": "lookup"}
    with LLM(case.path, device=listing(1), **options) as llm:
        *wanted, _ = reply(llm, prompt, 4)
    with LLM(case.path, device=listing(2), expert_ram="2M", **options) as llm:
        script_drafts(llm, from_texts(prompt + wanted[0]), verified=2)
        *first, stats = reply(llm, prompt, 4)
        *again, later_stats = reply(llm, prompt, 4)
    assert first == again == wanted
    assert stats["accepted_tokens"] > 0
    assert later_stats["cached_tokens"] == 5


def test_a_stalled_stage_runs_again_from_its_inputs(listing, case, monkeypatch, caplog):
    class Sleepy(_native.Doorbell):
        opened = 0

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            Sleepy.opened += 1
            self.stalls = Sleepy.opened == 2

        def serve(self, *arguments):
            time.sleep(0.6 * self.stalls)
            self.stalls = False
            return super().serve(*arguments)

    monkeypatch.setattr(offload, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(_native, "Doorbell", Sleepy)
    with LLM(case.path, device=listing(2), expert_cache=0, pcie_frac=0, **SMALL) as llm:
        logits = llm.logits(case.tokens[:4].tolist())
    assert "the step is run again" in caplog.text
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_a_gpu_that_falls_silent_for_a_while_has_its_stage_run_again(case, monkeypatch, caplog):
    monkeypatch.setattr(offload, "PATIENCE_SECONDS", 0.2)
    segments = split(case.plan, [1])

    def open_stage(index, pool):
        return open_cuda("emulated", segments[index].plan, case.capacity, cached=0, pcie_frac=0.5)

    with closing(PipelineBackend(segments, Placement(None, ()), open_stage)) as backend:
        feed(backend, case.plan, case.tokens, [1])
        silent, device = backend.backends[-1]._mode, backend.backends[-1]._device
        released, serve = threading.Event(), silent.serve
        device._queue(Stream.COMPUTE, released.wait, 60)
        silent.serve = lambda *arguments: (serve(*arguments), released.set())[0]
        caplog.clear()
        logits, _ = feed(backend, case.plan, case.tokens, [1, 1])
    assert "the step is run again" in caplog.text
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_a_stage_that_fails_ends_the_step_and_leaves_the_gpus_usable(listing, case):
    options = SMALL | {"device": listing(2), "expert_cache": 0}
    with LLM(case.path, **options) as llm:
        last = llm.engine.visit(lambda backend: backend.backends[-1]._device)
        last.replay = mock.Mock(side_effect=CudaError("The GPU failed."))
        with pytest.raises(HotsetError, match="The GPU failed"):
            llm.logits(case.tokens[:4].tolist())
    with LLM(case.path, **options) as llm:
        assert row_errors(llm.logits(case.tokens[:4].tolist()), case.logits).max() < FLOAT_ERROR


def test_layers_that_do_not_fit_run_on_the_cpu(gpu_in_use, case, caplog):
    options = SMALL | {"device": "cuda", "expert_cache": 0}
    with LLM(case.path, **options) as llm:
        [(gpu, layout)] = llm.device.layouts
    needed = layout.dense_bytes + layout.scratch_bytes + layout.kv_bytes + layout.cache_bytes + gpu.driver_bytes
    with LLM(case.path, vram=needed - blocks(layout.dense_bytes, 8), **options) as llm:
        assert [str(stage) for stage in llm.device.stages] == ["layer 0 on cpu", f"layers 1 to 2 on cuda:{gpu.index}"]
        logits = [llm.logits(case.tokens[:count].tolist()) for count in (4, 12)]
    assert "so it runs layer 0 on cpu" in caplog.text
    assert max(row_errors(some, case.logits).max() for some in logits) < FLOAT_ERROR


def test_the_emulator_refuses_what_belongs_to_another_gpu():
    one, other = emulator.EmulatedDevice(), emulator.EmulatedDevice()
    stamp = CudaKernels().stamp(one.allocate(8))
    other.load([stamp.kernel])
    with pytest.raises(AssertionError, match="another GPU"):
        other.launch(stamp)
    for use in (other.record, other.order_after, other.await_event):
        with pytest.raises(AssertionError, match="another GPU"):
            use(one.event())
    with pytest.raises(AssertionError, match="another GPU"):
        other.replay(one.capture([]))
    with pytest.raises(AssertionError):
        other.upload(one.allocate(8), np.zeros(1))
