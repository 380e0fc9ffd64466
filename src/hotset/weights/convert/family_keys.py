"""The GGUF keys that only some families have, from config.json."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotset.weights.convert.config import Config, Settings


def _granite(config: "Config") -> "Settings":
    settings: Settings = {
        "embedding_scale": config.number("embedding_multiplier", 1),
        "residual_scale": config.number("residual_multiplier", 1),
        "attention.scale": config.number("attention_multiplier", 1),
        "logit_scale": config.number("logits_scaling", 1),
    }
    if shared := config.count("shared_intermediate_size", 0, least=0):
        settings["expert_shared_feed_forward_length"] = shared
    return settings


def _qwen3(config: "Config") -> "Settings":
    return {"expert_feed_forward_length": config.width, "expert_weights_norm": config.flag("norm_topk_prob")}


def _qwen35(config: "Config") -> "Settings":
    keys, values = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    width, period = config.count("linear_key_head_dim"), config.count("full_attention_interval", 4)
    config.require("linear_value_head_dim", width)
    if values % keys:
        raise config.invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")
    sections = config.get("mrope_section", [11, 11, 10])  # text does not need them, but other engines ask
    if not isinstance(sections, list) or not all(type(one) is int and 0 <= one < 1024 for one in sections):
        raise config.invalid("mrope_section", "a list of whole numbers")
    if config.family == "qwen35moe":
        config.require("output_gate_type", "silu", "swish")
    return {
        "expert_feed_forward_length": config.width,
        "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
        "rope.dimension_sections": [*sections, 0, 0, 0, 0][:4],
        "full_attention_interval": period,
        "attention.recurrent_layers": config.layers_of_type("linear_attention", period),
        "ssm.conv_kernel": config.count("linear_conv_kernel_dim", 4),
        "ssm.state_size": width,
        "ssm.group_count": keys,
        "ssm.time_step_rank": values,
        "ssm.inner_size": values * width,
    }


def _qwen4(config: "Config") -> "Settings":
    if config.get("output_gate_type") != "sigmoid":  # a GGUF has no key for it
        raise config.unsupported("an output_gate_type other than sigmoid")
    config.require("indexer_kv_heads", 1)
    settings: Settings = _qwen35(config) | {
        "expert_weights_norm": config.flag("norm_topk_prob", True),
        "hyper_connection.count": config.count("hc_count", 4),
        "hyper_connection.low_rank": config.count("hc_lowrank", 320),
        "attention.indexer.head_count": config.count("indexer_n_heads"),
        "attention.indexer.key_length": config.count("indexer_head_dim"),
        "attention.indexer.top_k": config.count("indexer_budget"),
    }
    settings["attention.compress_ratios"] = [
        0 if one else config.block for one in settings["attention.recurrent_layers"]
    ]
    match config.get("ple_layer_ids", []):
        case []:
            return settings
        case [int(layer)] if 1 <= layer <= config.layers:
            return settings | {"ple.layers": [layer - 1]} | _ngrams(config)
    raise config.unsupported(f"ple_layer_ids = {config.get('ple_layer_ids')!r:.40}")


def _ngrams(config: "Config") -> "Settings":
    size, heads = config.count("ngram_size", 3, least=2), config.count("heads_per_ngram", 8)
    match config.get("eos_token_id"):
        case int(reset) | [int(reset), *_] if 0 <= reset < config.vocabulary:
            return {
                "ple.ngram_size": size,
                "ple.heads_per_ngram": heads,
                "ple.conv_kernel": config.count("ple_conv_kernel_size", 4),
                "ple.eos_token_id": reset,
                "embedding_length_per_layer_input": config.count("ple_embed_dim", config.hidden)
                // ((size - 1) * heads),
            }
    raise config.invalid("eos_token_id", "a token, or a list of them")


def _sliding(config: "Config", period: int) -> "Settings":
    return {
        "expert_feed_forward_length": config.width,
        "attention.sliding_window": config.count("sliding_window"),
        "attention.sliding_window_pattern": config.layers_of_type("sliding_attention", period),
    }


def _kolibri(config: "Config") -> "Settings":
    return _sliding(config, 5) | {
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
        "expert_gating_func": 2,  # sigmoid
        "expert_weights_norm": config.flag("norm_topk_prob"),
    }


def _gpt_oss(config: "Config") -> "Settings":
    config.require("swiglu_limit", 7)
    config.require("swiglu_alpha", 1.702)
    return _sliding(config, 2)


def _glm(config: "Config") -> "Settings":
    config.require("n_group", 1)
    shared = config.count("n_shared_experts", 1, least=0)
    return {
        "expert_feed_forward_length": config.width,
        "expert_shared_count": shared,
        "expert_shared_feed_forward_length": min(shared * config.width, 2**31 - 1),
        "leading_dense_block_count": config.count("first_k_dense_replace", 1, least=0),
        "expert_gating_func": 2,
        "expert_weights_scale": config.number("routed_scaling_factor", 1),
        "expert_weights_norm": config.flag("norm_topk_prob", True),
    }


FAMILY_KEYS: dict[str, Callable[["Config"], "Settings"]] = {
    "glm4moe": _glm,
    "gpt-oss": _gpt_oss,
    "granitemoe": _granite,
    "kolibri1": _kolibri,
    "llama": lambda _: {},
    "qwen35moe": _qwen35,
    "qwen3moe": _qwen3,
    "qwen4exp": _qwen4,
}
