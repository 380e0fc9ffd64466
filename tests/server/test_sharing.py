"""Requests that overlap, wait and leave."""

import gc
import json
import threading
from contextlib import ExitStack, closing

import pytest

from hotset.engine.requests.request import Request
from hotset.server.apis.openai.chat import ChatBody
from hotset.server.http import exchange
from hotset.server.http.connections import Connection
from hotset.text.chat import ChatRequest
from hotset.text.conversation.schema import References
from hotset.text.grammar.schema_forms import Forms
from support.scripted import PATIENCE, continuation, random_ids
from support.serving import CHAT, COMPLETIONS, MESSAGES, PATHS, RESPONSES, asking, until
from support.text import TOOLS


def opened(server):
    counters = server.llm.engine.counters()
    return counters.running + counters.waiting


def answer(connection):
    with closing(connection):
        return json.load(connection.getresponse())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stage", "path"), [("queued", CHAT), ("prefill", MESSAGES), ("decode", RESPONSES)])
def test_10_a_client_that_leaves_stops_its_work(own, stage, path, stream):
    server = own(parallel=1)
    backend, body = server.backend, asking(path, "a" * (3000 if stage == "prefill" else 10), stream=stream)
    backend.hold()
    ahead = server.send(COMPLETIONS, {"prompt": [1], "max_tokens": 3}) if stage == "queued" else None
    until(lambda: opened(server) == bool(ahead))
    with closing(server.send(path, body)):
        until(lambda: opened(server) == 1 + bool(ahead))
        backend.step(0 if ahead else 2)
    until(lambda: len(server.service.open) == bool(ahead))
    backend.resume()
    until(lambda: not opened(server))
    assert len(backend.batches) == 3  # the one in hand is the last
    if ahead:
        assert answer(ahead)["usage"]["completion_tokens"] == 3
    metrics = server.metrics()
    assert (metrics["hotset_requests_total cancelled"], metrics["hotset_kv_pages in_use"]) == (1, 0)
    if stage == "prefill":
        timings = server.post(path, body | {"stream": False, "max_tokens": 1})["timings"]
        assert timings["cached_tokens"] == 3 * backend.capacity.rows
    reply = server.post(COMPLETIONS, {"prompt": [5, 6], "max_tokens": 9})
    assert reply["choices"][0]["text"].encode() == bytes(continuation([5, 6], 9))


def test_11_a_slow_prefill_and_the_queue_behind_it_send_real_events(own, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 0.05)
    server = own(parallel=1)
    server.backend.hold()
    with ExitStack() as stack:
        streams = {path: stack.enter_context(server.stream(path, asking(path, max_tokens=2))) for path in PATHS}
        seen = {path: [next(events) for _ in range(4)] for path, events in streams.items()}
        assert not server.backend.batches
        assert seen[CHAT][-1]["choices"][0]["delta"] == {}
        assert seen[COMPLETIONS][-1]["choices"][0]["text"] == ""
        assert (seen[MESSAGES][-1]["type"], seen[RESPONSES][-1]["type"]) == ("ping", "response.in_progress")
        server.backend.resume()
        last = [list(events)[-1] for events in streams.values()]
    assert (*last[:2], last[2]["type"], last[3]["type"]) == ("[DONE]", "[DONE]", "message_stop", "response.incomplete")


def test_tokens_that_came_between_two_writes_do_not_wait_for_the_next_round(own, monkeypatch):
    monkeypatch.setattr(exchange, "PING_SECONDS", 1000)
    server = own()
    server.backend.hold()
    with server.stream(COMPLETIONS, {"prompt": [1]}) as events:
        server.backend.step(3)
        assert "".join(next(events)["choices"][0]["text"] for _ in range(3)).encode() == bytes(continuation([1], 3))


def test_a_wake_with_nothing_to_write_does_not_leave_tokens_waiting(own, monkeypatch):
    for name, seconds in (("PING", 1000), ("GAP", 0.3), ("HOLD", 0.6)):
        monkeypatch.setattr(exchange, f"{name}_SECONDS", seconds)
    server = own()
    server.backend.hold()
    with server.stream(COMPLETIONS, {"prompt": [1]}) as events:
        server.backend.step()
        next(events)
        (open_,) = server.service.open
        open_._loop.call_soon_threadsafe(open_._wake.set)  # as when the write has overtaken its own notice
        server.http.get("/health")
        server.backend.step()
        assert next(events)["choices"][0]["text"].encode() == bytes(continuation([1], 2)[1:])


def test_the_queue_is_bounded(own):
    server = own(parallel=1, max_queue=1)
    server.backend.hold()
    connections = [server.send(CHAT, asking(CHAT, max_tokens=2)) for _ in range(2)]
    until(lambda: opened(server) == 2)
    server.backend.wait_until_held()
    for path in PATHS:
        reply = server.http.post(path, json=asking(path, stream=True))
        assert (reply.status_code, reply.json()["error"]["type"]) == (429, "rate_limit_error")
        assert int(reply.headers["retry-after"]) > 0
    metrics = server.metrics()
    assert [metrics[f"hotset_{name}"] for name in ("requests_running", "requests_waiting", "errors_total 429")] == [
        1,
        1,
        4,
    ]
    server.backend.resume()
    assert [answer(connection)["usage"]["completion_tokens"] for connection in connections] == [2, 2]


