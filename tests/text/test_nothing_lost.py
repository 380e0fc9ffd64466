"""What a request says reaches the model, or the log says that it did not."""

import base64
import json
import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hotset import LLM, HotsetError
from hotset.text.conversation.content import content_text, placeholder
from hotset.text.prompts.definitions import REMINDER
from support.conversations import EFFORTS, KINDS, Conversation, text_of
from support.text import BUILT_IN, HELLO, MODELS, QUICK, TOOLS, Scripted, echo, tool, write_styled

ALL = {name: Scripted.named(name) for name in MODELS} | {name: Scripted.built_in(name) for name in BUILT_IN}
CHATML = ALL["json"]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
NOTES = base64.b64encode("Café at 9".encode()).decode()
DRESSES = ("{}", " {}\n", "<think>{}", "{}</think>b", '"{}" <|im_end|>\\ é', "<tool_response>{}</tool_response>")


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(write_styled(tmp_path_factory.mktemp("any") / "any.gguf", "json"), device="cpu", pool_workers=0) as llm:
        yield llm


@pytest.mark.parametrize("name", ALL)
@settings(QUICK, max_examples=20)
@given(
    kinds=st.lists(st.sampled_from(KINDS), min_size=1, max_size=6),
    tools=st.booleans(),
    schema=st.booleans(),
    effort=st.sampled_from(EFFORTS),
    dress=st.sampled_from(DRESSES),
)
def test_no_text_in_a_request_is_missing_from_its_prompt(llm, name, kinds, tools, schema, effort, dress):
    conversation = Conversation(kinds, tools, schema, effort, dress)
    for request in conversation.requests(llm):
        assert conversation.lost_from(text_of(ALL[name], request)) == []


@pytest.mark.parametrize("name", ["glm4moe", "qwen3moe"])
def test_a_reply_that_was_begun_in_a_think_block_is_kept_with_reasoning_off(llm, name):
    conversation = Conversation(["user", "assistant"], effort="none", dress="<think>{}")
    for request in conversation.requests(llm):
        assert conversation.lost_from(text_of(ALL[name], request)) == []


@pytest.mark.parametrize(
    "result",
    [
        [{"type": "forecast", "celsius": -17}],
        {"type": "forecast", "celsius": -17},
        [{"type": "file", "name": "a.txt", "size": 3, "url": "x"}, {"type": "dir", "name": "src"}],
        [{"type": "text", "text": "Hi", "author": "Ann"}],
        [{"type": "tweet", "text": "Hi", "likes": 4}],
        [{"type": "image", "width": 3}],
        [1, None],
    ],
)
def test_a_tools_own_data_stays_whole(result):
    reply, answer = echo("", "", [("run", "{}")])
    assert json.dumps(result) in CHATML.prompt([*HELLO, reply, answer | {"content": result}])


@pytest.mark.parametrize(
    ("part", "text"),
    [
        ({"type": "file", "file": {"filename": "a", "file_data": f"data:text/plain;base64,{NOTES}"}}, "[file a]\n{}"),
        ({"type": "input_file", "file_data": NOTES}, "{}"),
        ({"type": "input_file", "file_data": "data:text/plain;charset=latin-1,Caf%E9%20at%209"}, "{}"),
        ({"type": "file", "data": NOTES, "mediaType": "application/json"}, "{}"),
        ({"type": "document", "source": {"type": "text", "data": "Café at 9"}, "context": "Old"}, "Old\n{}"),
        ({"type": "resource", "resource": {"uri": "a", "text": "Café at 9"}}, "[file a]\n{}"),
        ({"text": "Café at 9"}, "{}"),
        ({"type": "new", "body": "Café at 9"}, '{"type": "new", "body": "{}"}'),
        ({"type": "input_file", "filename": "a.pdf", "file_data": "JVBERi0xLjQ="}, placeholder("file a.pdf")),
        ({"type": "file", "file": {"file_id": "file-1"}}, placeholder("file")),
        ({"type": "input_audio", "input_audio": {"data": NOTES}}, placeholder("audio")),
        (IMAGE, placeholder("image")),
    ],
)
def test_only_media_becomes_a_placeholder(part, text):
    assert content_text(["See", part]) == "See\n" + text.replace("{}", "Café at 9")


