#!/usr/bin/env python3
"""Check what only a real GPU can show, on the walk model (walk_model.py) or on released weights.

    gpu_checks.py MODEL CHECK... [--cache 3888] [--vram 8G]

guesses        no guesses, real ones, wrong ones that turn themselves down, and wrong ones in every step
deterministic  without and with --deterministic
stages         one stage, and two on the same GPU with half the cache each
pinned         all experts pinned, and 1 GB
sends          how often a prompt of 30,000 tokens sends each absent expert
bits           the logits' bits under --deterministic, with each kind of guess and on two stages

The first four time their arms, which take turns at the same tokens. Their models stay open, so RAM must hold up to five
copies of the experts. `bits` proves little on the walk model, whose experts barely reach the logits. The status is 1 if
they differ, or after a fifth send.
"""

import argparse
import hashlib
import sys
import tomllib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from hotset import LLM
from hotset.backends.cuda import driver
from hotset.backends.gpu.offload import Offloaded
from hotset.engine.requests import output
from hotset.weights.gguf import ModelFile
from report import close_ratios, interleaved, print_table, spread
from smaller_gpu import limit_pinned
from walk_model import FIRST

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.guesses import guess_always, guess_never, guess_wrongly
from support.scripted import Call

MOST_SENDS = 4
TIMED = {  # by check: each arm, and the one that it is compared with
    "guesses": {"none": "none", "default": "none", "wrong": "none", "always wrong": "none"},
    "deterministic": {"deterministic": "default"},
    "stages": {"two stages": "default"},
    "pinned": {"1 GB pinned": "default"},
}

Steering = Callable[[pytest.MonkeyPatch], None]


class Arm(NamedTuple):
    """Arms that differ only in `running` take turns on one open model."""

    options: tuple[tuple[str, Any], ...] = ()
    built: tuple[Steering, ...] = ()  # into the model's memory or its CUDA graphs
    running: tuple[Steering, ...] = ()


