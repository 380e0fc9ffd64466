#!/usr/bin/env python3
"""What one request costs the others: a lookup among many cached prompts, waiting for pages, and a slow prefill."""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

from hotset import LLM
from hotset.engine.kv.pages import PageAllocator, PageTable, pages_for
from hotset.engine.kv.store import RamStore
from report import print_table, ratios, spread

CACHED_PROMPTS = 16_000
GREEDY = {"temperature": 0, "ignore_eos": True}


def random_ids(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 20_000), k=length)


def lookup_microseconds() -> list[float]:
    """Times prefix lookups. The prompts share a page and a half, as chats with one system prompt do."""
    backend: Any = SimpleNamespace(capacity=SimpleNamespace(pages=4 * CACHED_PROMPTS), read_pages=lambda pages: [])
    allocator = PageAllocator(backend, RamStore(limit=0))
    prompts = [random_ids(50, 0) + random_ids(30, seed) for seed in range(1, CACHED_PROMPTS + 201)]
    times = []
    for prompt in prompts:
        page_table = PageTable()
        began = time.perf_counter()
        allocator.find(page_table, prompt)
        times.append(1e6 * (time.perf_counter() - began))
        allocator.grow(page_table, pages_for(len(prompt)))
        allocator.publish_all(page_table, prompt, len(prompt))
        allocator.release(page_table)
    return times[CACHED_PROMPTS:]


def start(llm: LLM, prompt: list[int], **options: Any) -> tuple[Any, SimpleQueue[Any]]:
    events: SimpleQueue[Any] = SimpleQueue()
    return llm.submit(prompt, events.put, **GREEDY, **options), events


def wait_for(events: SimpleQueue[Any], condition: Callable[[Any], object]) -> Any:
    while True:
        event = events.get()
        if condition(event):
            return event


def step_milliseconds(llm: LLM, waiting: int) -> tuple[float, float]:
    """Times a decode step, and its Python and upkeep, while requests that share its prompt wait for pages."""
    prompt = random_ids(llm.context * 3 // 4, 0)
    _, events = start(llm, prompt, max_tokens=64)
    wait_for(events, lambda event: event.progress)
    others = [start(llm, prompt[:-200] + random_ids(llm.context // 4 + 199, n), max_tokens=1) for n in range(waiting)]
    wait_for(events, lambda event: len(event.tokens))
    for _ in range(61):
        events.get()
    for request, _ in others:
        request.cancel()
    stats = wait_for(events, lambda event: event.last).result.stats
    for _, own in others:
        if wait_for(own, lambda event: event.last).result.stats["first_token_ms"] is not None:
            raise SystemExit("A request that was to wait has run.")
    return stats["round_ms"], stats["terms_ms"]["python"] + stats["terms_ms"]["commit"]


def first_token_seconds(llm: LLM, prompts: int, seconds: float) -> list[float]:
    """Times a cached request again and again during long prefills, with gaps that let chunks grow back."""
    hi = random_ids(20, 0)
    llm.generate(hi, max_tokens=1)
    length = llm.context // prompts - 1
    long = [start(llm, random_ids(length, prompts + n), max_tokens=1) for n in range(prompts)]
    rng = random.Random(0)
    times = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(rng.uniform(0, 8))
        if llm.engine.counters().running:
            times.append(llm.generate(hi, max_tokens=1).stats["first_token_ms"] / 1e3)
    for request, events in long:
        request.cancel()
        wait_for(events, lambda event: event.last)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=60, help="of each slow prefill")
    args = parser.parse_args()
    rows = [[f"a lookup among {CACHED_PROMPTS:,} prompts, us", spread(lookup_microseconds())]]

    with LLM(args.model, device="cpu", ctx=4096, spec="off") as llm:
        step_milliseconds(llm, 0)
        pairs = [(step_milliseconds(llm, 3), step_milliseconds(llm, 0)) for _ in range(args.pairs)]
    for index, name in enumerate(("a step", "its Python and upkeep")):
        waited, alone = ([pair[arm][index] for pair in pairs] for arm in (0, 1))
        rows.append([f"{name} with 3 waiting, over {statistics.median(alone):.2f} ms alone", ratios(waited, alone)])

    for prompts, isa in ((1, None), (4, None), (1, "portable")):
        with LLM(args.model, device="cpu", ctx=65536, isa=isa) as llm:
            times = first_token_seconds(llm, prompts, args.seconds)
        rows.append([f"first token behind {prompts} long, {llm.device.isa}, s", spread(times, 2)])
    print_table(["what", "median (range)"], rows)


if __name__ == "__main__":
    main()
