import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotset
from hotset import LLM, HotsetError
from hotset.engine.errors import PromptTooLongError
from support.scripted import Call, open_reference, open_scripted, play, random_ids
from support.text import TOOLS, write_styled
from support.tiny import END_OF_TEXT, IM_END, IM_START, write_tiny

HI = [{"role": "user", "content": "Hi"}]
THE, FILLER = 261, 300  # " the" and " w300"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("llm") / "tiny.gguf")


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu", spec="off", ctx=100) as llm:
        yield llm


def played(tiny, tokens, **options):
    """The texts of a scripted reply's events, and its result, which must be the same unstreamed."""
    with open_scripted(tiny, play(tokens))[0] as llm:
        events, whole = list(llm.stream("Go", **options)), llm.generate("Go", **options)
    result = events[-1].result
    assert [event.result for event in events[:-1]] == [None] * (len(events) - 1)
    assert "".join(event.text for event in events) == result.text == whole.text
    assert [token for event in events for token in event.tokens] == result.tokens == whole.tokens
    return [event.text for event in events if event.text], result


def test_a_character_split_over_tokens_waits(tiny):
    texts, result = played(tiny, "Ж🙂".encode())
    assert (texts, result.finish_reason, result.tokens[-1]) == (["Ж", "🙂"], "stop", IM_END)
    with open_scripted(tiny, play("Ж🙂".encode()))[0] as llm:
        call = Call(llm, "Go", logprobs=1)
        assert call.result().text == "Ж🙂"
    assert [event.text for event in call.events if event.text] == texts
    assert sum(len(event.logprobs or ()) for event in call.events) == 7


def test_a_stop_string_over_several_tokens_is_never_shown(tiny):
    texts, result = played(tiny, b" 6 7 8 9 10", stop="8 9")
    assert ("".join(texts), result.finish_reason, result.stop_string) == (" 6 7 ", "stop", "8 9")
    assert result.tokens == [*b" 6 7 8 9"]


def test_a_stop_that_begins_inside_a_token_or_nearly_matches(tiny):
    assert played(tiny, [THE, FILLER, THE], stop=["300"])[0] == [" the", " w"]
    assert played(tiny, [THE, ord("!")], stop=["the:"])[1].text == " the!"
    result = played(tiny, [THE, ord(":")], stop=["the:"], max_tokens=1)[1]
    assert (result.text, result.finish_reason) == (" the", "length")


def test_logits_match_the_reference_and_greedy_follows_them(tiny, llm):
    prompt = random_ids(70)
    reply = llm.generate(prompt, max_tokens=10, temperature=0).tokens
    logits = llm.logits(np.array(prompt + reply))
    assert (logits.dtype, logits.shape) == (np.float32, (70 + len(reply), 320))
    assert logits[69:-1].argmax(1).tolist() == reply
    with open_reference(tiny) as reference:
        np.testing.assert_allclose(logits, reference.logits(prompt + reply), atol=2e-3)


@pytest.mark.parametrize(("length", "asked", "given"), [(90, None, 10), (90, 10**6, 10), (100, 5, 0), (3, 0, 0)])
def test_max_tokens_is_cut_to_what_is_left(llm, length, asked, given):
    result = llm.generate(random_ids(length), max_tokens=asked, logit_bias={5: 100})
    assert (result.tokens, result.finish_reason) == ([5] * given, "length")


def test_tokens_that_the_file_suppresses_are_drawn_only_if_the_request_biases_them(llm, tmp_path):
    [best] = llm.generate([1, 2], max_tokens=1, temperature=0).tokens
    second = int(np.argsort(llm.logits([1, 2])[-1])[-2])
    path = write_tiny(tmp_path / "m.gguf", metadata={"tokenizer.ggml.suppress_tokens": [best, 10**6]})
    with LLM(path, device="cpu", pool_workers=0, ctx=100, max_tokens=1, temperature=0) as suppressing:
        for bias, token in ((None, second), ({best - 1: -100}, second), ({best: 0}, best)):
            assert suppressing.generate([1, 2], logit_bias=bias).tokens == [token]


def test_a_prompt_past_the_context_is_refused_with_both_figures(llm):
    for call in (llm.generate, llm.stream, llm.logits):
        with pytest.raises(PromptTooLongError, match=r"tiny.gguf: .* 101 tokens, .* 100\. .*--ctx") as caught:
            call(random_ids(101))
        assert (caught.value.tokens, caught.value.limit) == (101, 100)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([320], {}, "token id 320.* 0 to 319"),
        ([1, -1], {}, "token id -1"),
        *((prompt, {}, "whole numbers") for prompt in ([1.0], [True], [[1]], b"hi", None, 7, HI, np.ones((1, 2), int))),
        ("a", {"logit_bias": {320: 1}}, "logit_bias has the token id 320"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"device": "cpu"}, "no option device"),
    ],
)
def test_bad_requests_are_refused(llm, prompt, options, message):
    with pytest.raises(HotsetError, match=message):
        llm.generate(prompt, **options)


@pytest.mark.parametrize("messages", [[], "Hi", ["Hi"], HI[0]])
def test_a_chat_needs_messages(llm, messages):
    with pytest.raises(HotsetError, match="list of messages"):
        llm.chat(messages)


