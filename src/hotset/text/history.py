"""Fits a conversation to what one template can show, so that no turn is lost and none is refused."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from hotset.host.errors import HotsetError
from hotset.text.messages import Message, ToolCall
from hotset.text.shield import Shield
from hotset.text.style import CALL, END_CALL, END_KEY, END_THINK, END_VALUE, KEY, THINK, VALUE, Style
from hotset.text.tools import Tool, dump, parse_object

Turn = dict[str, Any]  # a message as a template sees it, shielded


class Arguments(dict[str, Any]):
    """A call's arguments, for which `tojson` gives the text that the model wrote."""

    _written: str  # the underscore hides it from templates


@dataclass(frozen=True)
class Abilities:
    """What a template shows of its own accord. With none, it gets only user and assistant text, by turns."""

    system: bool = False
    later_system: bool = False
    repeats: bool = False  # two turns of one role in a row
    any_opening: bool = False  # the assistant speaks first
    no_user: bool = False
    tools: bool = False
    calls: bool = False
    parallel_calls: bool = False
    results: bool = False
    stray_results: bool = False  # with no call before them


def probe(render: Callable[[list[Turn], list[Turn] | None], str], style: Style) -> Abilities:
    """Tries small conversations. A template has an ability if it accepts one and shows every word of it."""

    def shows(roles: str, calls: int = 0, tools: list[Turn] | None = None) -> bool:
        turns: list[Turn] = [{"role": role, "content": f"word{at}"} for at, role in enumerate(roles.split())]
        if calls:
            functions = [{"name": "f", "arguments": {"key": f"word{at + 5}"}} for at in range(calls)]
            listed = [{"id": "abcdefghi", "type": "function", "function": function} for function in functions]
            turns[1] |= {"content": "", "tool_calls": listed}
        try:
            text = render(turns, tools)
        except HotsetError:
            return False
        return all(word in text for word in re.findall(r"word\d", dump([turns, tools])))

    function = {"name": "word9", "description": "", "parameters": {"type": "object", "properties": {}}}
    calls = style.native and shows("user assistant", calls=1)
    return Abilities(
        system=shows("system user"),
        later_system=shows("system user assistant system user"),
        repeats=shows("user user assistant assistant user"),
        any_opening=shows("assistant user"),
        no_user=shows("system"),
        tools=style.native and shows("user", tools=[{"type": "function", "function": function}]),
        calls=calls,
        parallel_calls=calls and shows("user assistant", calls=2),
        results=style.native and shows("user assistant tool", calls=int(calls)),
        stray_results=style.native and shows("user assistant tool"),
    )


def split_think(message: Message) -> Message:
    """Some clients send reasoning back inside the content."""
    if message.role != "assistant" or message.reasoning_content or not message.content.lstrip().startswith(THINK):
        return message
    reasoning, _, content = message.content.lstrip().removeprefix(THINK).partition(END_THINK)
    return replace(message, reasoning_content=reasoning.strip("\n"), content=content.lstrip("\n"))


