"""From the settings to a backend: plans the model, chooses between the CPU and a GPU, and builds."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hotset.backends.base import Backend
from hotset.backends.cpu import CpuBackend, choose_isa, scratch_bytes
from hotset.engine.config import Config
from hotset.engine.loading.memory import MemoryPlan, plan_for_cpu, plan_for_gpu, replan_expert_ram
from hotset.engine.loading.tiers import describe_tier
from hotset.experts.saved import SavedHotSet
from hotset.experts.trace import TraceWriter
from hotset.host.errors import HotsetError
from hotset.host.memory import available_memory
from hotset.host.placement import place_threads
from hotset.models import Model, load_model
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.plan.ops import Plan
from hotset.weights.gguf import ModelFile
from hotset.weights.locate import locate_mtp

if TYPE_CHECKING:
    from hotset.backends.cuda.gpus import Gpu

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeviceChoice:
    isa: str
    memory: MemoryPlan
    gpu: "Gpu | None" = None

    @property
    def name(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu.index}"


def plan_model(name: str, file: ModelFile, config: Config) -> Model:
    """The MTP layer takes memory, so it is planned only if it may draft."""
    mtp: ModelFile | bool = config.spec in ("auto", "mtp") and config.spec_window > 1
    if mtp and config.mtp:
        mtp = ModelFile.open(locate_mtp(config.mtp, progress=True))
    try:
        model = load_model(file, kv=config.kv, mtp=mtp)
    except HotsetError as error:
        if mtp is not True or config.spec != "auto":
            raise
        model = load_model(file, kv=config.kv)  # which raises again, unless the layer alone is at fault
        log.warning("Leaving out the MTP layer. %s", error)
    if config.spec == "mtp" and not (model.has_mtp or config.mtp):
        raise HotsetError(f"--spec mtp: {name} has no MTP layer. Give its file with --mtp, or use --spec auto.")
    return model


def choose_device(name: str, model: Model, config: Config) -> DeviceChoice:
    """Reads no weights. `name` stands for the model in messages."""
    isa, available, why_not = choose_isa(config.isa), available_memory(), None
    if config.device != "cpu":
        try:
            return _choose_gpu(name, model, config, isa, available)
        except HotsetError as error:
            if config.device != "auto":
                raise HotsetError(f"--device {config.device}: {error}") from error
            why_not = error
    memory = plan_for_cpu(name, model.plan, model.context, config, available, scratch_bytes)
    if why_not is not None:  # only now, so that a refusal is the one message
        log.info("Using the CPU. %s", why_not)
    return DeviceChoice(isa, memory)


def _choose_gpu(name: str, model: Model, config: Config, isa: str, available: int) -> DeviceChoice:
    from hotset.backends.cuda.gpus import choose_gpu

    index = config.device.partition(":")[2]
    gpu = choose_gpu(int(index) if index else None)

    from hotset.backends.gpu.layout import plan_gpu

    layout = plan_gpu(
        model.plan,
        gpu,
        model_context=model.context,
        ctx=config.ctx,
        vram=config.vram,
        expert_cache=config.expert_cache,
        deterministic=config.deterministic,
        parallel=min(config.parallel, MAX_DECODE_ROWS),
    )
    device = DeviceChoice(isa, plan_for_gpu(name, model.plan, layout, config, available), gpu)
    log.info("Using %s, %s.", device.name, gpu.name)
    if device.memory.limits.parallel < config.parallel:
        log.warning("On a GPU %d requests share a batch, and the others wait.", device.memory.limits.parallel)
    return device


def open_backend(plan: Plan, device: DeviceChoice, config: Config) -> Backend:
    trace = TraceWriter(config.trace_routing, plan) if config.trace_routing else None
    backend = _build_backend(plan, device, config)
    backend.trace = trace
    return backend


def _build_backend(plan: Plan, device: DeviceChoice, config: Config) -> Backend:
    placement = place_threads(config.pool_workers, config.pool_affinity)
    for warning in placement.warnings:
        log.warning("%s", warning)
    expert_ram, saved = device.memory.expert_ram, SavedHotSet(plan) if config.warm_start == "auto" else None
    if expert_ram is not None:
        log.info("%s", describe_tier(plan, config, expert_ram))
    if device.gpu is None or device.memory.gpu is None:
        return CpuBackend(
            plan, device.memory.limits.capacity, placement, device.isa, expert_ram=expert_ram, saved=saved
        )

    from hotset.backends.gpu.backend import CudaBackend

    def replan_ram() -> int | None:
        size = replan_expert_ram(plan.dense_tensors[0].path.name, plan, config, device.memory)
        if size is not None:
            log.info("%s", describe_tier(plan, config, size))
        return size

    return CudaBackend(
        plan,
        device.gpu,
        device.memory.gpu,
        placement,
        device.isa,
        pcie_frac=config.pcie_frac,
        transport=config.transport,
        expert_ram=expert_ram,
        replan_ram=replan_ram,
        saved=saved,
    )
