"""The launches of the Experts op in a prefill batch. The `Kernels` protocol says what each function is for."""

from functools import partial
from typing import Any

from hotset.backends.cuda.lowering.experts import experts_sum
from hotset.backends.cuda.lowering.products import Matrix, for_tiles, gemm, gemm_input
from hotset.backends.cuda.lowering.reuse import reused
from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu import sizes
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.kernels import RECENT_ROWS, PoolAddresses
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.mailbox import MAX_EXPERTS
from hotset.experts.host import blob_layout
from hotset.plan.ops import Experts

_FEW_PAIRS = 16  # for an expert, on average


def prefill_opening(op: Experts, addresses: Addresses, rows: int, *, uses: int = 0) -> list[Launch]:
    grouping, conversion = _one_row_opening(op, addresses, uses)
    return [
        grouping.resized((1,), pairs=rows * op.ids.width, tile_count=sizes.tile_count(op, rows)),
        conversion.resized((rows,)),
    ]


def prefill_wave(op: Experts, addresses: Addresses, rows: int, *, base: int, table: int) -> list[Launch]:
    pairs = rows * op.ids.width
    few = pairs <= _FEW_PAIRS * len(op.experts)
    *gate_and_up, activation, down = _one_tile_wave(op, addresses, base, table, few=few)
    n_tiles = sizes.tile_count(op, rows)
    launches = [for_tiles(product, n_tiles) for product in gate_and_up]
    return [*launches, activation.resized((pairs,)), for_tiles(down, n_tiles)]


def prefill_closing(op: Experts, addresses: Addresses, rows: int) -> Launch:
    closing = _one_row_closing(op, addresses)
    return closing.resized((closing.grid[0], rows))


@reused
def prefill_pool(op: Experts, addresses: Addresses, pool: PoolAddresses) -> tuple[Launch, Launch]:
    scratch = addresses.temporaries(op)
    move = partial(
        kernel("pool_pairs").launch,
        (1,),
        256,
        ranks=pool.ranks,
        order=scratch.order,
        top_k=op.ids.width,
        width=op.source.width,
        host_inputs=pool.inputs,
        host_results=pool.results,
    )
    return move(source=addresses[op.source], results=0), move(source=0, results=scratch.results)


def fetch_table(source: int, target: int, n_experts: int) -> Launch:
    return kernel("fetch_table").launch((1,), MAX_EXPERTS, host_table=source, table=target, experts=n_experts)


@reused
def _one_row_opening(op: Experts, addresses: Addresses, uses: int) -> tuple[Launch, Launch]:
    scratch = addresses.temporaries(op)
    top_k = op.ids.width
    grouping = kernel("group_pairs").launch(
        (1,),
        MAX_EXPERTS,
        ids=addresses[op.ids],
        pairs=top_k,
        experts=len(op.experts),
        order=scratch.order,
        tiles=scratch.tiles,
        tile_count=sizes.tile_count(op, 1),
        recent_pairs=RECENT_ROWS * top_k,
        uses=uses,
    )
    conversion = gemm_input(
        None,
        1,
        source=addresses[op.source],
        source_width=op.source.width,
        halves=scratch.halves,
        factors=scratch.factors,
        width=op.source.width,
        norm=0,
        eps=0.0,
        ids=0,
        slot_of=0,
    )
    return grouping, conversion


@reused
def _one_tile_wave(op: Experts, addresses: Addresses, base: int, table: int, *, few: bool) -> tuple[Launch, ...]:
    scratch = addresses.temporaries(op)
    gate, up, down = op.experts[0]
    gate_bias, up_bias, down_bias = addresses.three(op.biases)
    blob = blob_layout(op)
    width, hidden = gate.shape
    top_k = op.ids.width

    grouped: dict[str, Any] = {
        "tiles": scratch.tiles,
        "order": scratch.order,
        "slot_of": table,
        "slot_bytes": blob.stride,
        "rows": 0,
        "scale": 1.0,
        "accumulate": 0,
        "row_scales": 0,
    }
    # Gate and up read a row for every top_k pairs, and write side by side. Down reads a row for each pair.
    first = grouped | {"halves": scratch.halves, "factors": scratch.factors, "share": top_k, "stride": 2 * width}
    second = grouped | {"halves": scratch.inner_halves, "factors": scratch.inner_factors, "share": 1, "stride": hidden}
    activation = gemm_input(
        op,
        1,
        source=scratch.inner,
        source_width=2 * width,
        halves=scratch.inner_halves,
        factors=scratch.inner_factors,
        width=width,
        norm=0,
        eps=0.0,
        ids=addresses[op.ids],
        slot_of=table,
    )
    gate_and_up = [Matrix(gate, base, gate_bias), Matrix(up, base + blob.up, up_bias)]
    return (
        *gemm(gate_and_up, addresses, few=few, target=scratch.inner, **first),
        activation,
        *gemm([Matrix(down, base + blob.down, down_bias)], addresses, few=few, target=scratch.results, **second),
    )


@reused
def _one_row_closing(op: Experts, addresses: Addresses) -> Launch:
    return experts_sum(
        op,
        addresses,
        1,
        ids=addresses[op.ids],
        on_gpu=0,
        answer=0,
        jobs=0,
        step_number=0,
        mail=0,
        voided=0,
        patience_ns=0,
    )