def test_an_image_is_told_to_the_model_and_the_log(caplog):
    model = Scripted.named("json")
    reply, result = echo("", "", [("run", "{}")])
    for messages in ([{"role": "user", "content": [IMAGE]}], [*HELLO, reply, result | {"content": [IMAGE]}]):
        caplog.clear()
        assert "[image omitted: you cannot see it," in model.prompt(messages)
        assert not caplog.text  # a count of tokens tells the model nothing
        model.prepare(messages)
        assert "The model cannot see it" in caplog.text
    assert placeholder("image") in model.prompt([{"role": "user", "content": "What?", "images": ["iVBORw0KGgo="]}])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"content": None, "refusal": "No."}, "assistant\nNo.<"),
        ({"content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]}, "Hm\n</think>\n\nYes"),
        ({"content": "Yes", "reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]}, "Hm\n</think>\n\nYes"),
        ({"parts": [{"type": "text", "text": "Yes"}]}, "assistant\nYes<"),
        ({"audio": {"id": "a", "transcript": "Yes"}}, "assistant\nYes<"),
        ({"tool_calls": [{"name": "run", "args": {"a": 1}}]}, '"arguments": {"a": 1}'),
    ],
)
def test_every_form_of_an_earlier_reply_is_read(fields, expected):
    assert expected in CHATML.prompt([*HELLO, {"role": "assistant", **fields}, *HELLO])


def test_names_reach_the_model_or_the_log(caplog):
    messages = [{"role": role, "content": "Hi", "name": name} for role, name in (("user", "Ann"), ("assistant", "Bo"))]
    assert "user\nAnn: Hi<" in Scripted.named("json").prompt(messages)
    assert "names of assistant messages are left out" in caplog.text
    assert "weather: Warm" in CHATML.prompt([*HELLO, {"role": "function", "name": "weather", "content": "Warm"}])
    shows = Scripted.named("json", "{{ messages[0].name }}>{{ messages[0].content }}")
    assert shows.prompt(messages[:1]) == "Ann>Hi"


def test_harmony_keeps_the_text_beside_a_call_once_it_is_answered():
    messages = [*HELLO, *echo("", "Let me look.", [("run", "{}")]), {"role": "assistant", "content": "Done"}, *HELLO]
    preamble = "<|start|>assistant<|channel|>commentary<|message|>Let me look.<|end|>"
    assert f"{preamble}<|start|>assistant<|channel|>commentary to=functions.run " in ALL["gpt-oss"].prompt(messages)


def test_a_template_that_drops_the_system_message_at_times_gets_it_as_the_users():
    source = "{% for m in messages if m.role != 'system' or messages | length < 3 %}{{ m.content }}|{% endfor %}"
    messages = [{"role": "system", "content": "Rules"}, *HELLO, {"role": "assistant", "content": "Yes"}, *HELLO]
    assert Scripted.named("json", source).prompt(messages) == "Rules\n\nHi|Yes|Hi|"


def test_a_loss_that_nothing_mends_is_told_once(caplog):
    model = Scripted.named("json", "{{ messages[-1].content }}")
    for _ in range(2):
        model.prompt([{"role": "user", "content": "Earlier"}, {"role": "assistant", "content": "Yes"}, *HELLO])
    told = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert len(told) == 1
    assert "drops or rewrites a message of the role user" in told[0]


def test_harmony_is_given_the_types_behind_references_and_unions():
    node = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    properties = {
        "tree": {"$ref": "#/$defs/Node", "description": "The root."},
        "size": {"type": "integer", "minimum": 1, "nullable": True, "default": 2},
        "pair": {"type": "array", "prefixItems": [{"const": 1}, {"enum": ["a", "b"]}]},
        "tags": {"type": "object", "additionalProperties": {"type": "array", "items": {"type": ["string", "null"]}}},
    }
    parameters = {
        "$ref": "#/$defs/Root",
        "$defs": {"Node": node, "Root": {"properties": properties, "required": ["tree"]}},
    }
    expected = (
        "type f = (_: {\n// The root.\ntree: {\nkids?: object[],\n},\n// (minimum: 1)\n"
        "size?: number | null, // default: 2\n"
        'pair?: [1, "a" | "b"],\ntags?: {\n[key: string]: (string | null)[],\n},\n}) => any;'
    )
    assert expected in ALL["gpt-oss"].prompt(tools=[{"name": "f", "parameters": parameters}])


def test_an_answers_schema_joins_the_prompt_when_the_mask_is_not_enough():
    plain = {"type": "object", "properties": {"city": {"type": "string"}}}
    described = plain | {"description": "In capitals."}
    model = ALL["granite"]
    assert model.prompt(schema={"type": "object"}) == model.prompt(schema=plain) == model.prompt()
    assert model.prompt(schema={"type": "object"}, tools=TOOLS) == model.prompt(tools=TOOLS)
    assert json.dumps(described) in model.prompt(schema=described)
    assert json.dumps(plain) in model.prompt(schema=plain, tools=TOOLS)


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "mistral-v3"])
def test_results_are_followed_by_a_reminder_only_if_the_model_may_call_or_answer(name):
    messages = [*HELLO, *echo("", "", [("run", "{}")])]
    request = {"tools": TOOLS, "schema": {"type": "object"}}
    assert ALL[name].prompt(messages, **request).count(REMINDER) == 1
    assert REMINDER not in ALL[name].prompt(messages, tool_choice="required", **request)
    assert REMINDER not in ALL[name].prompt(messages, tools=TOOLS)


