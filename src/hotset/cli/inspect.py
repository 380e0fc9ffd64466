"""`hotset inspect`: shows what a model is and where each part would go."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotset.cli.config_file import ConfigFile, ConfigFlag, ModelTable, read_config
from hotset.cli.flags import JsonFlag, ModelFlag, plan_only, with_flags
from hotset.cli.output import Rows, table
from hotset.engine.config import Config, Reasoning, Sampling, as_flags, recommended_sampling
from hotset.engine.options import flag_name
from hotset.host.memory import format_size
from hotset.server.config import Hosting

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
    "tower": "vision tower",
    "expert_cache": "hot set",
    "margin": "left free",
}


@with_flags(Config)
def inspect(model: ModelFlag = None, config: ConfigFlag = None, as_json: JsonFlag = False, **flags: Any) -> None:
    """Show what a model is, where each part would go, and where each setting came from. Loads no weights."""
    from hotset.engine.loading.calibration import load_calibration

    config_file = read_config(config)
    own = config_file.table_for(model)
    options = config_file.settings(own, Config) | flags
    file, loaded, device = plan_only(own.model, options)
    saved = None if options.get("calibration") == "off" else load_calibration(file, device)
    report = describe_model(file, loaded) | describe_plan(device) | {"calibration": describe_saved(saved, options)}
    report["config"] = config_file.path and str(config_file.path)
    layers = setting_layers(file, report["calibration"], config_file, own) | {"flag": flags}
    report["settings"] = describe_settings(layers)
    print(json.dumps(report) if as_json else table([*report_rows(report), *setting_rows(report, own)]))


def setting_layers(
    file: "ModelFile", saved: dict[str, Any] | None, config: ConfigFile, own: ModelTable
) -> dict[str, Mapping[str, Any]]:
    """Gives the settings of each source but the flags. A later source overrides an earlier one."""
    defaults = vars(Config()) | vars(Sampling()) | vars(Reasoning()) | vars(Hosting())
    recommended = vars(recommended_sampling(file.metadata))
    calibrated = saved["settings"] if saved and not saved["stale"] else {}
    return {
        "default": defaults,
        "model_file": {name: value for name, value in recommended.items() if value != defaults[name]},
        "calibration": {name: value for name, value in calibrated.items() if saved and name not in saved["overridden"]},
        "config": {name: value for name, value in config.shared.items() if name in defaults},
        "config_table": own.settings,
    }


def describe_settings(layers: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {
        name: {
            "value": str(value) if isinstance(value, Path) else "never" if value == math.inf else value,
            "source": source,
        }
        for source, settings in layers.items()
        for name, value in settings.items()
    }


def setting_rows(report: dict[str, Any], own: ModelTable) -> Rows:
    """Lists the settings that are not hotset's defaults."""
    sources = {
        "model_file": "the model's file",
        "calibration": "calibration",
        "config": "the config file",
        "config_table": f"the config file, [models.{''.join(own.names[:1])}]",
        "flag": "the command line",
    }
    rows = [("config file", report["config"] or "none")]
    for name, setting in report["settings"].items():
        if setting["source"] in sources:
            value = setting["value"]
            shown = as_flags({name: value}).removeprefix(f"{flag_name(name)} ")
            if isinstance(value, bool):
                shown = "on" if value else "off"
            rows.append((f"  {flag_name(name)}", f"{shown}, from {sources[setting['source']]}"))
    return rows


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
        "mmproj": model.mmproj and str(model.mmproj),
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
    stages = []
    for stage in device.stages:
        layers = stage.segment.layers
        own = {"device": stage.device.name, "first_layer": layers.start, "layers": len(layers)}
        stages.append(own | {"card": describe_plan(stage.device)["card"]})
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
    } | ({"stages": stages} if stages else {})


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
        ("vision tower", report["mmproj"] or "none, so it reads only text"),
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
    cached_experts = 0
    for stage in report.get("stages", [report]):
        if "first_layer" in stage:
            first = stage["first_layer"]
            rows += [(f"layers {first} to {first + stage['layers'] - 1}", stage["device"])]
        if gpu := stage["card"]:
            rows += [("GPU", f"{gpu['name']}, {format_size(gpu['free'])} free of {format_size(gpu['total'])}")]
            rows += parts(gpu["bytes"])
            cached_experts += gpu["cached_experts"]
    if report["card"] and report["total_experts"]:
        rows += [("hot set", f"{cached_experts} of {report['total_experts']} experts")]
    return rows
