"""Memory that is refused, and a host that stops answering."""

import importlib
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from hotset import LLM, _native
from hotset.backends.base import Capacity
from hotset.backends.cuda.lowering.dense import dense_launches
from hotset.backends.gpu import mailbox, offload
from hotset.backends.gpu.device import CudaError, OutOfMemoryError
from hotset.backends.gpu.layout import plan_gpu
from hotset.backends.gpu.sizes import temporaries
from hotset.backends.memory import RESERVE
from hotset.experts.hot_set import EMPTY
from hotset.host.errors import HotsetError
from hotset.plan.batch import Batch, greedy_params
from support import emulator
from support.gpus import feed, open_cuda, row_errors

FLOAT_ERROR = 3e-3


def test_python_and_native_code_agree_on_the_mailbox():
    assert mailbox.MAIL.itemsize == _native.Doorbell.MAIL_BYTES


@pytest.mark.parametrize(
    "options", [{"pcie_frac": 0.5}, {"pcie_frac": 1, "transport": "plain"}, {"deterministic": True}]
)
def test_unpinned_experts_go_through_the_staging_buffer(kind, case, options, caplog):
    allowed = iter([True, True])  # the driver's reserve, and one layer

    def refuse(call, size):
        return call == "pin" and not next(allowed, False)

    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25, refuse=refuse, **options)) as backend:
        logits, counters = feed(backend, case.plan, case.tokens, [1, 1, 4, 30, 1])
    assert "Only 1 of 3 layers" in caplog.text
    assert counters["link_bytes"] > 0
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_a_failed_allocation_shrinks_the_hot_set(kind, case, caplog):
    def refuse(call, size):
        return call == "allocate" and 0.5 * case.plan.expert_bytes < size < 1.01 * case.plan.expert_bytes

    with closing(open_cuda(kind, case.plan, case.capacity, refuse=refuse)) as backend:
        logits, counters = feed(backend, case.plan, case.tokens, [1, 1, 4])
    assert "the hot set is 4 MiB, not 9" in caplog.text
    assert 0 < counters["expert_hits"] < counters["expert_uses"]
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def open_shrunk(case, monkeypatch, **options):
    """An LLM that planned to have every expert on the GPU, which then has room for half."""
    driver = importlib.import_module("hotset.backends.cuda.driver")
    open_driver = driver.Driver

    def open_refusing(gpu):
        def refusing(size):
            if 0.5 * case.plan.expert_bytes < size < 1.01 * case.plan.expert_bytes:
                raise OutOfMemoryError("The test refused this memory.")
            return allocate(size)

        device = open_driver(gpu)
        allocate = device.allocate
        device.allocate = refusing
        return device

    monkeypatch.setattr(driver, "Driver", open_refusing)
    return LLM(case.path, device="cuda", ctx=64, prefix_cache=0, pool_workers=0, warm_start="off", **options)


@pytest.mark.parametrize(("asked", "free", "most"), [(None, 3, 1), (0.25, 3, 0.25), (None, 0.5, 0.5)])
def test_a_hot_set_that_shrinks_keeps_to_the_ram_that_is_free_or_asked_for(
    gpu_in_use, case, monkeypatch, asked, free, most
):
    """Sizes are in shares of all the experts."""
    size = case.plan.expert_bytes
    others = RESERVE + plan_gpu(case.plan, gpu_in_use, model_context=64).host_bytes
    monkeypatch.setattr("hotset.engine.loading.devices.available_memory", lambda: others + int(free * size))
    monkeypatch.setattr("hotset.backends.gpu.ram.wave_bytes", lambda plan, rows: 0)
    with open_shrunk(case, monkeypatch, expert_ram=asked and int(asked * size)) as llm:
        assert llm.device.memory.gpu.host_expert_bytes == 0
        disk = llm.engine.visit(lambda backend: backend._model.disk)
        held = len(disk.hot_set.owner) / len(disk.hot_set.scores) if disk else 1
        assert 0.75 * most < held <= most
        assert row_errors(llm.logits(case.tokens[:4].tolist()), case.logits).max() < FLOAT_ERROR


def test_a_hot_set_that_shrinks_with_no_ram_left_is_refused(gpu_in_use, case, monkeypatch):
    others = RESERVE + plan_gpu(case.plan, gpu_in_use, model_context=64).host_bytes
    monkeypatch.setattr("hotset.engine.loading.devices.available_memory", lambda: others + 1000)
    with pytest.raises(HotsetError, match="too big for this machine's memory"):
        open_shrunk(case, monkeypatch)


