"""Each family, converted and run, against `transformers`."""

import json
import shutil

import pytest

from hotset.backends.reference import ReferenceBackend
from hotset.weights.convert import convert
from hotset.weights.gguf import ModelFile
from support.checkpoints import MODEL_TYPES, edit_config, make_checkpoint
from support.logits import cpu_backend, file_logits, row_errors

TOLERANCE = 2e-3


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CASES = {name: (name, {}) for name in MODEL_TYPES} | {
    "not-renormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "sharded": ("mixtral", {"save": {"max_shard_size": "300KB"}}),
    "llama3-rope": ("llama", rope("llama3", **LLAMA3)),
    "linear-rope": ("llama", rope("linear", factor=3.0)),
    "yarn": ("qwen3_moe", rope("yarn", **YARN)),
    "tuned-yarn": ("llama", rope("yarn", **YARN, beta_fast=8.0, beta_slow=2.0, attention_factor=1.3, truncate=False)),
    **{f"fused-{name}": (name, {"save": {"save_original_format": False}}) for name in MODEL_TYPES if name != "llama"},
}


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model_type, settings = CASES[request.param]
    checkpoint = make_checkpoint(folder / "checkpoint", model_type, **settings)
    return checkpoint, convert(checkpoint.folder, folder / "model.gguf", "f32")


@pytest.mark.parametrize("chunk", [None, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("backend", [ReferenceBackend, cpu_backend], ids=["reference", "cpu"])
@pytest.mark.parametrize("case", CASES, indirect=True)
def test_logits_match(case, backend, chunk):
    checkpoint, path = case
    logits = file_logits(path, checkpoint.tokens, chunk=chunk, backend=backend)
    assert row_errors(logits, checkpoint.logits).max() < TOLERANCE


@pytest.mark.parametrize("case", MODEL_TYPES, indirect=True)
def test_every_tensor_matters(case, tmp_path):
    """Otherwise a match would say nothing about that tensor's place in the plan."""
    checkpoint, path = case
    original, scrambled = path.read_bytes(), tmp_path / "scrambled.gguf"
    for tensor in ModelFile.open(path).tensors.values():
        data = bytearray(original)
        data[tensor.offset : tensor.offset + tensor.nbytes] = tensor.floats().ravel()[::-1].tobytes()
        scrambled.write_bytes(data)
        errors = row_errors(file_logits(scrambled, checkpoint.tokens[:8]), checkpoint.logits[:8])
        assert errors.max() > 5 * TOLERANCE, tensor.name


@pytest.mark.parametrize("case", ["yarn", "llama3-rope", "mixtral"], indirect=True)
def test_old_spelling_of_rope_gives_the_same_file(case, tmp_path):
    checkpoint, path = case
    folder = shutil.copytree(checkpoint.folder, tmp_path / checkpoint.folder.name)
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_config(folder, rope_parameters=None, rope_theta=int(theta), rope_scaling=scaling if len(scaling) > 1 else None)
    assert convert(folder, tmp_path / "old.gguf", "f32").read_bytes() == path.read_bytes()
