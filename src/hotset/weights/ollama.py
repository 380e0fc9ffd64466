"""Ollama's converter names some keys and tensors in its own way. They are renamed here, and no weight moves."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from hotset.host.errors import HotsetError
from hotset.weights.tensor import Tensor

FAMILY_NAMES = {"gptoss": "gpt-oss"}
OLD_MXFP4 = 4  # the type number that Ollama used before GGUF had one

_BUNDLED = ("v.", "a.", "mm.", "mtp.")  # vision and audio towers, their projector, and a drafter left unconverted
_RENAMED = {
    "gptoss": {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    },
    "qwen35moe": {"ssm_dt": "ssm_dt.bias"},
}


def standard_layout(
    source: object, metadata: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """As llama.cpp's converter would have written them. Its own files pass unchanged."""
    family = metadata.get("general.architecture")
    if not isinstance(family, str) or family == "clip":
        return metadata, tensors
    endings, kept = _RENAMED.get(family, {}), {}
    for name, tensor in tensors.items():
        if (parts := re.fullmatch(r"(blk\.\d+\.)(.*)", name)) and parts[2] in endings:
            kept[parts[1] + endings[parts[2]]] = replace(tensor, name=parts[1] + endings[parts[2]])
        elif not name.startswith(_BUNDLED):
            kept[name] = tensor
    if family == "gptoss":
        metadata = _gpt_oss(source, metadata, kept)
    elif family == "qwen35moe":
        metadata = _qwen35(source, metadata)
    elif family == "llama" and metadata.get("tokenizer.ggml.pre", "default") == "default" and _is_llama3(metadata):
        metadata = metadata | {"tokenizer.ggml.pre": "llama-bpe"}
    return metadata, kept


def own_layout(source: object, layout: str) -> HotsetError:
    return HotsetError(
        f"{source}: the model is in a layout of Ollama's own, with {layout}, which hotset does not read. "
        "Run `ollama pull` for a newer copy, or get a GGUF of it from the hub."
    )


def _gpt_oss(source: object, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    if "blk.0.ffn_gate_up_exps.weight" in tensors:
        raise own_layout(source, "the gate and up rows of its experts interleaved")
    renamed = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in metadata.items()}
    implied: dict[str, Any] = {"gpt-oss.rope.scaling.type": "yarn"}
    if (gate := tensors.get("blk.0.ffn_gate_exps.weight")) and len(gate.shape) == 3:
        implied["gpt-oss.expert_feed_forward_length"] = gate.shape[1]
    return implied | renamed | {"general.architecture": "gpt-oss", "tokenizer.ggml.pre": "gpt-4o"}


def _qwen35(source: object, metadata: dict[str, Any]) -> dict[str, Any]:
    reordered = metadata.get("qwen35moe.ssm.v_head_reordered", True)
    if np.ndim(reordered) or not reordered:
        raise own_layout(source, "its DeltaNet value heads in the checkpoint's order")
    changes: dict[str, Any] = {}
    heads = metadata.get("qwen35moe.attention.head_count_kv")
    if isinstance(heads, np.ndarray) and len(counts := np.unique(heads[heads > 0])) == 1:  # 0 marks a recurrent layer
        changes["qwen35moe.attention.head_count_kv"] = counts[0].item()
        if not heads.all():
            changes["qwen35moe.attention.recurrent_layers"] = heads == 0
    sections = metadata.get("qwen35moe.rope.dimension_sections")
    if isinstance(sections, np.ndarray) and len(sections) == 3:
        changes["qwen35moe.rope.dimension_sections"] = np.append(sections, 0)
    return metadata | changes


def _is_llama3(metadata: dict[str, Any]) -> bool:
    """Early copies do not name their pre-tokenizer."""
    tokens = metadata.get("tokenizer.ggml.tokens")
    return isinstance(tokens, list) and tokens[128_009:128_010] == ["<|eot_id|>"]
