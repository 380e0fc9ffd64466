"""A step of decoding as terms, each beside the least that it could take here. Pure: it is told what was measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hotset.engine.stats import Tally
from hotset.measure.ceilings import Ceilings
from hotset.plan import ops
from hotset.plan.ops import PAGE_TOKENS, Plan
from hotset.plan.stages import stages

LABELS = {"gpu_wait": "GPU wait", "expert_pool": "expert pool", "cpu_dense": "dense", "disk_wait": "disk wait"}
_DENSE_STAGES = ("projections", "attention", "recurrence", "routing", "head", "other ops")


@dataclass(frozen=True)
class Term:
    """A part of a step's time."""

    name: str
    ms: float  # per step
    ceiling_ms: float | None = None
    limit: str | None = None  # what sets the ceiling; with no `ceiling_ms`, a probe that the run beat
    gb_s: float | None = None
    parts: "list[Term]" = field(default_factory=list)


@dataclass(frozen=True)
class Bound:
    """What fixing one term could add to the speed, if nothing else changed."""

    term: str
    share: float  # of the step
    twice_as_fast: float
    at_ceiling: float | None

    def __str__(self) -> str:
        text = f"The largest term is {self.term}, {self.share:.0%} of a step. "
        text += f"{self.term} 2x faster: at most {self.twice_as_fast:+.0%}"
        return text + ("." if self.at_ceiling is None else f"; at its ceiling: at most {self.at_ceiling:+.0%}.")


def dense_bytes(plan: Plan, position: float) -> dict[str, float]:
    """Returns the bytes that each stage must read in a step, however many rows it has."""
    sizes: dict[str, float] = {}
    for op, stage in zip(plan.ops, stages(type(op).__name__ for op in plan.ops), strict=True):
        match op:
            case ops.Linear():
                size = float(sum(matrix.nbytes for matrix in op.weights))
            case ops.HeadLinear() | ops.SinkhornMix():
                size = op.weight.nbytes
            case ops.Route():
                size = op.router.nbytes
            case ops.Attend():
                seen = min(position, op.attention.cache.sliding_window or position)
                seen = min(seen, op.blocks.width * op.attention.cache.index_block) if op.blocks else seen
                size = op.attention.cache.kv_bytes / PAGE_TOKENS * seen
            case ops.AttendCompressed():
                finished = position / op.compressed.index_block if op.compressed else 0
                seen = min(position, op.window) + min(finished, op.blocks.width if op.blocks else finished)
                size = op.attention.cache.kv_bytes / PAGE_TOKENS * seen
            case ops.Convolve() | ops.DeltaRule():
                size = op.page_bytes
            case _:
                continue
        sizes[stage] = sizes.get(stage, 0) + size
    return sizes


def step_terms(
    tally: Tally,
    plan: Plan,
    position: float,
    split: Mapping[str, float],
    ceilings: Ceilings,
    floor: Mapping[str, float],
    cpu_layers: Plan | None = None,
) -> list[Term]:
    """Splits a step into terms that add up to it, largest first.

    `split` has the traced run's seconds, which give parts their shares, and `floor` the GPU's milliseconds by stage.
    `cpu_layers` are those that the CPU runs, if a GPU runs the others.
    """
    ms = {name: 1e3 * seconds / tally.steps for name, seconds in tally.seconds.items() if seconds > 0}
    per_step = {name: amount / tally.steps for name, amount in tally.counters.items()}
    terms = []
    for name, term_ms in ms.items():
        label = LABELS.get(name, name.replace("_", " "))
        if name == "expert_pool":
            terms.append(_pool_term(term_ms, per_step, plan, split, ceilings))
        elif name == "cpu_dense":
            times = {stage: split[stage] for stage in _DENSE_STAGES if stage in split}
            terms.append(
                _with_parts(label, term_ms, dense_bytes(cpu_layers or plan, position), times, ceilings.ram, "RAM")
            )
        elif name == "disk_wait":
            terms.append(_disk_term(term_ms, per_step, ceilings))
        elif name == "gpu_wait" and floor:
            hidden = min(floor.get("experts", 0), ms.get("expert_pool", 0))  # the hits are computed beside the pool
            limit = "GPU floor beside the pool" if hidden else "GPU floor"
            terms.append(Term(label, term_ms, _unbeaten(sum(floor.values()) - hidden, term_ms), limit))
        else:
            terms.append(Term(label, term_ms))
    timed = sum(ms.values())
    untimed = 1e3 * tally.wall / tally.steps - timed
    if untimed > 0.002 * timed:
        terms.append(Term("untimed", untimed))
    return sorted(terms, key=lambda term: -term.ms)


