import json

import numpy as np
import pytest

from hotset.host.errors import HotsetError
from support.text import HELLO, MODELS, TOOLS, Scripted, echo, tool, walk

ALL = {name: Scripted.named(name) for name in MODELS}
JSON, XML, GRANITE, HARMONY = (ALL[name] for name in ("json", "xml", "granite", "harmony"))
PERSON = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 0, "maximum": 99}, "tags": {"enum": [["a"], []]}},
    "required": ["age", "tags"],
    "additionalProperties": False,
}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def call(name, function="run", **values):
    """A call in a model's own form, after its reasoning."""
    if name in ("xml", "spelled"):
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"Hm.\n</think>\n\n<tool_call>\n<function={function}>\n{body}</function>\n</tool_call>"
    if name == "glm":
        body = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in values.items())
        return f"\n<think>Hm.</think>\n<tool_call>{function}\n{body}</tool_call>"
    if name == "harmony":
        header = f"<|channel|>commentary to=functions.{function} <|constrain|>json<|message|>"
        return ANALYSIS + header + json.dumps(values, separators=(",", ":"))
    if name == "granite":
        return "<tool_call>" + json.dumps([{"arguments": values, "name": function}])
    think = "<think>\nHm.\n</think>\n\n" if name == "json" else ""
    return f"{think}<tool_call>\n{json.dumps({'name': function, 'arguments': values})}\n</tool_call>"


@pytest.mark.parametrize("name", ALL)
def test_random_replies_under_required_are_valid_calls(name):
    model, seen = ALL[name], set()
    for seed in range(12):
        ids = walk(model, model.prepare(tools=TOOLS, tool_choice="required").grammar, seed)
        _, text, calls = model.parse(ids, end=False, tools=TOOLS)
        assert calls
        assert not text.strip()
        for function, written in calls:
            seen.add(function)
            values = json.loads(written)
            if function == "run":
                types = {"command": str, "timeout": int, "quiet": bool}
                assert "command" in values
                assert all(type(value) is types[key] for key, value in values.items())
            else:
                assert values.keys() == {"city", "unit"}
                assert values["unit"] in ("c", "f")
    assert seen == {"run", "weather"}


@pytest.mark.parametrize("name", ALL)
def test_random_replies_under_a_schema_fit_it(name):
    model = ALL[name]
    for seed in range(5):
        _, text, _ = model.parse(walk(model, model.prepare(schema=PERSON).grammar, seed), end=False)
        value = json.loads(text)
        assert value.keys() == {"age", "tags"}
        assert value["age"] in range(100)
        assert value["tags"] in (["a"], [])


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_held_to_its_schema_in_any_order(name, choice):
    def obeys(function="run", **values):
        return ALL[name].obeys(call(name, function, **values), tools=TOOLS, tool_choice=choice)

    assert obeys(command='a && "<b>"')
    assert obeys(quiet=True, timeout=3, command="ls")
    assert obeys("weather", unit="c", city="Oslo")
    assert not obeys(timeout=3)
    assert not obeys(command="ls", timeout="soon")
    assert not obeys(command="ls", colour="red")
    assert not obeys("weather", unit="k", city="Oslo")
    assert not obeys("walk", command="ls")


@pytest.mark.parametrize("name", ALL)
def test_an_echoed_call_is_a_prefix_of_the_next_prompt(name):
    model, reply = ALL[name], call(name, timeout=3, command="echo <|im_ <é>")
    before = model.prepare(tools=TOOLS).prompt + model.ids(reply, end=False)
    after = model.prepare([*HELLO, *echo(*model.parse(reply, tools=TOOLS))], tools=TOOLS).prompt
    assert after[: len(before)] == before


@pytest.mark.parametrize("name", ALL)
def test_a_named_tool_is_called_once_and_the_prompt_stays(name):
    model = ALL[name]
    named = {"type": "function", "function": {"name": "weather"}}
    assert model.prompt(tools=TOOLS, tool_choice=named) == model.prompt(tools=TOOLS)
    for seed in range(3):
        ids = walk(model, model.prepare(tools=TOOLS, tool_choice=named).grammar, seed)
        assert [function for function, _ in model.parse(ids, tools=TOOLS)[2]] == ["weather"]


