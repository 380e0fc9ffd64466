"""Granite MoE: Mixtral's layers, with scales on the embedding, the residual branches and the logits.

A layer may also have a shared expert.
"""

from hotset.models.attention import attention
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import feed_forward, mixture


def wire(model: Decoder) -> None:
    number = model.builder.number
    rope = model.rope(adjacent=True)
    residual_scale = number("residual_scale", 1)
    model.embed(scale=number("embedding_scale", 1))
    for layer in model.layers():
        attention(model, model.branch(layer, "attn_norm", scale=residual_scale), rope)
        branch = model.branch(layer, "ffn_norm", scale=residual_scale)
        if model.n_experts:
            mixture(model, branch, shared=model.builder.has(branch.name("ffn_up_shexp")))
        else:
            feed_forward(model, branch)
    model.finish(scale=1 / number("logit_scale", 1))
