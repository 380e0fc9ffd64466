"""`hotset ab`: compares the speed of two sets of flags."""

import json
import shlex
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from hotset.cli.flags import (
    JsonFlag,
    ModelFlag,
    PromptTokensFlag,
    TokensFlag,
    model_or_default,
    plan_only,
    run_size,
    usage_message,
    with_flags,
)
from hotset.cli.output import Rows, columns, print_report, table
from hotset.cli.spelling import flags_of, respell_flags
from hotset.engine.config import Config, Sampling, as_flags
from hotset.engine.options import checked, whole
from hotset.host.errors import HotsetError


@with_flags(Sampling, Config)
def ab(
    model: ModelFlag = None,
    a: Annotated[str, typer.Option("--a", metavar='"FLAGS"', help="The baseline's flags. By default none.")] = "",
    b: Annotated[str, typer.Option("--b", metavar='"FLAGS"', help="The flags to compare with them.")] = "",
    prompt_tokens: PromptTokensFlag = None,
    tokens: TokensFlag = None,
    runs: Annotated[str, typer.Option("--runs", metavar="N", help="Of each arm, and of the control.")] = "8",
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Find out whether --b decodes faster than --a. Other flags apply to both, and an arm may name its own -m."""
    size = run_size(prompt_tokens, tokens, options)
    repetitions = checked("--runs", runs, whole(2, 1000))
    model_a, options_a = parse_arm("--a", a)
    model_b, options_b = parse_arm("--b", b)

    from hotset.measure.ab import compare_arms
    from hotset.measure.arm import Arm
    from hotset.measure.workload import Workload
    from hotset.models import locate_model

    first = Arm(str(locate_model(model_or_default(model_a or model), progress=True)), options | options_a)
    second = Arm(str(locate_model(model_or_default(model_b or model), progress=True)), options | options_b)
    if second != first:
        try:  # now, since its first run comes after a whole load and run of the other arm
            plan_only(second.model, dict(second.options))
        except HotsetError as error:
            raise HotsetError(f"With {as_flags(second.options) or 'no flags'}: {error}") from None
    report = compare_arms(first, second, Workload(*size), repetitions)
    if as_json:
        print(json.dumps(report))
    else:
        print_report(columns(run_rows(report)), table(summary_rows(report)), warnings=report["warnings"])


def parse_arm(flag: str, text: str) -> tuple[str | None, dict[str, Any]]:
    """Reads an arm's flags. Gives its model, if it names one, and its options."""
    parser = typer.Typer(add_completion=False)
    parsed = []

    @parser.command(add_help_option=False)
    @with_flags(Sampling, Config)
    def arm(model: ModelFlag = None, **options: Any) -> None:
        parsed.append((model, options))

    command = typer.main.get_command(parser)
    try:
        words = respell_flags("run", shlex.split(text), {"run": flags_of(command)})
        with command.make_context(flag, words) as context:
            command.invoke(context)
    except typer.TyperException as error:
        raise HotsetError(f"In {flag}: {usage_message(error)} Give the flags that `hotset run` takes.") from None
    except ValueError as error:
        raise HotsetError(f"In {flag}: {error}. Quote the flags as a shell would.") from None
    except HotsetError as error:
        raise HotsetError(f"In {flag}: {error}") from None
    model, options = parsed[0]
    if "max_tokens" in options:
        raise HotsetError(f"In {flag}: the arms' replies must be equally long. Use --tokens, outside the quotes.")
    return model, options


def run_rows(report: Mapping[str, Any]) -> list[list[str]]:
    """Lists the runs, in the order in which they ran."""
    cells = "{round}", "{arm}", "{prefill_tok_s:13.1f}", "{decode_tok_s:12.1f}"
    rows = ([cell.format_map(run) for cell in cells] for run in report["runs"])
    return [["run", "arm", "prefill tok/s", "decode tok/s"], *rows]


def summary_rows(report: Mapping[str, Any]) -> Rows:
    def estimate(part: Mapping[str, Any]) -> str:
        return "{:.3f}x (95% interval {:.3f} to {:.3f})".format(part["ratio"], *part["interval"])

    def arm(name: str) -> tuple[str, str]:
        model = f"-m {report[name]['model']} " if report["a"]["model"] != report["b"]["model"] else ""
        return name, (model + report[name]["flags"]) or "no flags"

    output = "the same" if report["same_output"] else "different"
    if not report["control"]["same_output"]:
        output += "; the baseline differs from its own copy too"
    needed = ", and ".join(f"{count} to see {change}" for change, count in report["runs_to_see"].items())
    return [
        arm("a"),
        arm("b"),
        ("decode, b over a", estimate(report)),
        ("control over a", estimate(report["control"])),
        ("prefill, b over a", f"{estimate(report['prefill'])}: {verdict_text(report['prefill'])}"),
        ("output", output),
        ("runs needed", f"at this noise, about {needed}"),
        ("verdict", verdict_text(report, "b is ")),
    ]


def verdict_text(result: Mapping[str, Any], subject: str = "") -> str:
    """Gives a result's verdict, in words that claim no more than its interval shows."""
    if result.get("inconclusive"):
        low, high = result["interval"]
        return f"inconclusive: anything from {low - 1:+.0%} to {high - 1:+.0%}"
    verdict: str = result["verdict"]
    return verdict if verdict == "no difference" else subject + verdict
