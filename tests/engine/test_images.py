"""Images in the engine: the prefix cache, drafts, neighbours and the tower's turns, all compared bit for bit."""

import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest

from hotset import LLM
from hotset.backends.cpu import tower as cpu_tower
from hotset.engine.drafting.lookup import Match
from hotset.engine.requests import output
from hotset.engine.scheduling import images, scheduler
from hotset.plan.ops import PAGE_TOKENS
from support.drafts import DEVICES, ENDLESS, from_texts, options_for, script_drafts
from support.scripted import PATIENCE, Call, random_ids
from support.seeing import ask, picture, user, write_seeing, write_tower

ONE, OTHER = picture(72, 40, seed=1), picture(72, 40, seed=2)  # 45 tokens each
TWO_IMAGES = [user("Compare ", ONE, " with ", picture(24, 56, seed=3), ", please.")]
PAD = 318
GREEDY = {"temperature": 0, "max_tokens": 12, "logit_bias": ENDLESS, "logprobs": 1}
LETTERS = {"logit_bias": dict.fromkeys(b"bcdfgjklmpq", 50)}  # a reply that is read back as it was written


@pytest.fixture(autouse=True)
def _whole_logits():
    """Events carry the bytes of each token's logits in place of its logprobs."""
    with mock.patch.object(output, "find_logprobs", lambda logits, token, count: logits.tobytes()):
        yield


@pytest.fixture(scope="module", params=["qwen35moe", "qwen4exp"])
def path(request, tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("seeing"), request.param, mtp=True, formats="Q8_0")


@pytest.fixture(params=DEVICES)
def open_llm(request, path):
    return lambda **options: LLM(path, **options_for(request.param) | {"ctx": 320, "spec": "off"} | options)


def bits(call):
    return call.result().tokens, call.logprobs


def reply(llm, messages, **options):
    return bits(ask(llm, messages, **GREEDY | options))


def alone(open_llm, messages, **options):
    with open_llm() as llm:
        return reply(llm, messages, **options)


def test_two_images_of_one_size_share_no_kv(open_llm):
    chats = [[user("What is in ", image, "?")] for image in (ONE, OTHER)]
    with open_llm() as llm:
        first = reply(llm, chats[0])
        call = ask(llm, chats[1], **GREEDY)
        assert call.result().stats["cached_tokens"] <= call.request.prompt.spans[0].start
    assert first != bits(call) == alone(open_llm, chats[1])


@pytest.mark.parametrize("restart", [False, True], ids=["in RAM", "after a restart"])
def test_a_follow_up_encodes_nothing_and_prefills_only_what_is_new(open_llm, restart):
    opening = [user("Some words first. " * 12, ONE, "What is this?")]
    options = {"disk_cache": "64M", "ctx": 512}
    with open_llm(**options) as llm:
        call = ask(llm, opening, **GREEDY | LETTERS)
        follow_up = [*opening, call.result().message, user("And its colour?")]
        if restart:
            llm.close()
        with open_llm(**options) if restart else llm as later:
            later.engine.encoder._recent.clear()
            before = later.engine.encoder.encoded
            second = ask(later, follow_up, **GREEDY)
            assert second.result().stats["cached_tokens"] == len(call.request.prompt.tokens) + GREEDY["max_tokens"] - 1
            assert later.engine.encoder.encoded == before
    if later.device.backend == "cpu":  # on a GPU a token read as prompt may round otherwise
        with open_llm(ctx=512) as fresh:
            assert bits(second) == reply(fresh, follow_up)


def test_a_model_without_state_keeps_the_end_of_an_image_in_a_page_that_is_not_full(tmp_path):
    path, options = write_seeing(tmp_path, period=1), options_for("cpu") | {"ctx": 320, "spec": "off"}
    with LLM(path, disk_cache="64M", **options) as llm:
        call = ask(llm, [user("z" * 20, ONE, "?")], **GREEDY | {"max_tokens": 1})
        call.result()
    prompt = call.request.prompt
    assert len(prompt.tokens) // PAGE_TOKENS * PAGE_TOKENS < prompt.spans[-1].stop
    later = [user("z" * 20, ONE, "Who drew it?")]
    with LLM(path, disk_cache="64M", **options) as llm, LLM(path, **options) as fresh:
        assert reply(llm, later) == reply(fresh, later)
        assert llm.engine.encoder.encoded == 0


def test_a_new_question_resumes_after_the_image(open_llm):
    with open_llm() as llm:
        reply(llm, [user(ONE, "What is this a picture of?")])
        llm.engine.encoder._recent.clear()
        call = ask(llm, [user(ONE, "Who drew it?")], **GREEDY)
        assert call.result().stats["cached_tokens"] >= call.request.prompt.spans[0].stop
        assert llm.engine.encoder.encoded == 1
    assert bits(call) == alone(open_llm, [user(ONE, "Who drew it?")])


def test_another_tower_does_not_resume_from_the_disk(open_llm, tmp_path):
    chat = [user("Some words first. " * 12, ONE, "What is this?")]
    cached = []
    for tower in ("auto", "auto", write_tower(tmp_path / "tower.gguf", 128, seed=1)):
        with open_llm(disk_cache="64M", mmproj=tower) as llm:
            cached.append(ask(llm, chat, **GREEDY).result().stats["cached_tokens"] > 0)
    assert cached == [False, True, False]


@pytest.mark.parametrize("rows", [1, 7])
def test_chunks_may_cut_an_image_anywhere(open_llm, rows):
    with mock.patch.object(scheduler.Pace, "rows", return_value=rows), open_llm(spec="mtp") as llm:
        found = reply(llm, TWO_IMAGES)
    assert found == alone(open_llm, TWO_IMAGES)


