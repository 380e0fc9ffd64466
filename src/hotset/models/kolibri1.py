"""Kolibri 1: most layers slide, the rest have no positional encoding, and each branch is normed at both ends."""

from hotset.models.attention import attention, sliding_layers
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import mixture
from hotset.models.rope import NO_ROPE
from hotset.plan.ops import Gating


def wire(model: Decoder) -> None:
    builder, rope = model.builder, model.rope(adjacent=False)
    renormalise = bool(builder.setting("expert_weights_norm", False))
    model.embed()
    for layer, sliding_window in enumerate(sliding_layers(model)):
        if builder.has(f"blk.{layer}.attn_q") and not builder.has(f"blk.{layer}.attn_k"):
            raise builder.unsupported("KV shared between layers, as in Kolibri 1.1")
        with model.sandwich(layer, "attn_norm", "post_attention_norm") as branch:
            attention(
                model, branch, rope if sliding_window else NO_ROPE, head_norms=True, sliding_window=sliding_window
            )
        with model.sandwich(layer, "ffn_norm", "post_ffw_norm") as branch:
            mixture(model, branch, gating=Gating.SIGMOID_BY_LOGIT, renormalise=renormalise, shared=True)
    model.finish()
