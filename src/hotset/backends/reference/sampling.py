"""The definition of the Sample op.

Each filter is a threshold on the logit, so ties stand or fall together and no sort order matters. The draw is the
largest logit after adding Gumbel noise that depends on the seed, the position and the token alone. So it needs no
generator state, and comes out the same in any batch and in any order of work.
"""

import numpy as np
from numpy.typing import NDArray

from hotset.plan.batch import Batch

GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def gumbel_noise(seed: int, position: int, tokens: int) -> NDArray[np.float64]:
    """Between -2.9 and 16.7, so a token more than 20 below the best can never win."""
    key = mix(np.uint64(seed) + GOLDEN * np.array([position + 1], np.uint64))
    bits = mix(key + GOLDEN * np.arange(1, tokens + 1, dtype=np.uint64)) >> np.uint64(41)
    return -np.log(-np.log((bits + 0.5) / 2**23))


def edited_logits(logits: NDArray[np.float32], draw: np.void, batch: Batch) -> NDArray[np.float32]:
    """After penalties, biases and the mask. A NaN counts as minus infinity."""
    logits = logits.copy()
    adjustments = batch.adjustments[draw["first_adjustment"] :][: draw["adjustments"]]
    old = logits[adjustments["token"]]
    logits[adjustments["token"]] = (
        np.where(old > 0, old / adjustments["penalty"], old * adjustments["penalty"]) + adjustments["bias"]
    )
    if draw["mask"] >= 0:
        allowed = np.unpackbits(batch.masks[draw["mask"]].view(np.uint8), bitorder="little")
        logits[allowed[: len(logits)] == 0] = -np.inf
    logits[np.isnan(logits)] = -np.inf
    return logits


def draw_token(logits: NDArray[np.float32], draw: np.void, batch: Batch) -> int:
    """Edits, mask, temperature, top-k, top-p, min-p, in that order. The lower id wins a tie."""
    logits = edited_logits(logits, draw, batch)
    if draw["temperature"] == 0 or not np.isfinite(logits.max()):
        return int(logits.argmax())
    scores = (logits.astype(np.float64) - logits.max()) / draw["temperature"]
    ranked = np.sort(scores)[::-1]
    if 0 < draw["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[draw["top_k"] - 1]]
    if draw["top_p"] < 1:
        mass = np.cumsum(np.exp(ranked))
        ranked = ranked[: np.searchsorted(mass, draw["top_p"] * mass[-1]) + 1]
    kept = (scores >= ranked[-1]) & (np.exp(scores) >= draw["min_p"])
    return int(np.where(kept, scores + gumbel_noise(draw["seed"], draw["position"], len(scores)), -np.inf).argmax())
