"""gpt-oss: every other layer slides, heads have sinks, everything has a bias, and the experts clamp."""

from hotset.models.attention import attention, sliding_windows
from hotset.models.decoder import Decoder
from hotset.models.feed_forward import mixture
from hotset.plan.ops import Activation


def wire(model: Decoder) -> None:
    rope = model.rope(adjacent=False, truncate=False)
    model.builder.require("rope.freq_base_swa", model.builder.number("rope.freq_base", 10_000))
    windows = sliding_windows(model, period=2)
    model.embed()
    for layer in model.layers():
        attention(model, model.branch(layer, "attn_norm"), rope, sinks=True, sliding_window=windows[layer])
        mixture(
            model,
            model.branch(layer, "post_attention_norm"),
            biased=True,
            activation=Activation.CLAMPED_SWIGLU,
            limit=7.0,
            slope=1.702,
        )
    model.finish()
