"""`hotset ab`: two arms and a copy of the first, run by turns."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotset.engine.config import as_flags
from hotset.measure.arm import Arm, Trial, run_alone
from hotset.measure.effects import unused_settings
from hotset.measure.session import run_warnings
from hotset.measure.verdict import ARMS, RULED_OUT, Comparison, compare, interleave
from hotset.measure.workload import Workload

log = logging.getLogger(__name__)

Runner = Callable[[Arm, Workload, int], Trial]
Trials = Mapping[str, Sequence[Trial]]


def compare_speeds(trials: Trials, speed: str = "decode_tok_s") -> Comparison:
    return compare(*([getattr(trial.run, speed) for trial in trials[arm]] for arm in ARMS))


def compare_arms(a: Arm, b: Arm, workload: Workload, n_runs: int, runner: Runner = run_alone) -> dict[str, Any]:
    """Runs the arms and returns the report, as --json prints it. Runs of one number get the same prompt and seed."""
    listed = []

    def run(arm: str, number: int) -> Trial:
        trial = runner(b if arm == "b" else a, workload, number)
        listed.append({"round": number, "arm": arm} | trial.run.summary())
        log.info("Run %d of %d, %s: %.1f tok/s", number, n_runs, arm, trial.run.decode_tok_s)
        return trial

    trials = interleave(n_runs, run)
    decode = compare_speeds(trials)
    prefill = compare_speeds(trials, "prefill_tok_s").change
    setups = [trials[arm][0].setup for arm in ("a", "b")]
    runs = [trial.run for arm in ARMS for trial in trials[arm]]
    changed = [name for name in {**a.options, **b.options} if a.options.get(name) != b.options.get(name)]
    warnings = unused_settings(changed, setups, runs) + run_warnings(runs)
    if decode.control.verdict != "no difference":
        warnings.append(
            f"The baseline and its own copy differ by {decode.control.ratio - 1:+.1%}, so something besides the flags "
            "is moving the speed. The interval allows for it."
        )
    sizes = [(setup.prompt_tokens, setup.tokens) for setup in setups]
    if sizes[0] != sizes[1]:
        warnings.append("The arms' contexts gave them runs of different lengths. Set --prompt-tokens and --tokens.")
    warnings += dict.fromkeys(warning for arm in ARMS for trial in trials[arm] for warning in trial.warnings)
    return {
        "ratio": decode.change.ratio,
        "interval": [decode.change.low, decode.change.high],
        "verdict": decode.change.verdict,
        "inconclusive": decode.change.inconclusive,
        "same_output": _same_output(trials, "b"),
        "control": {
            "ratio": decode.control.ratio,
            "interval": [decode.control.low, decode.control.high],
            "same_output": _same_output(trials, "control"),
        },
        "prefill": {
            "ratio": prefill.ratio,
            "interval": [prefill.low, prefill.high],
            "verdict": prefill.verdict,
            "inconclusive": prefill.inconclusive,
        },
        "runs_to_see": {f"{change:.0%}": decode.runs_to_see(change) for change in (0.1, RULED_OUT)},
        "a": {"model": a.model, "flags": as_flags(a.options)},
        "b": {"model": b.model, "flags": as_flags(b.options)},
        "prompt_tokens": sizes[0][0],
        "tokens": sizes[0][1],
        "runs": listed,
        "warnings": warnings,
    }


def _same_output(trials: Trials, arm: str) -> bool:
    return all(one.run.tokens == other.run.tokens for one, other in zip(trials["a"], trials[arm], strict=True))
