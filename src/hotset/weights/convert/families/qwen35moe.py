"""Qwen3.5 MoE: Gated DeltaNet in most layers, gated attention in the rest, a gated shared expert, and an MTP layer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hotset.weights.convert.config import Settings
from hotset.weights.convert.family import Family, Metadata
from hotset.weights.convert.scope import Scope
from hotset.weights.convert.source import Source, Target
from hotset.weights.convert.towers import qwen_tower
from hotset.weights.header import unreadable_ollama_layout
from hotset.weights.tensor import Tensor


class DeltaNetFamily(Family):
    """What Qwen3.5 shares with the families that build on it."""

    norms_less_one = True
    partial_rope = True
    gated_attention = True

    def own_keys(self) -> Settings:
        config = self.config
        n_k_heads = config.count("linear_num_key_heads")
        n_v_heads = config.count("linear_num_value_heads")
        head_dim = config.count("linear_key_head_dim")
        period = config.count("full_attention_interval", 4)
        config.require("linear_value_head_dim", head_dim)
        if n_v_heads % n_k_heads:
            raise config.invalid("linear_num_value_heads", "a multiple of linear_num_key_heads")
        sections = config.get("mrope_section", [11, 11, 10])  # text does not need them, but other engines ask
        if not isinstance(sections, list) or not all(type(size) is int and 0 <= size < 1024 for size in sections):
            raise config.invalid("mrope_section", "a list of whole numbers")
        settings: Settings = {}
        if self.n_experts:
            settings["expert_feed_forward_length"] = self.expert_width
            settings["expert_shared_feed_forward_length"] = config.count("shared_expert_intermediate_size")
        return settings | {
            "rope.dimension_sections": [*sections, 0, 0, 0, 0][:4],
            "full_attention_interval": period,
            "attention.recurrent_layers": config.layers_of_type("linear_attention", period),
            "ssm.conv_kernel": config.count("linear_conv_kernel_dim", 4),
            "ssm.state_size": head_dim,
            "ssm.group_count": n_k_heads,
            "ssm.time_step_rank": n_v_heads,
            "ssm.inner_size": n_v_heads * head_dim,
        }

    def token_mixer(self, scope: Scope, index: int) -> Iterator[Target]:
        is_mtp = index == self.config.n_layers
        if not is_mtp and scope.settings["attention.recurrent_layers"][index]:
            return self.delta_net(scope)
        return super().token_mixer(scope, index)

    def delta_net(self, scope: Scope) -> Iterator[Target]:
        """Yields a Gated DeltaNet, with its value heads reordered.

        A checkpoint groups them by their key head. In a GGUF they take the key heads in turn.
        """
        hidden = self.config.hidden
        n_k_heads = scope.settings["ssm.group_count"]
        n_v_heads = scope.settings["ssm.time_step_rank"]
        head_dim = scope.settings["ssm.state_size"]
        qk_rows = 2 * n_k_heads * head_dim
        order = np.arange(n_v_heads).reshape(n_k_heads, -1).T.ravel()
        for name, part, kept_rows, head_rows in (
            ("attn_qkv", "qkv", qk_rows, head_dim),
            ("attn_gate", "z", 0, head_dim),
            ("ssm_beta", "b", 0, 1),
            ("ssm_alpha", "a", 0, 1),
        ):
            whole = scope.take((kept_rows + n_v_heads * head_rows, hidden), f"linear_attn.in_proj_{part}.weight")
            starts = (kept_rows + order * head_rows).tolist()
            heads = [whole.rows(start, start + head_rows) for start in starts]
            yield Target(f"{name}.weight", whole.shape, [whole.rows(0, kept_rows), *heads])
        yield from self.delta_net_after_projections(scope, order)

    def delta_net_after_projections(self, scope: Scope, order: NDArray[Any]) -> Iterator[Target]:
        """Yields the rest of a Gated DeltaNet, with the checkpoint's value heads in this order."""
        n_v_heads = len(order)
        head_dim = scope.settings["ssm.state_size"]
        qk_rows = 2 * scope.settings["ssm.group_count"] * head_dim
        v_channels = (order[:, None] * head_dim + np.arange(head_dim)).ravel()
        channels = np.concatenate([np.arange(qk_rows), qk_rows + v_channels])
        yield scope.convolution("ssm_conv1d", "linear_attn", channels, scope.settings["ssm.conv_kernel"])
        yield scope.tensor("ssm_a", (n_v_heads,), "linear_attn.A_log", edit=lambda a_log: -np.exp(a_log[order]))
        yield scope.tensor("ssm_dt.bias", (n_v_heads,), "linear_attn.dt_bias", edit=lambda dt_bias: dt_bias[order])
        yield scope.tensor("ssm_norm.weight", (head_dim,), "linear_attn.norm.weight")
        shape = (self.config.hidden, n_v_heads * head_dim)
        yield scope.tensor("ssm_out.weight", shape, "linear_attn.out_proj.weight", edit=lambda out: out[:, v_channels])

    def shared_expert(self, scope: Scope, width: int) -> Iterator[Target]:
        yield from super().shared_expert(scope, width)
        yield scope.matrix("ffn_gate_inp_shexp", (1, self.config.hidden), "mlp.shared_expert_gate")

    def mtp_layer(self, top: Scope) -> Iterator[Target]:
        scope = top.inside("mtp")
        if not scope.has("pre_fc_norm_hidden.weight"):
            return
        yield from self.layer(scope.inside("layers.0"), self.config.n_layers)
        yield scope.norm("nextn.enorm", "pre_fc_norm_embedding")
        yield from self.mtp_ends(scope)
        scope.source.skip("mtp.layers.")

    def mtp_ends(self, scope: Scope) -> Iterator[Target]:
        """Yields what takes the hidden state into the MTP layer, and out of it to the head."""
        hidden = self.config.hidden
        yield scope.norm("nextn.hnorm", "pre_fc_norm_hidden")
        yield scope.matrix("nextn.eh_proj", (hidden, 2 * hidden), "fc")
        yield scope.norm("nextn.shared_head_norm", "norm")

    def tower(self, folder: Path, source: Source) -> tuple[list[Target], Settings] | None:
        return qwen_tower(folder, self.config, source)

    def mtp_keys(self, settings: Settings) -> Settings:
        recurrent = [*settings["attention.recurrent_layers"], False]
        return super().mtp_keys(settings) | {"attention.recurrent_layers": recurrent}

    @classmethod
    def layer_keys_from_ollama(cls, metadata: Metadata) -> Metadata:
        """Returns the keys that Ollama folds into a list of each layer's KV heads, where 0 marks a recurrent layer."""
        changes: Metadata = {}
        n_kv_heads = metadata.get(f"{cls.architecture}.attention.head_count_kv")
        if isinstance(n_kv_heads, np.ndarray):
            counts = np.unique(n_kv_heads[n_kv_heads > 0])
            if len(counts) == 1:
                changes[f"{cls.architecture}.attention.head_count_kv"] = counts[0].item()
                if not n_kv_heads.all():
                    changes[f"{cls.architecture}.attention.recurrent_layers"] = n_kv_heads == 0
        return changes


class Qwen35Moe(DeltaNetFamily):
    architecture = "qwen35moe"
    model_types: ClassVar = {"qwen3_5_moe": {"head_dim": 256, "partial_rotary_factor": 0.25}}

    ffn_norm_name = "post_attention_norm"

    ollama_architecture = "qwen35moe"
    ollama_tensors: ClassVar = {"ssm_dt": "ssm_dt.bias"}

    def own_keys(self) -> Settings:
        self.config.require("output_gate_type", "silu", "swish")
        return super().own_keys()

    @classmethod
    def from_ollama(cls, source: object, metadata: Metadata, tensors: dict[str, Tensor]) -> Metadata:
        reordered = metadata.get(f"{cls.architecture}.ssm.v_head_reordered", True)
        if np.ndim(reordered) or not reordered:
            raise unreadable_ollama_layout(source, "its DeltaNet value heads in the checkpoint's order")
        changes = cls.layer_keys_from_ollama(metadata)
        sections = metadata.get(f"{cls.architecture}.rope.dimension_sections")
        if isinstance(sections, np.ndarray) and len(sections) == 3:
            changes[f"{cls.architecture}.rope.dimension_sections"] = np.pad(sections, (0, 1))
        return metadata | changes
