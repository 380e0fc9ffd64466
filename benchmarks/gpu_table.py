#!/usr/bin/env python3
"""Time the GPU rows of docs/performance.md, in about ten minutes.

Rows that share their cores and VRAM share one start of each server. gpu_compare.py times one row with more care: it
restarts the servers, and tries llama.cpp at more CPU shares. A setup with one share has the best that it found.
"""

import json
import os
import shlex
import statistics
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from gpu_compare import hotset_arms, peer_arms, watching_vram
from peer import STORE, make_parser
from report import print_table, spread
from walk_speed import answers, measure, one_run

REPLY = 96  # tokens
TURNS = 3  # of each length

Speeds = dict[str, list[float]]  # tokens a second in each request, for "decode" and "prefill"
Work = Callable[[str, Iterator[int]], dict[str, Speeds]]  # from a server's URL and unseen places on the walk, by row


def fresh(url: str, starts: Iterator[int], prompt: int = 2048, runs: int = 3) -> dict[str, Speeds]:
    prefill, decode = zip(*(one_run(url, next(starts), prompt, REPLY) for _ in range(runs)), strict=True)
    return {f"a prompt of {prompt:,}": {"decode": list(decode), "prefill": list(prefill)}}


def turns(url: str, starts: Iterator[int]) -> dict[str, Speeds]:
    """Adds short turns to one conversation. Their speed is the new tokens over the time to the first token."""
    start = next(starts)
    length = 2048
    reply = 8
    one_run(url, start, length, reply)
    speeds: dict[int, list[float]] = {16: [], 128: []}
    for new in [*speeds] * TURNS:
        length += reply + new
        speeds[new].append(one_run(url, start, length, reply)[0] * new / length)
    return {f"a turn of {new}": {"prefill": each} for new, each in speeds.items()}


def questions(url: str, _: Iterator[int]) -> dict[str, Speeds]:
    return {"questions": {"decode": answers(url, 192, runs=3)["decode_runs"]}}


@dataclass(frozen=True)
class Setup:
    cores: int
    cache: int  # MiB of experts in VRAM; 0 is all
    works: list[Work] = field(default_factory=lambda: [fresh])
    model: str = "walk.gguf"
    context: int = 4096
    cpu_shares: tuple[str, ...] = ("0",)  # that llama.cpp is tried with
    vram: str | None = None
    flags: str = ""


LONG = [fresh, partial(fresh, prompt=30_000, runs=1), partial(fresh, prompt=120_000, runs=1)]
SETUPS = {
    "25%": Setup(16, 3888, [fresh, turns]),
    "6-cores": Setup(6, 3888, LONG, context=122_880),
    "12.5%": Setup(16, 1944, cpu_shares=("0.5", "0")),
    "resident": Setup(16, 0),
    "granite": Setup(6, 162, [questions], "granite-q4_0.gguf"),
    "flash-next": Setup(8, 6300, model="flash-next.gguf", vram="12G", flags="--isa avx-vnni"),
    "inkling": Setup(16, 3280, LONG[:2], "inkling.gguf", context=32_768, cpu_shares=("0", "0.5")),
    "glm-flash": Setup(16, 7344, LONG[:2], "glm-flash.gguf", context=32_768, cpu_shares=("0.5", "0")),
    "27b": Setup(16, 0, LONG[:2], "27b.gguf", context=32_768),
}


def first_decode(result: dict) -> float:
    return statistics.median(next(iter(result["rows"].values()))["decode"])


def run_works(url: str, setup: Setup, to_beat: float) -> dict[str, object]:
    """Times each work, but stops after the first if that decodes more slowly than `to_beat`."""
    starts = count(0, 2600)
    if questions not in setup.works:
        one_run(url, next(starts), 2048, 48)  # to warm up
    result: dict = {"rows": {}}
    for work in setup.works:
        result["rows"] |= work(url, starts)
        if first_decode(result) < to_beat:
            break
    return result


def time_arm(arm: str, command: str, setup: Setup, to_beat: float = 0) -> dict:
    result = {}
    with watching_vram(result):
        result |= measure([*shlex.split(command), "--port", "{port}"], partial(run_works, setup=setup, to_beat=to_beat))
    print(f"{arm}: {json.dumps(result)}", file=sys.stderr, flush=True)
    return result


def time_setup(setup: Setup, args: Namespace) -> tuple[dict, dict]:
    """Returns hotset's results, and those of llama.cpp at its best CPU share."""
    options = Namespace(**vars(args), **vars(setup), hotset_flags=[setup.flags], peer_flags="", gpu_layers=None)
    options.model = args.models / setup.model
    [ours] = (time_arm(arm, command, setup) for arm, command in hotset_arms(options).items())
    theirs: list[dict] = []
    for arm, command in peer_arms(options).items():
        theirs.append(time_arm(arm, command, setup, max(map(first_decode, theirs), default=0)))
    return ours, max(theirs, key=first_decode)


def cells(ours: list[float] | None, theirs: list[float] | None) -> list[str]:
    if not ours or not theirs:
        return ["", "", ""]
    ratio = statistics.median(ours) / statistics.median(theirs)
    lowest = min(ours) / max(theirs)
    highest = max(ours) / min(theirs)
    return [spread(ours), spread(theirs), f"{ratio:.2f} ({lowest:.2f}-{highest:.2f})"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--models", type=Path, default=STORE / "models", help="the folder with each setup's model")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.set_defaults(device="cuda")
    args = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))
    rows = []
    for name in args.setups:
        setup = SETUPS[name]
        os.sched_setaffinity(0, cores[: setup.cores])
        ours, theirs = time_setup(setup, args)
        for work, speeds in ours["rows"].items():
            row = [f"{name}, {work}"]
            for kind in ("decode", "prefill"):
                row += cells(speeds.get(kind), theirs["rows"][work].get(kind))
            rows.append([*row, f"{ours['vram']} / {theirs['vram']}"])
    print_table(["work", "decode", "llama.cpp", "ratio", "prefill", "llama.cpp", "ratio", "peak VRAM, MiB"], rows)


if __name__ == "__main__":
    main()
