"""Each family, converted and run, against `transformers`."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

from hotset.backends.reference.backend import ReferenceBackend
from hotset.host.errors import HotsetError
from hotset.weights.convert import convert
from hotset.weights.gguf import ModelFile
from support.checkpoints import EXPERTS, MODEL_TYPES, VARIANTS, edit_config, edit_tensors, make_checkpoint
from support.logits import cpu_backend, draft_logits, file_logits, row_errors

TOLERANCE = 2e-3


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# As transformers holds it, with a decay that has no bound, and a layer that reuses the choice of the one before.
GLM5_PLAINER = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "indexer_types": ["full", "full", "shared"],
    "index_kpool": 8,
    "linear_attn_config": None,
    "linear_num_heads": 4,
    "linear_head_dim": 32,
    "linear_lower_bound": None,
    "num_mtp_layers": 0,
    "save": {"save_original_format": False},
}
GEMMA_UNIFIED = {key: value for key, value in VARIANTS["gemma4-dense"][1].items() if "per_layer_input" not in key}
FUSED = ("granitemoe", "qwen3_moe", "mixtral", "kolibri1")
WITH_MTP = [name for name, settings in MODEL_TYPES.items() if "num_mtp_layers" in settings]
CASES = {name: (name, {}) for name in MODEL_TYPES} | {
    **VARIANTS,
    "not-renormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "full-rank-queries": ("glm4_moe_lite", {"q_lora_rank": None, "num_mtp_layers": 0}),
    "glm5-plainer": ("glm5_next", GLM5_PLAINER),
    "gemma4-unified": ("gemma4_unified_text", GEMMA_UNIFIED),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "sharded": ("mixtral", {"save": {"max_shard_size": "300KB"}}),
    "llama3-rope": ("llama", rope("llama3", **LLAMA3)),
    "linear-rope": ("llama", rope("linear", factor=3.0)),
    "yarn": ("qwen3_moe", rope("yarn", **YARN)),
    "tuned-yarn": ("llama", rope("yarn", **YARN, beta_fast=8.0, beta_slow=2.0, attention_factor=1.3, truncate=False)),
    **{f"fused-{name}": (name, {"save": {"save_original_format": False}}) for name in FUSED},
    "glm-head-norms": (
        "glm4_moe",
        {
            "use_qk_norm": True,
            "attention_bias": False,
            "norm_topk_prob": False,
            "n_shared_experts": 2,
            "num_mtp_layers": 0,
        },
    ),
}


@pytest.fixture(scope="module")
def make_case(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        model_type, settings = CASES[name]
        checkpoint = make_checkpoint(folder / "checkpoint", model_type, **settings)
        return checkpoint, convert(checkpoint.folder, folder / "model.gguf", "f32")

    return make


@pytest.fixture
def case(request, make_case):
    return make_case(request.param)


@pytest.mark.parametrize("chunk", [None, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("backend", [ReferenceBackend, cpu_backend], ids=["reference", "cpu"])
@pytest.mark.parametrize("case", CASES, indirect=True)
def test_logits_match(case, backend, chunk):
    checkpoint, path = case
    logits = file_logits(path, checkpoint.tokens, chunk=chunk, backend=backend)
    assert row_errors(logits, checkpoint.logits).max() < TOLERANCE


@pytest.mark.parametrize("chunk", [None, 1], ids=["prefill", "decode"])
@pytest.mark.parametrize("backend", [ReferenceBackend, cpu_backend], ids=["reference", "cpu"])
@pytest.mark.parametrize("case", [*WITH_MTP, "qwen35", "qwen3next"], indirect=True)
def test_draft_logits_match(case, backend, chunk):
    checkpoint, path = case
    logits = draft_logits(path, checkpoint.tokens, chunk=chunk, backend=backend)
    assert row_errors(logits, checkpoint.drafts).max() < TOLERANCE


@pytest.mark.parametrize(
    "case", [*MODEL_TYPES, "llama-biases", "granite-shared", "qwen3next", "minimax-m2", "gemma4-moe"], indirect=True
)
def test_every_tensor_matters(case, tmp_path):
    """Otherwise a match would say nothing about that tensor's place in the plan."""
    checkpoint, path = case
    file = ModelFile.open(path)
    original = path.read_bytes()
    scrambled = tmp_path / "scrambled.gguf"
    mtp = tuple(name.partition("nextn")[0] for name in file.tensors if "eh_proj" in name)
    for tensor in file.tensors.values():
        if tensor.shape == (1,):
            continue  # it is the same backwards
        if tensor.name.startswith(("blk.0.", "blk.1.")) and mtp == ("blk.4.",):
            continue  # the next two layers are of the same kinds
        data = bytearray(original)
        data[tensor.offset : tensor.offset + tensor.nbytes] = tensor.floats().ravel()[::-1].tobytes()
        scrambled.write_bytes(data)
        run, expected = (
            (draft_logits, checkpoint.drafts) if tensor.name.startswith(mtp) else (file_logits, checkpoint.logits)
        )
        errors = row_errors(run(scrambled, checkpoint.tokens, backend=cpu_backend), expected)
        assert errors.max() > 5 * TOLERANCE, tensor.name


