"""Which well-known models would fit on a machine. Pure: it is told what is free."""

from dataclasses import dataclass

from hotset.backends.gpu.layout import DESKTOP_MARGIN
from hotset.backends.hardware import Gpu
from hotset.backends.memory import RESERVE

_GIB = 1 << 30


@dataclass(frozen=True)
class Needs:
    """A row of the table in docs/models.md. Sizes are in GiB, for a context of 32,768 tokens."""

    model: str
    quant: str
    file: float
    least_vram: float
    ram: float  # beside a GPU
    kv: float
    unloaded: float = 0.0  # of the file
    dense: bool = False  # it has no experts, and only those can stay on disk


@dataclass(frozen=True)
class Fit:
    model: str
    quant: str
    device: str  # gpu or cpu
    experts: str  # the furthest place that some lie in, or a dense model's layers: gpu, ram or disk
    lacking_ram: int = 0  # the bytes that would keep them off the disk
    runs: bool = True  # false if RAM is short even with every expert on disk


KNOWN = (
    Needs("Granite 3.1 1B-A400M", "Q4_K", 0.7, 2.5, 0.7, 1.5),
    Needs("Qwen3-8B", "Q4_K", 4.4, 10, 0.4, 4.5, dense=True),
    Needs("gpt-oss-20b", "MXFP4", 11.3, 3, 10.1, 0.8),
    Needs("GLM-4.7-Flash", "Q4_K", 15.8, 4, 14.8, 1.7),
    Needs("Qwen3.6/3.8-27B", "Q4_K", 14.4, 18.5, 0.7, 2.0, dense=True),
    Needs("Gemma 4 26B-A4B", "Q4_K", 16.9, 4, 15.6, 0.6),
    Needs("Inkling 2 Mini", "IQ4_NL", 14.5, 4, 13.3, 1.0),
    Needs("Qwen3-30B-A3B", "Q4_K", 16.1, 5, 15.4, 3.0),
    Needs("Qwen3.5/3.6-35B-A3B", "Q4_K", 18.4, 3.5, 17.2, 0.6),
    Needs("Mixtral 8x7B", "Q4_K", 24.5, 6.5, 23.9, 4.0),
    Needs("Kolibri 1", "Q4_K", 41.2, 3.5, 39.8, 0.6),
    Needs("Qwen3-Coder-Next", "Q4_K", 42.0, 4, 40.7, 0.8),
    Needs("Qwen3.8-Flash-Next", "IQ3_XXS", 70.9, 7, 40.4, 0.9, unloaded=26.8),
    Needs("gpt-oss-120b", "MXFP4", 59.0, 4, 57.4, 1.1),
    Needs("GLM-4.5-Air", "Q4_K", 71.7, 11, 68.1, 5.8),
    Needs("MiniMax M2", "Q4_K", 120.1, 11, 118.1, 7.8),
    Needs("DeepSeek-V4-Flash", "MXFP4", 144.5, 8.5, 137.7, 0.2),
    Needs("GLM-5.3-Flash", "IQ4_XS", 159.7, 12, 151.3, 0.5),
)


def fit(needs: Needs, gpu: Gpu | None, free_ram: int) -> Fit:
    vram = (gpu.free + gpu.driver_bytes - DESKTOP_MARGIN) / _GIB if gpu else 0  # as --vram counts it
    experts = 0 if needs.dense else needs.ram
    if vram >= needs.least_vram + experts:
        return Fit(needs.model, needs.quant, "gpu", "gpu")
    on_cpu_alone = needs.file - needs.unloaded + needs.kv
    beside_gpu = needs.ram + max(needs.least_vram - vram, 0)  # the CPU takes the layers that the GPU has no room for
    device, ram = ("gpu", beside_gpu) if gpu and beside_gpu < on_cpu_alone else ("cpu", on_cpu_alone)
    lacking = max(round(ram * _GIB) + RESERVE - free_ram, 0)
    return Fit(needs.model, needs.quant, device, "disk" if lacking else "ram", lacking, runs=lacking <= experts * _GIB)