def test_parallel_calls_can_be_ruled_out():
    two = call("json", command="a") + "\n" + call("alternating", command="b")
    assert JSON.obeys(two, tools=TOOLS)
    assert not JSON.obeys(two, tools=TOOLS, parallel_tool_calls=False)


def test_auto_forbids_nothing_until_a_call_opens():
    grammar = JSON.prepare(tools=TOOLS).grammar
    for token in JSON.ids("<think>Use <tool_call> now</think>Sure.<tool_call>", end=False):
        assert grammar.mask() is None
        grammar.accept(token)
    mask = grammar.mask()
    assert (mask.dtype, len(mask)) == (np.uint32, -(-JSON.tokenizer.size // 32))
    assert list(JSON.allowed(mask)) == JSON.tokenizer.encode("\n")
    assert JSON.prepare().grammar is None
    assert HARMONY.obeys(ANALYSIS + "<|channel|>final<|message|>Any text", tools=TOOLS)


def test_none_forbids_calls():
    for name in ("json", "harmony"):
        assert not ALL[name].obeys(call(name, command="ls"), tools=TOOLS, tool_choice="none")
    assert JSON.obeys("Any text", tools=TOOLS, tool_choice="none")
    assert JSON.prompt(tools=TOOLS, tool_choice="none") == JSON.prompt(tools=TOOLS)
    assert GRANITE.prompt(tools=TOOLS, tool_choice="none") == GRANITE.prompt()  # it spells its calls out


def test_allowed_tools_narrow_the_choice():
    allowed = {"mode": "required", "tools": [{"type": "function", "name": "run"}]}
    for choice in ({"type": "allowed_tools", **allowed}, {"type": "allowed_tools", "allowed_tools": allowed}):
        assert JSON.obeys(call("json", command="ls"), tools=TOOLS, tool_choice=choice)
        assert not JSON.obeys(call("json", "weather", unit="c", city="Oslo"), tools=TOOLS, tool_choice=choice)
        assert not JSON.obeys("Hello", tools=TOOLS, tool_choice=choice)


def test_reasoning_is_free_but_cannot_end_the_turn():
    request = {"schema": {"type": "object"}}
    assert XML.obeys('Any { text\n</think>\n\n{"a": [1, "b"]}', **request)
    assert not XML.obeys("Any text", **request)
    assert not XML.obeys("</think>[1]", **request)
    assert JSON.obeys("{}", **request)
    assert not JSON.obeys("<think></think>{}", reasoning=False, **request)


def test_with_a_schema_and_tools_either_may_come():
    assert JSON.obeys(call("json", command="ls"), tools=TOOLS, schema=PERSON)
    assert JSON.obeys('{"age": 3, "tags": []}', tools=TOOLS, schema=PERSON)
    assert not JSON.obeys("Hello", tools=TOOLS, schema=PERSON)


def test_a_supplied_beginning_counts_towards_the_schema():
    begun = {"messages": [*HELLO, {"role": "assistant", "content": '{"age":'}], "prefill": True}
    assert JSON.obeys(' 3, "tags": []}', schema=PERSON, **begun)
    assert HARMONY.obeys('3,"tags":[]}', schema=PERSON, **begun)
    with pytest.raises(HotsetError, match="does not begin as"):
        JSON.prepare(schema={"type": "array"}, **begun)


UNUSABLE = [{"type": "wrong"}, {"$ref": "#/$defs/missing"}, {"type": "string", "pattern": "("}, {"enum": []}]


@pytest.mark.parametrize("schema", [*UNUSABLE, "object"])
def test_an_unusable_response_schema_is_refused(schema):
    with pytest.raises(HotsetError, match="response format"):
        JSON.prepare(schema=schema, tools=TOOLS)


def test_a_refusal_says_what_is_wrong_with_a_pattern():
    with pytest.raises(HotsetError, match=r"pattern at '#/items' cannot be compiled, since a \( is never closed"):
        JSON.prepare(schema={"items": {"type": "string", "pattern": "(x"}})


def test_keywords_that_rule_nothing_out_are_no_cause_for_refusal():
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    properties = {"propertyNames": {"type": "string"}, "all": {"type": "array", "items": record, "uniqueItems": False}}
    schema = {"type": "object", "properties": properties}
    assert JSON.obeys('{"propertyNames": "a", "all": [{"b": 1}]}', schema=schema)
    assert not JSON.obeys('{"all": [{"b": "c"}]}', schema=schema)
    assert not JSON.obeys('{"propertyNames": 1}', schema=schema)


@pytest.mark.parametrize("schema", UNUSABLE)
def test_an_unusable_tool_schema_allows_any_object_for_that_tool_alone(schema):
    tools = [tool("odd", ["key"], key=schema), *TOOLS]
    assert JSON.obeys(call("json", "odd", anything=[1]), tools=tools)
    assert not JSON.obeys(call("json", "run", anything=[1]), tools=tools)


@pytest.mark.parametrize("name", ["json", "xml", "granite"])
def test_tool_schemas_as_clients_write_them(name):
    nested = tool("nested", ["item"], item={"$ref": "#/$defs/item"}, at={"type": "string", "format": "moment"})
    nested["function"]["parameters"]["$defs"] = {"item": {"type": "array", "items": {"type": "integer"}}}
    tools = [nested, {"name": "bare"}, tool("empty"), tool('q"\\ é', key={"type": "string"})]
    assert ALL[name].obeys(call(name, "nested", at="now", item=[1, 2]), tools=tools)
    assert not ALL[name].obeys(call(name, "nested", item=[0.5]), tools=tools)
    assert ALL[name].obeys(call(name, "bare"), tools=tools)
    assert ALL[name].obeys(call(name, "empty"), tools=tools)


def test_a_token_against_the_mask_turns_the_grammar_off():
    grammar = GRANITE.prepare(schema=PERSON).grammar
    grammar.accept(*GRANITE.tokenizer.encode("x"))
    assert grammar.mask() is None
    assert grammar.error


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"tools": TOOLS, "tool_choice": {"name": "walk"}}, "'walk', which is not in tools"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "tool_choice is 'any'"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\] has no name"),
        ({"tools": {"name": "run"}}, "must be a list"),
        ({"reasoning": "much"}, "effort is 'much'"),
        ({"chat_template_kwargs": [1]}, "chat_template_kwargs"),
    ],
)
def test_bad_requests(request_, message):
    with pytest.raises(HotsetError, match=message):
        JSON.prepare(**request_)


