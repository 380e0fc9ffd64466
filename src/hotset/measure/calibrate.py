"""`hotset calibrate`: a quick look at many values, then the `ab` rule for those that look better."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from statistics import geometric_mean, median
from time import monotonic
from typing import Any

from hotset.engine.config import as_flags
from hotset.engine.loading.calibration import SEARCHED
from hotset.engine.stats import Tally
from hotset.host.placement import Placement, place_threads
from hotset.host.topology import allowed_cpus
from hotset.measure.ab import Runner, compare_speeds
from hotset.measure.arm import Arm, Trial, run_alone
from hotset.measure.effects import why_unused
from hotset.measure.session import run_warnings
from hotset.measure.verdict import ARMS, LEAST_CHANGE, interleave
from hotset.measure.workload import Workload

log = logging.getLogger(__name__)

MIN_RUNS, MAX_RUNS = 3, 10  # of each arm, to confirm a candidate
_SCREENING = 0.45  # of the budget, at most
_SCREEN_PROMPTS = (2, 1, 7)  # by run number; drafts come on the first and the last

Candidate = tuple[str, Any]


def candidates(fixed: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Lists the values to try for each setting that no flag fixes, likeliest first. No placement comes twice."""
    workers = fixed.get("pool_workers")
    affinity = fixed.get("pool_affinity", "auto")
    default = place_threads(workers, affinity)
    threads = len(default.workers) + 1
    cpus = len(allowed_cpus())
    counts = [count - 1 for count in (threads - 1, threads * 3 // 4, cpus, threads // 2) if count > 0]
    values: dict[str, list[Any]] = {"pcie_frac": [0.35, 0.2, 0.5, 0.7], "spec_min_p": [0.5, 0.25, 0.75]}
    placements: dict[Candidate, Placement] = {}
    if "pool_affinity" not in fixed:
        placements |= {("pool_affinity", mode): place_threads(workers, mode) for mode in ("all", "p-cores", "none")}
    if "pool_workers" not in fixed:
        placements |= {("pool_workers", count): place_threads(count, affinity) for count in counts}
    seen = [default]
    for (name, value), placement in placements.items():
        if not placement.warnings and placement not in seen:
            seen.append(placement)
            values.setdefault(name, []).append(value)
    return {name: values[name] for name in SEARCHED if name not in fixed and name in values}


@dataclass
class Findings:
    settings: dict[str, Any] = field(default_factory=dict)  # those that won
    tests: list[dict[str, Any]] = field(default_factory=list)  # one for each candidate that was run
    skipped: dict[str, str] = field(default_factory=dict)  # settings that could do nothing here, and why
    untried: list[str] = field(default_factory=list)  # for lack of time
    withheld: list[str] = field(default_factory=list)  # placements that won only beside other load
    warnings: list[str] = field(default_factory=list)
    seconds_needed: float = 0.0  # about, for all of it


class Search:
    """Searches for the fastest settings within a budget of seconds.

    No run starts unless it can end in time, going by the slowest so far. The first always runs.
    """

    def __init__(
        self,
        arm: Arm,
        workload: Workload,
        budget: float,
        runner: Runner = run_alone,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._arm = arm
        self._workload = workload
        self._budget = budget
        self._runner = runner
        self._clock = clock
        self._began = clock()
        self._durations: list[float] = []
        self._trials: list[Trial] = []
        self._found = Findings()

    def run(self) -> Findings:
        found = self._found
        baseline = self._trial({}, _SCREEN_PROMPTS[0])
        values = candidates(self._arm.options)
        decoding = replace(baseline.run, prefill=Tally())  # only its speed is searched
        for name in list(values):
            if reason := why_unused(name, [baseline.setup], [decoding]):
                found.skipped[name] = reason
                del values[name]
        # By turns, so that a short budget still gives each setting its likeliest value.
        by_turns = zip_longest(*([(name, value) for value in listed] for name, listed in values.items()))
        pending = [candidate for turn in by_turns for candidate in turn if candidate]
        gains = self._screen(pending, baseline)
        found.untried += [as_flags(dict([candidate])) for candidate in pending if candidate not in gains]

        best: dict[str, Candidate] = {}
        for candidate in sorted(gains, key=gains.__getitem__, reverse=True):
            if gains[candidate] > 1 + LEAST_CHANGE:
                best.setdefault(candidate[0], candidate)
        finalists = list(best.values())
        for candidate, gain in gains.items():
            if candidate not in finalists:
                found.tests.append({"flags": as_flags(dict([candidate])), "ratio": gain, "verdict": "set aside"})
        for index, candidate in enumerate(finalists):
            self._confirm(candidate, len(finalists) - index)
        runs = (1 + len(pending)) / _SCREENING + len(values) * len(ARMS) * MIN_RUNS
        found.seconds_needed = runs * self._run_seconds
        found.warnings = run_warnings([trial.run for trial in self._trials])
        return found

    def _screen(self, pending: list[Candidate], baseline: Trial) -> dict[Candidate, float]:
        """Returns each candidate's speed over the defaults'. Those that are far behind get no second look."""
        ratios: dict[Candidate, list[float]] = {}
        for number in _SCREEN_PROMPTS:
            if ratios:
                pending = [candidate for candidate, seen in ratios.items() if geometric_mean(seen) > 0.9]
                if not pending or self._runs_left(_SCREENING) <= len(pending):
                    break
                baseline = self._trial({}, number)
            for candidate in pending:
                if self._runs_left(_SCREENING) >= 1:
                    speed = self._trial(dict([candidate]), number).run.decode_tok_s
                    ratios.setdefault(candidate, []).append(speed / baseline.run.decode_tok_s)
        return {candidate: geometric_mean(seen) for candidate, seen in ratios.items()}

    def _confirm(self, candidate: Candidate, waiting: int) -> None:
        """Tests a candidate on fresh runs against all that has won, and keeps it if it is faster.

        The number of runs is fixed first, since stopping on a lead would bias the verdict.
        """
        found = self._found
        flags = as_flags(dict([candidate]))
        affordable = self._runs_left(share=1) // len(ARMS)
        if affordable < MIN_RUNS:
            found.untried.append(flags)
            return
        n_runs = min(max(affordable // waiting, MIN_RUNS), MAX_RUNS)
        log.info("Testing %s over %d runs of each arm.", flags, n_runs)
        changed = found.settings | dict([candidate])
        trials = interleave(n_runs, lambda arm, number: self._trial(changed if arm == "b" else found.settings, number))
        change = compare_speeds(trials).change
        interval = [change.low, change.high]
        test = {"flags": flags, "ratio": change.ratio, "interval": interval, "verdict": change.verdict}
        found.tests.append(test | {"inconclusive": change.inconclusive})
        if change.verdict != "faster":
            return
        # Leaving cores to a passing job wins now, and would lose on every day after.
        load = median(sum(rival.cores for rival in trial.run.rivals) for arm in ARMS for trial in trials[arm])
        if candidate[0].startswith("pool_") and load >= max(0.5, len(trials["a"][0].setup.threads) / 10):
            found.withheld.append(flags)
        else:
            found.settings = changed

    def _trial(self, settings: Mapping[str, Any], number: int) -> Trial:
        began = self._clock()
        arm = Arm(self._arm.model, {**self._arm.options, **settings, "calibration": "off"})
        trial = self._runner(arm, self._workload, number)
        self._trials.append(trial)
        self._durations.append(self._clock() - began)
        elapsed = self._clock() - self._began
        flags = as_flags(settings) or "the defaults"
        log.info("%4.0f of %.0f s  %s: %.1f tok/s", elapsed, self._budget, flags, trial.run.decode_tok_s)
        return trial

    @property
    def _run_seconds(self) -> float:
        """The seconds that a run takes. The first may have read the model from a cold disk, or compiled kernels."""
        return max(self._durations[1:] or self._durations)

    def _runs_left(self, share: float) -> int:
        """Returns how many more runs fit in a share of what the first run left of the budget."""
        first = self._durations[0]
        return int((first + share * (self._budget - first) - (self._clock() - self._began)) / self._run_seconds)
