#!/usr/bin/env python3
"""Time any OpenAI-compatible server on the walk model, from outside.

    walk_speed.py [--prompt 2048] [--tokens 256] [--runs 3] -- SERVER COMMAND ... --port {port}

Starts the server on a free loopback port, sends one warm-up request and then each run on a
stretch of the walk that it has not seen, and prints the medians as one JSON line. A reply
that leaves the walk is an error. Decode speed excludes the first token.

With --turns it plays a coding agent instead: one conversation, which opens with the prompt and
grows by each turn's tokens, sampled at temperature 0.7 with top-p 0.95.

With --chat it times a released model instead, on questions of prose, code and chat in turn.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

FIRST = 1000
LAP = 38_000  # a longer prompt goes round the walk again, which leaves a reply room for 1,000 tokens


def wait_until_ready(url: str, server: subprocess.Popen, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while server.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"{url}/health", timeout=2).close()
            return
        except OSError:
            time.sleep(0.1)
    raise RuntimeError("the server did not come up")


def stream(url: str, body: dict[str, object]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Yields a greedy reply's events, each with the seconds since the request was sent."""
    body = {"model": "any", "temperature": 0, "stream": True} | body
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    sent = time.perf_counter()
    with urllib.request.urlopen(request, timeout=300) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                yield time.perf_counter() - sent, json.loads(line[6:])


def one_run(url: str, start: int, prompt: int, tokens: int, **sampling: float) -> tuple[float, float]:
    """Returns prefill and decode speed, in tokens a second."""
    ids = [FIRST + (start + i) % LAP for i in range(prompt)]
    events = stream(f"{url}/v1/completions", {"prompt": ids, "max_tokens": tokens} | sampling)
    pieces = [(at, choice["text"]) for at, event in events for choice in event["choices"] if choice["text"]]
    words = "".join(text for _, text in pieces).split()
    if words != [f"w{ids[-1] + 1 + i}" for i in range(tokens)]:
        raise RuntimeError(f"the reply left the walk: {len(words)} words, {' '.join(words[:8])} ...")
    (first, opening), (last, _) = pieces[0], pieces[-1]
    return prompt / first, (tokens - len(opening.split())) / (last - first)


def one_answer(url: str, question: str, tokens: int) -> tuple[float, float]:
    """Returns prefill and decode speed, by the server's own count of tokens."""
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": tokens}
    events = list(stream(f"{url}/v1/chat/completions", body | {"stream_options": {"include_usage": True}}))
    times = [at for at, event in events for choice in event["choices"] if choice["delta"].get("content")]
    usage = events[-1][1]["usage"]
    return usage["prompt_tokens"] / times[0], (usage["completion_tokens"] - 1) / (times[-1] - times[0])


def fresh_runs(url: str, prompt: int, tokens: int, runs: int) -> dict[str, object]:
    warm_up = min(prompt, 2048)
    one_run(url, 0, warm_up, tokens)
    starts = [warm_up + tokens + 200 + run * (prompt + tokens + 200) for run in range(runs)]
    return medians([one_run(url, start, prompt, tokens) for start in starts])


def answers(url: str, tokens: int, runs: int) -> dict[str, object]:
    kinds = tomllib.loads(Path(__file__).with_name("routing_prompts.toml").read_text("utf-8"))["check"]
    questions = chain.from_iterable(zip(*kinds.values(), strict=True))
    return medians([one_answer(url, question, tokens) for question in islice(questions, runs + 1)][1:])


def medians(speeds: Sequence[tuple[float, float]]) -> dict[str, object]:
    prefill, decode = zip(*speeds, strict=True)
    return summary("prefill", prefill) | summary("decode", decode)


def conversation(url: str, prompt: int, tokens: int, turns: list[int]) -> dict[str, object]:
    one_run(url, LAP - 600, 600, 16)
    lengths = list(accumulate((tokens + turn for turn in turns), initial=prompt))
    prefill, decode = zip(*(one_run(url, 0, n, tokens, temperature=0.7, top_p=0.95) for n in lengths), strict=True)
    waits = [round(length / speed, 4) for length, speed in zip(lengths, prefill, strict=True)]
    return {"prefill": round(prefill[0], 1), "first_token_s": waits} | summary("decode", decode)


def summary(name: str, speeds: Sequence[float]) -> dict[str, object]:
    return {name: round(statistics.median(speeds), 1), f"{name}_runs": [round(speed, 1) for speed in speeds]}


@contextmanager
def started(command: list[str]) -> Iterator[str]:
    """Runs a server on a free port, and yields its URL once it is ready."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([word.replace("{port}", str(port)) for word in command], stdout=log, stderr=log)
        try:
            wait_until_ready(url, server)
            yield url
        except (RuntimeError, OSError) as error:
            log.seek(0)
            sys.exit(f"{log.read()[-1500:]}\nwalk_speed: {error}")
        finally:
            server.kill()
            server.wait()


def measure(command: list[str], work: Callable[[str], dict[str, object]]) -> dict[str, object]:
    began = time.perf_counter()
    with started(command) as url:
        return {"ready_s": round(time.perf_counter() - began, 1)} | work(url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--turns", type=int, nargs="+", metavar="TOKENS")
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    if args.chat:
        work = partial(answers, runs=args.runs)
    elif args.turns:
        work = partial(conversation, prompt=args.prompt, turns=args.turns)
    else:
        work = partial(fresh_runs, prompt=args.prompt, runs=args.runs)
    print(json.dumps(measure(args.command, partial(work, tokens=args.tokens))))
