"""The launches of matrix products: a row or a few on integer units, and many on tensor cores."""

from collections.abc import Iterator, Sequence

from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Argument, Launch, blocks
from hotset.backends.gpu.mailbox import TILE_ROWS
from hotset.plan import ops
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.weights.tensor import Tensor

MATVEC_THREADS, MATVEC_WARPS = 256, 8
BATCHES = (1, 4, MAX_DECODE_ROWS)  # the widths that matvec kernels are compiled for

_BEFORE = {
    ops.Activation.NONE: "AS_IS",
    ops.Activation.SWIGLU: "SWIGLU",
    ops.Activation.CLAMPED_SWIGLU: "SWIGLU",
    ops.Activation.SILU: "SILU",
}


def batch_for(rows: int) -> int:
    return next((batch for batch in BATCHES if batch >= rows), MAX_DECODE_ROWS)


def span_for(height: int, matrices: Sequence[Tensor]) -> int:
    """Matrix rows a warp: more of them share the staging of the input, but too few blocks leave the GPU idle."""
    span = 4 if height >= 8192 else 2 if height >= 4096 else 1
    return span if all(matrix.format.quantised for matrix in matrices) else min(span, 2)


def preparation(op: ops.Linear | ops.Experts | None) -> dict[str, str]:
    """The macros for what is done to a product's input."""
    if op is None:
        return {"BEFORE": "AS_IS"}
    defines = {"BEFORE": "NORM" if isinstance(op, ops.Linear) and op.norm else _BEFORE[op.activation]}
    if isinstance(op, ops.Experts) and op.activation is ops.Activation.CLAMPED_SWIGLU:
        defines |= {"GLU_LIMIT": f"{op.limit:e}f", "GLU_SLOPE": f"{op.slope:e}f"}
    return defines


def to_halves(op: ops.Linear | ops.Experts | None, rows: int, *arguments: int | float) -> Launch:
    return Launch(kernel("to_halves", **preparation(op)), (rows,), 256, arguments)


def matmul(matrix: Tensor, address: int, tiles: int, *more: int | float) -> Launch:
    grid = (blocks(matrix.shape[0], 128), tiles)
    return Launch(kernel("matmul", FORMAT=matrix.format.name), grid, 256, (address, *matrix.shape, *more))


def gemm_input(op: ops.Linear | ops.Experts | None, rows: int, /, **named: Argument) -> Launch:
    """Convert a GEMM's input to f16, after the norm or activation of `op`. `named` are to_halves.cu's parameters."""
    return kernel("to_halves", **preparation(op)).launch((rows,), 256, **named)


def gemm(tensor: Tensor, n_tiles: int, /, **named: Argument) -> Launch:
    """Multiply tiles of rows by a matrix. `named` are matmul.cu's parameters, but for `height` and `width`."""
    height, width = tensor.shape
    grid = (blocks(height, 128), n_tiles)
    return kernel("matmul", FORMAT=tensor.format.name).launch(grid, 256, height=height, width=width, **named)


def project(op: ops.Linear, at: Addresses, shape: Shape) -> Iterator[Launch]:
    rows = shape.rows_of(op.source) * op.hc_copies
    if shape.sequences and not op.source.outputs_only:
        yield from _wide(op, at, rows)
    elif rows:
        yield matvec(op, at, at[op.target], rows)


def route(op: ops.Route, at: Addresses, rows: int) -> Iterator[Launch]:
    [logits] = at.temporaries(op)
    yield matvec(ops.Linear(op.source, op.source, (op.router,), norm=op.norm), at, logits, rows, float_only=True)
    norming = (at[op.source], *at.norm(op.norm), op.source.width, at[op.normed])
    choosing = (logits, op.router.shape[0], op.ids.width, op.renormalise, op.gating.value, at[op.bias])
    results = (at[op.ids], at[op.weights], at[op.shared_gate], at[op.shared_weight])
    yield Launch(kernel("choose"), (rows, 2), 256, (*norming, *choosing, *results))


def matvec(op: ops.Linear, at: Addresses, target: int, rows: int, float_only: bool = False) -> Launch:
    matrices = op.weights
    heights = [*(matrix.shape[0] for matrix in matrices), 0, 0][:3]
    three = [*matrices, matrices[0], matrices[0]][:3]
    batch = batch_for(rows)
    span = span_for(sum(heights) * blocks(rows, batch), matrices)
    formats = {f"FORMAT{index}": matrix.format.name for index, matrix in enumerate(three)}
    sizes = {"WIDTH": matrices[0].shape[1], "BATCH": batch, "SPAN": span}
    variant = kernel("project", **formats, **sizes, **preparation(op), FLOAT_ONLY=int(float_only))
    grid = (sum(blocks(height, MATVEC_WARPS * span) for height in heights), blocks(rows, batch))
    weights = (*(at[matrix] for matrix in three), *heights, *at.three(op.biases))
    inputs = (at[op.source], op.source.width // op.hc_copies, target, rows, *at.norm(op.norm))
    return Launch(variant, grid, MATVEC_THREADS, (*weights, *inputs, float(op.scale), op.accumulate, at[op.row_scales]))


def _wide(op: ops.Linear, at: Addresses, rows: int) -> Iterator[Launch]:
    halves, factors = at.temporaries(op)
    source, width = (at[op.source], op.source.width // op.hc_copies), op.weights[0].shape[1]
    yield to_halves(op, rows, *source, halves, factors, width, *at.norm(op.norm), 0, 0)
    target = at[op.target]
    for matrix, bias in zip(op.weights, at.three(op.biases), strict=False):
        output = (target, op.target.width // op.hc_copies, float(op.scale), op.accumulate, bias, at[op.row_scales])
        yield matmul(matrix, at[matrix], blocks(rows, TILE_ROWS), halves, factors, rows, *output, 0, 0, 1, 0, 0)
        target += 4 * matrix.shape[0]
