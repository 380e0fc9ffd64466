"""What release 0.1.0 stored opens whole. The files in stored/ are as it wrote them, from seeded weights.

They are opened through the public surface alone, so that restructuring never has to touch this.
"""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hotset import LLM

STORED = Path(__file__).parent / "stored"
MODEL = STORED / "converted.gguf"
EXPECTED = json.loads((STORED / "expected.json").read_text())
FOUR_EXPERTS = "96K"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "hotset"


def report(*arguments):
    command = [sys.executable, "-m", "hotset", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_a_converted_model_of_converter_2():
    with LLM(MODEL, device="cpu") as llm:
        assert llm.tokenize(EXPECTED["text"]) == EXPECTED["ids"]
        np.testing.assert_allclose(llm.logits(EXPECTED["ids"])[-1, 96:112], EXPECTED["logits"], atol=0.02)
        reply = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=1)
        assert reply.stats["prompt_tokens"] == EXPECTED["chat_tokens"]
        assert llm.sampling.temperature == pytest.approx(0.6)


def test_a_trace_of_version_1():
    replayed = report("replay", STORED / "trace.jsonl")
    assert {key: replayed[key] for key in ("model", "tokens", "caches")} == EXPECTED["replay"]
    assert {policy: replayed["hit_rates"][policy] for policy in EXPECTED["hit_rates"]} == EXPECTED["hit_rates"]


def test_a_hot_set_of_version_1(cache, caplog):
    def first_hit_rate():
        with LLM(MODEL, device="cpu", expert_ram=FOUR_EXPERTS, spec="off") as llm:
            llm.generate(EXPECTED["ids"][:1], max_tokens=1)
            counters = llm.engine.counters().prefill.counters
        return counters["expert_hits"] / counters["expert_uses"]

    shutil.copytree(STORED / "hot-sets", cache / "hot-sets")
    assert first_hit_rate() == 1
    assert [path.name for path in (cache / "hot-sets").iterdir()] == [EXPECTED["hot_set"]]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    shutil.rmtree(cache / "hot-sets")
    assert first_hit_rate() < 1


def test_a_calibration_of_version_1(cache):
    """Its name and its `machine` stand for the machine that made it, so this one's take their place."""
    fixed = ["--pool-workers", 0, "--spec", "off", "--budget", 30, "--prompt-tokens", 4, "--tokens", 4]
    path = Path(report("calibrate", "-m", MODEL, "--device", "cpu", *fixed)["saved"])
    here = json.loads(path.read_text())["machine"]
    stored = json.loads((STORED / "calibration.json").read_text())
    assert here.keys() == stored["machine"].keys()
    path.write_text(json.dumps(stored | {"machine": here}))
    saved = report("inspect", "-m", MODEL, "--device", "cpu")["calibration"]
    assert saved == {"settings": {"pool_workers": 0, "spec_min_p": 0.5}, "overridden": [], "stale": []}
    with LLM(MODEL, device="cpu") as llm:
        assert (llm.config.pool_workers, llm.config.spec_min_p) == (0, 0.5)
