"""A mask allows every spelling of each valid value, and no value that breaks an enforced keyword."""

import datetime as dt
import enum
import ipaddress
import json
import random
import re
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field

from hotset.host.errors import HotsetError
from hotset.text.conversation.schema import resolved, root_properties
from support.spellings import respell
from support.text import Scripted, tool, walk

MODEL = Scripted.named("granite")


def allows(schema, text):
    grammar = MODEL.chat.constraint(schema)
    for token in MODEL.ids(text):
        if not grammar.mask().item(token // 32) >> token % 32 & 1:
            return False
        grammar.accept(token)
    return grammar.breach is None


class Colour(enum.Enum):
    RED = "red"
    SEA = "sea green/é"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str | None = None


class Tree(pydantic.BaseModel):
    size: float
    children: list["Tree"] = []


ID = "0e8f4c1a-9b2d-4c3e-8f5a-6b7c8d9e0f1a"
# An annotation, values that fit it, and values that break an enforced keyword.
FIELDS = [
    (int, [0, -7, 2**70], [1.5, "1", None]),
    (float, [0.5, -1e-9, 6.02e23, 3], ["1", True]),
    (str, ["", 'a"\\/\n\x7fé😀'], [1, None]),
    (bool | None, [True, None], [0]),
    (Any, [{"a": [1, {"b": None}]}, []], []),
    (Annotated[int, Field(gt=-3, lt=250)], [-2, 0, 249], [-3, 250, 1000]),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], [-(2**63), 2**63 - 1], [2**63]),
    (Annotated[float, Field(gt=0, le=1)], [1.0, 1e-05, 0.25], [0, 1.001, -0.5]),
    (Annotated[str, Field(min_length=2, max_length=3)], ["é😀", 'a\n"'], ["😀", "abcd"]),
    (Annotated[str, Field(pattern=r"\d{2}/é")], ["12/é", 'on "12/é"!'], ["1/é"]),
    (Annotated[str, Field(pattern=r"^\p{Lu}\p{Ll}+$")], ["Émile"], ["émile", "Émile "]),
    (Literal["a", 1, None, 2.5], ["a", 1, None, 2.5], ["b", 2, False]),
    (Colour, ["red", "sea green/é"], ["sea"]),
    (Decimal, ["1.50", 1.5], [None]),
    (Path, ["/a b"], [1]),
    (pydantic.UUID4, [ID, ID.upper()], ["0e8f"]),
    (uuid.UUID, [ID], [ID + "0"]),
    (pydantic.HttpUrl, ["https://example.org/a?b=é"], ["no url"]),
    (dt.datetime, ["2024-02-29T10:00:00", "2024-01-01T10:00:00.5+02:00"], ["2023-02-29T10:00:00Z"]),
    (dt.time, ["23:59:01"], ["24:00:00"]),
    (dt.timedelta, ["P3DT4.5S", "-PT1H"], ["P"]),
    (ipaddress.IPv6Address, ["::", "fe80::1", "::ffff:1.2.3.4"], ["1::2::3"]),
    (set[int], [[2, 1]], [["a"]]),
    (tuple[int, str], [[1, "a"]], [[1], ["a", 1], [1, "a", 2]]),
    (Annotated[list[int], Field(min_length=1, max_length=2)], [[1], [1, 2]], [[], [1, 2, 3]]),
    (dict[Colour, int], [{}, {"red": 1, "sea green/é": 2}], [{"blue": 1}, {"red": "a"}]),
    (Annotated[dict[str, int], Field(min_length=1, max_length=2)], [{"a": 1, "": 2}], [{}, {"a": 1, "b": 2, "c": 3}]),
    (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        [{"kind": "cat", "lives": 9}, {"kind": "dog", "name": None}],
        [{"kind": "cat"}, {"kind": "cat", "lives": 1, "name": "a"}, {"kind": "dog", "name": 1}],
    ),
    (Tree, [{"size": 1, "children": [{"size": 2.5, "children": [{"size": 0}]}]}], [{"size": 1, "children": [{}]}]),
]


