import numpy as np
import pytest

from hotset import HotsetError
from support.scripted import Call, open_reference, random_ids

NO_END = {256: -1e9, 258: -1e9}


@pytest.fixture(scope="module")
def llm(long_tiny):
    with open_reference(long_tiny, ctx=512) as llm:
        yield llm


def logits_of_reply(llm, prompt, reply):
    return llm.logits(prompt + reply[:-1])[len(prompt) - 1 :].astype(np.float64)


@pytest.mark.parametrize(("last_n", "span"), [(None, 64), (5, 5), (0, 0), (-1, 999)])
def test_penalties_and_biases_follow_their_definitions(llm, last_n, span):
    prompt, bias = random_ids(70), NO_END | dict.fromkeys(range(40), 3.0)
    options = {"repeat_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3, "logit_bias": bias}
    neighbour = Call(llm, random_ids(9, 1), max_tokens=100, logit_bias=NO_END | {5: 100.0})
    reply = llm.generate(prompt, max_tokens=100, temperature=0, repeat_last_n=last_n, **options).tokens
    assert neighbour.result().tokens == [5] * 100
    for step, logits in enumerate(logits_of_reply(llm, prompt, reply)):
        recent = list(set((prompt + reply[:step])[::-1][:span]))
        logits[recent] *= np.where(logits[recent] > 0, 1 / 1.3, 1.3)
        counts = np.bincount(reply[:step], minlength=len(logits))
        logits[list(bias)] += list(bias.values())
        assert reply[step] == np.argmax(logits - 0.3 * counts - 0.4 * (counts > 0))
    assert len(set(reply)) < 100


def test_a_seed_repeats_a_reply_and_no_seed_does_not(llm):
    def reply(**options):
        return tuple(llm.generate([1, 2, 3], max_tokens=12, temperature=1, logit_bias=NO_END, **options).tokens)

    assert reply(seed=5) == reply(seed=5)
    assert len({reply(seed=5), reply(seed=-6), reply(), reply()}) == 4


@pytest.mark.parametrize("tight", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-42}])
def test_each_filter_at_its_tightest_is_greedy(llm, tight):
    loose = {"temperature": 2, "top_k": 0, "top_p": 1, "max_tokens": 8}
    assert llm.generate([9], **loose | tight).tokens == llm.generate([9], max_tokens=8, temperature=0).tokens


def test_logprobs_come_from_the_raw_logits(llm):
    prompt = random_ids(10)
    calls = [Call(llm, prompt, max_tokens=6, logprobs=n, temperature=3, logit_bias=NO_END | {7: 9}) for n in (3, 0)]
    for count, call in zip((3, 0), calls, strict=True):
        reply = call.result().tokens
        logits = logits_of_reply(llm, prompt, reply)
        expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        reported = [entry for event in call.events for entry in event.logprobs or ()]
        for token, row, (chosen, top) in zip(reply, expected, reported, strict=True):
            assert chosen == pytest.approx(row[token], abs=1e-4)
            assert top == [(index, pytest.approx(row[index], abs=1e-4)) for index in np.argsort(-row)[:count]]


class Spell:
    """A grammar that allows one reply."""

    def __init__(self, tokens):
        self.left = list(tokens)

    def mask(self):
        return np.packbits(np.arange(320) == self.left[0], bitorder="little").view(np.uint32)

    def accept(self, token):
        assert token == self.left.pop(0)


def test_each_grammar_binds_its_own_request(llm):
    free = {"max_tokens": 6, "temperature": 0}
    calls = [Call(llm, [1], grammar=Spell([*b"yes", 258])), Call(llm, [1], **free)]
    calls.append(Call(llm, [1], grammar=Spell([*b"never", 258])))
    assert [call.result().text for call in calls] == ["yes", llm.generate([1], **free).text, "never"]


def test_a_broken_grammar_fails_only_its_request(llm):
    broken, other = Call(llm, [1], grammar=Spell(b"ab")), Call(llm, [2], max_tokens=9, logit_bias=NO_END)
    assert isinstance(broken.end().error, HotsetError)
    assert broken.tokens == [*b"ab"]
    assert (len(other.result().tokens), llm.engine.state) == (9, "ok")


@pytest.mark.parametrize("spec", ["off", "lookup"])
def test_a_reply_ends_only_when_and_where_it_may(long_tiny, spec):
    def reply(**options):
        result = llm.generate([97] * 9, max_tokens=12, temperature=0, logit_bias={258: 90, 98: 60, 97: 30}, **options)
        return result.tokens, result.text, result.finish_reason

    with open_reference(long_tiny, ctx=512, spec=spec) as llm:
        assert reply() == ([258], "", "stop")
        assert reply(min_tokens=7) == ([98] * 7 + [258], "b" * 7, "stop")
        assert reply(ignore_eos=True) == ([98] * 12, "b" * 12, "length")
        assert reply(ignore_eos=True, stop_token_ids=[98]) == ([98], "", "stop")
        assert reply(ignore_eos=True, stop_token_ids=[98], min_tokens=7) == ([97] * 7 + [98], "a" * 7, "stop")
        with pytest.raises(HotsetError, match="stop_token_ids has the token id 99999"):
            reply(stop_token_ids=[99999])
