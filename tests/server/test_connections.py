"""Clients that are silent, slow, greedy or many, and what the others see meanwhile."""

import asyncio
import http.client
import json
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest

from hotset.server.apis.openai.chat import ChatBody
from hotset.server.http import connections, exchange, intake, service, workers
from hotset.server.http.countdown import Countdown
from support.scripted import PATIENCE
from support.serving import CHAT, COMPLETIONS, MESSAGES, answer, asking, connect, head, until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


def rest(client):
    """What arrives until the server closes the connection."""
    data = b""
    with suppress(ConnectionResetError):
        while piece := client.recv(1 << 20):
            data += piece
    return data


def trickle(client, done):
    """Sends a byte at a time until `done()`, or the connection is closed."""
    with suppress(ConnectionError):
        until(lambda: client.send(b" ") and done())


def works(server):
    return server.post(COMPLETIONS, {"prompt": [1], "max_tokens": 3})["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("earlier", [False, True], ids=["first", "kept alive"])
def test_headers_that_trickle_are_cut_off(server, monkeypatch, earlier):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.4)
    with connect(server) as client:
        if earlier:
            client.sendall(HEALTH)
            assert answer(client) == (200, {"status": "ok"})
        client.sendall(HEALTH[:-2] + b"Slow: ")
        trickle(client, lambda: False)
        assert rest(client) == b""


def test_a_silent_connection_is_closed_but_not_an_idle_one_or_a_slow_reply(own, monkeypatch):
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.4)
    server = own()
    server.backend.hold()
    with closing(server.send(COMPLETIONS, {"prompt": [1], "max_tokens": 3})) as waiting, connect(server) as idle:
        idle.sendall(HEALTH)
        assert answer(idle)[0] == 200
        with connect(server) as silent:
            assert rest(silent) == b""
        idle.sendall(HEALTH)
        assert answer(idle)[0] == 200
        server.backend.resume()
        assert waiting.getresponse().status == 200


@pytest.mark.parametrize("path", [MESSAGES, f"{MESSAGES}/count_tokens"])
def test_a_body_that_stops_is_refused(server, monkeypatch, path):
    monkeypatch.setattr(intake, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(connections, "LINGER_SECONDS", 0.1)
    with connect(server) as client:
        client.sendall(head(path, 100) + b"{")
        status, body = answer(client)
        assert (status, body["type"]) == (408, "error")
        assert "Content-Length" in body["error"]["message"]
        assert rest(client) == b""
    assert server.service.bytes_in_flight == 0


def test_a_body_that_trickles_is_refused(server, monkeypatch):
    monkeypatch.setattr(intake, "BODY_SECONDS", 0.3)
    with connect(server) as client:
        client.sendall(head(CHAT, 100_000))
        until(lambda: server.service.open)
        trickle(client, lambda: not server.service.open)
        status, body = answer(client)
    assert (status, body["error"]["message"]) == (408, "The body took over 0.3 s to arrive. Send less.")


def test_a_refused_body_cannot_trickle_for_ever(server, monkeypatch):
    monkeypatch.setattr(connections, "LINGER_SECONDS", 0.2)
    with connect(server) as client:
        client.sendall(head("/absent", 100_000))
        assert answer(client)[0] == 404
        trickle(client, lambda: False)
        assert rest(client) == b""


def test_a_client_that_sends_everything_first_still_reads_an_early_refusal(server):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)) as client:
        client.request("POST", CHAT, b" " * (intake.MAX_BYTES + 1), {"Connection": "close"})
        assert client.getresponse().status == 413