@pytest.mark.parametrize("seed", range(len(FIELDS)))
def test_a_pydantic_model_allows_its_instances_in_any_spelling_and_no_broken_one(seed):
    rng = random.Random(seed)
    fields = dict(zip(("a", "ab", "é b", "c"), [FIELDS[seed], *rng.sample(FIELDS, 3)], strict=True))
    model = pydantic.create_model("Model", **{name: (field[0], ...) for name, field in fields.items()})
    schema = model.model_json_schema()
    for first in FIELDS[seed][1] * 2:
        value = {name: rng.choice(field[1]) for name, field in fields.items()} | {"a": first}
        model.model_validate(value)
        assert allows(schema, text := respell(value, rng)), text
    for broken in [*({**value, "a": one} for one in FIELDS[seed][2]), {"a": value["a"]}]:
        with pytest.raises(pydantic.ValidationError):
            model.model_validate_json(json.dumps(broken), strict=True)
        assert not allows(schema, text := respell(broken, rng)), text


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DOUBLE = 1.7976931348623157e308
MANY = {f"k{at}": INTEGER for at in range(70)}
# A schema, values that fit it, and values that do not.
SCHEMAS = [
    (record(end_line=INTEGER, start_line=INTEGER), [{"start_line": 10, "end_line": 20}, {}], [{"end_line": "x"}]),
    ({**STRING, "nullable": True}, ["a", None], [1]),
    ({"allOf": [{"enum": ["a"]}], "nullable": True}, ["a", None], ["b"]),
    ({**STRING, "format": "email", "pattern": EMAIL}, ["a.b+c@example.org"], [".a@example.org", "a..b@example.org"]),
    ({"type": "number", "minimum": -DOUBLE, "maximum": DOUBLE, "format": "double"}, [1e300, -0.5, DOUBLE], ["1"]),
    (record(a={"anyOf": [{"not": {}}, STRING]}, b={"not": {}}), [{"a": "x"}], [{"b": 1}, {"a": 1}]),
    ({"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, [2, 1.5, "a"], [1, 2.5]),
    ({"items": [INTEGER], "additionalItems": False}, [[], [1]], [[1, 2], ["a"]]),
    ({"const": {"b": [1.0, "é"], "a": None}}, [{"a": None, "b": [1, "é"]}], [{"a": None}]),
    ({"allOf": [record("a", a=INTEGER), record("b", a={"minimum": 3})]}, [{"a": 3, "b": 0}], [{"a": 2, "b": 0}]),
    ({**record(a=INTEGER, b=INTEGER), "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}]),
    ({"oneOf": [STRING, {"type": "array", "items": {"$ref": "#"}}]}, ["a", [["a"], "b"]], [[1]]),
    (record(**{"a/b": INTEGER, "c": {"$ref": "#/properties/a~1b"}}), [{"c": 1}], [{"c": "1"}]),
    (record(a={"$ref": "#/$defs/x", "$defs": {"x": INTEGER}}), [{"a": 1}], [{"a": "1"}]),
    ({"patternProperties": {"^x-": INTEGER}, "additionalProperties": STRING}, [{"x-a": 1, "b": "c"}], [{"x-a": "c"}]),
    ({"type": "object", "propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    ({"allOf": [record(a=INTEGER)], "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}]),
    (
        {**record("a", a={}, b={}, c={}), "additionalProperties": False, "minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 2}],
        [{"a": 1}, {"a": 1, "b": 2, "c": 3}],
    ),
    ({"type": "OBJECT", "properties": {"a": {"type": "float", "required": True, "enum": None}}}, [{"a": 0.5}], [[]]),
    ({**STRING, "format": "moment", "maxLength": 2**31}, ["now"], [1]),
    ({"type": "array", "uniqueItems": False, "contains": {}, "minContains": 0, "if": STRING}, [[1, 1]], [1]),
    ({**STRING, "uniqueItems": True, "$defs": {"unused": {"not": {"const": 1}}}}, ["a"], [[]]),
    (record(**MANY), [dict.fromkeys(MANY, 1)], [{"k69": "a"}]),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), SCHEMAS)
def test_schemas_as_generators_write_them_are_enforced_whole(schema, valid, invalid):
    rng = random.Random(0)
    MODEL.prepare(schema=schema, strict=True)
    for value in valid * 2:
        assert allows(schema, text := respell(value, rng)), text
    for value in invalid:
        assert not allows(schema, text := respell(value, rng)), text


@pytest.mark.parametrize("schema", [one[0] for one in SCHEMAS[:-1]])
def test_no_mask_leads_to_a_dead_end(schema):
    json.loads(MODEL.tokenizer.decode(walk(MODEL, MODEL.chat.constraint(schema), 1)))


def test_more_required_keys_than_bits_come_in_any_order_or_under_strict_in_the_schemas():
    schema, value = record(MANY, **MANY), dict.fromkeys(MANY, 1)
    assert allows(schema, respell(value, random.Random(0)))
    assert not allows(schema, json.dumps(dict.fromkeys(list(MANY)[:-1], 1)))
    assert MODEL.obeys(json.dumps(value), schema=schema, strict=True)


def test_white_space_is_bounded_and_a_key_comes_once():
    schema = record(a=INTEGER)
    assert allows(schema, '\n{\n  "a": 1\n}\n')
    for text in ("{" + " " * 65 + '"a":1}', "\n" * 5 + "{}", "{}" + " " * 5, '{"a":1,"\\u0061":2}', '{"a":1,}'):
        assert not allows(schema, text)


def test_an_answer_has_its_listed_keys_before_any_that_the_schema_is_silent_on():
    schema = record("ab", a=INTEGER, b=INTEGER, c=INTEGER)
    assert allows(schema, '{"b":1,"a":1,"other":[],"c":1,"more":2}')
    assert not allows(schema, '{"a":1,"other":[],"b":1}')
    assert not allows(record(a=INTEGER), '{"other":[]}')
    assert allows({**schema, "additionalProperties": True}, '{"other":[],"a":1,"more":2,"b":1}')


def test_an_integer_cannot_start_as_a_fraction():
    assert not allows(INTEGER, "2.5e1")  # a model that meant 2.5 would end up at 25


@pytest.mark.parametrize("step", ["0.01", "0.25", "2.5", "0.005", "1", "5", "200", "3", "60"])
def test_multiples_agree_with_arithmetic(step):
    schema = {"type": "array", "items": {"type": "number", "multipleOf": float(step), "maximum": 1000}}
    for text in ("0", "1.25", "1.5", "1.500", "1.255", "0.1", "-7.5", "-6", "5", "15", "120", "400", "1200", "0.0051"):
        fits = Decimal(text) % Decimal(step) == 0 and Decimal(text) <= 1000
        assert allows(schema, f"[ {text} ,{text}]") == fits, text


@pytest.mark.parametrize("seed", range(12))
def test_bounds_agree_with_arithmetic(seed):
    rng = random.Random(seed)

    def number():
        return float(
            f"{rng.choice('+-')}{rng.choice((0, 1, 9, 10, 19, 25, 105, 999))}e{rng.choice((-12, -3, -1, 0, 1, 11))}"
        )

    low, high = sorted((number(), number() + 2))
    open_low = seed % 2 == 0
    kind = "integer" if seed % 3 == 0 else "number"
    schema = {"type": kind, "exclusiveMinimum" if open_low else "minimum": low, "maximum": high}
    for value in [low, high, *(number() for _ in range(40))]:
        fits = (low < value or (low == value and not open_low)) and value <= high
        if kind == "integer":
            fits = fits and value.is_integer()
            value = int(value) if value.is_integer() else value  # noqa: PLW2901
        assert allows(schema, text := respell(value, rng)) == fits, (schema, text)


PATTERNS = [r"a|^b$", r"(^|/)a+$", r"^(?=.*b)(?!.*aa).{2,3}$", r"^[^\n/]*\"$", r"(?i)^A(b$|/)", r"^(a|b)*?/{,1}$"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_agree_with_python(pattern):
    rng = random.Random(0)
    for _ in range(60):
        text = "".join(rng.choices('aab/"', k=rng.randrange(5)))
        assert allows({"pattern": pattern}, respell(text, rng)) == bool(re.search(pattern, text)), text


LET_GO = [
    ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 1], ["a"]),
    ("pattern", {**STRING, "pattern": r"^(\w)\1\b$"}, "ab", "!"),
    ("pattern", {**STRING, "pattern": r"^\p{Script=Han}+$"}, "ab", 1),
    ("not", {**INTEGER, "not": {"const": 1}}, 1, "a"),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1, "a"),
    ("if", {**INTEGER, "if": {"const": 1}, "then": False}, 1, "a"),
    ("contains", {"type": "array", "contains": INTEGER}, [], 1),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}, {"a": 1}, 1),
]


