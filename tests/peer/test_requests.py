"""The same requests go to hotset and to llama-server, on one Granite file. Each difference must be a stated choice."""

import socket
import subprocess
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import httpx
import pytest

from support.comparison import all_cases, ask
from support.serving import process, until

pytestmark = [pytest.mark.peer, pytest.mark.timeout(3600)]

DOCS = Path(__file__).parents[2] / "docs" / "requests.md"
CONTEXT = "4096"

PROMPT = "the prompts differ in length"
OURS = "only hotset is right"
THEIRS = "only llama-server is right"


class Choice(NamedTuple):
    subject: str  # as the documentation's table has it
    differences: set
    cases: list  # patterns of their names


CHOICES = [
    Choice("A control token spelled in a message", {PROMPT}, ["plain/text-control-token"]),
    Choice("A chat completion that ends with the assistant", {PROMPT, THEIRS}, ["plain/chat-prefill", "*/invalid-7"]),
    Choice("An assistant item with no `type`", {OURS}, ["plain/responses-history", "plain/responses-prefill"]),
    Choice("Granite's tool calls", {OURS}, ["tools/*"]),
    Choice("An earlier call, under a template that prints none", {PROMPT}, ["tools/*-result"]),
    Choice('`tool_choice: "none"`, where a call has no token of its own', {PROMPT}, ["tools/*-none"]),
    Choice("A tool with no description or parameters", {PROMPT}, ["tools/no-parameters"]),
    Choice("The older `functions`", {PROMPT}, ["tools/older-functions"]),
    Choice("Keys that the schema does not list", {THEIRS}, ["generated_schemas/Review", "generated_schemas/Tags"]),
    Choice("Keys out of the schema's order", {OURS}, ["generated_schemas/Range"]),
    Choice(
        "Schemas that llama-server enforces in part",
        {OURS},
        ["their_schemas/*regexp*", "their_schemas/allOf with plain*", "their_requests/format-8"],
    ),
    Choice(
        "vLLM's fields, and `echo`",
        {OURS},
        [
            *("fields/min_tokens", "fields/*_token_ids", "fields/include_stop_str_in_output", "fields/echo"),
            *("fields/guided_*", "fields/structured_outputs"),
        ],
    ),
    Choice("Samplers that hotset lacks", {THEIRS}, ["fields/typical_p", "fields/dry"]),
    Choice("`add_generation_prompt: false` after a user's turn", {THEIRS}, ["fields/no-generation-prompt"]),
]


@pytest.fixture(scope="module")
def model(peer, granite, tmp_path_factory):
    path = tmp_path_factory.mktemp("requests") / "granite-q4_0.gguf"
    command = [peer / "cpu" / "bin" / "llama-quantize", "--allow-requantize", granite, path, "Q4_0"]
    subprocess.run(command, check=True, capture_output=True)
    yield path
    path.unlink()


@pytest.fixture(scope="module")
def theirs(peer, model):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["-m", model, "-t", "1", "-c", CONTEXT, "-np", "2", "--jinja", "--port", str(port)]
    with (
        subprocess.Popen([peer / "cpu" / "bin" / "llama-server", *flags], stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http,
    ):

        def is_up():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return http.get("/health").status_code == 200

        try:
            until(is_up)
            yield http
        finally:
            server.kill()


@pytest.fixture(scope="module")
def ours(model):
    with process(model, "--ctx", CONTEXT, "--pool-workers", "0", "--pool-affinity", "none") as server:
        yield server.http


def differences(case, our_answer, their_answer):
    found = set()
    if our_answer.status == their_answer.status == 200 and our_answer.prompt_tokens != their_answer.prompt_tokens:
        found.add(PROMPT)
    if case.is_right(our_answer) != case.is_right(their_answer):
        found.add(OURS if case.is_right(our_answer) else THEIRS)
    return found


def chosen(name):
    matching = (choice for choice in CHOICES if any(fnmatch(name, pattern) for pattern in choice.cases))
    return set().union(*(choice.differences for choice in matching))


@pytest.mark.parametrize(
    "group",
    [
        *("plain", "json_mode", "generated_schemas", "tools", "raw_prompts", "stops", "fields"),
        *("their_schemas", "their_requests"),
    ],
)
def test_every_difference_is_a_stated_choice(peer, ours, theirs, group):
    cases = {name: case for name, case in all_cases(peer / "src").items() if name.startswith(f"{group}/")}
    assert len(cases) > 5
    faults = []
    both_wrong = []
    for name, case in cases.items():
        our_answer = ask(ours, case)
        their_answer = ask(theirs, case)
        found = differences(case, our_answer, their_answer)
        if not (case.is_right(our_answer) or case.is_right(their_answer)):
            both_wrong.append(name)
        if found:
            print(name, sorted(found))
        if unexplained := found - chosen(name):
            faults.append(f"{name}: {sorted(unexplained)}\n  hotset: {our_answer}\n  llama-server: {their_answer}")
    assert not faults, "\n".join(faults)
    # So small a model makes mistakes of its own, but agreeing on many wrong answers would prove nothing.
    assert len(both_wrong) <= len(cases) // 5, both_wrong
    print(f"{len(cases)} requests, of which both got {len(both_wrong)} wrong")


def test_the_documentation_lists_each_choice():
    assert [choice.subject for choice in CHOICES if f"| {choice.subject} |" not in DOCS.read_text()] == []
