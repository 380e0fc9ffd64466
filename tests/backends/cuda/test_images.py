"""Images through a whole model on a GPU: M-RoPE in every kind of step, and where the tower finds its scratch."""

import threading
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from hotset import LLM
from hotset.backends.base import Capacity
from hotset.backends.cpu.tower import CpuTower
from hotset.backends.gpu.offload import Offloaded
from hotset.backends.reference.backend import ReferenceBackend
from hotset.engine.requests import output
from hotset.engine.requests.images import SequenceImages
from hotset.engine.requests.prompt import ImageSpan
from hotset.engine.scheduling import images as encoding
from hotset.models import load_model
from hotset.weights.gguf import ModelFile
from support.drafts import ENDLESS
from support.gpus import open_cuda, row_errors
from support.logits import sequence_batch
from support.scripted import PATIENCE, Call, random_ids
from support.seeing import TowerShape, ask, picture, user, write_seeing

FLOAT_ERROR = 3e-3
# Every expert is chosen, so that no rounding can flip the routing.
SHAPE = {"width": 128, "heads": 2, "kv_heads": 1, "experts": 2, "top_k": 2}
SMALL_TOWER = TowerShape(layers=1, heads=1, inner=48)
MESSAGES = [user(picture(40, 16), "Hm?")]


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("emulated", "qwen4exp"),
        *(pytest.param("real", family, marks=pytest.mark.gpu) for family in ("qwen4exp", "qwen35moe", "qwen35")),
    ],
)
def test_rotary_positions_and_image_rows_match_the_reference(kind, tmp_path, family):
    """Through a prefill, a short chunk that ends an image, graphs, an indexer's blocks, and a chain of drafts."""
    path = write_seeing(tmp_path, family, mtp=True, budget=8, **SHAPE)
    plan = load_model(ModelFile.open(path), mtp=True, tower=ModelFile.open(tmp_path / "mmproj-tiny.gguf")).plan
    span = ImageSpan(3, rows=3, columns=5, image=None, scaled=None)
    images = SequenceImages((span,), plan, 32)
    images.give(span, np.random.default_rng(0).normal(0, 0.1, (15, 128)).astype(np.float32))
    tokens = random_ids(22)

    def with_image(batch, start, stop, shift):
        runs = list(images.embeddings(start + shift, stop + shift))
        batch = replace(batch, rope_offsets=images.rope_offsets(start, stop))
        for first, rows in runs:
            batch = replace(
                batch, image_rows=np.arange(first, first + len(rows), dtype=np.int32), image_embeddings=rows
            )
        return batch

    def run(backend):
        logits, probs = [], []
        for step, (start, stop) in enumerate([(0, 14), (14, 18), (18, 20), (20, 21)]):
            source = 1 - step % 2 if step else -1
            batch = sequence_batch(plan, tokens, start, stop, source=source, target=step % 2, spare=3)
            backend.run(with_image(batch, start, stop, 0))
            logits.append(backend.read(plan.sample.logits, len(batch)))
            following = np.array(tokens[start + 1 : stop + 1], np.int32)
            batch = replace(batch, tokens=following, outputs=batch.outputs[-1:], params=batch.params[-1:])
            probs.append(backend.draft(with_image(batch, start, stop, 1), 3 if stop > 18 else 1).probs[0])
        return np.concatenate(logits), np.concatenate(probs)

    capacity = Capacity(rows=16, outputs=16, pages=1, states=2)
    expected_logits, expected_probs = run(ReferenceBackend(plan, capacity))
    with closing(open_cuda(kind, plan, capacity)) as backend:
        logits, probs = run(backend)
    assert row_errors(logits, expected_logits).max() < FLOAT_ERROR
    np.testing.assert_allclose(probs, expected_probs, rtol=5 * FLOAT_ERROR)


def reply(llm, on_asked=lambda: None):
    with mock.patch.object(output, "find_logprobs", lambda logits, token, count: logits.copy()):
        call = ask(llm, MESSAGES, temperature=0, max_tokens=4, logit_bias=ENDLESS, logprobs=1)
        on_asked()
        return call.result().tokens, np.array(call.logprobs)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A model whose hot set can lend the tower its scratch, and the CPU's reply."""
    shape = SHAPE | {"experts": 16}
    path = write_seeing(tmp_path_factory.mktemp("seeing"), tower=SMALL_TOWER, **shape)
    with LLM(path, device="cpu", pool_workers=0, ctx=64) as llm:
        return path, reply(llm)


@pytest.mark.parametrize("place", ["hot set", "free VRAM", "second stage", "CPU"])
def test_the_tower_holds_no_vram_and_the_reply_is_the_cpus(kind, gpu_in_use, seeing, place, monkeypatch, caplog):
    path, (expected_tokens, expected_logits) = seeing
    options = {"device": "cuda", "ctx": 64, "image_tokens": 12, "pool_workers": 1, "warm_start": "off", "spec": "off"}
    if place == "hot set":
        options["expert_cache"] = "4M"
    elif place == "second stage":
        options["device"] = f"cuda:{gpu_in_use.index},{gpu_in_use.index}"
    elif place == "CPU":
        monkeypatch.setattr("hotset.backends.gpu.layout.DESKTOP_MARGIN", 0)
        monkeypatch.setattr("hotset.backends.gpu.tower_placement.scratch_pieces", lambda plan, patches: [1 << 40])
    with (
        mock.patch.object(Offloaded, "lent", autospec=True, side_effect=Offloaded.lent) as lent,
        mock.patch.object(CpuTower, "start", autospec=True, side_effect=CpuTower.start) as on_cpu,
        LLM(path, **options) as llm,
    ):
        tokens, logits = reply(llm)
        if kind == "emulated" and place == "free VRAM":
            held = llm.engine.visit(lambda backend: sum(map(len, backend._device.allocations.values())))
            with LLM(path, mmproj="off", **options) as blind:
                assert held == blind.engine.visit(lambda backend: sum(map(len, backend._device.allocations.values())))
    assert (lent.called, on_cpu.called) == (place == "hot set", place == "CPU")
    assert ("Images are read on the CPU" in caplog.text) == (place == "CPU")
    assert tokens == expected_tokens
    assert row_errors(logits, expected_logits).max() < FLOAT_ERROR


def test_overlapped_steps_go_on_between_the_towers_turns(gpu_in_use, seeing, monkeypatch):
    """Each turn takes slots that the steps before it have filled again."""
    path, (expected_tokens, expected_logits) = seeing
    monkeypatch.setattr(encoding, "SHARED_SECONDS", 0)
    text = {"temperature": 0, "max_tokens": 10, "logit_bias": ENDLESS}
    options = {"ctx": 128, "image_tokens": 12, "pool_workers": 1, "warm_start": "off", "spec": "off"}
    with LLM(path, device="cpu", **options) as llm:
        expected_text = llm.generate([1], **text).tokens
    steps = []
    asked = threading.Event()

    def observe(batch, watch, is_decode):
        asked.wait(PATIENCE)  # or a real GPU would end the text before the image has come
        steps.append(llm.engine.encoder._current is not None)

    with LLM(path, device="cuda", expert_cache="4M", **options) as llm:
        llm.engine.observer = observe
        talking = Call(llm, [1], **text)
        tokens, logits = reply(llm, asked.set)
        assert talking.result().tokens == expected_text
    assert any(steps)
    assert tokens == expected_tokens
    assert row_errors(logits, expected_logits).max() < FLOAT_ERROR
