"""The input of a request."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prompt:
    """Token ids that have been checked. Requests for several replies share one prompt."""

    tokens: tuple[int, ...]

    @property
    def keys(self) -> tuple[int, ...]:
        """What the prefix cache knows each position by. Prompts with equal keys up to a position share KV up to it."""
        return self.tokens
