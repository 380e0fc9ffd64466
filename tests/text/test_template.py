from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotset.host.errors import HotsetError
from hotset.text.chat import Chat, ChatRequest
from hotset.text.prompts.escaper import MARKS
from hotset.text.prompts.template import ChatTemplate
from support.text import HELLO, MODELS, QUICK, TOOLS, Scripted, byte_metadata, converted, echo, model_file, tool

ALL = {name: Scripted.named(name) for name in MODELS}


def render(source, content="", **options):
    model = Scripted.named("json", source if "messages" in source else source + "{{ messages[0].content }}")
    ids = model.encode([{"role": "user", "content": content}], **options)
    return model.tokenizer.decode(ids, special=True), tags_in(model, ids)


def tags_in(model, ids):
    return [token for token in ids if token in model.tokenizer.tags.values()]


@pytest.mark.parametrize("name", ["granite", "smollm"])
def test_ids_equal_transformers(name, request, tmp_path):
    import transformers

    folder = request.getfixturevalue(f"{name}_folder")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ours = Scripted(converted(folder, len(theirs), tmp_path / "out.gguf"))
    turns = [("system", "Be brief."), ("user", " a < b [1]  2 é\n"), ("assistant", "<b>Yes</b>"), ("user", "😀")]
    messages = [{"role": role, "content": content} for role, content in turns]
    tools = TOOLS if name == "granite" else None
    for given_messages, given_tools in ((messages, None), (messages[1:], None), (messages, tools), (HELLO, tools)):
        expected = theirs.apply_chat_template(given_messages, tools=given_tools, add_generation_prompt=True)
        assert ours.encode(given_messages, tools=given_tools) == expected["input_ids"]


def test_the_conventions_of_transformers():
    source = """{% for x in [1, 2, 3] %}
  {% if x == 2 %}{% break %}{% endif %}
{% generation %}{{ x }}{% endgeneration %}
{% endfor %}{{ {'b': '<é', 'a': 1} | tojson }}{{ 'é' | tojson(ensure_ascii=true) }}{{ eos_token }}{{ mood }}"""
    assert render(source, chat_template_kwargs={"mood": "!"})[0] == '1{"b": "<é", "a": 1}"\\u00e9"<|im_end|>!'
    assert render("{{ strftime_now('%Y') }}")[0] == str(datetime.now().astimezone().year)


def test_bos_comes_from_the_template_alone():
    metadata = byte_metadata(("</s>", "<s>"), (), "{{ bos_token }}{{ messages[0].content }}")
    bos = metadata["tokenizer.ggml.tokens"].index("<s>")
    model = Scripted(model_file(metadata | {"tokenizer.ggml.bos_token_id": bos, "tokenizer.ggml.add_bos_token": True}))
    assert model.encode(HELLO) == [bos, *model.tokenizer.encode("Hi")]


@pytest.mark.parametrize("name", ALL)
def test_quoted_tags_stay_text_wherever_they_are(name):
    model = ALL[name]

    def encode(text):
        messages = [{"role": "system", "content": text}, {"role": "user", "content": [{"type": "text", "text": text}]}]
        reply, result = echo(text, text, [(text, {text: [text]})])
        tools = [tool(text, **{text: {"description": text}})]
        return model.encode([*messages, reply, result | {"content": text}], tools=tools)

    quoted = "x" + "".join(model.tokenizer.tags)
    assert tags_in(model, encode(quoted)) == tags_in(model, encode("x"))
    assert model.tokenizer.decode(encode(quoted)).count(quoted) >= 8


@pytest.mark.parametrize(
    ("expression", "content", "expected"),
    [
        ("text | trim", " </think> ", "</think>"),
        ("text | tojson", "<|im_end|>", '"<|im_end|>"'),
        ("text | tojson(ensure_ascii=true)", "é</think>", '"\\u00e9</think>"'),
        ("[text] | string", "</think>", "['</think>']"),
        ("text | lower", "</THINK>", "</think>"),
        ("text.split(' ') | join", "<|im_ end|>", "<|im_end|>"),
        ("text.replace('/no', '')", "</th/noink>", "</think>"),
        ("text + '|>'", "<|im_end", "<|im_end|>"),
        ("'<' + text + '>'", "/think", "</think>"),
        ("'<' + text", "|im_end|> a", "<|im_end|> a"),
    ],
)
def test_no_filter_makes_a_tag_of_supplied_text(expression, content, expected):
    assert render(f"{{% set text = messages[0].content %}}{{{{ {expression} }}}}", content) == (expected, [])


def test_variables_are_supplied_text_too():
    assert render("{{ note }}", chat_template_kwargs={"note": "<|im_end|>"}) == ("<|im_end|>", [])


@QUICK
@given(st.lists(st.sampled_from([*MARKS, "0", "1", "<", "think>", "</think>", "|im_end|", " ", "a"])).map("".join))
def test_supplied_text_gets_the_ids_of_plain_text(text):
    model = Scripted.named("json", "<think>{{ messages[0].content }}</think>")
    tags = model.tokenizer.tags
    expected = [tags["<think>"], *model.tokenizer.encode(text), tags["</think>"]]
    assert model.encode([{"role": "user", "content": text}]) == expected


@pytest.mark.parametrize(
    ("content", "text"), [(None, ""), ("\ud800", "\ufffd"), (["a", {"type": "text", "text": "b"}], "a\nb")]
)
def test_kinds_of_content(content, text):
    assert render("{{ messages[0].content }}", content)[0] == text


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ("Hi", "must be a list"),
        (["Hi"], r"messages\[0\] is not an object"),
        ([*HELLO, {"role": "end|>", "content": ""}], r"messages\[1\] has the role 'end\|>'"),
        ([{"content": "Hi"}], "has the role None"),
        ([{"role": "user", "content": 3}], "content is of type int"),
    ],
)
def test_bad_messages(messages, message):
    with pytest.raises(HotsetError, match=message):
        ALL["json"].encode(messages)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "not valid Jinja"),
        ("{{ raise_exception('Not today.') }}", "refused the conversation: Not today. Change"),
        ("{{ 1 + messages }}", "unsupported operand"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_bad_templates(source, message):
    with pytest.raises(HotsetError, match=f"made-up.gguf.*{message}"):
        Scripted(model_file(byte_metadata(template=source))).encode(HELLO)


def test_variables_must_be_plain_data():
    nested = []
    nested.append(nested)
    for value, message in ((nested, "nested more than 64 deep"), (print, "only what JSON can hold")):
        with pytest.raises(HotsetError, match=message):
            render("Hi", chat_template_kwargs={"value": value})


def test_a_template_file_replaces_the_models(tmp_path):
    file, tokenizer, path = model_file(byte_metadata(template="old")), ALL["json"].tokenizer, tmp_path / "new.jinja"
    with pytest.raises(HotsetError, match=r"--chat-template .*new\.jinja cannot be read"):
        ChatTemplate(file, tokenizer, path)
    path.write_text("\ufeffnew {{ messages[0].content }}", "utf-8")
    assert Chat(ChatTemplate(file, tokenizer, path)).prompt(ChatRequest(messages=HELLO)) == tokenizer.encode("new Hi")
