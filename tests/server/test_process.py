"""The server's process: signals, failures, and a long rough day."""

import json
import random
import re
import resource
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
import pytest

from support.serving import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    PATHS,
    RESPONSES,
    Clients,
    answer,
    asking,
    connect,
    head,
    process,
    until,
)
from support.text import TOOLS

PROMPT_THAT_FAILS = [7, 7, 7]
# The real command on a slow scripted backend, which raises `error` when it is given that prompt.
SCRIPTED = f"""
import sys, time
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
from hotset import cli
from hotset.backends.gpu.device import CudaError
from hotset.engine.loading import devices
from support.scripted import ScriptedBackend

def script(history):
    if history == {PROMPT_THAT_FAILS}:
        raise %s("an illegal memory access")
    time.sleep(0.01)
    return ord("a")

devices.open_backend = lambda plan, device, config: ScriptedBackend(plan, device.memory.limits.capacity, script)
cli.main()
"""
# The real command, in which the preparation of a chat never ends.
STUCK = """
import sys
from hotset import cli
from hotset.server.apis.openai.chat import ChatBody

def translate(self, served):
    print("stuck", file=sys.stderr)
    while True:
        served.llm.tokenize("a")

ChatBody.translate = translate
cli.main()
"""
# The real command, which on SIGUSR1 logs how many bytes malloc has handed out. Resident memory would also count the
# peak of each of malloc's arenas, which threads get by chance: that alone moves it by up to 5 MiB.
WEIGHED = """
import ctypes, gc, signal, sys
from hotset import cli

FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()

class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in FIELDS]

def weigh(*_):
    gc.collect()
    info = mallinfo()
    print(f"holds {info.uordblks + info.hblkhd} bytes", file=sys.stderr)

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Mallinfo
signal.signal(signal.SIGUSR1, weigh)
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


def test_sigterm_answers_uploads_and_stuck_preparations_and_ends_the_process(styled):
    with process(styled("json"), "--drain", "0.2", "--pool-workers", "0", program=("-c", STUCK)) as server:
        with connect(server) as upload, connect(server) as silent, closing(server.send(CHAT, asking(CHAT))) as stuck:
            upload.sendall(head(MESSAGES, 1000) + b"{")
            until(lambda: "stuck" in server.log() and server.http.get("/health"))
            server.process.terminate()
            status, body = answer(upload)
            assert (status, body["type"], body["error"]["type"]) == (503, "error", "api_error")
            reply = stuck.getresponse()
            assert (reply.status, json.load(reply)["error"]["type"]) == (503, "server_error")
            assert (server.process.wait(60), silent.recv(1)) == (0, b"")
        assert "2 requests are open" in server.log()
        assert "Traceback" not in server.log()


def test_sigterm_does_not_wait_for_a_client_that_never_reads(styled):
    body = asking(CHAT, stream=True, max_tokens=4000, logprobs=True, top_logprobs=100, **ENDLESS)  # 20 MB of reply
    with process(styled("json"), "--drain", "0", "--pool-workers", "0") as server, closing(server.send(CHAT, body)):
        until(lambda: "4000 generated" in server.log())
        assert server.http.get("/health").status_code == 200
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "1 requests are open" in server.log()
        assert "Traceback" not in server.log()


def test_at_the_limit_of_open_files_health_answers_and_the_log_stays_small(styled):
    with process(styled("json"), "--pool-workers", "0") as server, ExitStack() as stack:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (64, 64))
        for number in range(200):
            client = stack.enter_context(connect(server))
            if number % 2:
                client.sendall(head(CHAT, 1000))
        assert server.http.get("/health").json() == {"status": "ok"}
        assert server.post(CHAT, asking(CHAT, max_tokens=2, **ENDLESS))["choices"][0]["message"]["content"] == "aa"
        assert server.metrics()["process_open_fds"] < 64
        assert until(lambda: server.log().count("which is the limit")) == 1
        assert len(server.log()) < 3000


def test_an_unread_standard_error_stops_neither_requests_nor_sigterm(styled):
    flags = ["--device", "cpu", "--port", "0", "--pool-workers", "0"]
    command = [sys.executable, "-m", "hotset", "serve", "-m", styled("json"), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, pipesize=4096, text=True) as server:
        try:
            port = next(int(line.rpartition(":")[2]) for line in server.stderr if line.startswith("Listening"))
            with closing(Clients(port)) as clients:
                assert {clients.http.get("/" + "a" * 100).status_code for _ in range(300)} == {404}  # 100 KB of log
                assert clients.post(COMPLETIONS, {"prompt": [1], "max_tokens": 1})["usage"]["completion_tokens"] == 1
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_a_minute_under_sigstop_trips_nothing(styled):
    with process(styled("json"), "--parallel", "1", "--spec", "off") as server, ExitStack() as first:
        first.enter_context(server.stream(COMPLETIONS, asking(COMPLETIONS, **ENDLESS)))
        with server.stream(COMPLETIONS, asking(COMPLETIONS, max_tokens=20, **ENDLESS)) as queued:
            upload, body = first.enter_context(connect(server)), json.dumps(asking(MESSAGES)).encode()
            upload.sendall(head(f"{MESSAGES}/count_tokens", len(body)))
            server.http.get("/health")
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(60)
            server.process.send_signal(signal.SIGCONT)
            rounds = server.metrics()["hotset_rounds_total decode"]
            until(lambda: server.metrics()["hotset_rounds_total decode"] > rounds + 20)
            upload.sendall(body)
            assert answer(upload)[0] == 200
            first.close()
            assert "".join(chunk["choices"][0]["text"] for chunk in list(queued)[:-1]) == "a" * 20
        assert server.http.get("/health").status_code == 200
        until(lambda: "/v1/completions length" in server.log())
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


def test_a_thousand_rough_requests_leave_nothing_behind(styled, monkeypatch):
    def settled():
        metrics = server.metrics()
        return not metrics["hotset_requests_running"] + metrics["hotset_requests_waiting"] and metrics

    def run(seeds):
        with ThreadPoolExecutor(16) as clients:
            outcomes = Counter(clients.map(rough_request, [server] * len(seeds), seeds))
        metrics = until(settled)
        assert server.post(COMPLETIONS, {"prompt": [1], **ENDLESS})["usage"]["total_tokens"] == 512  # every page
        logged = len(server.log())
        server.process.send_signal(signal.SIGUSR1)
        return outcomes, metrics, int(until(lambda: re.search(r"holds (\d+) bytes", server.log()[logged:]))[1])

    monkeypatch.setenv("PYTHONMALLOC", "malloc")  # so that Python's objects are counted too
    with process(styled("json"), "--ctx", "512", "--pool-workers", "0", program=("-c", WEIGHED)) as server:
        before = run(range(1000, 1600))[2]  # until the caches have warmed up
        outcomes, metrics, after = run(range(1000))
        assert outcomes == {("whole", 200): 700, ("dropped", None): 200, ("malformed", 400): 100}
        assert (metrics["hotset_kv_pages in_use"], metrics["hotset_requests_total cancelled"] > 100) == (0, True)
        assert [name for name in metrics if name.startswith("hotset_errors_total")] == ["hotset_errors_total 400"]
        assert "Traceback" not in server.log()
        print(f"memory held: {before >> 10} KiB, then {after >> 10} KiB")
        assert after - before < 1536 << 10  # about half of that goes to the bounded caches of replies
