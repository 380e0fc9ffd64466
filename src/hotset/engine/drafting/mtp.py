"""Drafts from the model's own multi-token prediction layer, which reads the hidden rows of the batch just run."""

import statistics
from bisect import bisect
from collections import deque
from collections.abc import Callable, Mapping
from time import perf_counter
from weakref import WeakKeyDictionary

import numpy as np

from hotset.backends.base import MAX_ADJUSTMENTS, Backend
from hotset.engine.drafting.base import Draft
from hotset.engine.drafting.policy import Costs, Odds, choose_lengths
from hotset.engine.requests.request import Request
from hotset.engine.scheduling.batches import BatchBuilder
from hotset.plan.batch import Batch
from hotset.plan.limits import MAX_VERIFY_ROWS

FLOORS = (0.0, 0.1, 0.25, 0.4, 0.55, 0.7, 0.85, 0.95)  # of the kinds of draft, by the chance that the layer gives it
FIRST_GUESSES = (0.3, 0.35, 0.45, 0.55, 0.65, 0.78, 0.88, 0.96)  # by kind, that a draft is right
FIRST_GUESS_BY_STEP = 0.75
HOPELESS = 0.25  # a chain ends at a draft that is less likely, since no batch would reach the one after it
PROBE = 16  # once in so many steps a chain is one step longer than seems to pay

Guess = tuple[int, int, int, int]  # position, token, step, kind


class MtpDrafter:
    """Every draft is judged by the tokens that follow, so the odds are learnt whether or not it is verified."""

    def __init__(self, backend: Backend, costs: Costs, reserve: Callable[[Request, int], int], min_p: float) -> None:
        self._backend = backend
        self._costs = costs
        self._reserve = reserve
        self._min_p = min_p
        self._by_kind, self._by_step = Odds(FIRST_GUESSES), Odds([FIRST_GUESS_BY_STEP] * (MAX_VERIFY_ROWS - 1))
        self._step_seconds = deque([0.0] * 2, maxlen=9)  # their median ignores a step that captured a graph
        self._chains: WeakKeyDictionary[Request, list[deque[Guess]]] = WeakKeyDictionary()
        self._rounds = 0

    def propose(self, wanted: Mapping[Request, int]) -> list[Draft]:
        """Also fills the layer's KV for every row that the last batch settled."""
        for request in wanted:
            self._judge(request)
        steps = self._choose_steps(wanted)
        drafting = [r for r, most in wanted.items() if most and steps and self._reserve(r, steps) == steps]
        batch = draft_batch(list(wanted), drafting)
        least = next(
            (floor for kind, floor in enumerate(FLOORS) if self._by_kind[kind] >= max(HOPELESS, self._min_p)), 1.0
        )
        began = perf_counter()
        chains = self._backend.draft(batch, steps if drafting else 1, least)
        drafts = dict.fromkeys(wanted, Draft())
        if drafting:
            self._step_seconds.append((perf_counter() - began) / chains.tokens.shape[1])
            for request, tokens, probs in zip(drafting, chains.tokens.tolist(), chains.probs.tolist(), strict=True):
                drafts[request] = self._note(request, tokens, probs)
        return list(drafts.values())

    def _choose_steps(self, wanted: Mapping[Request, int]) -> int:
        """None after a prefill chunk, all of whose rows would then have to go through the layer's experts."""
        most = min(filter(None, wanted.values()), default=0)
        if not most or sum(len(request.settled) for request in wanted) > self._costs.widest:
            return 0
        self._rounds += 1
        expected = [self._by_step[step] for step in range(most)]
        step_cost = statistics.median(self._step_seconds) / self._costs.seconds(len(wanted))
        probs = [expected for count in wanted.values() if count]
        steps = max(choose_lengths(probs, self._costs.relative(len(wanted)), step_cost=step_cost))
        return min(most, steps + (self._rounds % PROBE == 0))

    def _note(self, request: Request, tokens: list[int], probs: list[float]) -> Draft:
        kinds, start = [bisect(FLOORS, chance) - 1 for chance in probs], len(request.tokens)
        chain = deque((start + step, token, step, kinds[step]) for step, token in enumerate(tokens))
        self._chains.setdefault(request, []).append(chain)
        return Draft(tokens, [self._by_kind[kind] for kind in kinds])

    def _judge(self, request: Request) -> None:
        chains = self._chains.get(request, [])
        for chain in chains:
            while chain and chain[0][0] < len(request.tokens):
                position, token, step, kind = chain.popleft()
                right = token == request.tokens[position]
                self._by_step.observe(step, right)
                self._by_kind.observe(kind, right)
                if not right:
                    chain.clear()
        chains[:] = filter(None, chains)


def draft_batch(requests: list[Request], drafting: list[Request]) -> Batch:
    """The rows that the last batch settled, each with the token that follows it.

    A draft is drawn as the model itself will draw at that position, with the same random number, so that the two agree
    as often as they can.
    """
    builder = BatchBuilder()
    for request in requests:
        rows, stop = len(request.settled), request.lease.length
        # A prompt that gets no reply has no token after its last. Any will do, as only drafts depend on it.
        builder.add_rows(request, [*request.tokens[stop - rows + 1 : stop + 1], request.tokens[-1]][:rows], stop - rows)
        if request in drafting:
            builder.add_output(request, 1, stop, request.adjustments.records[: MAX_ADJUSTMENTS - builder.adjustments])
    return builder.finish(sources=np.array([row for request in requests for row in request.settled], np.int32))
