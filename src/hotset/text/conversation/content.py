"""The text of a message's content parts. Only media becomes a placeholder; whatever else is there stays, as JSON."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

from hotset.host.errors import HotsetError

# Ends each placeholder. Told less firmly, Granite still makes up what an image shows.
OMITTED = (
    " omitted: you cannot see it, because you read only text. "
    "Reply that you cannot see it, and do not guess what it holds.]"
)

_TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal", "thinking", "reasoning")
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_file", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio", "output_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}
_FILES = ("file", "input_file", "document", "resource", "container_upload")

# A tool's own data may have a "type" too. It is a part only if it has no keys but these.
_NOTES = {
    "type",
    "id",
    "cache_control",
    "annotations",
    "citations",
    "logprobs",
    "_meta",
    "providerOptions",
    "prompt_cache_breakpoint",
    "transformations",
}
_PAYLOADS = {*_MEDIA, *_FILES, "source", "data", "base64", "url", "file_id", "file_data", "file_url"}
_LABELS = {"detail", "filename", "title", "context", "mimeType", "mime_type", "mediaType", "media_type", "source_type"}

_DATA_URL = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
_BINARY = re.compile(r"image/|audio/|video/|application/pdf", re.IGNORECASE)
_CHARSET = re.compile(r"charset=([\w-]+)", re.IGNORECASE)


def content_text(content: Any, *, data: bool = False) -> str:
    """Gives the text of a string, a part, a list of parts or any other value.

    `data` says that it is a tool's result, where a record that only resembles a part is kept whole.
    """
    if not isinstance(content, list | tuple):
        return as_text(content) if (text := _part(content, data)) is None else text
    texts = [_part(part, data) for part in content]
    if texts and all(text is None for text in texts):
        return as_text(content)
    return "\n".join(as_text(part) if text is None else text for part, text in zip(content, texts, strict=True))


def as_text(value: Any) -> str:
    """Gives a string as it is, nothing for None, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise HotsetError(f"A message holds data that is not JSON ({cause}). Pass it as a string.") from error


def placeholder(kind: str) -> str:
    return f"[{kind}{OMITTED}"


def _part(part: Any, data: bool) -> str | None:
    """Gives the text of a content part, or None if it is not one."""
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type", None if data else next((key for key in ("text", *_MEDIA) if key in part), None))
    if not isinstance(kind, str):
        return None
    keys = {key for key, value in part.items() if value is not None} - _NOTES
    if kind in _TEXTS:
        key = "text" if "text" in part else kind
        if not isinstance(part.get(key), str) or (data and keys != {key}):
            return None
        return str(part[key])
    if data and not (keys & _PAYLOADS and keys <= _PAYLOADS | _LABELS):
        return None
    if kind in _MEDIA:
        return placeholder(_MEDIA[kind])
    return _file(part) if kind in _FILES else None


def _file(part: Mapping[str, Any]) -> str:
    """Gives the text of a file, under its name, as any of the APIs and SDKs write one."""
    fields = dict(part)
    for key in ("file", "source", "resource"):
        if isinstance(part.get(key), Mapping):
            fields |= part[key]

    def first(*keys: str) -> str:
        return next((fields[key] for key in keys if isinstance(fields.get(key), str) and fields[key]), "")

    name = first("filename", "title", "name", "uri")
    payload = first("file_data", "data", "base64", "blob", "file_url", "url")
    text: str | None
    if "content" in fields:
        text = content_text(fields["content"])
    elif first("text") or "text" in (fields["type"], fields.get("source_type")):
        text = first("text", "data")
    else:
        text = _decoded(payload, first("media_type", "mediaType", "mime_type", "mimeType"))
    if text is None:
        address = payload if payload.startswith(("http://", "https://")) else ""
        text = placeholder(f"file {name or address}".strip())
    elif name:
        text = f"[file {name}]\n{text}"
    return "\n".join(filter(None, [first("context"), text]))


def _decoded(payload: str, media_type: str) -> str | None:
    """Gives the text in a data URL or in bare base64. None if it holds anything else."""
    encoded = True
    if url := _DATA_URL.match(payload):
        media_type = url[1]
        encoded = media_type.lower().endswith(";base64")
        payload = payload[url.end() :]
    if not payload or _BINARY.match(media_type):
        return None
    charset = _CHARSET.search(media_type)
    try:
        raw = base64.b64decode("".join(payload.split()), validate=True) if encoded else unquote_to_bytes(payload)
        text = raw.decode(charset[1] if charset else "utf-8-sig")
    except (ValueError, LookupError):
        return None
    return None if "\0" in text or text.startswith("%PDF-") else text
