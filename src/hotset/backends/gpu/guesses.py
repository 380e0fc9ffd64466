"""The launches with which a decode step guesses each layer's experts while it waits for those of the layer before."""

from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

from hotset.backends.gpu.inputs import Shape
from hotset.backends.gpu.kernels import Turn
from hotset.backends.gpu.launch import Launch
from hotset.backends.gpu.mailbox import GUESS_QUEUES
from hotset.backends.gpu.model import GpuModel
from hotset.backends.gpu.offload import Offloaded


class Guess(NamedTuple):
    """What guessing changes in one Experts op of a step."""

    turn: Turn
    launches: list[Launch]  # they guess the next layer, and follow this one's doorbell


NO_GUESS = Guess(Turn(), [])


def guesses(model: GpuModel, shape: Shape, *, guessed: bool) -> Iterator[Guess]:
    """One for each Experts op of the main pass. The first layer is not guessed: no wait comes before it."""
    return _guess_each_layer(model, shape) if guessed else repeat(NO_GUESS)


def _guess_each_layer(model: GpuModel, shape: Shape) -> Iterator[Guess]:
    mode = model.mode
    assert isinstance(mode, Offloaded)
    queue = 0
    for index, early in enumerate(model.early_routes):
        turn = Turn(guess_queue=queue)
        # A layer's guesses may still be landing when the next layer's are posted, so two queues take turns.
        queue = GUESS_QUEUES[index % len(GUESS_QUEUES)]
        launches = [launch for op in early.ops for launch in model.kernels.lower(op, model.addresses, shape)]
        slots, host = mode.slots.addresses(early.experts.layer), mode.addresses(early.experts, depth=0)
        launches.append(model.kernels.guess(early, model.addresses, shape, slots, host, queue=queue))
        yield Guess(turn, launches)
    yield Guess(Turn(guess_queue=queue, ends_step=True), [])
