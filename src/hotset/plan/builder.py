"""Records a plan, and hands out a file's settings and tensors only once they are checked."""

import math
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
        self._ops: list[Op] = []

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

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self._file.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            raise self.damaged(f"the tensor {name}.weight is missing")
        return self._file.tensors[f"{name}.weight"].shape

    def tensor(self, name: str, *shape: int) -> Tensor:
        if (found := self.shape(name)) != shape:
            raise self.damaged(f"{name}.weight has shape {list(found)}, where the header implies {list(shape)}")
        self._unused.pop(f"{name}.weight", None)
        return self._file.tensors[f"{name}.weight"]

    def add(self, *ops: Op) -> None:
        self._ops += ops

    def finish(self) -> Plan:
        """Refuses a file with tensors left over: running without them would give wrong answers."""
        if self._unused:
            more = f" and {len(self._unused) - 1} more" if len(self._unused) > 1 else ""
            raise self.unsupported(f"the tensor {next(iter(self._unused))!r}{more}")
        return Plan(tuple(self._ops))

    def damaged(self, cause: str) -> HotsetError:
        return damaged(self._file.path, cause)

    def unsupported(self, feature: str) -> HotsetError:
        return HotsetError(
            f"{self._file.path}: the model has {feature}, which hotset's {self._family} does not implement. "
            "Use a model without it."
        )
