#!/usr/bin/env python3
"""Compare hotset with llama.cpp on the CPU, on Granite files that llama.cpp made.

Each repetition runs each engine alone in a new process, with the same number of threads. After a warm-up it reads a
prompt of random tokens, decodes from its end, and decodes from a context that is all but empty. llama.cpp does each
with and without flash attention, and keeps the faster. hotset then decodes beside busy processes on half of its cores.
"""

import json
import multiprocessing
import os
import random
import resource
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from hotset import LLM
from hotset.host.placement import place_threads
from hotset.weights.gguf import ModelFile
from peer import add_granite_options, granite, make_parser, output_of, tool
from report import interleaved, print_table, ratios, spread

PHASES = ("decode", "decode after the prompt", "prefill")
RIVALS = ("on the first half", "on the second half", "unpinned")
SHORT_PROMPT = 16
RAM_MARGIN = 400e6
Run = dict[str, float]


def pool_cpus() -> list[int | None]:
    placement = place_threads()
    return [placement.host, *placement.workers]


@contextmanager
def busy_processes(cpus: Sequence[int | None]) -> Iterator[None]:
    """Keeps a process busy on each CPU. None is left unpinned."""
    with ExitStack() as stack:
        for cpu in cpus:
            process = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(process.kill)
            if cpu is not None:
                os.sched_setaffinity(process.pid, {cpu})
        yield


def time_hotset(model: Path, prompt: int, tokens: int) -> Run:
    rng = random.Random(0)
    cpus = pool_cpus()
    half = len(cpus) // 2
    with LLM(model, device="cpu", spec="off") as llm:
        endless = dict.fromkeys(llm.tokenizer.end_tokens, -100)

        def speeds(length: int) -> tuple[float, float]:
            ids = rng.choices(range(llm.model.vocabulary), k=length)  # new each time, so none of it is cached
            result = llm.generate(ids, max_tokens=tokens + 1, temperature=0, logit_bias=endless)
            return result.stats["decode_tok_s"], result.stats["prefill_tok_s"]

        speeds(prompt)
        run = dict(zip(PHASES[1:], speeds(prompt), strict=True))
        run["ram"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        run["decode"] = speeds(SHORT_PROMPT)[0]
        for name, taken in zip(RIVALS, (cpus[:half], cpus[len(cpus) - half :], [None] * half), strict=True):
            with busy_processes(taken):
                run[name] = speeds(SHORT_PROMPT)[0]
    return run


def time_hotset_apart(model: Path, prompt: int, tokens: int) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(time_hotset, model, prompt, tokens).result()


def time_peer(bench: Path, model: Path, prompt: int, tokens: int) -> Run:
    def speed(*sizes: object) -> float:
        flags = ["-m", model, "-t", len(pool_cpus()), "-fa", "0,1", "-r", 1, "-o", "json"]
        return max(test["avg_ts"] for test in json.loads(output_of(bench, *flags, *sizes)))

    decode = ["-p", 0, "-n", tokens]
    return dict(zip(PHASES, (speed(*decode), speed(*decode, "-d", prompt), speed("-p", prompt, "-n", 0)), strict=True))


def kv_bytes(model: Path, tokens: int) -> int:
    """Returns the size of the KV cache, in 16 bits."""
    metadata = ModelFile.open(model).metadata
    n_layers, hidden, n_heads, n_kv_heads = (
        metadata[f"granitemoe.{key}"]
        for key in ("block_count", "embedding_length", "attention.head_count", "attention.head_count_kv")
    )
    return tokens * n_layers * n_kv_heads * (hidden // n_heads) * 2 * 2


def by_key(runs: list[Run]) -> dict[str, list[float]]:
    return {key: [run[key] for run in runs] for key in runs[0]}


def main() -> None:
    parser = make_parser(__doc__)
    add_granite_options(parser, ["q4_k_m", "q4_0", "q8_0", "iq3_xxs"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    timers = {"hotset": time_hotset_apart, "llama.cpp": partial(time_peer, tool(args.peer, "llama-bench"))}

    speed_rows, hotset_rows = [], []
    for name in args.formats:
        model = granite(args.peer, args.models, name)
        runs: dict[str, list[Run]] = {engine: [] for engine in timers}
        for engine in interleaved(list(timers), args.rounds):
            runs[engine].append(timers[engine](model, args.prompt, args.tokens))
            print(f"{name}, {engine}: {json.dumps(runs[engine][-1])}", file=sys.stderr, flush=True)
        ours = by_key(runs["hotset"])
        theirs = by_key(runs["llama.cpp"])
        speed_rows += [
            [name, key, spread(ours[key]), spread(theirs[key]), ratios(ours[key], theirs[key])] for key in PHASES
        ]
        limit = model.stat().st_size + kv_bytes(model, args.prompt + args.tokens) + RAM_MARGIN
        kept = [ratios(ours[rival], ours["decode"]) for rival in RIVALS]
        hotset_rows.append([name, *kept, f"{max(ours['ram']) / 1e6:.0f}", f"{limit / 1e6:.0f}"])

    print_table(["file", "phase", "hotset tok/s", "llama.cpp tok/s", "ratio"], speed_rows)
    head = [f"decode kept, rivals {rival}" for rival in RIVALS]
    print_table(["file", *head, "peak RAM MB", "file + KV + 400 MB"], hotset_rows)
    print(f"\nMedians and ranges of {args.rounds} repetitions, with {len(pool_cpus())} threads.")


if __name__ == "__main__":
    main()
