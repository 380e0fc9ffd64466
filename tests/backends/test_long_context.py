"""What a long prompt costs in memory."""

import subprocess
import sys

import pytest

from support.tiny import write_tiny

TOKENS = 32_768
NARROW = {"hidden": 32, "width": 32, "experts": 2, "heads": 1, "kv_heads": 1, "head": 32, "rotated": 16, "rank": 16}
NARROW |= {"delta_keys": 1, "delta_values": 1, "delta_head": 16, "index_heads": 1, "index_head": 16, "ngram_heads": 1}

SCRIPT = """
import random, re, sys
from hotset import LLM

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

with LLM(sys.argv[1], device="cpu", pool_workers=0, spec="off", prefix_cache=0) as llm:
    tokens = random.Random(0).choices(range(256), k=int(sys.argv[2]))
    llm.generate(tokens[-1024:], max_tokens=1)
    before = peak()
    assert llm.generate(tokens, max_tokens=1, temperature=0).finish_reason
    print(peak() - before, llm.model.plan.page_bytes)
"""


@pytest.mark.parametrize("family", ["gpt-oss", "qwen4exp"])
def test_a_prefill_of_32k_tokens_takes_little_more_than_its_kv(tmp_path, family):
    path = write_tiny(tmp_path / "long.gguf", family, context=TOKENS + 32, **NARROW)
    done = subprocess.run([sys.executable, "-c", SCRIPT, path, str(TOKENS)], capture_output=True, text=True, check=True)
    grown, page_bytes = map(int, done.stdout.split())
    kv = TOKENS // 32 * page_bytes
    # One head's scores would take 4 GiB for the whole prompt, and 64 MiB for a single chunk of it.
    assert kv / 2 < grown < kv + (12 << 20)
