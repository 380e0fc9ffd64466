"""The Responses API's tools that the client runs, and the items in which their calls travel."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from hotset.server.apis.common.offers import (
    INTEGER,
    TEXT,
    Offered,
    custom_function,
    described,
    function,
    list_of,
    one_of,
    record,
)
from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.fields import Ignored, unsupported
from hotset.server.protocol.wire import Json
from hotset.text.conversation.messages import content_text

MAX_NAMESPACE = 256  # characters; the name is repeated in each member's

# The type of a call's item, and the name by which the model knows its tool.
BUILT_IN_CALLS = {f"{name}_call": name for name in ("shell", "local_shell", "apply_patch", "computer", "tool_search")}

_SHELL = record({"commands": list_of(TEXT)}, {"timeout_ms": INTEGER, "max_output_length": INTEGER})
_LOCAL_SHELL = record(
    {"command": described(list_of(TEXT), 'The program and its arguments, such as ["bash", "-lc", "ls"]')},
    {
        "env": {"type": "object", "additionalProperties": TEXT, "default": {}},
        "working_directory": TEXT,
        "timeout_ms": INTEGER,
    },
)
_DIFF = (
    "For create_file, the file's lines, each after a +. For update_file, hunks that each start with a line @@, and "
    "whose lines start with a space (unchanged), - (removed) or + (added). For delete_file, nothing."
)
_APPLY_PATCH = record(
    {"type": one_of("create_file", "update_file", "delete_file"), "path": TEXT}, {"diff": described(TEXT, _DIFF)}
)
_POINT = {"x": INTEGER, "y": INTEGER}
_ACTIONS: dict[str, Json] = {
    "click": {"button": one_of("left", "right", "wheel", "back", "forward"), **_POINT},
    "double_click": _POINT,
    "drag": {"path": list_of(record(_POINT))},
    "keypress": {"keys": list_of(TEXT)},
    "move": _POINT,
    "screenshot": {},
    "scroll": {**_POINT, "scroll_x": INTEGER, "scroll_y": INTEGER},
    "type": {"text": TEXT},
    "wait": {},
}
_ACTION = {"anyOf": [record({"type": one_of(name), **fields}) for name, fields in _ACTIONS.items()]}


def flat_name(item: Json) -> str:
    """Gives the name by which the model calls a tool, which may be a member of a namespace."""
    namespace = content_text(item.get("namespace"))
    name = content_text(item.get("name"))
    return f"{namespace.removesuffix('__')}__{name}" if namespace and name else name


def read_tools(tools: Sequence[Any], ignored: Ignored, namespace: Json | None = None) -> Iterator[Offered]:
    """Gives the functions that stand for tools. Hosted ones, such as `web_search`, are left out."""
    namespace = namespace or {}
    for tool in tools:
        if not isinstance(tool, dict):
            raise ApiError(400, 'A tool is not an object. Write it like {"type": "function", "name": "search"}.')
        kind = tool.get("type") or "function"
        if kind == "namespace" and isinstance(tool.get("tools"), list):
            if len(content_text(tool.get("name"))) > MAX_NAMESPACE:
                raise ApiError(400, f"A namespace's name is over the limit of {MAX_NAMESPACE} characters. Shorten it.")
            yield from read_tools(tool["tools"], ignored, tool)
        elif kind in ("function", "custom"):
            yield _own_tool(kind, tool, namespace)
            namespace = {"name": namespace.get("name")}  # its description goes with the first member alone
        elif built_in := _built_in(kind, tool):
            yield built_in
        else:
            ignored.note("the hosted tool", kind)


def _own_tool(kind: str, tool: Json, namespace: Json) -> Offered:
    own = tool[kind] if isinstance(tool.get(kind), dict) else tool
    names = {"name": own.get("name")} | ({"namespace": namespace["name"]} if namespace.get("name") else {})
    if not all(isinstance(name, str) and name for name in names.values()):
        raise ApiError(400, 'A tool has no name. Write it like {"type": "function", "name": "search"}.')
    lines = [content_text(namespace.get("description")), content_text(own.get("description"))]
    if own.get("output_schema"):
        lines.append(f"Its result follows this schema: {json.dumps(own['output_schema'], ensure_ascii=False)}")
    description = "\n\n".join(filter(None, lines))
    if kind == "custom":
        return Offered(custom_function(flat_name(names), own | {"description": description}), kind, names)
    return Offered(function(flat_name(names), description, own.get("parameters"), own.get("strict")), kind, names)


def _built_in(kind: Any, tool: Json) -> Offered | None:
    match kind:
        case "shell":
            environment = tool.get("environment") or {"type": "local"}
            if not isinstance(environment, dict) or environment.get("type") != "local":
                return None  # a container of the vendor's
            description = "Runs shell commands on the user's machine, one after another."
            if skills := environment.get("skills"):
                description += (
                    f"\n\nSkills, each with a SKILL.md to read first: {json.dumps(skills, ensure_ascii=False)}"
                )
            return Offered(function(kind, description, _SHELL), kind)
        case "local_shell":
            return Offered(function(kind, "Runs a program on the user's machine.", _LOCAL_SHELL), kind)
        case "apply_patch":
            return Offered(function(kind, "Creates, changes or deletes one file.", _APPLY_PATCH), kind)
        case "computer":
            schema = record({"actions": list_of(_ACTION)})
            return Offered(function(kind, "Uses a computer's mouse and keyboard.", schema), kind)
        case "computer_use_preview" | "computer_use":
            screen = f"{tool.get('environment')}, {tool.get('display_width')} by {tool.get('display_height')} pixels"
            description = f"Uses a computer's mouse and keyboard ({screen})."
            return Offered(function("computer", description, record({"action": _ACTION})), "computer")
        case "tool_search" if tool.get("execution") == "client":
            description = tool.get("description") or "Finds more tools."
            return Offered(function(kind, description, tool.get("parameters") or record({"query": TEXT})), kind)
        case "video_read" if tool.get("execution") == "client":
            raise unsupported("The tool video_read", "this server's models read only text. Leave it out")
    return None


def read_choice(choice: Any, offers: dict[str, Offered]) -> Any:
    """Gives `tool_choice` with the names that the model knows."""
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)}:
            names = (_chosen_name(tool, offers) for tool in tools)
            return choice | {"tools": [{"name": name} for name in names if name is not None]}
        case {"type": str(kind)}:
            if (name := _chosen_name(choice, offers)) is None:
                raise ApiError(400, f"tool_choice names {kind!r:.80}, a hosted tool, and this server runs none.")
            return {"name": name}
    return choice


def _chosen_name(choice: Any, offers: dict[str, Offered]) -> str | None:
    """Gives the name of the tool that a choice means, or None for a hosted tool."""
    if not isinstance(choice, dict):
        return content_text(choice)
    kind = content_text(choice.get("type")) or "function"
    if kind in ("function", "custom"):
        return flat_name(choice[kind] if isinstance(choice.get(kind), dict) else choice)
    name = "computer" if kind.startswith("computer") else kind
    return name if name in offers else None


def call_fields(kind: str, arguments: Json) -> Json:
    """Gives the fields that hold a built-in tool's arguments in the item of its call."""
    match kind:
        case "shell":
            return {"action": arguments}
        case "local_shell":
            return {"action": {"type": "exec", "env": {}} | arguments}
        case "apply_patch":
            blank = {} if arguments.get("type") == "delete_file" else {"diff": ""}
            return {"operation": arguments | blank | arguments}
        case "computer":
            actions = {key: arguments[key] for key in ("action", "actions") if key in arguments}
            return actions | {"pending_safety_checks": []}
    return {"arguments": arguments, "execution": "client"}


def call_arguments(kind: str, item: Json) -> Any:
    """Undoes `call_fields`. Clients add nulls, which the model never wrote."""
    if kind == "computer":
        return {key: _without_nulls(item[key]) for key in ("action", "actions") if item.get(key)}
    arguments = _without_nulls(item.get({"apply_patch": "operation", "tool_search": "arguments"}.get(kind, "action")))
    if kind == "local_shell" and isinstance(arguments, dict):
        return {key: value for key, value in arguments.items() if key != "type" and value != {}}
    return arguments


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
