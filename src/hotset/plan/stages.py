"""The few names under which instruments report a plan's ops."""

from collections.abc import Iterable, Iterator

# By the op's class, here or in the CPU's native runner.
_STAGES = {
    "Linear": "projections",
    "Angles": "attention",
    "RopeStore": "attention",
    "Attend": "attention",
    "SparseIndexer": "attention",
    "Convolve": "recurrence",
    "DeltaRule": "recurrence",
    "Route": "routing",
    "Experts": "experts",
    "RunExperts": "experts",
    "Sample": "sampling",
}


def stages(op_names: Iterable[str]) -> Iterator[str]:
    """The stage of each op of one or more passes. What lies between GatherOutputs and Sample is the head."""
    in_head = False
    for name in op_names:
        in_head = name == "GatherOutputs" or (in_head and name not in ("Sample", "Embed"))
        yield "head" if in_head else _STAGES.get(name, "other ops")
