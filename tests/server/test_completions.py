import json
import subprocess
import sys

import httpx
import pytest

from hotset import LLM
from support.tiny import write_tiny


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("server") / "tiny.gguf", context=1 << 16)


@pytest.fixture(scope="module")
def client(tiny):
    command = [sys.executable, "-m", "hotset", "serve", "-m", tiny, "--device", "cpu", "--port", "0", "--parallel", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            with httpx.Client(base_url=server.stderr.readline().split()[-1], timeout=30, trust_env=False) as client:
                yield client
        finally:
            server.terminate()


def test_health(client):
    assert client.get("/health").json() == {"status": "ok"}


def test_a_streamed_completion_equals_the_librarys_even_after_a_client_has_left(client, tiny):
    endless = {"prompt": [1], "stream": True, "logit_bias": {"97": 100}}
    with client.stream("POST", "/v1/completions", json=endless) as reply:
        next(reply.iter_lines())
    body = {"model": "any", "prompt": [1, 2, 3], "max_tokens": 20, "temperature": 0, "stream": True}
    *chunks, done = client.post("/v1/completions", json=body).text.strip().split("\n\n")
    choices = [json.loads(chunk.removeprefix("data: "))["choices"][0] for chunk in chunks]
    with LLM(tiny, device="cpu") as llm:
        expected = llm.generate([1, 2, 3], max_tokens=20, temperature=0)
    assert "".join(choice["text"] for choice in choices) == expected.text
    assert (choices[-1]["finish_reason"], done) == (expected.finish_reason, "data: [DONE]")


@pytest.mark.parametrize("body", ["{", "[]", '{"stream": true}', '{"stream": true, "prompt": [320]}'])
def test_a_bad_request_is_a_400(client, body):
    reply = client.post("/v1/completions", content=body)
    assert (reply.status_code, list(reply.json())) == (400, ["error"])
