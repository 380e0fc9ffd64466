"""Replies that a client sends back."""

from array import array

import pytest

from hotset.text.replies import cache
from hotset.text.replies.cache import CachedReply, ReplyTokenCache
from support.text import HELLO, TOOLS, Scripted, echo, tool

NEXT = [{"role": "user", "content": "And?"}]
CALL = '<tool_call>\n{"name": "run", "arguments": {"timeout": 3.0, "command": "ls"}}\n</tool_call>'


def test_a_reply_keeps_its_own_tokens_though_its_text_would_be_cut_otherwise():
    model, reply = Scripted.named("json"), [*b"Hi Eve"]
    assert model.tokenizer.encode("Hi Eve") != reply
    before, turns = model.answer(reply)
    later = model.prepare([*HELLO, *turns, *NEXT]).prompt
    assert later[: len(before)] == before
    assert model.prompt([*HELLO, *turns, *NEXT]) == Scripted.named("json").prompt([*HELLO, *turns, *NEXT])


def test_a_client_may_respell_the_arguments():
    model = Scripted.named("json")
    before, _ = model.answer(CALL, tools=TOOLS)
    turns = echo("", "", [("run", '{"command":"ls","timeout":3}')])
    assert model.prepare([*HELLO, *turns], tools=TOOLS).prompt[: len(before)] == before


@pytest.mark.parametrize(("quiet", "kept"), [("false", True), ("true", False), ("0", False)])
def test_a_client_may_fill_in_a_default_and_nothing_else(quiet, kept):
    model, tools = Scripted.named("json"), [tool("run", quiet={"type": "boolean", "default": False})]
    before, _ = model.answer(CALL, tools=tools)
    turns = echo("", "", [("run", f'{{"quiet": {quiet}, "command": "ls", "timeout": 3}}')])
    assert (model.prepare([*HELLO, *turns], tools=tools).prompt[: len(before)] == before) == kept


@pytest.mark.parametrize(
    ("first", "text", "request_"),
    [
        ("Hello", "Yes", {}),
        ("Hi", "No", {}),
        ("Hi", "Yes", {"tools": TOOLS}),
        ("Hi", "Yes", {"chat_template_kwargs": {"preserve_thinking": False}}),
    ],
)
def test_a_changed_conversation_is_rendered_afresh(first, text, request_):
    model = Scripted.named("json")
    model.answer("<think>Hm.</think>Yes")
    messages = [{"role": "user", "content": first}, *echo("Hm.", text, []), *NEXT]
    assert model.prepare(messages, **request_).prompt == Scripted.named("json").prepare(messages, **request_).prompt


def test_memory_is_bounded_and_a_conversation_in_use_keeps_its_beginning(monkeypatch):
    monkeypatch.setattr(cache, "MAX_TOKENS", 30)
    kept, ten = ReplyTokenCache(), array("i", range(10))
    kept.add(first := CachedReply(b"first", None, ten))
    kept.add(CachedReply(b"other", None, ten))
    kept.add(second := CachedReply(b"second", first, ten))
    kept.add(CachedReply(b"third", second, ten))
    assert (kept.get(b"other"), kept.get(b"third").ids()) == (None, [*ten] * 3)
