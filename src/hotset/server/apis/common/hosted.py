"""What a vendor's servers put in a history, and the reasoning that hotset hands out in the same sealed way."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hotset.server.protocol.wire import Json
from hotset.text.conversation.messages import content_text

_SEAL = "hotset1:"
# Fields that hold nothing for a model to read.
_OPAQUE = (
    "type",
    "id",
    "call_id",
    "tool_use_id",
    "container_id",
    "cache_control",
    "caller",
    "signature",
    "fingerprint",
)
_MEDIA = ("image", "input_image", "computer_screenshot", "input_audio", "input_video", "input_file", "document")
_MAX_LABEL = 40  # characters; a list's name is repeated for each value
_PICTURE = {"type": "image"}


def seal(reasoning: str) -> str:
    """Packs reasoning for the opaque field that is all that some clients keep of it. It hides nothing."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: Any) -> str:
    if isinstance(sealed, str) and sealed.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""


def outline(block: Json) -> str:
    """Writes out a block or an item that has no place of its own in a chat: its type, then all its text by name."""
    return "\n".join(_lines("", block))


def _lines(name: str, value: Any) -> Iterator[str]:
    match value:
        case None | "" | []:
            pass
        case list():
            for inner in value:
                yield from _lines(name[:_MAX_LABEL], inner)
        case {"type": "text" | "output_text" | "input_text", "text": str(text)}:
            yield text
        case {"type": str(kind)} if kind in _MEDIA:
            yield content_text(value)
        case {"type": "image_generation_call", "result": str()}:
            yield from _lines(name, value | {"result": _PICTURE})
        case {"file_type": "image" | "pdf", "content": str()}:
            yield from _lines(name, value | {"content": _PICTURE})
        case dict() if name in ("input", "arguments", "input_schema", "attributes"):  # data, in which every key counts
            yield f"{name}: {content_text(value)}"
        case dict():
            if value.get("type"):
                yield f"[{content_text(value['type'])}]"
            for key, inner in value.items():
                if key not in _OPAQUE and not key.startswith("encrypted_"):
                    yield from _lines(key, inner)
        case _:
            yield f"{name}: {content_text(value)}"
