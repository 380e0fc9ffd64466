"""The frame that every family fills: the shape in the header, the residual, the embedding and the head."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from hotset.models.rope import read_rope
from hotset.plan import ops
from hotset.plan.builder import Builder
from hotset.plan.ops import Buffer, RmsNorm
from hotset.weights.tensor import Tensor

# Settings that would change the maths, and the values at which they do not.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_group_count": (0, 1),
}
WIDEST_HEAD = 1024
MOST_LAYERS = 4096


@dataclass(frozen=True)
class Branch:
    """Half of a layer: it reads norm(source), and its result times `scale` goes to the target."""

    layer: int
    source: Buffer
    norm: RmsNorm | None
    target: Buffer
    scale: float = 1.0
    accumulate: bool = True

    def name(self, tensor: str) -> str:
        return f"blk.{self.layer}.{tensor}"


class Decoder:
    """The MTP layer, if `drafting`, is number `layers`."""

    def __init__(self, builder: Builder, *, quantised_kv: bool = False, mtp: bool = False) -> None:
        for key, values in NEUTRAL.items():
            builder.require(key, *values)
        self.builder, self.quantised_kv = builder, quantised_kv
        blocks = builder.count("block_count", most=MOST_LAYERS)
        self.layers = blocks - builder.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
        self.has_mtp = self.layers < blocks and builder.has(f"blk.{self.layers}.nextn.eh_proj")
        self.drafting = mtp and self.has_mtp
        for layer in range(self.layers + self.drafting, blocks):
            builder.pass_over(f"blk.{layer}.")
        self.experts = builder.count("expert_count", 0, least=0)
        self.vocabulary = builder.shape("token_embd")[0]
        # Within its window, sliding attention is the same as full attention. `sliding_layers` lifts the limit.
        context = builder.count("context_length")
        self.context = min(context, builder.count("attention.sliding_window", 0, least=0) or context)

        self.hidden = builder.count("embedding_length")
        self._eps = builder.number("attention.layer_norm_rms_epsilon")
        self.queries = builder.count("attention.head_count")
        self.kv = builder.count("attention.head_count_kv", self.queries)
        self.head = builder.count("attention.key_length", self.hidden // self.queries, most=WIDEST_HEAD)
        builder.require("attention.value_length", self.head)
        if self.queries % self.kv:
            raise builder.damaged(f"{self.queries} query heads cannot share {self.kv} KV heads")
        self.residual, self.result = Buffer("residual", self.hidden), Buffer("result", self.hidden)
        self._carried = Buffer("carried", self.hidden)
        self._in_draft = False

    def rope(self, *, adjacent: bool, truncate: bool = True) -> ops.Rope:
        return read_rope(self.builder, self.head, adjacent, truncate)

    def norm(self, name: str, streams: int = 1, width: int | None = None) -> RmsNorm:
        return RmsNorm(self.builder.vector(name, streams, width or self.hidden), self._eps)

    def stacked(self, merged: str, heights: dict[str, int], columns: int) -> tuple[Tensor, ...]:
        """Matrices that share an input, by name, which a file may hold one above the other as `merged`."""
        if not self.builder.has(merged):
            return tuple(self.builder.tensor(name, height, columns) for name, height in heights.items())
        whole = self.builder.tensor(merged, sum(heights.values()), columns)
        return tuple(whole.rows(*span) for span in pairwise(accumulate(heights.values(), initial=0)))

    def biases(self, heights: dict[str, int], merged: str = "") -> tuple[Tensor, ...]:
        """A bias for each of these matrices, or none. A file may hold them end to end as `merged`."""
        builder = self.builder
        if builder.has(merged, ".bias"):
            whole = builder.tensor(merged, sum(heights.values()), suffix=".bias")
            starts = (whole.offset + whole.format.nbytes(start) for start in accumulate(heights.values(), initial=0))
            return tuple(replace(whole, shape=(n,), offset=at) for n, at in zip(heights.values(), starts, strict=False))
        given = [f"{name}.bias" for name in heights if builder.has(name, ".bias")]
        if 0 < len(given) < len(heights):
            raise builder.unsupported(f"{given[0]} without a bias for each of {', '.join(heights)}")
        return tuple(builder.tensor(name, height, suffix=".bias") for name, height in heights.items() if given)

    def branch(self, layer: int, norm: str, scale: float = 1.0) -> Branch:
        """The usual kind, which is normed on its way in and added to the residual."""
        return Branch(layer, self.residual, self.norm(f"blk.{layer}.{norm}"), self.residual, scale)

    @contextmanager
    def sandwich(self, layer: int, before: str, after: str) -> Iterator[Branch]:
        """A branch that is normed on its way out too."""
        yield Branch(layer, self.residual, self.norm(f"blk.{layer}.{before}"), self.result, accumulate=False)
        self.builder.add(ops.Add(self.result, self.residual, norm=self.norm(f"blk.{layer}.{after}")))

    def embed(self, *, scale: float = 1.0, target: Buffer | None = None) -> None:
        table = self.builder.tensor(self._own("embed_tokens", "token_embd"), self.vocabulary, self.hidden)
        self.builder.add(ops.Embed(table, target or self.residual, scale=scale))

    def finish(self, *, scale: float = 1.0) -> None:
        """The final norm and the head. The MTP layer reads every row after that norm."""
        norm = self.norm(self._own("shared_head_norm", "output_norm"))
        selected = Buffer("selected", self.hidden, outputs_only=True)
        if self.drafting:
            self.builder.add(ops.Normalise(self.residual, self._carried, norm))
        self.builder.add(ops.GatherOutputs(self.residual, selected))
        self.logits(selected, norm, scale)

    def logits(self, source: Buffer, norm: RmsNorm | None = None, scale: float = 1.0) -> None:
        name = self._own("shared_head_head", "output" if self.builder.has("output") else "token_embd")
        logits = Buffer("logits", self.vocabulary, outputs_only=True)
        probs = Buffer("probs", 1, outputs_only=True) if self._in_draft else None
        self.builder.add(
            ops.Linear(
                source, logits, (self.builder.tensor(name, self.vocabulary, self.hidden),), norm=norm, scale=scale
            ),
            ops.Sample(logits, Buffer("tokens", 1, integer=True, outputs_only=True), probs=probs),
        )

    def begin_draft(self, streams: Buffer | None = None) -> None:
        """Starts the MTP pass, by making a residual of the next token and the last hidden state, or of `streams`."""
        self.builder.begin_draft()
        self._in_draft = True
        prefix, carried = f"blk.{self.layers}.nextn", streams or self._carried
        count, joined = carried.width // self.hidden, Buffer("joined", 2 * carried.width)
        weight = self.builder.tensor(f"{prefix}.eh_proj", self.hidden, 2 * self.hidden)
        self.embed(target=self.result)
        self.builder.add(
            ops.MtpConcat(
                self.result, carried, joined, self.norm(f"{prefix}.enorm"), self.norm(f"{prefix}.hnorm", count)
            ),
            ops.Linear(joined, streams or self.residual, (weight,), hc_copies=count),
        )

    def _own(self, name: str, shared: str) -> str:
        """The MTP layer's own tensor, where it has one."""
        name = f"blk.{self.layers}.nextn.{name}"
        return name if self._in_draft and self.builder.has(name) else shared
