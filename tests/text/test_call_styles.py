"""Reasoning and calls as each family of models writes them, and control tokens in a reply."""

import json

import pytest

from hotset.text.conversation import frames
from hotset.text.conversation.messages import ToolCall
from hotset.text.replies.parser import Opening
from hotset.text.replies.parts import PlainReader, Text, joined
from support.styles import FRAMED, STYLES, call, model, parser, read, with_template
from support.text import DSML_TAGS, TOOLS, Scripted, byte_metadata, model_file, tool, walk

ARGUMENTS = '{"command": "ls"}'
LS = ("run", ARGUMENTS)
LLAMA_LS = f'{{"name": "run", "parameters": {ARGUMENTS}}}'
OBJECT_LS = f'{{"name": "run", "arguments": {ARGUMENTS}}}'


@pytest.mark.parametrize("style", STYLES)
def test_every_style_gives_its_call(style):
    arguments = {"timeout": 3, "command": 'echo "<é>" && ls\n', "quiet": True}
    reasoning, text, [(name, given)] = read(style, call(style, arguments))
    assert (reasoning, text, name, json.loads(given)) == ("", "", "run", arguments)


@pytest.mark.parametrize("style", FRAMED)
def test_calls_that_a_frame_spells_are_read_back(style):
    found = model(style).template.style
    for frame in found.frames:
        written = frame.spell([ToolCall(*LS, found.call_id(str(at))) for at in range(2)])
        assert read(style, written) == ("", "", [LS, LS])


@pytest.mark.parametrize("style", FRAMED)
def test_a_required_call_passes_the_mask_and_whatever_passes_is_a_call(style):
    request = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False, "reasoning": False}
    assert model(style).obeys(call(style, {"unit": "c", "city": "Lyon"}, "weather"), **request)
    if style != "minicpm":  # the mask leaves its parameters free
        for seed in range(3):
            _, text, calls = model(style).parse(
                walk(model(style), model(style).prepare(**request).grammar, seed), **request
            )
            assert (text.strip(), [name for name, _ in calls]) == ("", ["weather"])


@pytest.mark.parametrize("style", [style for style in STYLES if style not in ("harmony", "functionary", "minicpm")])
def test_text_before_and_after_a_call_is_kept(style):
    written = call(style, {"command": "ls"})
    written = "<|python_tag|>" + written if style == "llama" else written
    _, text, calls = read(style, f"Sure.{written}\nDone.")
    assert (text, calls) == ("Sure.\nDone.", [LS])


@pytest.mark.parametrize(
    ("written", "count"),
    [
        (f"[TOOL_CALLS][{OBJECT_LS}]", 1),
        (f"[TOOL_CALLS] [{OBJECT_LS}, {OBJECT_LS}]", 2),
        (f'[TOOL_CALLS][{OBJECT_LS[:-1]}, "id": "a1B2c3D4e"}}]', 1),
        (f"[TOOL_CALLS][{OBJECT_LS[:-1]}]", 1),
        (f"[TOOL_CALLS]{OBJECT_LS}", 1),
        (f"[TOOL_CALLS]run[ARGS]{ARGUMENTS}[TOOL_CALLS]run[ARGS]{ARGUMENTS}", 2),
        (f"[TOOL_CALLS] run[CALL_ID] a1B2c3D4e[ARGS] {ARGUMENTS}", 1),
        (f"[TOOL_CALLS]run{ARGUMENTS}", 1),
    ],
)
def test_mistral_takes_each_of_its_forms_whatever_the_template(written, count):
    assert read("mistral", "Sure." + written) == ("", "Sure.", [LS] * count)


def test_mistral_reasoning():
    assert read("mistral", "[THINK]Hm.[/THINK]Yes.") == ("Hm.", "Yes.", [])
    assert read("mistral", "[THINK]a[/THINK]One.[THINK]b[/THINK] Two.") == ("a\nb", "One. Two.", [])
    assert read("mistral", f"[THINK]Hm.[/THINK][TOOL_CALLS]run[ARGS]{ARGUMENTS}") == ("Hm.", "", [LS])
    assert read("mistral", f"[THINK]Hm.[TOOL_CALLS]run[ARGS]{ARGUMENTS}") == ("Hm.", "", [LS])
    assert model("mistral").parse("[THINK]Hm.[/THINK]Yes.") == ("Hm.", "Yes.", [])


