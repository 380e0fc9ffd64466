"""A template, or a request that drives one, fails only that request, and costs no more than its size."""

import pytest

from hotset import HotsetError
from hotset.text.chat import Chat, ChatRequest
from hotset.text.prompts import renderer
from support.text import HELLO, TOOLS, Scripted, echo

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
# As gpt-oss's does, it looks through all later turns at each call.
LOOKS_AHEAD = """{% for m in messages %}{% set later = namespace(answer=false) %}
{% for n in messages[loop.index:] if n.role == 'assistant' and not n.tool_calls %}{% set later.answer = true %}{% endfor %}
<|im_start|>{{ m.role }} {{ m.reasoning_content if not later.answer }} {{ m.content }}
{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}<|im_end|>
{% endfor %}"""  # noqa: E501


@pytest.fixture
def rendered(monkeypatch):
    """The number of turns in each rendering."""
    sizes, render = [], renderer.render

    def counting(source, variables, allowance):
        sizes.append(len(variables["messages"]))
        return render(source, variables, allowance)

    monkeypatch.setattr(renderer, "render", counting)
    return sizes


def steps(count):
    turns = [*HELLO]
    for at in range(count):
        reply, result = echo(f"thought {at}", "", [("run", f'{{"command": "{at}"}}')])
        turns += [reply, result | {"content": f"result {at}"}]
    return turns


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LOOP, "ran for more than 0.3 s"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "ran for more than 0.3 s"),
        (
            "{{ ('a' * 10 ** 4 * size).strip('b' * 10 ** 4 * size + 'a') }}",
            "ran for more than 0.3 s",
        ),  # one native call
        ("{{ 'a' * size ** 4 }}", "more than 512 MiB"),
        ("{{ 'a'.center(size ** 4) }}", "more than 512 MiB"),
        ("{% for a in range(size) %}{{ 'a' * 10 ** 3 * size }}{% endfor %}", "more than 16,000,000 characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_template_that_a_request_drives_too_far_fails_only_that_request(monkeypatch, body, message):
    model = Scripted.named("json", "{% if size %}" + body + "{% endif %}{{ messages[0].content }}")
    assert model.prompt() == "Hi"
    with monkeypatch.context() as patch:
        patch.setattr(renderer, "MAX_SECONDS", 0.3)
        with pytest.raises(HotsetError, match=message):
            model.prompt(chat_template_kwargs={"size": 1000})
    assert model.prompt() == "Hi"


def test_a_template_that_always_loops_is_run_once(monkeypatch, rendered):
    monkeypatch.setattr(renderer, "MAX_SECONDS", 0.1)
    model = Scripted.named("json", LOOP)
    for _ in range(3):
        with pytest.raises(HotsetError, match=r"ran for more than 0\.1 s"):
            model.prompt()
    assert len(rendered) == 1


def test_a_sandbox_that_has_died_is_replaced():
    model = Scripted.named("json")
    before = model.prompt()
    for process in renderer._idle:
        process._child.kill()
        process._child.wait()
    assert model.prompt() == before


def test_a_quadratic_template_gets_a_long_conversation_in_pieces(rendered):
    model = Scripted.named("json", LOOKS_AHEAD)
    messages = [*steps(50), {"role": "assistant", "content": "Done"}, *steps(50)]
    prompt = model.prompt(messages)
    assert max(rendered) < 50
    assert prompt.count("thought") == 50
    whole = Scripted.named("json", LOOKS_AHEAD.replace("in messages[", "in (messages)["))  # so it is not recognised
    assert prompt == whole.prompt(messages)
    assert max(rendered) == len(messages)


def test_a_follow_up_renders_only_what_is_new(rendered):
    model, history = Scripted.built_in("gpt-oss"), steps(60)
    call = '<|channel|>commentary to=functions.run <|constrain|>json<|message|>{"command": "ls"}'
    _, turns = model.answer(call, history, tools=TOOLS)
    rendered.clear()
    prompt = model.prompt([*history, *turns], tools=TOOLS)
    assert max(rendered) < 15
    assert prompt == Scripted.built_in("gpt-oss").prompt([*history, *turns], tools=TOOLS)


def test_a_template_that_numbers_its_turns_still_sees_them_all():
    source = "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    model, history = Scripted.named("json", source), [*HELLO, {"role": "assistant", "content": "a"}, *HELLO]
    _, turns = model.answer("Yes", history)
    assert model.prompt([*history, *turns, *HELLO]).endswith("<|im_start|>5 Hi<|im_end|>")


@pytest.mark.parametrize("messages", [[{"role": "user", "content": "a " * 1000}], HELLO * 101])
def test_too_much_is_refused_before_anything_is_rendered(rendered, messages):
    def vet_count(count):
        if count > 100:
            raise HotsetError("too long")

    chat = Chat(Scripted.named("json").template, lambda text: vet_count(len(text) // 10), vet_count)
    with pytest.raises(HotsetError, match="too long"):
        chat.prepare(ChatRequest(messages=messages))
    assert rendered == []
