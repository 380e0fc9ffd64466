"""Hyper-connections: a residual of several streams, which each branch reads a mix of and adds to in its own measure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from hotset.models.decoder import Branch, Decoder
from hotset.models.delta_net import MOST_TAPS
from hotset.plan import ops
from hotset.plan.ngrams import NgramTable
from hotset.plan.ops import Buffer


class Streams:
    def __init__(self, model: Decoder) -> None:
        self._model, self._builder = model, model.builder
        self._count = model.builder.count("hyper_connection.count", least=2, most=16)
        self._rank = model.builder.count("hyper_connection.low_rank")
        self.buffer = Buffer("streams", self._count * model.hidden)

    def embed(self) -> None:
        self._model.embed(target=self._model.result)
        self._builder.add(ops.Add(self._model.result, self.buffer, accumulate=False))

    @contextmanager
    def branch(self, layer: int, name: str) -> Iterator[Branch]:
        mixed, gates = self._mix(f"blk.{layer}.{name}", self.buffer, inject=True)
        yield Branch(layer, mixed, None, self._model.result, accumulate=False)
        self._builder.add(ops.Add(self._model.result, self.buffer, gates=gates))

    def finish(self, name: str) -> None:
        """One more mix stands where other models have their final norm."""
        selected = Buffer("selected", self.buffer.width, outputs_only=True)
        self._builder.add(ops.GatherOutputs(self.buffer, selected))
        self._model.logits(self._mix(name, selected, inject=False)[0])

    def recall(self, layer: int) -> None:
        """Adds what the n-gram table holds for the last few tokens."""
        model, builder, prefix, wide = self._model, self._builder, f"blk.{layer}.ple", self.buffer.width
        table = self._table()
        rows, memory = Buffer("ngrams", table.width), Buffer("memory", wide + model.hidden)
        normed = Buffer("normed_streams", wide)
        key = builder.tensor(f"{prefix}_key", wide, table.width)
        value = builder.tensor(f"{prefix}_value", model.hidden, table.width)
        norms = [model.norm(f"{prefix}_norm_{part}", self._count) for part in ("key", "query", "conv")]
        taps = builder.vector(f"{prefix}_conv1d", wide, builder.count("ple.conv_kernel", most=MOST_TAPS))
        builder.add(
            ops.NgramEmbed(table, rows),
            ops.Linear(rows, memory, (key, value)),
            ops.PleGate(memory, self.buffer, normed, *norms),
            ops.Convolve(normed, self.buffer, taps, dilation=len(table.multipliers), accumulate=True),
        )

    def _mix(self, prefix: str, source: Buffer, *, inject: bool) -> tuple[Buffer, Buffer]:
        """The mix, and [low rank | a gate for each stream if `inject`]."""
        model, wide = self._model, self.buffer.width
        heights = {f"{prefix}_down": self._rank} | ({f"{prefix}_inject": self._count} if inject else {})
        widths = {"normed_streams": wide, "low_rank": sum(heights.values()), "mix_gates": wide, "mixed": model.hidden}
        normed, low, gates, mixed = (replace(source, name=name, width=width) for name, width in widths.items())
        self._builder.add(
            ops.Normalise(source, normed, model.norm(f"{prefix}_norm", self._count), hc_copies=self._count),
            ops.Linear(normed, low, model.stacked(f"{prefix}_down_inject", heights, wide), scale=1 / self._count),
            ops.Linear(
                low, gates, (self._builder.tensor(f"{prefix}_up", wide, self._rank),), activation=ops.Activation.SILU
            ),
            ops.HyperMix(normed, gates, mixed),
        )
        return mixed, low

    def _table(self) -> NgramTable:
        builder, name = self._builder, "per_layer_token_embd"
        size = builder.count("ple.ngram_size", least=2, most=8)
        heads = (size - 1) * builder.count("ple.heads_per_ngram")

        def constants(key: str, count: int) -> list[int]:
            values = builder.integers(f"ple.{key}", count)
            if values is None or max(values) >> 63:
                raise builder.damaged(f"the n-gram table's {key} are missing or out of range")
            return values[:count]

        multipliers = constants("layer_multipliers", size)
        offsets, sizes = constants("head_offsets", heads), constants("head_vocab_sizes", heads)
        rows = builder.shape(name)[0]
        tensor = builder.tensor(name, rows, builder.count("embedding_length_per_layer_input"))
        if not all(count and first + count <= rows for first, count in zip(offsets, sizes, strict=True)):
            raise builder.damaged(f"the n-gram heads do not lie within the {rows} rows of {name}.weight")
        first, second, third = (np.array(values, np.int64) for values in (multipliers, offsets, sizes))
        return NgramTable(tensor, first, second, third, builder.count("ple.eos_token_id", least=0))
