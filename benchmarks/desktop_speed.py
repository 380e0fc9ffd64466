#!/usr/bin/env python3
"""Check hotset's defaults on a GPU that is held to a desktop's size, on the walk model (walk_model.py).

    desktop_speed.py walk.gguf --expert-cache 3888M [--links 6 13 25] [--isas avx2 avx-vnni] [--pinned 1024]

For each instruction set and each rate of PCIe, the default split of the misses is timed against fixed values of
--pcie-frac: in decoding, and to the first token of turns of each length. A sweep finds the best value for each, and
the default is then timed against that in pairs. These runs check defaults and scaling. They are not a desktop's
figures, since the GPU's memory and the host's RAM keep their speed.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

from hotset import LLM
from hotset.backends.gpu.mailbox import LINK
from hotset.backends.gpu.probes import PcieLink
from report import close_ratios, interleaved, print_table, spread
from smaller_gpu import SlowedDriver, limit_multiprocessors, limit_pinned
from walk_model import FIRST, LAST

DECODE_PROMPT = 32  # tokens

_openings = count()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model")
    add("--expert-cache", default="3888M")
    add("--multiprocessors", type=int, default=28, help="0 for all")
    add("--links", type=float, nargs="+", default=[6, 13, 25], metavar="GB_S")
    add("--isas", nargs="+", default=["avx2", "avx-vnni"])
    add("--pinned", type=int, metavar="MIB", help="the most RAM that may be pinned")
    add("--fracs", type=float, nargs="+", default=[0.05, 0.15, 0.3, 0.5, 0.75, 1.0])
    add("--turns", type=int, nargs="+", default=[256, 2000], metavar="TOKENS")
    add("--tokens", type=int, default=128, help="of the reply that is timed")
    add("--rounds", type=int, default=2, help="of the sweep")
    add("--pairs", type=int, default=10)
    return parser.parse_args()


def set_link(gb_s: float, full_rate: float, backend: Any) -> None:
    backend._device.set_rate(backend._mode.slots.link + LINK.itemsize, gb_s * 1e9, full_rate)


def set_frac(frac: float | None, backend: Any) -> None:
    backend.rest()
    backend._mode.cache.pcie_frac = backend._prefill._streamer.sharing.pcie_frac = frac
    backend._mode.cache._published_share = -1.0
    backend._mode.slots._policy.per_foreseen[...] = 0
    backend._mode.slots.publish()


def time_request(llm: LLM, start: int, prompt: int, tokens: int) -> float:
    """Returns the milliseconds of a step, or to the first token if that is the only one."""
    opening = FIRST + next(_openings)  # which keeps the prompt out of the prefix cache
    result = llm.generate([opening, *range(start + 1, start + prompt)], max_tokens=tokens)
    if result.tokens != list(range(start + prompt, start + prompt + tokens)) or result.stats["cached_tokens"]:
        sys.exit("The reply left the walk, or its prompt was cached.")
    return result.stats["first_token_ms" if tokens == 1 else "round_ms"]


def time_fracs(llm: LLM, fracs: Sequence[float | None], rounds: int, prompt: int, tokens: int) -> list[list[float]]:
    """Times each share on the same stretches of the walk. None is the default."""
    times: dict[float | None, list[float]] = {frac: [] for frac in fracs}
    stretch = prompt + tokens
    for frac in interleaved(fracs, rounds):
        llm.engine.visit(partial(set_frac, frac))
        start = FIRST + len(times[frac]) * stretch % (LAST - FIRST - stretch)
        times[frac].append(time_request(llm, start, prompt, tokens))
    return list(times.values())


def compare(llm: LLM, prompt: int, tokens: int, args: argparse.Namespace) -> list[str]:
    """The sweep comes first, so the link's new rate has been measured by the time the default needs it."""
    swept = [statistics.median(times) for times in time_fracs(llm, args.fracs, args.rounds, prompt, tokens)]
    best = args.fracs[swept.index(min(swept))]
    fixed, default = time_fracs(llm, [best, None], args.pairs, prompt, tokens)
    return [*(f"{ms:.1f}" for ms in swept), spread(fixed), spread(default), close_ratios(default, fixed)]


def main() -> None:
    args = parse()
    if args.multiprocessors:
        limit_multiprocessors(args.multiprocessors)
    if args.pinned:
        limit_pinned(args.pinned << 20)
    SlowedDriver.install()
    works = {"decode step": (DECODE_PROMPT, args.tokens)} | {f"turn of {turn}": (turn, 1) for turn in args.turns}
    options = {"device": "cuda", "spec": "off", "warm_start": "off", "prefix_cache": 0, "temperature": 0}
    options |= {"expert_cache": args.expert_cache, "ctx": max(map(sum, works.values())) + 32}
    for isa in args.isas:
        with LLM(args.model, isa=isa, **options) as llm:
            full_rate = llm.engine.visit(lambda backend: PcieLink(backend._device, pieces=2).alone())
            for work in works.values():  # which loads the kernels and captures the CUDA graphs
                time_request(llm, FIRST, *work)
            for gb_s in args.links:
                llm.engine.visit(partial(set_link, gb_s, full_rate))
                head = [f"{isa}, {gb_s:g} GB/s: ms", *map(str, args.fracs), "the best", "default"]
                rows = [[name, *compare(llm, *work, args)] for name, work in works.items()]
                print_table([*head, "over the best (95% interval)"], rows)


if __name__ == "__main__":
    main()
