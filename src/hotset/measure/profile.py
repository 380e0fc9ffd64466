"""One more run, with every thread recording: the trace, the split of each term, and the GPU's floor."""

import json
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from hotset import _native
from hotset.backends.base import Backend
from hotset.backends.pipeline import PipelineBackend
from hotset.engine.stats import Stopwatch
from hotset.host.errors import HotsetError
from hotset.host.spans import Span
from hotset.measure.session import Session
from hotset.plan.batch import Batch
from hotset.plan.stages import stages

if TYPE_CHECKING:
    from hotset.backends.gpu.probes import Floor, Probe

_OP = "hotset::ops::"
_TRACKS = ("host", "worker", "link", "GPU")
_OPENING = b'{"traceEvents"'


@dataclass
class Profile:
    spans: list[Span] = field(default_factory=list)
    floors: "list[Floor]" = field(default_factory=list)  # one for each batch size that decoding used

    def host_seconds(self) -> dict[str, float]:
        """Adds up the host's spans in decode steps, by name. The drafter's are left out: it is a term of its own."""
        host = [span for span in self.spans if span.track == "host"]
        steps = _periods(host, "decode")
        drafts = _periods(host, "drafter")
        seconds: dict[str, float] = {}
        for span in host:
            if _within(span, steps) and not _within(span, drafts):
                seconds[span.name] = seconds.get(span.name, 0.0) + span.end - span.begin
        return seconds


def _periods(spans: list[Span], prefix: str) -> list[tuple[float, float]]:
    return sorted((span.begin, span.end) for span in spans if span.name.startswith(prefix))


def _within(span: Span, periods: list[tuple[float, float]]) -> bool:
    latest = bisect_right(periods, (span.begin, float("inf"))) - 1
    return latest >= 0 and span.end <= periods[latest][1]


def take_profile(session: Session, number: int) -> Profile:
    """Traces one run. Do it last: finding the floor spoils the prefix cache."""
    engine = session.llm.engine
    profile = Profile()
    batches: dict[int, Batch] = {}

    def observe(batch: Batch, watch: Stopwatch, decoding: bool) -> None:
        name = f"{'decode' if decoding else 'prefill'} x{len(batch)}"
        profile.spans.append(Span("host", name, watch.began, watch.laps[-1][2]))
        profile.spans += [Span("host", *lap) for lap in watch.laps]
        if decoding:
            batches[len(batch)] = batch

    probe = engine.visit(probe_of) if session.llm.device.gpu else None
    if probe:
        engine.visit(lambda _: probe.start_trace())
    engine.observer = observe
    _native.start_trace()
    try:
        session.run(number)
    finally:
        engine.observer = None
        profile.spans += _native_spans(_native.stop_trace())
    if probe:
        profile.spans += engine.visit(lambda _: probe.stop_trace())
        floors = engine.visit(lambda _: [probe.floor(batches[rows]) for rows in sorted(batches)])
        profile.floors = [floor for floor in floors if floor]
    return profile


def probe_of(backend: Backend) -> "Probe":
    from hotset.backends.gpu.backend import GpuBackend
    from hotset.backends.gpu.probes import Probe

    backends = backend.backends if isinstance(backend, PipelineBackend) else [backend]
    return Probe([each.runners() for each in backends if isinstance(each, GpuBackend)], backend.run)


def _native_spans(records: list[tuple[str, int, float, float]]) -> list[Span]:
    staged = stages(name.removeprefix(_OP) for name, *_ in records if name.startswith(_OP))
    spans = []
    for name, index, begin, end in records:
        track = f"worker {index}" if name == "work" else "host"
        spans.append(Span(track, next(staged) if name.startswith(_OP) else name, begin, end))
    return spans


def check_writable(path: Path) -> None:
    """Checks a trace's path before any run is wasted. Only an empty file or an earlier trace may be replaced."""
    try:
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_OPENING)) not in (_OPENING, b""):
                    raise HotsetError(f"--trace {path}: it exists and is not a trace. Name a new file.")
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from error


def write_trace(path: Path, spans: list[Span]) -> None:
    """Writes Chrome's trace event format, which Perfetto opens. Times are microseconds from the first span."""
    tracks = sorted({span.track for span in spans}, key=_track_order)
    ids = {name: index for index, name in enumerate(tracks, 1)}
    events: list[dict[str, object]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "hotset"}}]
    for name, index in ids.items():
        track = {"ph": "M", "pid": 1, "tid": index}
        events.append(track | {"name": "thread_name", "args": {"name": name}})
        events.append(track | {"name": "thread_sort_index", "args": {"sort_index": index}})
    start = min(span.begin for span in spans)
    for span in sorted(spans, key=lambda span: (span.begin, -span.end)):
        # Whole nanoseconds, so that rounding cannot push a span out of the one around it.
        begin = round(1e9 * (span.begin - start))
        end = round(1e9 * (span.end - start))
        timing = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
        events.append({"ph": "X", "pid": 1, "tid": ids[span.track], "name": span.name} | timing)
    try:
        path.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")))
    except OSError as error:
        raise _unwritable(path, error) from error


def _track_order(track: str) -> tuple[int, int]:
    kind, _, number = track.partition(" ")
    return _TRACKS.index(kind), int(number or 0)


def _unwritable(path: Path, error: OSError) -> HotsetError:
    return HotsetError(f"--trace {path} cannot be written ({error.strerror}). Name a file in a folder that exists.")
