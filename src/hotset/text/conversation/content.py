"""A message's content, as texts and media. Whatever is neither stays, as JSON."""

import base64
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote_to_bytes

from hotset.host.errors import HotsetError

# Ends each placeholder. Told less firmly, Granite still makes up what an image shows.
_OMITTED = " omitted: you cannot see it, because {}. Reply that you cannot see it, and do not guess what it holds.]"
_ONLY_TEXT = "you read only text"
OMITTED = _OMITTED.format(_ONLY_TEXT)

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
_IMAGE_KEYS = ("image_url", "image", "source", "data", "base64", "bytes", "url", "path")

_DATA_URL = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
_BINARY = re.compile(r"image/|audio/|video/|application/pdf", re.IGNORECASE)
_IMAGE_TYPE = re.compile(r"(data:)?image/(png|jpe?g|webp|gif)", re.IGNORECASE)
_IMAGE_START = re.compile(r"(data:[^,]{0,200},)?(iVBORw0KGg|/9j/|R0lGOD|UklGR.{7}RUJQ)")  # of those formats, in base64
_CHARSET = re.compile(r"charset=([\w-]+)", re.IGNORECASE)


@dataclass(frozen=True)
class Media:
    """A part that is not text."""

    kind: str  # what a placeholder calls it, such as "audio" or "file a.pdf"
    is_image: bool = False
    source: Any = field(default=None, repr=False)  # an image's data or address, as it was sent. None for an id


Part = str | Media


def content_parts(content: Any, *, data: bool = False) -> list[Part]:
    """Gives the texts and media of a string, a part, a list of parts or any other value.

    `data` says that it is a tool's result, where a record that only resembles a part is kept whole.
    """
    if not isinstance(content, list | tuple):
        return _part(content, data) or [as_text(content)]
    read = [_part(part, data) for part in content]
    if read and not any(read):
        return [as_text(content)]
    return [one for part, own in zip(content, read, strict=True) for one in own or [as_text(part)]]


def content_text(content: Any, *, data: bool = False) -> str:
    """Works as `content_parts` does, and gives one text with a placeholder for each of the media."""
    return parts_text(content_parts(content, data=data))


def parts_text(parts: Iterable[Part]) -> str:
    return "\n".join(part if isinstance(part, str) else placeholder(part.kind) for part in parts)


def image_part(value: Any) -> Media:
    """Reads an image's data or address, or any of the objects that the APIs and SDKs wrap one in."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _IMAGE_KEYS if value.get(key) is not None), None)
    return Media("image", is_image=True, source=None if isinstance(value, str) and not value else value)


def as_text(value: Any) -> str:
    """Gives a string as it is, nothing for None, and any other value as JSON."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise HotsetError(f"A message holds data that is not JSON ({cause}). Pass it as a string.") from error


def placeholder(kind: str, cause: str = _ONLY_TEXT) -> str:
    return f"[{kind}{_OMITTED.format(cause)}"


def _part(part: Any, data: bool) -> list[Part] | None:
    """Gives what a content part holds, or None if it is not one."""
    if isinstance(part, Part):
        return [part]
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
        return [part[key]]
    if data and not (keys & _PAYLOADS and keys <= _PAYLOADS | _LABELS):
        return None
    if kind in _MEDIA:
        return [image_part(part) if _MEDIA[kind] == "image" else Media(_MEDIA[kind])]
    return _file(part) if kind in _FILES else None


def _file(part: Mapping[str, Any]) -> list[Part]:
    """Gives what a file holds, under its name, as any of the APIs and SDKs write one."""
    fields = dict(part)
    for key in ("file", "source", "resource"):
        if isinstance(part.get(key), Mapping):
            fields |= part[key]

    def first(*keys: str) -> str:
        return next((fields[key] for key in keys if isinstance(fields.get(key), str) and fields[key]), "")

    name = first("filename", "title", "name", "uri")
    payload = first("file_data", "data", "base64", "blob", "file_url", "url")
    media_type = first("media_type", "mediaType", "mime_type", "mimeType")
    context = [first("context")] if first("context") else []
    if "content" in fields:
        parts = content_parts(fields["content"])
    elif first("text") or "text" in (fields["type"], fields.get("source_type")):
        parts = [first("text", "data")]
    elif (text := _decoded(payload, media_type)) is not None:
        parts = [text]
    else:
        address = payload if payload.startswith(("http://", "https://")) else ""
        is_image = any((_IMAGE_TYPE.match(media_type), _IMAGE_TYPE.match(payload), _IMAGE_START.match(payload)))
        return [*context, Media(f"file {name or address}".strip(), is_image, payload if is_image and payload else None)]
    if name:
        return [*context, f"[file {name}]", *(parts or [""])]
    return [*context, *filter(None, parts)] or [""]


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