@pytest.mark.parametrize(("keyword", "inner", "unchecked", "invalid"), LET_GO)
def test_a_keyword_is_let_go_and_logged_once_or_under_strict_refused(keyword, inner, unchecked, invalid, caplog):
    model, schema = Scripted.named("granite"), record(field=inner)
    assert model.obeys(json.dumps({"field": unchecked}), schema=schema)
    assert not model.obeys(json.dumps({"field": invalid}), schema=schema)
    named = f"`{keyword}` at '#/properties/field'"
    assert sum(named in message for message in caplog.messages) == 1
    with pytest.raises(HotsetError, match=f"response format.* is strict, but {named}"):
        model.prepare(schema=schema, strict=True)
    with pytest.raises(HotsetError, match=f"tool 'f' is strict, but {named}"):
        model.prepare(tools=[{"name": "f", "parameters": schema, "strict": True}])
    assert f"`{keyword}`" in (Path(__file__).parents[2] / "docs/schemas.md").read_text()


def tagged(style, **values):
    if style == "xml":
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"</think>\n\n<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
    body = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in values.items())
    return f"<tool_call>f{body}</tool_call>"


CALLS = {
    "json": '<tool_call>\n{\n "arguments" : %s,\n "name": "f"\n}\n</tool_call>',
    "granite": '<|tool_call|> [\n{"name":"f","arguments":%s} ]',
    "harmony": "<|channel|>commentary to=functions.f <|constrain|>json<|message|>%s",
}