def test_four_that_fit_alone_but_not_together_all_finish(own):
    server, prompts = own(ctx=256), [random_ids(40, seed) for seed in range(4)]
    server.backend.hold()
    connections = [server.send(COMPLETIONS, {"prompt": prompt, "max_tokens": 200}) for prompt in prompts]
    until(lambda: opened(server) == 4)
    server.backend.resume()
    texts = [answer(connection)["choices"][0]["text"].encode() for connection in connections]
    assert texts == [bytes(continuation(prompt, 200)) for prompt in prompts]
    assert server.metrics()["hotset_pauses_total"] > 0


def test_a_long_prefill_does_not_stall_a_short_request(own):
    server = own()
    server.backend.hold()
    with closing(server.send(COMPLETIONS, {"prompt": random_ids(8000)})):
        server.backend.wait_until_held()
        short = server.send(COMPLETIONS, {"prompt": [1], "max_tokens": 5})
        until(lambda: opened(server) == 2)
        server.backend.step(7)
        assert answer(short)["usage"]["completion_tokens"] == 5
        assert sum(map(len, server.backend.batches)) < 2000


@pytest.fixture
def alive():
    """Turns the collector off. Counts the objects of some types that have been made since, and not freed."""
    gc.collect()
    gc.disable()
    gc.freeze()  # which hides the older ones
    yield lambda *kinds: sum(type(one) in kinds for one in gc.get_objects())
    gc.unfreeze()
    gc.enable()


def test_a_request_is_freed_as_it_ends_without_the_collector(own, alive):
    server = own()
    for path in PATHS:
        server.post(path, asking(path, max_tokens=2))
        assert server.http.post(path, json=asking(path, "a" * 9000)).status_code == 400
        with server.stream(path, asking(path)) as events:
            next(events)
    for _ in range(5):
        answer(server.send(CHAT, asking(CHAT, max_tokens=1, tools=TOOLS)))
    until(lambda: not (opened(server) or server.service.open))
    server.post(COMPLETIONS, {"prompt": [1], "max_tokens": 1})
    assert alive(exchange.Exchange, Request, ChatRequest) <= 2  # the last may still be in hand
    assert alive(References) == alive(Forms)  # which a cached grammar keeps
    until(lambda: alive(Connection) == len(server.service.connections.open))


def test_a_request_whose_client_left_during_its_preparation_is_freed_too(own, alive, monkeypatch):
    server, began, left = own(), threading.Semaphore(0), threading.Semaphore(0)
    translate = ChatBody.translate

    def held(body, served):
        began.release()
        assert left.acquire(timeout=PATIENCE)
        return translate(body, served)

    monkeypatch.setattr(ChatBody, "translate", held)
    for count in range(1, 6):
        with closing(server.send(CHAT, asking(CHAT))):
            assert began.acquire(timeout=PATIENCE)
        until(lambda: not server.service.open)
        left.release()
        until(lambda count=count: server.metrics().get("hotset_requests_total cancelled") == count)
    server.post(COMPLETIONS, {"prompt": [1], "max_tokens": 1})
    assert alive(exchange.Exchange, Request, ChatRequest) <= 2


def test_metrics_leave_out_what_the_mode_does_not_collect(own):
    plain, drafting = own(), own(spec="lookup")
    for server in (plain, drafting):
        server.backend.script = lambda history: history[-3]
        server.post(COMPLETIONS, {"prompt": [97, 98, 99] * 5, "max_tokens": 60})
    metrics = plain.metrics()
    expected = {"rounds_total decode": 59, "prompt_tokens_total": 15, "time_to_first_token_seconds_count": 1}
    assert {name: metrics[f"hotset_{name}"] for name in expected} == expected
    assert (
        0 < metrics["hotset_round_term_seconds_total decode cpu_dense"] < metrics["hotset_round_seconds_total decode"]
    )
    assert [name for name in metrics if any(word in name for word in ("expert", "gpu", "draft", "accepted"))] == []
    metrics = drafting.metrics()
    assert metrics["hotset_accepted_tokens_total 1"] == metrics["hotset_drafted_tokens_total 1"] > 0


def test_metrics_of_a_gpu(own):
    server = own()
    run, counters = server.backend.run, {"expert_uses": 4, "expert_hits": 3, "pool_bytes": 100, "link_bytes": 7}
    counters |= {"guesses": 5, "guesses_used": 4, "link_wasted": 3}

    def counted(batch):
        outcome = run(batch)
        outcome.counters |= counters
        return outcome

    server.backend.run = counted
    server.post(COMPLETIONS, {"prompt": [1], "max_tokens": 3})
    names = ("hit_rate decode", "hits_total decode", "bytes_total decode pool", "bytes_total prefill link")
    assert [server.metrics()[f"hotset_expert_{name}"] for name in names] == [0.75, 6, 200, 7]
    names = ("expert_guesses_total used", "expert_guesses_total wasted", "link_wasted_bytes_total")
    assert [server.metrics()[f"hotset_{name}"] for name in names] == [8, 2, 6]
