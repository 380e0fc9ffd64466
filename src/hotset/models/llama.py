"""Llama, and Mixtral, which GGUF files under the same name."""

from hotset.models.layers import Decoder


def wire(model: Decoder) -> None:
    rope = model.rope(adjacent=True)
    model.embed()
    for layer in range(model.layers):
        model.attention(layer, rope)
        if model.experts:
            model.mixture(layer)
        else:
            model.feed_forward(layer)
    model.head()
