"""What a backend offers before it is open: finding its device, planning memory, and opening."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from hotset.backends.base import Backend
from hotset.backends.hardware import Gpu
from hotset.backends.memory import MemoryPlan, Options
from hotset.experts.saved import SavedHotSet
from hotset.host.placement import Placement
from hotset.plan.ops import Plan


@dataclass(frozen=True)
class DeviceChoice:
    """Where a model is to run, and in how much memory."""

    backend: str  # its name in the registry
    isa: str
    memory: MemoryPlan
    gpu: Gpu | None = None

    @property
    def name(self) -> str:
        return self.backend if self.gpu is None else f"{self.backend}:{self.gpu.index}"


class Provider(ABC):
    """One backend's entry in the registry. Each method raises HotsetError with the cause and the remedy."""

    @abstractmethod
    def probe(self, index: int | None) -> Gpu | None:
        """Finds the GPU of that index, or else the best one. Returns None if the backend needs no GPU."""

    @abstractmethod
    def plan(self, name: str, plan: Plan, context: int, gpu: Gpu | None, options: Options, ram: int) -> MemoryPlan:
        """Plans memory for a model whose own limit is `context`, with `ram` bytes free. Reads no weights."""

    @abstractmethod
    def open(
        self, plan: Plan, device: DeviceChoice, options: Options, placement: Placement, saved: SavedHotSet | None
    ) -> Backend:
        """Loads the weights. Call it on the thread that will run the backend."""

    def describe_driver(self) -> str:
        return ""
