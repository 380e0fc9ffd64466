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


def gumbel_noise(seed: int, position: int, n_tokens: int) -> NDArray[np.float64]:
    """Draws each token's noise. It lies from -2.9 to 16.7, so a token more than 20 below the best can never win."""
    key = mix(np.uint64(seed) + GOLDEN * np.array([position + 1], np.uint64))
    bits = mix(key + GOLDEN * np.arange(1, n_tokens + 1, dtype=np.uint64)) >> np.uint64(41)
    return -np.log(-np.log((bits + 0.5) / 2**23))


def adjusted_logits(logits: NDArray[np.float32], params: np.void, batch: Batch) -> NDArray[np.float32]:
    """Applies penalties, biases and the mask to a copy. A NaN counts as minus infinity."""
    logits = logits.copy()
    adjustments = batch.adjustments[params["first_adjustment"] :][: params["adjustments"]]
    old = logits[adjustments["token"]]
    penalised = np.where(old > 0, old / adjustments["penalty"], old * adjustments["penalty"])
    logits[adjustments["token"]] = penalised + adjustments["bias"]
    if params["mask"] >= 0:
        allowed = np.unpackbits(batch.masks[params["mask"]].view(np.uint8), bitorder="little")
        logits[allowed[: len(logits)] == 0] = -np.inf
    logits[np.isnan(logits)] = -np.inf
    return logits


def draw_token(logits: NDArray[np.float32], params: np.void, batch: Batch) -> int:
    """Draws after adjustments, mask, temperature, top-k, top-p and min-p, in that order. The lower id wins a tie."""
    logits = adjusted_logits(logits, params, batch)
    if params["temperature"] == 0 or not np.isfinite(logits.max()):
        return int(logits.argmax())
    scores = (logits.astype(np.float64) - logits.max()) / params["temperature"]
    ranked = np.sort(scores)[::-1]
    if 0 < params["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[params["top_k"] - 1]]
    if params["top_p"] < 1:
        mass = np.cumsum(np.exp(ranked))
        ranked = ranked[: np.searchsorted(mass, params["top_p"] * mass[-1]) + 1]
    kept = (scores >= ranked[-1]) & (np.exp(scores) >= params["min_p"])
    noise = gumbel_noise(params["seed"], params["position"], len(scores))
    return int(np.where(kept, scores + noise, -np.inf).argmax())
