"""Llama, and Mixtral, which GGUF files under the same name."""

from hotset.models.attention import attention
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import feed_forward, mixture


def wire(model: Decoder) -> None:
    rope = model.rope(adjacent=True)
    model.embed()
    for layer in model.layers():
        attention(model, model.branch(layer, "attn_norm"), rope)
        if model.n_experts:
            mixture(model, model.branch(layer, "ffn_norm"))
        else:
            feed_forward(model, model.branch(layer, "ffn_norm"))
    model.finish()
