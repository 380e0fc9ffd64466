#!/usr/bin/env python3
"""Where a GPU's time goes, kernel by kernel, in a prefill chunk and in decoding. Needs PyTorch for its profiler.

From compute capability 9.0 on, a decoding kernel starts while the one before it runs, so their times overlap.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from torch.profiler import ProfilerActivity, profile

from hotset.backends.cuda.driver import Driver
from hotset.backends.cuda.gpus import choose_gpu
from hotset.backends.cuda.lowering.kernels import CudaKernels
from hotset.backends.gpu.backend import GpuBackend
from hotset.backends.gpu.layout import plan_gpu
from hotset.host.placement import place_threads
from hotset.models import load_model
from hotset.plan.batch import Batch, greedy_params
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.outcome import Outcome
from hotset.weights.gguf import ModelFile
from report import print_table

PROMPT = 2048  # tokens
TIMED = 128  # decode steps
PROFILED = 16


def report(title: str, step: Callable[[], Outcome], timed: int, profiled: int) -> None:
    """Prints a step's time and its kernels'. They are measured apart, since the profiler slows the host."""
    totals = Counter[str]()
    began = time.perf_counter()
    for _ in range(timed):
        outcome = step()
        totals.update({term: 1e3 * spent for term, spent in outcome.seconds.items()})
        totals.update(outcome.counters)
    step_ms = 1e3 * (time.perf_counter() - began) / timed
    print(f"\n{title}: {step_ms:.2f} ms.", ", ".join(f"{key} {value / timed:.4g}" for key, value in totals.items()))

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(profiled):
            step()
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    spans = defaultdict(list)
    before = ""
    for event in events:
        if event.device_type.name == "CUDA" and not event.name.startswith("Mem"):
            spans[event.name, before].append(event.time_range.elapsed_us())
            before = event.name
    rows = [
        [*names, f"{len(us) / profiled:.0f}", f"{np.median(us):.1f}", f"{sum(us) / profiled / 1e3:.3f}"]
        for names, us in spans.items()
    ]
    print_table(["kernel", "after", "launches", "median us", "ms a step"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from walk_model.py")
    parser.add_argument("--cache", type=int, metavar="MIB", help="VRAM for experts; by default all are on the GPU")
    parser.add_argument("--rows", type=int, nargs="+", default=[1], help="rows of the batches after the prompt")
    args = parser.parse_args()
    plan = load_model(ModelFile.open(args.model)).plan
    gpu = choose_gpu()
    layout = plan_gpu(plan, gpu, model_context=8192, expert_cache=args.cache and args.cache << 20)
    pages = np.arange(layout.capacity.pages, dtype=np.int32)
    position = 0

    backend = GpuBackend(plan, layout, place_threads(None, "auto"), device=Driver(gpu), kernels=CudaKernels())
    with closing(backend):
        backend.claim_thread()

        def step(rows: int, outputs: int, restart: bool = False) -> Outcome:
            nonlocal position
            index = np.arange(rows, dtype=np.int32)
            positions = index + (0 if restart else position)
            position = int(positions[-1]) + 1
            batch = Batch(1000 + positions, positions, 0 * index, pages, index[-outputs:], greedy_params(outputs))
            return backend.run(batch)

        step(PROMPT, outputs=1)
        report(f"{PROMPT} rows", lambda: step(PROMPT, outputs=1, restart=True), timed=2, profiled=1)
        for rows in args.rows:
            if rows > MAX_DECODE_ROWS:
                report(f"{rows} rows", partial(step, rows, outputs=1), timed=3, profiled=1)
                continue
            for _ in range(TIMED // 2):
                step(rows, rows)
            report(f"{rows} rows", partial(step, rows, rows), TIMED, PROFILED)


if __name__ == "__main__":
    main()
