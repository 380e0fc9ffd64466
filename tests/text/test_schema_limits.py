"""No schema or grammar ends or stalls the process. Run as a script, this file tries them all under caps."""

import json
import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import llguidance
import pytest

from hotset.host.errors import HotsetError
from hotset.text.conversation.schema import Pattern
from hotset.text.grammar import constraint as grammar
from hotset.text.grammar import trial
from support.text import Scripted


def chain(length, link):
    definitions = {f"d{at}": link({"$ref": f"#/$defs/d{at + 1}"}) for at in range(length)}
    return {"$defs": definitions | {f"d{length}": {"type": "integer"}}, "properties": {"a": {"$ref": "#/$defs/d0"}}}


def holding(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def rules(count, line):
    return "\n".join(line.format(at, at + 1) for at in range(count))


def gbnf(count, body, last):
    return Pattern("gbnf", f"root ::= r0\n{rules(count, 'r{0} ::= ' + body)}\nr{count} ::= {last}")


# What each gives as an answer's schema, and as a tool's. None is a grammar, and a text is part of a refusal.
SCHEMAS = {
    "chain": (lambda: chain(1000, lambda ref: {"properties": {"a": ref}}), "levels deep", "levels deep"),
    "bare chain": (lambda: chain(1000, lambda ref: ref), "levels deep", "levels deep"),
    "longest chain": (lambda: chain(98, lambda ref: {"properties": {"a": ref}}), None, None),
    "doubling": (lambda: chain(60, lambda ref: {"properties": {"a": ref, "b": dict(ref)}}), None, None),
    "doubling allOf": (lambda: chain(60, lambda ref: {"allOf": [ref, dict(ref)]}), None, None),
    "product": (
        lambda: {"allOf": [{"anyOf": [{"required": [f"a{at}"]}, {"maxItems": at}]} for at in range(30)]},
        None,
        None,
    ),
    "loop": (lambda: {"$ref": "#"}, "no value fits", None),
    "large enum": (lambda: holding({"enum": [f"value {at}" for at in range(5000)]}), None, None),
    "huge enum": (lambda: holding({"enum": list(range(200_000))}), "100,000 values", "100,000 values"),
    "maxItems": (lambda: holding({"type": "array", "minItems": 900_000, "maxItems": 10**30}), None, None),
    "minItems": (lambda: holding({"type": "array", "minItems": 10**9}), "more than 1,000,000", None),
    "bounds": (lambda: holding({"minimum": 5e-324, "maximum": 10**1000, "multipleOf": 1e-300}), None, None),
    "nested regex": (lambda: holding({"pattern": "(" * 5000 + ")" * 5000}), None, None),
    "repeating regex": (lambda: holding({"pattern": "^((a{1000}){1000}){1000}$", "maxLength": 10}), None, None),
}
PATTERNS = {
    "gbnf chain": (lambda: gbnf(9000, '"a" r{1}', "root?"), "too deep"),
    "gbnf brackets": (lambda: Pattern("gbnf", "root ::= " + "(" * 9000), "nested more than"),
    "gbnf doubling": (lambda: gbnf(60, "r{1} r{1}", '"ab"'), "too big"),
    "lark chain": (lambda: Pattern("lark", "start: r0\n" + rules(9000, 'r{}: "a" r{}') + '\nr9000: "a"'), "too deep"),
    "lark schema": (lambda: Pattern("lark", "start: %json " + json.dumps(SCHEMAS["bare chain"][0]())), "too deep"),
    "long regex": (lambda: Pattern("regex", "a" * 600_000), "more than 500,000"),
}


def outcome(model, **request):
    try:
        model.prepare(**request)
    except HotsetError as error:
        return str(error)
    return None


def test_each_is_compiled_or_refused_under_caps_on_memory_and_time():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1"}
    child = subprocess.run([sys.executable, __file__], capture_output=True, text=True, env=environment, check=False)
    assert child.returncode == 0, child.stderr[-2000:]
    found = json.loads(child.stdout)
    for name, (_, *expected) in (SCHEMAS | PATTERNS).items():
        for message, part in zip(found[name], expected, strict=True):
            assert message is None if part is None else part in (message or ""), (name, message)


def test_masks_that_take_too_long_fail_their_reply_alone(monkeypatch):
    model = Scripted.named("granite")
    with monkeypatch.context() as patch:
        patch.setattr(grammar, "ALLOWANCE_SECONDS", -1.0)
        slow = model.prepare(schema={"type": "object"}).grammar
        with pytest.raises(HotsetError, match="masks take too long"):
            slow.mask()
    assert model.obeys("{}", schema={"type": "object"})


def test_a_reply_that_uses_up_the_lexer_leaves_the_same_schema_to_others(monkeypatch):
    monkeypatch.setattr(trial, "limits", lambda: llguidance.LLParserLimits(max_lexer_states=300))
    model, schema = Scripted.named("granite"), {"type": "string", "maxLength": 1000}
    other = model.prepare(schema=schema).grammar
    with pytest.raises(HotsetError, match="too many states"):
        model.obeys(json.dumps("a" * 999), schema=schema)
    assert ord('"') in model.allowed(other.mask())
    assert model.obeys('"a"', schema=schema)


WORDS = """type enum const not if then minimum exclusiveMaximum multipleOf minLength maxLength pattern format items
prefixItems minItems maxItems contains properties required additionalProperties patternProperties propertyNames
minProperties maxProperties dependencies anyOf oneOf allOf $ref nullable a"""
LEAVES = [None, True, False, 0, 2, -1, 0.5, 1e308, "", "a", "#", "#/a", "string", "object", "array", "\\", "\ud800\x00"]


def junk(rng, depth):
    kind = rng.random() if depth else 1
    if kind < 0.5:
        return {rng.choice(WORDS.split()): junk(rng, depth - 1) for _ in range(rng.randrange(4))}
    return [junk(rng, depth - 1) for _ in range(rng.randrange(3))] if kind < 0.7 else rng.choice(LEAVES)


@pytest.mark.parametrize("style", ["xml", "glm"])
def test_any_json_as_a_schema_gives_a_mask_or_a_refusal(style):
    model, rng = Scripted.named(style), random.Random(style)
    usable = 0
    for _ in range(150):
        schema = {rng.choice(WORDS.split()): junk(rng, 3) for _ in range(4)}
        message = outcome(model, schema=schema)
        assert message is None or "schema cannot be used" in message, schema
        usable += message is None
        assert outcome(model, tools=[{"name": "f", "parameters": {"properties": {"a": schema}}}]) is None, schema
    assert usable > 50


def test_any_text_as_a_pattern_gives_a_mask_or_a_refusal():
    model, rng = Scripted.named("granite"), random.Random(0)
    pieces = [*'ab()[]|*+?^$.\\"-', "(?=", "(?!", "{2}", "{0}", "root", "\\d", "\nb ::= "]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randrange(7)))
        for pattern in (Pattern("regex", text), Pattern("gbnf", "root ::= " + text)):
            message = outcome(model, pattern=pattern)
            assert message is None or "cannot be used" in message, pattern


def try_all():
    model = Scripted.named("granite")
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    found = {name: [outcome(model, pattern=make())] for name, (make, _) in PATTERNS.items()}
    for name, (make, *_) in SCHEMAS.items():
        found[name] = [outcome(model, schema=make()), outcome(model, tools=[{"name": "f", "parameters": make()}])]
    return found


if __name__ == "__main__":
    json.dump(try_all(), sys.stdout)
