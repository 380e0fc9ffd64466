"""A request's body: parsed within limits, and checked against the fields that its API knows."""

import json
import math
from typing import Any, Self

import numpy as np
import pydantic

from hotset.server.protocol.errors import ApiError

MAX_DEPTH = 128
MAX_VALUES = 2_000_000  # a parsed value takes some fifty times the bytes that it can be written in
MAX_KEYS = 500_000  # a key takes several times as long to parse as a value, with the GIL held
MAX_DIGITS = 400  # of a whole number; the largest double has 309

_PIECE_BYTES = 256 << 10
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))


def _stop_at_first_error(schema: Any) -> None:
    """Marks every list and dict in a schema of pydantic's, which would otherwise describe a million bad items."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [value for key, value in schema.items() if key != "default"]
    if isinstance(schema, list | tuple):
        for inner in schema:
            _stop_at_first_error(inner)


class Fields(pydantic.BaseModel):
    """An object in a request.

    Unknown fields are ignored, null is the same as leaving one out, and 4.0 is the same as 4.
    """

    model_config = pydantic.ConfigDict(extra="ignore", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in data.items()
            if value is not None
        }

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        """Reads and checks a body. A bytearray is emptied on the way, so that a large body is held twice at most."""
        try:
            return cls.model_validate(_parse_json(data))
        except pydantic.ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            where = ".".join(str(part) for part in first["loc"] if "[" not in str(part)) or "The body"
            cause = "Input should be an object" if first["type"] in ("model_type", "dict_type") else first["msg"]
            raise ApiError(400, f"{where[:200]}: {cause[:200]}.") from None


def _parse_json(data: bytes | bytearray) -> Any:
    _check_shape(data)
    try:
        text = data.decode("utf-8-sig")
        if isinstance(data, bytearray):
            data.clear()
        # The parser keeps the GIL except in these calls, so the one for objects is there to let other threads run.
        return json.loads(
            text, parse_int=_whole, parse_float=_finite, parse_constant=_finite, object_hook=lambda fields: fields
        )
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None


def _whole(text: str) -> int:
    if len(text) > MAX_DIGITS:
        raise ApiError(
            400, f"The body has a number of more than the limit of {MAX_DIGITS} digits. Send it as a string."
        )
    return int(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def _check_shape(data: bytes | bytearray) -> None:
    """Checks the limits from the punctuation outside strings, a piece at a time, before anything is built."""
    values = 0
    keys = 0
    depth = 0
    in_string = False
    escape = b""  # a backslash that ended the last piece
    for start in range(0, len(data), _PIECE_BYTES):
        piece = (escape + data[start : start + _PIECE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        marks = np.frombuffer(piece.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        if not marks.size:
            continue
        quoted = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        in_string = bool(quoted[-1])
        marks = marks[~quoted]
        opens = (marks | 32) == ord("{")  # the bit turns [ into {
        closes = (marks | 32) == ord("}")
        values += int(np.count_nonzero(opens | (marks == ord(","))))
        if values > MAX_VALUES:
            raise ApiError(400, f"The body has more than the limit of {MAX_VALUES:,} values. Send less.")
        keys += int(np.count_nonzero(marks == ord(":")))
        if keys > MAX_KEYS:
            raise ApiError(400, f"The body has more than the limit of {MAX_KEYS:,} keys. Send less.")
        changes = opens.view(np.int8) - closes.view(np.int8)
        if depth + changes.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise ApiError(400, f"The body is nested more than the limit of {MAX_DEPTH} deep. Flatten it.")
        depth += int(changes.sum())