def test_mistral_may_spell_out_both_tags_or_neither():
    spelled = model("mistral").tokenizer.encode
    assert read("mistral", spelled("[THINK]Hm.[/THINK]Yes.")) == ("Hm.", "Yes.", [])
    assert read("mistral", spelled("Write [THINK]a[/THINK].")) == ("", "Write [THINK]a[/THINK].", [])
    ids = [*spelled("[THINK]", special=True), *spelled("a [/THINK] b"), *spelled("[/THINK]c", special=True)]
    assert read("mistral", ids) == ("a [/THINK] b", "c", [])


def test_ids_are_unique_and_give_back_what_the_model_wrote():
    reader, style = parser("mistral-id"), model("mistral-id").template.style
    for token in model("mistral-id").ids(call("mistral-id", {}) * 2):
        reader.push(token)
    reader.finish()
    first, second = (one.id for one in reader.calls)
    assert first != second
    assert style.call_id(first) == style.call_id(second) == "a1B2c3D4e"
    ids = [style.call_id(given) for given in ("", "call_1", "call_2", "functions.run:0", "é" * 9, "\ud800")]
    assert len(set(ids)) == 6
    assert all(len(one) == 9 and one.isascii() and one.isalnum() for one in ids)
    assert model("json").template.style.call_id("call_1") == "call_1"


@pytest.mark.parametrize(
    ("written", "text", "count"),
    [
        (f"<|python_tag|>{LLAMA_LS}<|eom_id|>", "", 1),
        (f"<|python_tag|>{LLAMA_LS}; {LLAMA_LS}", "", 2),
        (f"<|python_tag|><function=run>{ARGUMENTS}</function>", "", 1),
        (f"<function=run>{ARGUMENTS}", "", 1),
        (LLAMA_LS.replace(" ", "", 3), "", 1),
        (f"\n{LLAMA_LS}\n{LLAMA_LS}", "", 2),
        ('{\n  "type": "function",\n  ' + LLAMA_LS[1:], "", 1),
        (f'{{"type": "function", "function": {LLAMA_LS}}}', "", 1),
        (f"I will list it:\n\n{LLAMA_LS}", "I will list it:", 1),
    ],
)
def test_llama_calls(written, text, count):
    assert read("llama", written) == ("", text, [LS] * count)


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "Alice", "parameters": {}}',
        '{"name": "run"}',
        '{"name": "run", "description": "Runs.", "parameters": {"type": "object"}}',
        f"{LLAMA_LS}\nis how a call looks.",
        f"Like so:\n```json\n{LLAMA_LS}\n```",
        f"Like so: {LLAMA_LS}",
        f'{{"steps": [\n{LLAMA_LS}\n]}}',
        "<|python_tag|>print(1)",
    ],
)
def test_llama_json_that_is_no_call_stays_text(written):
    assert read("llama", written) == ("", written, [])


def test_llama_json_streams_once_it_cannot_be_a_call():
    reader = parser("llama")
    parts = [part for token in model("llama").ids('{"name": "Al', end=False) for part in reader.push(token)]
    assert joined(parts, Text) == '{"name": "Al'
    assert read("llama", LLAMA_LS, tools=None) == ("", LLAMA_LS, [])


@pytest.mark.parametrize("style", ["mistral-list", "mistral", "llama"])
def test_a_models_own_calls_are_read_though_its_template_knows_no_tools(style):
    plain = with_template(style, "{% for message in messages %}{{ message.content }}{% endfor %}")
    written = call(style, {"command": "ls"})
    for reply in (written, f"<tool_call>{OBJECT_LS}</tool_call>", *["<|python_tag|>" + written] * (style == "llama")):
        assert plain.parse(reply, tools=TOOLS) == ("", "", [LS])


def test_gemma_reasoning_has_a_label():
    assert read("gemma", "<|channel>thought\nHm.\n<channel|>Yes.") == ("Hm.", "Yes.", [])
    assert read("gemma", "<|channel>thought<channel|>thought\n") == ("", "thought\n", [])
    assert read("gemma", "<|channel>thoughts<channel|>") == ("thoughts", "", [])
    assert read("gemma", "<|channel>thought\nthought\nx", end=False) == ("thought\nx", "", [])


def test_gemma_arguments():
    written = """{a b:[1,-2.5,{c:<|"|>x,y:"z"\\n<tool_call|><|"|>}],<|"|>d<|"|>:None, e:"f,g:h",i:{}}"""
    [(_, arguments)] = read("gemma", f"<|tool_call>call:run{written}<tool_call|><|tool_response>", end=False)[2]
    wanted = {"a b": [1, -2.5, {"c": 'x,y:"z"\\n<tool_call|>'}], "d": None, "e": "f,g:h", "i": {}}
    assert json.loads(arguments) == wanted


