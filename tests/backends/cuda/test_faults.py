"""Memory that is refused, and a host that stops answering."""

import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from hotset import _native
from hotset.backends.cuda import mailbox, offload
from hotset.backends.cuda.device import OutOfMemoryError
from hotset.plan.window import Window, greedy_draws
from support.cards import feed, open_cuda, row_errors

FLOAT_ERROR = 3e-3


def test_python_and_native_code_agree_on_the_mailbox():
    assert mailbox.MAIL.itemsize == _native.Doorbell.MAIL_BYTES


@pytest.mark.parametrize(
    "options", [{"pcie_frac": 0.5}, {"pcie_frac": 1, "transport": "plain"}, {"deterministic": True}]
)
def test_unpinned_experts_go_through_the_ring(kind, case, options, caplog):
    allowed = iter([True])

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


def test_no_room_at_all_is_an_error(kind, case):
    with pytest.raises(OutOfMemoryError):
        open_cuda(kind, case.plan, case.capacity, refuse=lambda call, size: call == "allocate")


@pytest.fixture
def stalls(monkeypatch):
    """While `stalls.left` is positive, the host oversleeps the card's patience before it serves a whole round."""
    monkeypatch.setattr(offload, "PATIENCE_SECONDS", 0.2)
    state, real = SimpleNamespace(left=0, whole_rounds=0), _native.Doorbell

    class Sleepy(real):
        def serve(self, number, rows, first, stop, patience):
            if stop - first > 1:
                state.whole_rounds += 1
                state.left -= 1
                time.sleep(0.6 * (state.left >= 0))
            return super().serve(number, rows, first, stop, patience)

    monkeypatch.setattr(_native, "Doorbell", Sleepy)
    return state


@pytest.mark.parametrize("pinned", [True, False])
def test_a_stalled_round_is_void_and_is_run_again(kind, case, stalls, pinned):
    def refuse(call, size):
        return call == "pin" and not pinned

    options = {"cached": 0.25, "pcie_frac": 0.5, "refuse": refuse}
    with closing(open_cuda(kind, case.plan, case.capacity, **options)) as backend:
        stalls.left = 1
        logits, _ = feed(backend, case.plan, case.tokens, [1])
        later, _ = feed(backend, case.plan, case.tokens, [1, 1, 1])
    assert stalls.whole_rounds == 4  # the doorbell is still in use
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR
    assert row_errors(later, case.logits).max() < FLOAT_ERROR


def test_a_doorbell_that_keeps_failing_gives_way_to_the_plain_transport(kind, case, stalls, caplog):
    stalls.left = 100
    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25, pcie_frac=0)) as backend:
        logits, _ = feed(backend, case.plan, case.tokens, [1] * 4)
    assert stalls.whole_rounds == 2
    assert "plain transport" in caplog.text
    assert row_errors(logits, case.logits).max() < FLOAT_ERROR


@pytest.mark.parametrize("rows", [1, 30])
def test_a_chore_is_done_once_and_a_narrow_window_launches_nothing_after_it(kind, case, rows):
    calls, ids = [], np.arange(rows, dtype=np.int32)
    window = Window(ids, ids, 0 * ids, ids[:1], ids[-1:], greedy_draws(1))

    def noted(call, *args, **options):
        calls.append("driver")
        return call(*args, **options)

    with closing(open_cuda(kind, case.plan, case.capacity, cached=0.25)) as backend:
        device = backend._device
        for name in ("replay", "launch"):
            setattr(device, name, partial(noted, getattr(device, name)))
        backend.run_with(window, lambda: calls.append("chore"))
    assert calls.count("chore") == 1
    assert calls.index("chore") == (len(calls) - 1 if rows == 1 else 0)
