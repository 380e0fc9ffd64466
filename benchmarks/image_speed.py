#!/usr/bin/env python3
"""Time a screenshot to its first token in hotset and in llama.cpp, and what a loaded tower costs text-only decoding.

The tower has the released Qwen tower's shape and random BF16 weights. The text model is by default a small random
`qwen35moe`, so that the tower takes most of the time. --model takes any Qwen3.5 or later, such as the flash-next walk
model. The servers are asked in turn, while the others are idle, and each PNG is a new one.
"""

import base64
import io
import json
import shlex
import sys
import time
import urllib.request
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from hotset.weights.gguf import ModelFile
from peer import HERE, STORE, make_parser, tool
from report import close_ratios, interleaved, print_table, ratios, spread
from walk_speed import started, stream

sys.path.append(str(HERE.parent / "tests"))
from support.seeing import RELEASED, TEMPLATE, picture, seeing_keys, write_tower
from support.tiny import write_tiny

SMALL_MODEL = {"layers": 4, "period": 4, "hidden": 2048, "heads": 16, "head": 256, "rotated": 64, "delta_head": 128}
SMALL_MODEL |= {"delta_keys": 16, "delta_values": 32, "experts": 16, "top_k": 8, "width": 512, "context": 32_768}
WARM_UP_SIZE = (256, 256)
SEEING, BLIND, PEER = "hotset", "hotset --mmproj off", "llama.cpp"


def parse() -> Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--model", type=Path, help="its vocabulary must have Qwen's three tokens for images")
    add("--models", type=Path, default=STORE / "models", help="where the random files are written")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--size", type=int, nargs=2, default=[1920, 1080], metavar=("WIDTH", "HEIGHT"))
    add("--tower-layers", type=int, default=RELEASED.layers, help="fewer make a rehearsal small")
    add("--rounds", type=int, default=3, help="images for each engine")
    add("--pairs", type=int, default=10, help="of text-only replies, with a tower and without")
    add("--tokens", type=int, default=256, help="of the text-only reply")
    add("--server", type=Path, help="a llama-server to use in place of the peer's")
    add("--peer-flags", default="", help='more flags for llama-server, as in --peer-flags="-cmoe -t 8"')
    add("--hotset-flags", default="", help="more flags for hotset")
    return parser.parse_args()


def make_files(args: Namespace) -> tuple[Path, Path, Path]:
    """Returns the model, the tower and the chat template, and writes those that are not there."""
    args.models.mkdir(parents=True, exist_ok=True)
    model = args.model or args.models / "small-qwen35moe.gguf"
    if not (args.model or model.exists()):
        partial_file = model.with_suffix(".partial")
        write_tiny(partial_file, "qwen35moe", formats="Q8_0", metadata=seeing_keys(), **SMALL_MODEL).rename(model)
    metadata = ModelFile.open(model).metadata
    hidden = metadata[f"{metadata['general.architecture']}.embedding_length"]
    tower = args.models / f"tower-{args.tower_layers}-to-{hidden}.gguf"
    if not tower.exists():
        shape = replace(RELEASED, layers=args.tower_layers)
        write_tower(tower.with_suffix(".partial"), hidden, shape, formats="BF16").rename(tower)
    template = args.models / "images.jinja"
    template.write_text(TEMPLATE)
    return model, tower, template


