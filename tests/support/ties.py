"""Tokens on which no choice is close, so that every row of a whole model can be held to one bound."""

import numpy as np

from hotset.backends.reference.backend import ReferenceBackend
from support.logits import capacity_for, sequence_batch


class _Leads(ReferenceBackend):
    """Notes by how many deviations each router's and indexer's last choice leads the next."""

    def _best(self, scores, count):
        for row in np.atleast_2d(scores):
            ranked = np.sort(row)[::-1]
            self.leads.append((ranked[count - 1] - ranked[count]) / (row.std() + 1e-30) if len(row) > count else np.inf)
        return super()._best(scores, count)


def tokens_without_ties(plan, length, margin=0.01):
    """Redraws tokens until each choice leads by more than rounding can change. The default margin is for f16."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 320, length)
    backend = _Leads(plan, capacity_for(plan, length, length))
    while True:
        backend.leads = []
        backend.run(sequence_batch(plan, tokens.tolist(), 0, length))
        tied = (np.reshape(backend.leads, (-1, length)) < margin).any(axis=0)
        if not tied.any():
            return tokens
        tokens[tied] = rng.integers(0, 320, tied.sum())
