"""Answers that are held to GBNF, Lark, a regex or a list of choices."""

import pytest

from hotset.host.errors import HotsetError
from hotset.text.conversation.schema import Pattern
from support.text import HELLO, Scripted

MODEL = Scripted.named("granite")
SUMS = 'root ::= term ("+" term)*  # a sum\nterm ::= [0-9]+ "0" |\n  "(" root ")"\n'
CASES = [
    (Pattern("gbnf", 'root ::= word "ing"\nword ::= [a-z]+'), ["singing"], ["ing", "sing ", "\nsing"]),
    (Pattern("gbnf", 'root ::= "a" root | "b" root? | "c"'), ["b", "ab", "abac", "ba" * 200 + "c"], ["a", "cb", ""]),
    (Pattern("gbnf", SUMS), ["100", "(10+(20))+30"], ["0", "(10"]),
    (Pattern("gbnf", r'root ::= "\x41\u00e9\"" [^\]a-c]{1,2} . ("x" | )'), ['Aé"d\n', 'Aé"😀/ax'], ['Aé"]a']),
    (Pattern("gbnf", "root ::= <|tool_call|> !<|tool_call|>"), ["<|tool_call|>a"], ["<|tool_call|>" * 2]),
    (Pattern("lark", 'start: WORD ("," WORD)*\nWORD: /[a-z]+/\n%ignore " "'), ["a , bc"], ["a,"]),
    (Pattern("regex", r"\d{3}/(?!x)\w+"), ["123/ab"], ["123/x", "0123/a", "123/a\n"]),
    (Pattern("choice", ("yes", "yes, sir", 'a"é')), ["yes", "yes, sir", 'a"é'], ["ye", " yes"]),
]


@pytest.mark.parametrize(("pattern", "valid", "invalid"), CASES)
def test_a_pattern_allows_its_texts_and_no_others(pattern, valid, invalid):
    assert [text for text in valid + invalid if MODEL.obeys(text, pattern=pattern)] == valid


@pytest.mark.parametrize(
    ("style", "before"),
    [
        ("xml", "Hm.</think>\n\n"),
        ("spelled", "Hm.</think>\n\n"),
        ("json", "<think>Hm.</think>"),
        ("glm", "\n<think>Hm.</think>\n"),
        ("harmony", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_pattern_binds_the_answer_and_not_the_reasoning(style, before):
    model, pattern = Scripted.named(style), Pattern("choice", ("yes", "no"))
    assert model.obeys(before + "no", pattern=pattern)
    assert model.parse(before + "no", pattern=pattern)[:2] == ("Hm.", "no")
    assert not model.obeys(before + "maybe", pattern=pattern)
    raw = model.chat.constraint(pattern=pattern)
    assert list(model.allowed(raw.mask())) == sorted(model.ids("ny", end=False))


def test_a_supplied_beginning_counts_towards_a_pattern():
    messages = [*HELLO, {"role": "assistant", "content": "ye"}]
    assert MODEL.obeys("s", messages=messages, prefill=True, pattern=Pattern("choice", ("yes",)))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (Pattern("gbnf", "root ::= missing"), "no rule 'missing'"),
        (Pattern("gbnf", 'a ::= "a"'), "no rule 'root'"),
        (Pattern("gbnf", 'root ::= "a"\nb ::= ("b"'), r"line 2 should have a \)"),
        (Pattern("gbnf", "root ::= root"), "GBNF grammar cannot be used"),
        (Pattern("lark", "start: missing"), "Lark grammar cannot be used.*missing"),
        (Pattern("regex", "[a"), "regex cannot be used"),
        (Pattern("regex", r"(a)\1"), "backreference"),
        (Pattern("choice", ()), "one or more strings"),
    ],
)
def test_a_bad_pattern_is_refused_with_its_cause(pattern, message):
    with pytest.raises(HotsetError, match=message):
        MODEL.prepare(pattern=pattern)
