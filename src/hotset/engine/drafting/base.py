"""What a drafter is. A draft changes only how many tokens a round yields, never which."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from hotset.engine.request import Request


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # that each is right, if those before it are


class Drafter(Protocol):
    """Called on the engine's thread. It learns how its last draft fared from the tokens that the request has now."""

    def propose(self, wanted: Mapping[Request, int]) -> list[Draft]:
        """For each request, a guess at up to that many of its next tokens."""
