"""Small seeded Hugging Face checkpoints, and the logits that `transformers` gives for them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

EXPERTS, TOP_K, TOKENS = 8, 3, 70
LEAD = 0.03  # in standard deviations; a router's choice with a smaller lead could flip on f16 KV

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
MODEL_TYPES = {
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
}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokens: list[int]
    logits: np.ndarray  # [tokens, vocabulary]


def make_checkpoint(folder, model_type, *, save=None, **settings):
    """`settings` go to the config, and `save` to save_pretrained."""
    import torch
    import transformers

    torch.set_num_threads(1)  # on a busy machine its threads spin for far longer than the work takes
    transformers.logging.disable_progress_bar()
    # A copy, because a config changes the dicts that it is given.
    settings = json.loads(json.dumps(_SHAPE | MODEL_TYPES[model_type] | settings))
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    generator = np.random.default_rng(0)
    with torch.no_grad():
        for weight in model.parameters():  # norms too: ones would hide a mix-up
            shape = tuple(weight.shape)
            values = (
                generator.uniform(0.5, 1.5, shape) if len(shape) == 1 else generator.normal(0, shape[-1] ** -0.5, shape)
            )
            weight.copy_(torch.from_numpy(values))
        tokens, logits = _tokens_without_ties(model.eval(), generator)
    model.save_pretrained(folder, **(save or {}))
    return Checkpoint(Path(folder), tokens, logits)


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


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


def _tokens_without_ties(model, generator):
    """Redraws the earliest token on which a router nearly ties, until none does."""
    import torch

    scores = []
    for module in model.modules():
        if getattr(getattr(module, "weight", None), "shape", None) == (EXPERTS, model.config.hidden_size):
            module.register_forward_pre_hook(
                lambda router, x: scores.append(x[0].reshape(TOKENS, -1) @ router.weight.T)
            )
    tokens = generator.integers(model.config.vocab_size, size=TOKENS)
    while True:
        scores.clear()
        logits = model(torch.from_numpy(tokens)[None]).logits[0].numpy()
        tied = np.zeros(TOKENS, bool)
        for layer in scores:
            ranked = np.sort(layer.numpy())
            tied |= ranked[:, -TOP_K] - ranked[:, -TOP_K - 1] < LEAD * ranked.std()
        if not tied.any():
            return tokens.tolist(), logits
        tokens[tied.argmax()] = generator.integers(model.config.vocab_size)
