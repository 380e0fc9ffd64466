"""`hotset calibrate`: searches for this machine's best settings."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from hotset.cli.ab import verdict_text
from hotset.cli.flags import (
    JsonFlag,
    ModelFlag,
    PromptTokensFlag,
    TokensFlag,
    model_or_default,
    plan_only,
    run_size,
    with_flags,
)
from hotset.cli.output import columns, print_report, table
from hotset.engine.config import Config, as_flags
from hotset.engine.options import checked, flag_name, number


@with_flags(Config)
def calibrate(
    model: ModelFlag = None,
    budget: Annotated[str, typer.Option("--budget", metavar="SECONDS", help="The most time to take.")] = "300",
    prompt_tokens: PromptTokensFlag = None,
    tokens: TokensFlag = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Search for the best workers, affinity, PCIe share and --spec-min-p, and save them. Flags given stay fixed."""
    seconds = checked("--budget", budget, number(1, 1e6))
    size = run_size(prompt_tokens, tokens, options)

    from hotset.engine.loading.calibration import save_calibration
    from hotset.measure.arm import Arm
    from hotset.measure.calibrate import Search
    from hotset.measure.workload import Workload

    file, _, device = plan_only(model_or_default(model), options)
    arm = Arm(str(file.path), options | {"device": device.name})
    found = Search(arm, Workload(*size, (192, 96)), seconds).run()
    # A search that was cut short or disturbed, and found nothing, says nothing against the last result.
    conclusive = bool(found.settings) or not (found.untried or found.withheld)
    path = save_calibration(file, device, found.settings) if conclusive else None
    if as_json:
        print(json.dumps(asdict(found) | {"saved": path and str(path)}))
        return

    tests = [["tried", "speed", "95% interval", "verdict"]]
    for test in found.tests:
        interval = "{:.3f} to {:.3f}".format(*test["interval"]) if "interval" in test else ""
        tests.append([test["flags"], f"{test['ratio']:.3f}x", interval, verdict_text(test)])
    rows = [("skipped", f"{flag_name(setting)}: {reason}") for setting, reason in found.skipped.items()]
    if found.untried:
        rows.append(("out of time", f"{', '.join(found.untried)}; try --budget {found.seconds_needed:.0f}"))
    if found.withheld:
        rows.append(("not kept", f"{', '.join(found.withheld)}: won beside other load; pass it yourself if that stays"))
    noisy = any(test.get("inconclusive") for test in found.tests)
    nothing = "inconclusive: the defaults stand; try a larger --budget" if noisy else "nothing beat the defaults"
    rows.append(("result", as_flags(found.settings) or (nothing if path else "none")))
    rows.append(("saved", str(path) if path else "nothing; any earlier result stands"))
    print_report(columns(tests) if found.tests else "", table(rows), warnings=found.warnings)
