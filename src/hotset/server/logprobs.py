"""Log probabilities of the tokens behind a piece of text, in OpenAI's forms."""

from hotset.engine.events import Event, Logprobs
from hotset.server.wire import Json
from hotset.text.parts import Text
from hotset.text.tokenizer import Tokenizer

LEAST = -9999.0  # JSON has no infinity


class Ledger:
    """Text lags its tokens, so their figures wait here until it is shown."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._drawn: list[tuple[int, Logprobs]] = []

    def add(self, event: Event) -> None:
        if event.logprobs:
            self._drawn += zip(event.tokens, event.logprobs, strict=True)

    def entries(self, text: Text) -> list[Json]:
        """None at all unless they were asked for."""
        return [
            self._entry(token, figures.chosen) | {"top_logprobs": [self._entry(*pair) for pair in figures.top]}
            for token, figures in self._drawn[text.span.start : text.span.stop]
        ]

    def _entry(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token)
        return {"token": piece.decode(errors="backslashreplace"), "logprob": max(LEAST, logprob), "bytes": list(piece)}
