"""The one form of a conversation inside hotset. It is shaped like OpenAI's chat messages."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hotset.host.errors import HotsetError

_ROLES = {"developer": "system", "function": "tool", "ipython": "tool", "model": "assistant"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text as the model or the client wrote it; in a history it may be broken
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str = ""
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""


Messages = Sequence[Message | Mapping[str, Any]]


def read_messages(messages: Messages) -> list[Message]:
    """Refuses only what is not a conversation at all. A part that cannot be used becomes a placeholder."""
    if not isinstance(messages, list | tuple) or not messages:
        raise HotsetError('messages must be a list of at least one message, like [{"role": "user", "content": "Hi"}].')
    return [one if isinstance(one, Message) else _read(one, f"messages[{at}]") for at, one in enumerate(messages)]


def _read(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise HotsetError(f'{where} is not an object. Write it like {{"role": "user", "content": "Hi"}}.')
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise HotsetError(f"{where} has the role {role!r:.40}. Use system, developer, user, assistant or tool.")
    role, content = _ROLES[role], message.get("content")
    if role != "tool" and not isinstance(content, str | list | tuple | Mapping | None):
        raise HotsetError(f"{where}.content is of type {type(content).__name__}. Use a string or a list of parts.")
    if role != "assistant":
        call_id, name = (_string(message.get(key)) for key in ("tool_call_id", "name"))
        return Message(role, content_text(content), tool_call_id=call_id, name=name)
    reasoning = next((message[key] for key in ("reasoning_content", "reasoning", "thinking") if message.get(key)), "")
    calls = message.get("tool_calls") or message.get("function_call") or ()
    calls = calls if isinstance(calls, list | tuple) else [calls]
    return Message(role, content_text(content), content_text(reasoning), tuple(map(_read_call, calls)))


def _read_call(call: Any) -> ToolCall:
    if not isinstance(call, Mapping):
        return ToolCall("unknown", _string(call))
    function = call["function"] if isinstance(call.get("function"), Mapping) else call
    name, arguments = _string(function.get("name")), _string(function.get("arguments"))
    return ToolCall(name or "unknown", arguments if arguments.strip() else "{}", _string(call.get("id")))


def content_text(content: Any) -> str:
    """Of a string, a part, a list of parts or any other data."""
    if isinstance(content, list | tuple):
        if all(isinstance(part, str) or _is_part(part) for part in content):
            return "\n".join(map(content_text, content))
    elif _is_part(content):
        text = content.get("text", content.get("refusal"))
        return text if isinstance(text, str) else f"[{content['type'][:40].removesuffix('_url')} omitted]"
    return _string(content)


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("type"), str)


def _string(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        return "[unreadable data omitted]"
