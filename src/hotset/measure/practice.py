"""A small model of random weights, so that `doctor` can watch a decode with no download."""

import os
from pathlib import Path

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

_LAYERS = 4
_HIDDEN = 512
_HEADS = 8
_EXPERTS = 32
_TOP_K = 8
_WIDTH = 256
_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_practice_model(path: Path) -> Path:
    """Writes the model, of about 55 MiB, and returns `path`."""
    out = gguf.GGUFWriter(path, "llama")
    out.add_name("a small random model")
    out.add_block_count(_LAYERS)
    out.add_context_length(1024)
    out.add_embedding_length(_HIDDEN)
    out.add_feed_forward_length(_WIDTH)
    out.add_head_count(_HEADS)
    out.add_expert_count(_EXPERTS)
    out.add_expert_used_count(_TOP_K)
    out.add_layer_norm_rms_eps(1e-5)
    tokens = [*sorted(ByteLevel.alphabet()), "ĠĠ"]
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("qwen2")
    out.add_token_list(tokens)
    out.add_token_merges(["Ġ Ġ"])

    generator = np.random.default_rng(0)
    stock = gguf.quantize(generator.normal(0, 0.03, (4096, 32)).astype(np.float32), _Q8_0)

    def matrix(name: str, *shape: int) -> None:
        blocks = stock[generator.integers(len(stock), size=(*shape[:-1], shape[-1] // 32))]
        out.add_tensor(f"{name}.weight", blocks.reshape(*shape[:-1], -1), raw_dtype=_Q8_0)

    matrix("token_embd", len(tokens), _HIDDEN)
    matrix("output", len(tokens), _HIDDEN)
    out.add_tensor("output_norm.weight", np.ones(_HIDDEN, np.float32))
    for block in (f"blk.{layer}" for layer in range(_LAYERS)):
        for name in ("attn_norm", "ffn_norm"):
            out.add_tensor(f"{block}.{name}.weight", np.ones(_HIDDEN, np.float32))
        for name in ("q", "k", "v", "output"):
            matrix(f"{block}.attn_{name}", _HIDDEN, _HIDDEN)
        out.add_tensor(f"{block}.ffn_gate_inp.weight", generator.standard_normal((_EXPERTS, _HIDDEN), np.float32))
        matrix(f"{block}.ffn_gate_exps", _EXPERTS, _WIDTH, _HIDDEN)
        matrix(f"{block}.ffn_up_exps", _EXPERTS, _WIDTH, _HIDDEN)
        matrix(f"{block}.ffn_down_exps", _EXPERTS, _HIDDEN, _WIDTH)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    with path.open("rb") as file:
        os.fsync(file.fileno())  # or timing the disk would time this write
    return path
