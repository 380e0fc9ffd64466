"""The launches of the Experts op. `offload` is None when every expert is on the card."""

from collections.abc import Iterator

from hotset.backends.cpu.experts import blob_layout
from hotset.backends.cuda import sizes
from hotset.backends.cuda.dense_ops import MATVEC_THREADS, MATVEC_WARPS, Shape, batch_for, matmul, span_for, to_halves
from hotset.backends.cuda.launch import Launch, blocks, kernel
from hotset.backends.cuda.mailbox import CARD_IDS_OFFSET, MAX_EXPERTS
from hotset.backends.cuda.offload import Offload
from hotset.backends.cuda.slots import Slots
from hotset.backends.cuda.storage import Storage
from hotset.experts.hot_set import HALF_LIFE
from hotset.plan.ops import Experts, SwiGlu

PULL_BLOCKS = 16  # with 16 KiB in flight each, enough to fill PCIe 5


def narrow_launches(op: Experts, at: Storage, shape: Shape, slots: Slots, offload: Offload | None) -> Iterator[Launch]:
    """The first launch rings the doorbell, and the last waits for the answer."""
    (gate, up, down), blob, layer = op.experts[0], blob_layout(op), op.layer
    (width, hidden), rows, top_k = gate.shape, shape.rows, op.ids.width
    inner, results, *_ = at.temporaries(op)
    mail = voided = inputs = answer = host = staged = most_pulls = patience = 0
    if offload:
        regions = (offload.mail[layer:], offload.voided, offload.inputs, offload.answer)
        mail, voided, inputs, answer = map(offload.address, regions)
        host, staged, patience = offload.source(layer), offload.staged(layer), offload.patience_ns
        most_pulls = offload.most_pulls(layer, blob.stride)
    ringing = (shape.fields.round_number, mail)

    routing = (at[op.ids], at[op.weights], at[op.source], rows, top_k, hidden, slots.jobs)
    directory = (layer * slots.experts, slots.slot_of, slots.owner, slots.owner_mirror)
    policy = (*slots.policy_arguments(layer, rows), most_pulls, staged)
    yield Launch(kernel("dispatch"), (1,), 256, (*routing, *directory, *policy, *ringing, inputs))

    jobs, batch = min(len(op.experts), rows * top_k), batch_for(rows)
    span = span_for(2 * width * top_k, (gate, up))
    variant = kernel("experts_up", GATE=gate.format.name, UP=up.format.name, WIDTH=hidden, BATCH=batch, SPAN=span)
    pull_blocks = PULL_BLOCKS if offload else 0
    grid = (pull_blocks + jobs * 2 * blocks(width, MATVEC_WARPS * span),)
    weights = (slots.address(layer), blob.stride, blob.up, blob.down, width)
    for phase in range(2 if offload else 1):
        arguments = (slots.jobs, phase, *weights, at[op.source], top_k, inner, pull_blocks, host, staged)
        yield Launch(variant, grid, MATVEC_THREADS, (*arguments, *ringing, voided, patience))

    span = span_for(hidden * top_k, (down,))
    variant = kernel("experts_down", FORMAT=down.format.name, WIDTH=width, BATCH=batch, SPAN=span)
    downs = (slots.jobs, slots.address(layer) + blob.down, blob.stride, hidden, inner, results)
    yield Launch(variant, (blocks(hidden, MATVEC_WARPS * span), jobs), MATVEC_THREADS, downs)
    yield _sum(op, at, rows, slots.jobs + CARD_IDS_OFFSET, slots.jobs, *ringing, answer, voided, patience)


def wide_opening(op: Experts, at: Storage, rows: int, offload: Offload | None) -> list[Launch]:
    """Before a layer's first batch."""
    _, _, halves, factors, _, _, order, tiles = at.temporaries(op)
    top_k, uses = op.ids.width, offload.address(offload.uses[op.layer]) if offload else 0
    grouping = (at[op.ids], rows * top_k, len(op.experts), order, tiles, sizes.tile_count(op, rows))
    return [
        to_halves(None, rows, op.source.width, at[op.source], halves, factors, 0, 0.0, 0, 0, 0),
        Launch(kernel("group_pairs"), (1,), MAX_EXPERTS, (*grouping, HALF_LIFE * top_k, uses)),
    ]


def wide_batch(op: Experts, at: Storage, rows: int, slots: Slots, batch: int) -> list[Launch]:
    """All three matrices of the experts whose placement names this batch."""
    inner, results, halves, factors, inner_halves, inner_factors, order, tiles = at.temporaries(op)
    (gate, up, down), blob, top_k = op.experts[0], blob_layout(op), op.ids.width
    (width, hidden), first, count = gate.shape, slots.address(op.layer), sizes.tile_count(op, rows)
    which = (slots.placements + 8 * op.layer * slots.experts, batch)

    def grouped(share: int) -> tuple[int | float, ...]:
        return 1.0, 0, tiles, order, share, *which, blob.stride

    return [
        matmul(gate, first, count, halves, factors, 0, inner, 2 * width, *grouped(top_k)),
        matmul(up, first + blob.up, count, halves, factors, 0, inner + 4 * width, 2 * width, *grouped(top_k)),
        to_halves(SwiGlu(), rows * top_k, width, inner, inner_halves, inner_factors, 0, 0.0, at[op.ids], *which),
        matmul(down, first + blob.down, count, inner_halves, inner_factors, 0, results, hidden, *grouped(1)),
    ]


def wide_closing(op: Experts, at: Storage, rows: int) -> Launch:
    return _sum(op, at, rows, at[op.ids], 0, 0, 0, 0, 0, 0)


def _sum(op: Experts, at: Storage, rows: int, ids: int, *waiting: int) -> Launch:
    results, hidden = at.temporaries(op)[1], op.target.width
    arguments = (results, ids, at[op.weights], op.ids.width, hidden, float(op.scale), at[op.target], *waiting)
    return Launch(kernel("experts_sum"), (blocks(hidden, 512), rows), 128, arguments)
