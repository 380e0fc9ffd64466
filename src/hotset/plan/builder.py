"""Records a plan, and hands out a file's settings and tensors only once they are checked."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hotset.host.errors import HotsetError
from hotset.plan.ops import Op, Plan
from hotset.weights.gguf import ModelFile
from hotset.weights.header import damaged
from hotset.weights.tensor import Tensor


class Builder:
    """Settings are named without the family's prefix, and tensors without `.weight`."""

    def __init__(self, file: ModelFile, family: str) -> None:
        self._file, self._family = file, family
        self._unused = dict.fromkeys(file.tensors)
        self._passes: list[list[Op]] = [[]]

    def setting(self, key: str, default: object = None) -> Any:
        """A value as it is stored. One that is given for each layer must be the same in all."""
        value = self._file.metadata.get(f"{self._family}.{key}", default)
        if value is None:
            raise self.damaged(f"the key {self._family}.{key} is missing")
        if isinstance(value, np.ndarray):
            if len(np.unique(value)) != 1:
                raise self.unsupported(f"a value of {self._family}.{key} for each layer")
            return value[0].item()
        return value

    def integers(self, key: str, least: int = 0) -> list[int] | None:
        """A list of at least `least` whole numbers or booleans, or None if the key holds no list."""
        value = self._file.metadata.get(f"{self._family}.{key}")
        if not isinstance(value, np.ndarray):
            return None
        if value.dtype.kind not in "biu" or len(value) < least or (value < 0).any():
            raise self.damaged(f"{self._family}.{key} is not a list of {least} or more whole numbers")
        return [int(one) for one in value]

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.setting(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.damaged(f"{self._family}.{key} is {value!r:.40}, not a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Writers store 0 for one that is not set."""
        value = self.setting(key, default) or default
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.damaged(f"{self._family}.{key} is not a positive number")
        return float(value)

    def require(self, key: str, *allowed: object) -> None:
        """Refuses a setting that is present with any other value, since the plan would ignore it."""
        if (value := self.setting(key, allowed[0])) not in allowed:
            raise self.unsupported(f"{self._family}.{key} = {value!r:.40}")

    def has(self, name: str, suffix: str = ".weight") -> bool:
        return name + suffix in self._file.tensors

    def shape(self, name: str, suffix: str = ".weight") -> tuple[int, ...]:
        if not self.has(name, suffix):
            raise self.damaged(f"the tensor {name}{suffix} is missing")
        return self._file.tensors[name + suffix].shape

    def tensor(self, name: str, *shape: int, suffix: str = ".weight") -> Tensor:
        if (found := self.shape(name, suffix)) != shape:
            raise self.damaged(f"{name}{suffix} has shape {list(found)}, where the header implies {list(shape)}")
        self._unused.pop(name + suffix, None)
        return self._file.tensors[name + suffix]

    def vector(self, name: str, *shape: int, suffix: str = ".weight") -> Tensor:
        """A tensor that is not multiplied as a matrix, made flat. It may be stored flat, or with axes of length 1."""
        found, size = self.shape(name, suffix), math.prod(shape)
        fits = [axis for axis in found if axis > 1] in ([axis for axis in shape if axis > 1], [size])
        return replace(self.tensor(name, *(found if fits else shape), suffix=suffix), shape=(size,))

    def pass_over(self, prefix: str) -> None:
        """The plan is right without the tensors whose names start so."""
        self._unused = {name: None for name in self._unused if not name.startswith(prefix)}

    def add(self, *ops: Op) -> None:
        self._passes[-1] += ops

    def begin_draft(self) -> None:
        """Later ops go to `Plan.draft`."""
        self._passes.append([])

    def added(self, kind: type) -> int:
        return sum(isinstance(op, kind) for ops in self._passes for op in ops)

    def finish(self) -> Plan:
        """Refuses a file with tensors left over: running without them would give wrong answers."""
        if self._unused:
            more = f" and {len(self._unused) - 1} more" if len(self._unused) > 1 else ""
            raise self.unsupported(f"the tensor {next(iter(self._unused))!r}{more}")
        return Plan(*map(tuple, self._passes))

    def damaged(self, cause: str) -> HotsetError:
        return damaged(self._file.path, cause)

    def unsupported(self, feature: str) -> HotsetError:
        return HotsetError(
            f"{self._file.path}: the model has {feature}, which hotset's {self._family} does not implement. "
            "Use a model without it."
        )
