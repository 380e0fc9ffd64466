import json
import time
from dataclasses import replace

import pytest

from hotset.cli import invoke
from hotset.engine.config import Config, Sampling
from hotset.engine.stats import Tally
from hotset.measure.arm import Trial
from hotset.measure.session import Run, Setup
from support.tiny import write_tiny


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("measure") / "tiny.gguf", formats="Q8_0", context=4096)


@pytest.fixture
def say(capsys):
    """Runs a command on the CPU in this process. Returns what it printed, parsed if it is JSON."""

    def call(*arguments, status=0):
        returned = invoke([*map(str, arguments), "--device", "cpu"])
        out, errors = capsys.readouterr()
        assert returned == status, errors
        return errors if status else json.loads(out) if "--json" in arguments else " ".join(out.split())

    return call


@pytest.fixture
def trial():
    """Makes up the result of a run with these options."""

    def make(options, speed, *, tokens=range(32), counters=None, drafted=0, **setup):
        tally = Tally(32, 32, 32 / speed, {}, counters or {})
        tally.drafted[0] = drafted
        settings = vars(Config()) | vars(Sampling()) | dict(options)
        plain = Setup(settings, "cpu", "avx2", None, [[0], [1]], 64, 32)
        return Trial(Run(1, 10 * speed, speed, list(tokens), tally, []), replace(plain, **setup), [])

    return make


@pytest.fixture
def until():
    """Calls `attempt` until it returns something. For what needs a share of a machine that may be busy."""

    def repeat(attempt):
        deadline = time.monotonic() + 120
        while not (result := attempt()):
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return result

    return repeat
