"""A checkpoint's config.json and generation_config.json, as GGUF keys."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotset.host.errors import HotsetError
from hotset.weights.convert.packed import check_quantisation
from hotset.weights.families import check_family

# From config.json's model_type to the GGUF architecture.
MODEL_TYPES = {
    "granitemoe": "granitemoe",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
}

Settings = dict[str, bool | int | float | str]

_GRANITE_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "attention.scale": "attention_multiplier",
    "logit_scale": "logits_scaling",
}
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise HotsetError(
            f"{path}: cannot read it ({error.strerror}). Pass a whole Hugging Face folder, or a GGUF file."
        ) from error
    except (ValueError, RecursionError) as error:
        raise HotsetError(f"{path}: this is not valid JSON ({error}). Download it again.") from error
    if not isinstance(value, dict):
        raise HotsetError(f"{path}: this is not a JSON object. Download it again.")
    return value


class Config:
    """Checked access to a checkpoint's settings. `source` names it in messages, if not its path."""

    def __init__(self, folder: Path, source: str | None = None) -> None:
        self._folder, self._source = folder, source or folder / "config.json"
        values = read_json(folder / "config.json")
        # Newer files keep everything about RoPE in rope_parameters, and older ones only the scaling, in rope_scaling.
        rope = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise self._invalid("rope_parameters", "an object")
        if isinstance(values.get("rope_parameters"), dict):
            rope = values["rope_parameters"] | rope
        self._values = {key: value for part in (values, rope) for key, value in part.items() if value is not None}
        self._rope_type = rope.get("rope_type") or rope.get("type") or "default"

        self._type = str(self._values.get("model_type", "unnamed"))
        check_family(self._source, self._type, MODEL_TYPES)
        self.family = MODEL_TYPES[self._type]
        self.layers, self.vocabulary = self._count("num_hidden_layers"), self._count("vocab_size")
        self.hidden, self.heads = self._count("hidden_size"), self._count("num_attention_heads")
        self.kv_heads = self._count("num_key_value_heads", self.heads)
        self.head = self._count("head_dim", self.hidden // self.heads)
        if self.head % 2 or self.head > 1024:
            raise self._invalid("head_dim", "an even number up to 1024")
        dense = self._type in ("llama", "mistral")
        self.experts = 0 if dense else self._count("num_local_experts", self._values.get("num_experts"))
        self.width = self._count("moe_intermediate_size" if self.family == "qwen3moe" else "intermediate_size")
        self.tied = bool(self._values.get("tie_word_embeddings"))
        self.weight_bytes = 4 if self._values.get("dtype", self._values.get("torch_dtype")) == "float32" else 2
        if "quantization_config" in self._values:
            self.weight_bytes = 1
        self._theta = self._number("rope_theta", 1e6 if self._type == "mixtral" else 1e4)

    def settings(self) -> Settings:
        """The family's keys, without its prefix. Refuses a checkpoint that they could not describe."""
        self._check_implemented()
        eps = self._number("rms_norm_eps", 1e-5 if self._type == "mixtral" else 1e-6)
        settings: Settings = {
            "block_count": self.layers,
            "context_length": self._count("max_position_embeddings"),
            "embedding_length": self.hidden,
            "feed_forward_length": self._count("intermediate_size", self.width),
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": eps,
            "rope.dimension_count": self.head,
            "rope.freq_base": self._theta,
        }
        settings |= {f"rope.scaling.{key}": value for key, value in self._rope_scaling().items()}
        if self._rope_type == "yarn":  # people add YaRN to a config and leave its length as it was
            extended = int(settings["rope.scaling.original_context_length"]) * float(settings["rope.scaling.factor"])
            settings["context_length"] = max(int(settings["context_length"]), int(min(extended, 2**31 - 1)))
        if self.experts:
            settings |= {"expert_count": self.experts, "expert_used_count": self._count("num_experts_per_tok")}
        if self.family == "qwen3moe":
            settings["expert_feed_forward_length"] = self.width
            settings["expert_weights_norm"] = bool(self._values.get("norm_topk_prob"))
        if self.family == "granitemoe":
            settings |= {key: self._number(name, 1) for key, name in _GRANITE_SCALES.items()}
        slides = self._type in ("mistral", "mixtral") or self._values.get("use_sliding_window")
        if slides and "sliding_window" in self._values:
            settings["attention.sliding_window"] = self._count("sliding_window")
        return settings

    def sampling(self) -> Settings:
        """The keys under general.sampling."""
        path = self._folder / "generation_config.json"
        given = read_json(path) if path.exists() else {}
        usable = {name: value for name, value in given.items() if type(value) in (int, float) and 0 <= value < 2**31}
        settings: Settings = {key: float(usable[name]) for key, name in _SAMPLING.items() if name in usable}
        return settings | ({"top_k": int(usable["top_k"])} if "top_k" in usable else {})

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3's scaling: pairs that turn slowly are slowed by `factor`, with a ramp to those left alone."""
        if self._rope_type != "llama3":
            return None
        low, high = self._number("low_freq_factor", 1), self._number("high_freq_factor", 4)
        frequencies = self._theta ** (-np.arange(0, self.head, 2) / self.head)
        turns = self._count("original_max_position_embeddings", 8192) * frequencies / math.tau
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
        return np.asarray(1 / (kept + (1 - kept) / self._number("factor", 8)), np.float32)

    def _rope_scaling(self) -> Settings:
        if self._rope_type in ("default", "llama3"):
            return {}
        if self._rope_type == "linear":
            return {"type": "linear", "factor": self._number("factor")}
        if self._rope_type != "yarn":
            raise self._unsupported(f"RoPE scaling of type {self._rope_type!r:.40}")
        longest = self._count("max_position_embeddings")
        trained = self._count("original_max_position_embeddings", longest)
        factor = self._number("factor", longest / trained)
        scaling: Settings = {"type": "yarn", "factor": factor, "original_context_length": trained}
        for key, name in (("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("attn_factor", "attention_factor")):
            if name in self._values:
                scaling[f"yarn_{key}"] = self._number(name)
        if "truncate" in self._values:
            scaling["yarn_truncate"] = bool(self._values["truncate"])
        return scaling

    def _check_implemented(self) -> None:
        check_quantisation(self._source, self._values.get("quantization_config"))
        neutral: dict[str, tuple[object, ...]] = {
            "hidden_act": ("silu", "swish"),
            "attention_bias": (False,),
            "mlp_bias": (False,),
            "partial_rotary_factor": (1,),
            "mscale_all_dim": (0,),
            "mlp_only_layers": ([],),
            "decoder_sparse_step": (1,),
        }
        for key, values in neutral.items():
            if self._values.get(key, values[0]) not in values:
                raise self._unsupported(f"{key} = {self._values[key]!r:.40}")

    def _count(self, key: str, default: int | None = None) -> int:
        value: Any = self._values.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**31 or value % 1:
            raise self._invalid(key, "a positive whole number")
        return int(value)

    def _number(self, key: str, default: float | None = None) -> float:
        value: Any = self._values.get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self._invalid(key, "a positive number")
        return float(value)

    def _invalid(self, key: str, wanted: str) -> HotsetError:
        return HotsetError(f"{self._source}: {key} is missing or is not {wanted}. Correct it, or download it again.")

    def _unsupported(self, feature: str) -> HotsetError:
        return HotsetError(
            f"{self._source}: the model has {feature}, which hotset does not implement. Use a model without it."
        )
