"""The prefix cache on disk. The scripted backend fails, or answers otherwise, on any page or state that is wrong."""

import errno
import os
import random
import shutil
import sys
import threading
import time

import numpy as np
import pytest

from hotset import LLM
from hotset.engine.kv.disk import folder, restore
from hotset.engine.kv.disk.folder import Folder, cache_path, stored_files
from hotset.engine.requests.prompt import Prompt
from hotset.plan.ops import PAGE_TOKENS
from support.drafts import DEVICES, ENDLESS, options_for
from support.scripted import PATIENCE, Call, continuation, play, random_ids
from support.tiny import write_tiny

FAMILIES = pytest.mark.parametrize("family", ["qwen3moe", "qwen35moe", "kolibri1"])  # full, recurrent, sliding
PROMPT = random_ids(700)
FOLLOW_UP = PROMPT + continuation(PROMPT, 20) + random_ids(30, 1)


@pytest.fixture
def start(scripted):
    return lambda *script, **options: scripted(*script, **{"disk_cache": "1G"} | options)[0]


def cached(llm, prompt, count=20):
    result = llm.generate(prompt, max_tokens=count)
    assert result.tokens == continuation(prompt, count)
    return result.stats["cached_tokens"]


def cached_once(llm, prompt):
    with llm:
        return cached(llm, prompt)


def files(kind="*"):
    """Lists the files of a kind, with those for the start of a sequence first."""
    return sorted(cache_path().glob(f"{kind}/*"), key=lambda path: -path.stat().st_mtime_ns)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@FAMILIES
def test_a_conversation_resumes_after_a_restart(start, family):
    assert cached_once(start(family=family), PROMPT) == 0
    assert cached_once(start(family=family), FOLLOW_UP) == (704 if family == "qwen3moe" else 719)
    assert len(PROMPT) - cached_once(start(family=family), PROMPT) <= PAGE_TOKENS


@FAMILIES
def test_an_edited_prompt_resumes_before_the_edit(start, family):
    cached_once(start(family=family), PROMPT)
    assert 256 <= cached_once(start(family=family), PROMPT[:600] + random_ids(50, 2)) <= 600


@FAMILIES
def test_an_idle_model_writes_with_no_close_and_another_reads_it(start, family):
    cached(start(family=family), PROMPT)
    until(lambda: len(files("pages")) == 22 and (family == "qwen3moe" or files("states")))
    assert cached(start(family=family), FOLLOW_UP) >= 256


def test_what_ram_has_forgotten_comes_back_from_disk(start):
    llm = start(ctx=1024, parallel=1, prefix_cache=0)
    cached(llm, PROMPT)
    until(lambda: len(files("pages")) == 22)
    cached(llm, random_ids(1000, 5))
    assert cached(llm, FOLLOW_UP) == 704


def test_a_request_that_a_shutdown_cuts_off_keeps_its_prefill(start):
    llm = start()
    call = Call(llm, PROMPT)
    until(lambda: call.tokens)
    llm.close()
    assert cached(start(), PROMPT) == 672


def test_each_page_is_written_once_and_never_by_the_engine(start, monkeypatch):
    written = []
    write = Folder.write

    def noted(self, name, *rest):
        written.append((name, threading.current_thread().name))
        write(self, name, *rest)

    monkeypatch.setattr(Folder, "write", noted)
    for prompt in (PROMPT, FOLLOW_UP, PROMPT):
        cached_once(start(), prompt)
    assert len(written) == len(set(written)) == 24
    assert {thread for _, thread in written} == {"hotset-disk-write"}


def test_pages_are_known_by_the_prompts_keys(start, monkeypatch):
    cached_once(start(), PROMPT)
    monkeypatch.setattr(Prompt, "keys", property(lambda self: (*self.tokens[:100], -(2**80), *self.tokens[101:])))
    assert [cached_once(start(), PROMPT) for _ in range(2)] == [96, 672]


