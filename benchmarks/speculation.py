#!/usr/bin/env python3
"""Time decoding with and without drafts on Granite, on the prompts in prompts.toml.

Each prompt is answered greedily by both engines in turn, and the two replies must be equal. A kind's speed-up is its
prompts' whole decoding time without drafts over that with them. The last column is the sum of the `--stats` terms over
the wall time, in the reply where they are furthest apart.
"""

import sys
import tomllib
from collections import defaultdict
from typing import Any

from hotset import LLM
from peer import HERE, add_granite_options, granite, make_parser
from report import interleaved, print_table, ratios, spread

PROMPTS = tomllib.loads((HERE / "prompts.toml").read_text())
Stats = dict[str, Any]


def answer_all(engines: dict[str, LLM], prompts: list[str], flipped: bool) -> dict[str, list[Stats]]:
    stats = defaultdict(list)
    replies = {}
    for name in interleaved(list(engines)[:: -1 if flipped else 1], len(prompts)):
        prompt = prompts[len(stats[name])]
        result = engines[name].chat([{"role": "user", "content": prompt}])
        if replies.setdefault(prompt, result.tokens) != result.tokens:
            sys.exit(f"Drafts changed the reply to: {prompt}")
        stats[name].append(result.stats)
    return stats


def speed(replies: list[Stats]) -> float:
    tokens = [stats["generated_tokens"] - 1 for stats in replies]
    return sum(tokens) / sum(count / stats["decode_tok_s"] for count, stats in zip(tokens, replies, strict=True))


def summarise(runs: list[dict[str, list[Stats]]]) -> list[str]:
    off = [speed(run["off"]) for run in runs]
    auto = [speed(run["auto"]) for run in runs]
    drafting = [stats for run in runs for stats in run["auto"]]
    plain = [stats for run in runs for stats in run["off"]]
    steps = sum(stats["rounds"] for stats in drafting)
    drafted = sum(stats["drafted_tokens"] for stats in drafting)
    kept = sum(stats["accepted_tokens"] for stats in drafting)
    covered = [sum(s["terms_ms"].values()) * s["decode_tok_s"] / s["tokens_per_round"] / 1e3 for s in drafting + plain]
    return [
        spread(off),
        spread(auto),
        ratios(auto, off),
        ratios(*([stats["decode_tok_s"] for stats in replies] for replies in (drafting, plain))),
        f"{1 + kept / steps:.2f}",
        f"{kept} of {drafted}",
        f"{max(covered, key=lambda share: abs(share - 1)):.1%}",
    ]


def main() -> None:
    parser = make_parser(__doc__)
    add_granite_options(parser, ["q4_k_m"])
    parser.add_argument("--kinds", nargs="+", choices=list(PROMPTS), default=list(PROMPTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=160, help="the longest reply")
    args = parser.parse_args()
    options = {"device": args.device, "deterministic": True, "ctx": 4096, "temperature": 0, "max_tokens": args.tokens}

    rows = []
    for name in args.formats:
        model = granite(args.peer, args.models, name)
        with LLM(model, spec="off", **options) as plain, LLM(model, spec="auto", **options) as drafting:
            engines = {"off": plain, "auto": drafting}
            for kind in args.kinds:
                runs = [answer_all(engines, PROMPTS[kind], flipped=bool(turn % 2)) for turn in range(args.rounds)]
                rows.append([name, kind, *summarise(runs)])
    head = ["off tok/s", "auto tok/s", "speed-up", "by reply", "tokens a step", "drafts kept", "terms"]
    print_table(["file", "kind", *head], rows)
    print(f"\nMedians and ranges of {args.rounds} repetitions.")


if __name__ == "__main__":
    main()
