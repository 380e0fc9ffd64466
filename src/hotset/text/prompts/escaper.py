"""Keeps supplied text from being read as tags once a template has mixed it with its own.

A mark goes after every supplied character that could open a tag. It travels through the template's filters with
the text, breaks up any tag around it, and is taken out after the template's own tags have been found.
"""

import re
from collections.abc import Mapping
from typing import Any

from hotset.host.errors import HotsetError
from hotset.text.prompts.sandbox import MARKS
from hotset.text.tokens.tokenizer import Tokenizer, any_of, without_surrogates

MAX_DEPTH = 64  # of lists and objects in a message, a tool or a variable

# Printable, caseless and not white space, so repr(), upper and trim leave them be. Where the supplied text holds
# one of the two itself, it is spelled as _ESCAPE and a digit.
_MARK, _ESCAPE = MARKS

# Templates look these up or compare with them, even if a vocabulary has a tag such as <function>.
_KEYWORDS = {
    *("role", "content", "system", "user", "assistant", "tool", "tools", "function", "name", "arguments"),
    *("parameters", "properties", "description", "required", "type", "text", "id"),
}


class SpecialTokenEscaper:
    """Escapes what goes into a template, and encodes what comes out, in which only the template's own tags count."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        tags = tokenizer.tags
        self._openers = {tag[0] for tag in tags if not (tag[0].isalnum() or tag[0].isspace())}
        # Tags that start with a letter, a digit or a space, which are too common to mark wherever they occur.
        self._wordlike = re.compile(any_of(tag for tag in tags if tag[0] not in self._openers))
        # What a template could complete to a tag: its name without the brackets, or all but its first character.
        self._insides = {tag[1:-1] for tag in tags if len(tag) > 2} - _KEYWORDS
        self._tails = re.compile(r"\s*+" + any_of(tag[1:] for tag in tags if len(tag) > 2))
        self._unmarked_tags = re.compile(f"{any_of(tags)}(?!{_MARK})")

    def text(self, text: str) -> str:
        """Gives the text with a mark in everything that is a tag, or could become one."""
        text = without_surrogates(text).replace(_ESCAPE, _ESCAPE + "0").replace(_MARK, _ESCAPE + "1")
        if text.strip() in self._insides or self._tails.match(text):  # a template may write "<" + text + ">"
            after_first = len(text) - len(text.lstrip()) + 1
            text = text[:after_first] + _MARK + text[after_first:]
        for opener in self._openers:
            text = text.replace(opener, opener + _MARK)
        return self._wordlike.sub(lambda match: match[0][0] + _MARK + match[0][1:], text)

    def value(self, value: Any, depth: int = 0) -> Any:
        """Gives an escaped copy of JSON-like data. Nothing else may reach a template."""
        if isinstance(value, str):
            return self.text(value)
        if value is None or isinstance(value, int | float):
            return value
        if depth == MAX_DEPTH:
            raise HotsetError(f"A message, tool or variable is nested more than {MAX_DEPTH} deep. Flatten it.")
        if isinstance(value, Mapping):
            return {self.text(str(key)): self.value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, depth + 1) for item in value]
        raise HotsetError(f"A message, tool or variable holds a {type(value).__name__}. Pass only what JSON can hold.")

    def checked(self, value: Mapping[str, Any]) -> Mapping[str, Any]:
        """Gives the value itself, unless it is nested too deeply or holds what JSON cannot."""
        self.value(value)
        return value

    def starts_with_tag(self, rendered: str) -> bool:
        return self._unmarked_tags.match(rendered) is not None

    def encode(self, rendered: str) -> list[int]:
        """Gives the ids of a template's output. Unmarked tags become their tokens, and the marks are dropped."""
        parts = self._tokenizer.split(without_surrogates(rendered), self._unmarked_tags)
        return self._tokenizer.encode_parts(unescape(part) if isinstance(part, str) else part for part in parts)


def unescape(text: str) -> str:
    return text.replace(_MARK, "").replace(_ESCAPE + "1", _MARK).replace(_ESCAPE + "0", _ESCAPE)
