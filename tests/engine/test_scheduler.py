import random

import pytest

from hotset.backends.cpu.provider import CPU_ROWS, CPU_SHARED_ROWS
from hotset.engine.errors import QueueFullError
from hotset.engine.scheduling import scheduler
from support.drafts import script_drafts
from support.scripted import Call, continuation, random_ids


def together(llm, backend, prompts, **options):
    """Submits prompts while the engine is busy with something else, so that it meets them all at once."""
    backend.hold()
    Call(llm, [300], max_tokens=1)
    backend.wait_until_held()
    calls = [Call(llm, prompt, **options) for prompt in prompts]
    backend.resume()
    return calls


def test_a_prompt_is_read_in_the_largest_chunks(scripted):
    llm, backend = scripted()
    prompt = random_ids(2 * CPU_ROWS + 7)
    call = Call(llm, prompt, max_tokens=3)
    assert call.result().tokens == continuation(prompt, 3)
    assert [(len(batch), len(batch.outputs)) for batch in backend.batches] == [
        (CPU_ROWS, 0),
        (CPU_ROWS, 0),
        (7, 1),
        (1, 1),
        (1, 1),
    ]
    assert [event.progress.done for event in call.events if event.progress] == [0, CPU_ROWS, 2 * CPU_ROWS]


def test_up_to_parallel_requests_share_each_batch(scripted):
    llm, backend = scripted(parallel=3)
    prompts = [random_ids(10, seed) for seed in range(5)]
    for prompt, call in zip(prompts, together(llm, backend, prompts, max_tokens=20), strict=True):
        assert call.result().tokens == continuation(prompt, 20)
    assert [len(batch.outputs) for batch in backend.batches[1:]] == [3] * 20 + [2] * 20


def test_a_long_prompt_stalls_neither_a_reply_nor_a_short_prompt(scripted):
    llm, backend = scripted()
    backend.hold()
    talker = Call(llm, random_ids(5))
    backend.step()
    long = Call(llm, random_ids(4000, 1), max_tokens=1)
    backend.step(20)
    short = Call(llm, random_ids(40, 2), max_tokens=1)
    backend.step(12)
    assert len(talker.tokens) == 33
    assert short.result().tokens == continuation(random_ids(40, 2), 1)
    assert 0 < long.events[-1].progress.done < 4000
    assert max(len(batch) for batch in backend.batches) == CPU_SHARED_ROWS
    talker.request.cancel()
    backend.resume()
    assert long.result().tokens == continuation(random_ids(4000, 1), 1)


def test_short_prompts_cannot_starve_a_long_one(scripted):
    llm, backend = scripted()
    long, *shorts = together(
        llm, backend, [random_ids(2000)] + [random_ids(300, seed) for seed in range(1, 40)], max_tokens=1
    )
    assert all(call.result().tokens for call in (long, *shorts))
    last = next(index for index, batch in enumerate(backend.batches) if 1999 in batch.positions)
    assert sum(len(batch.outputs) for batch in backend.batches[:last]) <= 21  # the first call, and 20 short ones


def test_a_prefix_sent_by_several_at_once_is_read_once(scripted):
    llm, backend = scripted()
    prompts = [random_ids(2048) + random_ids(20, seed) for seed in range(1, 5)]
    for prompt, call in zip(prompts, together(llm, backend, prompts, max_tokens=1), strict=True):
        assert call.result().tokens == continuation(prompt, 1)
    assert sum(len(batch) for batch in backend.batches[1:]) <= 2048 + CPU_ROWS


@pytest.mark.parametrize("prefix_cache", [0, None])
def test_four_that_fit_alone_but_not_together_all_finish(scripted, prefix_cache):
    llm, backend = scripted(ctx=256, prefix_cache=prefix_cache)
    prompts = [random_ids(40, seed) for seed in range(4)]
    for prompt, call in zip(prompts, together(llm, backend, prompts, max_tokens=200), strict=True):
        assert call.result().tokens == call.tokens == continuation(prompt, 200)
    assert llm.engine.counters().preemptions > 0
    assert llm.engine.counters().pages_in_use == 0


def test_the_queue_is_bounded(scripted):
    llm, backend = scripted(parallel=2, max_queue=1)
    backend.hold()
    calls = [Call(llm, random_ids(5, seed), max_tokens=9) for seed in range(3)]
    with pytest.raises(QueueFullError, match="--max-queue"):
        Call(llm, random_ids(5))
    backend.step(2)
    counters = llm.engine.counters()
    assert (counters.running, counters.waiting) == (2, 1)
    backend.resume()
    assert [call.result().finish_reason for call in calls] == ["length"] * 3
    assert llm.generate(random_ids(5), max_tokens=2).tokens == continuation(random_ids(5), 2)


