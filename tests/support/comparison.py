"""Requests for both hotset and llama-server, each with a way to tell a right answer from a wrong one."""

import ast
import json
import re
from collections.abc import Callable
from typing import Literal, NamedTuple

import pydantic

from support.serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from support.validity import is_valid_json


class Answer(NamedTuple):
    status: int
    prompt_tokens: int | None = None
    text: str = ""  # of the first choice, or the error
    calls: list = []  # noqa: RUF012  names and arguments
    cut: bool = False  # by the limit of tokens
    tokens: int = 0
    choices: int = 1


class Case(NamedTuple):
    name: str
    path: str
    body: dict
    right: Callable[[Answer], object] | None  # None: the right answer is a refusal

    def is_right(self, answer):
        if self.right is None:
            return answer.status >= 400
        return answer.status == 200 and bool(self.right(answer))


def ask(http, case):
    reply = http.post(case.path, json={"model": "any", "temperature": 0} | case.body)
    if reply.status_code != 200:
        return Answer(reply.status_code, text=reply.text[:400])
    body = reply.json()
    usage = body["usage"]
    if case.path == MESSAGES:
        blocks = body["content"]
        return Answer(
            200,
            usage["input_tokens"] + usage.get("cache_read_input_tokens", 0),
            "".join(block.get("text", "") for block in blocks),
            [[block["name"], block["input"]] for block in blocks if block["type"] == "tool_use"],
            body["stop_reason"] == "max_tokens",
            usage["output_tokens"],
        )
    if case.path == RESPONSES:
        items = body["output"]
        return Answer(
            200,
            usage["input_tokens"],
            "".join(part["text"] for item in items if item["type"] == "message" for part in item["content"]),
            [[item["name"], _parsed(item["arguments"])] for item in items if item["type"] == "function_call"],
            usage["output_tokens"] == case.body["max_output_tokens"],
            usage["output_tokens"],
        )
    choice = body["choices"][0]
    message = choice.get("message", {"content": choice.get("text")})
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    functions += [message["function_call"]] if message.get("function_call") else []
    return Answer(
        200,
        usage["prompt_tokens"],
        message["content"] or "",
        [[function["name"], _parsed(function["arguments"])] for function in functions],
        choice["finish_reason"] == "length",
        usage["completion_tokens"],
        len(body["choices"]),
    )


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


SYSTEM = "Be brief."  # Granite's own system prompt is long, and has today's date
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Egypt": "Cairo", "Spain": "Madrid", "Peru": "Lima"}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def chat(name, turns, right, limit=16, **fields):
    turns = [user(turns)] if isinstance(turns, str) else turns
    messages = [{"role": "system", "content": SYSTEM}, *turns]
    return Case(name, CHAT, {"messages": messages, "max_tokens": limit, **fields}, right)


def messages(name, turns, right, limit=16, **fields):
    turns = [user(turns)] if isinstance(turns, str) else turns
    return Case(name, MESSAGES, {"system": SYSTEM, "messages": turns, "max_tokens": limit, **fields}, right)


def responses(name, items, right, limit=16, **fields):
    return Case(name, RESPONSES, {"instructions": SYSTEM, "input": items, "max_output_tokens": limit, **fields}, right)


def raw(name, prompt, right, limit=8, **fields):
    return Case(name, COMPLETIONS, {"prompt": prompt, "max_tokens": limit, **fields}, right)


def says(text):
    return lambda answer: text in answer.text


def matches(pattern):
    return lambda answer: re.fullmatch(pattern, answer.text, re.DOTALL)


def equals(value):
    return lambda answer: _parsed(answer.text) == value


def fits(schema):
    return lambda answer: is_valid_json(answer.text, schema)


def calls(name, **arguments):
    return lambda answer: answer.calls == [[name, arguments]]


def anything(answer):
    return answer.tokens > 0