class History:
    """Every change depends only on a turn and its neighbours, so a longer conversation keeps the same beginning."""

    def __init__(self, style: Style, can: Abilities, shield: Shield) -> None:
        self._style, self._can, self._shield = style, can, shield

    def fit(self, messages: Sequence[Message], tools: Mapping[str, Tool]) -> tuple[list[Turn], list[Turn] | None]:
        """The template's `messages` and `tools`."""
        can = self._can
        messages = _results_in_order(messages)
        if can.calls and not can.parallel_calls:
            messages = _one_call_a_turn(messages)
        turns: list[Turn] = []
        for message in messages:
            self._append(turns, self._turn(message, turns))
        definitions = [self._definition(tool) for tool in tools.values()]
        if definitions and not can.tools:
            if turns and turns[0]["role"] == "system":
                turns[0]["content"] += "\n\n" + self._explain(definitions)
            else:
                turns.insert(0, {"role": "system", "content": self._explain(definitions)})
        if turns and turns[0]["role"] == "system" and not can.system:
            turns[0]["role"] = "user"
            if len(turns) > 1 and turns[1]["role"] == "user":
                turns[0]["content"] += "\n\n" + turns.pop(1)["content"]
        roles = [turn["role"] for turn in turns if turn["role"] != "system"]
        if (roles[:1] == ["assistant"] and not can.any_opening) or (
            "user" not in roles and not (can.no_user and turns)
        ):
            turns.insert(int(bool(turns) and turns[0]["role"] == "system"), {"role": "user", "content": ""})
        return turns, definitions if definitions and can.tools else None

    def _append(self, turns: list[Turn], turn: Turn) -> None:
        last, role = turns[-1] if turns else {}, turn["role"]
        alone = self._can.later_system if role == "system" else self._can.repeats or role == "tool"
        if last.get("role") == role and not alone and "tool_calls" not in last:
            turns[-1] = turn | {"content": last["content"] + "\n\n" + turn["content"]}
        else:
            turns.append(turn)

    def _turn(self, message: Message, before: list[Turn]) -> Turn:
        can, content = self._can, self._shield.text(message.content)
        last = before[-1] if before else {"role": "system"}
        if message.role == "assistant":
            return self._assistant(split_think(message) if self._style.thinks else message)
        if message.role == "system" and not (can.later_system or last["role"] == "system"):
            return {"role": "user", "content": f"<system>\n{content}\n</system>"}
        if message.role != "tool":
            return {"role": message.role, "content": content}
        if can.results and (can.stray_results or last["role"] == "tool" or "tool_calls" in last):
            names = {"tool_call_id": message.tool_call_id, "name": message.name}
            return {"role": "tool", "content": content} | {k: self._shield.text(v) for k, v in names.items() if v}
        return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}

    def _assistant(self, message: Message) -> Turn:
        text = self._shield.text
        turn: Turn = {"role": "assistant", "content": text(message.content)}
        if message.reasoning_content:
            turn["reasoning_content"] = turn["thinking"] = text(message.reasoning_content)
        if not message.tool_calls:
            return turn
        calls: list[Turn] = [
            {"id": text(call.id), "type": "function", "function": self._function(call)} for call in message.tool_calls
        ]
        if not self._can.calls:
            return turn | {"content": self._spell(turn["content"], [call["function"] for call in calls])}
        if self._style.kind == "harmony" and turn["content"] and "thinking" in turn:  # its template takes only one
            turn["content"] = turn.pop("thinking") + "\n\n" + turn["content"]
        return turn | {"tool_calls": calls}

    def _function(self, call: ToolCall) -> Turn:
        written, value = call.arguments.strip(), parse_object(call.arguments)
        try:
            arguments = Arguments(self._shield.value(value or {}))
        except HotsetError:  # nested too deeply
            value = None
        if value is None:
            written, arguments = dump({"raw": call.arguments}), Arguments(raw=self._shield.text(call.arguments))
        arguments._written = self._shield.text(written)
        return {"name": self._shield.text(call.name), "arguments": arguments}

    def _spell(self, content: str, functions: list[Turn]) -> str:
        """Calls as the model writes them, for a template that does not."""
        if self._style.kind == "glm":
            return "\n".join(filter(None, [content, *(_glm_call(one["name"], one["arguments"]) for one in functions)]))
        calls = []
        for function in functions:
            fields = [f'"name": {dump(function["name"])}', f'"arguments": {function["arguments"]._written}']
            calls.append("{" + ", ".join(fields[::-1] if self._style.name_last else fields) + "}")
        if self._style.kind == "granite":
            return f"{content}{self._style.openers[0]}[{', '.join(calls)}]"
        return "\n".join(filter(None, [content, *(f"{CALL}\n{call}\n{END_CALL}" for call in calls)]))

    def _definition(self, tool: Tool) -> Turn:
        definition: Turn = self._shield.value(tool.definition)
        if self._style.kind == "harmony":  # its template adds these to strings without looking
            function = definition["function"]
            function["description"] = str(function.get("description") or "")
            for schema in function["parameters"]["properties"].values() if tool.properties else ():
                if isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf")) and "default" in schema:
                    schema["default"] = default if isinstance(default := schema["default"], str) else dump(default)
        return definition

    def _explain(self, definitions: list[Turn]) -> str:
        listing = "\n".join(json.dumps(definition, ensure_ascii=False) for definition in definitions)
        explanation = f"# Tools\n\nYou can call these functions:\n{listing}"
        if self._style.kind == "glm":
            return f"{explanation}\n\nTo call one, write:\n{_glm_call('function_name', {'parameter_name': 'value'})}"
        if self._style.kind not in ("json", "xml"):
            return explanation
        example = '{"name": "function_name", "arguments": {"parameter_name": "value"}}'
        return f"{explanation}\n\nTo call one, write:\n{CALL}\n{example}\n{END_CALL}"


def _glm_call(name: str, arguments: Mapping[str, Any]) -> str:
    values = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in arguments.items()
    }
    pairs = "".join(f"{KEY}{key}{END_KEY}\n{VALUE}{value}{END_VALUE}\n" for key, value in values.items())
    return f"{CALL}{name}\n{pairs}{END_CALL}"


def _results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Clients send results as they finish, but templates show no ids, so a model can only pair them by place."""
    out: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        calls = out[-1].tool_calls if are_results and out else ()
        places = {call.id: at for at, call in enumerate(calls)}
        out += sorted(run, key=lambda result: places.get(result.tool_call_id, len(calls)))
    return out


def _one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Each call in a turn of its own, followed by its result."""
    out: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(message.tool_calls) < 2:
            out.append(message)
            continue
        results = []
        while at < len(messages) and messages[at].role == "tool":
            results.append(messages[at])
            at += 1
        ids = {call.id for call in message.tool_calls}
        for index, call in enumerate(message.tool_calls):
            out.append(replace(message if index == 0 else Message("assistant"), tool_calls=(call,)))
            for result in results:
                if result.tool_call_id == call.id or result.tool_call_id not in ids:
                    out.append(result)
                    results.remove(result)
                    break
        out += results
    return out
