#!/usr/bin/env python3
"""How far a GPU's Experts op is from the reference, wherever each expert is computed.

The walk model's text stays right even if experts are skipped, so timings need this check beside them. Inputs and
routing are the reference's own for the model, which should have few layers. Fails if any row is off by more than 2%.
"""

import argparse
import sys
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from hotset.backends.base import Backend, Capacity
from hotset.backends.cuda.driver import Driver
from hotset.backends.cuda.gpus import choose_gpu
from hotset.backends.cuda.lowering.kernels import CudaKernels
from hotset.backends.gpu.backend import GpuBackend
from hotset.backends.gpu.layout import plan_gpu
from hotset.backends.reference.backend import ReferenceBackend
from hotset.host.placement import place_threads
from hotset.models import load_model
from hotset.plan.batch import Batch, greedy_params
from hotset.plan.ops import Buffer, Experts, Plan
from hotset.weights.gguf import ModelFile
from report import print_table

ROWS = 256
DECODED = 64
LIMIT = 0.02
Values = dict[Buffer, np.ndarray]

# The share of the experts on the GPU, and --pcie-frac.
SETTINGS = {"as timed": (0.25, None), "all hit": (1, None), "misses pulled": (0, 1.0), "misses pooled": (0, 0.0)}


def batch(rows: int) -> Batch:
    index = np.arange(rows, dtype=np.int32)
    return Batch(1000 + index, index, 0 * index, index[: ROWS // 32], index[:0], greedy_params(0))


def experts_alone(plan: Plan) -> tuple[Plan, Values]:
    """Returns the Experts ops on buffers of their own, and what the whole model would feed them."""
    alone: list[Experts] = []
    inputs: Values = {}
    for op in plan.expert_layers:
        before = ReferenceBackend(Plan(plan.ops[: plan.ops.index(op)]), Capacity(ROWS, 1, ROWS // 32))
        before.run(batch(ROWS))
        shared = {role: getattr(op, role) for role in ("source", "ids", "weights", "target")}
        own = {role: replace(buffer, name=f"{role} {op.layer}") for role, buffer in shared.items()}
        inputs |= {own[role]: before.read(buffer, ROWS) for role, buffer in shared.items()}
        inputs[own["target"]] *= 0
        alone.append(replace(op, **own))
    return Plan(tuple(alone)), inputs


def outputs(
    backend: Backend, plan: Plan, inputs: Values, rows: int, batch_rows: int
) -> tuple[np.ndarray, Counter[str]]:
    """Returns the outputs as [rows, layers, hidden], from batches of `batch_rows` rows, and their counters."""
    results = []
    counters = Counter[str]()
    for start in range(0, rows, batch_rows):
        for buffer, values in inputs.items():
            backend.write(buffer, values[start : start + batch_rows])
        counters.update(backend.run(batch(batch_rows)).counters)
        results.append(np.stack([backend.read(op.target, batch_rows) for op in plan.expert_layers], axis=1))
    return np.concatenate(results), counters


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="from `walk_model.py --layers 2`, or granite_slice.py")
    plan, inputs = experts_alone(load_model(ModelFile.open(parser.parse_args().model)).plan)
    wanted, _ = outputs(ReferenceBackend(plan, Capacity(ROWS, 1, 1)), plan, inputs, ROWS, ROWS)
    gpu = choose_gpu()
    table = []
    worst = []
    for name, (cached, pcie_frac) in SETTINGS.items():
        budget = None if cached == 1 else int(cached * plan.expert_bytes)
        layout = plan_gpu(plan, gpu, model_context=ROWS, expert_cache=budget)
        placement = place_threads(None, "auto")
        backend = GpuBackend(plan, layout, placement, device=Driver(gpu), kernels=CudaKernels(), pcie_frac=pcie_frac)
        with closing(backend):
            for rows, batch_rows in ((DECODED, 1), (DECODED, 8), (ROWS, ROWS)):
                got, counters = outputs(backend, plan, inputs, rows, batch_rows)
                errors = np.linalg.norm(got - wanted[:rows], axis=2) / np.linalg.norm(wanted[:rows], axis=2)
                moved = [f"{counters[key] / 2**20:.0f}" for key in ("link_bytes", "pool_bytes")]
                hits = f"{counters['expert_hits']:.0f}"
                table.append([name, str(batch_rows), hits, *moved, f"{errors.mean():.2%}", f"{errors.max():.2%}"])
                worst.append(errors.max())
    print_table(["experts", "rows a batch", "hits", "PCIe MiB", "pool MiB", "mean error", "worst row"], table)
    sys.exit(None if np.max(worst) <= LIMIT else f"A row is off by {np.max(worst):.2%}.")


if __name__ == "__main__":
    main()
