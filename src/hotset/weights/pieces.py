"""GGUF files that were cut into pieces by size, as in x.gguf.part1of2. Unlike shards, pieces must be joined."""

import re
import shlex
from collections.abc import Iterable

PIECE_NAME = re.compile(
    r"(?P<whole>.*\.gguf)(?:\.part(?P<number>\d+)of(?P<count>\d{1,3})|-split-[a-z]+)", re.IGNORECASE
)


def whole_names(files: Iterable[str]) -> list[str]:
    """Returns the names of the files that the pieces among these would make."""
    return sorted({piece["whole"] for piece in map(PIECE_NAME.fullmatch, files) if piece})


def join_advice(whole: str, files: Iterable[str]) -> str:
    """Says how to make `whole` from its pieces, of which at least one is among `files`."""
    pieces = [piece for piece in map(PIECE_NAME.fullmatch, files) if piece and piece["whole"] == whole]
    if count := pieces[0]["count"]:
        digits = min(len(piece["number"]) for piece in pieces) if pieces[0]["number"].startswith("0") else 1
        names = " ".join(shlex.quote(f"{whole}.part{n:0{digits}}of{count}") for n in range(1, int(count) + 1))
    else:
        names = f"{shlex.quote(whole)}-split-*"
    return f"Join the pieces with `cat {names} > {shlex.quote(whole)}`, and pass the result."
