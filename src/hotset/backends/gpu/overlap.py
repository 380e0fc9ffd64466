"""Runs decode steps back to back, so that the GPU need not wait for Python between two of them.

A step is two CUDA graphs. Its layers need only tokens and positions, so they are queued behind the step before, whose
last kernel hands them its tokens. Its head and sampler also need masks and penalties, which the engine works out from
those tokens while the layers run. A worker answers the doorbell meanwhile.

    GPU    | layers n      | head n | layers n + 1                         | head n + 1 |
    host     doorbell n    | upkeep | tokens n, Python, submit | doorbell  | upkeep     |
    worker                          | doorbell n + 1           |

A model with an n-gram table has its layers in two graphs. The host reads the table's rows while the first runs.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hotset.backends.base import Overlap
from hotset.backends.gpu.decode import DecodeRunner
from hotset.backends.gpu.device import CudaError
from hotset.backends.gpu.inputs import Packer
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.meter import Meter
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded, Records
from hotset.plan.batch import Batch
from hotset.plan.ops import Embed, GatherOutputs, NgramEmbed

NOTHING_FOLLOWS = Overlap(begun=False)


class Mark(IntEnum):
    """The moments of a step at which the GPU notes its clock."""

    LAYERS_BEGAN = 0
    NGRAMS_WANTED = 1
    NGRAMS_SENT = 2
    LAYERS_ENDED = 3
    HEAD_BEGAN = 4
    HEAD_ENDED = 5
    SAMPLED = 6


class Graphs(NamedTuple):
    layers: list[object]  # one; or those before the n-gram table's rows are needed, and the rest
    head: object  # with the sampler, and the fetch of the next batch
    records: Records
    guessed: bool  # whether the layers guess their experts early


@dataclass(slots=True)
class Running:
    """A step whose layers have been launched."""

    number: int
    graphs: Graphs
    ahead: bool  # of its submission
    overlap: Overlap = NOTHING_FOLLOWS  # once it has been submitted


class OverlapRunner:
    """`launch` and `finish` run a step of one row for each sequence, and may leave the next one's layers running."""

    def __init__(self, model: GpuModel, decode: DecodeRunner) -> None:
        device = model.device
        self._model = model
        self._device = device
        self._decode = decode
        self._offloaded = model.mode if isinstance(model.mode, Offloaded) else None
        self._graphs: dict[tuple[int, bool], Graphs] = {}  # by rows, and whether they guess
        self._submitted = Packer(device, model.input_bytes)  # for the sampler of a step that began ahead
        self._following = Packer(device, model.input_bytes)
        self._clock = device.allocate(8 * len(Mark))
        self._host_clock = device.allocate_mapped(8 * len(Mark))
        self._times = self._host_clock.array.view(np.int64)
        self._sampled_ns = 0  # of the last step
        self._staging = 0.0  # seconds for which the step in hand waited for the staging buffer
        self._layers_done = device.event()
        self._head_done = device.event()
        self._ahead: Running | None = None

    @staticmethod
    def suits(model: GpuModel) -> bool:
        """Says whether this model's steps can overlap.

        An MTP layer needs the buffers that the next step would overwrite.
        """
        plan = model.plan
        return not plan.draft and plan.sample is not None and isinstance(plan.ops[0], Embed) and model.runs_unattended

    @property
    def running_ahead(self) -> bool:
        return self._ahead is not None

    def launches(self, rows: int, *, guessed: bool = False) -> list[list[Launch]]:
        """Returns the launches of each of a step's graphs. The last is the head."""
        model = self._model
        kernels = model.kernels
        ops = model.plan.ops
        sample = model.plan.sample
        assert sample is not None
        shape = model.shape(rows, rows)
        cuts = [index for index, op in enumerate(ops) if isinstance(op, NgramEmbed | GatherOutputs)]
        pieces = (ops[start:stop] for start, stop in pairwise([0, *cuts, len(ops)]))
        *layers, logits = self._decode.launches(pieces, shape, guessed=guessed)

        def stamp(mark: Mark) -> Launch:
            return kernels.stamp(self._clock + 8 * mark)

        for before, after in pairwise(layers):
            before.append(stamp(Mark.NGRAMS_WANTED))
            after.insert(0, stamp(Mark.NGRAMS_SENT))
        layers[0].insert(0, stamp(Mark.LAYERS_BEGAN))
        layers[-1].append(stamp(Mark.LAYERS_ENDED))
        head = [
            stamp(Mark.HEAD_BEGAN),
            *logits,
            kernels.fetch_batch(self._submitted.address, shape, clock=self._clock, mark=Mark.HEAD_ENDED.value),
            *model.sampling_launches(sample, shape),
            kernels.fetch_batch(
                self._following.address,
                shape,
                drawn=model.addresses[sample.tokens],
                clock=self._clock,
                mark=Mark.SAMPLED.value,
                host_clock=self._host_clock.address,
            ),
        ]
        return [*layers, head]

    def launch(self, batch: Batch, overlap: Overlap) -> Running:
        """Launches whatever of a step has not begun."""
        if not overlap.begun:
            self.drop()
        running = self._ahead
        self._ahead = None
        if running:
            self._submitted.pack(batch, running.number)
        else:
            running = Running(self._decode.number_step(), self._graphs_for(len(batch)), ahead=False)
            self._submitted.clear()
            self._model.send(batch, running.number)
            self._launch_layers(running)

        running.overlap = overlap
        if overlap.following:
            self._following.pack(overlap.following, self._decode.next_step)
        else:
            self._following.clear()
        self._device.replay(running.graphs.head)
        self._device.record(self._head_done)
        if overlap.following and not (self._offloaded or overlap.ngrams):
            self._run_ahead(running.graphs)
        return running

    def finish(self, running: Running, batch: Batch, meter: Meter) -> bool:
        """Ends a step, and begins the following one. Returns whether `meter` has the times that the GPU measured."""
        meter.lap("python")
        if not self._end_layers(running, meter):
            self._decode.run_again(batch, meter)
            return False
        self._decode.count_good_step(len(batch), meter)

        overlap = running.overlap
        if overlap.following and self._ahead is None:
            self._run_ahead(running.graphs, partial(self._send_ngrams, overlap, len(batch), meter))
            meter.lap("python")
        self._device.await_event(self._head_done)
        meter.lap("gpu_wait")
        self._read_clock(running, meter)
        return running.ahead

    def drop(self) -> None:
        """Lets any layers that were begun ahead run to their end, and forgets them."""
        running = self._ahead
        if running is None:
            return
        self._ahead = None
        if not self._end_layers(running, Meter()):
            self._model.recover()
        self._device.finish()

    def close(self) -> None:
        """Takes the doorbell back from the worker, before the mailbox is freed."""
        with suppress(CudaError):
            self.drop()
        if self._offloaded:  # a step may have been submitted, and then left because of an error
            self._offloaded.recall(Records(0, 0, 0), Meter())

    def _graphs_for(self, rows: int) -> Graphs:
        guessed = self._model.guesses_next
        if (rows, guessed) not in self._graphs:
            parts = self.launches(rows, guessed=guessed)
            self._device.load(launch.kernel for part in parts for launch in part)
            *layers, head = map(self._device.capture, parts)
            records = Records(rows, 0, len(self._model.plan.expert_visits))
            self._graphs[rows, guessed] = Graphs(layers, head, records, guessed)
        return self._graphs[rows, guessed]

    def _launch_layers(self, running: Running, send_ngrams: Callable[[], None] | None = None) -> None:
        """Launches all of them, even if the n-gram table cannot be read, so that the step can be dropped."""
        offloaded = self._offloaded
        first, *rest = running.graphs.layers
        if offloaded:
            offloaded.begin_step(guessed=running.graphs.guessed)
        self._device.replay(first)
        if offloaded and running.ahead:
            offloaded.delegate(running.number, running.graphs.records)
        if running.graphs.guessed:
            self._device.launch_beside(self._model.pull_launch(running.number))
        try:
            if send_ngrams:
                send_ngrams()
        finally:
            for graph in rest:
                self._device.replay(graph)
            if offloaded:
                self._device.record(self._layers_done)
            self._device.flush()  # the doorbell makes no call that would

    def _run_ahead(self, graphs: Graphs, send_ngrams: Callable[[], None] | None = None) -> None:
        self._ahead = Running(self._decode.number_step(), self._graphs_for(graphs.records.rows), ahead=True)
        self._launch_layers(self._ahead, send_ngrams)

    def _send_ngrams(self, overlap: Overlap, rows: int, meter: Meter) -> None:
        """Queues the following batch's rows of any n-gram table, once its tokens have been drawn."""
        if overlap.ngrams:
            self._device.flush()
            self._device.await_event(self._head_done)
            meter.lap("gpu_wait")
            self._model.send_ngrams(overlap.ngrams(self._model.tokens[0, :rows].tolist()))

    def _end_layers(self, running: Running, meter: Meter) -> bool:
        """Answers what is left of the doorbell, and updates the expert cache. False if the step was void."""
        offloaded = self._offloaded
        if not offloaded:
            return True
        records = running.graphs.records
        rest = offloaded.recall(records, meter) if running.ahead else records
        if rest is None or not offloaded.serve(running.number, rest, meter):
            return False
        self._staging = meter.seconds["commit"]
        offloaded.learn([records], records.rows, meter)
        meter.lap("commit")
        self._device.await_event(self._layers_done)
        meter.lap("gpu_wait")
        return offloaded.end_step(running.number, meter)

    def _read_clock(self, running: Running, meter: Meter) -> None:
        """Puts the GPU's times in place of the host's, for a step that began ahead.

        The host's work then counts only for as long as the GPU had nothing to do.
        """
        layers_began, wanted, sent, layers_ended, head_began, head_ended, sampled = self._times.tolist()
        idle = 1e-9 * (layers_began - self._sampled_ns + sent - wanted + head_began - layers_ended)
        busy = 1e-9 * (head_ended - self._sampled_ns) - idle
        sampling = 1e-9 * (sampled - head_ended)
        self._sampled_ns = sampled
        seconds = meter.seconds
        if running.ahead:
            seconds["python"] = idle
            seconds["commit"] = self._staging
            seconds["gpu_wait"] = busy - seconds.get("expert_pool", 0.0) - self._staging
        else:
            seconds["gpu_wait"] -= sampling
        seconds["sampling"] = sampling
        seconds["gpu_wait"] = max(seconds["gpu_wait"], 0.0)
