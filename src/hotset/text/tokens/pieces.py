"""Encodes a long text a piece at a time.

`tokenizers` takes about 400 bytes for each token of one call, and ends the process if it cannot have them.
"""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

PIECE = 1 << 15  # characters
CONTEXT = 64  # characters on either side of a cut, from which it is judged
_TRIES = 16

# No pre-tokenizer joins a word to the space or punctuation after it, but for an apostrophe.
_WORD_END = re.compile(r"(?<=[^\W_])[\s,.;:!?\"()+/\u3001\u3002\uff0c]")


def encode_in_pieces(pipeline: "tokenizers.Tokenizer", text: str) -> list[int]:
    """Gives the ids of the whole text. Each piece is led in by the end of the last, as a text's start is special."""

    def encode(part: str) -> list[int]:
        return list(pipeline.encode_batch_fast([part], add_special_tokens=False)[0].ids)

    ids: list[int] = []
    start = 0  # of the piece's lead-in
    lead: list[int] = []
    for cut, next_lead in (*_cuts(text, encode), (len(text), [])):
        encoded = encode(text[start:cut])
        if encoded[: len(lead)] != lead:  # this tokenizer looks further ahead than CONTEXT
            return encode(text)
        ids += encoded[len(lead) :]
        start = cut - CONTEXT
        lead = next_lead
    return ids


def _cuts(text: str, encode: Callable[[str], list[int]]) -> Iterator[tuple[int, list[int]]]:
    """Yields places that no token lies across, about a piece apart, each with the ids of the text just before it."""
    for near in range(PIECE, len(text) - PIECE, PIECE):
        for cut in _candidates(text, near):
            lead = encode(text[cut - CONTEXT : cut])
            if encode(text[cut - CONTEXT : cut + CONTEXT])[: len(lead)] == lead:
                yield cut, lead
                break


def _candidates(text: str, near: int) -> Iterator[int]:
    """Yields the next ends of words.

    Where there is none, a cut may spell the run with other tokens than no cut would.
    """
    ends = _WORD_END.finditer(text, near, near + PIECE - 2 * CONTEXT)
    word_ends = [end.start() for end in islice(ends, _TRIES)]
    yield from word_ends or range(near, near + _TRIES)
