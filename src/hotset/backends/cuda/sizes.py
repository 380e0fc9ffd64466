"""How many bytes each thing takes on the card. The memory plan and the allocations both come from here."""

from collections.abc import Iterable
from itertools import accumulate

from hotset.backends.base import MAX_EDITS, Capacity
from hotset.backends.cuda.launch import blocks
from hotset.backends.cuda.mailbox import MAX_NARROW, TILE_ROWS
from hotset.plan import ops
from hotset.plan.ops import Buffer, Op, Plan
from hotset.plan.window import DRAW, EDIT
from hotset.weights.tensor import Tensor

MAX_SPLITS = 64  # of one row's attention
SPLIT_ROWS = MAX_NARROW * MAX_SPLITS  # rows times splits that the partial results have room for


def padded(size: int) -> int:
    """Aligned for any load, and with room for a kernel to read a word past the end."""
    return blocks(size + 16, 256) * 256


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where each piece starts when they are laid end to end, and lastly where they end."""
    return list(accumulate(map(padded, sizes), initial=0))


def tensor_bytes(tensor: Tensor) -> int:
    """Vectors are held as float32, whatever the file has."""
    return 4 * tensor.shape[0] if len(tensor.shape) == 1 else tensor.nbytes


def buffer_bytes(buffer: Buffer, capacity: Capacity) -> int:
    return 4 * buffer.width * (capacity.outputs if buffer.outputs_only else capacity.rows)


def tile_count(op: ops.Experts, rows: int) -> int:
    """The most tiles that the pairs can need."""
    pairs = rows * op.ids.width
    return pairs // TILE_ROWS + min(len(op.experts), pairs)


def temporaries(op: Op, capacity: Capacity) -> list[int]:
    """What an op needs only while it runs. All ops share one stretch of memory for it."""
    rows = capacity.rows
    match op:
        case ops.Project():
            return [2 * rows * op.weights[0].shape[1], 4 * rows]  # halves and factors
        case ops.Attend():
            return [4 * SPLIT_ROWS * op.heads.queries * (op.heads.width + 4)]
        case ops.Route():
            return [4 * rows * op.router.shape[0]]
        case ops.Experts():
            pairs, (width, hidden) = rows * op.ids.width, op.experts[0].gate.shape
            # gate and up, results; halves and factors of the source, and of the activation; order, tiles
            floats = [8 * pairs * width, 4 * pairs * hidden]
            return [
                *floats,
                2 * rows * hidden,
                4 * rows,
                2 * pairs * width,
                4 * pairs,
                4 * pairs,
                12 * tile_count(op, rows),
            ]
        case ops.Sample():
            return [4 * capacity.outputs * op.logits.width, 8 * capacity.outputs * op.logits.width]
    return []


def temporary_bytes(plan: Plan, capacity: Capacity) -> int:
    return max(offsets(temporaries(op, capacity))[-1] for op in plan.ops)


def kept_logits_bytes(plan: Plan, capacity: Capacity) -> int:
    """Where logits wait when a window is run as several narrow ones."""
    return buffer_bytes(plan.sample.logits, capacity) if plan.sample else 0


def input_bytes(plan: Plan, capacity: Capacity) -> int:
    """The largest window as `inputs.py` packs it. Sequences may share pages, so each may list them all."""
    mask_bytes = 4 * blocks(plan.sample.logits.width, 32) if plan.sample else 0
    each_output = 4 + DRAW.itemsize + mask_bytes
    tables = 4 * capacity.pages * (capacity.outputs + MAX_NARROW)
    return 64 + 12 * capacity.rows + capacity.outputs * each_output + tables + MAX_EDITS * EDIT.itemsize


def scratch_pieces(plan: Plan, capacity: Capacity) -> list[int]:
    """Temporaries, kept logits, inputs, and then the plan's buffers."""
    shared = [temporary_bytes(plan, capacity), kept_logits_bytes(plan, capacity), input_bytes(plan, capacity)]
    return shared + [buffer_bytes(buffer, capacity) for buffer in plan.buffers]
