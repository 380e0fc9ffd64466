"""Ways around close choices of experts and blocks, so that every row of a whole model can be held to one bound."""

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


def with_choices(model, tokens):
    """Runs a `transformers` model. Returns its logits, and each row that a router or an indexer chose, in turn."""
    import torch

    choices = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function.__name__ == "topk":
                choices.extend(result[1].reshape(len(tokens), -1).numpy().copy())
            return result

    with torch.no_grad(), Watch():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy(), choices


def following(choices, margin):
    """A reference backend that makes these choices, none of which may trail its own by `margin` deviations."""
    choices = iter(choices)

    class Following(ReferenceBackend):
        def _best(self, scores, count):
            best = super()._best(scores, count)
            for row, own in zip(np.atleast_2d(scores), np.atleast_2d(best), strict=True):
                given = next(choices)[: len(own)]
                assert not len(own) or row[own].min() - row[given].min() <= margin * row.std()
                own[:] = given
            return best

    return Following