@pytest.mark.parametrize("case", ["qwen3_5_moe_text", "qwen4_exp_text", "qwen35"], indirect=True)
def test_a_multimodal_checkpoint_gives_the_same_file(case, tmp_path):
    checkpoint, path = case
    folder = shutil.copytree(checkpoint.folder, tmp_path / checkpoint.folder.name)
    text = json.loads((folder / "config.json").read_text())
    text["layer_types"] = [kind.replace("indexed", "full") for kind in text["layer_types"]]
    wrapper = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(wrapper))
    vision = {"model.visual.pos_embed.weight": np.ones((4, 4), np.float32)}
    edit_tensors(folder, lambda own: vision | {n.replace("model.", "model.language_model."): own[n] for n in own})
    assert convert(folder, tmp_path / "wrapped.gguf", "f32").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(("kind", "error"), [("bf16", 0.003), ("q8_0", 0.01), ("q4_0", 0.12)])
@pytest.mark.parametrize("case", [*WITH_MTP, "kolibri1", "gpt_oss"], indirect=True)
def test_smaller_types_hold_the_same_tensors(case, kind, error, tmp_path):
    checkpoint, path = case
    small = convert(checkpoint.folder, tmp_path / "small.gguf", kind)
    tensors = ModelFile.open(small).tensors
    for name, exact in ModelFile.open(path).tensors.items():
        assert np.linalg.norm(tensors[name].floats() - exact.floats()) <= error * np.linalg.norm(exact.floats()), name
    assert np.isfinite(file_logits(small, checkpoint.tokens, backend=cpu_backend)).all()


