"""The few fields of a SentencePiece `tokenizer.model`, a protocol buffer, that a GGUF needs."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hotset.host.errors import HotsetError

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3  # fields of the model
_TEXT, _SCORE, _TYPE = 1, 2, 3  # of a piece; its types are numbered as GGUF's are
_ALGORITHM, _BPE = 3, 2  # of the trainer
_CHARACTER_MAP, _SPACE_PREFIX = 2, 3  # of the normalizer


def read_sentencepiece(path: Path) -> tuple[list[tuple[str, int, float]], bool]:
    """Returns each piece's text, type and score, and whether a space is put before the text."""
    remedy = "Make a tokenizer.json with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
    try:
        fields = list(_fields(path.read_bytes()))
        entries = [dict(_fields(value)) for number, value in fields if number == _PIECES]
        pieces = [
            (entry[_TEXT].decode(), entry.get(_TYPE, 1), struct.unpack("<f", entry.get(_SCORE, bytes(4)))[0])
            for entry in entries
        ]
        trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER))
    except (OSError, LookupError, ValueError, TypeError, AttributeError, struct.error) as error:
        raise HotsetError(f"{path} is damaged or is not a SentencePiece model. {remedy}") from error
    if trainer.get(_ALGORITHM) != _BPE or normalizer.get(_CHARACTER_MAP):
        raise HotsetError(f"{path} is a unigram or normalising SentencePiece model, which is not read. {remedy}")
    return pieces, bool(normalizer.get(_SPACE_PREFIX, True))


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yields field numbers with their values: an int for a varint, else bytes."""
    offset = 0
    while offset < len(data):
        key, offset = _varint(data, offset)
        if key & 7 == 0:
            value, offset = _varint(data, offset)
            yield key >> 3, value
            continue
        length, offset = _varint(data, offset) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], offset)
        if offset + length > len(data):
            raise ValueError("a field runs past the end")
        yield key >> 3, data[offset : offset + length]
        offset += length


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (data[offset + index] & 127) << (7 * index)
        if data[offset + index] < 128:
            return value, offset + index + 1
    raise ValueError("a varint is too long")