def plain():
    for api in (chat, messages, responses):
        for country, city in CAPITALS.items():
            yield api(f"{api.__name__}-{country}", f"What is the capital of {country}?", says(city), 10)
        recalled = [user("My name is Ada."), assistant("Hello."), user("What is my name?")]
        yield api(f"{api.__name__}-history", recalled, says("Ada"), 10)
        yield api(f"{api.__name__}-two-user-turns", [user("My name is Ada."), user("What is my name?")], says("Ada"))
        yield api(f"{api.__name__}-prefill", [user("Count to five."), assistant("1, 2, 3,")], says("4"))
        kind = "input_text" if api is responses else "text"
        parts = [{"type": kind, "text": text} for text in ("My name is Ada.", "What is my name?")]
        yield api(f"{api.__name__}-parts", [user(parts)], says("Ada"), 10)
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]}
    yield responses("responses-items", [user("My name is Ada."), said, user("What is my name?")], says("Ada"), 10)
    texts = {
        "unicode": "Ж 東京 🙂 naïve",
        "spaces": "  a\t\tb \n\n",
        "crlf": "one\r\ntwo\r\n",
        "jinja": "{{ 1 + 1 }} {% if x %}",
        "html": "<b>&amp;</b> \"q\" 'r' \\n",
        "code": "def f(x):\n    return x ** 2\n",
        "empty": "",
        "control-token": "What is <|end_of_text|>?",
    }
    for name, text in texts.items():
        yield chat(f"text-{name}", text, anything, 1)
    for role in ("system", "developer"):
        yield chat(
            f"late-{role}", [user("Hi"), assistant("Hi"), {"role": role, "content": "Go"}, user("?")], anything, 1
        )
        yield chat(f"second-{role}", [{"role": role, "content": "Use French."}, user("Hi")], anything, 1)
    yield Case("no-system", CHAT, {"messages": [user("Hi")], "max_tokens": 1}, anything)
    yield chat("null-content", [user("Hi"), assistant(None), user("Hi")], anything, 1)
    yield chat("reasoning", [user("Hi"), assistant("Hi", reasoning_content="Hm."), user("Hi")], anything, 1)


FACTS = [
    ("I live in Lyon, France.", {"city": "Lyon", "country": "France"}),
    ("Maria is 34 years old.", {"name": "Maria", "age": 34}),
    ("Dune was written by Frank Herbert.", {"title": "Dune", "author": "Frank Herbert"}),
    ("The server web1 listens on port 8080.", {"host": "web1", "port": 8080}),
    ("Show lines 10 to 20.", {"start_line": 10, "end_line": 20}),
    ("A coffee costs 3.5 euros.", {"item": "coffee", "price": 3.5}),
    ("It is -17 degrees in Oslo.", {"city": "Oslo", "celsius": -17}),
    ("Write to Bob at bob@example.com.", {"name": "Bob", "email": "bob@example.com"}),
    ("Jürgen lives in Köln.", {"name": "Jürgen", "city": "Köln"}),
    ("Alien came out in 1979.", {"film": "Alien", "year": 1979}),
    ("The point is at x 3 and y 4.", {"x": 3, "y": 4}),
    ("Rex is a dog.", {"name": "Rex", "animal": "dog"}),
]
JSON_TYPES = {str: "string", int: "integer", float: "number"}


def extraction(text, value):
    return f"Extract as JSON (keys: {', '.join(value)}): {text}"


def schema_of(value):
    properties = {key: {"type": JSON_TYPES[type(inner)]} for key, inner in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}


def response_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def json_mode():
    for index, (text, value) in enumerate(FACTS):
        question = extraction(text, value)
        yield chat(f"object-{index}", question, equals(value), 40, response_format={"type": "json_object"})
        yield chat(f"schema-{index}", question, equals(value), 40, response_format=response_format(schema_of(value)))
    for index, (text, value) in enumerate(FACTS[:4]):
        question = extraction(text, value)
        flat = {"type": "json_schema", "schema": schema_of(value)}
        yield messages(f"messages-{index}", question, equals(value), 40, output_config={"format": flat})
        yield responses(f"responses-{index}", question, equals(value), 40, text={"format": flat | {"name": "answer"}})
        yield raw(f"raw-{index}", f"{question}\nJSON: ", equals(value), 40, json_schema=schema_of(value))


class Address(pydantic.BaseModel):
    city: str


class Person(pydantic.BaseModel):
    name: str
    address: Address


class Review(pydantic.BaseModel):
    mood: Literal["positive", "negative"]


class Primes(pydantic.BaseModel):
    primes: list[int] = pydantic.Field(min_length=3, max_length=3)


class Contact(pydantic.BaseModel):
    name: str
    phone: str | None


class Range(pydantic.BaseModel):
    end_line: int | None = None
    start_line: int | None = None


