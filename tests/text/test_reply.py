import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotset.text.replies.parts import Call, Reasoning, Text
from support.text import HELLO, MODELS, QUICK, TOOLS, Scripted, tool

JSON, XML, SPELLED, GRANITE, HARMONY = map(Scripted.named, ("json", "xml", "spelled", "granite", "harmony"))
LS = ("run", '{"command": "ls"}')
JSON_LS = '<tool_call>\n{"name": "run", "arguments": {"command": "ls"}}\n</tool_call>'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def xml(name="run", **values):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def arguments(model, reply, tools=TOOLS):
    _, text, calls = model.parse("</think>" + reply, tools=tools)
    assert text == ""
    return [json.loads(given) for _, given in calls]


@pytest.mark.parametrize("model", [XML, SPELLED])
@pytest.mark.parametrize(
    "value",
    [
        'make && echo "<b>"',
        "  two\n\nlines\n",
        "",
        "007",
        "a</tool_call>b",
        "x </parameter> y",
        "<think></think>",
        "é😀",
    ],
)
def test_xml_values_are_kept_byte_for_byte(model, value):
    assert arguments(model, xml(command=value)) == [{"command": value}]


def test_missing_closing_tags_are_recovered():
    call = xml(command='make && echo "<b>"', timeout=5)
    expected = [{"command": 'make && echo "<b>"', "timeout": 5}]
    assert arguments(XML, call.replace("</parameter>\n", "")) == expected
    assert arguments(XML, call.replace("</parameter>\n", "", 1)) == expected
    assert arguments(XML, call.replace("</function>\n", "")) == expected
    assert arguments(XML, call.removesuffix("</tool_call>")) == expected
    assert arguments(XML, call.removeprefix("<tool_call>\n")) == expected


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "true", "true"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "array"}, "['a', 1]", ["a", 1]),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "12", "12"),
        ({"$ref": "#/properties/key"}, "12", 12),
        ({}, "plain words", "plain words"),
        ({}, "1, 2", "1, 2"),
        ({}, "[1,2]", [1, 2]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "array"}, '["\\ud800"]', ["\ufffd"]),
    ],
)
def test_xml_values_are_typed_by_the_schema(schema, written, value):
    tools = [tool("run", key=schema, other={"type": "string"})]
    assert arguments(XML, xml(key=written), tools) == [{"key": value}]


def test_a_call_before_thinking_closes_is_a_call():
    reply = "I will list it.\n" + xml(timeout=5, command="ls")
    expected = ("I will list it.", "", [("run", '{"timeout": 5, "command": "ls"}')])
    assert XML.parse(reply, tools=TOOLS) == XML.parse(reply + "\n</think>\n", tools=TOOLS) == expected


def test_a_call_tried_out_while_thinking_is_reasoning():
    assert JSON.parse(f"<think>{JSON_LS} or not</think>No.", tools=TOOLS) == (f"{JSON_LS} or not", "No.", [])
    assert JSON.parse(f"<think>{JSON_LS}</think>{JSON_LS}", tools=TOOLS) == (JSON_LS, "", [LS])
    assert JSON.parse("<think>Use <tool_call> tags</think>No.", tools=TOOLS) == ("Use <tool_call> tags", "No.", [])


def test_parallel_calls_have_their_own_index_and_id():
    parser = JSON.prepare(tools=TOOLS).parser
    events = [event for token in JSON.ids(f"{JSON_LS}\n{JSON_LS}", end=False) for event in parser.push(token)]
    assert [(type(event), event.index) for event in events] == [(Call, 0), (Call, 1)]
    assert events[0].id != events[1].id
    assert parser.finish() == []
    assert parser.calls == events


def test_a_spelled_think_tag_does_not_end_reasoning():
    ids = XML.tokenizer.encode("Say </think> now") + XML.ids("\n</think>\n\nDone", end=False)
    assert XML.parse(ids) == ("Say </think> now", "Done", [])


def test_the_prompt_decides_whether_the_reply_starts_in_reasoning():
    assert XML.parse("a\n</think>\n\nb") == SPELLED.parse("a\n</think>\n\nb") == ("a", "b", [])
    assert XML.parse("b", reasoning=False) == JSON.parse("b") == ("", "b", [])
    assert JSON.parse("\n<think>\na\n</think>\n\nb <think>") == ("a", "b <think>", [])
    assert JSON.parse("b", messages=[{"role": "user", "content": "<think>"}]) == ("", "b", [])


def test_a_continued_answer_keeps_its_first_space():
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    for model in (JSON, XML, GRANITE, HARMONY):
        assert model.parse(" so", messages=messages, prefill=True) == ("", " so", [])


def test_text_streams_as_it_comes():
    parser = JSON.prepare(tools=TOOLS).parser
    events = [parser.push(token) for token in JSON.ids("<think>ab</think>cd", end=False)]
    assert events == [[], [Reasoning("a")], [Reasoning("b")], [], [Text("c")], [Text("d")]]


def test_stop_strings_apply_to_the_answer_alone():
    assert JSON.parse(f"<think>a ls</think>{JSON_LS}", tools=TOOLS, stop=["ls"]) == ("a ls", "", [LS])
    assert JSON.parse(f"one ls two{JSON_LS}", tools=TOOLS, stop=["ls"]) == ("", "one ", [])
    assert JSON.parse(f"one l{JSON_LS}", tools=TOOLS, stop=["ls"]) == ("", "one l", [LS])
    assert JSON.parse("<think>a</think>\n\nb\nc", stop=["\n"]) == ("a", "b", [])
    assert HARMONY.parse(ANALYSIS + "<|channel|>final<|message|>Yes. No", stop=["."]) == ("Hm.", "Yes", [])


