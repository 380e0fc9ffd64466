"""Anthropic's tools that the client runs. A request gives only their type, so their schemas are here."""

import json
from collections.abc import Iterator
from typing import Any

from hotset.server.apis.common.offers import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    Offered,
    described,
    function,
    list_of,
    one_of,
    record,
)
from hotset.server.protocol.wire import Json
from hotset.text.conversation.messages import content_text

_POINT = described(list_of(INTEGER), "[x, y], in pixels")
_REGION = described(list_of(INTEGER), "[left, top, right, bottom], in pixels")
_DIRECTION = one_of("up", "down", "left", "right")
_CLICKS = ("left_click", "right_click", "middle_click", "double_click", "triple_click")
_EDITS = {
    "view_range": described(list_of(INTEGER), "For view: the first and last line, counted from 1; -1 is the end"),
    "file_text": described(TEXT, "For create: the whole file"),
    "old_str": described(TEXT, "For str_replace: text that occurs exactly once in the file"),
    "new_str": described(TEXT, "For str_replace: what takes its place"),
    "insert_line": described(INTEGER, "For insert: the line after which the text goes; 0 is the top"),
}
_INSERT_TEXT = {"insert_text": described(TEXT, "For insert: the text")}

# A toolset's members, each with its description, its required arguments and its optional ones.
Members = dict[str, tuple[str, Json, Json]]

_COMPUTER: Members = {
    "screenshot": ("Takes a picture of the screen.", {}, {}),
    "zoom": ("Takes a closer picture of a region.", {"region": _REGION}, {}),
    "cursor_position": ("Says where the pointer is.", {}, {}),
    "mouse_move": ("Moves the pointer.", {"coordinate": _POINT}, {}),
    **{name: ("Clicks, with the keys in text held.", {}, {"coordinate": _POINT, "text": TEXT}) for name in _CLICKS},
    "left_click_drag": ("Drags between points.", {"start_coordinate": _POINT, "coordinate": _POINT}, {"text": TEXT}),
    "left_mouse_down": ("Presses the left button.", {}, {}),
    "left_mouse_up": ("Releases the left button.", {}, {}),
    "scroll": (
        "Turns the wheel.",
        {"scroll_direction": _DIRECTION, "scroll_amount": INTEGER},
        {"coordinate": _POINT, "text": TEXT},
    ),
    "type": ("Types text.", {"text": TEXT}, {}),
    "key": ("Presses keys, such as ctrl+s.", {"text": TEXT}, {"repeat": INTEGER}),
    "hold_key": ("Holds keys for some seconds.", {"text": TEXT, "duration": INTEGER}, {}),
    "wait": ("Waits for some seconds.", {"duration": INTEGER}, {}),
}

_PIXEL = record({"type": one_of("coordinate"), "x": INTEGER, "y": INTEGER})
_ELEMENT = record({"type": one_of("ref"), "ref": described(TEXT, "From read_page or find")})
_TARGET = {"target": {"anyOf": [_PIXEL, _ELEMENT]}}
_IN_TAB: Members = {
    "navigate": ("Opens a URL.", {"url": TEXT}, {}),
    "get_page_text": ("Gives the page's text.", {}, {}),
    "read_page": (
        "Lists the page's elements, with their refs.",
        {},
        {"filter": one_of("all", "interactive"), "depth": INTEGER, "ref": TEXT},
    ),
    "find": ("Finds elements by a description.", {"query": TEXT}, {}),
    "form_input": ("Sets a field.", {"target": _ELEMENT, "value": {"type": ["string", "number", "boolean"]}}, {}),
    **{name: ("Clicks.", _TARGET, {"modifiers": TEXT}) for name in _CLICKS},
    "hover": ("Rests the pointer on a target.", _TARGET, {}),
    "mouse_move": ("Moves the pointer.", {"target": _PIXEL}, {}),
    "left_click_drag": ("Drags between points.", {"from": _PIXEL, "target": _PIXEL}, {}),
    "left_mouse_down": ("Presses the left button.", {"target": _PIXEL}, {}),
    "left_mouse_up": ("Releases the left button.", {"target": _PIXEL}, {}),
    "scroll": ("Turns the wheel.", {"target": _PIXEL, "scroll_direction": _DIRECTION}, {"scroll_amount": INTEGER}),
    "scroll_to": ("Brings an element into view.", {"target": _ELEMENT}, {}),
    **{name: _COMPUTER[name] for name in ("type", "key", "screenshot", "zoom")},
    "hold_key": ("Holds keys for some seconds.", {"text": TEXT, "duration": NUMBER}, {}),
    "wait": ("Waits for some seconds.", {"duration": NUMBER}, {}),
    "read_console": ("Gives the console's messages.", {}, {}),
    "read_network": ("Lists the page's requests.", {}, {}),
    "javascript_exec": ("Runs JavaScript in the page.", {"text": TEXT}, {}),
    "file_upload": ("Attaches files.", {"target": _ELEMENT}, {"paths": list_of(TEXT), "document_ids": list_of(TEXT)}),
}
_BROWSER: Members = {
    **{name: (text, required, optional | {"tab_id": TEXT}) for name, (text, required, optional) in _IN_TAB.items()},
    "list_tabs": ("Lists the tabs.", {}, {}),
    "new_tab": ("Opens a tab.", {}, {}),
    "switch_tab": ("Goes to a tab.", {"tab_id": TEXT}, {}),
    "close_tab": ("Closes a tab.", {"tab_id": TEXT}, {}),
}
_TOOLSETS = {"computer_toolset": ("computer", _COMPUTER), "browser_toolset": ("browser", _BROWSER)}
_OFF_BY_DEFAULT = ("read_console", "read_network", "javascript_exec", "file_upload")


