"""Runs decode batches, of up to eight rows, as CUDA graphs. The pool and PCIe share the misses."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from typing import NamedTuple

from hotset.backends.gpu.guesses import NO_GUESS, Guess, guesses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.mailbox import LAST_STEP
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel, Resident
from hotset.backends.gpu.offload import Offloaded, Records
from hotset.backends.gpu.timeline import Stamps, Timeline
from hotset.plan.batch import Batch
from hotset.plan.ops import Experts, Op, Route

log = logging.getLogger(__name__)

_VOIDS_BEFORE_GIVING_UP = 2


@dataclass(frozen=True)
class Captured:
    """The CUDA graphs for one shape of batch.

    With the doorbell the pass is all in `body`. The plain transport has a graph up to each layer's hand-over, which the
    host serves once that graph has ended, and `body` is the rest.
    """

    early: list[tuple[object, Records]]
    body: object
    sampling: object | None  # a graph of its own, so that it can be timed
    records: list[Records]  # all that the host serves, in order
    stamps: Stamps | None


class Launched(NamedTuple):
    """A step that the GPU is running."""

    batch: Batch
    depth: int
    plain: bool
    captured: Captured
    ahead: bool = False  # a worker answers its doorbell until `finish`


class DecodeRunner:
    """`launch` starts a step and `finish` ends it. `depth` is 0 for a pass of the model, or a draft chain's length."""

    def __init__(self, model: GpuModel, *, transport: str) -> None:
        self.timeline: Timeline | None = None  # set while steps are being timed
        self._model = model
        self._device = model.device
        self._mode = model.mode
        self._captured: dict[tuple[int, int, int, bool, bool, Timeline | None], Captured] = {}
        self._began = self._device.event()  # of a step that was launched ahead
        self._body_done = self._device.event()
        self._step = 0
        self._voids = 0  # in a row
        self._uses_per_row = sum(op.ids.width for op in model.plan.ops if isinstance(op, Experts))
        self._may_give_up = transport == "auto"
        # A launch that blocks would wait for a graph that is waiting for its caller.
        blocking = os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0")
        self.plain = transport == "plain" or (transport == "auto" and blocking)
        if isinstance(self._mode, Offloaded):
            self._mode.slots.publish()

    def parts(self, shape: Shape, depth: int = 0, *, guessed: bool = False) -> list[list[Launch]]:
        """A step's launches, cut after each one that rings the doorbell."""
        model = self._model
        parts: list[list[Launch]] = [[]]
        if not depth:
            self._extend(parts, model.plan.ops, shape, guesses(model, shape, guessed=guessed))
        for index in range(depth):
            if index:
                launch, shape = model.next_draft(shape)
                parts[-1].append(launch)
            self._extend(parts, model.draft_ops(shape), shape, repeat(NO_GUESS))
            parts[-1] += model.sampling_launches(model.plan.draft_sample, shape)
        return parts

    def launches(
        self, pieces: Iterable[Sequence[Op]], shape: Shape, *, guessed: bool = False
    ) -> Iterator[list[Launch]]:
        """The launches of each piece of the plan's ops, for a CUDA graph. The pieces must make up the whole pass."""
        guessing = guesses(self._model, shape, guessed=guessed)
        for ops in pieces:
            parts: list[list[Launch]] = [[]]
            self._extend(parts, ops, shape, guessing)
            yield [launch for part in parts for launch in part]

    @property
    def next_step(self) -> int:
        return self._step % LAST_STEP + 1

    def number_step(self) -> int:
        """Gives the step that is about to be launched its number."""
        self._step = self._model.step = self.next_step
        return self._step

    def launch(self, batch: Batch, meter: Meter, depth: int = 0) -> Launched:
        """Sends the inputs and launches every graph. The GPU gives up unless `finish` follows within its patience."""
        return self._launch(batch, meter, depth, plain=self.plain)

    def launch_ahead(self, batch: Batch, meter: Meter) -> Launched:
        """Launches a step that does not wait for `finish`. It needs the doorbell, and a worker to answer that."""
        self._device.record(self._began)
        launched = self._launch(batch, meter, depth=0, plain=False)
        if isinstance(self._mode, Offloaded):
            self._mode.delegate(self._step, *launched.captured.records)
        meter.lap("python")
        return launched._replace(ahead=True)

    def finish(self, launched: Launched, meter: Meter) -> None:
        """Serves the doorbell and waits for the GPU. A void step is run again."""
        if self._finish(launched, meter):
            self.count_good_step(len(launched.batch), meter)
        elif launched.depth:  # a draft has overwritten its input, and may be as wrong as it likes
            self._recover("a draft was spoilt")
        else:
            self.run_again(launched.batch, meter)

    def count_good_step(self, rows: int, meter: Meter) -> None:
        self._voids = 0
        if isinstance(self._mode, Resident):
            uses = rows * self._uses_per_row
            meter.count(expert_uses=uses, expert_hits=uses)

    def run_again(self, batch: Batch, meter: Meter) -> None:
        """Runs a step that was void, on the plain transport."""
        self._recover("the step is run again")
        self._model.write_again()
        self._finish(self._launch(batch, meter, depth=0, plain=True), meter)

    def _recover(self, consequence: str) -> None:
        # A void step wrote only what running it again rewrites, but a slot may lack the bytes that were to be staged.
        self._model.recover()
        log.warning(
            "The GPU and the host lost each other for over a second, and %s. Is the machine or its disk busy?",
            consequence,
        )
        self._voids += 1
        if self._may_give_up and self._voids >= _VOIDS_BEFORE_GIVING_UP:
            log.warning("The GPU's doorbell keeps timing out, as it does under a profiler. Using the plain transport.")
            self.plain = True

    def _launch(self, batch: Batch, meter: Meter, depth: int, *, plain: bool) -> Launched:
        device = self._device
        mode = self._mode
        guessed = not (depth or plain) and self._model.guesses_next
        key = (len(batch), len(batch.outputs), depth, plain and isinstance(mode, Offloaded), guessed, self.timeline)
        if key not in self._captured:
            self._captured[key] = self._capture(len(batch), len(batch.outputs), depth, plain=key[3], guessed=guessed)
        captured = self._captured[key]
        self._model.send(batch, self.number_step())

        if isinstance(mode, Offloaded):
            mode.begin_step(guessed=guessed)
            for graph, records in captured.early:
                device.replay(graph)
                meter.lap("python")
                device.finish()
                meter.lap("gpu_wait")
                mode.serve(self._step, records, meter)
        device.replay(captured.body)
        if guessed:
            device.launch_beside(self._model.pull_launch(self._step))
        device.record(self._body_done)
        if captured.sampling is not None:
            device.replay(captured.sampling)
        device.flush()  # the doorbell makes no call that would
        return Launched(batch, depth, plain, captured)

    def _finish(self, launched: Launched, meter: Meter) -> bool:
        """False if the step was void, which it never is on the plain transport."""
        batch, depth, plain, captured, ahead = launched
        mode = self._mode
        away = meter.lap("python")
        served = True
        delegated = 0.0  # seconds of the worker's, which `meter` has as well
        if isinstance(mode, Offloaded):
            left = [] if plain else captured.records
            if ahead:
                rest = mode.recall(left[0], meter)
                served = rest is not None
                left = [rest] if rest else []
                delegated = meter.seconds["expert_pool"] + meter.seconds["commit"]
            # No call goes to the driver until the GPU has had its last answer.
            for records in left:
                served &= mode.serve(self._step, records, meter)
            if served:  # while the GPU runs the head
                mode.learn(captured.records, 0 if depth else len(batch), meter)
                meter.lap("commit")
        self._device.await_event(self._body_done)
        meter.lap("gpu_wait")
        self._device.finish()
        meter.lap("sampling")
        if ahead:  # the caller's time counts only where it outlasted the step
            hidden = min(away, self._device.seconds_between(self._began, self._body_done))
            meter.seconds["python"] -= hidden
            meter.seconds["gpu_wait"] += max(hidden - delegated, 0.0)
        if self.timeline and captured.stamps:
            self.timeline.read(captured.stamps)

        return not isinstance(mode, Offloaded) or (served and mode.end_step(self._step, meter))

    def _extend(self, parts: list[list[Launch]], ops: Sequence[Op], shape: Shape, guessing: Iterator[Guess]) -> None:
        routed = len(parts[-1])  # how many launches of the last part come before the routing is known
        for op in ops:
            guess = next(guessing) if isinstance(op, Experts) else NO_GUESS
            launches = self._model.decode_launches(op, shape, guess.turn)
            if isinstance(op, Experts):
                # The doorbell rings as soon as the routing is known, so that the pool works beside a shared expert.
                dispatch, *rest = launches
                last = parts.pop()
                parts.append([*last[:routed], dispatch])
                parts.append(guess.launches + last[routed:] + rest)
            else:
                parts[-1] += launches
            if isinstance(op, Experts | Route):
                routed = len(parts[-1])

    def _capture(self, rows: int, outputs: int, depth: int, *, plain: bool, guessed: bool) -> Captured:
        model = self._model
        shape = model.shape(rows, outputs)
        parts = self.parts(shape, depth, guessed=guessed)
        sampling = [] if depth else model.sampling_launches(model.plan.sample, shape)
        first_record = len(model.plan.expert_visits) - 1 if depth else 0
        stamps = None
        if self.timeline:
            stamps = self.timeline.stamp(shape, parts, drafts=depth > 0, guessed=guessed)
            parts = stamps.parts

        whole = [launch for part in parts for launch in part]
        self._device.load(launch.kernel for launch in whole + sampling)
        *early, body = [self._device.capture(part) for part in (parts if plain else [whole])]
        sampling_graph = self._device.capture(sampling) if sampling else None

        records = []
        if isinstance(self._mode, Offloaded):
            for record in range(first_record, first_record + len(parts) - 1):
                later_draft = depth and record > first_record
                records.append(Records(outputs if later_draft else rows, record, record + 1))
        return Captured(list(zip(early, records, strict=False)), body, sampling_graph, _joined(records), stamps)


def _joined(records: list[Records]) -> list[Records]:
    """Makes one of neighbours with equally many rows."""
    joined = []
    for rows, group in groupby(records, lambda one: one.rows):
        neighbours = list(group)
        joined.append(Records(rows, neighbours[0].first, neighbours[-1].stop))
    return joined
