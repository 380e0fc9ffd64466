"""Running a whole GGUF on a backend, with no engine."""

from contextlib import closing

import numpy as np

from hotset.backends.base import Capacity
from hotset.backends.cpu import CpuBackend
from hotset.backends.reference import ReferenceBackend
from hotset.host.placement import place_threads
from hotset.models import load_model
from hotset.plan.ops import PAGE_TOKENS
from hotset.plan.window import Window, greedy_draws
from hotset.weights.gguf import ModelFile


def cpu_backend(plan, capacity):
    return CpuBackend(plan, capacity, place_threads(0, "none"))


def file_logits(path, tokens, *, chunk=None, backend=ReferenceBackend):
    """[tokens, vocabulary], from windows of `chunk` rows or else from one."""
    plan = load_model(ModelFile.open(path)).plan
    chunk = chunk or len(tokens)
    pages = np.arange(-(-len(tokens) // PAGE_TOKENS), dtype=np.int32)
    logits = []
    with closing(backend(plan, Capacity(chunk, chunk, len(pages)))) as runner:
        for start in range(0, len(tokens), chunk):
            part = np.array(tokens[start : start + chunk], np.int32)
            rows = np.arange(len(part), dtype=np.int32)
            runner.run(Window(part, start + rows, np.zeros_like(rows), pages, rows, greedy_draws(len(rows))))
            logits.append(runner.read(plan.sample.logits, len(rows)))
    return np.concatenate(logits)


def row_errors(found, expected):
    """Each row's distance from the expected one, over that one's length."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
