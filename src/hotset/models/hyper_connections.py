"""Hyper-connections: a residual of several copies, which each branch reads a mix of and adds to in its own measure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hotset.models.decoder import Branch, Decoder
from hotset.models.delta_net import MAX_TAPS
from hotset.plan import ops
from hotset.plan.builder import Builder
from hotset.plan.ngrams import NgramTable
from hotset.plan.ops import Buffer


class HyperConnections:
    """Stands in for the decoder's plain residual, with an `embed`, a `branch` and a `finish` of its own."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._builder = model.builder
        self._hc_copies = model.builder.count("hyper_connection.count", least=2, most=16)
        self._rank = model.builder.count("hyper_connection.low_rank")
        self.copies = Buffer("residual_copies", self._hc_copies * model.hidden)

    def embed(self) -> None:
        """Starts every copy as the token's embedding."""
        self._model.embed(target=self._model.result)
        self._builder.add(ops.Add(self._model.result, self.copies, accumulate=False))

    @contextmanager
    def branch(self, layer: int, name: str) -> Iterator[Branch]:
        """Yields a branch that reads a mix of the copies, and then adds its result to each."""
        mixed, gates = self._mix(f"blk.{layer}.{name}", self.copies, inject=True)
        yield Branch(layer, mixed, norm=None, target=self._model.result, accumulate=False)
        self._builder.add(ops.Add(self._model.result, self.copies, gates=gates))

    def finish(self, name: str) -> None:
        """Adds the head, with one more mix where other models have their final norm."""
        selected = Buffer("selected", self.copies.width, outputs_only=True)
        self._builder.add(ops.GatherOutputs(self.copies, selected))
        mixed, _ = self._mix(name, selected, inject=False)
        self._model.logits(mixed)

    def add_ngram_embedding(self, layer: int) -> None:
        """Adds to the copies what the n-gram table holds for the last few tokens."""
        model = self._model
        builder = self._builder
        prefix = f"blk.{layer}.ple"
        width = self.copies.width
        table = _read_ngram_table(builder)
        rows = Buffer("ngrams", table.width)
        memory = Buffer("memory", width + model.hidden)
        normed = Buffer("normed_copies", width)
        key = builder.tensor(f"{prefix}_key", width, table.width)
        value = builder.tensor(f"{prefix}_value", model.hidden, table.width)
        norms = [model.norm(f"{prefix}_norm_{part}", hc_copies=self._hc_copies) for part in ("key", "query", "conv")]
        taps = builder.vector(f"{prefix}_conv1d", width, builder.count("ple.conv_kernel", most=MAX_TAPS))
        builder.add(
            ops.NgramEmbed(table, rows),
            ops.Linear(rows, memory, (key, value)),
            ops.PleGate(memory, self.copies, normed, *norms),
            ops.Convolve(normed, self.copies, taps, dilation=len(table.multipliers), accumulate=True),
        )

    def _mix(self, prefix: str, source: Buffer, *, inject: bool) -> tuple[Buffer, Buffer]:
        """Adds a mixer. Returns the mix, and [low rank | a gate for each copy if `inject`]."""
        model = self._model
        width = self.copies.width
        heights = {f"{prefix}_down": self._rank}
        if inject:
            heights[f"{prefix}_inject"] = self._hc_copies
        # Each has the source's rows, which in the head are only the outputs.
        normed = replace(source, name="normed_copies")
        low_rank = replace(source, name="low_rank", width=sum(heights.values()))
        gates = replace(source, name="mix_gates")
        mixed = replace(source, name="mixed", width=model.hidden)
        norm = model.norm(f"{prefix}_norm", hc_copies=self._hc_copies)
        down = model.stacked(f"{prefix}_down_inject", heights, width)
        up = self._builder.tensor(f"{prefix}_up", width, self._rank)
        self._builder.add(
            ops.Normalise(source, normed, norm, hc_copies=self._hc_copies),
            ops.Linear(normed, low_rank, down, scale=1 / self._hc_copies),
            ops.Linear(low_rank, gates, (up,), activation=ops.Activation.SILU),
            ops.HyperMix(normed, gates, mixed),
        )
        return mixed, low_rank


def _read_ngram_table(builder: Builder) -> NgramTable:
    ngram_size = builder.count("ple.ngram_size", least=2, most=8)
    n_heads = (ngram_size - 1) * builder.count("ple.heads_per_ngram")
    multipliers = _read_constants(builder, "layer_multipliers", ngram_size)
    offsets = _read_constants(builder, "head_offsets", n_heads)
    sizes = _read_constants(builder, "head_vocab_sizes", n_heads)

    name = "per_layer_token_embd"
    rows = builder.shape(name)[0]
    tensor = builder.tensor(name, rows, builder.count("embedding_length_per_layer_input"))
    if not all(size and offset + size <= rows for offset, size in zip(offsets, sizes, strict=True)):
        raise builder.damaged(f"the n-gram heads do not lie within the {rows} rows of {name}.weight")
    return NgramTable(
        tensor,
        multipliers=np.array(multipliers, np.int64),
        offsets=np.array(offsets, np.int64),
        sizes=np.array(sizes, np.int64),
        reset=builder.count("ple.eos_token_id", least=0),
    )


def _read_constants(builder: Builder, key: str, count: int) -> list[int]:
    """Reads `count` of the table's whole numbers, each of which must fit int64."""
    values = builder.integers(f"ple.{key}", min_length=count)
    if values is None or max(values) >= 1 << 63:
        raise builder.damaged(f"the n-gram table's {key} are missing or out of range")
    return values[:count]
