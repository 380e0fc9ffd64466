"""The second half of a layer: a dense SwiGLU, or a mixture of experts."""

from dataclasses import replace

from hotset.models.decoder import Branch, Decoder
from hotset.plan import ops
from hotset.plan.ops import Buffer, Expert, Gating
from hotset.weights.tensor import Tensor


def feed_forward(model: Decoder, branch: Branch) -> None:
    """A dense SwiGLU, with biases if the file has them."""
    _dense(model, branch, "", model.builder.count("feed_forward_length"))


def mixture(
    model: Decoder,
    branch: Branch,
    *,
    gating: Gating = Gating.SOFTMAX,
    renormalise: bool = True,
    shared: bool = False,
    shared_gate: bool = False,
    biased: bool = False,
    activation: ops.Activation = ops.Activation.SWIGLU,
    limit: float = 0.0,
    slope: float = 0.0,
) -> None:
    """`biased` is for the router and the experts alike. A sigmoid router always has a bias, for its choice alone."""
    builder, prefix = model.builder, branch.name("ffn")
    if not (shared or branch.accumulate):  # the Experts op can only add to its target
        raise builder.unsupported("routed experts that start their branch afresh, with no shared expert")
    router = builder.tensor(f"{prefix}_gate_inp", model.experts, model.hidden)
    top = builder.count("expert_used_count", most=model.experts)
    width = builder.count("expert_feed_forward_length", 0, least=0) or builder.count("feed_forward_length")
    normed, ids, weights = Buffer("normed", model.hidden), Buffer("ids", top, integer=True), Buffer("weights", top)

    route = ops.Route(branch.source, branch.norm, router, normed, ids, weights, renormalise=renormalise, gating=gating)
    if gating is Gating.SOFTMAX:
        builder.require("expert_gating_func", 0, 1)
        builder.require("expert_weights_scale", 0, 1)
    else:
        route = replace(route, bias=builder.tensor(branch.name("exp_probs_b"), model.experts, suffix=".bias"))
    biases: tuple[Tensor, ...] = ()
    if biased:
        route = replace(route, bias=builder.tensor(f"{prefix}_gate_inp", model.experts, suffix=".bias"))
        heights = {"gate": width, "up": width, "down": model.hidden}
        biases = tuple(
            builder.vector(f"{prefix}_{p}_exps", model.experts, n, suffix=".bias") for p, n in heights.items()
        )
    if shared_gate:
        gate = builder.vector(f"{prefix}_gate_inp_shexp", model.hidden)
        route = replace(route, shared_gate=gate, shared_weight=Buffer("shared_weight", 1))
    builder.add(route)

    # The shared expert comes first, because it alone can start a target afresh.
    if shared:
        shared_width = builder.shape(f"{prefix}_up_shexp")[0]
        _dense(model, replace(branch, source=normed, norm=None), "_shexp", shared_width, route.shared_weight)
    layer, scale = builder.added(ops.Experts), branch.scale * builder.number("expert_weights_scale", 1)
    experts = _experts(model, prefix, width)
    builder.add(
        ops.Experts(
            normed,
            ids,
            weights,
            branch.target,
            layer,
            experts,
            scale=scale,
            biases=biases,
            activation=activation,
            limit=limit,
            slope=slope,
        )
    )


def _dense(model: Decoder, branch: Branch, suffix: str, width: int, row_scales: Buffer | None = None) -> None:
    prefix = branch.name("ffn")
    gate, up, down = _swiglu(model, prefix, suffix, width)
    first = () if suffix else model.biases({f"{prefix}_gate": width, f"{prefix}_up": width})
    last = () if suffix else model.biases({f"{prefix}_down": model.hidden})
    inner = Buffer("gate_up", 2 * width)
    model.builder.add(
        ops.Linear(branch.source, inner, (gate, up), norm=branch.norm, biases=first),
        ops.Linear(
            inner,
            branch.target,
            (down,),
            activation=ops.Activation.SWIGLU,
            scale=branch.scale,
            accumulate=branch.accumulate,
            biases=last,
            row_scales=row_scales,
        ),
    )


def _swiglu(model: Decoder, prefix: str, suffix: str, width: int, *stack: int) -> tuple[Tensor, Tensor, Tensor]:
    return (
        model.builder.tensor(f"{prefix}_gate{suffix}", *stack, width, model.hidden),
        model.builder.tensor(f"{prefix}_up{suffix}", *stack, width, model.hidden),
        model.builder.tensor(f"{prefix}_down{suffix}", *stack, model.hidden, width),
    )


def _experts(model: Decoder, prefix: str, width: int) -> tuple[Expert, ...]:
    builder, indices = model.builder, range(model.experts)
    if builder.has(f"{prefix}_gate_up_exps"):
        fused = builder.tensor(f"{prefix}_gate_up_exps", model.experts, 2 * width, model.hidden)
        down = builder.tensor(f"{prefix}_down_exps", model.experts, model.hidden, width)
        pairs = ((fused.matrix(index), down.matrix(index)) for index in indices)
        return tuple(Expert(both.rows(0, width), both.rows(width, 2 * width), last) for both, last in pairs)
    if builder.has(f"{prefix}_gate.0"):  # early Mixtral files have a tensor for each expert
        experts = tuple(Expert(*_swiglu(model, prefix, f".{index}", width)) for index in indices)
        if len({tuple(matrix.format for matrix in expert) for expert in experts}) > 1:
            raise builder.unsupported("experts of different formats in one layer")
        return experts
    gate, up, down = _swiglu(model, prefix, "_exps", width, model.experts)
    return tuple(Expert(gate.matrix(index), up.matrix(index), down.matrix(index)) for index in indices)