class Tags(pydantic.BaseModel):
    tags: set[str]


class Counts(pydantic.BaseModel):
    counts: dict[str, int]


def generated_schemas():
    for model, question, value in [
        (Person, "As JSON (name, address.city): Ada lives in Rome.", {"name": "Ada", "address": {"city": "Rome"}}),
        (Review, "Give the mood as JSON: I loved it!", {"mood": "positive"}),
        (Primes, "Give the first three primes as JSON.", {"primes": [2, 3, 5]}),
        (Contact, "As JSON (name, phone or null): Ada has no phone.", {"name": "Ada", "phone": None}),
        (Range, 'Give the range "lines 10 to 20" as JSON.', {"start_line": 10, "end_line": 20}),
        (Tags, "As JSON (tags): red and blue.", {"tags": ["red", "blue"]}),
        (Counts, "As JSON (counts): 2 cats and 3 dogs.", {"counts": {"cats": 2, "dogs": 3}}),
    ]:
        schema = response_format(model.model_json_schema())
        yield chat(model.__name__, question, equals(value), 48, response_format=schema)


def their_schemas(source):
    """The schemas of llama.cpp's own tests. A reply that the limit cut cannot be judged, and counts as right."""
    text = (source / "tests" / "test-json-schema-to-grammar.cpp").read_text()
    for name, written in re.findall(r'SUCCESS,\s*"([^"]*)",\s*R"""\((.*?)\)"""', text, re.DOTALL):
        schema = json.loads(written)

        def right(answer, schema=schema):
            return answer.cut or is_valid_json(answer.text, schema)

        yield raw(name[:60], "A very short example, as JSON: ", right, 24, json_schema=schema)


def _parametrized(source, file, test):
    """The rows of a test's first `parametrize`, of those that are plain data."""
    tree = ast.parse((source / "tools" / "server" / "tests" / "unit" / file).read_text())
    (function,) = (node for node in tree.body if getattr(node, "name", None) == test)
    return list(map(ast.literal_eval, function.decorator_list[0].args[1].elts))


def their_requests(source):
    """Inputs from llama-server's own tests."""
    file = "test_chat_completion.py"
    for index, (given, _, expected) in enumerate(_parametrized(source, file, "test_completion_with_response_format")):
        schema = given.get("json_schema", given).get("schema", {"type": "object"})
        right = expected and (lambda answer, schema=schema: answer.cut or is_valid_json(answer.text, schema))
        yield chat(f"format-{index}", "Write an example", right, 12, response_format=given)
    for index, (_, schema, _, _) in enumerate(_parametrized(source, file, "test_completion_with_json_schema")[:1]):
        yield chat(f"json_schema-{index}", "Write an example", fits(schema), json_schema=schema)
    for index, (_, grammar, _, pattern) in enumerate(_parametrized(source, file, "test_completion_with_grammar")[:1]):
        yield chat(f"grammar-{index}", "Write an example", matches(pattern), grammar=grammar)
    for index, turns in enumerate(_parametrized(source, file, "test_invalid_chat_completion_req")):
        yield Case(f"invalid-{index}", CHAT, {"messages": turns, "max_tokens": 1}, None)
    for path in sorted((source / "grammars").glob("*.gbnf")):
        yield raw(path.name, "An example:\n", anything, 6, grammar=path.read_text())


WEATHER = {"name": "get_weather", "description": "Gives the weather in a city.", "parameters": schema_of({"city": ""})}
ADD = {"name": "add", "description": "Adds two numbers.", "parameters": schema_of({"a": 0, "b": 0})}


