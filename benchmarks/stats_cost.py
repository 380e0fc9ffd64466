#!/usr/bin/env python3
"""What collecting the engine's stats costs a step of decoding.

It is far too small to see in tokens a second, so each piece of bookkeeping is timed where it runs, with caches as cold
as a step leaves them. The timer's own cost is left in, and each of native code's readings of the clock is charged as a
call from Python, so the result is an upper bound.
"""

import argparse
from collections.abc import Callable
from contextlib import closing
from time import perf_counter
from timeit import timeit

from hotset.backends.gpu.meter import Meter
from hotset.engine.stats import Stopwatch, Tally
from hotset.measure.session import Session
from hotset.measure.workload import Workload
from report import print_table, spread

BOOKKEEPING = {
    Stopwatch: ("__init__", "lap", "take"),
    Tally: ("add", "add_drafts"),
    Meter: ("__init__", "lap", "timed_elsewhere", "count"),
}


def timed(method: Callable[..., None], times: list[float]) -> Callable[..., None]:
    def wrapper(*arguments: object, **keywords: object) -> None:
        began = perf_counter()
        method(*arguments, **keywords)
        times.append(perf_counter() - began)

    return wrapper


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    times: list[float] = []
    for owner, names in BOOKKEEPING.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name), times))

    costs, step_times = [], []
    with closing(Session(args.model, {}, Workload(16, 128))) as session:
        # The CPU's runner reads the clock after each op; the doorbell reads it less often.
        native = (len(session.llm.model.plan.ops) + 2) * timeit(perf_counter, number=100_000) / 100_000
        session.warm_up()
        for number in range(1, args.runs + 1):
            times.clear()
            decode = session.run(number).decode
            costs.append(1e6 * (sum(times) / decode.steps + native))
            step_times.append(1e6 * decode.wall / decode.steps)
    shares = [100 * cost / whole for cost, whole in zip(costs, step_times, strict=True)]
    print_table(["step, us", "stats, us", "share, %"], [[spread(step_times, 0), spread(costs), spread(shares, 2)]])


if __name__ == "__main__":
    main()
