"""`hotset doctor`: describes and measures this machine."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import typer

from hotset.cli.flags import JsonFlag, with_flags
from hotset.cli.output import Rows, columns, paragraph, table
from hotset.engine.config import Config
from hotset.host.memory import format_size

_MODEL_HELP = "The model to watch. By default a small random one, made on the spot."


@with_flags(Config)
def doctor(
    model: Annotated[str | None, typer.Option("--model", "-m", metavar="MODEL", help=_MODEL_HELP)] = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Check and measure this machine, and say what to fix and which models would fit."""
    from hotset.measure.ceilings import Ceilings
    from hotset.measure.doctor import examine

    report = examine(model, options)
    if as_json:
        print(json.dumps(report))
        return
    version, *facts = machine_rows(report)
    ceilings = [("RAM read" if name == "RAM" else name, text) for name, text in Ceilings(**report["ceilings"]).rows()]
    threads, *places = thread_rows(report)
    rows = [*unmarked([version]), *marked([*facts, *ceilings, threads], report["to_fix"]), *unmarked(places)]
    remedies = [paragraph(f"To fix, {fact}: {text}") for fact, texts in report["to_fix"].items() for text in texts]
    models = f"What would fit now, with a context of 32,768 tokens:\n{columns(model_rows(report))}"
    print(table(rows), models, "\n".join(remedies) or "No problem was found.", sep="\n\n")


def marked(rows: Rows, to_fix: Collection[str]) -> Rows:
    """Puts a verdict before each fact."""
    return [(f"{'FIX' if label in to_fix else 'ok':<5}{label}", value) for label, value in rows]


def unmarked(rows: Rows) -> Rows:
    return [(" " * 5 + label, value) for label, value in rows]


def model_rows(report: Mapping[str, Any]) -> list[list[str]]:
    def verdict(fit: Mapping[str, Any]) -> str:
        where = "on the CPU alone" if fit["device"] == "cpu" else "on the GPU and the CPU together"
        if fit["experts"] == "disk":
            now = "runs from disk, more slowly" if fit["runs"] else "does not fit"
            return f"{now}; with {format_size(fit['lacking_ram'])} more RAM it would fit {where}"
        return "fits on the GPU alone" if fit["experts"] == "gpu" else f"fits {where}"

    return [[f"  {fit['model']}", fit["quant"], verdict(fit)] for fit in report["models"]]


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