def test_whatever_the_driver_answers_to_pinning_the_staging_buffer_is_used(kind, case, caplog):
    def refuse(call, size):
        if call == "pin":
            raise CudaError("The GPU failed (cuMemHostRegister: CUDA_ERROR_NOT_SUPPORTED).")

    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25, pcie_frac=1, refuse=refuse)) as backend:
        logits, counters = feed(backend, case.plan, case.tokens, [1, 1])
    assert "Only 0 of 3 layers" in caplog.text
    assert counters["link_bytes"] > 0
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


def test_an_op_with_no_kernel_is_an_error():
    class Novel:
        pass

    with pytest.raises(AssertionError, match="Novel"):
        list(dense_launches(Novel(), None, None))
    with pytest.raises(AssertionError, match="Novel"):
        temporaries(Novel(), Capacity(1, 1, 1))


def test_a_record_that_asks_for_nothing_is_fenced_and_tallied_too(kind, case):
    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.5, pcie_frac=1)) as backend:
        fences = emulator.system_fences() if kind == "emulated" else 0
        steps = 2 if kind == "emulated" else 2000
        for step in range(steps):
            _, counters = feed(backend, case.plan, case.tokens[step % 48 :], [1])
            mail = backend._mode.mail
            assert not (mail["asked"] & 3).any()
            assert (counters["expert_uses"], counters["expert_hits"]) == (12, 12 - mail["pulls"].sum())
    assert kind == "real" or emulator.system_fences() - fences == 3 * steps


def test_no_room_at_all_is_an_error(kind, case):
    with pytest.raises(OutOfMemoryError):
        open_cuda(kind, case.plan, case.capacity, refuse=lambda call, size: call == "allocate")


@pytest.fixture
def stalls(monkeypatch):
    """While `stalls.left` is positive, the host oversleeps the GPU's patience before it serves a whole step."""
    monkeypatch.setattr(offload, "PATIENCE_SECONDS", 0.2)
    state, real = SimpleNamespace(left=0, whole_steps=0), _native.Doorbell

    class Sleepy(real):
        def serve(self, number, rows, first, stop, patience):
            if stop - first > 1:
                state.whole_steps += 1
                state.left -= 1
                time.sleep(0.6 * (state.left >= 0))
            return super().serve(number, rows, first, stop, patience)

    monkeypatch.setattr(_native, "Doorbell", Sleepy)
    return state


@pytest.mark.parametrize("pinned", [True, False])
def test_a_stalled_step_is_void_and_is_run_again(kind, case, stalls, pinned):
    def refuse(call, size):
        return call == "pin" and not pinned

    options = {"cached": 0.25, "pcie_frac": 0.5, "refuse": refuse}
    with closing(open_cuda(kind, case.plan, case.capacity, **options)) as backend:
        stalls.left = 1
        logits, _ = feed(backend, case.plan, case.tokens, [1])
        later, _ = feed(backend, case.plan, case.tokens, [1, 1, 1])
    assert stalls.whole_steps == 4  # the doorbell is still in use
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR
    assert row_errors(later, case.logits).max() < FLOAT_ERROR


@pytest.mark.parametrize("tier", ["disk", "unpinned"])
def test_a_stall_is_reported_and_costs_only_the_slots_that_the_step_was_filling(kind, case, stalls, tier, caplog):
    options = {"expert_ram": 0} if tier == "disk" else {"refuse": lambda call, size: call == "pin"}
    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.75, pcie_frac=1, **options)) as backend:
        owner = backend._mode.cache.owner
        stalls.left = 1
        logits, _ = feed(backend, case.plan, case.tokens, [1])
        assert (owner != EMPTY).sum() >= len(owner) - 12 == 24
        later, _ = feed(backend, case.plan, case.tokens, [8, 8])
    assert "the step is run again" in caplog.text
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR
    assert row_errors(later, case.logits).max() < FLOAT_ERROR


def test_a_doorbell_that_keeps_failing_gives_way_to_the_plain_transport(kind, case, stalls, caplog):
    stalls.left = 100
    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25, pcie_frac=0)) as backend:
        logits, _ = feed(backend, case.plan, case.tokens, [1] * 4)
    assert stalls.whole_steps == 2
    assert "plain transport" in caplog.text
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


@pytest.mark.parametrize("rows", [1, 30])
def test_submit_launches_all_of_a_decode_batch_and_none_of_a_prefill_batch(kind, case, rows):
    calls, ids = [], np.arange(rows, dtype=np.int32)
    batch = Batch(ids, ids, 0 * ids, ids[:1], ids[-1:], greedy_params(1))

    def noted(call, *args, **options):
        calls.append("driver")
        return call(*args, **options)

    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25)) as backend:
        device = backend._device
        for name in ("replay", "launch"):
            setattr(device, name, partial(noted, getattr(device, name)))
        backend.submit(batch)
        calls.append("between")
        outcome = backend.wait()
    assert len(outcome.tokens) == 1
    assert "driver" in calls
    assert calls.index("between") == (len(calls) - 1 if rows == 1 else 0)
