"""The layers that families share. Each checks its tensors and adds its ops to the plan."""

from itertools import accumulate, pairwise

from hotset.models.rope import read_rope
from hotset.plan import ops
from hotset.plan.builder import Builder
from hotset.plan.ops import Buffer, Expert, Norm
from hotset.weights.tensor import Tensor

# Settings that would change the maths, and the values at which they do not.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_gating_func": (0, 1),  # unset, or softmax
    "expert_weights_scale": (0, 1),
    "expert_group_count": (0, 1),
}
WIDEST_HEAD = 1024


class Decoder:
    """A pre-norm transformer of the shape that the header gives. A layer's `scale` multiplies what it adds."""

    def __init__(self, builder: Builder) -> None:
        for key, values in NEUTRAL.items():
            builder.require(key, *values)
        self.builder = builder
        self.layers = builder.count("block_count")
        self.experts = builder.count("expert_count", 0, least=0)
        self.vocabulary = builder.shape("token_embd")[0]
        # Within its window, sliding attention is the same as full attention.
        context = builder.count("context_length")
        self.context = min(context, builder.count("attention.sliding_window", 0, least=0) or context)

        self._hidden = builder.count("embedding_length")
        self._eps = builder.number("attention.layer_norm_rms_epsilon")
        self._queries = builder.count("attention.head_count")
        self._kv = builder.count("attention.head_count_kv", self._queries)
        self._head = builder.count("attention.key_length", self._hidden // self._queries, most=WIDEST_HEAD)
        builder.require("attention.value_length", self._head)
        if self._queries % self._kv:
            raise builder.damaged(f"{self._queries} query heads cannot share {self._kv} KV heads")
        self._residual = Buffer("residual", self._hidden)

    def rope(self, *, adjacent: bool) -> ops.Rope:
        return read_rope(self.builder, self._head, adjacent)

    def embed(self, *, scale: float = 1.0) -> None:
        table = self.builder.tensor("token_embd", self.vocabulary, self._hidden)
        self.builder.add(ops.Embed(table, self._residual, scale))

    def attention(self, layer: int, rope: ops.Rope, *, head_norms: bool = False, scale: float = 1.0) -> None:
        builder, prefix = self.builder, f"blk.{layer}.attn"
        heads = ops.Heads(layer, self._queries, self._kv, self._head)
        widths = {"q": heads.queries * heads.width, "k": heads.kv * heads.width, "v": heads.kv * heads.width}
        qkv, attended = Buffer("qkv", sum(widths.values())), Buffer("attended", widths["q"])
        if builder.has(f"{prefix}_qkv"):
            fused = builder.tensor(f"{prefix}_qkv", qkv.width, self._hidden)
            weights = [fused.rows(*span) for span in pairwise(accumulate(widths.values(), initial=0))]
        else:
            weights = [builder.tensor(f"{prefix}_{part}", width, self._hidden) for part, width in widths.items()]
        norms = [self._norm(f"{prefix}_{part}_norm", heads.width) for part in "qk" if head_norms]
        output = builder.tensor(f"{prefix}_output", self._hidden, attended.width)
        builder.add(
            ops.Project(self._residual, qkv, tuple(weights), self._norm(f"{prefix}_norm", self._hidden)),
            ops.RopeStore(qkv, heads, rope, *norms),
            ops.Attend(qkv, attended, heads, builder.number("attention.scale", heads.width**-0.5)),
            ops.Project(attended, self._residual, (output,), scale=scale, accumulate=True),
        )

    def feed_forward(self, layer: int) -> None:
        builder, prefix = self.builder, f"blk.{layer}.ffn"
        width = builder.count("feed_forward_length")
        gate, up, down = self._swiglu(prefix, "", width)
        inner = Buffer("gate_up", 2 * width)
        builder.add(
            ops.Project(self._residual, inner, (gate, up), self._norm(f"{prefix}_norm", self._hidden)),
            ops.Project(inner, self._residual, (down,), ops.SwiGlu(), accumulate=True),
        )

    def mixture(self, layer: int, *, renormalise: bool = True, scale: float = 1.0) -> None:
        builder, prefix = self.builder, f"blk.{layer}.ffn"
        router = builder.tensor(f"{prefix}_gate_inp", self.experts, self._hidden)
        top = builder.count("expert_used_count", most=self.experts)
        normed, ids, weights = Buffer("normed", self._hidden), Buffer("ids", top, integer=True), Buffer("weights", top)
        norm = self._norm(f"{prefix}_norm", self._hidden)
        builder.add(
            ops.Route(self._residual, norm, router, normed, ids, weights, renormalise),
            ops.Experts(normed, ids, weights, self._residual, layer, self._experts(prefix), scale),
        )

    def head(self, *, scale: float = 1.0) -> None:
        builder = self.builder
        weight = builder.tensor("output" if builder.has("output") else "token_embd", self.vocabulary, self._hidden)
        selected = Buffer("selected", self._hidden, outputs_only=True)
        logits = Buffer("logits", self.vocabulary, outputs_only=True)
        builder.add(
            ops.Select(self._residual, selected),
            ops.Project(selected, logits, (weight,), self._norm("output_norm", self._hidden), scale),
            ops.Sample(logits, Buffer("tokens", 1, integer=True, outputs_only=True)),
        )

    def _norm(self, name: str, width: int) -> Norm:
        return Norm(self.builder.tensor(name, width), self._eps)

    def _swiglu(self, prefix: str, suffix: str, width: int, *stack: int) -> tuple[Tensor, Tensor, Tensor]:
        return (
            self.builder.tensor(f"{prefix}_gate{suffix}", *stack, width, self._hidden),
            self.builder.tensor(f"{prefix}_up{suffix}", *stack, width, self._hidden),
            self.builder.tensor(f"{prefix}_down{suffix}", *stack, self._hidden, width),
        )

    def _experts(self, prefix: str) -> tuple[Expert, ...]:
        builder, indices = self.builder, range(self.experts)
        width = builder.count("expert_feed_forward_length", 0, least=0) or builder.count("feed_forward_length")
        if builder.has(f"{prefix}_gate_up_exps"):
            fused = builder.tensor(f"{prefix}_gate_up_exps", self.experts, 2 * width, self._hidden)
            down = builder.tensor(f"{prefix}_down_exps", self.experts, self._hidden, width)
            pairs = ((fused.matrix(index), down.matrix(index)) for index in indices)
            return tuple(Expert(both.rows(0, width), both.rows(width, 2 * width), last) for both, last in pairs)
        if builder.has(f"{prefix}_gate.0"):  # early Mixtral files have a tensor for each expert
            experts = tuple(Expert(*self._swiglu(prefix, f".{index}", width)) for index in indices)
            if len({tuple(matrix.format for matrix in expert) for expert in experts}) > 1:
                raise builder.unsupported("experts of different formats in one layer")
            return experts
        gate, up, down = self._swiglu(prefix, "_exps", width, self.experts)
        return tuple(Expert(gate.matrix(index), up.matrix(index), down.matrix(index)) for index in indices)
