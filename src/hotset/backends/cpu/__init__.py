"""The CPU backend: vector kernels on a pinned pool of threads."""

from hotset.backends.cpu.backend import CpuBackend, scratch_bytes
from hotset.host.isa import available_isas, choose_isa

__all__ = ["CpuBackend", "available_isas", "choose_isa", "scratch_bytes"]
