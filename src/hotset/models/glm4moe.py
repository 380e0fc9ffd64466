"""GLM-4.5 and its kin: dense first layers, then a sigmoid router with a bias, and a shared expert."""

from hotset.models.attention import attention
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import feed_forward, mixture
from hotset.plan.ops import Gating


def wire(model: Decoder) -> None:
    builder = model.builder
    rope = model.rope(adjacent=False)
    builder.require("expert_gating_func", 2, 0)  # sigmoid, or unset
    dense_layers = builder.count("leading_dense_block_count", 0, least=0)
    shared = builder.count("expert_shared_count", least=0) > 0
    renormalise = bool(builder.setting("expert_weights_norm", False))

    def add_layer(layer: int) -> None:
        head_norms = builder.has(f"blk.{layer}.attn_q_norm")  # the large models have them, and Air has not
        attention(model, model.branch(layer, "attn_norm"), rope, head_norms=head_norms)
        branch = model.branch(layer, "post_attention_norm")
        if layer < dense_layers:
            feed_forward(model, branch)
        else:
            mixture(model, branch, gating=Gating.SIGMOID, renormalise=renormalise, shared=shared)

    model.embed()
    for layer in model.layers():
        add_layer(layer)
    model.finish()
    if model.drafting:
        model.begin_draft()
        add_layer(model.n_layers)
        model.finish()