def commands(args: Namespace) -> dict[str, list[str]]:
    model, tower, template = make_files(args)
    budget = max(-(-args.size[0] // 32) * -(-args.size[1] // 32), RELEASED.min_tokens)
    context = budget + args.tokens + 1024
    ours = [sys.executable, "-m", "hotset", "serve", "-m", model, "--device", args.device, "--ctx", context]
    ours += ["--chat-template", template, "--image-tokens", budget, "--spec", "off", "--disk-cache", 0]
    ours += ["--config", "off", *shlex.split(args.hotset_flags)]
    theirs = [args.server or tool(args.peer, "llama-server", args.device), "-m", model, "--mmproj", tower]
    theirs += ["-c", context, "-np", 1, "-fa", "on", "-b", 2048, "-ub", 2048, "--cache-ram", 0]
    theirs += ["--jinja", "--chat-template-file", template, "--image-max-tokens", budget]
    theirs += ["-ngl", 99] if args.device == "cuda" else ["-ngl", 0, "--no-mmproj-offload"]
    arms = {
        SEEING: [*ours, "--mmproj", tower],
        BLIND: [*ours, "--mmproj", "off"],
        PEER: [*theirs, *shlex.split(args.peer_flags)],
    }
    return {arm: [*map(str, words), "--port", "{port}"] for arm, words in arms.items()}


def ask(url: str, content: object, **options: object) -> tuple[float, dict[str, Any]]:
    """Returns the seconds until a whole reply has come, and the reply."""
    body = {"model": "any", "messages": [{"role": "user", "content": content}], "temperature": 0, **options}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    sent = time.perf_counter()
    with urllib.request.urlopen(request) as reply:
        answer = json.load(reply)
    return time.perf_counter() - sent, answer


@cache
def with_image(size: tuple[int, int], seed: int = 0) -> list[dict[str, Any]]:
    png = io.BytesIO()
    picture(*size, seed).quantize(8).convert("RGB").save(png, "PNG")  # few colours, as a screen has
    address = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": "What does it show?"}]


def time_images(urls: dict[str, str], args: Namespace) -> None:
    waits: dict[str, list[float]] = {SEEING: [], PEER: []}
    tokens = {}
    for arm in waits:
        ask(urls[arm], with_image(WARM_UP_SIZE), max_tokens=1)
    for arm in interleaved(list(waits), args.rounds):
        seconds, answer = ask(urls[arm], with_image(args.size, seed=len(waits[arm])), max_tokens=1)
        waits[arm].append(seconds)
        tokens[arm] = str(answer["usage"]["prompt_tokens"])
    rows = [[arm, tokens[arm], spread(own, 2), ratios(own, waits[PEER])] for arm, own in waits.items()]
    print_table([f"{args.size[0]} x {args.size[1]}", "prompt tokens", "first token, s", "ratio"], rows)


def time_stall(url: str, args: Namespace) -> None:
    """Prints the longest wait between two tokens of another reply, while an image is read."""
    with ThreadPoolExecutor(1) as threads:
        looking = threads.submit(ask, url, with_image(args.size, seed=args.rounds), max_tokens=1)
        times = []
        while not looking.done():
            body = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": args.tokens, "ignore_eos": True}
            for _ in stream(f"{url}/v1/chat/completions", body):
                times.append(time.perf_counter())
                if looking.done():
                    break
        looking.result()
    longest = max(later - sooner for sooner, later in pairwise(times))
    print(f"\nWhile an image was read, another reply waited {longest:.2f} s at most.")


def time_text(urls: dict[str, str], args: Namespace) -> None:
    def speed(arm: str) -> float:
        _, answer = ask(urls[arm], "Tell a story.", max_tokens=args.tokens, ignore_eos=True)
        return answer["timings"]["decode_tok_s"]

    speeds: dict[str, list[float]] = {SEEING: [], BLIND: []}
    for arm in speeds:
        speed(arm)  # to warm up
    for arm in interleaved(list(speeds), args.pairs):
        speeds[arm].append(speed(arm))
    rows = [[arm, spread(own), close_ratios(own, speeds[BLIND])] for arm, own in speeds.items()]
    print_table(["text only", "decode tok/s", "ratio (95% interval)"], rows)


def main() -> None:
    args = parse()
    args.size = tuple(args.size)
    with ExitStack() as stack:
        urls = {arm: stack.enter_context(started(command)) for arm, command in commands(args).items()}
        time_images(urls, args)
        time_stall(urls[SEEING], args)
        time_text(urls, args)


if __name__ == "__main__":
    main()
