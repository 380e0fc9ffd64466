#!/usr/bin/env python3
"""Compare one 4-bit product with ONNX Runtime's MatMulNBits, both with int8 activations and blocks of 32.

Eight tokens go through the two widest matrices of an 8B Llama. Each engine runs alone in a new process, on the same
weights. It needs `pip install onnx onnxruntime`.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from hotset.backends.base import Capacity
from hotset.backends.cpu import CpuBackend
from hotset.host.placement import place_threads
from hotset.plan.ops import Buffer, Plan, Project
from hotset.plan.window import Window, greedy_draws
from hotset.weights.formats import FORMATS
from hotset.weights.tensor import Tensor
from report import interleaved, print_table, ratios, spread

TOKENS, COLUMNS, HEIGHTS = 8, 4096, (6144, 14336)
Product = Callable[[np.ndarray], np.ndarray]


def hotset_product(codes: np.ndarray, scales: np.ndarray, threads: int) -> Product:
    """`codes` is [rows, blocks, 32] of 0 to 15, and `scales` [rows, blocks, 1] of float16."""
    x, y = Buffer("x", COLUMNS), Buffer("y", len(codes))
    with tempfile.TemporaryDirectory() as folder:
        weight = Tensor("weight", (len(codes), COLUMNS), FORMATS["Q4_0"], Path(folder) / "weight", 0)
        np.dstack([scales.view(np.uint8), codes[..., :16] | codes[..., 16:] << 4]).tofile(weight.path)
        backend = CpuBackend(Plan((Project(x, y, (weight,)),)), Capacity(TOKENS, 1, 1), place_threads(threads - 1))
    backend.claim_thread()
    rows, none = np.zeros(TOKENS, np.int32), np.zeros(0, np.int32)
    window = Window(rows, rows, rows, none, none, draws=greedy_draws(0))

    def product(values: np.ndarray) -> np.ndarray:
        backend.write(x, values)
        backend.run(window)
        return backend.read(y, TOKENS)

    return product


def onnx_product(codes: np.ndarray, scales: np.ndarray, threads: int) -> Product:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    shape = {"K": COLUMNS, "N": len(codes), "bits": 4, "block_size": 32}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", accuracy_level=4, **shape)
    weights = {"w": codes[..., ::2] | codes[..., 1::2] << 4, "s": scales.astype(np.float32).ravel()}
    graph = helper.make_graph(
        [node],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [TOKENS, COLUMNS])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [TOKENS, len(codes)])],
        [numpy_helper.from_array(values, name) for name, values in weights.items()],
    )
    sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    model = helper.make_model(graph, opset_imports=sets, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda values: session.run(None, {"x": values})[0]


ENGINES = {"hotset": hotset_product, "ONNX Runtime": onnx_product}


def milliseconds(engine: str, height: int, threads: int) -> float:
    random = np.random.default_rng(0)
    codes = random.integers(0, 16, (height, COLUMNS // 32, 32), np.uint8)
    scales = random.uniform(0.01, 0.02, (height, COLUMNS // 32, 1)).astype(np.float16)
    x = random.standard_normal((TOKENS, COLUMNS), np.float32)
    expected = x @ ((codes[-64:] - np.float32(8)) * scales[-64:]).reshape(64, COLUMNS).T
    product, times = ENGINES[engine](codes, scales, threads), []
    for _ in range(150):
        start = time.perf_counter()
        y = product(x)
        times.append(time.perf_counter() - start)
    if np.linalg.norm(y[:, -64:] - expected) > 0.02 * np.linalg.norm(expected):
        sys.exit(f"{engine}'s product is wrong")
    return 1e3 * statistics.median(times[50:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", nargs="+", type=int, default=[1 + len(place_threads().workers)])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    table = []
    for height in HEIGHTS:
        for threads in args.threads:
            times: dict[str, list[float]] = {engine: [] for engine in args.engines}
            for engine in interleaved(args.engines, args.rounds):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    times[engine].append(process.submit(milliseconds, engine, height, threads).result())
            ratio = ratios(times["ONNX Runtime"], times["hotset"]) if len(times) == 2 else ""
            table.append([str(height), str(threads), *(spread(each, 2) for each in times.values()), ratio])
    print_table(["rows", "threads", *(f"{engine} ms" for engine in args.engines), "hotset's speed over theirs"], table)
    print(f"\nMedians and ranges of {args.rounds} rounds.")


if __name__ == "__main__":
    main()