def tools():
    functions = [WEATHER, ADD]
    offered = {
        chat: [{"type": "function", "function": function} for function in functions],
        messages: [
            {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]}
            for one in functions
        ],
        responses: [{"type": "function", **function} for function in functions],
    }
    call = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    used = {"type": "tool_use", "id": "c1", "name": "get_weather", "input": {"city": "Oslo"}}
    rounds = {
        chat: [
            assistant(None, tool_calls=[{"id": "c1", "type": "function", "function": call}]),
            {"role": "tool", "tool_call_id": "c1", "content": "31 degrees"},
        ],
        messages: [assistant([used]), user([{"type": "tool_result", "tool_use_id": "c1", "content": "31 degrees"}])],
        responses: [
            {"type": "function_call", "call_id": "c1", **call},
            {"type": "function_call_output", "call_id": "c1", "output": "31 degrees"},
        ],
    }
    oslo = "What is the weather in Oslo?"
    in_oslo = calls("get_weather", city="Oslo")
    for api, given in offered.items():
        name = api.__name__
        for mode in ("auto", "required"):
            choice = {"type": mode.replace("required", "any")} if api is messages else mode
            fields = {"tools": given, "tool_choice": choice}
            yield api(f"{name}-{mode}-Oslo", oslo, in_oslo, 48, **fields)
            yield api(f"{name}-{mode}-add", "Add 17 and 25.", calls("add", a=17, b=25), 48, **fields)
        choice = {"type": "none"} if api is messages else "none"
        yield api(f"{name}-none", oslo, lambda answer: not answer.calls, 8, tools=given, tool_choice=choice)
        yield api(f"{name}-result", [user(oslo), *rounds[api]], says("31"), 24, tools=given)
    for city in ("São Paulo", "New York", "Tokyo"):
        question = f"What is the weather in {city}?"
        yield chat(city, question, calls("get_weather", city=city), 48, tools=offered[chat], tool_choice="required")
    named = {"type": "function", "function": {"name": "add"}}
    yield chat("named", "1 and 2", calls("add", a=1, b=2), 48, tools=offered[chat], tool_choice=named)
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    yield chat("strict", oslo, in_oslo, 48, tools=strict, tool_choice="required")
    yield chat("older-functions", oslo, in_oslo, 48, functions=[WEATHER], function_call={"name": "get_weather"})
    bare = [{"type": "function", "function": {"name": "get_time"}}]
    yield chat("no-parameters", "What time is it?", calls("get_time"), 32, tools=bare, tool_choice="required")


COUNT = "1 2 3 4 5"


def raw_prompts():
    yield raw("count", COUNT, matches(" 6 7.*"))
    for country, city in CAPITALS.items():
        yield raw(country, f"Germany: Berlin\nNorway: Oslo\n{country}:", says(city), 4)
        turn = f"<|start_of_role|>user<|end_of_role|>Name the capital of {country}.<|end_of_text|>\n"
        yield raw(f"turn-{country}", f"{turn}<|start_of_role|>assistant<|end_of_role|>", says(city), 10)
    gap = "<fim_prefix>def add(a, b):\n    return <fim_suffix>\n\nprint(add(1, 2))<fim_middle>"
    yield raw("fill-in", gap, anything)
    yield raw("ids", [35, 225, 36, 225, 37], anything, 2)
    yield raw("ids-and-text", [35, " 2 3", 225, 38], anything, 2)
    yield raw("two-choices", COUNT, lambda answer: answer.choices == 2, 2, n=2)
    for name, text in {
        "space": " ",
        "lines": "\n\n\n",
        "unicode": "Ж🙂東京",
        "half-token": "<|end_of_",
        "nul": "a\0b",
    }.items():
        yield raw(name, text, anything, 1)


def stops():
    for index, (stop, text) in enumerate(
        [("8", " 6 7 "), (" 7", " 6"), ("7 8", " 6 "), (["9", "7"], " 6 "), (" ", ""), (["x", "8 9"], " 6 7 ")]
    ):
        yield raw(f"raw-{index}", COUNT, matches(text), 12, stop=stop)
    yield raw("unmet", COUNT, matches(" 6 7"), 4, stop=["7 x"])
    yield raw("empty", COUNT, matches(" 6 7"), 4, stop=[""])
    yield raw("in-the-prompt", COUNT, matches(" 6 7"), 4, stop=["5 6"])
    question = "What is the capital of France?"
    for stop in ("Paris", "ris", " is", "."):

        def right(answer, stop=stop):
            return stop not in answer.text and not answer.cut

        yield chat(f"chat-{stop}", question, right, stop=[stop])
        yield messages(f"messages-{stop}", question, right, stop_sequences=[stop])