def test_the_largest_upload_makes_room_for_the_others(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_BYTES_IN_FLIGHT", 1 << 20)
    body = json.dumps(asking(CHAT, max_tokens=1)).encode().ljust(400_000)
    with connect(server) as hog, connect(server) as other:
        hog.sendall(head(MESSAGES, 1 << 20) + b" " * 900_000)
        until(lambda: server.service.bytes_in_flight == 900_000)
        assert works(server)
        other.sendall(head(CHAT, len(body)) + body)
        assert answer(other)[0] == 200
        status, refusal = answer(hog)
    assert (status, refusal["error"]["type"]) == (429, "rate_limit_error")
    assert "limit of 1 MiB" in refusal["error"]["message"]
    assert server.service.bytes_in_flight == 0


def test_an_upload_that_is_abandoned_gives_its_room_back(server):
    with connect(server) as client:
        client.sendall(head(CHAT, 1000) + b" " * 500)
        until(lambda: server.service.bytes_in_flight == 500)
    until(lambda: not (server.service.bytes_in_flight or server.service.open))


def unread(server):
    """A client with small buffers, which has asked for a long stream with 100 logprobs a token."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(PATIENCE)
    client.connect(("127.0.0.1", server.port))
    (accepted,) = until(server.service.connections.open.copy)
    accepted.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = json.dumps(asking(CHAT, stream=True, logprobs=True, top_logprobs=100)).encode()
    client.sendall(head(CHAT, len(body)) + body)
    return client


def test_a_client_that_never_reads_loses_its_place(own, monkeypatch):
    monkeypatch.setattr(connections, "READ_SECONDS", 0.2)
    server = own(parallel=1)
    server.backend.script = lambda history: time.sleep(0.002) or ord("a")
    with unread(server):
        until(lambda: not server.service.connections.open)
        assert works(server)
    assert server.metrics()["hotset_requests_total cancelled"] == 1


def test_logprobs_do_not_pile_up_behind_a_slow_reader(own, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_UNSENT_EVENTS", 200)
    server = own()
    with unread(server) as client:
        until(lambda: server.llm.engine.counters().finished.get("cancelled"))
        reply = http.client.HTTPResponse(client)
        reply.begin()
        assert b"200 tokens behind" in reply.read().splitlines()[-2]


def test_a_long_reply_with_logprobs_lets_the_loop_turn(own, monkeypatch):
    """Counts the bytes that are sent between two turns of the event loop."""
    sent, send_bytes = [0], exchange.Exchange._send_bytes

    async def counted(self, data, last):
        sent[-1] += len(data)
        asyncio.get_running_loop().call_soon(sent.append, 0)
        await send_bytes(self, data, last)

    monkeypatch.setattr(exchange.Exchange, "_send_bytes", counted)
    server, body = own(), asking(CHAT, max_tokens=200, logprobs=True, top_logprobs=100)
    entries = server.post(CHAT, body)["choices"][0]["logprobs"]["content"]
    assert [len(entry["top_logprobs"]) for entry in entries] == [100] * 200
    chunks = [chunk["choices"][0]["logprobs"] for chunk in server.events(CHAT, body)[:-1]]
    assert [entry for chunk in chunks if chunk for entry in chunk["content"]] == entries
    assert sum(sent) > 20 * exchange.WRITE_BYTES
    assert max(sent) < 3 * exchange.WRITE_BYTES


def test_at_the_limit_a_new_connection_replaces_the_longest_silent_one(own, monkeypatch, caplog):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 6)
    server = own(parallel=1, max_queue=1)
    server.backend.hold()
    with closing(server.send(COMPLETIONS, {"prompt": [1], "max_tokens": 3})) as waiting, ExitStack() as stack:
        server.backend.wait_until_held()
        silent = [stack.enter_context(connect(server)) for _ in range(30)]
        assert server.http.get("/health").status_code == 200
        assert len(server.service.connections.open) == 8
        assert rest(silent[0]) == b""
        silent[-1].sendall(HEALTH)
        assert answer(silent[-1])[0] == 200
        server.backend.resume()
        assert waiting.getresponse().status == 200
    assert sum("which is the limit" in message for message in caplog.messages) == 1


def test_replies_leave_some_connections_for_health(own, monkeypatch):
    monkeypatch.setattr(connections.Connections, "limit", 8)
    server = own()
    server.backend.hold()
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(closing(server.send(COMPLETIONS, {"prompt": [1]})))
        until(lambda: sum(not request.uploading for request in server.service.open.copy()) == 4)
        refused = server.http.post(CHAT, json=asking(CHAT))
        assert (refused.status_code, "ulimit -n" in refused.text) == (429, True)
        assert server.http.get("/health").status_code == 200


def test_requests_sent_ahead_are_answered_in_order_but_not_hoarded(own, monkeypatch):
    server, body = own(), json.dumps({"prompt": [1], "max_tokens": 1}).encode()
    request = head(COMPLETIONS, len(body)) + body
    with connect(server) as client:
        client.sendall(request * 3 + HEALTH[:-2] + b"Connection: close\r\n\r\n")
        replies = rest(client)
    assert (replies.count(b"200 OK"), replies.endswith(b'{"status":"ok"}')) == (4, True)
    monkeypatch.setattr(connections, "_MAX_PIPELINED_BYTES", 1000)
    with connect(server) as client:
        client.sendall(request * 500)
        assert rest(client).count(b"200 OK") < 10


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01\x02\x00\x01",  # TLS
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        HEALTH[:-2] + b"Cookie: " + b"a" * 70_000,
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"HEAD /health HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
        b"POST /absent HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
    ids=lambda data: repr(data[:12]),
)
def test_what_is_not_http_is_refused_without_a_traceback(server, caplog, data):
    with connect(server) as client:
        client.sendall(data)
        assert rest(client).startswith(b"HTTP/1.1 4")
    assert works(server)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


def test_javas_offer_of_http_2_keeps_its_body(server):
    body = json.dumps(asking(CHAT, max_tokens=2)).encode()
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAB\r\n"
    with connect(server) as client:
        for _ in range(2):
            client.sendall(head(CHAT, len(body), offer))
            until(lambda: server.service.open)
            client.sendall(body)
            status, reply = answer(client)
            assert (status, reply["usage"]["completion_tokens"]) == (200, 2)


def test_curls_expect_100_continue(server):
    body = json.dumps(asking(CHAT, max_tokens=2)).encode()
    with connect(server) as client:
        client.sendall(head(CHAT, len(body), "Expect: 100-continue\r\n"))
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        client.sendall(body)
        assert answer(client)[0] == 200


@pytest.fixture
def gate(monkeypatch):
    """Holds every chat in its preparation, until it is set."""
    event, translate = threading.Event(), ChatBody.translate
    event.held = []

    def held(self, served):
        event.held.append(threading.current_thread())
        assert event.wait(PATIENCE)
        return translate(self, served)

    monkeypatch.setattr(ChatBody, "translate", held)
    monkeypatch.setattr(workers, "SLOW_SECONDS", 0.01)
    yield event
    event.set()


def test_slow_preparations_hold_up_nobody_and_health_says_when_all_are_stuck(own, gate, monkeypatch):
    monkeypatch.setattr(workers, "STUCK_SECONDS", 0.2)
    server = own()
    with ExitStack() as stack:

        def stick(count):
            return [stack.enter_context(closing(server.send(CHAT, asking(CHAT, max_tokens=1)))) for _ in range(count)]

        stuck = stick(15)
        until(lambda: len(gate.held) == 15)
        assert works(server)
        assert server.http.get("/health").status_code == 200
        stuck += stick(1)
        until(lambda: server.http.get("/health").json() == {"status": "stalled"})
        assert server.http.get("/health").status_code == server.http.post(CHAT, json=asking(CHAT)).status_code == 503
        gate.set()
        assert [connection.getresponse().status for connection in stuck] == [200] * 16
    assert server.http.get("/health").json() == {"status": "ok"}


def test_large_bodies_wait_apart_and_one_that_leaves_is_never_prepared(own, gate):
    server, body = own(), json.dumps(asking(CHAT, max_tokens=1)).encode().ljust(service.LARGE_BYTES + 1)
    with closing(server.send(CHAT, body)) as first, closing(server.send(CHAT, body)) as second:
        until(lambda: len(gate.held) == 2)
        with closing(server.send(CHAT, body)):
            until(lambda: server.service.bytes_in_flight == 3 * len(body))
            assert works(server)
        until(lambda: len(server.service.open) == 2)
        gate.set()
        assert (first.getresponse().status, second.getresponse().status, len(gate.held)) == (200, 200, 2)


def test_a_preparation_that_outlasts_its_limit_generates_nothing(own, gate, monkeypatch):
    monkeypatch.setattr(intake, "PREPARE_SECONDS", 0.2)
    server = own()
    reply = server.http.post(CHAT, json=asking(CHAT))
    assert (reply.status_code, "could not be prepared" in reply.text) == (503, True)
    gate.set()
    assert until(lambda: server.llm.engine.counters().finished) == {"cancelled": 1}


def test_a_pause_of_the_process_does_not_use_up_a_limit():
    async def paused():
        expired = asyncio.Event()
        Countdown().start(0.04, expired.set)
        time.sleep(0.1)  # noqa: ASYNC251
        await asyncio.sleep(0.001)
        assert not expired.is_set()
        await expired.wait()

    asyncio.run(paused())
