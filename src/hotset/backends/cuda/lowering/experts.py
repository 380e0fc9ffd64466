"""The launches of the Experts op in a decode batch. The `Kernels` protocol says what each function is for."""

from collections.abc import Iterator

from hotset.backends.cuda.lowering.products import (
    MATVEC_THREADS,
    MATVEC_WARPS,
    gemv_rows,
    gemv_span,
    input_defines,
)
from hotset.backends.cuda.lowering.streaming import BESIDE_BLOCKS
from hotset.backends.cuda.sources import kernel
from hotset.backends.gpu.addresses import Addresses
from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.kernels import HostAddresses, SlotAddresses, Turn
from hotset.backends.gpu.launch import Launch, blocks
from hotset.backends.gpu.mailbox import GPU_IDS_OFFSET, MAX_GUESSES
from hotset.experts.host import blob_layout
from hotset.plan.early_routing import EarlyRoute
from hotset.plan.ops import Experts

PULL_BLOCKS = 8  # of `experts_up`. With 32 KiB in flight each, they are enough to fill PCIe 5.
# The blocks of `pull` have less in flight together, since the doorbell's own reads queue behind theirs.
BESIDE_THREADS = 256
BESIDE_PATIENCE_NS = 50_000_000


def decode_experts(
    op: Experts, addresses: Addresses, shape: Shape, slots: SlotAddresses, host: HostAddresses, turn: Turn
) -> Iterator[Launch]:
    direct = _is_direct(shape, host)
    if not direct:
        yield _dispatch(op, addresses, shape, slots, host, turn)
    yield from _gate_and_up(op, addresses, shape, slots, host, turn)
    yield _down(op, addresses, shape.rows, slots, direct=direct)
    yield experts_sum(
        op,
        addresses,
        shape.rows,
        ids=addresses[op.ids] if direct else slots.jobs + GPU_IDS_OFFSET,
        on_gpu=0,
        jobs=slots.jobs,
        step_number=shape.fields.step_number,
        mail=host.mail,
        answer=host.answer,
        apart=addresses.deterministic and bool(host.mail),
        voided=host.voided,
        patience_ns=host.patience_ns,
    )


def guess(
    early: EarlyRoute, addresses: Addresses, shape: Shape, slots: SlotAddresses, host: HostAddresses, *, queue: int
) -> Launch:
    op = early.experts
    # However wrong the guesses are, they leave a victim for every expert that the layer may then choose.
    spare_victims = max(slots.victim_count - _most_jobs(op, shape.rows), 0)
    return kernel("guess").launch(
        (1,),
        256,
        ids=addresses[early.route.ids],
        rows=shape.rows,
        top_k=op.ids.width,
        jobs=slots.jobs,
        link=slots.link,
        queue=queue,
        first_key=op.layer * len(op.experts),
        slot_of=slots.slot_of,
        counts=slots.pull_counts,
        victims=slots.victims,
        victim_count=slots.victim_count,
        cursor=slots.cursor,
        most_pulls=0 if host.staged else min(spare_victims, MAX_GUESSES),
        host=host.experts,
        slots=slots.base,
        slot_bytes=blob_layout(op).stride,
        step_number=shape.fields.step_number,
        mail=host.mail,
    )


def pull(link: int, step: int) -> Launch:
    return kernel("pull").launch((BESIDE_BLOCKS,), BESIDE_THREADS, link=link, step=step, patience_ns=BESIDE_PATIENCE_NS)


def _is_direct(shape: Shape, host: HostAddresses) -> bool:
    """Says whether there is nothing to sort: one row, whose experts are all on the GPU."""
    return shape.rows == 1 and not host.mail


def _choices(op: Experts, addresses: Addresses, slots: SlotAddresses) -> dict[str, int]:
    """Where a kernel finds its job: in what `dispatch` left, or else by the ids."""
    return {"jobs": slots.jobs, "ids": addresses[op.ids], "slot_of": slots.slot_of + 4 * op.layer * len(op.experts)}


def _dispatch(
    op: Experts, addresses: Addresses, shape: Shape, slots: SlotAddresses, host: HostAddresses, turn: Turn
) -> Launch:
    return kernel("dispatch").launch(
        (1,),
        256,
        ids=addresses[op.ids],
        weights=addresses[op.weights],
        source=addresses[op.source],
        rows=shape.rows,
        top_k=op.ids.width,
        width=op.experts[0].gate.shape[1],
        jobs=slots.jobs,
        link=slots.link,
        guess_queue=turn.guess_queue,
        ends_step=turn.ends_step,
        first_key=op.layer * len(op.experts),
        slot_of=slots.slot_of,
        owner=slots.owner,
        owner_mirror=slots.owner_mirror,
        scores=slots.scores,
        counts=slots.pull_counts,
        victims=slots.victims,
        victim_count=slots.victim_count,
        cursor=slots.cursor,
        most_pulls=host.most_pulls,
        host=host.experts,
        staging=host.staged,
        slots=slots.base,
        slot_bytes=blob_layout(op).stride,
        step_number=shape.fields.step_number,
        mail=host.mail,
        host_inputs=host.inputs,
    )


