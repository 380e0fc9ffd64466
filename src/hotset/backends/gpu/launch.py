"""Kernels and their launches, as plain values. Arguments are given by name and checked against the signature."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Integral
from operator import itemgetter
from typing import NamedTuple

Argument = int | float


class Kind(Enum):
    """A parameter's type. Its value is the `struct` format of an eight-byte cell, which refuses what does not fit."""

    POINTER = "Q"
    INT = "i4x"
    INT64 = "q"
    FLOAT = "f4x"

    def accepts(self, value: object) -> bool:
        if self is Kind.FLOAT:
            return isinstance(value, float)
        if isinstance(value, bool):
            return self is Kind.INT
        return isinstance(value, Integral)


class Signature:
    """A kernel's parameters, in the order of its declaration."""

    def __init__(self, parameters: Mapping[str, Kind]) -> None:
        self.parameters = parameters
        self.cells = struct.Struct("<" + "".join(kind.value for kind in parameters.values()))
        self.places = {parameter: place for place, parameter in enumerate(parameters)}
        self._pick = itemgetter(*parameters)
        self._checked_types: set[tuple[type, ...]] = set()

    def bind(self, name: str, named: Mapping[str, Argument]) -> tuple[Argument, ...]:
        """Put the arguments of kernel `name` in order. Each combination of types is checked only once."""
        count = len(self.parameters)
        if len(named) != count:
            raise self._wrong_names(name, named)
        try:
            arguments: tuple[Argument, ...] = self._pick(named) if count > 1 else (self._pick(named),)
        except KeyError:
            raise self._wrong_names(name, named) from None
        types = tuple(map(type, arguments))
        if types not in self._checked_types:
            for parameter, kind in self.parameters.items():
                if not kind.accepts(named[parameter]):
                    raise TypeError(f"{name}: `{parameter}` is of kind {kind.name}, and was given {named[parameter]!r}")
            self._checked_types.add(types)
        return arguments

    def _wrong_names(self, name: str, named: Mapping[str, Argument]) -> TypeError:
        missing = [parameter for parameter in self.parameters if parameter not in named]
        unknown = [argument for argument in named if argument not in self.parameters]
        return TypeError(f"{name}: missing arguments {missing}, unknown arguments {unknown}")


@dataclass(frozen=True, eq=False)
class Kernel:
    """A GPU function, compiled with these macros. Compared by identity: its backend makes just one of each."""

    name: str
    defines: tuple[tuple[str, str | int], ...]
    signature: Signature
    shared_bytes: int = 0  # of dynamic shared memory, for each thread block

    def __repr__(self) -> str:
        return f"Kernel({self.name}, {dict(self.defines)})"

    def launch(self, grid: tuple[int, ...], threads: int, /, **named: Argument) -> "Launch":
        """Describe a launch, with a value for every parameter. A null pointer is 0."""
        return Launch(self, grid, threads, self.signature.bind(self.name, named))


class Launch(NamedTuple):
    """One call of a kernel, as `Kernel.launch` makes it."""

    kernel: Kernel
    grid: tuple[int, ...]  # thread blocks, in one to three dimensions
    threads: int  # in a thread block
    arguments: tuple[Argument, ...]  # in the signature's order

    @property
    def grid3(self) -> tuple[int, ...]:
        return (*self.grid, 1, 1)[:3]

    def resized(self, grid: tuple[int, ...], /, **counts: int) -> "Launch":
        """The same call on another grid, and with these arguments changed."""
        kernel, _, threads, arguments = self
        if counts:
            changed = list(arguments)
            for name, count in counts.items():
                changed[kernel.signature.places[name]] = count
            arguments = tuple(changed)
        return Launch(kernel, grid, threads, arguments)


def blocks(items: int, per_block: int) -> int:
    """How many blocks hold that many items: a division, rounded up."""
    return -(-items // per_block)
