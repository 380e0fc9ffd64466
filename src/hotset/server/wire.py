"""JSON and server-sent events as they are sent. Both are ASCII, so no text can break a line or fail to encode."""

import json
import secrets
from collections.abc import Mapping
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
