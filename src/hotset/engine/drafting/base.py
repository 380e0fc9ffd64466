"""What a drafter is. A draft changes only how many tokens a step yields, never which."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from hotset.engine.requests.request import Request


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    probs: Sequence[float] = ()  # that each is right, if those before it are


class Drafter(Protocol):
    """Called on the engine's thread after each batch. It learns how its drafts fared from the requests' tokens."""

    def propose(self, wanted: Mapping[Request, int]) -> list[Draft]:
        """For each request of that batch, a guess at up to that many of its next tokens, which may be none."""