def pin_a_gigabyte(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(driver, "_call", driver._call)  # so that the limit is undone
    limit_pinned(1 << 30)


def all_arms(args: argparse.Namespace) -> dict[str, Arm]:
    return {
        "default": Arm(),
        "none": Arm(built=(guess_wrongly,), running=(guess_never,)),
        "wrong": Arm(built=(guess_wrongly,)),
        "always wrong": Arm(built=(guess_wrongly,), running=(guess_always,)),
        "deterministic": Arm((("deterministic", True),)),
        "two stages": Arm((("device", "cuda:0,0"), ("expert_cache", args.cache << 19))),
        "1 GB pinned": Arm(built=(pin_a_gigabyte,)),
    }


@contextmanager
def steered(arm: Arm) -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patch:
        for steer in (*arm.built, *arm.running):
            steer(patch)
        yield patch


def open_model(arm: Arm, args: argparse.Namespace, **more: Any) -> LLM:
    options = {"device": "cuda:0", "spec": "off", "warm_start": "off", "prefix_cache": 0, "temperature": 0}
    options |= {"vram": args.vram} if args.vram else {"expert_cache": args.cache << 20}
    options |= {"ctx": args.prompt + args.tokens + 32, "parallel": 1}
    return LLM(args.model, **options | dict(arm.options) | more)


def prompt_of(llm: LLM, args: argparse.Namespace, index: int, length: int) -> list[int]:
    """A stretch of the walk, or of a list of questions. No two start alike."""
    if ModelFile.open(args.model).metadata.get("general.name") == "walk":
        return list(range(FIRST + 1000 * index, FIRST + 1000 * index + length))
    kinds = tomllib.loads(Path(__file__).with_name("routing_prompts.toml").read_text("utf-8"))["check"]
    tokens = llm.tokenizer.encode("\n".join(question for kind in kinds.values() for question in kind))
    return [tokens[(index + position) % len(tokens)] for position in range(length)]


def warm_up(llm: LLM, args: argparse.Namespace) -> None:
    """Has the CUDA graphs captured and the rates measured."""
    llm.generate(prompt_of(llm, args, 0, args.prompt), max_tokens=min(args.tokens, 40), ignore_eos=True)


def compare_bits(args: argparse.Namespace) -> bool:
    arms = all_arms(args)
    rows = []
    for name in ("none", "default", "always wrong", "two stages"):
        arm = arms[name]._replace(running=(guess_always, *arms[name].running))
        with steered(arm) as patch, open_model(arm, args, deterministic=True) as llm:
            patch.setattr(output, "find_logprobs", lambda logits, token, count: hashlib.sha256(logits).digest())
            warm_up(llm, args)
            call = Call(llm, prompt_of(llm, args, 1, args.prompt), max_tokens=args.tokens, ignore_eos=True, logprobs=1)
            stats = call.result().stats
        digest = hashlib.sha256(b"".join(call.logprobs)).hexdigest()[:16]
        rows.append(
            [name, str(len(call.logprobs)), digest, str(stats["guesses"] or 0), str(stats["guesses_used"] or 0)]
        )
    print_table(["under --deterministic", "tokens", "digest of their logits", "guesses", "used"], rows)
    return len({row[2] for row in rows}) == 1


def compare_speeds(against: dict[str, str], args: argparse.Namespace) -> None:
    arms = {name: arm for name, arm in all_arms(args).items() if name in {*against, *against.values()}}
    runs: dict[str, list[dict[str, Any]]] = defaultdict(list)
    models: dict[object, LLM] = {}
    openings = count(1)  # a first token of its own keeps each prompt out of the prefix cache
    with ExitStack() as stack:
        for name in interleaved(list(arms), args.rounds):
            arm = arms[name]
            with steered(arm):
                if (key := (arm.options, arm.built)) not in models:
                    models[key] = stack.enter_context(open_model(arm, args))
                llm = models[key]
                if not runs[name]:
                    warm_up(llm, args)
                prompt = [next(openings), *prompt_of(llm, args, 1 + len(runs[name]), args.prompt - 1)]
                runs[name].append(llm.generate(prompt, max_tokens=args.tokens, ignore_eos=True).stats)

    def cells(name: str, key: str) -> list[str]:
        own, other = ([stats[key] for stats in runs[arm]] for arm in (name, against[name]))
        return [spread(own), close_ratios(own, other)]

    rows = [[name, against[name], *cells(name, "decode_tok_s"), *cells(name, "prefill_tok_s")] for name in against]
    print_table(["arm", "against", "decode tok/s", "ratio (95% interval)", "prefill tok/s", "ratio"], rows)


def count_sends(args: argparse.Namespace) -> bool:
    sends: Counter[tuple[int, int]] = Counter()
    send = Offloaded.send

    def counting(self: Offloaded, layer: int, experts: list[int], targets: list[int]) -> None:
        sends.update((layer, expert) for expert in experts)
        send(self, layer, experts, targets)

    arm = Arm(built=(lambda patch: patch.setattr(Offloaded, "send", counting),))
    with steered(arm), open_model(arm, args, ctx=args.long + 32) as llm:
        seconds = llm.generate(prompt_of(llm, args, 0, args.long), max_tokens=1).stats["first_token_ms"] / 1000
        chunks = llm.engine.counters().prefill.steps
    most = max(sends.values(), default=0)
    print(f"\n{args.long:,} tokens took {chunks} chunks and {seconds:.1f} s. No expert was sent over {most} times.")
    return most <= MOST_SENDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=Path)
    add("checks", nargs="+", choices=[*TIMED, "sends", "bits"], metavar="CHECK")
    add("--cache", type=int, default=3888, metavar="MIB", help="VRAM for experts")
    add("--vram", metavar="SIZE", help="give hotset this much of the GPU in all, instead of --cache")
    add("--prompt", type=int, default=2048)
    add("--tokens", type=int, default=256)
    add("--long", type=int, default=30_000, help="the prompt's tokens for `sends`")
    add("--rounds", type=int, default=10)
    args = parser.parse_args()
    if args.vram and {"stages", "bits"} & {*args.checks}:
        parser.error("`stages` and `bits` divide --cache, so they take no --vram")
    if against := {name: other for check in args.checks for name, other in TIMED.get(check, {}).items()}:
        compare_speeds(against, args)
    passed = True
    if "sends" in args.checks:
        passed &= count_sends(args)
    if "bits" in args.checks:
        passed &= compare_bits(args)
    sys.exit(0 if passed else "A check failed.")


if __name__ == "__main__":
    main()
