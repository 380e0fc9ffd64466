"""`hotset inspect`: shows what a model is and where each part would go."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Any

from hotset.cli.flags import JsonFlag, ModelFlag, model_or_default, plan_only, with_flags
from hotset.cli.output import Rows, table
from hotset.engine.config import Config, as_flags
from hotset.engine.options import flag_name
from hotset.host.memory import format_size

if TYPE_CHECKING:
    from hotset.backends.provider import DeviceChoice
    from hotset.engine.loading.calibration import Calibration
    from hotset.models import Model
    from hotset.weights.gguf import ModelFile

PARTS = {
    "dense": "dense weights",
    "kv": "KV cache",
    "state": "state, sliding KV",
    "prefix_cache": "prefix cache",
    "expert_cache": "hot set",
    "margin": "left free",
}


@with_flags(Config)
def inspect(model: ModelFlag = None, as_json: JsonFlag = False, **options: Any) -> None:
    """Show what a model is and where each part would go. Loads no weights."""
    from hotset.engine.loading.calibration import load_calibration

    file, loaded, device = plan_only(model_or_default(model), options)
    saved = None if options.get("calibration") == "off" else load_calibration(file, device)
    report = describe_model(file, loaded) | describe_plan(device) | {"calibration": describe_saved(saved, options)}
    print(json.dumps(report) if as_json else table(report_rows(report)))


def describe_model(file: "ModelFile", model: "Model") -> dict[str, Any]:
    formats: Counter[str] = Counter()
    for tensor in file.tensors.values():
        formats[tensor.format.name] += tensor.nbytes
    layers = model.plan.expert_layers
    return {
        "name": model.name,
        "path": str(file.path),
        "family": model.family,
        "file_bytes": file.size,
        "format_bytes": dict(formats.most_common()),
        "layers": model.layers,
        "experts": len(layers[0].experts) if layers else None,
        "experts_used": layers[0].ids.width if layers else None,
        "total_experts": sum(len(layer.experts) for layer in layers),
        "expert_bytes": model.plan.expert_bytes,
        "vocabulary": model.vocabulary,
        "model_context": model.context,
    }


def describe_plan(device: "DeviceChoice") -> dict[str, Any]:
    limits = device.memory.limits
    layout = device.memory.gpu
    gpu = None
    if device.gpu is not None and layout is not None:
        gpu = {
            "name": device.gpu.name,
            "free": device.gpu.free,
            "total": device.gpu.total,
            "cached_experts": layout.cached_experts,
            "bytes": {
                "dense": layout.dense_bytes,
                "expert_cache": layout.cache_bytes,
                "scratch": layout.scratch_bytes,
                "kv": layout.kv_bytes,
                "state": layout.state_bytes,
                "margin": layout.margin,
            },
        }
    return {
        "device": device.name,
        "isa": device.isa,
        "context": limits.context,
        "window_rows": limits.capacity.rows,
        "kv_pages": limits.capacity.pages,
        "parallel": limits.parallel,
        "checkpoints": limits.checkpoints if limits.capacity.states or limits.capacity.sliding_pages else None,
        "ram": {"free": device.memory.available, "bytes": device.memory.ram},
        "expert_ram": device.memory.expert_ram,
        "card": gpu,
    }


def describe_saved(saved: "Calibration | None", given: dict[str, Any]) -> dict[str, Any] | None:
    if saved is None:
        return None
    return {"settings": saved.settings, "overridden": saved.overridden(given), "stale": saved.changes}


def calibration_text(saved: dict[str, Any] | None) -> str:
    if saved is None:
        return "none in use; see `hotset calibrate`"
    text = as_flags(saved["settings"]) or "nothing beat the defaults"
    if saved["stale"]:
        return f"{text} (stale, so unused: {'; '.join(saved['stale'])})"
    if saved["overridden"]:
        return f"{text} (overridden: {', '.join(map(flag_name, saved['overridden']))})"
    return text


def report_rows(report: dict[str, Any]) -> Rows:
    def parts(sizes: dict[str, int]) -> Rows:
        return [(f"  {PARTS.get(part, part)}", f"{format_size(size):>10}") for part, size in sizes.items() if size]

    experts = "{experts} experts each, {experts_used} used a token" if report["experts"] else "dense"
    rows = [
        ("model", "{name} ({family})".format_map(report)),
        ("file", f"{report['path']}, {format_size(report['file_bytes'])}"),
        ("formats", ", ".join(f"{name} {format_size(size)}" for name, size in report["format_bytes"].items())),
        ("layers", f"{report['layers']}, {experts.format_map(report)}"),
        ("vocabulary", str(report["vocabulary"])),
        ("device", "{device}, {isa}".format_map(report)),
        ("calibration", calibration_text(report["calibration"])),
        ("context", "{context} tokens (the model's own is {model_context})".format_map(report)),
        ("batch", "up to {window_rows} rows, from up to {parallel} requests".format_map(report)),
        ("RAM", f"{format_size(report['ram']['free'])} free; KV and the prefix cache take theirs as they fill"),
        *parts(report["ram"]["bytes"]),
    ]
    if report["checkpoints"] is not None:
        rows += [("state checkpoints", "up to {checkpoints}, in the prefix cache".format_map(report))]
    if report["expert_ram"] is not None:
        rows += [("disk", f"{format_size(report['expert_bytes'])} of experts, read as they are needed")]
    if gpu := report["card"]:
        rows += [("GPU", f"{gpu['name']}, {format_size(gpu['free'])} free of {format_size(gpu['total'])}")]
        rows += parts(gpu["bytes"])
        if report["total_experts"]:
            rows += [("hot set", f"{gpu['cached_experts']} of {report['total_experts']} experts")]
    return rows
