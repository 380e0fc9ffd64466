"""Small seeded Hugging Face checkpoints, and the logits that `transformers` gives for them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support import inkling

EXPERTS, TOP_K, TOKENS = 8, 3, 70
END, END_AT = 7, 40  # a token that resets n-grams, and where each prompt has it
LEAD = 0.01  # in standard deviations; a choice of experts or blocks with a smaller lead could flip on f16 KV

_SHAPE = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "tie_word_embeddings": False,
}
_MIXTURE = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOP_K}
_PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
_DELTA_NET = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 64,
    "rope_parameters": _PARTIAL_ROPE | {"mrope_section": [3, 3, 2]},
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_mtp_layers": 1,
}
_LATENT = {
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "moe_intermediate_size": 64,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    # llama.cpp's converter needs these two.
    "first_k_dense_replace": 1,
    "scoring_func": "sigmoid",
}
MODEL_TYPES = {
    "glm4_moe_lite": _LATENT | {"num_mtp_layers": 1, "mtp_mlp_layer_types": ["sparse"]},
    "glm5_next": {
        **_LATENT,
        "layer_types": ["linear_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "qk_rope_head_dim": 0,
        "swiglu_limit": 1.0,
        "index_n_heads": 16,  # so that few blocks score 0, and tie
        "index_head_dim": 32,
        "index_topk": 24,
        "index_kpool": 4,
        "pad_token_id": None,
        "num_mtp_layers": 1,
        # llama.cpp's converter needs these two.
        "linear_attn_config": {"num_heads": 4, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0},
        "mla_use_nope": True,
    },
    "granitemoe": {
        **_MIXTURE,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.25,
        "logits_scaling": 2.0,
    },
    "qwen3_moe": {**_MIXTURE, "head_dim": 64, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "llama": {"head_dim": 64},
    "mixtral": _MIXTURE,
    "qwen3_5_moe_text": _DELTA_NET | {"mtp_layer_types": ["full_attention"]},
    "qwen4_exp_text": {
        **_DELTA_NET,
        "mtp_layer_types": ["indexed_attention"],
        "output_gate_type": "sigmoid",
        "hc_lowrank": 32,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 24,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 4,
        "eos_token_id": END,
    },
    "kolibri1": {
        **_MIXTURE,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "sliding_window": 21,
        "head_dim": 64,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 96,
    },
    "gpt_oss": {
        **_MIXTURE,
        "head_dim": 64,
        "sliding_window": 21,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
            "truncate": False,
        },
    },
    "glm4_moe": {
        "num_hidden_layers": 3,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "moe_intermediate_size": 64,
        "head_dim": 64,
        "attention_bias": True,
        "routed_scaling_factor": 1.5,
        "num_mtp_layers": 1,
    },
}
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 21,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    },
}
# Kin of those, and their options: a model type and its settings.
VARIANTS = {
    "deepseek-v3": (
        "deepseek_v3",
        {
            **_LATENT,
            "n_routed_experts": 12,
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 500.0,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
        },
    ),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3-biases": ("qwen3_moe", {"attention_bias": True}),
    "granite-shared": (
        "granitemoeshared",
        MODEL_TYPES["granitemoe"] | {"shared_intermediate_size": 160, "attention_bias": True},
    ),
    "gemma4-dense": ("gemma4_text", _GEMMA),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA
        | {
            "enable_moe_block": True,
            "num_experts": EXPERTS,
            "top_k_experts": TOP_K,
            "moe_intermediate_size": 64,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "final_logit_softcapping": 2.0,
        },
    ),
    "inkling2-loop": ("inkling2_loop_text", inkling.CONFIG),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen35": (
        "qwen3_5_text",
        {key: value for key, value in MODEL_TYPES["qwen3_5_moe_text"].items() if not re.search("expert|moe", key)},
    ),
    "qwen3next": ("qwen3_next", MODEL_TYPES["qwen3_5_moe_text"] | {"rope_parameters": _PARTIAL_ROPE}),
    "minimax-m2": (
        "minimax_m2",
        _MIXTURE | {"head_dim": 64, "rotary_dim": 16, "scoring_func": "sigmoid", "bos_token_id": 0, "eos_token_id": 0},
    ),
    "solar-open": (
        "solar_open",
        {
            "n_routed_experts": EXPERTS,
            "num_experts_per_tok": TOP_K,
            "moe_intermediate_size": 64,
            "head_dim": 64,
            # llama.cpp's converter takes GLM's 0.5 if the config is silent.
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 1.0},
        },
    ),
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokens: list[int]
    logits: np.ndarray  # [tokens, vocabulary]
    drafts: np.ndarray | None  # [tokens - 1, vocabulary], if it has an MTP layer


def make_checkpoint(folder, model_type, *, save=None, **settings):
    """`settings` go to the config, and `save` to save_pretrained."""
    import torch
    import transformers
    from transformers.modeling_layers import MtpModel

    torch.set_num_threads(1)  # on a busy machine its threads spin for far longer than the work takes
    transformers.logging.disable_progress_bar()
    # A copy, because a config changes the dicts that it is given.
    settings = json.loads(json.dumps(_SHAPE | MODEL_TYPES.get(model_type, {}) | settings))
    if model_type == "glm5_next":
        from support.glm5_checkpoint import build

        model, mtp = build(settings)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
        mtp = MtpModel(model, 1).eval() if settings.get("num_mtp_layers") else None
    generator = np.random.default_rng(0)
    with torch.no_grad():
        for name, weight in (model.state_dict() | (mtp.layers.state_dict() if mtp else {})).items():
            if weight.is_floating_point():
                weight.copy_(torch.from_numpy(_draw(generator, model_type, name, tuple(weight.shape))))
        tokens, logits, drafts = _tokens_without_ties(model.eval(), mtp, generator)
    model.save_pretrained(folder, **(save or {}))
    if mtp:
        _save_mtp(Path(folder), model.config.get_text_config(), mtp.layers[0])
    return Checkpoint(Path(folder), tokens, logits, drafts)


def edit_tensors(folder, edit):
    """`edit` returns the dict of tensors to store."""
    from safetensors.numpy import load_file, save_file

    path = folder / "model.safetensors"
    save_file(edit(load_file(path)), path, {"format": "pt"})


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def save_packed(folder, tensors, **quantisation):
    """Stores tensors of types that `safetensors` does not take from NumPy."""
    kinds = {"float32": "F32", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "uint8": "U8"}
    header, data = {}, b""
    for name, values in tensors.items():
        span = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": kinds[values.dtype.name], "shape": values.shape, "data_offsets": span}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    edit_config(folder, quantization_config=quantisation)


def write_plain_checkpoint(folder, *, dtype=np.float32, edit=None, **settings):
    """A one-layer Llama, for tests that need no oracle and so no torch. Returns its tensors."""
    from safetensors.numpy import save_file

    config = _SHAPE | {"model_type": "llama", "num_hidden_layers": 1} | settings
    hidden, width, table = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{part}_proj": (hidden // (2 if part in "kv" else 1), hidden) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
    shapes = {"model.embed_tokens": (table, hidden), "model.norm": (hidden,), "lm_head": (table, hidden)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    generator = np.random.default_rng(0)
    tensors = {f"{name}.weight": generator.normal(0, 0.1, shape).astype(dtype) for name, shape in shapes.items()}
    if edit:
        edit(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, **config)
    return tensors


def _draw(generator, model_type, name, shape):
    """Norms and biases too, since ones and zeros would hide a mix-up."""
    if model_type == "glm5_next" and name.endswith(("A_log", "dt_bias")):  # slow decay, different in each channel
        return generator.normal(-4 if name.endswith("dt_bias") else -0.3, 0.4, shape)
    if name.endswith("_hc.scale"):  # far apart, so that their order shows
        return np.array([0.5, 1.2, 2.5])[: shape[0]]
    if model_type == "inkling2_loop_text" and (own := inkling.draw(generator, name, shape)) is not None:
        return own
    if name.endswith("A_log"):  # slow decay, so that the state remembers
        return generator.normal(-2.5, 0.3, shape)
    if name.endswith("bias"):
        return generator.normal(0, 0.3, shape)
    if model_type.startswith("gemma4") and len(shape) == 1:  # its scores have no scale but that of these two norms
        return generator.uniform(0.5, 1.5, shape) * (shape[0] ** -0.25 if re.search("[qk]_norm", name) else 1)
    if len(shape) == 1:
        less_one = model_type.endswith(("_text", "_next")) and "linear_attn" not in name and model_type != "glm5_next"
        return generator.uniform(0.5, 1.5, shape) - less_one
    if model_type == "gpt_oss" and len(shape) == 3:  # transposed, and large enough to reach the clamps
        return generator.normal(0, (4 if "gate_up" in name else 0.1) * shape[1] ** -0.5, shape)
    return generator.normal(0, shape[-1] ** -0.5, shape)


def _save_mtp(folder, config, layer):
    """transformers does not save the layer, so this does, under the names that released checkpoints use."""
    if config.model_type.startswith("glm"):
        root, names = f"model.layers.{config.num_hidden_layers}.", {"mtp_block.": "", "post_norm.": "shared_head.norm."}
    else:
        root, names = "mtp.", {"mtp_block.": "layers.0.", "post_norm.": "norm.", "eh_proj.": "fc."}
        names |= {"enorm.": "pre_fc_norm_embedding.", "hnorm.": "pre_fc_norm_hidden."}
        names |= {"e_proj.": "fc_embedding.", "h_proj.": "fc_hidden."}
    added = {}
    for name, weight in layer.state_dict().items():
        first, rest = name.split(".", 1)
        added[root + names.get(f"{first}.", f"{first}.") + rest] = weight.numpy()
    if config.model_type.startswith(("glm", "qwen3_next")):  # which have a tensor for each expert
        experts = f"{root}{names['mtp_block.']}mlp.experts"
        gate, up = np.split(added.pop(f"{experts}.gate_up_proj"), 2, axis=1)
        for part, stack in (("gate", gate), ("up", up), ("down", added.pop(f"{experts}.down_proj"))):
            added |= {f"{experts}.{i}.{part}_proj.weight": matrix.copy() for i, matrix in enumerate(stack)}
    if config.model_type.startswith("glm"):
        edit_config(folder, num_nextn_predict_layers=1)
    edit_tensors(folder, lambda tensors: tensors | added)


def _tokens_without_ties(model, mtp, generator):
    """Redraws the earliest token on which a router or an indexer nearly ties, until none does."""
    import torch

    tied = np.zeros(TOKENS, bool)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "topk" and (k := (kwargs or {}).get("k") or args[1]) < args[0].shape[-1]:
                ranked = np.sort(args[0].reshape(-1, args[0].shape[-1]).numpy())
                if len(ranked) > TOKENS:  # a group's two best are only summed, so they may tie
                    return function(*args, **kwargs or {})
                ranked[ranked < -1e30] = np.nan  # masked
                spread = np.ma.masked_invalid(ranked).std(1).filled(0)
                tied[-len(ranked) :] |= ranked[:, -k] - ranked[:, -k - 1] <= LEAD * spread
            return function(*args, **kwargs or {})

    hidden, decoder = [], model.get_decoder()
    if hasattr(decoder, "hyper_connection_mixer"):
        decoder.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0]))
    else:
        decoder.norm.register_forward_hook(lambda _, inputs, normed: hidden.append(normed))
    vocabulary = model.lm_head.out_features
    tokens, drafts = generator.integers(vocabulary, size=TOKENS), None
    tokens[END_AT] = END
    while True:
        tied[:], ids = False, torch.from_numpy(tokens)[None]
        with Watch():
            logits = model(ids, use_cache=False).logits[0].numpy()
            if mtp:
                state = mtp.forward_layer(0, hidden.pop()[:, :-1], torch.arange(1, TOKENS)[None], None, ids[:, 1:])
                drafts = model.lm_head(state[0] if isinstance(state, tuple) else state)[0].numpy()
        if not tied.any():
            return tokens.tolist(), logits, drafts
        earliest = tied.argmax()
        tokens[earliest - (earliest == END_AT)] = generator.integers(vocabulary)
