"""Granite MoE: Mixtral's layers, with scales on the embedding, the residual branches and the logits."""

from hotset.models.attention import attention
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import mixture


def wire(model: Decoder) -> None:
    number = model.builder.number
    rope, residual = model.rope(adjacent=True), number("residual_scale", 1)
    model.embed(scale=number("embedding_scale", 1))
    for layer in range(model.layers):
        attention(model, model.branch(layer, "attn_norm", residual), rope)
        mixture(model, model.branch(layer, "ffn_norm", residual))
    model.finish(scale=1 / number("logit_scale", 1))