def test_a_reply_is_remembered_as_the_model_wrote_it(start):
    """Byte by byte, which is not how the tokenizer would cut it."""
    script = play(b"in the inner theatre, on the other hand, " * 3)
    messages = [{"role": "user", "content": "Where?"}]
    with start(script) as llm:
        first = llm.chat(messages)
    messages += [first.message, {"role": "user", "content": "Why?"}]
    length = first.stats["prompt_tokens"] + len(first.tokens) - 1
    assert start(script).chat(messages).stats["cached_tokens"] == length // PAGE_TOKENS * PAGE_TOKENS
    shutil.rmtree(cache_path() / "replies")
    assert start(script).chat(messages).stats["cached_tokens"] == 0


def test_it_is_off_unless_asked_for(scripted, disk_cache_dir):
    for options in ({}, {"disk_cache": 0}):
        cached_once(scripted(**options)[0], PROMPT)
    assert not disk_cache_dir.exists()


def test_it_is_private_and_announced(start, caplog):
    cache_path().mkdir(0o755, parents=True)
    with caplog.at_level("INFO", "hotset"):
        cached_once(start(family="qwen35moe"), PROMPT)
    assert f"{cache_path()}, up to 1.0 GiB" in caplog.text
    assert {path.stat().st_mode & 0o077 for path in (cache_path(), *cache_path().rglob("*"))} == {0}


@pytest.mark.parametrize(("free", "limit"), [(50 << 30, 5 << 30), (1 << 40, 20 << 30)])
def test_the_default_bound_follows_the_free_disk(monkeypatch, free, limit):
    usage = shutil.disk_usage("/")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert Folder(cache_path(), None).limit == limit


def test_no_files_name_is_interned(monkeypatch):
    """Python 3.12 never frees such a string, and there is a new name for every page."""
    interned = []
    monkeypatch.setattr(sys, "intern", lambda text: interned.append(text) or text)
    small = Folder(cache_path(), 4 * folder.BLOCK)
    for index in range(8):
        small.write(f"pages/digest{index}", [np.full(9, index, np.uint8)], index)
        assert small.read(f"pages/digest{index}")[0].tolist() == [index] * 9
    assert (small.has("pages/digest0"), small.read("pages/digest0")) == (False, None)
    assert [text for text in interned if text.startswith("digest")] == []


def test_two_models_keep_to_one_bound_and_the_oldest_files_go(start):
    limit = 1 << 20
    prompts = [random_ids(600, seed) for seed in range(20)]
    with start(disk_cache=limit) as first, start(disk_cache=limit) as second:
        for index, prompt in enumerate(prompts):
            cached((first, second)[index % 2], prompt, 1)
    assert limit * 0.8 < sum(size for _, size, _ in stored_files(cache_path())) <= limit
    llm = start(disk_cache=limit)
    assert [cached(llm, prompts[-1]), cached(llm, prompts[0])] == [576, 0]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "emptied": lambda path: os.truncate(path, 0),
    "misnamed": lambda path: shutil.copy(files("pages")[0], path),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_costs_one_prefill_from_there(start, damage):
    cached_once(start(), PROMPT)
    DAMAGE[damage](files("pages")[10])
    assert [cached_once(start(), PROMPT) for _ in range(2)] == [320, 672]


@pytest.mark.parametrize("family", ["qwen35moe", "kolibri1"])
def test_damage_falls_back_on_an_earlier_checkpoint(start, family):
    cached_once(start(family=family), PROMPT)
    flip(files("pages")[20])
    assert 256 <= cached_once(start(family=family), FOLLOW_UP) <= 20 * PAGE_TOKENS + 31
    for path in files("states"):
        flip(path)
    assert cached_once(start(family=family), FOLLOW_UP) == 0