def test_a_chat_takes_tools_and_a_schema(tmp_path):
    with LLM(write_styled(tmp_path / "json.gguf", "json"), device="cpu", ctx=2048) as llm:
        called = llm.chat(HI, tools=TOOLS, tool_choice={"name": "weather"}, reasoning=False, seed=1)
        assert (called.finish_reason, called.text, called.tool_calls[0].name) == ("tool_calls", "", "weather")
        assert set(json.loads(called.tool_calls[0].arguments)) == {"city", "unit"}
        history = [*HI, called.message, {"role": "tool", "content": "Warm"}]
        events = list(llm.stream(history, tools=TOOLS, tool_choice="none", schema={"enum": ["yes"]}, reasoning=False))
    assert json.loads("".join(event.text for event in events)) == "yes"
    assert events[-1].result.stats["cached_tokens"] == called.stats["prompt_tokens"] + len(called.tokens) - 1


def test_only_strings_get_bos_and_only_chats_the_template(tmp_path):
    path = write_tiny(tmp_path / "bos.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    (tmp_path / "own.jinja").write_text("<|im_start|>{{ messages[0].content }}:")
    seen = []
    llm, _ = open_scripted(path, lambda history: seen.append(history) or IM_END, chat_template=tmp_path / "own.jinja")
    with llm:
        assert IM_END not in llm.tokenize("<|im_end|>")
        assert llm.tokenize("Hi") == [*b"Hi"]
        llm.generate("Hi"), llm.generate([*b"Hi"]), llm.chat(HI), list(llm.stream(HI))
    assert seen[:2] == [[END_OF_TEXT, *b"Hi"], [*b"Hi"]]
    assert seen[2][-4:] == seen[3][-4:] == [IM_START, *b"Hi:"]


def test_sampling_comes_from_the_call_then_the_keywords_then_the_file(tmp_path):
    recommended = {"general.sampling.temp": 0.25, "general.sampling.top_k": 7, "general.sampling.top_p": 0.5}
    llm, backend = open_scripted(write_tiny(tmp_path / "own.gguf", metadata=recommended), top_k=9, top_p=0.75)
    with llm:
        llm.generate("a", max_tokens=1, top_p=0.125, top_k=None)
    assert backend.batches[0].params[["temperature", "top_k", "top_p", "min_p"]].tolist() == [(0.25, 9, 0.125, 0)]


def test_threads_and_several_models_get_the_answers_that_each_would_alone(tiny, llm):
    def reply(model, seed):
        return model.generate(random_ids(5 + seed, seed), max_tokens=20, seed=seed).tokens

    with LLM(tiny, device="cpu", pool_workers=0) as second, ThreadPoolExecutor(12) as threads:
        crowded = list(threads.map(reply, [llm, second] * 6, range(12)))
    assert crowded == [reply(llm, seed) for seed in range(12)]


def test_the_package_is_light_and_its_surface_small():
    assert sorted(hotset.__all__) == ["HotsetError", "LLM"]
    code = """
import sys, hotset, hotset.cli
print(sorted({"numpy", "starlette", "uvicorn", "rich"} & set(sys.modules)))
hotset.LLM
print(sorted({"torch", "starlette", "uvicorn", "pydantic"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n[]\n"


def test_granite_answers_and_remembers(granite):
    with LLM(granite, device="cpu", ctx=512, temperature=0, max_tokens=24) as llm:
        messages = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
        first = llm.chat(messages)
        assert ("Paris" in first.text, first.finish_reason) == (True, "stop")
        messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And of Japan?"}]
        second = llm.chat(messages)
        assert "Tokyo" in second.text
        assert second.stats["cached_tokens"] >= first.stats["prompt_tokens"] + len(first.tokens) - 1
        counted = llm.generate("1 2 3 4 5", stop="8 9")
    assert (counted.text, counted.finish_reason) == (" 6 7 ", "stop")
    assert sum(counted.stats["terms_ms"].values()) == pytest.approx(counted.stats["round_ms"], rel=0.05)


def test_a_forked_process_is_refused_and_does_not_hang(tmp_path, monkeypatch):
    with LLM(write_tiny(tmp_path / "m.gguf"), device="cpu") as llm, monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: 0)
        with pytest.raises(HotsetError, match="forked"):
            llm.generate("Hi")


def test_control_tokens_are_read_shown_and_matched_only_if_special(tmp_path):
    path = write_tiny(tmp_path / "bos.gguf", metadata={"tokenizer.ggml.add_bos_token": True})
    llm, _ = open_scripted(path, play([97, IM_START, 98]), spec="off")
    with llm:
        assert llm.tokenize("a<|im_start|>", special=True) == [97, IM_START]
        assert llm.tokenize("a<|im_start|>") == list(b"a<|im_start|>")
        assert llm.generate("x<|im_start|>").text == "ab"
        assert llm.generate("x<|im_start|>", special=True).text == "a<|im_start|>b"
        assert llm.generate("x", special=True, stop="<|im_start|>").text == "a"
        for prompt in ("<|im_start|>y", "<|endoftext|><|im_start|>y"):
            assert llm.generate(prompt, special=True, max_tokens=1).stats["prompt_tokens"] == 3


def test_more_messages_than_the_context_has_tokens_are_refused_unread(tmp_path):
    llm, _ = open_scripted(write_tiny(tmp_path / "tiny.gguf"), ctx=64)
    with llm, pytest.raises(PromptTooLongError, match="has 1000 tokens"):
        llm.chat([*HI, *[{"role": "nobody"}] * 999])