def _gate_and_up(
    op: Experts, addresses: Addresses, shape: Shape, slots: SlotAddresses, host: HostAddresses, turn: Turn
) -> Iterator[Launch]:
    """One launch for the hits and, if experts can be absent, a second for those that are pulled."""
    gate, up, _ = op.experts[0]
    gate_bias, up_bias, _ = addresses.three(op.biases)
    blob = blob_layout(op)
    width, hidden = gate.shape
    span = gemv_span(2 * width * op.ids.width, (gate, up))
    defines = _matvec_defines(op, addresses, shape.rows, hidden, span)
    variant = kernel(
        "experts_up", GATE=gate.format.name, UP=up.format.name, DIRECT=int(_is_direct(shape, host)), **defines
    )
    product_blocks = _most_jobs(op, shape.rows) * 2 * blocks(width, MATVEC_WARPS * span)
    for phase, pull_blocks in enumerate((PULL_BLOCKS, 0) if host.mail else (0,)):
        yield variant.launch(
            (pull_blocks + product_blocks,),
            MATVEC_THREADS,
            **_choices(op, addresses, slots),
            experts=len(op.experts),
            phase=phase,
            slots=slots.base,
            slot_bytes=blob.stride,
            up_offset=blob.up,
            height=width,
            gate_scales=addresses[gate.matrix_scales],
            up_scales=addresses[up.matrix_scales],
            gate_bias=gate_bias,
            up_bias=up_bias,
            source=addresses[op.source],
            top_k=op.ids.width,
            inner=addresses.temporaries(op).inner,
            pull_blocks=pull_blocks,
            link=slots.link,
            guess_queue=turn.guess_queue,
            staging=host.staged,
            step_number=shape.fields.step_number,
            mail=host.mail,
            voided=host.voided,
            patience_ns=host.patience_ns,
        )


def _down(op: Experts, addresses: Addresses, rows: int, slots: SlotAddresses, *, direct: bool) -> Launch:
    scratch = addresses.temporaries(op)
    gate, _, down = op.experts[0]
    _, _, down_bias = addresses.three(op.biases)
    blob = blob_layout(op)
    width, hidden = gate.shape
    span = gemv_span(hidden * op.ids.width, (down,))
    # If a lane has one group of each row, half as many blocks can hold all their weights in registers, and start early.
    early = direct and span == 4 and width <= 32 * 32 and not _as_pool(op, addresses)
    span *= 2 if early else 1
    defines = _matvec_defines(op, addresses, rows, width, span)
    variant = kernel(
        "experts_down", FORMAT=down.format.name, DIRECT=int(direct), EARLY=int(early), **defines, **input_defines(op)
    )
    return variant.launch(
        (blocks(hidden, MATVEC_WARPS * span), _most_jobs(op, rows)),
        MATVEC_THREADS,
        **_choices(op, addresses, slots),
        first_down=slots.base + blob.down,
        slot_bytes=blob.stride,
        height=hidden,
        scales=addresses[down.matrix_scales],
        bias=down_bias,
        inner=scratch.inner,
        results=scratch.results,
    )


def _as_pool(op: Experts, addresses: Addresses) -> bool:
    """Says whether the products must have the bits that the pool would give."""
    return addresses.deterministic and op.experts[0].integer_sums


def _matvec_defines(op: Experts, addresses: Addresses, rows: int, width: int, span: int) -> dict[str, int]:
    """The macros of experts_matvec.cuh."""
    return {"WIDTH": width, "ROWS": gemv_rows(rows), "SPAN": span, "AS_POOL": int(_as_pool(op, addresses))}


def _most_jobs(op: Experts, rows: int) -> int:
    """The most distinct experts that the rows can choose."""
    return min(len(op.experts), rows * op.ids.width)


def experts_sum(op: Experts, addresses: Addresses, rows: int, *, apart: bool = False, **named: int) -> Launch:
    """Adds up each row's weighted results. `named` are experts_sum.cu's other parameters."""
    hidden = op.target.width
    return kernel("experts_sum", APART=int(apart)).launch(
        (blocks(hidden, 512), rows),
        128,
        results=addresses.temporaries(op).results,
        weights=addresses[op.weights],
        top_k=op.ids.width,
        width=hidden,
        scale=float(op.scale),
        target=addresses[op.target],
        **named,
    )
