#!/usr/bin/env python3
"""Time decoding with the page's monitor open, against none.

    monitor_cost.py [-m MODEL] [--device D] [--rounds N] [--seconds S] [-- SERVER FLAGS]

The client asks as the page does: on one connection, at once and then a second after each answer. It begins at a
reply's first token, so a reply shorter than a second overstates the cost. Nothing is drawn: a browser on the server's
machine also takes its share of a core.
"""

import argparse
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

from hotset.server.page.monitor import MONITOR_PATH
from hotset.weights.locate import DEFAULT_MODEL
from report import print_table
from serving import PROMPTS, compare, post, serving

POLL_SECONDS = 1.0  # as in the page's watch.js


def watch(port: int, over: threading.Event) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while True:
            connection.request("GET", MONITOR_PATH)
            if not json.load(connection.getresponse())["figures"]:
                raise RuntimeError("the monitor got no figures")
            if over.wait(POLL_SECONDS):
                return


def speed(port: int, tokens: int, *, watched: bool) -> float:
    """Returns the tokens a second of one streamed reply, by the server's clock."""
    body = {"prompt": PROMPTS[0], "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    over = threading.Event()
    watcher = None
    with ThreadPoolExecutor(1) as threads:
        try:
            for line in post(port, "/v1/completions", body):
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if watched and watcher is None and chunk["choices"][0]["text"]:
                        watcher = threads.submit(watch, port, over)
        finally:
            over.set()
    if watched:
        watcher.result()
    return float(chunk["timings"]["decode_tok_s"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=3.0, help="of each reply, roughly")
    parser.add_argument("--context", type=int, default=3072)
    parser.add_argument("flags", nargs="*", help="for the server")
    args = parser.parse_args()
    with serving(args, *args.flags) as port:
        speed(port, 8, watched=True)
        tokens = min(round(args.seconds * speed(port, 64, watched=False)), args.context)
        arms = {"open": partial(speed, port, tokens, watched=True), "none": partial(speed, port, tokens, watched=False)}
        row = compare(f"decode, tok/s: {tokens} tokens with a monitor open, against none", arms, args.rounds)
    print_table(["measure", "this", "against", "ratio (95% interval)"], [row])
