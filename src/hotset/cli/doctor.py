"""`hotset doctor`: describes and measures this machine."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from hotset.cli.flags import JsonFlag, with_flags
from hotset.cli.output import Rows, print_report, table
from hotset.engine.config import Config
from hotset.host.memory import format_size

_MODEL_HELP = "The model to watch. By default a small random one, made on the spot."


@with_flags(Config)
def doctor(
    model: Annotated[str | None, typer.Option("--model", "-m", metavar="MODEL", help=_MODEL_HELP)] = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Describe and measure this machine, and watch where the threads run."""
    from hotset.measure.ceilings import Ceilings
    from hotset.measure.doctor import examine

    report = examine(model, options)
    if as_json:
        print(json.dumps(report))
        return
    ceilings = [(f"  {name}", text) for name, text in Ceilings(**report["ceilings"]).rows()]
    rows = [*machine_rows(report), ("ceilings", ""), *ceilings, *thread_rows(report)]
    print_report(table(rows), "" if report["warnings"] else "No problem was found.", warnings=report["warnings"])


def machine_rows(report: Mapping[str, Any]) -> Rows:
    host = report["host"]
    limits = report["limits"]
    huge = report["huge_pages"]
    gpu = report["gpu"]
    memory = f"{host['RAM']}, {format_size(limits['available_memory'])} of it free"
    if limits["cgroup_memory_left"] is not None and limits["cgroup_memory_left"] <= limits["available_memory"]:
        memory += " under the control group's limit"
    pages = "{mode}, defrag {defrag}".format_map(huge) if huge["mode"] else "not offered"
    if huge["bytes_used"] is not None:
        pages += f"; the decode had {format_size(huge['bytes_used'])} on them"
    described = report["no_gpu_reason"] or (
        f"cuda:{gpu['index']}, {gpu['name']}, capability {gpu['capability'] / 10}, "
        f"{format_size(gpu['free'])} free of {format_size(gpu['total'])}; driver {gpu['driver']}"
    )
    return [
        ("version", report["version"]),
        ("processor", host["processor"]),
        ("cores", host["cores"]),
        ("allowed CPUs", ranges(limits["cpus"])),
        ("NUMA nodes", str(report["numa_nodes"] or "unknown")),
        ("RAM", memory),
        ("lockable RAM", "no limit" if limits["locked_memory"] is None else format_size(limits["locked_memory"])),
        ("instruction sets", ", ".join(report["isas"])),
        ("huge pages", pages),
        ("GPU", described),
    ]


def thread_rows(report: Mapping[str, Any]) -> Rows:
    decode = "{model} on {device}, {isa}".format_map(report["decode"])
    if report["threads"] is None:
        return [("threads", f"decoding {decode}; this system does not say where they run")]
    rows = [("threads", f"decoding {decode}; {report['samples']} samples")]
    for name, cpus in report["threads"].items():
        places = [f"CPU {cpu} ({share:.0%})" for cpu, share in cpus.items()]
        more = f" and {len(places) - 4} more" if len(places) > 4 else ""
        rows.append((f"  {name}", ", ".join(places[:4]) + more or "never seen running"))
    return rows


def ranges(numbers: Sequence[int]) -> str:
    """Writes ascending numbers, in the form 0-3,8."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
