"""Grammars in llguidance's Lark dialect, for JSON answers and for calls in each style."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hotset.text.style import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END_CALL,
    END_FUNCTION,
    END_KEY,
    END_PARAMETER,
    END_VALUE,
    FUNCTION,
    KEY,
    MESSAGE,
    PARAMETER,
    START,
    VALUE,
    Style,
)
from hotset.text.tools import Schema, Tool

ANY_OBJECT: Schema = {"type": "object"}

_MAX_PROPERTIES = 64  # a rule's parameter has one bit for each
_DEFINITIONS = ("$defs", "definitions")
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", *_DEFINITIONS}
_IDLE_KEYWORDS = (("propertyNames", {"type": "string"}), ("uniqueItems", False))  # Zod writes the first for a record
_XML_TEXT = r"xml_text[lazy]: /(?s:.*)<\/parameter>\n/"
_GLM_TEXT = r"glm_text[lazy]: /(?s:.*)<\/arg_value>/"


def _quote(text: str) -> str:
    """A JSON string is also a Lark literal."""
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """White space is fixed to what templates write. So a model cannot pad for ever, and its echo matches."""

    def __init__(self, style: Style, tags: Mapping[str, int]) -> None:
        self._style, self._tags = style, tags
        self._comma, self._colon = (",", ":") if style.kind == "harmony" else (", ", ": ")
        self._lines: list[str] = []
        self._values: dict[str, str] = {}

    def reply(self, tools: Sequence[Tool], parallel: bool, schema: Schema | None, may_answer: bool) -> str:
        """What follows the reasoning: calls, or JSON of the schema. For Harmony, any one message."""
        calls = self._rule(" | ".join(map(self._call, tools))) if tools else None
        answer = (
            self._value(_without_idle_keywords(schema), lenient=False) if schema is not None and may_answer else None
        )
        if self._style.kind == "harmony":
            start = self._harmony(calls, answer, may_answer)
        else:
            start = f"/\\n{{1,2}}/? ({' | '.join(filter(None, (calls and self._calls(calls, parallel), answer)))})"
        return "\n".join([f"start: {start}", *self._lines, _XML_TEXT, _GLM_TEXT])

    def _rule(self, body: str) -> str:
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _tag(self, tag: str) -> str:
        return f"<[{self._tags[tag]}]>" if tag in self._tags else _quote(tag)

    def _value(self, schema: Any, lenient: bool = True) -> str:
        options = {"item_separator": self._comma, "key_separator": self._colon, "whitespace_flexible": False}
        options |= {"coerce_one_of": True, "lenient": lenient}
        text = json.dumps({**schema, "x-guidance": options})
        if text not in self._values:
            self._values[text] = self._rule(f"%json {text}")
        return self._values[text]

    def _calls(self, call: str, parallel: bool) -> str:
        if self._style.kind == "granite":
            more = f'(", " {call})*' if parallel else ""
            return f'{self._tag(self._style.openers[0])} "[" {call} {more} "]"'
        if self._style.kind == "glm":  # 4.5 and 4.6 break the line between tags, and 4.7 does not
            block, between = self._rule(f"{self._tag(CALL)} {call} {self._tag(END_CALL)}"), '"\\n"?'
        else:
            block, between = self._rule(f'{self._tag(CALL)} "\\n" {call} "\\n" {self._tag(END_CALL)}'), '"\\n"'
        return f"{block} ({between} {block})*" if parallel else block

    def _harmony(self, calls: str | None, answer: str | None, may_answer: bool) -> str:
        """The rule of a message whose body is free ends with its header."""
        channel, message = self._tag(CHANNEL), self._tag(MESSAGE)
        messages = [f'{channel} "analysis" {message}']
        if answer:
            messages.append(f'{channel} "final" (" " {self._tag(CONSTRAIN)} "json")? {message} {answer}')
        elif may_answer:
            messages.append(f'{channel} ("final" | "commentary") {message}')
        if calls:
            messages.append(f'{channel} "commentary to=functions." {calls}')
        return f'{self._tag(START)} "assistant" ({" | ".join(messages)})'

    def _call(self, tool: Tool) -> str:
        if self._style.kind == "xml":
            return f'{_quote(f"{FUNCTION}{tool.name}>")} "\\n" {self._xml_arguments(tool)} {_quote(END_FUNCTION)}'
        if self._style.kind == "glm":
            return f'{_quote(tool.name)} "\\n"? {self._glm_arguments(tool)}'
        arguments = self._json_arguments(tool)
        if self._style.kind == "harmony":
            return f'{_quote(tool.name + " ")} {self._tag(CONSTRAIN)} "json" {self._tag(MESSAGE)} {arguments}'
        name, key = f'"name": {_quote(tool.name)}', '"arguments": '
        before, after = ("{" + key, f", {name}}}") if self._style.name_last else (f"{{{name}, {key}", "}")
        return f"{_quote(before)} {arguments} {_quote(after)}"

    def _json_arguments(self, tool: Tool) -> str:
        if not _has_plain_properties(tool):
            return self._value({**tool.parameters, "type": "object"})

        def member(key: str) -> str:
            return f"{_quote(_quote(key) + self._colon)} {self._property(tool, key)}"

        return f'"{{" {self._any_order(tool, member, _quote(self._comma))} "}}"'

    def _xml_arguments(self, tool: Tool) -> str:
        if not _has_plain_properties(tool):
            return f'({_quote(PARAMETER)} /[^<>\\n]+/ ">\\n" xml_text)*'

        def member(key: str) -> str:
            head, tail = _quote(f"{PARAMETER}{key}>\n"), _quote(f"\n{END_PARAMETER}\n")
            value = self._bare_value(tool, key)
            return f"{head} ({value}) {tail}" if value else f"{head} xml_text"

        return self._any_order(tool, member, "")

    def _glm_arguments(self, tool: Tool) -> str:
        end = self._tag(END_VALUE)

        def pair(key: str, value: str | None) -> str:
            text = f"/(?s:.*)/ {end}" if END_VALUE in self._tags else "glm_text"
            body = f"({value}) {end}" if value else text
            return f'{self._tag(KEY)} {key} {self._tag(END_KEY)} "\\n"? {self._tag(VALUE)} {body} "\\n"?'

        if not _has_plain_properties(tool):
            return "({})*".format(pair(r"/[^<>\n]+/", None))
        return self._any_order(tool, lambda key: pair(_quote(key), self._bare_value(tool, key)), "")

    def _bare_value(self, tool: Tool, key: str) -> str | None:
        """A value between tags, where a string has no quotes. None if it may be any text."""
        types, choices = tool.types(key), tool.properties[key].get("enum")
        if isinstance(choices, list) and choices and all(isinstance(one, str) and one for one in choices):
            return " | ".join(map(_quote, choices))
        if not types or "string" in types:
            return None
        # Qwen's templates print scalars as Python does.
        python = ['"True"', '"False"'] * ("boolean" in types) + ['"None"'] * ("null" in types)
        return " | ".join([self._property(tool, key), *python])

    def _property(self, tool: Tool, key: str) -> str:
        schema = {word: value for word, value in tool.properties[key].items() if word not in ("description", "title")}
        if "$ref" in json.dumps(schema):
            schema |= {word: tool.parameters[word] for word in _DEFINITIONS if word in tool.parameters}
        return self._value(schema)

    def _any_order(self, tool: Tool, member: Callable[[str], str], separator: str) -> str:
        """Each property at most once. In the schema's order, a model that starts with a later one loses the earlier."""
        required = [key for key in tool.properties if key in tool.parameters.get("required", ())]
        members = [
            self._rule(member(key)) for key in required + [key for key in tool.properties if key not in required]
        ]
        rest = f"rest{len(self._lines)}"
        done = f'"" %if is_ones([0:{len(required)}])' if required else '""'
        more = [f"{separator} {one} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, one in enumerate(members)]
        self._lines.append(f"{rest}::_: " + " | ".join([done, *more]))
        firsts = [f"{one} {rest}::{1 << bit:#x}" for bit, one in enumerate(members)]
        return self._rule(" | ".join(firsts if required else [*firsts, '""']))


def _without_idle_keywords(schema: Any) -> Any:
    """They rule nothing out, but llguidance does not know them and would refuse the schema."""
    if isinstance(schema, list):
        return list(map(_without_idle_keywords, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {word: value for word, value in schema.items() if (word, value) not in _IDLE_KEYWORDS}
    for word, value in kept.items():
        if word in ("properties", *_DEFINITIONS) and isinstance(value, Mapping):
            kept[word] = {name: _without_idle_keywords(one) for name, one in value.items()}
        elif word in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            kept[word] = _without_idle_keywords(value)
    return kept


def _has_plain_properties(tool: Tool) -> bool:
    """Whether the schema is just a list of named properties, so that each can be compiled by itself."""
    schema, required = tool.parameters, tool.parameters.get("required", [])
    text = json.dumps(schema)
    return (
        0 < len(tool.properties) <= _MAX_PROPERTIES
        and all(isinstance(one, Mapping) for one in tool.properties.values())
        and all(word in _PLAIN_KEYWORDS or (word == "additionalProperties" and not schema[word]) for word in schema)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in tool.properties for key in required)
        and text.count('"$ref": "') == sum(text.count(f'"$ref": "#/{word}/') for word in _DEFINITIONS)
    )