@pytest.mark.parametrize(
    ("name", "opening", "closer"),
    [("xml", "", "</think>"), ("spelled", "", "</think>"), ("harmony", "<|channel|>analysis<|message|>", "<|end|>")],
)
def test_a_budget_closes_the_reasoning_and_a_fork_leaves_it_alone(name, opening, closer):
    model = ALL[name]
    grammar = model.prepare(reasoning_budget=3, schema={"type": "object"}).grammar
    for token in model.ids(opening + "ab", end=False):
        grammar.accept(token)
    for one in (grammar.fork(), grammar):
        assert ord("c") in model.allowed(one.mask())
        one.accept(ord("c"))
        for token in model.ids(closer, end=False):
            assert list(model.allowed(one.mask())) == [token]
            one.accept(token)
        assert ord("c") not in model.allowed(one.mask())  # the schema has taken over


@pytest.mark.parametrize("name", ALL)
def test_a_fork_goes_on_alike_and_leaves_no_trace(name):
    model = ALL[name]
    plain, forked = (model.prepare(tools=TOOLS, tool_choice="required").grammar for _ in range(2))
    for token in walk(model, model.prepare(tools=TOOLS, tool_choice="required").grammar, 0):
        fork = forked.fork()
        for grammar in (fork, plain):
            grammar.accept(token)
        np.testing.assert_array_equal(fork.mask(), plain.mask())
        fork.accept(token)  # a draft that will be rejected
        forked.accept(token)
        np.testing.assert_array_equal(forked.mask(), plain.mask())
    assert forked.error is None
