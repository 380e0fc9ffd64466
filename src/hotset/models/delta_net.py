"""Gated DeltaNet, the recurrent layer of Qwen3.5 and later."""

from hotset.models.decoder import Branch, Decoder
from hotset.plan import ops
from hotset.plan.ops import Buffer

WIDEST_STATE = 256
MOST_TAPS = 16


def recurrent_layers(model: Decoder) -> list[bool]:
    builder = model.builder
    if (pattern := builder.integers("attention.recurrent_layers", model.layers)) is None:
        period = builder.count("full_attention_interval", 4)
        pattern = [(layer + 1) % period for layer in range(model.layers)]
    if all(pattern[: model.layers]):
        raise builder.unsupported("no layer of full attention")
    return [bool(recurrent) for recurrent in pattern[: model.layers]]


def delta_net(model: Decoder, branch: Branch, *, sigmoid: bool = False) -> None:
    builder, name = model.builder, branch.name
    keys, values = builder.count("ssm.group_count"), builder.count("ssm.time_step_rank")
    width = builder.count("ssm.state_size", most=WIDEST_STATE)
    builder.require("ssm.inner_size", values * width)
    if width % 16:
        raise builder.unsupported(f"recurrent heads of {width} values, not a multiple of 16")
    if values % keys:
        raise builder.damaged(f"{values} value heads cannot share {keys} key heads")
    raw, qkv = (Buffer(part, (2 * keys + values) * width) for part in ("unconvolved", "convolved"))
    gates, result = Buffer("delta_gates", values * (width + 2)), Buffer("attended", values * width)

    mixed, z = model.stacked(
        name("attn_qkv_gate"), {name("attn_qkv"): qkv.width, name("attn_gate"): result.width}, model.hidden
    )
    b, a = model.stacked(name("ssm_beta_alpha"), {name("ssm_beta"): values, name("ssm_alpha"): values}, model.hidden)
    taps = builder.vector(name("ssm_conv1d"), qkv.width, builder.count("ssm.conv_kernel", most=MOST_TAPS))
    rates = builder.vector(name("ssm_a"), values, suffix="")
    shifts = builder.vector(name("ssm_dt"), values, suffix=".bias")
    norm, output = (
        model.norm(name("ssm_norm"), width=width),
        builder.tensor(name("ssm_out"), model.hidden, result.width),
    )
    builder.add(
        ops.Linear(branch.source, raw, (mixed,), norm=branch.norm),
        ops.Linear(branch.source, gates, (z, b, a), norm=branch.norm),
        ops.Convolve(raw, qkv, taps),
        ops.DeltaRule(qkv, gates, result, keys, values, width, rates, shifts, norm, sigmoid=sigmoid),
        ops.Linear(result, branch.target, (output,), scale=branch.scale, accumulate=branch.accumulate),
    )
