"""Routing traces: which experts each row chose in each layer.

A trace is JSON Lines. The first line describes the model, and each other is one batch, as [layer][row][choice].
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.plan.ops import Buffer, Experts, Op, Plan, Route

log = logging.getLogger(__name__)

FORMAT = "hotset-routing"
VERSION = 1
MOST_EXPERTS = 1 << 20  # over all layers
_OPENING = json.dumps({"format": FORMAT})[:-1].encode()


@dataclass(frozen=True)
class Trace:
    model: str
    experts: int  # in each layer
    expert_bytes: list[int]  # of one expert, by layer
    batches: list[NDArray[np.int32]]  # each [layer, row, choice]; padding is negative


def with_routing_kept(plan: Plan) -> Plan:
    """The same plan with a buffer of ids for each layer, so that all are still there when a batch ends."""
    ops: list[Op] = []
    layer = 0
    for op in plan.ops:
        if isinstance(op, Route | Experts):
            ops.append(replace(op, ids=replace(op.ids, name=f"ids {layer}")))
        else:
            ops.append(op)
        layer += isinstance(op, Experts)
    return replace(plan, ops=tuple(ops))


def check_traceable(path: Path, plan: Plan) -> None:
    """Refuses a dense model, and a path that holds anything but an empty file or an earlier trace."""
    if not plan.expert_layers:
        raise HotsetError("--trace-routing needs a mixture of experts, and this model is dense. Leave the flag out.")
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_OPENING)) not in (_OPENING, b""):
                    raise HotsetError(f"--trace-routing {path}: it exists and is not a trace. Name a new file.")
    except OSError as error:
        raise _unwritable(path, error) from error


class TraceWriter:
    """Writes each batch as it ends, so a process that is killed leaves a good trace."""

    def __init__(self, path: Path, plan: Plan) -> None:
        """`plan` is from `with_routing_kept`."""
        layers = [op for op in plan.ops if isinstance(op, Experts)]
        self._path = path
        self._ids = [op.ids for op in layers]
        self._broken = False
        header = {"format": FORMAT, "version": VERSION, "model": layers[0].experts[0].gate.path.name}
        header |= {"experts": len(layers[0].experts), "expert_bytes": [op.experts[0].nbytes for op in layers]}
        try:
            path.write_text(json.dumps(header) + "\n")
        except OSError as error:
            raise _unwritable(path, error) from error

    def record(self, read: Callable[[Buffer, int], NDArray[Any]], rows: int) -> None:
        if self._broken:
            return
        try:
            with self._path.open("a") as file:
                file.write(json.dumps([read(ids, rows).tolist() for ids in self._ids], separators=(",", ":")) + "\n")
        except OSError as error:
            self._broken = True
            log.warning("%s The trace ends here.", _unwritable(self._path, error))


def read_trace(path: Path) -> Trace:
    try:
        with path.open("rb") as file:
            trace = _read_header(path, file.readline(1 << 20))
            for number, line in enumerate(file, 2):
                batch = _read_batch(trace, line)
                if batch is not None:
                    trace.batches.append(batch)
                elif line.endswith(b"\n") and line.strip():  # the last line may have been cut short
                    raise HotsetError(f"{path}: line {number} of the trace is damaged. Record it again.")
    except OSError as error:
        raise HotsetError(f"{path}: cannot read the trace ({error.strerror}). Check the path.") from error
    if not trace.batches:
        raise HotsetError(f"{path}: the trace is empty. Record it again, and let the model answer something.")
    return trace


def _read_header(path: Path, line: bytes) -> Trace:
    match _json(line):
        case {"format": "hotset-routing", "version": version} if version != VERSION:
            raise HotsetError(f"{path}: the trace is of version {version!r:.20}, not {VERSION}. Record it again.")
        case {"format": "hotset-routing", "model": str(model), "experts": int(experts), "expert_bytes": [*sizes]}:
            if 0 < experts * len(sizes) <= MOST_EXPERTS and all(type(n) is int and 0 < n < 1 << 40 for n in sizes):
                return Trace(model, experts, sizes, [])
    raise HotsetError(f"{path}: this is not a routing trace. Record one with `hotset run --trace-routing FILE`.")


def _read_batch(trace: Trace, line: bytes) -> NDArray[np.int32] | None:
    try:
        ids = np.array(_json(line))
    except ValueError:
        return None
    if ids.dtype.kind != "i" or ids.ndim != 3 or len(ids) != len(trace.expert_bytes):
        return None
    return ids.astype(np.int32) if ids.min() >= -1 and ids.max() < trace.experts else None


def _json(line: bytes) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _unwritable(path: Path, error: OSError) -> HotsetError:
    return HotsetError(f"--trace-routing {path}: cannot write it ({error.strerror}). Choose another place.")
