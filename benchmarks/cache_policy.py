#!/usr/bin/env python3
"""Compare cache policies on Granite's real routing, for prose, code and chat.

Traces that are not yet in --traces are recorded first. The default policy was chosen on the `choose` set, and the
`check` set took no part in that.
"""

import argparse
import tomllib
from pathlib import Path

import numpy as np

from hotset import LLM
from hotset.experts.replay import POLICIES, SHARES, hit_rates
from hotset.experts.trace import read_trace
from peer import GRANITE, HERE, STORE
from report import print_table


def record(path: Path, model: str, prompts: list[str], tokens: int) -> None:
    partial = path.with_suffix(".partial")
    with LLM(model, device="cpu", ctx=1024, spec="off", trace_routing=partial, max_tokens=tokens, seed=0) as llm:
        for prompt in prompts:
            llm.chat([{"role": "user", "content": prompt}])
    partial.rename(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--traces", type=Path, default=STORE / "traces")
    parser.add_argument("--set", choices=["choose", "check"], default="check")
    parser.add_argument("--tokens", type=int, default=200, help="the longest reply")
    args = parser.parse_args()
    args.traces.mkdir(parents=True, exist_ok=True)
    rows, rates = [], []
    for kind, prompts in tomllib.loads((HERE / "routing_prompts.toml").read_text())[args.set].items():
        path = args.traces / f"{args.set}-{kind}.jsonl"
        if not path.exists():
            record(path, args.model, prompts, args.tokens)
        trace = read_trace(path)
        rates.append([hit_rates(trace, policy) for policy in POLICIES])
        rows += [[kind, policy, *line] for policy, line in zip(POLICIES, rates[-1], strict=True)]
    rows += [["mean", policy, *line] for policy, line in zip(POLICIES, np.mean(rates, axis=0), strict=True)]
    head = ["trace", "policy", *(f"{share:.1%}" for share in SHARES), "mean"]
    print_table(head, [[kind, policy, *(f"{r:.1%}" for r in (*line, np.mean(line)))] for kind, policy, *line in rows])


if __name__ == "__main__":
    main()
