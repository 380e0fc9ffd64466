"""Tool definitions as people and generators write them, and the types that their schemas give to arguments."""

import enum
import json
from typing import Literal

import pydantic
import pytest

from hotset.host.errors import HotsetError
from hotset.text.conversation.tools import read_tools
from support.styles import BARE_CALLS, STYLES, bare_call, call, read

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PLAIN = {"type": "object", "properties": {"zip": STRING, "count": INTEGER}}


def tools(schema):
    return [{"name": "run", "parameters": schema}]


def typed(style, schema, **values):
    [(_, arguments)] = read(style, bare_call(style, values), tools=tools(schema))[2]
    return json.loads(arguments)


@pytest.mark.parametrize("style", BARE_CALLS)
@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/definitions/Input", "definitions": {"Input": PLAIN}},
        {"$ref": "#/$defs/a~1b~0c%20d", "$defs": {"a/b~c d": PLAIN}},
        {"allOf": [{"properties": {"zip": STRING}}, {"properties": {"count": INTEGER}}]},
        {"anyOf": [{"properties": {"zip": STRING}}, {"properties": {"count": INTEGER}}]},
        {"oneOf": [{"$ref": "#/components/schemas/A"}], "components": {"schemas": {"A": PLAIN}}},
        {"properties": {"count": INTEGER}, "additionalProperties": STRING},
        {"properties": {"count": INTEGER}, "patternProperties": {"^z": STRING}, "additionalProperties": False},
        {"properties": {"zip": {"$ref": "#/properties/a/anyOf/0"}, "a": {"anyOf": [STRING]}, "count": INTEGER}},
        {"properties": {"zip": {"type": "STRING"}, "count": {"type": "int"}}},
    ],
)
def test_parameters_are_found_wherever_the_schema_puts_them(style, schema):
    assert typed(style, schema, zip="90210", count="3") == {"zip": "90210", "count": 3}


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "string", "nullable": True}, "12", "12"),
        ({"anyOf": [{"not": {}}, STRING]}, "12", "12"),
        ({"anyOf": [{}, {"type": "null"}]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "integer"]}, "15", 15),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["None", "null", None]}, "None", "None"),
        ({"type": "string", "anyOf": [{"format": "date"}, {"maxLength": 4}]}, "2024", "2024"),
        ({"items": INTEGER}, "[1, 2,]", [1, 2]),
        ({"type": "object"}, '```json\n{"a": 1}\n```', {"a": 1}),
        ({"type": "boolean"}, " true ", True),
        (True, "12", 12),
    ],
)
def test_a_bare_value_gets_the_type_of_its_schema(schema, written, value):
    found = typed("glm", {"properties": {"key": schema}}, key=written)["key"]
    assert (found, type(found)) == (value, type(value))


class Level(enum.StrEnum):
    ONE = "1"


class Node(pydantic.BaseModel):
    label: str
    level: Level = Level.ONE
    weight: float = 1.0
    mode: Literal["true", "false"] = "true"
    note: str | None = None
    sizes: dict[str, int] = {}
    children: list["Node"] = []


@pytest.mark.parametrize("style", STYLES)
def test_a_recursive_pydantic_model_gets_its_instance_back(style):
    node = Node(label="7", note="[1]", weight=2.5, sizes={"a": 1}, children=[Node(label="8")])
    [(_, arguments)] = read(style, call(style, node.model_dump(mode="json")), tools=tools(Node.model_json_schema()))[2]
    assert Node.model_validate_json(arguments, strict=True) == node


def test_defaults_are_found_through_references():
    tool = read_tools(tools(Node.model_json_schema()))["run"]
    assert [tool.defaults_to(*pair) for pair in (("level", "1"), ("weight", 1), ("note", None))] == [True] * 3
    assert [tool.defaults_to(*pair) for pair in (("level", 1), ("weight", True), ("label", None))] == [False] * 3


@pytest.mark.parametrize("style", STYLES)
def test_an_integer_is_handed_over_without_a_fraction(style):
    schema = {"properties": {"a": INTEGER, "b": {"type": "number"}, "c": {"items": {"properties": {"d": INTEGER}}}}}
    written = call(style, {"a": 10.0, "b": 10.0, "c": [{"d": 1e22}, {"d": 1.5}]})
    expected = json.dumps({"a": 10, "b": 10.0, "c": [{"d": 10**22}, {"d": 1.5}]})
    assert read(style, written, tools=tools(schema))[2] == [("run", expected)]


@pytest.mark.parametrize(
    "given",
    [
        {"type": "function", "function": {"name": "run", "parameters": PLAIN, "strict": False}},
        {"type": "function", "name": "run", "parameters": PLAIN},
        {"name": "run", "input_schema": PLAIN, "cache_control": {"type": "ephemeral"}},
        {"name": "run", "inputSchema": PLAIN},
        {"function": {"name": "run", "parameters": None, "input_schema": PLAIN}},
        {"function": {"name": "run"}, "parameters": PLAIN},
        {"name": "run", "parameters": json.dumps(PLAIN)},
    ],
)
def test_every_form_of_a_definition_is_one_tool(given):
    tool = read_tools([given])["run"]
    assert (tool.parameters, tool.strict) == (PLAIN, False)
    assert tool.definition == {"type": "function", "function": {"name": "run", "parameters": PLAIN}}


def test_strict_is_read_and_kept_from_the_prompt():
    tool = read_tools([{"name": "run", "strict": True}])["run"]
    assert (tool.strict, tool.definition["function"]) == (True, {"name": "run"})


@pytest.mark.parametrize("parameters", [None, {}, [], ""])
def test_a_tool_may_have_no_parameters(parameters):
    assert read_tools(tools(parameters))["run"].parameters == {}


@pytest.mark.parametrize("parameters", [3, "{oops", [{"name": "city"}]])
def test_parameters_that_are_no_schema_are_refused_by_name(parameters):
    with pytest.raises(HotsetError, match=r"tools\[0\]\.parameters \(of 'run'\) is not a JSON schema"):
        read_tools(tools(parameters))


def test_a_schema_past_the_limits_is_refused_by_name():
    chain = {f"d{at}": {"$ref": f"#/$defs/d{at + 1}"} for at in range(1000)}
    with pytest.raises(HotsetError, match=r"'run'.* levels deep"):
        read_tools(tools({"$ref": "#/$defs/d0", "$defs": chain}))


def test_tools_that_share_a_name_are_reported_if_they_differ(caplog):
    assert list(read_tools(tools(PLAIN) * 2)) == ["run"]
    assert caplog.text == ""
    assert read_tools(tools({}) + tools(PLAIN))["run"].parameters == PLAIN
    assert "['run']" in caplog.text
