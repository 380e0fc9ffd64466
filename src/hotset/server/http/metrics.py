"""What the server says of itself: Prometheus's metrics, and the log's line for each request."""

import logging
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import HTTPConnection
from starlette.responses import Response

from hotset.engine.engine import Engine
from hotset.engine.events import Result
from hotset.engine.stats import Counters, Tally, ratio
from hotset.llm import LLM
from hotset.server.protocol.errors import ApiError

log = logging.getLogger(__name__)

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_LOGGED = {
    "diverged_at": "diverged at {}",
    "generated_tokens": "{} generated",
    "queue_ms": "queued {:.0f} ms",
    "first_token_ms": "first token {:.0f} ms",
    "prefill_tok_s": "prefill {:.1f} tok/s",
    "decode_tok_s": "decode {:.1f} tok/s",
    "tokens_per_round": "{:.2f} tokens a step",
    "hit_rate": "hit rate {:.1%}",
}

Samples = Mapping[str, float | None]  # by the values of the labels, with spaces between


class Metrics:
    def __init__(self, llm: LLM) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(llm.engine))
        ProcessCollector(registry=registry)
        self._errors = Counter("hotset_errors", "Requests that ended in an error.", ["status"], registry=registry)
        self._times = {
            key: Histogram(name, text, buckets=_SECONDS, registry=registry)
            for key, name, text in (
                ("first_token_ms", "hotset_time_to_first_token_seconds", "From joining the queue to the first token."),
                ("queue_ms", "hotset_queue_seconds", "Time in the queue."),
            )
        }

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def record(self, path: str, result: Result) -> None:
        stats = result.stats
        for key, histogram in self._times.items():
            if stats[key] is not None:
                histogram.observe(stats[key] / 1e3)
        figures = ", ".join(form.format(stats[key]) for key, form in _LOGGED.items() if stats[key] is not None)
        new = stats["prompt_tokens"] - stats["cached_tokens"]
        log.info(
            "%s %s: %d cached + %d new tokens, %s", path, result.finish_reason, stats["cached_tokens"], new, figures
        )

    def refusal(self, request: HTTPConnection, error: ApiError) -> Response:
        """Counts and logs an error, and gives its response."""
        self._errors.labels(error.status).inc()
        line = f"{request.scope['path']:.100} {error.status}: {error!s:.400}"
        log.info("%s", line if line.isprintable() else ascii(line))  # a client must not write lines of its own
        return error.response(request)


def _counter(name: str, text: str, labels: str, samples: Samples) -> Iterator[Metric]:
    return _filled(CounterMetricFamily(f"hotset_{name}", text, labels=labels.split()), samples)


def _gauge(name: str, text: str, labels: str, samples: Samples) -> Iterator[Metric]:
    return _filled(GaugeMetricFamily(f"hotset_{name}", text, labels=labels.split()), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Iterator[Metric]:
    """What has not been measured is left out."""
    for labels, value in samples.items():
        if value is not None:
            family.add_metric(labels.split(), value)
    if family.samples:
        yield family


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        now = self._engine.counters()
        yield from _requests(now)
        yield from _rounds({"decode": now.decode, "prefill": now.prefill})
        if self._engine.speculator is not None:
            for name, text, counts in (
                ("drafted_tokens", "Drafts verified, by their place in the batch.", now.decode.drafted),
                ("accepted_tokens", "Those of them that stood.", now.decode.accepted),
            ):
                yield from _counter(name, text, "position", {str(at): count for at, count in enumerate(counts, 1)})


def _requests(now: Counters) -> Iterator[Metric]:
    free = now.pages - now.pages_in_use - now.pages_idle
    pages = {"in_use": now.pages_in_use, "idle": now.pages_idle, "free": free, "saved": now.pages_saved}
    moves = {"save": now.page_saves, "restore": now.page_restores}
    yield from _gauge("requests_running", "Requests that share the batch.", "", {"": now.running})
    yield from _gauge("requests_waiting", "Requests in the queue, paused ones included.", "", {"": now.waiting})
    yield from _counter("requests", "Requests that the engine has finished.", "reason", now.finished)
    yield from _counter("pauses", "Times that a request gave up its pages.", "", {"": now.preemptions})
    yield from _counter("prompt_tokens", "Tokens of finished requests' prompts.", "", {"": now.prompt_tokens})
    yield from _counter("cached_tokens", "Those of them that were cached.", "", {"": now.cached_tokens})
    yield from _counter("generated_tokens", "Tokens of finished replies.", "", {"": now.generated_tokens})
    yield from _gauge("kv_pages", "Pages of the KV pool, and those saved in RAM.", "state", pages)
    yield from _gauge("checkpoints", "Of recurrent state and sliding windows.", "", {"": now.checkpoints or None})
    yield from _counter("kv_page_moves", "Pages moved between the pool and RAM.", "direction", moves)


def _rounds(tallies: Mapping[str, Tally]) -> Iterator[Metric]:
    def each(read: Callable[[Tally], float | None]) -> Samples:
        return {phase: read(tally) for phase, tally in tallies.items()}

    terms = {f"{phase} {term}": spent for phase, tally in tallies.items() for term, spent in tally.seconds.items()}
    tiers = {
        f"{phase} {name.removesuffix('_bytes')}": count
        for phase, tally in tallies.items()
        for name, count in tally.counters.items()
        if name.endswith("_bytes")
    }
    yield from _counter("rounds", "Windows run.", "phase", each(lambda tally: tally.steps))
    yield from _counter("round_tokens", "Tokens yielded, or rows read.", "phase", each(lambda tally: tally.tokens))
    yield from _counter("round_seconds", "Wall time of steps.", "phase", each(lambda tally: tally.wall))
    yield from _counter("round_term_seconds", "Time in each term of a step.", "phase term", terms)
    yield from _counter("expert_bytes", "Expert weights read, by where they came from.", "phase tier", tiers)
    uses = each(lambda tally: tally.counters.get("expert_uses"))
    hits = each(lambda tally: tally.counters.get("expert_hits"))
    yield from _counter("expert_uses", "Experts that the layers chose.", "phase", uses)
    yield from _counter("expert_hits", "Those of them found in the nearest cache.", "phase", hits)
    reading = each(lambda tally: tally.counters.get("disk_seconds"))
    yield from _counter("disk_seconds", "Time with a read of experts under way.", "phase", reading)
    awaited = each(lambda tally: tally.counters.get("disk_awaited"))
    yield from _counter("disk_awaited_bytes", "Expert weights that arrived during disk_wait.", "phase", awaited)
    rates = {phase: ratio(hits[phase], uses[phase]) for phase in tallies}
    yield from _gauge("expert_hit_rate", "Hits over uses since the start.", "phase", rates)