def test_any_change_to_a_file_is_noticed():
    rng = random.Random(0)
    store = Folder(cache_path(), 1 << 20)
    for _ in range(100):
        parts = [np.frombuffer(rng.randbytes(rng.randrange(20)), np.uint8) for _ in range(rng.randrange(1, 4))]
        store.write("pages/a", parts, 0)
        assert [part.tobytes() for part in store.read("pages/a")] == [part.tobytes() for part in parts]
        data = bytearray((cache_path() / "pages/a").read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (cache_path() / "pages/a").write_bytes(data[: rng.choice([None, rng.randrange(len(data))])])
        assert store.read("pages/a") is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_still_serves_what_it_has(start, monkeypatch, caplog, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    cached_once(start(), PROMPT)
    monkeypatch.setattr(folder, "_private", refuse)
    with start() as llm:
        assert [cached(llm, FOLLOW_UP), cached(llm, random_ids(200, 7))] == [704, 0]
    assert caplog.text.count(os.strerror(code)) == 1


def test_a_folder_that_cannot_be_made_is_one_warning(start, disk_cache_dir, caplog):
    disk_cache_dir.touch()
    assert cached_once(start(), PROMPT) == 0
    assert "HOTSET_DISK_CACHE_DIR" in caplog.text


def test_a_disk_that_hangs_holds_up_nobody_for_long(start, monkeypatch):
    cached_once(start(), PROMPT)
    answers = threading.Event()
    monkeypatch.setattr(Folder, "read", lambda *_: answers.wait() and None)
    llm = start()
    try:
        stuck = Call(llm, PROMPT)
        assert cached(llm, PROMPT[5:20], 1) == 0
        stuck.request.cancel()
        assert stuck.result().finish_reason == "cancelled"
        monkeypatch.setattr(restore, "STALL_SECONDS", 0)
        assert cached(llm, PROMPT) == 0
    finally:
        answers.set()


@FAMILIES
def test_restores_beside_preemptions_and_cancels_lose_no_page(start, family):
    rng = random.Random(0)
    stems = [random_ids(400, seed) for seed in range(4)]
    for _ in range(3):
        with start(family=family, ctx=512, parallel=3) as llm:
            prompts = [rng.choice(stems)[: rng.randrange(30, 400)] + random_ids(9, seed) for seed in range(16)]
            calls = [Call(llm, prompt, max_tokens=60) for prompt in prompts]
            for call in calls[::5]:
                call.request.cancel()
            for prompt, call in zip(prompts, calls, strict=True):
                tokens = call.result().tokens
                assert tokens == continuation(prompt, len(tokens) if call.request.cancelled else 60)
            assert llm.engine.counters().pages_in_use == 0


def test_other_weights_or_another_layout_never_meet_these_pages(tmp_path):
    def cached_with(**options):
        with LLM(tmp_path / "tiny.gguf", disk_cache="1G", **options_for("cpu") | options) as llm:
            return llm.generate(PROMPT[:100], max_tokens=1).stats["cached_tokens"]

    def nudge(tensors):
        tensors["blk.0.attn_k.weight"][0, 0] += 1

    path = write_tiny(tmp_path / "tiny.gguf")
    assert [cached_with(), cached_with(ctx=128, parallel=1), cached_with(kv="q8_0")] == [0, 96, 0]
    before = path.stat()
    path.write_bytes(write_tiny(tmp_path / "tuned.gguf", edit=nudge).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, cached_with()) == (before.st_size, 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "kv"), [("qwen3moe", "q8_0"), ("qwen35moe", "f16"), ("gpt-oss", "f16"), ("deepseek4", "f16")]
)
def test_logits_from_disk_are_those_from_ram(tmp_path, device, family, kv):
    def ask(llm, prompt):
        """Returns the cached tokens, and the bytes of the logits after the prompt."""
        result = llm.generate(prompt, max_tokens=1)
        logits = llm.engine.visit(lambda backend: backend.read(llm.model.plan.sample.logits, 1))
        return result.stats["cached_tokens"], logits.tobytes()

    path = write_tiny(tmp_path / "tiny.gguf", family, context=512, width=64)
    options = options_for(device) | {"kv": kv, "disk_cache": "1G", "temperature": 0, "logit_bias": ENDLESS}
    prompt = PROMPT[:300]
    with LLM(path, **options) as llm:
        prompt += llm.generate(prompt, max_tokens=21 if family == "qwen3moe" else 12).tokens + random_ids(9, 1)
    with LLM(path, **options) as llm:
        from_disk = ask(llm, prompt)
    with LLM(path, **options | {"disk_cache": 0}) as llm:
        llm.generate(prompt[:300], max_tokens=len(prompt) - 309)
        assert ask(llm, prompt) == from_disk
    assert from_disk[0] == len(prompt) - 10
