"""The public surface of release 0.1.0, which every later release keeps.

surface.txt has a line for each flag, JSON key, route, metric and member that the release showed to the functions here.
Later releases may show more. Nothing here uses an internal name, so that restructuring never has to touch it.
"""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import hotset
from support.serving import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, asking, process

HERE = Path(__file__).parent
MODEL, TRACE = str(HERE / "stored/converted.gguf"), str(HERE / "stored/trace.jsonl")
COMMANDS = ("run", "chat", "serve", "inspect", "models", "convert", "replay", "bench", "ab", "calibrate", "doctor")
ON_CPU = ("-m", MODEL, "--device", "cpu")
ON_GPU = ("-m", MODEL, "--device", "cuda", "--expert-cache", "48K", "--pcie-frac", "0.5", "--spec", "off")
EMULATED = ("-m", "support.emulator.command")
SHORT = ("--prompt-tokens", "4", "--tokens", "4")
HELLO = [{"role": "user", "content": "Hi"}]
KEYED_BY_DATA = {"threads", "skipped", "stages_ms", "settings", "terms_ms"}  # their keys vary with the machine


def released(section):
    lines = (HERE / "surface.txt").read_text().splitlines()
    facts = {line.partition(": ")[2] for line in lines if line.startswith(f"{section}: ")}
    assert facts
    return facts


def command(*arguments, program=("-m", "hotset")):
    done = subprocess.run([sys.executable, *program, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def keys(value, path):
    """The path of every key in a JSON value."""
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in KEYED_BY_DATA:
                yield from keys(item, f"{path}.{key}")


def report(name, *arguments, **how):
    return keys(json.loads(command(name, *arguments, "--json", **how)), name)


def metrics(server):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            yield f"{family.type} {sample.name} {sample.labels}"


def members(value, name):
    for member in dir(value):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.ismethod(method := getattr(value, member)):
                yield from parameters(method, f"{name}.{member}")


def parameters(function, name):
    for place, entry in enumerate(inspect.signature(function).parameters.values()):
        where = place if entry.kind is entry.POSITIONAL_OR_KEYWORD else entry.kind.description
        default = "" if entry.default is entry.empty else f" = {entry.default!r}"
        yield f"{name}({where} {entry.name}{default})"


def flags():
    for name in ("", *COMMANDS):
        options = command(*name.split(), "--help").partition("Options:")[2]
        for line in re.findall(r"^  (-\S.*?)(?:  |$)", options, re.MULTILINE):
            yield from (f"{name or 'hotset'} {flag}" for flag in re.findall(r"(?<!\S)-[\w-]+", line))


def reports():
    yield from report("run", "Hi", *ON_CPU, "--max-tokens", "4")
    yield from report("inspect", *ON_CPU)
    yield from report("replay", TRACE)
    yield from report("bench", *ON_CPU, *SHORT, "--runs", "1")
    yield from report("ab", *ON_CPU, *SHORT, "--runs", "2", "--b", "--spec off")
    yield from report("calibrate", *ON_CPU, *SHORT, "--budget", "1", "--pool-workers", "0")
    yield from report("doctor", *ON_CPU)
    shelf = Path(os.environ["LLAMA_CACHE"])
    shelf.mkdir(exist_ok=True)
    (shelf / "org_repo_tiny-Q8_0.gguf").write_bytes(Path(MODEL).read_bytes())
    yield from report("models")


def routes():
    with process(MODEL, "--expert-ram", "96K") as server:
        for path in PATHS:
            body = asking(path, temperature=0, **{"max_output_tokens" if path == RESPONSES else "max_tokens": 16})
            yield from keys(server.post(path, body), f"POST {path} ")
            for event in server.events(path, body):
                kind = event.get("type", "chunk") if isinstance(event, dict) else event
                yield from keys(event, f"POST {path} streams {kind}")
            yield from keys(server.http.post(path, content="[]").json(), f"POST {path} refuses ")
        for path, scored in ((CHAT, {"logprobs": True, "top_logprobs": 2}), (COMPLETIONS, {"logprobs": 0})):
            choice = server.post(path, asking(path, max_tokens=16, temperature=0, **scored))["choices"][0]
            yield from (f"POST {path} logprobs.{key}" for key in choice["logprobs"])
        yield from keys(server.post(f"{MESSAGES}/count_tokens", asking(MESSAGES)), f"POST {MESSAGES}/count_tokens ")
        for path in ("/v1/models", "/v1/models/any", "/health"):
            yield from keys(server.http.get(path).raise_for_status().json(), f"GET {path} ")
        yield from metrics(server)


def gpu():
    yield from report("inspect", *ON_GPU, program=EMULATED)
    yield from report("bench", *ON_GPU, *SHORT, "--runs", "1", program=EMULATED)
    with process(MODEL, *ON_GPU, program=EMULATED) as server:
        server.post(COMPLETIONS, asking(COMPLETIONS, max_tokens=12, temperature=0))
        yield from metrics(server)


def library():
    yield from (f"hotset.{name}" for name in hotset.__all__ if getattr(hotset, name))
    yield from parameters(hotset.LLM, "LLM")
    with hotset.LLM(MODEL, device="cpu", temperature=0, max_tokens=4) as llm:
        stream = llm.stream(HELLO)
        *_, event = stream
        yield from members(llm, "llm")
        yield from members(stream, "stream")
        yield from members(event, "event")
        yield from members(event.result, "result")
        yield from keys(event.result.stats, "result.stats")
        yield from keys(event.result.message, "result.message")
        yield from (f"llm.config.{name}" for name in vars(llm.config))
        yield from (f"llm.sampling.{name}" for name in vars(llm.sampling))


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "HF_HUB_CACHE", "LLAMA_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent), prepend=os.pathsep)


@pytest.mark.parametrize("section", [flags, reports, routes, gpu, library])
def test_all_that_was_released_is_still_there(section):
    assert sorted(released(section.__name__) - set(section())) == []
