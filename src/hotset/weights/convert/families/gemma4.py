"""Gemma 4: full layers with heads and a RoPE of their own, and in one model experts beside the dense GLU."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from hotset.weights.convert.config import Config, Settings
from hotset.weights.convert.config_files import Json
from hotset.weights.convert.family import Family, Metadata
from hotset.weights.convert.keys import sliding_keys
from hotset.weights.convert.scope import Scope
from hotset.weights.convert.source import Target
from hotset.weights.tensor import Tensor

_UNTURNED = 1e30  # divides the frequency of a pair that RoPE leaves alone
_DEFAULTS: Json = {
    "head_dim": 256,
    "tie_word_embeddings": True,
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(Family):
    architecture = "gemma4"
    marked_bpe = "gemma4"  # which also means that every text gets BOS
    model_types: ClassVar = {
        "gemma4": _DEFAULTS | {"sliding_window": 512, "hidden_size_per_layer_input": 256},
        "gemma4_unified": _DEFAULTS | {"sliding_window": 1024},
    }

    top_k_key = "top_k_experts"

    ollama_architecture = "gemma4"

    def __init__(self, config: Config) -> None:
        self.dense = not config.flag("enable_moe_block")
        super().__init__(config)
        self._sliding_keys = sliding_keys(config, period=6)
        self._slides = self._sliding_keys["attention.sliding_window_pattern"]
        self._slides[-1] = False  # as transformers insists
        self._keys_are_values = config.flag("attention_k_eq_v")  # in full layers
        self._sliding = self._layer_config("sliding_attention", {})
        self._full = self._layer_config("full_attention", self._full_heads())

    def _layer_config(self, kind: str, heads: Json) -> Config:
        """Returns the config of one kind of layer, which has its own RoPE."""
        config = self.config
        sizes = (
            "num_hidden_layers",
            "vocab_size",
            "hidden_size",
            "num_attention_heads",
            "num_key_value_heads",
            "head_dim",
        )
        values = {key: config.get(key) for key in sizes} | heads
        return Config(config.source, values | {"rope_parameters": config.get(kind)}, {})

    def _full_heads(self) -> Json:
        """Reads the full layers' heads. Released configs give them once, and transformers saves them by layer."""
        config = self.config
        if "per_layer_config" not in config:
            n_kv_heads = config.count("num_global_key_value_heads", config.n_kv_heads)
            counted = {"num_key_value_heads": n_kv_heads} if self._keys_are_values else {}
            return {"head_dim": config.count("global_head_dim", 512), **counted}
        given = config.get("per_layer_config")
        if isinstance(given, dict):
            by_layer = {str(layer).lstrip("0"): heads for layer, heads in given.items() if heads}
            heads = by_layer.get(str(config.n_layers - 1).lstrip("0"), {})
            alike = {str(layer).lstrip("0"): heads for layer, slides in enumerate(self._slides) if heads and not slides}
            if isinstance(heads, dict) and heads.keys() <= {"head_dim", "num_key_value_heads"} and by_layer == alike:
                return heads
        raise config.unsupported("a per_layer_config that changes more than the full layers' heads")

    def own_keys(self) -> Settings:
        config, sliding, full = self.config, self._sliding, self._full
        if config.get("hidden_size_per_layer_input") or config.get("num_kv_shared_layers"):
            raise config.unsupported("per-layer embeddings or KV shared between layers, as in Gemma 4 E2B and E4B")
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("use_bidirectional_attention", "vision")
        config.require("attention_bias", False)
        sliding.require("rope_type", "default")
        sliding.require("partial_rotary_factor", 1)
        full.require("factor", 1)
        if full.rope_type != "proportional":
            raise config.unsupported(f"RoPE of type {full.rope_type!r:.40} in its full layers")
        settings = self._sliding_keys | {
            "embedding_length_per_layer_input": 0,
            "attention.shared_kv_layers": 0,
            "attention.head_count_kv": [(sliding if slides else full).n_kv_heads for slides in self._slides],
        }
        for suffix, layer in (("", full), ("_swa", sliding)):
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                settings[key + suffix] = layer.head_dim
            settings[f"rope.freq_base{suffix}"] = layer.rope_theta
        if self.n_experts:
            settings["expert_feed_forward_length"] = self.expert_width
        if "final_logit_softcapping" in config:
            settings["final_logit_softcapping"] = config.number("final_logit_softcapping")
        return settings

    def rope_divisors(self) -> NDArray[np.float32]:
        pairs = self._full.head_dim // 2
        turned = int(pairs * self._full.number("partial_rotary_factor", 1))
        return np.where(np.arange(pairs) < turned, 1, _UNTURNED).astype(np.float32)

    def layer(self, scope: Scope, index: int) -> Iterator[Target]:
        yield scope.norm("attn_norm", "input_layernorm")
        yield from self._attention(scope.inside("self_attn"), slides=self._slides[index])
        yield scope.norm("post_attention_norm", "post_attention_layernorm")
        yield scope.norm("ffn_norm", "pre_feedforward_layernorm")
        yield from scope.swiglu("", scope.settings["feed_forward_length"], "mlp")
        if self.n_experts:
            yield from self.moe(scope)
            yield scope.tensor("ffn_gate_inp.scale", (self.config.hidden,), "router.scale")
            yield scope.tensor("ffn_down_exps.scale", (self.n_experts,), "router.per_expert_scale")
            yield scope.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2")
            yield scope.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")
            yield scope.norm("post_ffw_norm_2", "post_feedforward_layernorm_2")
        yield scope.norm("post_ffw_norm", "post_feedforward_layernorm")
        yield scope.tensor("layer_output_scale.weight", (1,), "layer_scalar")

    def _attention(self, scope: Scope, *, slides: bool) -> Iterator[Target]:
        layer = self._sliding if slides else self._full
        q_width = layer.n_heads * layer.head_dim
        yield scope.matrix("attn_q", (q_width, layer.hidden), "q_proj")
        for part in "k" if self._keys_are_values and not slides else "kv":
            yield scope.matrix(f"attn_{part}", (layer.n_kv_heads * layer.head_dim, layer.hidden), f"{part}_proj")
        yield scope.matrix("attn_output", (layer.hidden, q_width), "o_proj")
        yield scope.norm("attn_q_norm", "q_norm", width=layer.head_dim)
        yield scope.norm("attn_k_norm", "k_norm", width=layer.head_dim)

    @classmethod
    def from_ollama(cls, source: object, metadata: Metadata, tensors: dict[str, Tensor]) -> Metadata:
        # Its vocabulary goes by SentencePiece's name, but is joined by its merges.
        if "tokenizer.ggml.merges" in metadata and str(metadata.get("tokenizer.ggml.model")) == "llama":
            return metadata | {"tokenizer.ggml.model": cls.architecture}
        return metadata
