"""The launches of every op but Experts and Sample. Lookup has none: its rows are sent with the batch."""

from collections.abc import Iterator

from hotset.backends.cuda.lowering import attention as attention_ops
from hotset.backends.cuda.lowering import products
from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch, blocks
from hotset.plan import ops
from hotset.plan.ops import CacheKind, Op


def dense_launches(op: Op, at: Addresses, shape: Shape) -> Iterator[Launch]:
    match op:
        case ops.Embed():
            arguments = (at[op.table], shape.fields.tokens, at[op.target], op.target.width, float(op.scale))
            yield Launch(kernel("embed", FORMAT=op.table.format.name), (shape.rows,), 64, arguments)
        case ops.Linear():
            yield from products.project(op, at, shape)
        case ops.Route():
            yield from products.route(op, at, shape.rows)
        case ops.RopeStore():
            yield attention_ops.rope_store(op, at, shape)
        case ops.Attend():
            yield from attention_ops.attend(op, at, shape)
        case ops.SparseIndexer():
            yield from attention_ops.index(op, at, shape)
        case ops.Convolve() | ops.DeltaRule():
            yield from _recurrent(op, at, shape)
        case ops.GatherOutputs() | ops.Normalise() | ops.Add() | ops.HyperMix() | ops.PleGate() | ops.MtpConcat():
            if min((launch := _by_rows(op, at, shape)).grid):
                yield launch
        case ops.NgramEmbed() | ops.Sample():
            pass
        case _:
            raise NotImplementedError(f"The GPU has no kernel for {type(op).__name__}.")


def _recurrent(op: ops.Convolve | ops.DeltaRule, at: Addresses, shape: Shape) -> Iterator[Launch]:
    state = (shape.fields.runs, shape.rows, at[op], at.page_bytes[CacheKind.STATE])
    if isinstance(op, ops.Convolve):
        arguments = (at[op.source], at[op.target], op.source.width, at[op.weight], op.accumulate, *state)
        yield Launch(
            kernel("convolve", TAPS=op.taps, DILATION=op.dilation), (blocks(op.source.width, 64),), 64, arguments
        )
        return
    stepping = (at[op.qkv], at[op.gates], at[op.target], op.n_k_heads, at[op.ssm_a], at[op.dt_bias], *state)
    yield Launch(kernel("delta_rule", WIDTH=op.head_dim), (op.head_dim // 16, op.n_v_heads), 128, stepping)
    gating = (at[op.target], at[op.gates], op.n_v_heads, *at.norm(op.norm), op.sigmoid)
    yield Launch(kernel("delta_gate", WIDTH=op.head_dim), (shape.rows, blocks(op.n_v_heads, 4)), 128, gating)


def _by_rows(
    op: ops.GatherOutputs | ops.Normalise | ops.Add | ops.HyperMix | ops.PleGate | ops.MtpConcat,
    at: Addresses,
    shape: Shape,
) -> Launch:
    """The ops that take a row, or one stream of it, on each block."""

    def launch(name: str, target: ops.Buffer, parts: int, *arguments: int | float) -> Launch:
        return Launch(kernel(name), (shape.rows_of(target), parts), 256, arguments)

    match op:
        case ops.GatherOutputs():
            return launch(
                "select_rows", op.target, 1, at[op.source], shape.fields.outputs, at[op.target], op.target.width
            )
        case ops.Normalise():
            width = op.source.width // op.hc_copies
            return launch("normalise", op.target, op.hc_copies, at[op.source], at[op.target], width, *at.norm(op.norm))
        case ops.Add():
            streams = op.target.width // op.source.width
            gates = (at[op.gates] + 4 * (op.gates.width - streams), op.gates.width) if op.gates else (0, 0)
            adding = (at[op.source], at[op.target], op.source.width, *at.norm(op.norm), *gates, op.accumulate)
            return launch("add_streams", op.target, streams, *adding)
        case ops.HyperMix():
            width = op.target.width
            mixing = (at[op.source], at[op.gates], at[op.target], width, op.source.width // width)
            return launch("mix_streams", op.target, blocks(width, 256), *mixing)
        case ops.PleGate():
            width = op.memory.width - op.residual.width
            three = (*at.norm(op.key_norm), *at.norm(op.query_norm), *at.norm(op.out_norm))
            buffers = (at[op.memory], at[op.residual], at[op.normed])
            return launch("recall", op.residual, op.residual.width // width, *buffers, width, *three)
        case ops.MtpConcat():
            width, norms = op.embedded.width, (*at.norm(op.token_norm), *at.norm(op.hidden_norm))
            joining = (at[op.embedded], at[op.hidden], shape.fields.sources, at[op.target], width, *norms)
            return launch("join", op.target, op.hidden.width // width, *joining)
