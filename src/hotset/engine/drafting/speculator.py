"""Joins the drafters to the policy. They guess at the end of a step, and the next one verifies what pays."""

from itertools import accumulate
from operator import mul

from hotset.backends.base import MAX_ADJUSTMENTS
from hotset.engine.config import Config
from hotset.engine.drafting.base import Draft, Drafter
from hotset.engine.drafting.policy import Costs, choose_lengths
from hotset.engine.requests.request import Request
from hotset.engine.scheduling.scheduler import Scheduler

ENOUGH = 3.0  # expected tokens of a draft that no later drafter is asked to better


def expected_tokens(draft: Draft) -> float:
    return float(sum(accumulate(draft.probs, mul)))


class Speculator:
    """`drafters` has the cheapest first. Tests and benchmarks may replace it while the engine is idle."""

    def __init__(self, drafters: list[Drafter], costs: Costs, config: Config, scheduler: Scheduler) -> None:
        self.drafters = drafters
        self.costs = costs
        self._config = config
        self._scheduler = scheduler
        self._guesses: dict[Request, Draft] = {}

    def guess(self, requests: list[Request]) -> None:
        """For the requests of the batch just run, once they have taken its results."""
        most = min(self._config.spec_window - 1, self.costs.widest - sum(request.decoding for request in requests))
        wanted = {r: min(most, r.left - 1) if r.decoding and not r.over else 0 for r in requests if r.scores is None}
        self._guesses = {}
        for drafter in self.drafters if wanted else ():
            for request, draft in zip(wanted, drafter.propose(wanted), strict=True):
                if draft.tokens and (hope := expected_tokens(draft)) > expected_tokens(self._guess(request)):
                    self._guesses[request] = draft
                    wanted[request] *= hope < ENOUGH

    def give_drafts(self, requests: list[Request]) -> None:
        """Give drafts, and pages for them, to the requests of a batch that has one row for each."""
        if not self._guesses:
            return
        most = self._config.spec_window - 1
        while most and sum(request.adjustments.most_records(most + 1) for request in requests) > MAX_ADJUSTMENTS:
            most -= 1
        drafts = [self._guess(request) for request in requests]
        probs = [draft.probs[:most] for draft in drafts]
        lengths = choose_lengths(probs, self.costs.relative(len(requests)), self._config.spec_min_p)
        for request, draft, length in zip(requests, drafts, lengths, strict=True):
            request.drafts = list(draft.tokens[: self._scheduler.reserve(request, length)])

    def _guess(self, request: Request) -> Draft:
        return self._guesses.get(request) or Draft()
