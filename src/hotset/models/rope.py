"""The frequencies of rotary position embedding, with the scalings that lengthen a context."""

import math

import numpy as np
from numpy.typing import NDArray

from hotset.plan.builder import Builder
from hotset.plan.ops import Rope

NO_ROPE = Rope(np.zeros(1, np.float32), adjacent=True)  # turns one pair, by nothing


def read_rope(
    builder: Builder,
    head_dim: int,
    *,
    adjacent: bool,
    truncate: bool = True,
    may_scale_scores: bool = False,
    base: float = 0,
) -> Rope:
    """Reads a file's RoPE. `truncate` is whether the ends of a YaRN ramp are rounded, where the file does not say.

    A family that `may_scale_scores` applies `yarn_score_factor`, which then replaces YaRN's magnitude.
    A `base` replaces the file's usual one.
    """
    base, frequencies = _unscaled(builder, head_dim, base=base)
    dimensions = 2 * len(frequencies)
    if builder.has("rope_freqs"):  # Llama 3's scaling, as a divisor for each pair
        divisors = builder.tensor("rope_freqs", dimensions // 2).floats()
        if not (divisors > 0).all():
            raise builder.damaged("rope_freqs.weight is not positive")
        frequencies /= divisors

    builder.require("rope.scaling.type", "linear", "yarn", "none")
    scaling = builder.setting("rope.scaling.type", "linear")
    factor = builder.number("rope.scaling.factor", builder.number("rope.scale_linear", 1))
    magnitude = builder.number("rope.scaling.attn_factor", 1)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        builder.require("rope.scaling.yarn_ext_factor", 1, -1)
        if not may_scale_scores:
            builder.require("rope.scaling.yarn_log_multiplier", 0)
        slowed = _yarn_ramp(builder, dimensions, base, truncate=truncate)
        frequencies *= 1 - slowed + slowed / factor
        usual = 1 if builder.setting("rope.scaling.yarn_log_multiplier", 0) else 1 + 0.1 * math.log(max(factor, 1))
        magnitude *= builder.number("rope.scaling.yarn_attn_factor", usual)
    if frequencies.max() > 1e6:
        raise builder.damaged("its RoPE scaling is out of range")
    return Rope(frequencies.astype(np.float32), adjacent, magnitude)


def read_sliding_rope(builder: Builder, head_dim: int) -> Rope:
    """Reads the RoPE of sliding layers that have their own, which turns halves and is never scaled."""
    _, frequencies = _unscaled(builder, head_dim, suffix="_swa")
    return Rope(frequencies.astype(np.float32), adjacent=False)


def read_compressing_ropes(builder: Builder, head_dim: int) -> tuple[Rope, Rope]:
    """Reads the RoPE of layers that compress nothing, which is never scaled, and that of the others.

    The latter has a base of its own, and under YaRN it keeps a magnitude of 1.
    """
    if builder.setting("rope.scaling.type", "linear") == "linear" and builder.number("rope.scaling.factor", 1) != 1:
        raise builder.unsupported("a RoPE scaling factor whose rope.scaling.type is not yarn")  # some writers omit it
    _, plain = _unscaled(builder, head_dim)
    base = builder.number("attention.compress_rope_freq_base")
    scaled = read_rope(builder, head_dim, adjacent=True, base=base)
    return Rope(plain.astype(np.float32), adjacent=True), Rope(scaled.frequencies, adjacent=True)


def _unscaled(builder: Builder, head_dim: int, suffix: str = "", base: float = 0) -> tuple[float, NDArray[np.float64]]:
    """Reads the base, and each pair's frequency."""
    dimensions = builder.count(f"rope.dimension_count{suffix}", head_dim, most=head_dim)
    base = base or builder.number(f"rope.freq_base{suffix}", 10_000)
    if dimensions % 2 or base <= 1:
        raise builder.damaged(f"RoPE cannot have {dimensions} dimensions and base {base:g}")
    return base, base ** (-np.arange(0, dimensions, 2) / dimensions)


def yarn_score_factor(builder: Builder) -> float:
    """What DeepSeek's form of YaRN multiplies whole scores by, their unrotated part too."""
    key = "rope.scaling.yarn_log_multiplier"
    if builder.setting("rope.scaling.type", "linear") != "yarn" or not builder.setting(key, 0):
        return 1.0
    return (1 + builder.number(key) * math.log(max(builder.number("rope.scaling.factor", 1), 1))) ** 2


def _yarn_ramp(builder: Builder, dimensions: int, base: float, *, truncate: bool) -> NDArray[np.float64]:
    """How far each pair is slowed: 0 if it turns many times in the trained context, and 1 if less than once."""
    trained = builder.count("rope.scaling.original_context_length", builder.count("context_length"))

    def pair_that_turns(times: float) -> float:
        return dimensions / 2 * (math.log(trained / math.tau) - math.log(times)) / math.log(base)

    low = pair_that_turns(builder.number("rope.scaling.yarn_beta_fast", 32))
    high = pair_that_turns(builder.number("rope.scaling.yarn_beta_slow", 1))
    if builder.setting("rope.scaling.yarn_truncate", truncate):
        low, high = float(math.floor(low)), float(math.ceil(high))
    low, high = max(low, 0), min(high, dimensions - 1)
    return np.clip((np.arange(dimensions // 2) - low) / max(high - low, 1e-3), 0, 1)
