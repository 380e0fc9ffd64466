"""The CUDA kernels' source: where it lies, each kernel's signature, and the headers that Python generates."""

import re
from functools import cache
from pathlib import Path

from hotset.backends.gpu.launch import Kernel, Kind, Signature
from hotset.weights.codebooks import CODEBOOKS, codebook

SOURCES = Path(__file__).parent / "kernels"

_SCALAR_KINDS = {"int": Kind.INT, "u64": Kind.INT64, "float": Kind.FLOAT}


@cache
def kernel(name: str, **defines: str | int) -> Kernel:
    """The function `name` of kernels/`name`.cu, compiled with these macros."""
    return Kernel(name, tuple(defines.items()), _signature(name))


def define_flags(kernel: Kernel) -> list[str]:
    return [f"-D{name}={value}" for name, value in kernel.defines]


@cache
def codebooks_header() -> str:
    """The text of codebooks.h: each table as words of four values. A kernel keeps only those that it reads."""
    tables = {name: ",".join(map(hex, codebook(name).ravel().view("<u4").tolist())) for name in CODEBOOKS.values()}
    return "".join(f"TABLE u32 {name}_BOOK[] = {{{words}}};\n" for name, words in tables.items())


@cache
def _signature(name: str) -> Signature:
    """Parse the declaration `KERNEL(threads) name(type parameter, ...)`."""
    source = (SOURCES / f"{name}.cu").read_text()
    [declarations] = re.findall(rf"^KERNEL\([^)]*\)\s+{name}\(([^)]*)\)", source, re.MULTILINE)
    parameters = {}
    for declaration in declarations.split(","):
        c_type, parameter = declaration.strip().rsplit(maxsplit=1)
        parameters[parameter] = Kind.POINTER if c_type.endswith("*") else _SCALAR_KINDS[c_type]
    return Signature(parameters)
