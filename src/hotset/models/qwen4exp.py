"""Qwen3.8-Flash-Next: Qwen3.5's layers inside hyper-connections, with sparse attention and an n-gram table."""

from hotset.models.attention import attention
from hotset.models.decoder import Decoder
from hotset.models.delta_net import delta_net, recurrent_layers
from hotset.models.feed_forward import mixture
from hotset.models.streams import Streams

RELEASED_BLOCK = 4


def wire(model: Decoder) -> None:
    builder, streams, rope = model.builder, Streams(model), model.rope(adjacent=False)
    renormalise = bool(builder.setting("expert_weights_norm", True))
    ratios = builder.integers("attention.compress_ratios") or [builder.count("attention.compress_ratios", 0, least=0)]
    recalling = builder.integers("ple.layers") or []
    if len(recalling) > 1:
        raise builder.unsupported("n-gram tables in several layers")

    def add_layer(layer: int, recurrent: bool) -> None:
        with streams.branch(layer, "hc_attn") as branch:
            if recurrent:
                delta_net(model, branch, sigmoid=True)
            else:
                # Some converters mark sparse layers as dense, so a layer is sparse if it has an indexer.
                block = (max(ratios) or RELEASED_BLOCK) if builder.has(branch.name("indexer.q_proj")) else 0
                attention(model, branch, rope, head_norms=True, gated=True, block=block)
        with streams.branch(layer, "hc_ffn") as branch:
            mixture(model, branch, renormalise=renormalise, shared=True, shared_gate=True)

    streams.embed()
    for layer, recurrent in enumerate(recurrent_layers(model)):
        if layer in recalling:
            streams.recall(layer)
        add_layer(layer, recurrent)
    streams.finish("output_hc")
    if model.drafting:
        model.begin_draft(streams.buffer)
        add_layer(model.layers, recurrent=False)
        streams.finish(f"blk.{model.layers}.nextn.hc_head")
