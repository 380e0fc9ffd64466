"""The launches of matrix products: a GEMV on integer units for a few rows, and a GEMM on tensor cores for many."""

from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from hotset.backends.cuda.lowering.reuse import reused
from hotset.backends.cuda.lowering.streaming import streaming
from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Argument, Launch, blocks
from hotset.backends.gpu.mailbox import TILE_ROWS
from hotset.plan import ops
from hotset.plan.limits import MAX_DECODE_ROWS
from hotset.weights.tensor import Tensor

MATVEC_THREADS = 256
MATVEC_WARPS = MATVEC_THREADS // 32
_FEW_ROWS = 256  # of a dense GEMM
_MOST_HELD = 8  # float4s in the registers of a thread of to_halves
_GEMV_ROWS = (1, 4, MAX_DECODE_ROWS)  # the counts of input rows that GEMV kernels are compiled for


def gemv_rows(rows: int) -> int:
    """How many input rows a GEMV's thread block takes."""
    return next((count for count in _GEMV_ROWS if count >= rows), MAX_DECODE_ROWS)


def gemv_span(height: int, matrices: Sequence[Tensor]) -> int:
    """How many matrix rows a GEMV's warp takes. More share the staging of the input, but few blocks idle the GPU."""
    span = 4 if height >= 8192 else 2 if height >= 4096 else 1
    return span if all(matrix.format.quantised for matrix in matrices) else min(span, 2)


def _dense_defines(matrices: Sequence[Tensor], rows: int) -> dict[str, int]:
    """The macros of dense_matvec.cuh, for matrices that share so many rows of input."""
    width = matrices[0].shape[1]
    block_rows = gemv_rows(rows)
    height = sum(matrix.shape[0] for matrix in matrices) * blocks(rows, block_rows)
    if all(matrix.format.quantised for matrix in matrices):
        float_span = 1
    elif width < 4 * MATVEC_THREADS:
        float_span = 4 if height >= 8192 else 1
    elif block_rows == 1:
        float_span = 4 if height >= 1024 else 2
    else:  # each thread block loads every row of input
        float_span = 8 if height >= 2048 else 4 if height >= 256 else 2
    span = gemv_span(height, [matrix for matrix in matrices if matrix.format.quantised])
    return {"WIDTH": width, "ROWS": block_rows, "SPAN": span, "FLOAT_SPAN": float_span}


def _block_height(matrix: Tensor, defines: dict[str, int]) -> int:
    """How many of a matrix's rows a thread block of dense_matvec.cuh takes."""
    if matrix.format.quantised:
        return MATVEC_WARPS * defines["SPAN"]
    teams = 1 if defines["WIDTH"] >= 4 * MATVEC_THREADS else MATVEC_THREADS // 16
    return teams * defines["FLOAT_SPAN"]


def input_defines(op: ops.Linear | ops.Experts | None) -> dict[str, str | int]:
    """The macros of input.cuh: the RMSNorm or activation that a product of this op applies to its input."""
    limit = op.limit if op else 0.0
    slope = op.slope if isinstance(op, ops.Experts) else 0.0
    return {
        "NORMED": int(isinstance(op, ops.Linear) and op.norm is not None),
        "ACTIVATION": (op.activation if op else ops.Activation.NONE).name,
        "GLU_LIMIT": f"{limit:.8e}f",
        "GLU_SLOPE": f"{slope:.8e}f",
    }


def gemm_input(op: ops.Linear | ops.Experts | None, rows: int, /, **named: Argument) -> Launch:
    """Convert a GEMM's input to f16, after the norm or activation of `op`. `named` are to_halves.cu's parameters."""
    held = min(blocks(int(named["width"]), 4 * 256), _MOST_HELD)
    return kernel("to_halves", HELD=held, **input_defines(op)).launch((rows,), 256, **named)


class Matrix(NamedTuple):
    tensor: Tensor
    address: int
    bias: int  # its address, or 0


