"""Generated tokens as text that is safe to show: whole characters, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from hotset.text.tokens.tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into whole characters.

    Bytes that may yet become one wait, and those that cannot turn into U+FFFD. Control tokens give their names only if
    `special`.
    """

    def __init__(self, tokenizer: Tokenizer, starts_text: bool = False, special: bool = False) -> None:
        self._special = special
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = starts_text and tokenizer.space_prefix

    def push(self, token: int) -> str:
        hidden = self._tokenizer.is_control(token) and not self._special
        piece = b"" if hidden else self._tokenizer.piece(token)
        if self._drop_space and piece:
            piece = piece.removeprefix(b" ")
            self._drop_space = False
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
        """Gives the text that is now known to precede any match, the match if there is one, and the text after it."""
        text = self._held + text
        self._held = ""
        matches = []
        for target in self._targets:
            start = text.find(target)
            if start >= 0:
                matches.append((start + len(target), start))
        if matches:
            end, start = min(matches)
            return text[:start], text[start:end], text[end:]
        safe = min((_start_of_partial(text, target) for target in self._targets), default=len(text))
        self._held = text[safe:]
        return text[:safe], None, ""

    def ends_with(self, text: str) -> bool:
        """Whether this text, if it came next, would be the whole end of a match."""
        return any(target.endswith(text) and (self._held + text).endswith(target) for target in self._targets)

    def finish(self) -> str:
        held = self._held
        self._held = ""
        return held


def _start_of_partial(text: str, target: str) -> int:
    """Finds where the text's end begins to spell the target. Gives the text's length if it does not."""
    start = text.find(target[0], max(0, len(text) - len(target) + 1))
    while start >= 0 and not target.startswith(text[start:]):
        start = text.find(target[0], start + 1)
    return start if start >= 0 else len(text)


class TextStream:
    """Turns one completion's tokens into text.

    Its pieces, with `finish()`, join to the whole text, cut before the first stop string.

    The text continues a prompt, so a leading space is kept.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, special=special)
        self._finder = Finder([stop] if isinstance(stop, str) else stop)
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> str:
        if self._tokenizer.is_control(token) and self.stops_at(token):  # even one that is not shown
            return self._until_stop(self._detokenizer.finish() + self._tokenizer.decode([token], special=True))
        return self._until_stop(self._detokenizer.push(token))

    def stops_at(self, token: int) -> bool:
        """Whether a stop string would end with this token's whole name, if the token came next."""
        return self._finder.ends_with(self._tokenizer.decode([token], special=True))

    def finish(self) -> str:
        """Gives what was held back for a character or a stop string that never came."""
        return self._until_stop(self._detokenizer.finish()) + self._finder.finish()

    def _until_stop(self, text: str) -> str:
        if self.stopped:
            return ""
        text, self.stop_string, _ = self._finder.push(text)
        return text
