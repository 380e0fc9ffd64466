"""Granite MoE: four scales, and in some models a shared expert."""

from collections.abc import Iterator
from typing import ClassVar

from hotset.weights.convert.config import Settings
from hotset.weights.convert.family import Family
from hotset.weights.convert.scope import Scope
from hotset.weights.convert.source import Target


class GraniteMoe(Family):
    architecture = "granitemoe"
    model_types: ClassVar = {"granitemoe": {}, "granitemoeshared": {}}

    expert_width_key = "intermediate_size"
    interleaved_rope = True
    qk_norm = False

    def own_keys(self) -> Settings:
        config = self.config
        settings: Settings = {
            "embedding_scale": config.number("embedding_multiplier", 1),
            "residual_scale": config.number("residual_multiplier", 1),
            "attention.scale": config.number("attention_multiplier", 1),
            "logit_scale": config.number("logits_scaling", 1),
        }
        if shared_width := config.count("shared_intermediate_size", 0, least=0):
            settings["expert_shared_feed_forward_length"] = shared_width
        return settings

    def shared_expert(self, scope: Scope, width: int) -> Iterator[Target]:
        hidden = self.config.hidden
        gate_up = scope.take((2 * width, hidden), "shared_mlp.input_linear.weight")
        yield Target("ffn_gate_shexp.weight", (width, hidden), [gate_up.rows(0, width)])
        yield Target("ffn_up_shexp.weight", (width, hidden), [gate_up.rows(width, 2 * width)])
        yield scope.matrix("ffn_down_shexp", (hidden, width), "shared_mlp.output_linear")
