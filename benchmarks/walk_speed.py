#!/usr/bin/env python3
"""Time any OpenAI-compatible server on the walk model, from outside.

    walk_speed.py [--prompt 2048] [--tokens 256] [--runs 3] -- SERVER COMMAND ... --port {port}

Starts the server on a free loopback port, sends one warm-up request and then each run on a
stretch of the walk that it has not seen, and prints the medians as one JSON line. A reply
that leaves the walk is an error. Decode speed excludes the first token.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request


def wait_until_ready(url: str, server: subprocess.Popen, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while server.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"{url}/health", timeout=2).close()
            return
        except OSError:
            time.sleep(0.1)
    raise RuntimeError("the server did not come up")


def one_run(url: str, start: int, prompt: int, tokens: int) -> tuple[float, float]:
    """Prefill and decode speed, in tokens a second."""
    body = {
        "model": "walk",
        "prompt": list(range(start, start + prompt)),
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
    }
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    sent, pieces = time.perf_counter(), []
    with urllib.request.urlopen(request, timeout=300) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                pieces += [(time.perf_counter(), c["text"]) for c in json.loads(line[6:])["choices"] if c["text"]]
    words = "".join(text for _, text in pieces).split()
    if words != [f"w{start + prompt + i}" for i in range(tokens)]:
        raise RuntimeError(f"the reply left the walk: {len(words)} words, {' '.join(words[:8])} ...")
    (first, opening), (last, _) = pieces[0], pieces[-1]
    return prompt / (first - sent), (tokens - len(opening.split())) / (last - first)


def measure(command: list[str], prompt: int, tokens: int, runs: int) -> dict[str, object]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([word.replace("{port}", str(port)) for word in command], stdout=log, stderr=log)
        try:
            wait_until_ready(url, server)
            ready = time.perf_counter() - began
            speeds = [one_run(url, 1000 + run * (prompt + tokens + 200), prompt, tokens) for run in range(runs + 1)][1:]
        except (RuntimeError, OSError) as error:
            log.seek(0)
            sys.exit(f"{log.read()[-1500:]}\nwalk_speed: {error}")
        finally:
            server.kill()
            server.wait()
    prefill, decode = zip(*speeds, strict=True)
    return {
        "ready_s": round(ready, 1),
        "prefill": round(statistics.median(prefill), 1),
        "decode": round(statistics.median(decode), 1),
        "decode_runs": [round(speed, 1) for speed in decode],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", type=int, default=2048)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    print(json.dumps(measure(args.command, args.prompt, args.tokens, args.runs)))
