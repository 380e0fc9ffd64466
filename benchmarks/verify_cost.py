#!/usr/bin/env python3
"""Time verify batches of 1 to 8 tokens on the walk model (walk_model.py), with drafts that are always right.

    verify_cost.py walk.gguf --expert-cache 3888M

Each run reads a prompt from a stretch of the walk that it has not seen, and then decodes in batches of one length.
"""

import argparse
import statistics
import sys
from collections.abc import Mapping

from hotset import LLM
from hotset.engine.drafting.base import Draft
from hotset.engine.requests.sequence import Sequence
from hotset.plan.limits import MAX_VERIFY_ROWS
from report import interleaved, print_table, ratios, spread
from walk_model import FIRST, LAST


class WalkDrafter:
    """After token i comes i + 1. Drafts that are certain are always verified."""

    def __init__(self, verified: int) -> None:
        self._most = verified - 1

    def propose(self, wanted: Mapping[Sequence, int]) -> list[Draft]:
        counts = {request: min(most, self._most) for request, most in wanted.items()}
        return [Draft(range(r.tokens[-1] + 1, r.tokens[-1] + 1 + count), [1.0] * count) for r, count in counts.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--expert-cache")
    parser.add_argument("--pcie-frac")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=256, help="about how many a run decodes")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    verify_sizes = range(1, MAX_VERIFY_ROWS + 1)
    stretch = args.prompt + args.tokens + 1
    if FIRST + (args.rounds + 1) * len(verify_sizes) * stretch > LAST:
        parser.error("the walk is too short for so many runs of this length")

    runs: dict[int, list[dict]] = {verified: [] for verified in verify_sizes}
    options = {"device": args.device, "expert_cache": args.expert_cache, "pcie_frac": args.pcie_frac}
    with LLM(args.model, spec="lookup", ctx=max(4096, stretch), temperature=0, **options) as llm:
        for turn, verified in enumerate(interleaved(verify_sizes, args.rounds + 1)):
            llm.engine.speculator.drafters = [WalkDrafter(verified)]
            start = FIRST + turn * stretch + args.prompt
            count = 1 + args.tokens // verified * verified
            result = llm.generate(range(start - args.prompt, start), max_tokens=count)
            if result.tokens != list(range(start, start + count)) or result.stats["tokens_per_round"] != verified:
                sys.exit(f"With batches of {verified} the reply left the walk, or did not fill them.")
            if turn >= len(verify_sizes):  # the first repetition warms up
                runs[verified].append(result.stats)

    terms = list(runs[1][0]["terms_ms"])
    rows = []
    for verified, replies in runs.items():
        times = [stats["round_ms"] for stats in replies]
        hits = [stats["hit_rate"] for stats in replies]
        cells = [spread(times, 2), ratios(times, [stats["round_ms"] for stats in runs[1]])]
        cells += [spread([stats["decode_tok_s"] for stats in replies]), "-" if None in hits else spread(hits, 2)]
        cells += [f"{statistics.median(stats['terms_ms'].get(term, 0) for stats in replies):.2f}" for term in terms]
        rows.append([str(verified), *cells])
    print_table(["rows", "ms a step", "in batches of 1", "tok/s", "hit rate", *terms], rows)
    print(f"\nMedians and ranges of {args.rounds} repetitions; the terms are in ms a step.")


if __name__ == "__main__":
    main()
