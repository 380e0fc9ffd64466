"""`hotset bench`: timed runs, then a traced one, then the machine's ceilings once the model is closed."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from hotset.engine.config import Config, as_flags
from hotset.engine.loading.calibration import SEARCHED, describe_machine
from hotset.engine.stats import Tally
from hotset.measure.advice import advise
from hotset.measure.anatomy import beaten_probes, largest_term, pcie_term, step_terms
from hotset.measure.ceilings import measure_ceilings
from hotset.measure.effects import unused_settings
from hotset.measure.profile import check_writable, take_profile, write_trace
from hotset.measure.session import Session, run_warnings, total
from hotset.measure.workload import Workload
from hotset.plan.outcome import add_into

if TYPE_CHECKING:
    from hotset.backends.gpu.probes import Floor

log = logging.getLogger(__name__)


def benchmark(
    model: str, options: Mapping[str, Any], workload: Workload, runs: int, trace: Path | None = None
) -> dict[str, Any]:
    """Runs the benchmark and returns the report, as --json prints it."""
    if trace:
        check_writable(trace)
    with closing(Session(model, options, workload)) as session:
        session.warm_up()
        timed = []
        for number in range(1, runs + 1):
            run = session.run(number)
            timed.append(run)
            log.info("Run %d of %d: prefill %.1f, decode %.1f tok/s", number, runs, run.prefill_tok_s, run.decode_tok_s)
        profile = take_profile(session, runs + 1)
    if trace:
        write_trace(trace, profile.spans)
    llm = session.llm
    setup = session.setup
    plan = llm.model.plan
    tally = total(timed)
    experts = [expert for op in plan.expert_layers for expert in op.experts]
    tensors = [*plan.dense_tensors, *chain.from_iterable(experts)]
    ceilings = measure_ceilings(tensors[0].path, llm.device.gpu)

    position = setup.prompt_tokens + setup.tokens / 2
    shares = _batch_size_shares(tally, profile.floors)
    floor_ms = _mean_floor_ms(profile.floors, shares)
    floor_beaten = sum(floor_ms.values()) > 1e3 * tally.wall / tally.steps
    first = llm.device.stages[:1]
    cpu_layers = first[0].segment.plan if first and not first[0].device.gpu else None
    terms = step_terms(tally, plan, position, profile.host_seconds(), ceilings, floor_ms, cpu_layers)
    pcie = pcie_term(tally, ceilings)
    warnings = run_warnings(timed) + unused_settings(options, [setup], timed)
    warnings += beaten_probes([*terms, pcie] if pcie else terms)
    advice = advise(llm, tally, terms, {} if floor_beaten else floor_ms, ceilings, setup.prompt_tokens + setup.tokens)
    formats = Counter[str]()
    for tensor in tensors:
        formats[tensor.format.name] += tensor.nbytes
    defaults = vars(Config())
    saved = {name: setup.settings[name] for name in SEARCHED if name not in options}
    return {
        **_speeds("prefill", [run.prefill_tok_s for run in timed]),
        **_speeds("decode", [run.decode_tok_s for run in timed]),
        "model": llm.model.name,
        "formats": [name for name, size in formats.most_common() if size >= 0.02 * formats.total()],
        "machine": describe_machine(llm.device),
        "flags": as_flags(options),
        "calibrated": as_flags({name: value for name, value in saved.items() if value != defaults[name]}),
        "device": setup.device,
        "isa": setup.isa,
        "threads": len(setup.threads),
        "prompt_tokens": setup.prompt_tokens,
        "tokens": setup.tokens,
        "runs": [run.summary() for run in timed],
        **tally.summary(),
        "terms": [asdict(term) for term in terms],
        "link": pcie and asdict(pcie),
        "gpu_floor": [row | {"beaten": floor_beaten} for row in _floors(profile.floors, shares)],
        "ceilings": asdict(ceilings),
        "largest": asdict(largest_term(terms)),
        "advice": [asdict(each) for each in advice],
        "warnings": warnings,
    }


def _speeds(name: str, values: Sequence[float]) -> dict[str, Any]:
    return {f"{name}_tok_s": median(values), f"{name}_range": [min(values), max(values)]}


def _batch_size_shares(tally: Tally, floors: "Sequence[Floor]") -> dict[int, float]:
    """Returns, by a floor's rows, the share of the timed steps with that many rows or more, up to the next floor's.

    The traced run has another prompt, and may have drafted far more or less.
    """
    at_least = [tally.steps, *tally.drafted, 0]  # [n]: the steps with n drafts or more
    edges = [0, *(floor.rows - 1 for floor in floors[1:]), len(at_least) - 1]
    return {
        floor.rows: (at_least[first] - at_least[stop]) / tally.steps
        for floor, (first, stop) in zip(floors, pairwise(edges), strict=False)
    }


def _mean_floor_ms(floors: "Sequence[Floor]", shares: Mapping[int, float]) -> dict[str, float]:
    """Returns each stage's floor, averaged over the batch sizes as often as they came."""
    stages: dict[str, float] = {}
    for floor in floors:
        add_into(stages, {name: 1e3 * seconds * shares[floor.rows] for name, seconds in floor.stages.items()})
    return stages


def _floors(floors: "Sequence[Floor]", shares: Mapping[int, float]) -> list[dict[str, Any]]:
    return [
        {
            "rows": floor.rows,
            "share": shares[floor.rows],
            "graph_ms": 1e3 * floor.graph,
            "window_ms": 1e3 * floor.whole,
            "misses": floor.misses,
            "stages_ms": {name: 1e3 * seconds for name, seconds in floor.stages.items()},
        }
        for floor in floors
    ]
