"""The launches of the Experts op. `offload` is None when every expert is on the GPU."""

from collections.abc import Iterator

from hotset.backends.cuda.lowering.products import (
    MATVEC_THREADS,
    MATVEC_WARPS,
    batch_for,
    matmul,
    preparation,
    span_for,
    to_halves,
)
from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu import sizes
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.launch import Launch, blocks
from hotset.backends.gpu.mailbox import GPU_IDS_OFFSET, MAX_EXPERTS
from hotset.backends.gpu.offload import Offload
from hotset.backends.gpu.slots import Slots
from hotset.experts.host import blob_layout
from hotset.plan.ops import Experts

PULL_BLOCKS = 16  # with 16 KiB in flight each, enough to fill PCIe 5
RECENT_ROWS = 32  # the last rows of a prefill batch, whose choices the hot set learns from


def decode_launches(
    op: Experts, at: Addresses, shape: Shape, slots: Slots, offload: Offload | None
) -> Iterator[Launch]:
    """The first launch rings the doorbell, and the last waits for the answer."""
    (gate, up, down), blob, layer = op.experts[0], blob_layout(op), op.layer
    (width, hidden), rows, top_k = gate.shape, shape.rows, op.ids.width
    inner, results, *_ = at.temporaries(op)
    gate_bias, up_bias, down_bias = at.three(op.biases)
    mail = voided = inputs = answer = host = staged = most_pulls = patience = 0
    if offload:
        regions = (offload.mail[layer + shape.step :], offload.voided, offload.inputs, offload.answer)
        mail, voided, inputs, answer = map(offload.address, regions)
        host, staged, patience = offload.source(layer), offload.staged(layer), offload.patience_ns
        most_pulls = offload.most_pulls(layer, blob.stride)
    ringing = (shape.fields.step_number, mail)

    routing = (at[op.ids], at[op.weights], at[op.source], rows, top_k, hidden, slots.jobs)
    directory = (layer * slots.experts, slots.slot_of, slots.owner, slots.owner_mirror)
    policy = (*slots.policy_arguments(layer), most_pulls, staged)
    yield Launch(kernel("dispatch"), (1,), 256, (*routing, *directory, *policy, *ringing, inputs))

    jobs, batch = min(len(op.experts), rows * top_k), batch_for(rows)
    span = span_for(2 * width * top_k, (gate, up))
    variant = kernel("experts_up", GATE=gate.format.name, UP=up.format.name, WIDTH=hidden, BATCH=batch, SPAN=span)
    pull_blocks = PULL_BLOCKS if offload else 0
    grid = (pull_blocks + jobs * 2 * blocks(width, MATVEC_WARPS * span),)
    weights = (slots.address(layer), blob.stride, blob.up, blob.down, width, gate_bias, up_bias)
    for phase in range(2 if offload else 1):
        arguments = (slots.jobs, phase, *weights, at[op.source], top_k, inner, pull_blocks, host, staged)
        yield Launch(variant, grid, MATVEC_THREADS, (*arguments, *ringing, voided, patience))

    span, activation = span_for(hidden * top_k, (down,)), preparation(op)
    variant = kernel("experts_down", FORMAT=down.format.name, WIDTH=width, BATCH=batch, SPAN=span, **activation)
    downs = (slots.jobs, slots.address(layer) + blob.down, blob.stride, hidden, down_bias, inner, results)
    yield Launch(variant, (blocks(hidden, MATVEC_WARPS * span), jobs), MATVEC_THREADS, downs)
    yield _sum(op, at, rows, slots.jobs + GPU_IDS_OFFSET, 0, slots.jobs, *ringing, answer, voided, patience)


def prefill_opening(op: Experts, at: Addresses, rows: int, offload: Offload | None) -> list[Launch]:
    """Before a layer's first wave."""
    _, _, halves, factors, _, _, order, tiles, _ = at.temporaries(op)
    top_k, hidden, uses = op.ids.width, op.source.width, offload.address(offload.uses[op.layer]) if offload else 0
    grouping = (at[op.ids], rows * top_k, len(op.experts), order, tiles, sizes.tile_count(op, rows))
    return [
        Launch(kernel("group_pairs"), (1,), MAX_EXPERTS, (*grouping, RECENT_ROWS * top_k, uses)),
        to_halves(None, rows, at[op.source], hidden, halves, factors, hidden, 0, 0.0, 0, 0),
    ]


def prefill_wave(op: Experts, at: Addresses, rows: int, slots: Slots, table: int) -> list[Launch]:
    """All three matrices of the experts that have a slot in `table`."""
    inner, results, halves, factors, inner_halves, inner_factors, order, tiles, _ = at.temporaries(op)
    (gate, up, down), blob, top_k = op.experts[0], blob_layout(op), op.ids.width
    (width, hidden), first, count = gate.shape, slots.address(op.layer), sizes.tile_count(op, rows)
    gate_bias, up_bias, down_bias = at.three(op.biases)

    def grouped(bias: int, share: int) -> tuple[int | float, ...]:
        return 1.0, 0, bias, 0, tiles, order, share, table, blob.stride

    activation = (inner, 2 * width, inner_halves, inner_factors, width, 0, 0.0, at[op.ids], table)
    return [
        matmul(gate, first, count, halves, factors, 0, inner, 2 * width, *grouped(gate_bias, top_k)),
        matmul(up, first + blob.up, count, halves, factors, 0, inner + 4 * width, 2 * width, *grouped(up_bias, top_k)),
        to_halves(op, rows * top_k, *activation),
        matmul(down, first + blob.down, count, inner_halves, inner_factors, 0, results, hidden, *grouped(down_bias, 1)),
    ]


def prefill_closing(op: Experts, at: Addresses, rows: int, table: int = 0) -> Launch:
    """With a `table`, the experts that it marks -1 were the pool's, and their sum is at `prefill_answer`."""
    return _sum(op, at, rows, at[op.ids], table, 0, 0, 0, prefill_answer(op, at) if table else 0, 0, 0)


def prefill_answer(op: Experts, at: Addresses) -> int:
    return at.temporaries(op)[-1]


def _sum(op: Experts, at: Addresses, rows: int, ids: int, *more: int) -> Launch:
    results, hidden = at.temporaries(op)[1], op.target.width
    arguments = (results, ids, at[op.weights], op.ids.width, hidden, float(op.scale), at[op.target], *more)
    return Launch(kernel("experts_sum"), (blocks(hidden, 512), rows), 128, arguments)
