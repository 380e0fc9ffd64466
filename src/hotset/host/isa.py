"""The instruction set that the kernels use."""

from hotset import _native
from hotset.host.errors import HotsetError

ISAS = ("portable", "avx2", "avx-vnni", "avx512-vnni", "neon")


def available_isas() -> list[str]:
    """Lists the instruction sets that this machine can run, slowest first."""
    return _native.available_isas()


def choose_isa(name: str | None) -> str:
    """Returns `name` if this machine can run it, or with no name the best that it can."""
    available = available_isas()
    if name is None:
        return available[-1]
    wanted = name.lower().replace("_", "-")
    if wanted in available:
        return wanted
    cause = "needs instructions that this CPU lacks" if wanted in ISAS else "is not an instruction set that hotset has"
    raise HotsetError(f"--isa {name} {cause}. Choose one of {', '.join(available)}, or leave it out.")