def test_a_key_of_gemmas_may_hold_colons_unless_a_number_follows():
    wanted = {"xml:lang": "a:b", "scripts": {"test:unit:fast": ["x"], "ci:skip": True, "n": 3}}
    [(_, arguments)] = read("gemma", call("gemma", wanted))[2]
    assert json.loads(arguments) == wanted
    assert read("gemma", "<|tool_call>call:run{at:12:30}<tool_call|>")[2] == []


def test_the_mask_holds_gemma_to_a_nested_schema():
    tools = [tool("run", rows={"type": "array", "items": {"type": "object"}}, unit={"enum": ["c", 1]})]
    good = {"rows": [{"a b": 'say "x"\n', "c": [None, ""]}], "unit": "c"}
    assert model("gemma").obeys(call("gemma", good), tools=tools)
    for bad in ({"rows": ["a"]}, {"unit": "f"}, {"other": 1}):
        assert not model("gemma").obeys(call("gemma", bad), tools=tools)


def dsml(*parameters):
    """A call of `run`, with each parameter's key, whether it is said to be a string, and its text."""
    written = "".join(
        f'{frames.DSML_PARAMETER}{key}" string="{flag}">{text}{frames.DSML_END_PARAMETER}\n'
        for key, flag, text in parameters
    )
    return f'{frames.DSML_CALLS}\n{frames.DSML_INVOKE}run">\n{written}{frames.DSML_END_INVOKE}\n{frames.DSML_END_CALLS}'


@pytest.mark.parametrize(
    ("schema", "flag", "text", "value"),
    [
        ({}, "true", "3", "3"),
        ({}, "false", "3", 3),
        ({}, "false", '"a"', "a"),
        ({}, "false", "not JSON", "not JSON"),
        ({"type": ["string", "object"]}, "true", '{"a": 1}', '{"a": 1}'),
        ({"type": ["string", "object"]}, "false", '{"a":\n1}', {"a": 1}),
        ({"type": "integer"}, "true", "3", 3),
        ({"type": "string"}, "false", "3", "3"),
    ],
)
def test_a_dsml_value_is_of_the_kind_that_the_model_says_if_its_schema_allows(schema, flag, text, value):
    [(_, arguments)] = read("dsml", dsml(("x", flag, text)), tools=[tool("run", x=schema)])[2]
    assert json.loads(arguments) == {"x": value}


def test_the_mask_holds_dsml_to_its_flags():
    tools = [tool("run", rows={"type": "array", "items": {"type": "integer"}}, unit={"enum": ["c", 1]}, text={})]
    good = [("rows", "false", "[1, 2]"), ("unit", "true", "c"), ("unit", "false", "1"), ("text", "true", "</a></\n")]
    for parameters in ([], *([one] for one in good), [("text", "true", ""), good[0]]):
        assert model("dsml").obeys(dsml(*parameters), tools=tools)
    for bad in (("rows", "true", "[1]"), ("rows", "false", '["a"]'), ("unit", "true", "1"), ("other", "true", "a")):
        assert not model("dsml").obeys(dsml(bad), tools=tools)


@pytest.mark.parametrize("vocabulary", [(DSML_TAGS, ()), (DSML_TAGS[:4], DSML_TAGS[4:])], ids=["control", "added"])
def test_the_dsml_token_comes_only_from_the_template_and_can_be_forbidden(vocabulary):
    one = Scripted(model_file(byte_metadata(*vocabulary) | {"general.architecture": "deepseek4"}))
    token, written = one.tokenizer.tags[frames.DSML_TOKEN], dsml(("command", "true", "ls"))
    assert token not in one.encode([{"role": "user", "content": written}])
    assert one.encode(tools=TOOLS, tool_choice="none") == one.encode(tools=TOOLS)
    assert token not in one.allowed(one.prepare(tools=TOOLS, tool_choice="none").grammar.mask())
    for reply in (written, written.removeprefix(frames.DSML_CALLS + "\n")):
        assert one.obeys(f"Hm.</think>Sure.\n\n{reply}", tools=TOOLS)
        assert one.parse(f"Hm.</think>Sure.\n\n{reply}", tools=TOOLS) == ("Hm.", "Sure.", [LS])


