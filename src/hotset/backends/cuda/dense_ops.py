"""The launches of every op but Experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hotset.backends.cuda.inputs import Fields
from hotset.backends.cuda.launch import Launch, blocks, kernel
from hotset.backends.cuda.mailbox import MAX_NARROW, TILE_ROWS
from hotset.backends.cuda.sizes import MAX_SPLITS, SPLIT_ROWS
from hotset.backends.cuda.storage import Storage
from hotset.plan import ops
from hotset.plan.ops import Buffer, Norm, Op, SwiGlu
from hotset.weights.tensor import Tensor

MATVEC_THREADS, MATVEC_WARPS = 256, 8
BATCHES = (1, 4, MAX_NARROW)  # the widths that matvec kernels are compiled for


@dataclass(frozen=True)
class Shape:
    """All that the launches depend on."""

    rows: int
    outputs: int
    fields: Fields
    runs: tuple[range, ...] | None = None  # each sequence's rows in a wide window; None in a narrow one


def batch_for(rows: int) -> int:
    return next((batch for batch in BATCHES if batch >= rows), MAX_NARROW)


def span_for(height: int, matrices: Sequence[Tensor]) -> int:
    """Matrix rows a warp: more of them share the staging of the input, but too few blocks leave the card idle."""
    span = 4 if height >= 8192 else 2 if height >= 4096 else 1
    return span if all(matrix.format.quantised for matrix in matrices) else min(span, 2)


def to_halves(
    before: object, rows: int, width: int, source: int, halves: int, factors: int, *more: int | float
) -> Launch:
    return Launch(kernel("to_halves", BEFORE=_before(before)), (rows,), 256, (source, halves, factors, width, *more))


def matmul(matrix: Tensor, address: int, tiles: int, *more: int | float) -> Launch:
    grid = (blocks(matrix.shape[0], 128), tiles)
    return Launch(kernel("matmul", FORMAT=matrix.format.name), grid, 256, (address, *matrix.shape, *more))


def dense_launches(op: Op, at: Storage, shape: Shape) -> Iterator[Launch]:
    fields = shape.fields
    match op:
        case ops.Embed():
            arguments = (at[op.table], fields.tokens, at[op.target], op.target.width, float(op.scale))
            yield Launch(kernel("embed", FORMAT=op.table.format.name), (shape.rows,), 64, arguments)
        case ops.Project() if shape.runs and not op.source.outputs_only:
            yield from _wide_project(op, at, shape.rows)
        case ops.Project():
            if rows := shape.outputs if op.source.outputs_only else shape.rows:
                yield _matvec(op.weights, op.before, op.source, at[op.target], rows, at, op.scale, op.accumulate)
        case ops.RopeStore():
            yield _rope_store(op, at, shape)
        case ops.Attend():
            for first, run_rows, runs in _attention_groups(shape):
                yield from _attend(op, at, fields, first, run_rows, runs)
        case ops.Route():
            yield from _route(op, at, shape.rows)
        case ops.Select() if shape.outputs:
            yield Launch(
                kernel("select_rows"),
                (shape.outputs,),
                256,
                (at[op.source], fields.outputs, at[op.target], op.target.width),
            )


def sample_launch(op: ops.Sample, at: Storage, shape: Shape, host_tokens: int) -> Launch:
    arguments = (at[op.logits], op.logits.width, shape.fields.draws, shape.fields.extras, *at.temporaries(op))
    return Launch(kernel("sample"), (shape.outputs,), 1024, (*arguments, at[op.tokens], host_tokens))


def _before(before: object) -> str:
    return "NORM" if isinstance(before, Norm) else "SWIGLU" if isinstance(before, SwiGlu) else "AS_IS"


def _matvec(
    matrices: Sequence[Tensor],
    before: object,
    source: Buffer,
    target: int,
    rows: int,
    at: Storage,
    scale: float = 1.0,
    accumulate: bool = False,
    float_only: bool = False,
) -> Launch:
    heights = [*(matrix.shape[0] for matrix in matrices), 0, 0][:3]
    three = [*matrices, matrices[0], matrices[0]][:3]
    batch, span = batch_for(rows), span_for(sum(heights), matrices)
    formats = {f"FORMAT{index}": matrix.format.name for index, matrix in enumerate(three)}
    variant = kernel(
        "project",
        **formats,
        WIDTH=matrices[0].shape[1],
        BATCH=batch,
        SPAN=span,
        BEFORE=_before(before),
        FLOAT_ONLY=int(float_only),
    )
    grid = (sum(blocks(height, MATVEC_WARPS * span) for height in heights), blocks(rows, batch))
    weights = (*(at[matrix] for matrix in three), *heights)
    return Launch(
        variant, grid, MATVEC_THREADS, (*weights, at[source], target, rows, *at.norm(before), float(scale), accumulate)
    )


def _wide_project(op: ops.Project, at: Storage, rows: int) -> Iterator[Launch]:
    halves, factors = at.temporaries(op)
    yield to_halves(
        op.before, rows, op.weights[0].shape[1], at[op.source], halves, factors, *at.norm(op.before), 0, 0, 0
    )
    target = at[op.target]
    for matrix in op.weights:
        output = (target, op.target.width, float(op.scale), op.accumulate)
        yield matmul(matrix, at[matrix], blocks(rows, TILE_ROWS), halves, factors, rows, *output, 0, 0, 1, 0, 0, 0)
        target += 4 * matrix.shape[0]


def _rope_store(op: ops.RopeStore, at: Storage, shape: Shape) -> Launch:
    heads, rope, fields = op.heads, op.rope, shape.fields
    paging = (fields.positions, fields.first_page, fields.pages, at[heads], at.page_bytes)
    rotation = (at[rope], len(rope.frequencies), rope.adjacent, float(rope.magnitude))
    arguments = (
        at[op.qkv],
        heads.queries,
        heads.kv,
        *paging,
        *rotation,
        *at.norm(op.query_norm),
        *at.norm(op.key_norm),
    )
    grid = (blocks(heads.queries + 2 * heads.kv, 4), shape.rows)
    return Launch(kernel("rope_store", HEAD=heads.width), grid, 128, arguments)


def _attention_groups(shape: Shape) -> list[tuple[int, int, int]]:
    """First row, rows a run, and runs. In a narrow window each row is a run, so that none depends on its neighbours."""
    return [(run.start, len(run), 1) for run in shape.runs] if shape.runs else [(0, 1, shape.rows)]


def _attend(op: ops.Attend, at: Storage, fields: Fields, first: int, run_rows: int, runs: int) -> Iterator[Launch]:
    heads, [partials] = op.heads, at.temporaries(op)
    splits = max(1, min(MAX_SPLITS, SPLIT_ROWS // run_rows))
    tiles = blocks(run_rows * heads.queries // heads.kv, 16)
    warps = min(tiles, 4)
    qkv, target = (at[buffer] + 4 * first * buffer.width for buffer in (op.qkv, op.target))
    positions = fields.positions + 4 * first
    paging = (positions, fields.first_page + 4 * first, fields.pages, at[heads], at.page_bytes)
    arguments = (qkv, target, partials, heads.queries, heads.kv, *paging, float(op.scale), run_rows, splits)
    yield Launch(
        kernel("attend", HEAD=heads.width), (blocks(tiles, warps), splits * heads.kv, runs), 32 * warps, arguments
    )
    if splits > 1:
        grid = (heads.queries, run_rows * runs)
        yield Launch(kernel("merge_splits", HEAD=heads.width), grid, 256, (partials, target, positions, splits))


def _route(op: ops.Route, at: Storage, rows: int) -> Iterator[Launch]:
    [scores] = at.temporaries(op)
    yield _matvec([op.router], op.norm, op.source, scores, rows, at, float_only=True)
    norming = (at[op.source], *at.norm(op.norm), op.source.width, at[op.normed])
    choosing = (scores, op.router.shape[0], op.ids.width, op.renormalise, at[op.ids], at[op.weights])
    yield Launch(kernel("choose"), (rows,), 256, (*norming, *choosing))
