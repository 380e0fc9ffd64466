"""Kolibri 1: most layers slide, the rest have no positional encoding, and each branch is normed at both ends."""

from hotset.models.attention import attention, sliding_windows
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import mixture
from hotset.models.rope import NO_ROPE
from hotset.plan.ops import Gating


def wire(model: Decoder) -> None:
    builder = model.builder
    rope = model.rope(adjacent=False)
    renormalise = bool(builder.setting("expert_weights_norm", False))
    windows = sliding_windows(model)
    model.embed()
    for layer in model.layers():
        if builder.has(f"blk.{layer}.attn_q") and not builder.has(f"blk.{layer}.attn_k"):
            raise builder.unsupported("KV shared between layers, as in Kolibri 1.1")
        layer_rope = rope if windows[layer] else NO_ROPE
        with model.sandwich(layer, "attn_norm", "post_attention_norm") as branch:
            attention(model, branch, layer_rope, head_norms=True, sliding_window=windows[layer])
        with model.sandwich(layer, "ffn_norm", "post_ffw_norm") as branch:
            mixture(model, branch, gating=Gating.SIGMOID_BY_LOGIT, renormalise=renormalise, shared=True)
    model.finish()
