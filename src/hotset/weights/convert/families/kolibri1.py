"""Kolibri 1: sliding attention, sigmoid routing, and an RMSNorm after each block as well as before it."""

from collections.abc import Iterator
from typing import ClassVar

from hotset.weights.convert.config import Settings
from hotset.weights.convert.family import Family
from hotset.weights.convert.keys import SIGMOID_GATING, sliding_keys
from hotset.weights.convert.scope import Scope
from hotset.weights.convert.source import Target


class Kolibri1(Family):
    architecture = "kolibri1"
    model_types: ClassVar = {"kolibri1": {"head_dim": 128}}

    router_bias = True

    def own_keys(self) -> Settings:
        config = self.config
        return {
            "expert_feed_forward_length": self.expert_width,
            **sliding_keys(config, period=5),
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size"),
            "expert_gating_func": SIGMOID_GATING,
            "expert_weights_norm": config.flag("norm_topk_prob"),
        }

    def layer_norms(self, scope: Scope) -> Iterator[Target]:
        yield from super().layer_norms(scope)
        yield scope.norm("post_attention_norm", "post_attn_norm", "post_self_attn_layernorm")
        yield scope.norm("post_ffw_norm", "post_ffn_norm", "post_mlp_layernorm")