def test_solar_messages():
    thought = "<|think|>Hm.<|end|><|begin|>assistant"
    assert read("solar", thought + "<|content|>Yes.<|end|>") == ("Hm.", "Yes.", [])
    assert read("solar", "<|content|>assistant<|end|>", tools=None) == ("", "assistant", [])
    assert read("solar", thought + call("solar", {"command": "ls"})) == ("Hm.", "", [LS])
    assert read("solar", thought[:-3], end=False) == ("Hm.", "", [])


def test_apriel_reasoning():
    reply = "Hm.\n[BEGIN FINAL RESPONSE]\nYes.[END FINAL RESPONSE]"
    assert read("apriel", "Here are my reasoning steps:\n" + reply) == ("Hm.", "Yes.", [])
    assert read("apriel", reply, opening=Opening.THINKING) == ("Hm.", "Yes.", [])


def test_functionary_recipients():
    assert read("functionary", "all\nTry:\n>>> print(1)\n>>>", tools=None) == ("", "Try:\n>>> print(1)\n>>>", [])
    assert read("functionary", f"all\nSure.>>>run\n{ARGUMENTS}") == ("", "Sure.", [LS])
    assert read("functionary", f"run\n{ARGUMENTS}>>>all\nDone.") == ("", "Done.", [LS])


def test_harmony_text_outside_a_message_is_kept():
    assert read("harmony", "<|channel|>final Hello there") == ("", "Hello there", [])
    assert read("harmony", "Hi<|channel|>final<|message|>there") == ("", "Hi\n\nthere", [])
    assert read("harmony", "<|channel|>analysis Hm so<|end|>") == ("Hm so", "", [])
    assert read("harmony", "<|channel|>final <|constrain|>JSON<|message|>{}") == ("", "{}", [])
    assert read("harmony", "<|channel|>final to=user<|message|>{}") == ("", "{}", [])


@pytest.mark.parametrize("style", ["json", "xml", "harmony", "llama", "mistral"])
def test_an_argument_keeps_a_control_token(style):
    token = {"harmony": "<|constrain|>", "llama": "<|start_header_id|>", "mistral": "[INST]"}.get(style, "<|im_start|>")
    [(_, arguments)] = read(style, call(style, {"command": f"a{token}b"}))[2]
    assert json.loads(arguments) == {"command": f"a{token}b"}


def test_a_chat_stops_at_a_control_token_that_a_stop_string_names():
    assert read("json", "One<|im_start|>two") == ("", "Onetwo", [])
    assert read("json", "One<|im_start|>two", stop=["<|im_start|>"]) == ("", "One", [])
    assert read("mistral", call("mistral", {"command": "ls"}) + "[INST]Hi", stop=["[INST]"]) == ("", "", [LS])
    assert read("mistral", "[THINK]a[INST]b[/THINK]c", stop=["[INST]", "[/THINK]"]) == ("ab", "c", [])
    reader = model("json").prepare(stop=["<|im_start|>"], tools=TOOLS).parser
    reader.push(model("json").tokenizer.tags["<|im_start|>"])
    assert reader.stop_string == "<|im_start|>"


@pytest.mark.parametrize(
    ("reply", "stop", "special", "text", "matched"),
    [
        ("a<|im_start|>b<|im_end|>", [], False, "ab", None),
        ("a<|im_start|>b<|im_end|>", ["<|im_start|>"], False, "a", "<|im_start|>"),
        ("a<|im_start|>b<|im_end|>", ["<", "<|im_end|>"], False, "ab", None),
        ("a<|im_start|>b<|im_end|>", [], True, "a<|im_start|>b", None),
        ("a<|im_start|>b<|im_end|>", ["<|im_start|>"], True, "a", "<|im_start|>"),
        ("a\n<|im_start|>user", ["\n<|im_start|>u"], True, "a", "\n<|im_start|>u"),
        ("a<|im_end|>", ["<|im_end|>"], True, "a", "<|im_end|>"),
        ("a\n<|im_end|>", ["\n<|im_end|>"], True, "a", "\n<|im_end|>"),
        ("a<|im_end|>", ["<", "end"], True, "a", None),
        ("a<|im_end|>b<|im_end|>", [], True, "a<|im_end|>b", None),  # end tokens were ignored
        ("a<|im_end|>b", [], False, "ab", None),
    ],
)
def test_a_completion_shows_and_matches_control_tokens(reply, stop, special, text, matched):
    reader = PlainReader(model("json").tokenizer, stop, special)
    parts = [part for token in model("json").ids(reply, end=False) for part in reader.push(token)] + reader.finish()
    assert (joined(parts, Text), reader.stop_string) == (text, matched)
