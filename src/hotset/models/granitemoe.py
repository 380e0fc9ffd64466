"""Granite MoE: Mixtral's layers, with scales on the embedding, the residual branches and the logits."""

from hotset.models.layers import Decoder


def wire(model: Decoder) -> None:
    number = model.builder.number
    rope, residual = model.rope(adjacent=True), number("residual_scale", 1)
    model.embed(scale=number("embedding_scale", 1))
    for layer in range(model.layers):
        model.attention(layer, rope, scale=residual)
        model.mixture(layer, scale=residual)
    model.head(scale=1 / number("logit_scale", 1))
