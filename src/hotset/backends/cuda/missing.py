"""What a plan can hold that the card has no kernel for."""

from collections.abc import Iterator

from hotset.plan import ops
from hotset.plan.ops import Plan

# The ops that have kernels, and those of their options that the kernels ignore.
IGNORED: dict[type, tuple[str, ...]] = {
    ops.Embed: (),
    ops.Project: ("biases", "row_scales", "streams"),
    ops.RopeStore: (),
    ops.Attend: ("sinks", "blocks"),
    ops.Route: ("gating", "bias", "shared_gate"),
    ops.Experts: ("biases", "clamped"),
    ops.Select: (),
    ops.Sample: ("chances",),
    ops.Heads: ("window", "gated", "quantised"),
}


def missing_features(plan: Plan) -> Iterator[str]:
    for part in (*plan.all_ops, *plan.stores):
        kind = type(part)
        if kind not in IGNORED:
            yield f"the {kind.__name__} op"
        for option in IGNORED.get(kind, ()):
            if getattr(part, option) != getattr(kind, option):
                yield f"{kind.__name__}.{option}"
