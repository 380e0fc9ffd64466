"""The Responses API's tools and input items, as plain functions and chat messages."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hotset.server.errors import ApiError
from hotset.server.wire import Json
from hotset.text.messages import content_text

TOOLS_ITEM = "additional_tools"  # where Codex puts all its tools if the model has the name of a recent GPT

_SEAL = "hotset1:"
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def seal(reasoning: str) -> str:
    """For `encrypted_content`, the only part of a reasoning item that some clients keep. It hides nothing."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def _unseal(sealed: Any) -> str:
    if isinstance(sealed, str) and sealed.startswith(_SEAL):
        with suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""


def flat_name(item: Json) -> str:
    """What the model calls a member of a namespace."""
    namespace, name = content_text(item.get("namespace")), content_text(item.get("name"))
    return f"{namespace.removesuffix('__')}__{name}" if namespace and name else name


@dataclass(frozen=True)
class Offered:
    function: Json  # as the model sees it
    names: Json  # as the client knows it: the name, and any namespace
    custom: bool  # it takes free text, which the model writes as the one argument `input`


def read_tools(tools: Sequence[Any], namespace: Any = None) -> dict[str, Offered]:
    """By flat name. Hosted tools, such as `web_search`, are left out."""
    found: dict[str, Offered] = {}
    for tool in tools:
        kind = tool.get("type", "function") if isinstance(tool, dict) else None
        if kind in ("namespace", TOOLS_ITEM) and isinstance(tool.get("tools"), list):
            found |= read_tools(tool["tools"], tool.get("name"))
        elif kind in ("function", "custom"):
            own = tool["function"] if isinstance(tool.get("function"), dict) else tool
            names = {"name": own.get("name")} | ({"namespace": namespace} if namespace else {})
            if not all(isinstance(name, str) and name for name in names.values()):
                raise ApiError(400, 'A tool has no name. Write it like {"type": "function", "name": "search"}.')
            description, parameters = content_text(own.get("description")), own.get("parameters")
            if kind == "custom":
                parameters = _FREE_TEXT
                if isinstance(form := own.get("format"), dict) and form.get("definition"):
                    description += f"\n\n`input` follows this grammar:\n{content_text(form['definition'])}"
            parameters = parameters or {"type": "object", "properties": {}}
            function: Json = {"name": flat_name(names), "description": description, "parameters": parameters}
            found[function["name"]] = Offered(function, names, kind == "custom")
    return found


def read_items(items: Sequence[Json]) -> list[Json]:
    """The items of one reply (reasoning, text and calls) become one message again."""
    messages: list[Json] = []

    def reply(new: bool = False) -> Json:
        if new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
        return messages[-1]

    kind = None
    for at, item in enumerate(items):
        before, kind = kind, item.get("type") or ("message" if "role" in item else "item_reference")
        if kind == "message" and item.get("role") == "assistant":
            reply(new=before == "message")["content"] += content_text(item.get("content"))
        elif kind == "message":
            if item.get("role") not in ("user", "system", "developer"):
                raise ApiError(400, f"input.{at}.role must be user, assistant, system or developer.")
            messages.append({"role": item["role"], "content": content_text(item.get("content"))})
        elif kind == "reasoning":
            text = content_text(item.get("content")) or _unseal(item.get("encrypted_content"))
            if text := text or content_text(item.get("summary")):
                reply()["reasoning_content"] += text
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            reply()["tool_calls"].append({"id": item.get("call_id"), "name": flat_name(item), "arguments": arguments})
        elif kind in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif kind == "agent_message":
            author = content_text(item.get("author")) or "another agent"
            messages.append(
                {"role": "user", "content": f"[message from {author}]\n{content_text(item.get('content'))}"}
            )
        elif kind != TOOLS_ITEM:
            messages.append({"role": "user", "content": f"[{content_text(kind):.40} omitted]"})
    return messages
