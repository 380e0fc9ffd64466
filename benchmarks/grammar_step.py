"""Times a decode step under a grammar, against another installation of hotset, in interleaved pairs.

    python benchmarks/grammar_step.py --against OTHER/.venv/bin/python

Each side runs this file as a worker, through the public API alone and with no drafts, so that an event is a step.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

LIMIT = 1.10
TOKENS = 48

KEYS = [
    f"{owner}_{field}"
    for owner in ("buyer", "seller", "agent", "bank")
    for field in ("name", "city", "street", "phone", "note", "code", "date", "role", "title", "firm")
]
FORM = {"type": "object", "properties": {key: {"type": "string"} for key in KEYS}, "required": KEYS}
FILE = {"path": {"type": "string"}, "text": {"type": "string"}, "line": {"type": "integer", "minimum": 1}}
TOOLS = [
    {"name": f"{verb}_file", "parameters": {"type": "object", "properties": FILE, "required": ["path", "text"]}}
    for verb in ("write", "append", "search", "patch")
]
BEGUN = '{"name": "Lyon", "country": "France", "region'  # so that both sides write a long object
CASES = {
    "JSON mode": ("Describe Lyon as a JSON object with ten keys.", {"schema": {"type": "object"}, "prefill": True}),
    "40 keys": ("Make up the parties to a house sale, as JSON.", {"schema": FORM}),
    "tools": ("Write a long poem about rain to poem.txt.", {"tools": TOOLS, "tool_choice": "required"}),
}


def work(arguments):
    """Answers each case's name on standard input with its mean seconds a step."""
    from hotset import LLM

    options = (
        {} if arguments.pool_workers is None else {"pool_workers": arguments.pool_workers, "pool_affinity": "none"}
    )
    with LLM(arguments.model, ctx=2048, spec="off", **options) as llm:
        for line in sys.stdin:
            prompt, request = CASES[line.strip()]
            messages = [{"role": "user", "content": prompt}]
            messages += [{"role": "assistant", "content": BEGUN}] if request.get("prefill") else []
            events = llm.stream(messages, temperature=0, max_tokens=TOKENS, **request)
            times = [time.perf_counter() for event in events if event.tokens]
            if len(times) < TOKENS // 2:
                sys.exit(f"The reply for {line.strip()} has only {len(times)} tokens, which are too few to time.")
            print(json.dumps((times[-1] - times[0]) / (len(times) - 1)), flush=True)


def step_seconds(worker, case):
    print(case, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or sys.exit(1))  # the worker has said why


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", metavar="PYTHON", default=sys.executable, help="that of the other installation")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--pool-workers", type=int)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments)
    worst = 0.0
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        other, this = (
            stack.enter_context(subprocess.Popen([python, __file__, "--worker", *sys.argv[1:]], **pipes))
            for python in (arguments.against, sys.executable)
        )
        for case in CASES:
            seconds = {other: [], this: []}
            for pair in range(arguments.pairs + 1):  # the first reads the prompt and compiles the grammar
                for worker in (other, this) if pair % 2 else (this, other):
                    seconds[worker].append(step_seconds(worker, case))
            before, after = seconds[other][1:], seconds[this][1:]
            ratios = [ours / theirs for ours, theirs in zip(after, before, strict=True)]
            worst = max(worst, statistics.median(ratios))
            print(
                f"{case:10} other {statistics.median(before) * 1e3:6.2f} ms, "
                f"this {statistics.median(after) * 1e3:6.2f} ms, "
                f"ratio {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
            )
    return worst > LIMIT


if __name__ == "__main__":
    sys.exit(main())
