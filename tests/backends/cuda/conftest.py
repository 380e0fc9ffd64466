from types import SimpleNamespace

import numpy as np
import pytest

from hotset.backends.base import Capacity
from hotset.backends.reference import ReferenceBackend
from hotset.models import load_model
from hotset.plan.ops import Plan, Route
from hotset.plan.window import Window, greedy_draws
from hotset.weights.gguf import ModelFile
from support.cards import CARDS, feed
from support.tiny import write_tiny


def _tokens_without_ties(plan, capacity):
    """Redraws tokens until each router's last choice leads the next expert by more than f16 can change."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 320, capacity.rows)
    routes = [
        (op, ReferenceBackend(Plan(plan.ops[: i + 1]), capacity))
        for i, op in enumerate(plan.ops)
        if isinstance(op, Route)
    ]
    rows = np.arange(capacity.rows, dtype=np.int32)
    while True:
        tied = np.zeros(len(tokens), bool)
        for op, backend in routes:
            backend.run(Window(tokens, rows, 0 * rows, rows, rows[:0], greedy_draws(0)))
            scores = -np.sort(-backend.read(op.normed, len(rows)) @ op.router.floats().T)
            tied |= scores[:, op.ids.width - 1] - scores[:, op.ids.width] < 0.01 * scores.std()
        if not tied.any():
            return tokens
        tokens[tied.argmax()] = rng.integers(0, 320)


@pytest.fixture(params=CARDS)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def make_case(tmp_path_factory):
    """A tiny model, 48 tokens, and the reference's logits for them."""

    def make(family="qwen3moe", **options):
        options = {"layers": 3, "experts": 16, "top_k": 4, "width": 64} | options
        path = write_tiny(tmp_path_factory.mktemp("cuda") / "tiny.gguf", family, **options)
        plan, capacity = load_model(ModelFile.open(path)).plan, Capacity(rows=48, outputs=48, pages=4)
        tokens = _tokens_without_ties(plan, capacity)
        logits, _ = feed(ReferenceBackend(plan, capacity), plan, tokens, [48])
        return SimpleNamespace(path=path, plan=plan, capacity=capacity, tokens=tokens, logits=logits)

    return make


@pytest.fixture(scope="session")
def case(make_case):
    return make_case()