@pytest.mark.parametrize("style", [*CALLS, "xml", "glm"])
def test_arguments_may_have_any_spelling_in_every_style(style):
    model, rng = Scripted.named(style), random.Random(0)
    root = pydantic.create_model("F", tree=(Tree, ...), colour=(Colour | None, ...), lives=(int | None, None))
    schema = root.model_json_schema()
    request = {"tools": [{"name": "f", "parameters": {"$defs": schema.pop("$defs"), "allOf": [schema]}}]}

    def written(value):
        if style in CALLS:
            return CALLS[style] % respell(value, rng)
        return tagged(style, **{key: one if isinstance(one, str) else respell(one, rng) for key, one in value.items()})

    for colour in ("sea green/é", None, "red"):
        value = {"lives": 3, "colour": colour, "tree": {"children": [{"size": 1e-05}], "size": 2.5}}
        assert model.obeys(text := written(value), tool_choice="required", **request), text
        assert [json.loads(arguments) for _, arguments in model.parse(text, **request)[2]] == [value]
    for broken in ({"colour": "blue"}, {"tree": {"children": []}}, {"unlisted": 1}):
        assert not model.obeys(written(value | broken), tool_choice="required", **request)


@pytest.mark.parametrize("style", ["xml", "glm"])
def test_a_bare_string_is_held_to_its_length_and_pattern(style):
    request = {"tools": [tool("f", code={**STRING, "pattern": "^[a-z\n]+$", "maxLength": 4})]}
    assert Scripted.named(style).obeys(tagged(style, code="a\nbc"), **request)
    assert not Scripted.named(style).obeys(tagged(style, code="abcde"), **request)
    assert not Scripted.named(style).obeys(tagged(style, code="A"), **request)


@pytest.mark.parametrize("parameters", [None, {"type": "object", "properties": {}}])
def test_a_tool_with_no_parameters_takes_no_arguments(parameters):
    tools = [{"name": "f", "parameters": parameters}]
    assert MODEL.obeys(CALLS["granite"] % "{ }", tools=tools)
    assert not MODEL.obeys(CALLS["granite"] % '{"name": "f"}', tools=tools)


def test_a_resolved_schema_has_no_references():
    schema = {"$defs": {"A": record("n", n={**STRING, "nullable": True}, more={"$ref": "#/$defs/A"})}}
    properties = {"n": {"type": ["string", "null"]}, "more": {"type": "object"}}
    assert resolved({**schema, "allOf": [{"$ref": "#/$defs/A"}]}) == record("n", **properties)
    assert root_properties({**schema, "anyOf": [{"$ref": "#/$defs/A"}, record(b=INTEGER)]}) == {
        **properties,
        "b": INTEGER,
    }
