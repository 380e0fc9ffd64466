"""A request's body: read within limits, parsed, and checked against the fields that its API knows."""

import json
import math
from typing import Any, Self

import numpy as np
import pydantic
from starlette.requests import Request

from hotset.server.errors import ApiError

MAX_BYTES = 32 << 20  # agents send screenshots, which are dropped only after they have been read
MAX_DEPTH = 128
MAX_VALUES = 2_000_000  # a parsed value takes some fifty times the bytes that it can be written in

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class Fields(pydantic.BaseModel):
    """Unknown fields are ignored, null is the same as leaving one out, and 4.0 is the same as 4."""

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
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(_parse_json(data))
        except pydantic.ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            where = ".".join(str(step) for step in first["loc"] if "[" not in str(step)) or "The body"
            cause = "Input should be an object" if first["type"] in ("model_type", "dict_type") else first["msg"]
            raise ApiError(400, f"{where[:200]}: {cause[:200]}.") from None


async def read_body(request: Request) -> bytes:
    too_large = f"The body is larger than the limit of {MAX_BYTES >> 20} MiB. Send less."
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise ApiError(413, too_large)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "The body is compressed. Send it with no Content-Encoding.")
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_BYTES:
            raise ApiError(413, too_large)
    return b"".join(chunks)


def _parse_json(data: bytes) -> Any:
    _check_shape(data)
    try:
        return json.loads(data.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def _check_shape(data: bytes) -> None:
    """From the brackets and commas outside strings, before anything is built."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    opens, closes = (marks | 32) == ord("{"), (marks | 32) == ord("}")  # the bit turns [ into {
    if np.count_nonzero(opens) + np.count_nonzero(marks == ord(",")) > MAX_VALUES:
        raise ApiError(400, f"The body has more than the limit of {MAX_VALUES:,} values. Send less.")
    steps = (opens.view(np.int8) - closes.view(np.int8))[opens | closes][: 2 * MAX_VALUES]
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise ApiError(400, f"The body is nested more than the limit of {MAX_DEPTH} deep. Flatten it.")