@pytest.mark.parametrize(
    "body",
    [
        '{"arguments": {"command": "ls"}, "name": "run"}',
        '{"name": "run", "arguments": {"command": "ls"}',
        '{"name": "run", "arguments": {"command": "ls"}}}',
        '{"name": "run", "parameters": {"command": "ls"}}',
        '{"name": "run", "arguments": "{\\"command\\": \\"ls\\"}"}',
        '```json\n{"name": "run", "arguments": {"command": "ls"}}\n```',
        "{'name': 'run', 'arguments': {'command': 'ls',}}",
        '{"arguments": {"command": "ls"}}',
    ],
)
def test_near_json_is_recovered(body):
    assert JSON.parse(f"Sure.\n<tool_call>\n{body}\n</tool_call>", tools=TOOLS) == ("", "Sure.", [LS])


@pytest.mark.parametrize("body", ['{"name": "run", "arguments": {oops}}', "[]", '{"name": 3}', "[" * 5000, " run ls"])
def test_what_is_not_a_call_is_returned_as_text(body):
    reply = f"Sure.\n<tool_call>{body}</tool_call>"
    assert JSON.parse(reply, tools=TOOLS) == ("", reply, [])


def test_a_call_cut_by_a_limit_is_not_completed():
    for model, reply in ((JSON, JSON_LS[:-16]), (JSON, JSON_LS[:-15]), (XML, xml(command="rm -r /tmp/a")[:-40])):
        assert model.parse(reply, end=False, tools=TOOLS, reasoning=False) == ("", reply, [])


def test_arguments_keep_the_models_spelling():
    written = '{"command":"\\u00e9</tool_call>",  "timeout":1}'
    reply = f'<tool_call>{{"name": "run", "arguments": {written}}}</tool_call>'
    assert JSON.parse(reply, tools=TOOLS) == ("", "", [("run", written)])


def test_calls_are_text_when_none_may_be_made():
    assert JSON.parse(JSON_LS) == JSON.parse(JSON_LS, tools=TOOLS, tool_choice="none") == ("", JSON_LS, [])


@pytest.mark.parametrize("opener", ["<tool_call>", "<|tool_call|>"])
def test_granite(opener):
    call = '{"arguments": {"command": "ls"}, "name": "run"}'
    assert GRANITE.parse(f"Sure. {opener}[{call}, {call}]", tools=TOOLS) == ("", "Sure. ", [LS, LS])
    assert GRANITE.parse("a <tool_cal", tools=TOOLS) == ("", "a <tool_cal", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.run <|constrain|>json",
        "<|channel|>analysis to=functions.run<|constrain|>json",
        " to=functions.run<|channel|>commentary json",
    ],
)
def test_harmony_calls(header):
    assert HARMONY.parse(f'{ANALYSIS}{header}<|message|>{{"command": "ls"}}', tools=TOOLS) == ("Hm.", "", [LS])
    assert HARMONY.parse(f"{ANALYSIS}{header}<|message|>ls", tools=TOOLS) == ("Hm.", "ls", [])


def test_harmony_text():
    preamble = "<|channel|>commentary<|message|>One.<|end|><|start|>assistant"
    assert HARMONY.parse(f"{ANALYSIS * 2}{preamble}<|channel|>final<|message|>Two.") == ("Hm.\nHm.", "One.\n\nTwo.", [])
    assert HARMONY.parse("No header") == ("", "No header", [])
    assert HARMONY.parse(ANALYSIS[:-3], end=False) == ("Hm.", "", [])


FRAGMENTS = [
    *(tag for _, control, added in MODELS.values() for tag in (*control[1:], *added)),
    *("<function=run>", "</function>", "<parameter=command>", "</parameter>", "analysis", " to=functions.run"),
    *('{"name": "run"', ', "arguments": ', JSON_LS, "{", "}", "[", "]", '"', "\\", "\n", " ", "é", "1"),
]


@QUICK
@given(st.sampled_from([JSON, XML, SPELLED, GRANITE, HARMONY]), st.lists(st.sampled_from(FRAGMENTS)), st.booleans())
def test_any_reply_is_read_and_its_arguments_are_objects(model, fragments, end):
    _, _, calls = model.parse("".join(fragments), end, tools=TOOLS)
    assert all(isinstance(json.loads(given), dict) for _, given in calls)


@QUICK
@given(st.text("ab <>/\n_{é"))
def test_plain_text_comes_through_unchanged(text):
    assert JSON.parse(text, tools=TOOLS) == GRANITE.parse(text, tools=TOOLS) == ("", text, [])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("run<arg_key>timeout</arg_key><arg_value>3</arg_value>", {"timeout": 3}),
        (
            "run\n<arg_key>command</arg_key>\n<arg_value> 3 && </tool_call>\n</arg_value>\n",
            {"command": " 3 && </tool_call>\n"},
        ),
        (
            "run<arg_key>command</arg_key><arg_value>ls\n<arg_key>quiet</arg_key><arg_value>true</arg_value>",
            {"command": "ls", "quiet": True},
        ),
        ("run\n", {}),
    ],
)
def test_glm_calls(body, arguments):
    parsed = Scripted.named("glm").parse(f"\n<think>Hm.</think>\nSure.\n<tool_call>{body}</tool_call>", tools=TOOLS)
    assert parsed == ("Hm.", "Sure.", [("run", json.dumps(arguments))])