def test_the_mtp_layer_is_given_an_images_rows_and_positions(path):
    batches = {"run": [], "draft": []}

    def watch(backend):
        for name, seen in batches.items():
            setattr(backend, name, partial(note, seen, getattr(backend, name)))

    def note(seen, method, batch, *arguments):
        seen.append(batch)
        return method(batch, *arguments)

    with mock.patch.object(scheduler.Pace, "rows", return_value=5), LLM(path, **options_for("cpu"), spec="mtp") as llm:
        llm.engine.visit(watch)
        reply(llm, TWO_IMAGES, max_tokens=1)
    for run, draft in zip(*batches.values(), strict=True):
        assert draft.image_rows.tolist() == np.flatnonzero(draft.tokens == PAD).tolist()
        np.testing.assert_array_equal(draft.rope_offsets, run.rope_offsets)
    given = [np.concatenate([one.image_embeddings.ravel() for one in seen]) for seen in batches.values()]
    assert len(given[0]) == (45 + 21) * 128
    np.testing.assert_array_equal(*given)


@pytest.mark.parametrize("kind", ["perfect", "random"])
def test_drafts_change_nothing(open_llm, kind):
    with open_llm() as llm:
        plain = ask(llm, TWO_IMAGES, **GREEDY)
        text = [*plain.request.prompt.tokens, *plain.result().tokens]
    with open_llm(spec="lookup") as llm:
        script_drafts(llm, from_texts(text), kind)
        call = ask(llm, TWO_IMAGES, **GREEDY)
        assert bits(call) == bits(plain)
    assert call.result().stats["accepted_tokens"] > 0


def test_neighbours_and_preemption_change_nothing(open_llm):
    chats = [TWO_IMAGES, [user(OTHER, "And this?")], [user("No picture here.")]]
    options = GREEDY | {"max_tokens": 60}
    with open_llm(ctx=256, prefix_cache=0) as llm:
        calls = [ask(llm, chat, **options) for chat in chats]
        found = list(map(bits, calls))
        assert llm.engine.counters().preemptions > 0
    assert found == [alone(open_llm, chat, **options) for chat in chats]


def test_text_has_the_same_bits_with_and_without_a_tower(open_llm):
    with open_llm() as seeing, open_llm(mmproj="off") as blind:
        assert (seeing.vision is None, blind.vision is None) == (False, True)
        assert bits(Call(seeing, random_ids(70), **GREEDY)) == bits(Call(blind, random_ids(70), **GREEDY))


def test_penalties_and_lookup_pass_over_image_tokens(open_llm):
    with open_llm() as llm:
        call = ask(llm, [user("xyz", ONE)], **GREEDY | {"max_tokens": 1, "repeat_penalty": 2, "repeat_last_n": 20})
        call.result()
    sequence = call.request.sequence
    penalised = set(sequence.adjustments.records["token"].tolist())
    assert ord("z") in penalised
    assert PAD not in penalised
    before_image = sequence.keys[: call.request.prompt.spans[0].start]
    assert list(Match(sequence.keys + before_image[:-2]).draft(7, set()).tokens) == before_image[-2:]


@pytest.fixture
def turns(monkeypatch):
    """Has the tower take the shortest turns, each of which waits to be let through. Gives the two semaphores."""
    began, allowed = threading.Semaphore(0), threading.Semaphore(0)
    advance = cpu_tower._Encoding.advance

    def held(self, deadline):
        began.release()
        assert allowed.acquire(timeout=PATIENCE)
        return advance(self, 0)

    monkeypatch.setattr(images, "SHARED_SECONDS", 0)
    monkeypatch.setattr(cpu_tower._Encoding, "advance", held)
    return began, allowed


def test_others_stream_between_the_towers_turns_and_a_cancel_ends_them(path, turns):
    began, allowed = turns
    with LLM(path, **options_for("cpu"), ctx=320, spec="off") as llm:
        looking = ask(llm, [user(ONE, "What?")], **GREEDY)
        assert began.acquire(timeout=PATIENCE)
        talking = Call(llm, [1], **GREEDY | {"max_tokens": 200})
        counts = []
        for _ in range(6):
            allowed.release()
            assert began.acquire(timeout=PATIENCE)
            counts.append(len(talking.tokens))
        looking.request.cancel()
        allowed.release()
        assert counts[2:] == sorted(set(counts[2:]))
        assert looking.result().finish_reason == "cancelled"
        assert len(talking.result().tokens) == 200
        assert llm.engine.encoder.encoded == 0
        assert llm.engine.encoder._current is None


def test_an_image_that_finds_no_ram_fails_its_request_and_says_so(path):
    with LLM(path, **options_for("cpu"), ctx=320) as llm:
        with mock.patch.object(cpu_tower._Encoding, "advance", side_effect=MemoryError):
            assert "RAM is short" in str(ask(llm, [user(ONE)], **GREEDY).end().error)
        assert len(reply(llm, [user(ONE)])[0]) == GREEDY["max_tokens"]


def test_a_damaged_tower_fails_only_the_request_with_the_image(path, tmp_path):
    tower = write_tower(tmp_path / "tower.gguf", 128, edit=lambda tensors: tensors["mm.0.bias"].fill(np.nan))
    with LLM(path, **options_for("cpu"), ctx=320, mmproj=tower) as llm:
        assert "tower.gguf: the vision tower gave no numbers" in str(ask(llm, [user(ONE)], **GREEDY).end().error)
        assert len(reply(llm, [user("Hello")])[0]) == GREEDY["max_tokens"]
