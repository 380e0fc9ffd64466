"""Runs the vision tower between steps, for the sequences whose next rows show an image."""

from collections import OrderedDict
from collections.abc import Iterator
from time import perf_counter

import numpy as np

from hotset.backends.tower import Encoding, TowerRunner
from hotset.engine.requests.prompt import ImageSpan
from hotset.engine.requests.sequence import Sequence
from hotset.engine.scheduling.pace import SHARED_SECONDS
from hotset.engine.scheduling.scheduler import DECODE_TURNS
from hotset.host.errors import HotsetError
from hotset.models.vision import Tower
from hotset.plan.images import Image, Pixels, Size
from hotset.plan.tower import Floats

RECENT_BYTES = 128 << 20


def tower_ram(tower: Tower, budget: int) -> int:
    """Estimates the RAM for a tower's weights, its recent results, and one view's scratch on the CPU."""
    plan = tower.plan
    patches = tower.max_patches(budget)
    panels = max(op.source.width * op.target.width for op in plan.linears)
    scratch = sum(plan.allocations(patches).values()) + 2 * patches * plan.residual.width + panels  # with k and v
    return sum(tensor.nbytes for tensor in plan.tensors) + RECENT_BYTES + 4 * scratch


class ImageEncoder:
    """Encodes one view at a time, in turns of SHARED_SECONDS, between which other sequences get steps.

    Only a view whose KV is not cached is ever asked for. The last few results are kept, for other replies to the same
    prompt, and for an image that comes again after other text.
    """

    def __init__(self, tower: Tower, runner: TowerRunner) -> None:
        self.encoded = 0  # views, since the engine started
        self._tower = tower
        self._runner = runner
        self._recent: OrderedDict[int, Floats] = OrderedDict()  # by the span's key, oldest first
        self._current: tuple[int, Encoding] | None = None
        self._views: dict[tuple[Image, Size], list[Pixels]] = {}  # of the last image
        self._steps = 0  # since the last turn
        self._turn_at = 0.0  # when the next is due, if a step has run and DECODE_TURNS have not

    def is_due(self, running: list[Sequence]) -> bool:
        """Gives sequences the results that are at hand, and says whether to take a turn before the next step."""
        waiting = [sequence for sequence in running if sequence.images and self._missing(sequence)]
        if not waiting:
            self.drop()
            return False
        if len(waiting) == len(running) or self._steps >= (1 if perf_counter() >= self._turn_at else DECODE_TURNS):
            return True
        self._steps += 1
        return False

    def take_turn(self, running: list[Sequence]) -> Iterator[tuple[Sequence, HotsetError]]:
        """Encodes for a while. It yields a sequence whose image cannot be read, and then stops."""
        deadline = perf_counter() + SHARED_SECONDS
        while wanted := self._wanted(running):
            sequence, span = wanted
            try:
                self._advance(span, deadline)
            except (HotsetError, MemoryError) as error:
                self.drop()
                cause = error if isinstance(error, HotsetError) else "RAM is short. Lower --image-tokens."
                yield sequence, HotsetError(f"An image could not be read. {cause}")
                return
            if perf_counter() >= deadline:
                break
        self._steps = 0
        self._turn_at = perf_counter() + SHARED_SECONDS

    def drop(self) -> None:
        """Gives up any encoding that is under way, with its scratch."""
        self._current = None
        self._views.clear()

    def _missing(self, sequence: Sequence) -> ImageSpan | None:
        """Returns the first span that a sequence waits for, once it has those that were encoded lately."""
        images = sequence.images
        while images and (span := images.missing(sequence.computed)):
            if span.key not in self._recent:
                return span
            self._recent.move_to_end(span.key)
            images.give(span, self._recent[span.key])
        return None

    def _wanted(self, running: list[Sequence]) -> tuple[Sequence, ImageSpan] | None:
        """Chooses the view that is under way, or else that of the prompt that is due first."""
        current = self._current[0] if self._current else None
        wanted = [(sequence, span) for sequence in running if (span := self._missing(sequence))]
        return min(wanted, key=lambda pair: (pair[1].key != current, pair[0].due), default=None)

    def _advance(self, span: ImageSpan, deadline: float) -> None:
        plan = self._tower.plan
        if self._current is None or self._current[0] != span.key:
            self._current = None
            self._current = span.key, self._runner.start(plan.inputs(self._view(span)))
        result = self._current[1].advance(deadline)
        if result is None:
            return
        self._current = None
        if not np.isfinite(result).all():
            raise HotsetError(f"{plan.positions.path}: the vision tower gave no numbers. Download or convert it again.")
        self.encoded += 1
        while self._recent and result.nbytes + sum(rows.nbytes for rows in self._recent.values()) > RECENT_BYTES:
            self._recent.popitem(last=False)
        self._recent[span.key] = result

    def _view(self, span: ImageSpan) -> Pixels:
        layout = self._tower.layout
        key = span.image, span.scaled
        if key not in self._views:
            self._views = {key: layout.views(layout.scale(span.image.pixels, span.scaled))}
        return self._views[key][span.view]
