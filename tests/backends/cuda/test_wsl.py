"""A driver like that of WSL2, which holds launches back until it is asked about them, and pins little."""

import math
import mmap
from concurrent.futures import Future
from contextlib import closing

import numpy as np
import pytest

from hotset import LLM
from hotset.backends.gpu.device import OutOfMemoryError
from hotset.backends.gpu.pinning import DRIVER_PINNED_BYTES, pin_while_allowed
from hotset.host.arena import Arena
from support import emulator
from support.gpus import feed, open_cuda, open_device, row_errors

FLOAT_ERROR = 3e-3


class HoldingDevice(emulator.EmulatedDevice):
    """Starts nothing that is queued until a flush or a wait."""

    def __init__(self):
        super().__init__()
        self._gate = Future()

    def flush(self):
        self._gate.set_result(None)
        self._gate = Future()

    def download(self, *arguments):
        self.flush()
        gate, self._gate = self._gate, None
        super().download(*arguments)
        self._gate = gate

    def await_event(self, event):
        self.flush()
        super().await_event(event)

    def finish(self):
        self.flush()
        super().finish()

    def close(self):
        self.flush()
        super().close()

    def _queue(self, stream, function, *arguments):
        if self._gate:
            super()._queue(stream, self._gate.result)
        return super()._queue(stream, function, *arguments)


@pytest.fixture
def kind(monkeypatch):
    monkeypatch.setattr(emulator, "EmulatedDevice", HoldingDevice)
    return "emulated"


def test_the_doorbell_is_not_kept_waiting_by_held_launches(kind, case, caplog):
    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25, pcie_frac=0.5)) as backend:
        logits, counters = feed(backend, case.plan, case.tokens, [1, 1, 12, 1])
    assert "lost each other" not in caplog.text
    assert counters["pool_bytes"] > 0
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_nor_in_steps_that_overlap(gpu_in_use, case, caplog):
    options = {"expert_cache": "2M", "pool_workers": 1, "pcie_frac": 0.5, "spec": "off", "warm_start": "off"}
    with LLM(case.path, device="cuda", ctx=64, **options) as llm:
        result = llm.generate(case.tokens[:1].tolist(), max_tokens=4, temperature=0, ignore_eos=True)
    assert "lost each other" not in caplog.text
    assert result.tokens[0] == case.logits[0].argmax()


def test_kernels_are_loaded_before_experts_are_pinned(kind, case, monkeypatch):
    calls = []
    monkeypatch.setattr(HoldingDevice, "prepare", lambda self, kernels: calls.append("prepare"))
    open_cuda(kind, case.plan, case.capacity, cached=0.25, refuse=lambda call, size: calls.append(call)).close()
    assert calls[calls.index("pin") - 1 :] == ["prepare", *["pin"] * 4]


@pytest.mark.parametrize(("pages", "count"), [(-1, 0), (0, 0), (2, 2), (3, 3), (9, 3)])
def test_the_driver_is_left_some_pinned_memory_even_if_all_else_would_fit(kind, pages, count):
    def refuse(call, size):
        return sum(array.nbytes for array in device._pinned) + size > DRIVER_PINNED_BYTES + pages * mmap.PAGESIZE

    arrays = np.split(Arena(3 * mmap.PAGESIZE).array, 3)
    _, device = open_device(kind, refuse=refuse)
    with closing(device):
        assert len(pin_while_allowed(device, arrays)) == len(device._pinned) == count


def test_every_stage_gets_the_pinned_memory_that_it_needs_before_any_pins_experts(gpu_in_use, case, monkeypatch):
    """The limit would hold the first stage's experts, or else the second's buffers."""
    held, pin = [], HoldingDevice._map
    options = {"device": "cuda:0,0", "expert_cache": 0, "ctx": 64, "pool_workers": 0, "warm_start": "off"}

    def limited(self, array):
        if sum(held) + array.nbytes > limit:
            raise OutOfMemoryError("No more may be pinned.")
        held.append(array.nbytes)
        return pin(self, array)

    monkeypatch.setattr(HoldingDevice, "_map", limited)
    limit = math.inf
    LLM(case.path, **options).close()
    limit = sum(held) - case.plan.expert_bytes - 2 * DRIVER_PINNED_BYTES
    held.clear()
    with LLM(case.path, **options) as llm:
        assert llm.engine.visit(lambda backend: [stage._mode.is_staged(0) for stage in backend.backends]) == [True] * 2
