"""JSON and server-sent events as they are sent. Both are ASCII, so no text can break a line or fail to encode."""

import json
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":")).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def frame(data: Json | str) -> str:
    """One event. It is named if its data has a `type`."""
    if isinstance(data, str):
        return f"data: {data}\n\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {_encode(data)}\n\n"


def json_pieces(body: Json) -> Iterator[str]:
    """Encodes a body bit by bit. Each piece is quick to make, however long the whole is."""
    yield _encode(body)


def frame_pieces(data: Json | str) -> Iterator[str]:
    """Encodes one event bit by bit, as `json_pieces` does a body."""
    yield frame(data)
