"""Qwen3-MoE, such as Qwen3-30B-A3B: each head of q and k is normed before it is rotated."""

from hotset.models.attention import attention
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import mixture


def wire(model: Decoder) -> None:
    rope = model.rope(adjacent=False)
    renormalise = bool(model.builder.setting("expert_weights_norm", True))
    model.embed()
    for layer in model.layers():
        attention(model, model.branch(layer, "attn_norm"), rope, head_norms=True)
        mixture(model, model.branch(layer, "ffn_norm"), renormalise=renormalise)
    model.finish()
