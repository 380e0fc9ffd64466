"""Qwen3 MoE."""

from typing import ClassVar

from hotset.weights.convert.config import Settings
from hotset.weights.convert.family import Family


class Qwen3Moe(Family):
    architecture = "qwen3moe"
    model_types: ClassVar = {"qwen3_moe": {}}

    def own_keys(self) -> Settings:
        return {
            "expert_feed_forward_length": self.expert_width,
            "expert_weights_norm": self.config.flag("norm_topk_prob"),
        }
