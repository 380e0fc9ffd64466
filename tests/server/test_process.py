"""The server's process: signals, failures, and a long rough day."""

import json
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import anthropic
import openai
import psutil
import pytest

from support.serving import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, asking, process, until
from support.text import TOOLS

PROMPT_THAT_FAILS = [7, 7, 7]
# The real command on a slow scripted backend, which raises `error` when it is given that prompt.
SCRIPTED = f"""
import sys, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from hotset import cli
from hotset.backends.cuda.device import CudaError
from hotset.engine import devices
from support.scripted import ScriptedBackend

def script(history):
    if history == {PROMPT_THAT_FAILS}:
        raise %s("an illegal memory access")
    time.sleep(0.01)
    return ord("a")

devices.open_backend = lambda plan, device, config: ScriptedBackend(plan, device.memory.limits.capacity, script)
cli.main()
"""
ENDLESS = {"logit_bias": {"97": 100}}


def slow(styled, *flags, error="CudaError"):
    return process(styled("json"), "--spec", "off", *flags, program=("-c", SCRIPTED % error))


def running(server, count):
    until(lambda: server.metrics()["hotset_requests_running"] == count)


@pytest.mark.parametrize("error", ["CudaError", "ZeroDivisionError"])
def test_a_failure_reaches_every_stream_and_health_and_the_exit_status(styled, error):
    with slow(styled, "--parallel", "5", error=error) as server:
        chat = server.openai.chat.completions.create(**asking(CHAT), stream=True)
        message = server.anthropic.messages.create(**asking(MESSAGES), max_tokens=8000, stream=True)
        with server.stream(RESPONSES, asking(RESPONSES)) as response, closing(server.send(CHAT, asking(CHAT))) as whole:
            running(server, 4)
            failing = server.events(COMPLETIONS, {"prompt": PROMPT_THAT_FAILS})
            health, later = server.http.get("/health"), server.http.post(CHAT, json=asking(CHAT))
            assert whole.getresponse().status == 503
            assert [event["type"] for event in response][-2:] == ["error", "response.failed"]
        assert (health.status_code, health.json(), later.status_code) == (503, {"status": "failed"}, 503)
        assert failing[-1]["error"]["type"] == "server_error"
        for stream, kind in ((chat, openai.APIError), (message, anthropic.APIStatusError)):
            with pytest.raises(kind, match="illegal memory access"):
                list(stream)
        assert server.process.wait(60) == 1
        assert "illegal memory access" in server.log().splitlines()[-1]


def test_sigterm_lets_open_requests_finish_and_refuses_new_ones(styled):
    with slow(styled) as server, server.stream(CHAT, asking(CHAT, max_tokens=300)) as events:
        server.process.terminate()
        until(lambda: server.http.get("/health").json() == {"status": "draining"})
        assert server.http.post(MESSAGES, json=asking(MESSAGES)).status_code == 503
        *_, last, done = events
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("number", "drain", "status"), [(signal.SIGTERM, "0.2", 0), (signal.SIGINT, "600", -signal.SIGINT)]
)
def test_the_end_of_the_drain_and_ctrl_c_tell_open_streams(styled, number, drain, status):
    with slow(styled, "--drain", drain) as server, server.stream(MESSAGES, asking(MESSAGES)) as events:
        server.process.send_signal(number)
        assert "shut down" in list(events)[-1]["error"]["message"]
        assert server.process.wait(60) == status
        assert "Traceback" not in server.log()


def test_a_minute_under_sigstop_trips_nothing(styled):
    with process(styled("json"), "--parallel", "1", "--spec", "off") as server, ExitStack() as first:
        first.enter_context(server.stream(COMPLETIONS, asking(COMPLETIONS, **ENDLESS)))
        with server.stream(COMPLETIONS, asking(COMPLETIONS, max_tokens=20, **ENDLESS)) as queued:
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(60)
            server.process.send_signal(signal.SIGCONT)
            rounds = server.metrics()["hotset_rounds_total decode"]
            until(lambda: server.metrics()["hotset_rounds_total decode"] > rounds + 20)
            first.close()
            assert "".join(chunk["choices"][0]["text"] for chunk in list(queued)[:-1]) == "a" * 20
        assert server.http.get("/health").status_code == 200
        assert re.findall(r"/v1/completions (\w+):", server.log()) == ["cancelled", "length"]


def test_an_open_address_is_refused_before_anything_is_loaded():
    command = [sys.executable, "-m", "hotset", "serve", "-m", "/absent.gguf", "--host", "0.0.0.0"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.count("\n"), "--api-key" in done.stderr) == (2, 1, True)


def rough_request(server, seed):
    rng = random.Random(seed)
    path, fate = rng.choice(PATHS), ("malformed", "dropped", "dropped", *["whole"] * 7)[seed % 10]
    text = f"Topic {rng.randrange(8)}. " * rng.randrange(1, 9) + rng.randbytes(rng.randrange(12)).hex()
    body = asking(path, text, stream=rng.random() < 0.5, max_tokens=rng.randrange(1, 24), seed=seed)
    if path == CHAT:
        body |= rng.choice([{}, {"logprobs": True}, {"n": 2}, {"response_format": {"type": "json_object"}}])
    if path == RESPONSES and rng.random() < 0.3:
        body |= {"tools": TOOLS[1:], "tool_choice": "required", "input": "Go"}
    if fate == "dropped":
        body |= {"max_tokens": None} | ENDLESS
    if fate == "malformed":
        data = json.dumps(body).encode()
        body = rng.choice(
            [data[: rng.randrange(len(data))], body | {"top_p": "high"}, asking(path, "a" * 600), b"[" * 999]
        )
    with closing(server.send(path, body)) as connection:
        if fate == "dropped":
            if body["stream"] and rng.random() < 0.7:
                connection.getresponse().read(600)
            time.sleep(rng.random() * 0.02)
            return fate, None
        reply = connection.getresponse()
        data = reply.read()
    assert reply.status != 200 or b'"timings"' in data  # which only a finished reply has
    return fate, reply.status


def test_a_thousand_rough_requests_leave_nothing_behind(styled):
    def settled():
        metrics = server.metrics()
        return not metrics["hotset_requests_running"] + metrics["hotset_requests_waiting"] and metrics

    def run(seeds):
        with ThreadPoolExecutor(16) as clients:
            outcomes = Counter(clients.map(rough_request, [server] * len(seeds), seeds))
        return outcomes, until(settled), psutil.Process(server.process.pid).memory_info().rss

    with process(styled("json"), "--ctx", "512", "--pool-workers", "0") as server:
        before = run(range(1000, 1600))[2]  # until the caches and the allocator have warmed up
        outcomes, metrics, after = run(range(1000))
        assert outcomes == {("whole", 200): 700, ("dropped", None): 200, ("malformed", 400): 100}
        assert (metrics["hotset_kv_pages in_use"], metrics["hotset_requests_total cancelled"] > 100) == (0, True)
        assert [name for name in metrics if name.startswith("hotset_errors_total")] == ["hotset_errors_total 400"]
        assert server.post(COMPLETIONS, {"prompt": [1], **ENDLESS})["usage"]["total_tokens"] == 512  # every page
        assert "Traceback" not in server.log()
        print(f"resident memory: {before >> 10} KiB, then {after >> 10} KiB")
        assert after - before < 4 << 20
