"""A checkpoint's config.json, as GGUF keys."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.weights.convert.config_files import plain, read_json
from hotset.weights.convert.family_keys import FAMILY_KEYS
from hotset.weights.convert.packed import check_quantisation
from hotset.weights.families import check_family

# From config.json's model_type to the GGUF architecture.
MODEL_TYPES = {
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "granitemoe": "granitemoe",
    "granitemoeshared": "granitemoe",
    "kolibri1": "kolibri1",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
    "qwen4_exp": "qwen4exp",
    "solar_open": "glm4moe",
}

Settings = dict[str, Any]  # scalars, lists of them, and arrays of uint64

# What transformers assumes where a config is silent, by model type.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "glm4_moe": {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    "gpt_oss": {"rms_norm_eps": 1e-5, "rope_theta": 150_000, "head_dim": 64, "attention_bias": True},
    "kolibri1": {"head_dim": 128},
    "mixtral": {"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    "qwen3_5_moe": {"head_dim": 256, "partial_rotary_factor": 0.25},
    "qwen4_exp": {"head_dim": 256},
    "solar_open": {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "head_dim": 128, "first_k_dense_replace": 0},
}
MOST_LAYERS = 4096


class Config:
    """Checked access to a checkpoint's settings. `source` names it in messages, if not its path."""

    def __init__(self, folder: Path, source: str | None = None) -> None:
        self._source = source or folder / "config.json"
        values = plain(read_json(folder / "config.json"))
        self._type = str(values.get("model_type", "unnamed")).removesuffix("_text")
        check_family(self._source, self._type, MODEL_TYPES)
        if isinstance(text := values.get("text_config"), dict):  # the language model of a multimodal one
            values |= {key: value for key, value in text.items() if value is not None}
        # Newer files keep everything about RoPE in rope_parameters, and older ones only the scaling, in rope_scaling.
        rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise self.invalid("rope_parameters", "an object")
        if isinstance(values.get("rope_parameters"), dict):
            rope = values["rope_parameters"] | rope
        self._values = {
            key: value
            for part in (_DEFAULTS.get(self._type, {}), values, rope)
            for key, value in part.items()
            if value is not None
        }
        self._rope_type = rope.get("rope_type") or rope.get("type") or "default"

        self.family = MODEL_TYPES[self._type]
        self.layers, self.vocabulary = self.count("num_hidden_layers"), self.count("vocab_size")
        self.hidden, self.heads = self.count("hidden_size"), self.count("num_attention_heads")
        self.kv_heads = self.count("num_key_value_heads", self.heads)
        self.head = self.count("head_dim", self.hidden // self.heads)
        if self.head % 2 or self.head > 1024:
            raise self.invalid("head_dim", "an even number up to 1024")
        dense = self._type in ("llama", "mistral")
        experts = self.get("num_experts", self.get("n_routed_experts"))
        self.experts = 0 if dense else self.count("num_local_experts", experts)
        one_width = self.family in ("llama", "granitemoe", "gpt-oss")
        self.width = self.count("intermediate_size" if one_width else "moe_intermediate_size")
        self.recurs = self.family in ("qwen35moe", "qwen4exp")
        self.biased = self.flag("attention_bias")
        self.head_norms = not one_width and (self.family != "glm4moe" or self.flag("use_qk_norm"))
        self.block = self.count("indexer_compress_ratio") if self.family == "qwen4exp" else 0
        self.tied = self.flag("tie_word_embeddings")
        self.weight_bytes = 4 if self._values.get("dtype", self._values.get("torch_dtype")) == "float32" else 2
        if "quantization_config" in self._values:
            self.weight_bytes = 1
        self._theta = self.number("rope_theta", 1e4)

    def settings(self) -> Settings:
        """The family's keys, without its prefix. Refuses a checkpoint that they could not describe."""
        self._check_implemented()
        rotated = int(self.head * self.number("partial_rotary_factor", 1))
        if rotated % 2 or not 0 < rotated <= self.head:
            raise self.invalid("partial_rotary_factor", "a share of the head that makes whole pairs")
        settings: Settings = {
            "block_count": self.layers,
            "context_length": self.count("max_position_embeddings"),
            "embedding_length": self.hidden,
            "feed_forward_length": self.count("intermediate_size", self.width),
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": self.number("rms_norm_eps", 1e-6),
            "rope.dimension_count": rotated,
            "rope.freq_base": self._theta,
        }
        settings |= {f"rope.scaling.{key}": value for key, value in self._rope_scaling().items()}
        if self._rope_type == "yarn":  # people add YaRN to a config and leave its length as it was
            extended = int(settings["rope.scaling.original_context_length"]) * float(settings["rope.scaling.factor"])
            settings["context_length"] = max(int(settings["context_length"]), int(min(extended, 2**31 - 1)))
        if self.experts:
            if (used := self.count("num_experts_per_tok")) > self.experts:
                raise self.invalid("num_experts_per_tok", f"at most the {self.experts} experts that there are")
            settings |= {"expert_count": self.experts, "expert_used_count": used}
        slides = self._type in ("mistral", "mixtral") or self.flag("use_sliding_window")
        if slides and "sliding_window" in self._values:
            settings["attention.sliding_window"] = self.count("sliding_window")
        return settings | FAMILY_KEYS[self.family](self)

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3's scaling: pairs that turn slowly are slowed by `factor`, with a ramp to those left alone."""
        if self._rope_type != "llama3":
            return None
        low, high = self.number("low_freq_factor", 1), self.number("high_freq_factor", 4)
        frequencies = self._theta ** (-np.arange(0, self.head, 2) / self.head)
        turns = self.count("original_max_position_embeddings", 8192) * frequencies / math.tau
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        return np.asarray(1 / (kept + (1 - kept) / self.number("factor", 8)), np.float32)

    def _rope_scaling(self) -> Settings:
        if self._rope_type in ("default", "llama3"):
            return {}
        if self._rope_type == "linear":
            return {"type": "linear", "factor": self.number("factor")}
        if self._rope_type != "yarn":
            raise self.unsupported(f"RoPE scaling of type {self._rope_type!r:.40}")
        longest = self.count("max_position_embeddings")
        trained = self.count("original_max_position_embeddings", longest)
        factor = self.number("factor", longest / trained)
        scaling: Settings = {"type": "yarn", "factor": factor, "original_context_length": trained}
        for key, name in (("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("attn_factor", "attention_factor")):
            if name in self._values:
                scaling[f"yarn_{key}"] = self.number(name)
        if "truncate" in self._values or self.family == "gpt-oss":  # whose GGUFs mean false if they are silent
            scaling["yarn_truncate"] = self.flag("truncate", True)
        return scaling

    def _check_implemented(self) -> None:
        check_quantisation(self._source, self._values.get("quantization_config"))
        self.require("hidden_act", "silu", "swish")
        if self.experts:
            self.require("mlp_bias", False)
        self.require("mscale_all_dim", 0)
        self.require("mlp_only_layers", [])
        self.require("decoder_sparse_step", 1)
        if not (self.recurs or self.family == "glm4moe") or self._rope_type == "llama3":
            self.require("partial_rotary_factor", 1)

    def get(self, key: str, default: object = None) -> Any:
        return self._values.get(key, default)

    def require(self, key: str, *allowed: object) -> None:
        """Refuses a setting that is present with any other value."""
        if self.get(key, allowed[0]) not in allowed:
            raise self.unsupported(f"{key} = {self._values[key]!r:.40}")

    def layers_of_type(self, name: str, period: int) -> list[bool]:
        """The others have full attention. If the config does not list them, that is the last of each `period`."""
        if self.layers > MOST_LAYERS:
            raise self.invalid("num_hidden_layers", f"at most {MOST_LAYERS}")
        if (kinds := self.get("layer_types")) is None:
            return [(layer + 1) % period > 0 for layer in range(self.layers)]
        known = (name, "full_attention", "indexed_attention")
        if not isinstance(kinds, list) or len(kinds) != self.layers or any(kind not in known for kind in kinds):
            raise self.invalid("layer_types", f"{name} or full_attention for each layer")
        return [kind == name for kind in kinds]

    def flag(self, key: str, default: bool = False) -> bool:
        if (value := self.get(key, default)) not in (False, True):
            raise self.invalid(key, "true or false")
        return bool(value)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise self.invalid(key, "a positive whole number" if least == 1 else f"a whole number from {least} up")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self._values.get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.invalid(key, "a positive number")
        return float(value)

    def invalid(self, key: str, wanted: str) -> HotsetError:
        return HotsetError(f"{self._source}: {key} is missing or is not {wanted}. Correct it, or download it again.")

    def unsupported(self, feature: str) -> HotsetError:
        return HotsetError(
            f"{self._source}: the model has {feature}, which hotset does not implement. Use a model without it."
        )
