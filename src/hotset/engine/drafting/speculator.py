"""Joins a drafter to the policy, once a round."""

from hotset.backends.base import MAX_EDITS
from hotset.engine.config import Config
from hotset.engine.drafting.base import Drafter
from hotset.engine.drafting.lookup import LookupDrafter
from hotset.engine.drafting.policy import Costs, choose_lengths
from hotset.engine.request import Request
from hotset.engine.scheduler import Scheduler


class Speculator:
    """Tests and benchmarks may replace `drafter` while the engine is idle."""

    def __init__(self, config: Config, widest: int, scheduler: Scheduler) -> None:
        self.drafter: Drafter = LookupDrafter()
        self.costs = Costs(widest)
        self._config = config
        self._widest = widest
        self._scheduler = scheduler

    def draft(self, requests: list[Request]) -> None:
        """Give drafts, and pages for them, to the requests of a window that has one row for each."""
        most = min(self._config.spec_window - 1, self._widest - len(requests))
        while most and sum(request.edits.most_records(most + 1) for request in requests) > MAX_EDITS:
            most -= 1
        if not most:
            return
        drafts = self.drafter.propose({request: min(most, request.left - 1) for request in requests})
        if not any(draft.tokens for draft in drafts):
            return
        chances = [draft.chances for draft in drafts]
        lengths = choose_lengths(chances, self.costs.relative(len(requests)), self._config.spec_min_p)
        for request, draft, length in zip(requests, drafts, lengths, strict=True):
            request.drafts = list(draft.tokens[: self._scheduler.reserve(request, length)])