@pytest.mark.parametrize("case", ["gpt_oss"], indirect=True)
def test_mxfp4_experts_are_kept_exactly(case, tmp_path):
    checkpoint, _ = case
    random, packed, plain = np.random.default_rng(0), {}, {}
    levels = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
    for layer in range(2):
        for part, rows, columns in (("gate_up", 192, 128), ("down", 128, 96)):
            name = f"model.layers.{layer}.mlp.experts.{part}_proj"
            codes = random.integers(16, size=(EXPERTS, rows, columns // 32, 32), dtype=np.uint8)
            powers = random.integers(120, 124, codes.shape[:-1], dtype=np.uint8)
            packed |= {f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scales": powers}
            weights = levels[codes] * np.float32(2) ** (powers[..., None] - np.float32(127))
            plain[name] = weights.reshape(EXPERTS, rows, columns).swapaxes(1, 2).copy()
    files = []
    for experts, kind in ((packed, "q8_0"), (plain, "f32")):
        folder = shutil.copytree(checkpoint.folder, tmp_path / kind)
        edit_tensors(folder, lambda own, experts=experts: {n: own[n] for n in own.keys() - plain} | experts)
        files.append(ModelFile.open(convert(folder, folder / "m.gguf", kind)).tensors)
    kept = [name for name, tensor in files[0].items() if tensor.format.name == "MXFP4"]
    assert len(kept) == 6
    for name in kept:
        np.testing.assert_array_equal(files[0][name].floats(), files[1][name].floats())


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("qwen4_exp_text", {"output_gate_type": "silu"}, "output_gate_type"),
        ("qwen4_exp_text", {"ple_layer_ids": [1, 3]}, "ple_layer_ids"),
        ("qwen4_exp_text", {"eos_token_id": []}, "eos_token_id"),
        ("qwen4_exp_text", {"hc_count": 2}, "where config.json implies"),
        ("qwen3_5_moe_text", {"layer_types": ["mamba"] * 4}, "layer_types"),
        ("qwen3_5_moe_text", {"linear_value_head_dim": 64}, "linear_value_head_dim"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gemma4-dense", {"hidden_size_per_layer_input": 32}, "E2B and E4B"),
        ("gemma4-dense", {"per_layer_config": {"0": {"head_dim": 64}}}, "per_layer_config"),
        ("glm4_moe", {"n_group": 2}, "n_group"),
        ("kolibri1", {"model_type": "kolibri1_1"}, "kolibri1_1"),
    ],
    indirect=["case"],
)
def test_a_config_that_a_gguf_cannot_describe_is_refused(case, changes, words, tmp_path):
    folder = shutil.copytree(case[0].folder, tmp_path / "edited")
    edit_config(folder, **changes)
    with pytest.raises(HotsetError, match=words):
        convert(folder, tmp_path / "m.gguf")


@pytest.mark.parametrize("case", ["gemma4-moe"], indirect=True)
def test_gemmas_released_layout_gives_the_same_file(case, tmp_path):
    checkpoint, path = case
    folder = shutil.copytree(checkpoint.folder, tmp_path / checkpoint.folder.name)
    text = json.loads((folder / "config.json").read_text())
    text |= {"per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    vision = {f"model.{part}.weight": np.ones((4, 4), np.float32) for part in ("vision_tower.x", "embed_vision.x")}
    edit_tensors(folder, lambda own: vision | {n.replace("model.", "model.language_model."): own[n] for n in own})
    assert convert(folder, tmp_path / "released.gguf", "f32").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("case", ["glm5_next"], indirect=True)
def test_both_forms_of_glm5s_config_give_the_same_file(case, tmp_path):
    checkpoint, path = case
    folder = shutil.copytree(checkpoint.folder, tmp_path / checkpoint.folder.name)
    saved = json.loads((folder / "config.json").read_text())["text_config"]
    flat = ("linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim", "linear_lower_bound")
    released = {key: value for key, value in saved.items() if key not in flat}
    released["layer_types"] = [kind.replace("indexed", "deepseek_sparse") for kind in saved["layer_types"]]
    for_llama_cpp = ("linear_attn_config", "first_k_dense_replace", "mla_use_nope", "scoring_func")
    for text in (released, {key: value for key, value in saved.items() if key not in for_llama_cpp}):
        edit_config(folder, text_config=text)
        assert convert(folder, tmp_path / "m.gguf", "f32").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("case", ["yarn", "llama3-rope", "mixtral"], indirect=True)
def test_old_spelling_of_rope_gives_the_same_file(case, tmp_path):
    checkpoint, path = case
    folder = shutil.copytree(checkpoint.folder, tmp_path / checkpoint.folder.name)
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    edit_config(folder, rope_parameters=None, rope_theta=int(theta), rope_scaling=scaling if len(scaling) > 1 else None)
    assert convert(folder, tmp_path / "old.gguf", "f32").read_bytes() == path.read_bytes()
