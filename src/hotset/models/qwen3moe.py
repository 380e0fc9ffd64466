"""Qwen3-MoE, such as Qwen3-30B-A3B: each head of q and k is normed before it is rotated."""

from hotset.models.layers import Decoder


def wire(model: Decoder) -> None:
    rope = model.rope(adjacent=False)
    renormalise = bool(model.builder.setting("expert_weights_norm", True))
    model.embed()
    for layer in range(model.layers):
        model.attention(layer, rope, head_norms=True)
        model.mixture(layer, renormalise=renormalise)
    model.head()