def member_name(toolset: Any, name: Any) -> Any:
    """Gives the name by which the model calls a tool, which may be a member of a toolset."""
    return f"{toolset}__{name}" if toolset else name


def read_tool(tool: Json) -> list[Offered]:
    """Gives the functions that stand for a tool. A hosted tool has none."""
    family, _, version = str(tool.get("type") or "custom").rpartition("_")
    if family in _TOOLSETS:
        return list(_members(*_TOOLSETS[family], tool.get("configs")))
    if family in _BUILT_IN:
        default_name, describe = _BUILT_IN[family]
        description, schema = describe(tool, version)
        name = tool.get("name") or default_name
    elif version == "custom" or "input_schema" in tool:
        description = content_text(tool.get("description"))
        schema = tool.get("input_schema", {})
        name = tool.get("name")
    else:
        return []
    if examples := tool.get("input_examples"):
        description += f"\n\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
    return [Offered(function(name, description, schema, tool.get("strict")), names={"name": name})]


def _members(toolset: str, members: Members, configs: Any) -> Iterator[Offered]:
    for name, (description, required, optional) in members.items():
        config = configs.get(name) if isinstance(configs, dict) else None
        enabled = config.get("enabled") if isinstance(config, dict) else None
        if enabled or (enabled is None and name not in _OFF_BY_DEFAULT):
            offered = function(member_name(toolset, name), description, record(required, optional))
            yield Offered(offered, "member", {"name": name, "toolset_name": toolset})


def _bash(tool: Json, version: str) -> tuple[str, Json]:
    options = {"command": TEXT, "restart": described(BOOLEAN, "Start a fresh shell, in place of a command")}
    return "Runs a command in a bash shell, which keeps its state between calls.", record({}, options)


def _text_editor(tool: Json, version: str) -> tuple[str, Json]:
    commands = ["view", "create", "str_replace", "insert"] + (["undo_edit"] if version < "20250429" else [])
    inserted = {"new_str": described(TEXT, "For str_replace and insert: the new text")}
    options = _EDITS | (_INSERT_TEXT if version >= "20250728" else inserted)
    description = "Views, creates and edits text files. Viewing a folder lists it."
    return description, record({"command": one_of(*commands), "path": TEXT}, options)


def _memory(tool: Json, version: str) -> tuple[str, Json]:
    commands = one_of("view", "create", "str_replace", "insert", "delete", "rename")
    paths = {
        "path": described(TEXT, "For every command but rename; it starts with /memories"),
        "old_path": described(TEXT, "For rename"),
        "new_path": described(TEXT, "For rename"),
    }
    description = (
        "Reads and writes your notes, which are files under /memories that outlast this conversation. "
        "View that folder before you start a task, and save what you will need later."
    )
    return description, record({"command": commands}, paths | _EDITS | _INSERT_TEXT)


def _computer(tool: Json, version: str) -> tuple[str, Json]:
    lacking = set() if tool.get("enable_zoom") else {"zoom"}
    if version < "20250124":
        lacking |= {"triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key", "wait"}
    actions = {name: member for name, member in _COMPUTER.items() if name not in lacking}
    options = {key: value for _, required, _ in actions.values() for key, value in required.items()}
    size = f"{tool.get('display_width_px')} by {tool.get('display_height_px')} pixels"
    description = f"Uses the mouse and keyboard of a computer whose screen is {size}."
    return description, record({"action": one_of(*actions)}, options)


def _wait(tool: Json, version: str) -> tuple[str, Json]:
    limit = f" It waits for {tool['max_wait_seconds']} seconds at most." if tool.get("max_wait_seconds") else ""
    return f"Waits until a call that is still running has a result.{limit}", record({}, {"timeout_seconds": INTEGER})


# By type, less its date: the usual name, and what gives the description and the schema.
_BUILT_IN = {
    "bash": ("bash", _bash),
    "text_editor": ("str_replace_based_edit_tool", _text_editor),
    "memory": ("memory", _memory),
    "computer": ("computer", _computer),
    "wait": ("wait", _wait),
}
