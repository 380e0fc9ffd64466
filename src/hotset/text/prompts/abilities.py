"""Finds out what a template shows of a conversation, by trying small ones."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotset.text.conversation.style import Style

Turn = dict[str, Any]  # a message as a template sees it, escaped
Render = Callable[[list[Turn], list[Turn] | None], str | None]  # of turns and tools; None if they are refused


@dataclass(frozen=True)
class Abilities:
    """What a template shows of its own accord. With none, it gets only user and assistant text, by turns."""

    system: bool = False
    later_system: bool = False  # where it stands
    repeats: bool = False  # two turns of one role in a row
    any_opening: bool = False  # the assistant speaks first
    no_user: bool = False
    empty_replies: bool = False
    names: bool = False  # of users
    reasoning: bool = False
    tools: bool = False
    whole_schemas: bool = False  # of tools, and not only each parameter's type and description
    type_lists: bool = False  # it prints a list of one type as that type, whatever it says
    calls: bool = False
    parallel_calls: bool = False
    text_with_calls: bool = False
    results: bool = False
    stray_results: bool = False  # with no call before them
    user_after_results: bool = False


def probe(render: Render, style: Style) -> Abilities:
    """Finds a template's abilities.

    A template has an ability if it accepts a conversation that needs it, and shows every word.
    """
    offered = [_tool("f", {"key": {"type": "string", "description": ""}})]

    def shows(roles: str, calls: int = 0, tools: list[Turn] | None = None, second: Turn | None = None) -> bool:
        turns = _turns(roles, calls, style)
        if second:
            turns[1] |= second
        text = render(turns, tools or (offered if calls or "tool" in roles else None))
        return text is not None and all(word in text for word in re.findall(r"word\d+x", json.dumps([turns, tools])))

    later = render(_turns("system user assistant system user", 0, style), None) or ""
    plain = {"word20x": {"type": "string", "description": "word21x"}}
    tools = style.native and shows("user", tools=[_tool("word22x", plain, "word23x"), _tool("word24x", plain)])
    union = {"anyOf": [{"type": "object", "properties": plain}, {"$ref": "#/$defs/a"}], "description": ""}
    nested = _tool("f", {"key": union, "other": {"type": "string", "description": "", "pattern": "word25x"}})
    nested["function"]["parameters"]["$defs"] = {"a": {"const": "word26x"}}
    calls = style.native and shows("user assistant", calls=1)
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "word27x")
    return Abilities(
        system=shows("system user"),
        later_system=re.findall(r"word(\d)x", later) == list("01234"),
        repeats=shows("user user assistant assistant user"),
        any_opening=shows("assistant user"),
        no_user=shows("system"),
        empty_replies=shows("user assistant user", second={"content": ""}),
        names="word28x" in (render([{"role": "user", "content": "a", "name": "word28x"}], None) or ""),
        reasoning=shows("user assistant tool" if calls else "user assistant", calls=int(calls), second=thought),
        tools=tools,
        whole_schemas=tools and shows("user", tools=[nested]),
        type_lists=tools and "key?: word29x," in (render(_turns("user", 0, style), [_tool("f", _LISTED)]) or ""),
        calls=calls,
        parallel_calls=calls and shows("user assistant", calls=2),
        text_with_calls=calls and shows("user assistant tool assistant user", calls=1, second={"content": "word1x"}),
        results=style.native and shows("user assistant tool", calls=int(calls)),
        stray_results=style.native and shows("user assistant tool") and shows("user assistant tool assistant user"),
        user_after_results=shows("user assistant tool user", calls=int(calls)),
    )


_LISTED = {"key": {"type": ["word29x"]}}


def _tool(name: str, properties: Turn, description: str = "") -> Turn:
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _turns(roles: str, calls: int, style: Style) -> list[Turn]:
    """Builds a conversation for a probe.

    The second turn makes the calls, and every result answers the first of them.
    """
    turns: list[Turn] = [{"role": role, "content": f"word{index}x"} for index, role in enumerate(roles.split())]
    for turn in turns:
        if turn["role"] == "tool":
            turn |= {"tool_call_id": style.call_id("abcdefgh0"), "name": "f"}
    if calls:
        functions = [{"name": "f", "arguments": {"key": f"word1{index}x"}} for index in range(calls)]
        listed = [
            {"id": style.call_id(f"abcdefgh{index}"), "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
        turns[1] |= {"content": "", "tool_calls": listed}
    return turns
