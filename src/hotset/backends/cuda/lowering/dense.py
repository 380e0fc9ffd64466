"""The launches of every op but Experts and Sample, which need more than addresses and the batch's shape."""

from collections.abc import Iterator
from typing import assert_never

from hotset.backends.cuda.lowering import attention, compressed, depth, products, sinkhorn
from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Argument, Kernel, Launch, blocks
from hotset.plan import ops
from hotset.plan.ops import CacheKind, Op

_CONVOLVED_ROWS = 32  # by one thread block

_RowwiseOp = ops.GatherOutputs | ops.Normalise | ops.Add | ops.HyperMix | ops.PleGate | ops.MtpConcat


def dense_launches(op: Op, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    match op:
        case ops.Embed():
            yield _embed(op, addresses, shape)
        case ops.Linear():
            yield from products.linear(op, addresses, shape)
            if op.cap and (rows := shape.rows_of(op.target)):
                yield _soft_cap(op, addresses, rows)
        case ops.HeadLinear():
            yield from products.head_linear(op, addresses, shape)
        case ops.Route():
            yield from products.route(op, addresses, shape)
        case ops.RopeStore():
            yield attention.rope_store(op, addresses, shape)
        case ops.LatentStore():
            yield attention.latent_store(op, addresses, shape)
        case ops.Attend():
            yield from attention.attend(op, addresses, shape)
        case ops.SparseIndexer():
            yield from attention.sparse_indexer(op, addresses, shape)
        case ops.BlockKeyStore():
            yield from attention.block_key_store(op, addresses, shape)
        case ops.ChooseBlocks():
            yield from attention.choose_blocks(op, addresses, shape)
        case ops.SinkhornMix():
            yield from sinkhorn.mix(op, addresses, shape.rows_of(op.source))
        case ops.SinkhornAdd():
            yield sinkhorn.add(op, addresses, shape.rows)
        case ops.ClipHeads():
            yield attention.clip_heads(op, addresses, shape)
        case ops.DepthMix():
            yield depth.depth_mix(op, addresses, shape)
        case ops.Blend():
            yield depth.blend(op, addresses, shape)
        case ops.Compress():
            yield from compressed.compress(op, addresses, shape)
        case ops.Rotate():
            yield compressed.rotate(op, addresses, shape)
        case ops.AttendCompressed():
            yield from compressed.attend(op, addresses, shape)
        case ops.Convolve():
            yield _convolve(op, addresses, shape)
        case ops.DeltaRule():
            yield from _delta_rule(op, addresses, shape)
        case ops.GatherOutputs() | ops.Normalise() | ops.Add() | ops.HyperMix() | ops.PleGate() | ops.MtpConcat():
            launch = _rowwise(op, addresses, shape)
            if min(launch.grid):  # a batch may have no outputs
                yield launch
        case ops.NgramEmbed() | ops.Sample():
            pass  # the former's rows are sent with the batch, and the latter is launched at the end of the pass
        case ops.Experts():
            raise ValueError("Experts is not a dense op.")
        case _:
            assert_never(op)


def _embed(op: ops.Embed, addresses: Addresses, shape: Shape) -> Launch:
    return kernel("embed", FORMAT=op.table.format.name).launch(
        (shape.rows,),
        64,
        table=addresses[op.table],
        tokens=shape.fields.tokens,
        target=addresses[op.target],
        width=op.target.width,
        scale=float(op.scale * op.table.scale),
    )


def _soft_cap(op: ops.Linear, addresses: Addresses, rows: int) -> Launch:
    width = op.target.width
    grid = (blocks(width, 256), rows)
    return kernel("soft_cap").launch(grid, 256, target=addresses[op.target], width=width, cap=float(op.cap))


def _convolve(op: ops.Convolve, addresses: Addresses, shape: Shape) -> Launch:
    width = op.target.width
    variant = kernel("convolve", TAPS=op.taps, DILATION=op.dilation, ACTIVATED=int(op.silu), TAP_HEADS=op.tap_heads)
    return variant.launch(
        (blocks(width, 64), blocks(shape.rows, _CONVOLVED_ROWS)),
        64,
        source=addresses[op.source],
        target=addresses[op.target],
        width=width,
        weight=addresses[op.weight],
        scale=float(op.scale),
        accumulate=op.accumulate,
        **_state_arguments(op, addresses, shape),
    )


def _delta_rule(op: ops.DeltaRule, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    strengths = op.strengths or op.gates
    decays = op.decays or op.gates
    after_b = 0 if op.strengths else op.n_decays  # values, in its buffer
    if op.decays:
        yield kernel("delta_decay").launch(
            (shape.rows, blocks(decays.width, 256)),
            256,
            decays=addresses[decays],
            width=decays.width,
            head_dim=op.head_dim,
            ssm_a=addresses[op.ssm_a],
            dt_bias=addresses[op.dt_bias],
            lower_bound=float(op.lower_bound),
        )
    variant, block_columns = _delta_variant(op, tiled=bool(shape.sequences))
    yield variant.launch(
        (op.head_dim // block_columns, op.n_v_heads),
        128,
        qkv=addresses[op.qkv],
        b=addresses[strengths] + 4 * (strengths.width - after_b - op.n_v_heads),
        b_stride=strengths.width,
        a=addresses[decays] + 4 * (decays.width - op.n_decays),
        a_stride=decays.width,
        logged=op.logged,
        target=addresses[op.target],
        n_k_heads=op.n_k_heads,
        grouped=op.grouped,
        ssm_a=addresses[op.ssm_a],
        dt_bias=addresses[op.dt_bias],
        **_state_arguments(op, addresses, shape),
    )
    yield kernel("delta_gate", HEAD_DIM=op.head_dim).launch(
        (shape.rows, blocks(op.n_v_heads, 4)),
        128,
        target=addresses[op.target],
        gates=addresses[op.gates],
        gates_width=op.gates.width,
        n_v_heads=op.n_v_heads,
        by_sigmoid=op.sigmoid,
        **addresses.norm(op.norm),
    )


def _delta_variant(op: ops.DeltaRule, *, tiled: bool) -> tuple[Kernel, int]:
    """The kernel of the recurrence, and how many of a state's columns a thread block takes."""
    by_channel = int(op.decays is not None)
    if not tiled:
        return kernel("delta_rule", HEAD_DIM=op.head_dim, BY_CHANNEL=by_channel), 16
    columns = 2 if op.head_dim <= 128 else 1  # for each lane, as its registers allow
    row_floats = (2 + by_channel) * op.head_dim + 4 + 16 * columns  # its vectors, scalars and v, in a tile of 16 rows
    shared = 16 * 4 * row_floats
    defines = {"HEAD_DIM": op.head_dim, "BY_CHANNEL": by_channel, "COLUMNS": columns, "SHARED_BYTES": shared}
    return kernel("delta_rule_tiled", **defines), 16 * columns


def _state_arguments(op: ops.Convolve | ops.DeltaRule, addresses: Addresses, shape: Shape) -> dict[str, Argument]:
    """What a kernel needs to find each run's state pages."""
    return {
        "runs": shape.fields.runs,
        "rows": shape.rows,
        "cache": addresses[op],
        "page_bytes": addresses.page_bytes[CacheKind.STATE],
    }


def _rowwise(op: _RowwiseOp, addresses: Addresses, shape: Shape) -> Launch:
    """The launch of an op whose thread blocks each take a row, or one part of it."""
    match op:
        case ops.GatherOutputs():
            return kernel("gather_outputs").launch(
                (shape.rows_of(op.target), 1),
                256,
                source=addresses[op.source],
                outputs=shape.fields.outputs,
                target=addresses[op.target],
                width=op.target.width,
            )
        case ops.Normalise():
            return kernel("normalise").launch(
                (shape.rows_of(op.target), op.hc_copies),
                256,
                source=addresses[op.source] + 4 * op.first_column,
                target=addresses[op.target] + 4 * op.first_column,
                row_width=op.source.width,
                width=op.norm.weight.shape[0] // op.hc_copies,
                **addresses.norm(op.norm),
            )
        case ops.Add():
            hc_copies = op.target.width // op.source.width
            return kernel("add").launch(
                (shape.rows_of(op.target), hc_copies),
                256,
                source=addresses[op.source],
                target=addresses[op.target],
                width=op.source.width,
                gates=addresses[op.gates] + 4 * (op.gates.width - hc_copies) if op.gates else 0,
                gates_width=op.gates.width if op.gates else 0,
                accumulate=op.accumulate,
                scale=addresses[op.scale],
                **addresses.norm(op.norm),
            )
        case ops.HyperMix():
            width = op.target.width
            return kernel("hyper_mix").launch(
                (shape.rows_of(op.target), blocks(width, 256)),
                256,
                source=addresses[op.source],
                gates=addresses[op.gates],
                target=addresses[op.target],
                width=width,
                hc_copies=op.source.width // width,
            )
        case ops.PleGate():
            width = op.memory.width - op.residual.width
            return kernel("ple_gate").launch(
                (shape.rows_of(op.residual), op.residual.width // width),
                256,
                memory=addresses[op.memory],
                residual=addresses[op.residual],
                normed=addresses[op.normed],
                width=width,
                **addresses.norm(op.key_norm, prefix="key_"),
                **addresses.norm(op.query_norm, prefix="query_"),
                **addresses.norm(op.out_norm, prefix="out_"),
            )
        case ops.MtpConcat():
            width = op.embedded.width
            return kernel("mtp_concat").launch(
                (shape.rows_of(op.target), op.hidden.width // width),
                256,
                embedded=addresses[op.embedded],
                hidden=addresses[op.hidden],
                sources=shape.fields.sources,
                target=addresses[op.target],
                width=width,
                **addresses.norm(op.token_norm, prefix="token_"),
                **addresses.norm(op.hidden_norm, prefix="hidden_"),
            )
        case _:
            assert_never(op)
