"""What a drafter is. A draft changes only how many tokens a step yields, never which."""

from collections import abc
from typing import NamedTuple, Protocol

from hotset.engine.requests.sequence import Sequence


class Draft(NamedTuple):
    tokens: abc.Sequence[int] = ()
    probs: abc.Sequence[float] = ()  # that each is right, if those before it are


class Drafter(Protocol):
    """Guesses tokens, on the engine's thread after each step. It sees how they fared in the sequences' tokens."""

    def propose(self, wanted: abc.Mapping[Sequence, int]) -> list[Draft]:
        """Returns a draft for each sequence of the last batch, of up to that many tokens. It may be empty."""