def _pool_term(
    ms: float, per_step: Mapping[str, float], plan: Plan, split: Mapping[str, float], ceilings: Ceilings
) -> Term:
    size = per_step.get("pool_bytes", 0)
    down_share = sum(op.experts[0].down.nbytes * len(op.experts) for op in plan.expert_layers) / plan.expert_bytes
    sizes = {"gate/up": size * (1 - down_share), "down": size * down_share}
    times = {part: split.get(part, 0.0) for part in sizes}
    if "experts" in split:  # on the CPU, where the op is timed too; the parts may also be of a GPU's misses
        times["sort and sum"] = max(split["experts"] - split.get("disk wait", 0) - sum(times.values()), 0.0)
    if per_step.get("link_bytes") and ceilings.ram_with_link:
        return _with_parts(LABELS["expert_pool"], ms, sizes, times, ceilings.ram_with_link, "RAM beside PCIe")
    return _with_parts(LABELS["expert_pool"], ms, sizes, times, ceilings.ram, "RAM")


def _disk_term(wait_ms: float, per_step: Mapping[str, float], ceilings: Ceilings) -> Term:
    read_ms = max(1e3 * per_step.get("disk_seconds", 0), wait_ms)
    hidden_ms = read_ms - wait_ms  # behind the pool's work, where it would still be at the ceiling
    term = _reading(LABELS["disk_wait"], read_ms, per_step.get("disk_bytes"), ceilings.disk, "disk")
    least = None if term.ceiling_ms is None else max(term.ceiling_ms - hidden_ms, 0)
    return replace(term, ms=wait_ms, ceiling_ms=least)


def pcie_term(tally: Tally, ceilings: Ceilings) -> Term | None:
    """Returns the PCIe link's term. The link works during the others, so it is no part of their sum."""
    size = tally.counters.get("link_bytes", 0) / tally.steps
    seconds = tally.counters.get("link_seconds", 0) / tally.steps
    if not (size and seconds):
        return None
    if tally.counters.get("pool_bytes"):
        return _reading("link", 1e3 * seconds, size, ceilings.link_with_ram, "PCIe beside RAM")
    return _reading("link", 1e3 * seconds, size, ceilings.link, "PCIe")


def largest_term(terms: Sequence[Term]) -> Bound:
    """Returns what fixing the largest term could gain, of those that are not split further."""
    whole = sum(term.ms for term in terms)
    term = max((leaf for term in terms for leaf in term.parts or [term]), key=lambda leaf: leaf.ms)
    least = _unbeaten(term.ceiling_ms, term.ms)
    spare = None if least is None else term.ms - least
    at_ceiling = None if spare is None else spare / (whole - spare)
    return Bound(term.name, term.ms / whole, term.ms / (2 * whole - term.ms), at_ceiling)


def beaten_probes(terms: Sequence[Term]) -> list[str]:
    """Returns a sentence for each probe that was slower than the run itself."""
    names: dict[str, list[str]] = {}
    for term in (part for whole in terms for part in (whole, *whole.parts)):
        if term.limit and term.ceiling_ms is None:
            names.setdefault(term.limit, []).append(term.name)
    return [
        f"No ceiling is given for {', '.join(beat)}: the run beat the probe of {limit}. It may be at that limit, "
        "have met less competition than the probe did, or have been served from a cache."
        for limit, beat in names.items()
    ]


def _unbeaten(least_ms: float | None, measured_ms: float) -> float | None:
    """Returns the least time, unless the run itself beat it: then it is no ceiling."""
    return least_ms if least_ms is not None and least_ms <= measured_ms else None


def _reading(name: str, ms: float, size: float | None, gb_s: float | None, limit: str) -> Term:
    """Returns a term that reads `size` bytes, whose ceiling is `gb_s`."""
    if not (size and gb_s):
        return Term(name, ms)
    return Term(name, ms, _unbeaten(size / gb_s / 1e6, ms), limit, size / ms / 1e6)


def _with_parts(
    name: str, ms: float, sizes: Mapping[str, float], times: Mapping[str, float], gb_s: float, limit: str
) -> Term:
    """Returns a term that reads memory, with its time shared among parts as the traced `times` were."""
    term = _reading(name, ms, sum(sizes.values()), gb_s, limit)
    traced = sum(times.values())
    for part, seconds in sorted(times.items(), key=lambda pair: -pair[1]):
        if seconds > 0:
            term.parts.append(_reading(part, ms * seconds / traced, sizes.get(part), gb_s, limit))
    return term
