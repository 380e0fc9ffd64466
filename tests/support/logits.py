"""Running a whole GGUF on a backend, with no engine."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from hotset.backends.base import Capacity
from hotset.backends.cpu import CpuBackend
from hotset.backends.reference.backend import ReferenceBackend
from hotset.host.placement import place_threads
from hotset.models import load_model
from hotset.plan.batch import RUN, Batch, greedy_params
from hotset.plan.ops import PAGE_TOKENS, CacheKind
from hotset.weights.gguf import ModelFile


def cpu_backend(plan, capacity):
    return CpuBackend(plan, capacity, place_threads(0, "none"))


def capacity_for(plan, tokens, rows, states=2):
    """The capacity that one sequence of so many tokens needs."""
    pages = -(-tokens // PAGE_TOKENS)
    sliding_pages = pages if plan.sliding_window else 0
    states = states if plan.bytes_of(CacheKind.STATE) else 0
    return Capacity(rows=rows, outputs=rows, pages=pages, sliding_pages=sliding_pages, states=states)


def sequence_batch(plan, tokens, start, stop, *, source=-1, replay=0, target=0, tentative=0, spare=0):
    """Those positions of a lone sequence, all with outputs. Its page n is n, and there are `spare` positions more."""
    rows = np.arange(stop - start, dtype=np.int32)
    pages = np.arange(-(-(stop + spare) // PAGE_TOKENS), dtype=np.int32)
    more = {"sources": rows}
    if plan.sliding_window:
        more["sliding_pages"] = np.where(pages < (start + 1 - plan.sliding_window) // PAGE_TOKENS, -1, pages)
    if plan.bytes_of(CacheKind.STATE):
        more["runs"] = np.array([(len(rows), source, replay, target, tentative)], RUN)
    if plan.ngrams:
        more["ngrams"] = plan.ngrams.gather(tokens, start, stop)
    ids = np.array(tokens[start:stop], np.int32)
    return Batch(ids, start + rows, np.zeros_like(rows), pages, rows, greedy_params(len(rows)), **more)


def sequence_batches(plan, tokens, chunk):
    """A whole sequence, `chunk` rows at a time, with its state in state pages 0 and 1 by turns."""
    for step, start in enumerate(range(0, len(tokens), chunk)):
        source = 1 - step % 2 if step else -1
        yield sequence_batch(plan, tokens, start, min(start + chunk, len(tokens)), source=source, target=step % 2)


def file_logits(path, tokens, *, chunk=None, backend=ReferenceBackend, **options):
    """Computes [tokens, vocabulary], in batches of `chunk` rows or else in one. `options` are load_model's."""
    plan = load_model(ModelFile.open(path), **options).plan
    chunk = chunk or len(tokens)
    logits = []
    with closing(backend(plan, capacity_for(plan, len(tokens), chunk))) as runner:
        for batch in sequence_batches(plan, tokens, chunk):
            runner.run(batch)
            logits.append(runner.read(plan.sample.logits, len(batch)))
    return np.concatenate(logits)


def draft_logits(path, tokens, *, chunk=None, backend=ReferenceBackend, mtp=True):
    """Computes [tokens - 1, vocabulary] with the MTP layer. Row p has seen tokens up to p + 1."""
    plan = load_model(ModelFile.open(path), mtp=mtp).plan
    chunk = chunk or len(tokens)
    logits = []
    with closing(backend(plan, capacity_for(plan, len(tokens), chunk))) as runner:
        for batch in sequence_batches(plan, tokens[:-1], chunk):
            runner.run(batch)
            runner.draft(replace(batch, tokens=np.array(tokens, np.int32)[batch.positions + 1]), 1)
            logits.append(runner.read(plan.draft_sample.logits, len(batch)))
    return np.concatenate(logits)


def row_errors(found, expected):
    """Each row's distance from the expected one, over that one's length."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
