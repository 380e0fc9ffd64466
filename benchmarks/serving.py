#!/usr/bin/env python3
"""Time `hotset serve` from outside: a cached follow-up, the costs of HTTP and of a parent, and four requests at once.

    serving.py [follow-up] [http] [relay] [parallel] [-m MODEL] [--device D] [--rounds N] [--tokens N] [--context N]

Each ratio is of two runs from the same repetition. Drafting is off, so that every arm does the same work for a token.
"""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hotset import LLM
from hotset.weights.locate import DEFAULT_MODEL
from report import close_ratios, interleaved, print_table, spread

PROMPTS = (
    "Write a long story about a lighthouse keeper.\n",
    "Explain in detail how a compiler turns source code into machine code.\n",
    "Write a Python class for a binary search tree, with tests.\n",
    "Describe the history of the Roman Empire, century by century.\n",
)
WORDS = ("the", "river", "market", "opened", "before", "winter", "and", "every", "trader", "counted", "grain", "slowly")

Row = list[str]


@contextmanager
def serving(args: argparse.Namespace, *more: str) -> Iterator[int]:
    """Runs a server, and yields its port."""
    flags = ["-m", args.model, "--device", args.device, "--ctx", str(args.context + 1024), "--spec", "off"]
    command = [
        sys.executable,
        "-m",
        "hotset",
        "serve",
        "--port",
        "0",
        "--config",
        "off",
        "--disk-cache",
        "0",
        *flags,
        *more,
    ]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while True:
                text = Path(log.name).read_text()
                if found := re.search(r"Listening on .*:(\d+)\n", text):
                    break
                if server.poll() is not None:
                    sys.exit(text)
                time.sleep(0.1)
            yield int(found[1])
        finally:
            server.kill()


def post(port: int, path: str, body: dict[str, Any]) -> Iterator[bytes]:
    """Posts a request, and yields the reply's lines."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, json.dumps(body))
        reply = connection.getresponse()
        if reply.status != 200:
            sys.exit(reply.read().decode())
        yield from reply


def stream(port: int, path: str, **body: Any) -> tuple[list[float], str, dict[str, Any]]:
    """Returns when each piece of text came, in seconds from the request; the text; and the reply's timings."""
    began = time.perf_counter()
    times = []
    texts = []
    for line in post(port, path, {"stream": True, "temperature": 0, **body}):
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            choice = chunk["choices"][0]
            if text := choice.get("text") or choice.get("delta", {}).get("content"):
                times.append(time.perf_counter() - began)
                texts.append(text)
    return times, "".join(texts), chunk["timings"]


def conversation(port: int, tokens: int, seed: int) -> list[dict[str, str]]:
    """Makes turns of random words, which share no prefix with another seed's."""
    rng = random.Random(seed)
    messages = []
    while True:
        messages.append({"role": "user", "content": f"Note {rng.random()}: " + " ".join(rng.choices(WORDS, k=100))})
        counted = json.loads(b"".join(post(port, "/v1/messages/count_tokens", {"messages": messages})))
        if counted["input_tokens"] >= tokens:
            return messages
        messages.append({"role": "assistant", "content": "Noted."})


def follow_up(port: int, args: argparse.Namespace) -> Row:
    cold, warm = [], []
    for seed in range(max(1, args.rounds // 4)):
        messages = conversation(port, args.context, seed)
        times, text, first = stream(port, "/v1/chat/completions", messages=messages, max_tokens=8)
        cold.append(times[0])
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Which word came up most?"}]
        times, _, second = stream(port, "/v1/chat/completions", messages=messages, max_tokens=8)
        warm.append(times[0])
    new = second["prompt_tokens"] - second["cached_tokens"]
    label = f"first token, s: {new} new tokens after {first['prompt_tokens']}, against cold"
    return [label, spread(warm, 3), spread(cold, 2), spread([a / b for a, b in zip(warm, cold, strict=True)], 4)]


def compare(label: str, arms: dict[str, Callable[[], float]], repetitions: int) -> Row:
    for arm in arms.values():
        arm()  # reads the weights in, and caches the prompts
    speeds: dict[str, list[float]] = {name: [] for name in arms}
    for name in interleaved(list(arms), repetitions):
        speeds[name].append(arms[name]())
    ours, theirs = speeds.values()
    return [label, spread(ours), spread(theirs), close_ratios(ours, theirs)]


def streamed_speed(port: int, tokens: int) -> float:
    times, _, timings = stream(port, "/v1/completions", prompt=PROMPTS[0], max_tokens=tokens)
    return float((timings["generated_tokens"] - 1) / (times[-1] - times[0]))


def through_parent(port: int, args: argparse.Namespace) -> Row:
    with serving(args, "--idle-unload", "never") as parent_port:
        ports = {"parent": parent_port, "direct": port}
        arms = {name: partial(streamed_speed, one, args.tokens) for name, one in ports.items()}
        return compare("decode, tok/s: through a parent against one process", arms, args.rounds)


def through_http(port: int, args: argparse.Namespace) -> Row:
    served = partial(streamed_speed, port, args.tokens)
    with LLM(args.model, device=args.device, ctx=args.context + 1024, spec="off", temperature=0) as llm:

        def direct() -> float:
            return float(llm.generate(PROMPTS[0], max_tokens=args.tokens).stats["decode_tok_s"])

        return compare("decode, tok/s: HTTP against the library", {"http": served, "library": direct}, args.rounds)


def parallel(port: int, args: argparse.Namespace) -> Row:
    def generated(prompt: str) -> int:
        return int(stream(port, "/v1/completions", prompt=prompt, max_tokens=args.tokens)[2]["generated_tokens"])

    def together(count: int) -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(count) as threads:
            return sum(threads.map(generated, PROMPTS[:count])) / (time.perf_counter() - began)

    arms = {"four": lambda: together(4), "one": lambda: together(1)}
    return compare("tok/s in all: four requests against one", arms, args.rounds)


if __name__ == "__main__":
    benchmarks = {"follow-up": follow_up, "http": through_http, "relay": through_parent, "parallel": parallel}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="by default all of them")
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=12, help="the follow-up takes a quarter as many")
    parser.add_argument("--tokens", type=int, default=64, help="of each reply")
    parser.add_argument("--context", type=int, default=4000, help="of the conversation")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(benchmarks):
        parser.error(f"there is no benchmark {unknown.pop()}")
    with serving(arguments) as server_port:
        rows = [benchmarks[name](server_port, arguments) for name in arguments.names or benchmarks]
    print_table(["measure", "this", "against", "ratio (95% interval)"], rows)