def fields():
    question = "What is the capital of France?"
    paris = says("Paris")

    def length(count):
        return lambda answer: answer.tokens == count

    for name in ("max_tokens", "max_completion_tokens", "n_predict"):
        yield chat(
            f"chat-{name}", "Tell a long story.", length(3), **{"max_tokens": 3 if name == "max_tokens" else 9, name: 3}
        )
        yield raw(f"raw-{name}", COUNT, length(3), **{"max_tokens": 3 if name == "max_tokens" else 9, name: 3})
    yield chat("ignore_eos", question, length(20), 20, ignore_eos=True)
    yield chat("min_tokens", question, lambda answer: answer.tokens >= 18, 20, min_tokens=18)
    yield raw("stop_token_ids", COUNT, matches(" 6 7 ?"), 12, stop_token_ids=[42])
    yield raw("include_stop_str_in_output", COUNT, matches(" 6 7"), stop="7", include_stop_str_in_output=True)
    yield raw("echo", COUNT, matches(f"{COUNT} 6"), 2, echo=True)
    yield raw("allowed_token_ids", COUNT, matches("99"), 2, allowed_token_ids=[43])
    for index, bias in enumerate([{"40": -100}, [[40, False]], [["6", False]], [[40, -50.5]]]):
        yield raw(f"logit_bias-{index}", COUNT, lambda answer: "6" not in answer.text, 2, logit_bias=bias)
    yield raw("logit_bias-up", COUNT, matches("99"), 2, logit_bias={"43": 100})
    for index, (grammar, pattern) in enumerate(
        [
            ('root ::= "yes" | "no"', "yes|no"),
            ("root ::= [0-9]{3}", "[0-9]{3}"),
            ('root ::= city "!"\ncity ::= "Paris" | "Rome"  # a comment', "(Paris|Rome)!"),
            ('root ::= [A-Z] [a-z]{2,8} "."', r"[A-Z][a-z]+\."),
        ]
    ):
        yield chat(f"chat-grammar-{index}", question, matches(pattern), grammar=grammar)
        yield raw(f"raw-grammar-{index}", f"{question}\n", matches(pattern), grammar=grammar)
    yield chat("bad-grammar", question, None, grammar="root ::= missing")
    yield chat("grammar-and-schema", question, None, grammar='root ::= "a"', json_schema={"type": "string"})
    yield chat("guided_choice", question, matches("Paris"), guided_choice=["Rome", "Paris"])
    yield chat("guided_regex", question, matches("[0-9]{2}"), guided_regex="[0-9]{2}")
    yield chat(
        "structured_outputs",
        question,
        fits(schema_of({"city": ""})),
        32,
        structured_outputs={"json": schema_of({"city": ""})},
    )
    begun = [user("Count to five."), assistant("1, 2, 3,")]
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    yield chat("continue_final_message", begun, says(" 4"), 6, **continued)
    yield chat("continue-and-generate", begun, None, 6, **continued | {"add_generation_prompt": True})
    yield chat("no-generation-prompt", question, anything, 1, add_generation_prompt=False)
    yield chat("chat_template_kwargs", question, anything, 1, chat_template_kwargs={"controls": {"length": "short"}})
    harmless = {
        "neutral": {"typical_p": 1, "mirostat": 0, "dry_multiplier": 0, "xtc_probability": 0, "top_n_sigma": -1},
        "cache": {"cache_prompt": False, "id_slot": -1, "n_keep": 0, "timings_per_token": True},
        "top_k": {"temperature": 1.5, "top_k": 1},
        "top_p": {"temperature": 1, "top_p": 0.01},
        "min_p": {"temperature": 1, "min_p": 1},
        "samplers": {"temperature": 2, "top_k": 1, "samplers": ["top_k", "temperature"]},
        "penalties": {"repeat_penalty": 5, "repeat_last_n": 0},
        "seed": {"seed": -1},
        "logprobs": {"logprobs": True, "top_logprobs": 2},
        "reasoning": {"reasoning_effort": "none", "reasoning_format": "none", "enable_thinking": False},
        "openai": {"user": "ada", "store": False, "metadata": {"a": "b"}, "service_tier": "auto"},
        "typical_p": {"typical_p": 0.99},
        "dry": {"dry_multiplier": 0.1},
    }
    for name, given in harmless.items():
        yield chat(name, question, paris, 10, **given)


def all_cases(source):
    """By group and name. `source` is llama.cpp's."""
    groups = {one.__name__: one() for one in (plain, json_mode, generated_schemas, tools, raw_prompts, stops, fields)}
    groups |= {one.__name__: one(source) for one in (their_schemas, their_requests)}
    return {f"{group}/{case.name}": case for group, cases in groups.items() for case in cases}
