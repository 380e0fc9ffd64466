"""hotset's own error against llama.cpp's, on Granite. Each format takes minutes, and 5 GB of disk for a moment."""

import subprocess
import sys
from pathlib import Path

import pytest

ACCURACY = Path(__file__).parents[2] / "benchmarks" / "accuracy.py"


@pytest.mark.peer
@pytest.mark.timeout(3600)
@pytest.mark.usefixtures("granite_folder")
@pytest.mark.parametrize("format_name", ["bf16", "q8_0", "q4_0", "q4_k_m", "iq3_xxs"])
def test_own_error_is_near_the_peers(peer, format_name):
    command = [sys.executable, ACCURACY, "--peer", peer, "--models", peer.parent / "models", "--formats", format_name]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    ours, theirs = map(float, result.stdout.splitlines()[-1].split("|")[2:4])
    assert ours <= 1.25 * theirs + 0.002