def test_cancelling_while_queued_and_in_decode(scripted):
    llm, backend = scripted(parallel=1)
    backend.hold()
    decoding, queued = Call(llm, random_ids(5)), Call(llm, random_ids(5, 1))
    backend.step(3)
    queued.request.cancel()
    backend.step()
    assert (queued.result().finish_reason, queued.result().tokens) == ("cancelled", [])
    decoding.request.cancel()
    backend.resume()
    assert (decoding.result().finish_reason, decoding.result().tokens) == ("cancelled", continuation(random_ids(5), 5))
    assert len(backend.batches) == 5


def test_a_cancelled_prefill_keeps_its_finished_chunks(scripted):
    llm, backend = scripted()
    backend.hold()
    call = Call(llm, random_ids(3000))
    backend.step()
    call.request.cancel()
    backend.resume()
    assert call.result().finish_reason == "cancelled"
    assert len(backend.batches) == 2
    retry = llm.generate(random_ids(3000), max_tokens=4)
    assert (retry.tokens, retry.stats["cached_tokens"]) == (continuation(random_ids(3000), 4), 2 * CPU_ROWS)


def test_requests_take_turns_if_their_adjustments_overflow_a_batch(scripted, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ADJUSTMENTS", 250)
    llm, backend = scripted()
    prompts = [random_ids(9, seed) for seed in range(4)]
    calls = together(llm, backend, prompts, max_tokens=5, logit_bias=dict.fromkeys(range(100), 1.0))
    assert [call.result().tokens for call in calls] == [continuation(prompt, 5) for prompt in prompts]
    assert max(len(batch.adjustments) for batch in backend.batches) == 200


@pytest.mark.parametrize(
    ("family", "seed", "prefix_cache"),
    [
        ("qwen3moe", 0, 0),
        ("qwen3moe", 1, "96K"),
        ("glm4moe", 2, "1M"),
        ("qwen35moe", 3, None),
        ("qwen35moe", 4, "1M"),
        ("kolibri1", 5, None),
        ("kolibri1", 6, "300K"),
    ],
)
def test_a_random_workload_gets_right_answers_and_leaks_no_page(scripted, family, seed, prefix_cache):
    llm, backend = scripted(family=family, ctx=320, prefix_cache=prefix_cache, spec="auto" if seed else "off")
    backend.foresees = lambda position: position % 5
    if seed and not llm.model.has_mtp:
        script_drafts(llm, kind="random", verified=4)
    rng, known, finished = random.Random(seed), [[]], 0
    for _ in range(25):
        calls = []
        for _ in range(rng.randint(1, 12)):
            base = rng.choice(known[-12:])
            cut = rng.choice([len(base), rng.randint(0, len(base)), len(base) // 32 * 32])
            prompt = (base[:cut] + random_ids(rng.choice([0, 1, 31, 32, 90]), rng.randint(0, 3)))[:300] or [7]
            calls.append((prompt, Call(llm, prompt, max_tokens=rng.choice([0, 1, 5, 33, 150]))))
        if rng.random() < 0.3:
            assert llm.logits(prompt)[-1].argmax() == continuation(prompt, 1)[0]
        for _, call in calls:
            if rng.random() < 0.2:
                call.request.cancel()
        for prompt, call in calls:
            reply = call.result().tokens
            assert reply == call.tokens == continuation(prompt, len(reply))
            assert sum(event.last for event in call.events) == 1
            finished += call.result().finish_reason == "length"
            known.append(prompt + reply)
        allocator = llm.engine._kv.pages
        assert sorted(allocator.free + [node.page for node in allocator.idle]) == list(range(10))
        nodes = list(allocator._roots.nodes.values())
        for node in nodes:
            nodes += node.children.nodes.values()
        assert set(nodes) == {*allocator.idle, *allocator.saved}
        assert not any(node.users for node in nodes)
        assert len(allocator.saved) <= llm.device.memory.limits.saved_pages
        if states := llm.engine._kv.states:
            assert sorted(states.free_states) == list(range(backend.capacity.states))
            assert sorted(states.free_sliding) == list(range(backend.capacity.sliding_pages))
            assert len(states.checkpoints) <= llm.device.memory.limits.checkpoints
    assert finished > 80
    assert llm.engine.counters().preemptions > 0
