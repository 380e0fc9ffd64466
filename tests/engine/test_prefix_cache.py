import pytest

from hotset import LLM
from support.scripted import Call, continuation, random_ids


def ask(llm, prompt, count=10):
    result = llm.generate(prompt, max_tokens=count)
    assert result.tokens == continuation(prompt, count)
    return result


def reuse(result):
    return result.stats["cached_tokens"], result.stats["diverged_at"]


def test_a_follow_up_costs_only_what_is_new(scripted):
    llm, backend = scripted()
    first = ask(llm, random_ids(100), 50)
    assert reuse(first) == (0, None)
    backend.batches.clear()
    # The reply's last token was drawn and never read.
    assert reuse(ask(llm, random_ids(100) + first.tokens + random_ids(20, 1))) == (149, None)
    assert len(backend.batches[0]) == 21


@pytest.mark.parametrize("length", [1, 31, 32, 33, 64, 100])
def test_the_same_prompt_again_reads_only_its_last_token(scripted, length):
    llm, _ = scripted()
    ask(llm, random_ids(length))
    assert reuse(ask(llm, random_ids(length))) == (length - 1, None)


@pytest.mark.parametrize("position", [0, 1, 63, 64, 77, 199])
def test_an_edit_resumes_where_it_diverges_and_spares_the_original(scripted, position):
    llm, _ = scripted()
    prompt = random_ids(200)
    ask(llm, prompt)
    assert reuse(ask(llm, [*prompt[:position], 300, *prompt[position + 1 :]])) == (position, position)
    assert reuse(ask(llm, prompt)) == (199, None)


def test_side_requests_do_not_cost_a_chat_its_cache(scripted):
    llm, _ = scripted(ctx=1024)
    chat = random_ids(950)
    chat += ask(llm, chat).tokens
    ask(llm, random_ids(60, 1))
    ask(llm, random_ids(60, 2))
    assert reuse(ask(llm, chat + random_ids(20, 3))) == (959, None)


def test_a_chat_comes_back_from_ram_after_another_fills_the_kv_cache(scripted):
    llm, _ = scripted(ctx=1024, prefix_cache=32 * 32768)  # as many pages as the KV cache
    chat = random_ids(950)
    chat += ask(llm, chat).tokens
    ask(llm, random_ids(1000, 1), 24)
    assert llm.engine.counters().pages_saved == 30
    assert reuse(ask(llm, chat + random_ids(20, 3))) == (959, None)
    assert llm.engine.counters().page_restores == 29


def test_a_small_store_keeps_the_start_of_a_chat(scripted):
    llm, _ = scripted(ctx=1024, prefix_cache=4 * 32768)
    ask(llm, random_ids(950))
    ask(llm, random_ids(1000, 1), 24)
    assert llm.engine.counters().pages_saved == 4
    assert reuse(ask(llm, random_ids(950)))[0] == 4 * 32


def test_greedy_output_on_the_cpu_is_the_same_however_it_is_reached(long_tiny):
    prompts = [random_ids(40 + seed, seed) for seed in range(4)]
    options = {"max_tokens": 120, "temperature": 0, "logprobs": 2, "logit_bias": {256: -1e9, 258: -1e9}}

    def bits(call):
        return call.result().tokens, call.logprobs

    with LLM(long_tiny, device="cpu", ctx=1024) as llm:
        alone = [bits(Call(llm, prompt, **options)) for prompt in prompts]
        cached = [Call(llm, prompt, **options) for prompt in prompts]
        assert [bits(call) for call in cached] == alone
        assert all(call.result().stats["cached_tokens"] >= 39 for call in cached)
    for prefix_cache in (0, None):  # a preempted request computes its pages again, or gets them back
        with LLM(long_tiny, device="cpu", ctx=192, prefix_cache=prefix_cache) as llm:
            crowded = [Call(llm, prompt, **options) for prompt in prompts]
            assert [bits(call) for call in crowded] == alone
            assert llm.engine.counters().preemptions > 0