def test_granite_answers_in_the_schema_once_it_has_the_tools_result(granite):
    properties = {"city": {"type": "string"}, "celsius": {"type": "number", "description": "The temperature."}}
    request = {
        "tools": [tool("get_weather", ["city"], city={"type": "string"})],
        "schema": {"type": "object", "properties": properties, "required": list(properties)},
    }
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with LLM(granite, device="cpu", ctx=1024, temperature=0, max_tokens=50, pool_workers=0) as llm:
        called = llm.chat(messages, **request)
        assert [json.loads(call.arguments) for call in called.tool_calls] == [{"city": "Paris"}]
        messages += [called.message, {"role": "tool", "content": '{"temperature": 17, "sky": "cloudy"}'}]
        answered = llm.chat(messages, **request)
    assert json.loads(answered.text) == {"city": "Paris", "celsius": 17}
    assert answered.stats["cached_tokens"] > called.stats["prompt_tokens"]


def test_a_schema_that_comes_late_keeps_the_cached_conversation():
    model, schema = Scripted.named("json"), {"type": "string", "description": "In capitals."}
    before, first = model.answer("<think>Hm.</think>Yes")
    after, second = model.answer('"A"', [*HELLO, *first, *HELLO], schema=schema)
    last = model.encode([*HELLO, *first, *HELLO, *second, *HELLO], schema=schema)
    assert (after[: len(before)], last[: len(after)]) == (before, after)
    assert model.tokenizer.decode(last).count("In capitals.") == 1


def test_every_schema_is_held_to_the_limits_before_it_is_walked():
    chain = {f"d{at}": {"properties": {"a": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(1000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain}
    with pytest.raises(HotsetError, match="response format's schema is more than"):
        CHATML.encode(schema=schema)
    with pytest.raises(HotsetError, match=r"'f'.* is more than"):
        ALL["gpt-oss"].encode(tools=[tool("g"), {"name": "f", "parameters": schema}])
