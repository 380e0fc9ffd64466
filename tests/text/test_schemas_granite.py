"""A real model gives the right value under a mask, not only a valid one."""

import json

import pytest

from hotset import LLM
from support.text import tool


@pytest.fixture(scope="module")
def llm(granite):
    with LLM(
        granite, device="cpu", ctx=1024, temperature=0, max_tokens=48, pool_workers=0, pool_affinity="none"
    ) as llm:
        yield llm


def asking(text):
    return [{"role": "user", "content": text}]


def test_json_mode_leaves_the_keys_as_the_model_wants_them(llm):
    reply = llm.chat(
        asking("Extract as JSON (keys: city, country): I live in Lyon, France."), schema={"type": "object"}
    )
    assert json.loads(reply.text) == {"city": "Lyon", "country": "France"}


def test_an_optional_key_can_follow_one_that_the_schema_lists_after_it(llm):
    schema = {"type": "object", "properties": {"end_line": {"type": "integer"}, "start_line": {"type": "integer"}}}
    reply = llm.chat(asking('Give the range "lines 10 to 20" as JSON'), schema=schema)
    assert json.loads(reply.text) == {"start_line": 10, "end_line": 20}


def test_with_tools_and_a_schema_the_model_calls_and_then_answers(llm):
    schema = {"type": "object", "properties": {"celsius": {"type": "integer"}}, "required": ["celsius"]}
    request = {"tools": [tool("get_weather", ["city"], city={"type": "string"})], "schema": schema}
    messages = asking("What is the weather in Oslo?")
    first = llm.chat(messages, **request)
    assert [(call.name, json.loads(call.arguments)) for call in first.tool_calls] == [("get_weather", {"city": "Oslo"})]
    result = {"role": "tool", "tool_call_id": first.message["tool_calls"][0]["id"], "content": "It is 17 degrees."}
    second = llm.chat([*messages, first.message, result], **request)
    assert not second.tool_calls
    assert json.loads(second.text)["celsius"] == 17
