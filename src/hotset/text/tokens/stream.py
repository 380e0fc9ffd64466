"""Generated tokens as text that is safe to show: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from hotset.text.tokens.tokenizer import Tokenizer


class Detokenizer:
    """Whole characters. Bytes that may yet become one wait; bytes that cannot become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, starts_text: bool = False, special: bool = False) -> None:
        """Control tokens give their names only if `special`."""
        self._special = special
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = starts_text and tokenizer.space_prefix

    def push(self, token: int) -> str:
        piece = b"" if self._tokenizer.is_control(token) and not self._special else self._tokenizer.piece(token)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)


class Finder:
    """Finds the first of some strings in text that arrives in pieces, holding back what may be the start of one.

    The match that ends first wins, and then the longest, so the result does not depend on how the text was cut.
    """

    def __init__(self, targets: Sequence[str]) -> None:
        self._targets = [target for target in targets if target]
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None, str]:
        """The text that is now known to precede any match, the match if there is one, and the text after it."""
        text, self._held = self._held + text, ""
        found = [(at + len(target), at) for target in self._targets if (at := text.find(target)) >= 0]
        if found:
            end, start = min(found)
            return text[:start], text[start:end], text[end:]
        safe = min((_start_of_partial(text, target) for target in self._targets), default=len(text))
        self._held = text[safe:]
        return text[:safe], None, ""

    def ends_with(self, text: str) -> bool:
        """Whether this text, if it came next, would be the whole end of a match."""
        return any(target.endswith(text) and (self._held + text).endswith(target) for target in self._targets)

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, target: str) -> int:
    at = text.find(target[0], max(0, len(text) - len(target) + 1))
    while at >= 0 and not target.startswith(text[at:]):
        at = text.find(target[0], at + 1)
    return at if at >= 0 else len(text)


class TextStream:
    """One completion. Its pieces, with `finish()`, join to the whole text, cut before the first stop string.

    The text continues a prompt, so a leading space is kept.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._characters = Detokenizer(tokenizer, special=special)
        self._finder = Finder([stop] if isinstance(stop, str) else stop)
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> str:
        if self._tokenizer.is_control(token) and self.stops_at(token):  # even one that is not shown
            return self._until_stop(self._characters.finish() + self._tokenizer.decode([token], special=True))
        return self._until_stop(self._characters.push(token))

    def stops_at(self, token: int) -> bool:
        """Whether a stop string would end with this token's whole name, if the token came next."""
        return self._finder.ends_with(self._tokenizer.decode([token], special=True))

    def finish(self) -> str:
        """What was held back for a character or a stop string that never came."""
        return self._until_stop(self._characters.finish()) + self._finder.finish()

    def _until_stop(self, text: str) -> str:
        if self.stopped:
            return ""
        text, self.stop_string, _ = self._finder.push(text)
        return text
