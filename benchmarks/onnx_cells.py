#!/usr/bin/env python3
"""Time single matrix products against ONNX Runtime: each runtime alone in a process, and both in one.

Paired, the two take turns call by call, so each runs while the other's pool still spins. The tax is a runtime's paired
time over its solo time. Both get the same weights, and each answer is checked against float64. ONNX Runtime's 4-bit
product is timed with float32 activations, its default, and with int8, which is what hotset uses.

Needs the `benchmarks` extra.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hotset.backends.base import Capacity
from hotset.backends.cpu import CpuBackend
from hotset.host.placement import place_threads
from hotset.plan.batch import Batch, greedy_params
from hotset.plan.ops import Buffer, Linear, Plan
from hotset.weights.formats import FORMATS
from hotset.weights.tensor import Tensor
from report import interleaved, print_table, ratios, spread

K = 4096
BLOCK = 32
CHECKED_ROWS = 64
ACCURACY_LEVELS = {"ORT float32": 0, "ORT int8": 4}
Product = Callable[[], np.ndarray]


class Cell(NamedTuple):
    format: str
    tokens: int
    outputs: int

    @property
    def rivals(self) -> list[str]:
        return list(ACCURACY_LEVELS) if self.format == "Q4_0" else ["ORT float32"]


CELLS = Cell("Q4_0", 8, 6144), Cell("Q4_0", 8, 14336), Cell("F32", 128, 4096)


def make_values(cell: Cell) -> tuple[np.ndarray, np.ndarray]:
    """Returns the activations, and the weights as a GGUF file stores them: uint8 [outputs, bytes a row]."""
    random = np.random.default_rng(0)
    x = random.standard_normal((cell.tokens, K), np.float32)
    if cell.format == "F32":
        return x, (random.random((cell.outputs, K), np.float32) - 0.5).view(np.uint8)
    blocks = random.integers(0, 256, (cell.outputs, K // BLOCK, 2 + BLOCK // 2), np.uint8)
    blocks[..., :2] = random.uniform(0.005, 0.02, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    return x, blocks.reshape(cell.outputs, -1)


@contextmanager
def open_hotset(cell: Cell, x: np.ndarray, stored: np.ndarray, threads: int) -> Iterator[Product]:
    source = Buffer("x", K)
    target = Buffer("y", cell.outputs)
    rows = np.arange(cell.tokens, dtype=np.int32)
    batch = Batch(0 * rows, rows, 0 * rows, rows, rows[:0], greedy_params(0))
    with tempfile.NamedTemporaryFile() as file:
        stored.tofile(file.name)
        plan = Plan(
            (Linear(source, target, (Tensor("w", (cell.outputs, K), FORMATS[cell.format], Path(file.name), 0),)),)
        )
        with closing(CpuBackend(plan, Capacity(cell.tokens, 1, 1), place_threads(threads - 1))) as backend:
            backend.claim_thread()

            def product() -> np.ndarray:
                backend.write(source, x)
                backend.run(batch)
                return backend.read(target, cell.tokens)

            yield product


def open_onnx(cell: Cell, x: np.ndarray, stored: np.ndarray, threads: int, accuracy_level: int) -> Product:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    if cell.format == "F32":
        node = helper.make_node("MatMul", ["x", "w"], ["y"])
        weights = {"w": stored.view(np.float32).T}
    else:
        # A Q4_0 byte holds values i and i + 16 of its block; here neighbours share one. Both take 8 from each.
        blocks = stored.reshape(cell.outputs, K // BLOCK, -1)
        codes = np.concatenate([blocks[..., 2:] & 15, blocks[..., 2:] >> 4], axis=-1)
        scales = blocks[..., :2].copy().view(np.float16).astype(np.float32).ravel()
        weights = {"w": codes[..., ::2] | codes[..., 1::2] << 4, "scales": scales}
        shape = {"K": K, "N": cell.outputs, "bits": 4, "block_size": BLOCK, "accuracy_level": accuracy_level}
        node = helper.make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **shape)
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [cell.tokens, width])]
        for name, width in (("x", K), ("y", cell.outputs))
    )
    graph = helper.make_graph([node], "cell", *ends, [numpy_helper.from_array(v, name) for name, v in weights.items()])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})[0]


def time_cell(cell: Cell, runtimes: tuple[str, ...], threads: int, seconds: float) -> dict[str, float]:
    """Returns each runtime's median milliseconds a call."""
    x, stored = make_values(cell)
    wanted = np.einsum("tk,nk->tn", x.astype(float), FORMATS[cell.format].dequantise(stored[:CHECKED_ROWS]))
    with ExitStack() as stack:
        products = {
            name: open_onnx(cell, x, stored, threads, ACCURACY_LEVELS[name]) for name in runtimes if name != "hotset"
        }
        if "hotset" in runtimes:  # last, since it pins this thread, and new threads would inherit that
            products["hotset"] = stack.enter_context(open_hotset(cell, x, stored, threads))
        for name, product in products.items():
            if not np.linalg.norm(product()[:, :CHECKED_ROWS] - wanted) < 0.02 * np.linalg.norm(wanted):
                raise RuntimeError(f"{name} got {cell} wrong")
        times = defaultdict(list)
        began = time.perf_counter()
        while time.perf_counter() - began < seconds or len(times[runtimes[0]]) < 5:
            for name, product in products.items():
                start = time.perf_counter()
                product()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(ms) for name, ms in times.items()}


def time_cells(runtimes: tuple[str, ...], threads: int, seconds: float) -> dict[Cell, dict[str, float]]:
    cells = [cell for cell in CELLS if set(runtimes) <= {"hotset", *cell.rivals}]
    return {cell: time_cell(cell, runtimes, threads, seconds) for cell in cells}


def main() -> None:
    cores = len(place_threads(affinity="all").workers) + 1
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    doublings = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    parser.add_argument("--threads", nargs="+", type=int, default=doublings)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="of calls, for each cell in each process")
    args = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the processes below, where it would be a third pool

    groups = [("hotset",), *((name,) for name in ACCURACY_LEVELS), *(("hotset", name) for name in ACCURACY_LEVELS)]
    rows = []
    for threads in args.threads:
        ms = defaultdict(list)
        for runtimes in interleaved(groups, args.rounds):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                for cell, medians in process.submit(time_cells, runtimes, threads, args.seconds).result().items():
                    for name, median in medians.items():
                        ms[cell, runtimes, name].append(median)
        for cell in CELLS:
            for rival in cell.rivals:
                ours, theirs = (ms[cell, (name,), name] for name in ("hotset", rival))
                ours_paired, theirs_paired = (ms[cell, ("hotset", rival), name] for name in ("hotset", rival))
                shape = f"{cell.format} {cell.tokens} x {K} x {cell.outputs}"
                speedups = ratios(theirs, ours), ratios(theirs_paired, ours_paired)
                taxes = ratios(ours_paired, ours), ratios(theirs_paired, theirs)
                rows.append([shape, str(threads), rival, spread(ours, 2), spread(theirs, 2), *speedups, *taxes])
    head = ["cell", "threads", "rival", "hotset solo, ms", "rival solo, ms", "speed-up solo", "speed-up paired"]
    print_table([*head, "tax on hotset", "tax on the rival"], rows)


if __name__ == "__main__":
    main()