def gemm(
    matrices: Sequence[Matrix],
    addresses: Addresses,
    /,
    *,
    few: bool,
    target: int,
    heads: int = 1,
    **named: Argument,
) -> Iterator[Launch]:
    """Multiply a tile of rows by up to three matrices, whose results go side by side. `named` are matmul.cu's.

    If there are `few` rows for a matrix, thread blocks are smaller. The bits are the same.
    """
    span = 1 if few else 2

    def format_and_scale(matrix: Matrix) -> tuple[str, int]:
        tensor = matrix.tensor
        return tensor.format.name, addresses[tensor.matrix_scales] + 4 * tensor.matrix_index * bool(
            tensor.matrix_scales
        )

    for (name, scale), neighbours in groupby(matrices, format_and_scale):
        alike = [(matrix.address, matrix.tensor.shape[0], matrix.bias) for matrix in neighbours]
        for index, (address, height, bias) in enumerate(alike + [(0, 0, 0)] * (3 - len(alike))):
            named |= {f"matrix{index}": address, f"height{index}": height, f"bias{index}": bias}
        grid = (sum(blocks(height, 64 * span) for _, height, _ in alike), 2 // span, heads)
        variant = kernel("matmul", FORMAT=name, SPAN=span)
        yield variant.launch(grid, 128, width=matrices[0].tensor.shape[1], matrix_scale=scale, target=target, **named)
        target += 4 * sum(height for _, height, _ in alike)


def for_tiles(product: Launch, n_tiles: int, /, **counts: int) -> Launch:
    """Widens a launch of `gemm` to so many tiles."""
    columns, per_tile, heads = product.grid
    return product.resized((columns, n_tiles * per_tile, heads), **counts)


def linear(op: ops.Linear, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    rows = shape.rows_of(op.source) * op.hc_copies
    if shape.sequences and not op.source.outputs_only:
        yield from _linear_gemm(op, addresses, rows)
    elif rows:
        yield _linear_gemv(op, addresses, rows, target=addresses[op.target])


def head_linear(op: ops.HeadLinear, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    if shape.sequences:
        yield from _head_gemm(op, addresses, shape.rows)
        return
    defines = _dense_defines([op.weight], shape.rows)
    yield kernel("head_linear", FORMAT=op.weight.format.name, **defines).launch(
        (blocks(op.height, _block_height(op.weight, defines)), op.n_heads, blocks(shape.rows, defines["ROWS"])),
        MATVEC_THREADS,
        matrices=addresses[op.weight],
        height=op.height,
        source=addresses[op.source],
        source_stride=op.source.width // op.n_heads,
        target=addresses[op.target],
        target_stride=op.target.width // op.n_heads,
        rows=shape.rows,
    )


def route(op: ops.Route, addresses: Addresses, shape: Shape) -> Iterator[Launch]:
    rows = shape.rows
    logits = addresses.temporaries(op).logits
    if shape.sequences and op.router.format.name == "F32":
        yield _router_gemm(op, addresses, rows)
    else:
        router = ops.Linear(op.source, op.source, (op.router,), norm=op.norm)
        yield _linear_gemv(router, addresses, rows, target=logits, float_only=True)
    yield kernel("route").launch(
        (rows, 2),
        256,
        source=addresses[op.source],
        width=op.source.width,
        normed=addresses[op.normed],
        logits=logits,
        experts=op.router.shape[0],
        top_k=op.ids.width,
        groups=op.groups,
        groups_used=op.groups_used,
        renormalise=op.renormalise,
        gating=op.gating.value,
        bias=addresses[op.bias],
        table=addresses[op.table],
        tokens=shape.fields.tokens,
        ids=addresses[op.ids],
        weights=addresses[op.weights],
        shared_gate=addresses[op.shared_gate],
        shared_weight=addresses[op.shared_weight],
        **addresses.norm(op.norm),
    )


def _router_gemm(op: ops.Route, addresses: Addresses, rows: int) -> Launch:
    experts, width = op.router.shape
    tile = 16 if rows <= _FEW_ROWS else 32  # the bits are the same
    return kernel("router_tiled", TILE=tile).launch(
        (blocks(experts, tile), blocks(rows, tile)),
        256,
        source=addresses[op.source],
        width=width,
        rows=rows,
        router=addresses[op.router],
        experts=experts,
        scale=op.router.scale,
        logits=addresses.temporaries(op).logits,
        **addresses.norm(op.norm),
    )


def _linear_gemv(op: ops.Linear, addresses: Addresses, rows: int, *, target: int, float_only: bool = False) -> Launch:
    """All the op's matrices in one launch. The kernel takes three: one that is absent is the first, with no height."""
    absent = 3 - len(op.weights)
    matrices = op.weights + op.weights[:1] * absent
    heights = [matrix.shape[0] for matrix in op.weights] + [0] * absent
    biases = addresses.three(op.biases)
    defines = _dense_defines(op.weights, rows)
    counts = [blocks(height, _block_height(matrix, defines)) for matrix, height in zip(matrices, heights, strict=True)]
    streamed = streaming(op.weights, addresses) if rows == 1 and not float_only else None
    if streamed:
        counts = [shared or count for shared, count in zip_longest(streamed.blocks, counts)]
        defines["SPAN"] = 1  # unused, and so no reason for another variant
    warps = streamed.warps if streamed else MATVEC_WARPS
    variant = kernel(
        "linear",
        FORMAT0=matrices[0].format.name,
        FORMAT1=matrices[1].format.name,
        FORMAT2=matrices[2].format.name,
        FLOAT_ONLY=int(float_only),
        WARPS=warps,
        STAGES=streamed.stages if streamed else 0,
        SHARED_BYTES=streamed.ring_bytes if streamed else 0,
        **defines,
        **input_defines(op),
    )
    return variant.launch(
        (sum(counts), blocks(rows, defines["ROWS"])),
        32 * warps,
        blocks0=counts[0],
        blocks1=counts[1],
        matrix0=addresses[matrices[0]],
        matrix1=addresses[matrices[1]],
        matrix2=addresses[matrices[2]],
        height0=heights[0],
        height1=heights[1],
        height2=heights[2],
        scale0=matrices[0].scale,
        scale1=matrices[1].scale,
        scale2=matrices[2].scale,
        bias0=biases[0],
        bias1=biases[1],
        bias2=biases[2],
        source=addresses[op.source] + 4 * op.first_column,
        source_width=op.source.width // op.hc_copies,
        target=target,
        rows=rows,
        scale=float(op.scale),
        accumulate=op.accumulate,
        row_scales=addresses[op.row_scales],
        **addresses.norm(op.norm),
    )


def _linear_gemm(op: ops.Linear, addresses: Addresses, rows: int) -> list[Launch]:
    conversion, *products = _one_row_gemm(op, addresses, few=rows <= _FEW_ROWS)
    n_tiles = blocks(rows, TILE_ROWS)
    return [conversion.resized((rows,)), *[for_tiles(product, n_tiles, rows=rows) for product in products]]


@reused
def _one_row_gemm(op: ops.Linear, addresses: Addresses, *, few: bool) -> tuple[Launch, ...]:
    temporaries = addresses.temporaries(op)
    conversion = gemm_input(
        op,
        1,
        source=addresses[op.source] + 4 * op.first_column,
        source_width=op.source.width // op.hc_copies,
        halves=temporaries.halves,
        factors=temporaries.factors,
        width=op.weights[0].shape[1],
        ids=0,
        slot_of=0,
        **addresses.norm(op.norm),
    )
    biases = addresses.three(op.biases)
    products = gemm(
        [Matrix(weight, addresses[weight], bias) for weight, bias in zip(op.weights, biases, strict=False)],
        addresses,
        few=few,
        halves=temporaries.halves,
        factors=temporaries.factors,
        rows=1,
        target=addresses[op.target],
        stride=op.target.width // op.hc_copies,
        scale=float(op.scale),
        accumulate=op.accumulate,
        row_scales=addresses[op.row_scales],
        tiles=0,  # this and the rest are for experts
        order=0,
        share=1,
        slot_of=0,
        slot_bytes=0,
    )
    return conversion, *products


def _head_gemm(op: ops.HeadLinear, addresses: Addresses, rows: int) -> Iterator[Launch]:
    temporaries = addresses.temporaries(op)
    first = op.weight.rows(0, op.height)
    yield gemm_input(
        None,
        rows * op.n_heads,
        source=addresses[op.source],
        source_width=op.source.width // op.n_heads,
        halves=temporaries.halves,
        factors=temporaries.factors,
        width=first.shape[1],
        ids=0,
        slot_of=0,
        **addresses.norm(None),
    )
    [product] = gemm(
        [Matrix(first, addresses[op.weight], bias=0)],
        addresses,
        few=False,
        heads=op.n_heads,
        slot_bytes=first.nbytes,
        halves=temporaries.halves,
        factors=temporaries.factors,
        rows=rows,
        target=addresses[op.target],
        stride=op.target.width // op.n_heads,
        scale=1.0,
        accumulate=False,
        row_scales=0,
        tiles=0,
        order=0,
        share=1,
        slot_of=0,
    )
    yield for_tiles(product, blocks(rows, TILE_ROWS))
