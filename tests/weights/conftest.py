import os
import sys
import time

import pytest
from huggingface_hub import close_session, constants

from hotset.weights import installed
from hotset.weights.hub import client
from support.mock_hub import MockHub, serving


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that downloads wait between tries, which are noted and not spent."""

    class Clock:
        time = staticmethod(time.time)
        sleep = (noted := []).append

    monkeypatch.setattr(client, "time", Clock)
    return Clock.noted


@pytest.fixture
def hub(tmp_path, monkeypatch, pauses):
    """A hub, empty caches, and a home and a working folder of the test's own, for child processes too."""
    with serving(MockHub(tmp_path / "hub")) as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name in list(os.environ):
            if name.startswith("HF_") or name.lower().endswith("_proxy") or name in ("LLAMA_CACHE", "OLLAMA_MODELS"):
                monkeypatch.delenv(name)
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HUB_CACHE": tmp_path / "downloads",
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "XDG_CACHE_HOME": tmp_path / "cache",
            "HOME": tmp_path,
            "PYTHONPATH": ":".join(sys.path),
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(installed, "OLLAMA_SERVICE_FOLDERS", ())
        monkeypatch.chdir(tmp_path)
        yield server
        server.go_on.set()


@pytest.fixture
def new_session():
    """The hub's client reads the proxies once, when it is made."""
    close_session()
    yield
    close_session()
