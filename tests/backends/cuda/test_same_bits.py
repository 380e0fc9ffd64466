"""Under --deterministic a request's logits do not depend on the prefix cache, its neighbours or a pause."""

import threading
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from hotset import LLM
from hotset.backends.cuda.lowering import attention as attention_ops
from hotset.engine.requests import output
from support.drafts import ENDLESS, from_texts, script_drafts
from support.gpus import open_cuda
from support.logits import capacity_for, sequence_batch
from support.scripted import Call, random_ids
from support.tiny import write_tiny

SHAPE = {"hidden": 128, "width": 128, "heads": 2, "kv_heads": 1}


@pytest.fixture(autouse=True)
def whole_logits(monkeypatch):
    """Events carry the bytes of each token's logits in place of its logprobs."""
    monkeypatch.setattr(output, "find_logprobs", lambda logits, token, count: logits.tobytes())


@pytest.fixture
def open_llm(gpu_in_use, tmp_path):
    def make(family, with_mtp=False, **options):
        path = write_tiny(tmp_path / f"{family}.gguf", family, mtp=with_mtp, **SHAPE)
        options = {"expert_cache": "1M", "pool_workers": 0, "spec": "off", "warm_start": "off", "ctx": 256} | options
        return LLM(path, device="cuda", deterministic=True, **options)

    return make


def call(llm, prompt, max_tokens=2):
    return Call(llm, prompt, logprobs=0, max_tokens=max_tokens, temperature=0, logit_bias=ENDLESS)


def logits(call):
    call.result()
    return call.logprobs


def together(llm, *asked):
    """Submits them all before the engine's next step."""
    held, go = threading.Event(), threading.Event()
    holder = threading.Thread(target=llm.engine.visit, args=(lambda _: (held.set(), go.wait(60)),))
    holder.start()
    held.wait(60)
    calls = [call(llm, *each) for each in asked]
    go.set()
    holder.join()
    return calls


@pytest.mark.parametrize("family", ["qwen3moe", "gpt-oss", "qwen4exp"])
def test_a_prompt_gives_the_same_bits_cached_or_not(open_llm, family):
    prompt = random_ids(45)
    with open_llm(family) as llm:
        fresh = logits(call(llm, prompt))
        again = call(llm, prompt)
        assert logits(again) == fresh
        assert again.result().stats["cached_tokens"] > 36
    with open_llm(family) as llm:
        logits(call(llm, prompt[:40], 0))
        extended = call(llm, prompt)
        assert logits(extended) == fresh
        assert extended.result().stats["cached_tokens"] >= 39


def test_a_request_gives_the_same_bits_beside_others(open_llm):
    """The first is decoding while the others' prompts are read, and the short prompts share a step."""
    asked = [(random_ids(3, 1), 6), (random_ids(1, 2), 2), (random_ids(6, 3), 2), (random_ids(20, 4), 2)]
    with open_llm("qwen3moe") as llm:
        alone = [logits(call(llm, *each)) for each in asked]
    with open_llm("qwen3moe", parallel=3) as llm:
        assert [logits(each) for each in together(llm, *asked)] == alone


def test_a_request_gives_the_same_bits_after_a_pause(open_llm):
    """There are two pages. The second request loses its page when the first outgrows its own."""
    asked = [(random_ids(20, 1), 15), (random_ids(2, 2), 16)]
    with open_llm("qwen3moe") as llm:
        alone = logits(call(llm, *asked[1]))
    with open_llm("qwen3moe", ctx=64, prefix_cache=0) as llm:
        _, paused = together(llm, *asked)
        assert logits(paused) == alone
    assert paused.result().stats["pauses"] == 1


@pytest.mark.parametrize("family", ["qwen3moe", "qwen4exp", "inkling2_loop"])
def test_a_prompt_gives_the_same_bits_however_it_is_cut(kind, plan_of, family, monkeypatch):
    """On the emulator the room for partial sums is made small, so that a short prompt overflows it."""
    length = 700
    if kind == "emulated":
        length = 70
        monkeypatch.setattr(attention_ops, "SPLIT_ROWS", 64)
        monkeypatch.setattr(attention_ops, "_FIXED_SPLITS", 2)
    plan, tokens = plan_of(family), random_ids(length)

    def read(*cuts):
        found = []
        for step, (start, stop) in enumerate(pairwise([0, *cuts, length])):
            batch = sequence_batch(plan, tokens, start, stop, source=1 - step % 2 if step else -1, target=step % 2)
            backend.run(replace(batch, prompt=True))
            found.append(backend.read(plan.sample.logits, len(batch)))
        return np.concatenate(found)

    with closing(open_cuda(kind, plan, capacity_for(plan, length, length), deterministic=True)) as backend:
        np.testing.assert_array_equal(read(1, 9, length - 12, length - 3), read())


@pytest.mark.parametrize("family", ["qwen3moe", "qwen4exp"])
def test_drafts_change_no_bit_of_a_reply_or_of_the_next_turn(open_llm, family):
    """Some are kept and some rejected, and they reach into a new page."""

    def two_turns(llm):
        first = call(llm, prompt, 10)
        second = call(llm, [*prompt, *first.result().tokens, 9])
        return first.result(), (logits(first), logits(second), second.result().stats["cached_tokens"])

    prompt = random_ids(27)
    with open_llm(family) as llm:
        plain, wanted = two_turns(llm)
    with open_llm(family, spec="lookup") as llm:
        script_drafts(llm, from_texts(prompt + plain.tokens), "random", 3)
        drafted, found = two_turns(llm)
    assert found == wanted
    assert 0 < drafted.stats["accepted_tokens"] < drafted.stats["drafted_tokens"]


def test_the_mtp_layer_changes_no_bit(open_llm):
    with open_llm("qwen4exp", with_mtp=True) as llm:
        wanted = logits(call(llm, random_ids(12), 6))
    with open_llm("qwen4exp", with_mtp=True, spec="mtp", spec_window=3) as llm:
        drafted = call(llm, random_ids(12), 6)
        assert logits(drafted) == wanted
    assert drafted.result().stats["drafted_tokens"] > 0
