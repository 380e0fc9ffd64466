"""A process that is interrupted, killed or stopped while a real GPU waits for it."""

import signal
import subprocess
import sys
import time

import pytest

from hotset import LLM
from support.gpus import real_gpu
from support.tiny import END_OF_TEXT, IM_END, write_tiny

pytestmark = pytest.mark.gpu
TOKENS = 3000


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    real_gpu()
    return write_tiny(tmp_path_factory.mktemp("signals") / "tiny.gguf", layers=24, width=64, context=4096)


@pytest.fixture
def decoding(model):
    """`hotset run` in mid-reply. The GPU waits for the pool in every layer."""
    flags = f"--raw --device cuda --expert-cache 1 --pcie-frac 0 --pool-workers 1 --spec off --max-tokens {TOKENS}"
    flags += f" --logit-bias {END_OF_TEXT}=-inf --logit-bias {IM_END}=-inf"
    command = [sys.executable, "-m", "hotset", "run", "-m", model, *flags.split(), "Hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(20), process.stderr.read()
        yield process
        process.kill()


def assert_gpu_works(model):
    with LLM(model, device="cuda") as llm:
        assert llm.generate("Hi", max_tokens=1).stats["device"].startswith("cuda")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_process_and_leaves_the_gpu_usable(decoding, model, number):
    decoding.send_signal(number)
    _, errors = decoding.communicate(timeout=10)
    assert decoding.returncode != 0
    assert b"Traceback" not in errors
    assert_gpu_works(model)


def test_a_stopped_process_frees_the_gpu_and_later_goes_on(decoding, model):
    decoding.send_signal(signal.SIGSTOP)
    time.sleep(3)  # past the GPU's patience
    assert_gpu_works(model)
    decoding.send_signal(signal.SIGCONT)
    _, errors = decoding.communicate(timeout=120)
    assert decoding.returncode == 0, errors
