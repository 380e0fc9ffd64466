"""Reads the text of tool calls, in every style. Each takes time in proportion to the text, and none raises."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from hotset.text.conversation import frames
from hotset.text.conversation.messages import ToolCall
from hotset.text.conversation.near_json import children, load, repair
from hotset.text.conversation.style import (
    END_CALL,
    END_FUNCTION,
    END_KEY,
    END_PARAMETER,
    END_VALUE,
    FUNCTION,
    KEY,
    PARAMETER,
    VALUE,
)
from hotset.text.conversation.tools import Tool, dump, json_types, member, schema_types

Tools = Mapping[str, Tool]
Read = tuple[list[ToolCall], str]  # the calls, and the text that follows them

_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ENVELOPE_KEYS = {"id", "type", "index"}  # they say nothing that is lost when they are dropped
_AFTER_JSON = re.compile(r"(?:\s*+[]};])*+(?:\s*+,(?=\s*+\{))?")  # closers too many, and separators
_FRACTION = re.compile(r"[0-9][.eE]")
_MORE_JSON = re.compile(r'\s*+[{,:"]')


def read_calls(opener: str, body: str, tools: Tools, whole: bool, glm: bool = False) -> Read:
    """Gives no calls unless they can be read with nothing lost. `whole` says that no limit cut the text short."""
    start = body.lstrip()[: len(FUNCTION)]
    try:
        if glm:
            return _glm_call(body, tools, whole)
        if opener == FUNCTION or start == FUNCTION:
            return _function_calls(opener + body if opener == FUNCTION else body, tools, whole)
        if opener == frames.NAMED_FUNCTION:
            return _param_call(opener + body, tools, whole)
        if opener == frames.GEMMA_CALL:
            return _named_calls(_gemma_as_json(body), tools, whole, _GEMMA)
        if opener == frames.MINIMAX_CALLS and start.startswith("<"):
            return _xml_calls(body, tools, whole, _INVOKES)
        if opener in (frames.DSML_CALLS, frames.DSML_INVOKE):
            return _xml_calls(body if opener == frames.DSML_CALLS else opener + body, tools, whole, _DSML_INVOKES)
        if opener in _NAMED and not start.startswith(("[", "{")):
            return _named_calls(body, tools, whole, _NAMED[opener])
        return _json_calls("[" + body if opener == frames.FUNCTOOLS else body, tools, whole, bare=not opener)
    except ValueError:
        return [], ""


def read_arguments(text: str, whole: bool) -> str | None:
    """Gives valid JSON for a text that is only a call's arguments."""
    text = _unfenced(text)
    if not text.strip():
        return "{}" if whole else None
    with suppress(ValueError):
        arguments, end = repair(text, close=whole)
        if not text[end:].strip("]} \t\r\n"):
            return _object(arguments)
    return None


def with_integers(arguments: str, tool: Tool) -> str:
    """Respells 10.0 and 1e1 as 10 where only an integer will do, since typed clients refuse the others."""
    return _with_integers(arguments, tool.schema)


def _with_integers(text: str, schema: Any) -> str:
    if text.startswith('"') or not _FRACTION.search(text):
        return text
    if text.startswith("["):
        inner = member(schema, None)
        written = list(children(text))
        respelled = [_with_integers(item, inner) for item in written]
        return text if respelled == written else "[" + ", ".join(respelled) + "]"
    if text.startswith("{"):
        parts = list(children(text))
        keys = parts[::2]
        written = parts[1::2]
        respelled = [_with_integers(one, member(schema, load(key))) for key, one in zip(keys, written, strict=True)]
        members = map(": ".join, zip(keys, respelled, strict=True))
        return text if respelled == written else "{" + ", ".join(members) + "}"
    if schema_types(schema) & {"integer", "number"} == {"integer"}:
        with suppress(ArithmeticError):  # an exponent of twenty digits
            if (number := Decimal(text)) == number.to_integral_value():
                return str(int(number)) if number else "0"
    return text


def _unfenced(text: str) -> str:
    inner = text.strip()
    return inner.removeprefix("```").removeprefix("json").removesuffix("```") if inner.startswith("```") else text


def _object(arguments: str) -> str:
    """Takes valid JSON. Models also write arguments as a string that holds them, and none as null or a list."""
    if arguments.startswith('"'):
        inner = load(arguments).strip() or "{}"
        arguments, end = repair(inner)
        if end < len(inner):
            raise ValueError("text follows the arguments")
    if arguments in ("null", "[]"):
        return "{}"
    if not arguments.startswith("{"):
        raise ValueError("the arguments are not an object")
    return arguments


def _name(written: str, tools: Tools) -> str:
    """Gives the name of the tool that is meant.

    A name that is no tool's is kept, for the client to answer with an error.
    """
    for name in (written, written.strip(), written.strip().removeprefix("functions.")):
        if name in tools:
            return name
    if not written.strip():
        raise ValueError("the name is empty")
    return written.strip()


def _after_json(text: str, offset: int) -> int:
    match = _AFTER_JSON.match(text, offset)
    return match.end() if match else offset


def _json_calls(text: str, tools: Tools, whole: bool, bare: bool) -> Read:
    """Objects that hold a name and arguments, in a list or one after another. `bare` ones have no tag before them."""
    text = _unfenced(text)
    calls: list[ToolCall] = []
    offset = 0
    while not calls or _MORE_JSON.match(text, offset):  # more JSON may be arguments that were closed too soon
        value, end = repair(text, offset, close=whole)
        listed = list(children(value)) if value.startswith("[") else [value]
        if not listed:
            raise ValueError("the list is empty")
        calls += [_json_call(one, tools, bare) for one in listed]
        offset = _after_json(text, end)
    if bare and text[offset:].strip():
        raise ValueError("an untagged call that text follows is only an example")
    return calls, text[offset:]


def _json_call(text: str, tools: Tools, bare: bool) -> ToolCall:
    fields = _fields(text)
    call_id = load(fields.get("id", "null"))
    if fields.get("function", "").startswith("{") and fields.keys() - _ENVELOPE_KEYS == {"function"}:
        fields = _fields(fields["function"])
    key = next((key for key in _ARGUMENT_KEYS if key in fields), None)
    arguments = _object(fields.pop(key)) if key else "{}"
    written = next((fields.pop(word) for word in _NAME_KEYS if word in fields), None)
    name = load(written) if written else _only_fit(arguments, tools) if key == "arguments" and not bare else None
    if not isinstance(name, str) or fields.keys() - _ENVELOPE_KEYS or (bare and not (key and name in tools)):
        raise ValueError("the object is not a call")
    return ToolCall(_name(name, tools), arguments, call_id if isinstance(call_id, str) else "")


def _fields(text: str) -> dict[str, str]:
    if not text.startswith("{"):
        raise ValueError("a call is not an object")
    parts = list(children(text))
    fields = dict(zip(map(load, parts[::2]), parts[1::2], strict=True))
    if 2 * len(fields) < len(parts):
        raise ValueError("a key is repeated")
    return fields


def _only_fit(arguments: str, tools: Tools) -> str | None:
    """Finds the one tool that the arguments fit. Granite at times leaves out the name."""
    keys = load(arguments).keys()
    fits = [name for name, tool in tools.items() if keys <= tool.properties.keys()]
    return fits[0] if len(fits) == 1 else None


@dataclass(frozen=True)
class _Named:
    """Reads a name and then JSON arguments. The head has the groups `name` and `id`."""

    head: re.Pattern[str]
    tail: re.Pattern[str]


def _named(head: str, tail: str = "") -> _Named:
    return _Named(re.compile(rf"\s*+{head}\s*+"), re.compile(tail))


_tag = re.escape
_LLAMA = _named(rf"{FUNCTION}(?P<name>[^<>{{\n]++)>?(?P<id>)", rf"(?:\s*+{END_FUNCTION})?")
_NAMED = {  # by opener
    frames.TOOL_CALLS: _named(
        rf"\A(?P<name>[^][{{\n]++)(?:{_tag(frames.CALL_ID)}(?P<id>[-\w\s]*+))?(?:{_tag(frames.ARGS)}|(?=\{{))"
    ),
    frames.RECIPIENT: _named(r"\A(?P<name>[^\n]++)(?P<id>)"),
    frames.SOLAR_CALLS: _named(
        rf"{_tag(frames.SOLAR_CALL)}(?P<id>[-\w\s]*+){_tag(frames.SOLAR_NAME)}(?P<name>[^<]++){_tag(frames.SOLAR_ARGS)}",
        rf"(?:\s*+{_tag(frames.SOLAR_END_CALL)})?",
    ),
    frames.DEEPSEEK_CALLS: _named(
        # From V3.1 on, the name comes before the separator.
        rf"{frames.DEEPSEEK_CALL}(?:function{frames.DEEPSEEK_SEP}(?!\s*+\{{))?(?P<name>[^<\n]++)(?P<id>)"
        rf"(?:{frames.DEEPSEEK_SEP})?\s*+(?:```(?:json)?)?",
        rf"(?:\s*+```)?(?:\s*+{frames.DEEPSEEK_END_CALL})?",
    ),
    frames.KIMI_CALLS: _named(
        rf"{_tag(frames.KIMI_CALL)}\s*+(?:functions\.)?(?P<name>[^<\n]+?)(?::\d++)?(?P<id>)\s?{_tag(frames.KIMI_ARGS)}",
        rf"(?:\s*+{_tag(frames.KIMI_END_CALL)})?",
    ),
}


_GEMMA = _named(r"call:(?P<name>[^{\n]++)(?P<id>)")
_QUOTE = _tag(frames.GEMMA_QUOTE)
_KEY_PART = r'[^]["{},:<]++'
# A key may hold colons, as `xml:lang` does. Not before a number, though: `{at:12:30}` may be a string without quotes.
_GEMMA_KEY = rf"{_KEY_PART}(?=:)(?:(?::{_KEY_PART})+(?=:\s*+(?:{_QUOTE}|[{{[]|(?:true|false|null)\b)))?"
# One of Gemma's strings, one of JSON's, or a bare key
_GEMMA_PIECE = re.compile(rf'{_QUOTE}(.*?){_QUOTE}|"(?:[^"\\]|\\.)*+"?|(?<=[{{,])\s*+({_GEMMA_KEY}):', re.DOTALL)


def _gemma_as_json(text: str) -> str:
    """Respells the strings and keys in one of Gemma's calls."""

    def respelled(piece: re.Match[str]) -> str:
        if piece[1] is not None:
            return dump(piece[1])
        if piece[2]:
            return " " * (text[piece.start() - 1] == ",") + dump(piece[2].strip()) + ": "
        return piece[0]

    if text.count(frames.GEMMA_QUOTE) % 2:
        raise ValueError("a string is not closed")
    return _GEMMA_PIECE.sub(respelled, text)


def _named_calls(text: str, tools: Tools, whole: bool, form: _Named) -> Read:
    text = text.lstrip()
    calls: list[ToolCall] = []
    offset = 0
    while head := form.head.match(text, offset):
        try:
            arguments, end = _arguments_at(text, head.end(), whole, form)
            calls.append(ToolCall(_name(head["name"], tools), arguments, (head["id"] or "").strip()))
        except ValueError:  # the calls before it stand
            break
        offset = end
    return calls, text[offset:]


def _arguments_at(text: str, offset: int, whole: bool, form: _Named) -> tuple[str, int]:
    """Gives the arguments, and where the call ends."""
    if (tail := form.tail.match(text, offset)) and (tail[0] or (whole and offset == len(text))):
        return "{}", tail.end()
    arguments, end = repair(text, offset, close=whole)
    if _MORE_JSON.match(text, end := _after_json(text, end)):
        raise ValueError("the arguments were closed too soon")
    tail = form.tail.match(text, end)
    return _object(arguments), tail.end() if tail else end


@dataclass(frozen=True)
class _Bare:
    """Reads keys and bare values. It only looks like XML, for nothing in a value is escaped."""

    head: re.Pattern[str]  # of a value; its groups are the key, and in DSML whether the value is a string
    next_head: re.Pattern[str]
    end: re.Pattern[str]  # a closing tag that the next value or the end of the call follows
    margin: str  # around a value, and no part of it
    closer: str = END_PARAMETER


class _Value(NamedTuple):
    key: str
    text: str
    is_string: bool | None = None  # if the model says


_XML = _Bare(
    re.compile(rf"\s*+{PARAMETER}([^<>\n]++)>"),
    re.compile(rf"(?<=\n){PARAMETER}([^<>\n]++)>"),
    re.compile(rf"{END_PARAMETER}(?=\s*+(?:{PARAMETER}|\Z))"),
    "\n",
)
_GLM = _Bare(
    re.compile(rf"\s*+{KEY}([^<>\n]++){END_KEY}\s*+{VALUE}"),
    re.compile(rf"{KEY}([^<>\n]++){END_KEY}\s*+{VALUE}"),
    re.compile(rf"{END_VALUE}(?=\s*+(?:{KEY}|\Z))"),
    "",
)
_MINIMAX = _Bare(
    re.compile(rf'\s*+{frames.NAMED_PARAMETER}([^<>\n]+)">'),
    re.compile(rf'(?<=\n){frames.NAMED_PARAMETER}([^<>\n]+)">'),
    re.compile(rf"{END_PARAMETER}(?=\s*+(?:{frames.NAMED_PARAMETER}|\Z))"),
    "",
)
_DSML_HEAD = rf'{frames.DSML_PARAMETER}([^<>\n]+?)"(?: string="(true|false)")?>'
_DSML = _Bare(
    re.compile(rf"\s*+{_DSML_HEAD}"),
    re.compile(rf"(?<=\n){_DSML_HEAD}"),
    re.compile(rf"{frames.DSML_END_PARAMETER}(?=\s*+(?:{frames.DSML_PARAMETER}|\Z))"),
    "",
    frames.DSML_END_PARAMETER,
)


@dataclass(frozen=True)
class _Blocks:
    """Reads calls that are each a tag with the tool's name, bare values, and a closing tag."""

    head: re.Pattern[str]  # its group is the name
    between: re.Pattern[str]
    end: re.Pattern[str]
    closer: str
    values: _Bare


def _blocks(opener: str, name: str, closer: str, values: _Bare) -> _Blocks:
    head = rf"\s*+{opener}{name}"
    between = rf"(?<={closer})\s*+(?={opener})"
    end = rf"(?:{values.closer}|\A{head})\s*+{closer}"
    return _Blocks(re.compile(head), re.compile(between), re.compile(end), closer, values)


_FUNCTIONS = _blocks(FUNCTION, r"([^<>\n]++)>", END_FUNCTION, _XML)
_INVOKES = _blocks(frames.INVOKE, r'([^<>\n]+)">', frames.END_INVOKE, _MINIMAX)
_DSML_INVOKES = _blocks(frames.DSML_INVOKE, r'([^<>\n]+)">', frames.DSML_END_INVOKE, _DSML)
_GLM_NAME = re.compile(r"\s*+([^<>\n]++)")
_ANY_CLOSER = re.compile(
    f"{END_CALL}|{END_FUNCTION}|{END_PARAMETER}|{END_VALUE}|{frames.END_INVOKE}|</{frames.DSML_TOKEN}"
)
_PARAM_FUNCTION = re.compile(rf'{frames.NAMED_FUNCTION}\s*+name="([^"]++)"\s*+>')
_PARAM = re.compile(
    rf'\s*+{frames.PARAM}\s*+name="([^"]++)"\s*+>(?:<!\[CDATA\[(.*?)\]\]>|(?!<!\[CDATA\[)(.*?)){frames.END_PARAM}',
    re.DOTALL,
)


def _function_calls(text: str, tools: Tools, whole: bool) -> Read:
    """Llama's hold JSON, and Qwen's hold parameters."""
    if (head := _LLAMA.head.match(text)) and text.startswith(("{", '"', "null"), head.end()):
        return _named_calls(text, tools, whole, _LLAMA)
    return _xml_calls(text, tools, whole, _FUNCTIONS)


def _xml_calls(text: str, tools: Tools, whole: bool, form: _Blocks) -> Read:
    blocks = form.between.split(text)
    rest = ""
    closed = blocks[-1].rstrip().endswith((form.closer, form.values.closer))
    if not closed and (ends := [*form.end.finditer(blocks[-1])]):
        rest = blocks[-1][ends[-1].end() :]
        blocks[-1] = blocks[-1][: ends[-1].end()]
    return [_xml_call(block.rstrip(), tools, whole, form) for block in blocks], rest


def _xml_call(text: str, tools: Tools, whole: bool, form: _Blocks) -> ToolCall:
    head = form.head.match(text)
    if not head or not (whole or text.endswith(form.closer)):
        raise ValueError("the call is cut short")
    tool = _tool(head[1], tools)
    return _bare_call(tool, _values(text[head.end() :].removesuffix(form.closer), tool, form.values))


def _glm_call(text: str, tools: Tools, whole: bool) -> Read:
    if not whole or not (head := _GLM_NAME.match(text)):
        raise ValueError("the call is cut short")
    tool = _tool(head[1], tools)
    body = text[head.end() :]
    if tool.name not in tools and (not body.strip() or len(tool.name.split()) > 1):
        raise ValueError("the tag was only mentioned")
    return [_bare_call(tool, _values(body, tool, _GLM))], ""


def _param_call(text: str, tools: Tools, whole: bool) -> Read:
    if not whole or not (head := _PARAM_FUNCTION.match(text)):
        raise ValueError("the call is cut short")
    values = []
    offset = head.end()
    while param := _PARAM.match(text, offset):
        values.append(_Value(param[1], param[2] or param[3] or ""))
        offset = param.end()
    if text[offset:].strip():
        raise ValueError("text follows the parameters")
    return [_bare_call(_tool(head[1], tools), iter(values))], ""


def _tool(written: str, tools: Tools) -> Tool:
    name = _name(written, tools)
    return tools.get(name) or Tool(name, {}, {})


def _values(body: str, tool: Tool, form: _Bare) -> Iterator[_Value]:
    """Finds each parameter's value.

    Where a closing tag is missing, a value ends at the next parameter that is still due, or with the call.
    """
    seen = set()
    *closed, last = form.end.split(body)
    for piece in [*closed, last] if last.strip() else closed:
        if not (head := form.head.match(piece)):
            raise ValueError("text stands between the parameters")
        while head:
            seen.add(key := head[1].strip())
            later = form.next_head.finditer(piece, head.end())
            due = (one for one in later if one[1] not in seen and (one[1] in tool.properties or not tool.properties))
            following = next(due, None)
            value = piece[head.end() : following.start() if following else len(piece)]
            if following or piece is last:
                if _ANY_CLOSER.search(value):
                    raise ValueError("there is no telling where the value ends")
                value = value.removeprefix(form.margin).removesuffix("\n")
            else:
                value = value.removeprefix(form.margin).removesuffix(form.margin)
            yield _Value(key, value, head[2] == "true" if head.lastindex == 2 else None)
            head = following


def _bare_call(tool: Tool, values: Iterator[_Value]) -> ToolCall:
    by_key: dict[str, _Value] = {}
    for value in values:
        if by_key.setdefault(value.key, value) != value:
            raise ValueError("a parameter has two values")
    members = (f"{dump(key)}: {_as_said(one, tool) or _typed(one.text, tool, key)}" for key, one in by_key.items())
    return ToolCall(tool.name, "{" + ", ".join(members) + "}")


def _as_said(value: _Value, tool: Tool) -> str | None:
    """Gives the JSON of a value whose kind the model has stated, unless it is of a type that its schema rules out."""
    if value.is_string is None:
        return None
    source = dump(value.text) if value.is_string else value.text.strip()
    with suppress(ValueError):
        written, end = (source, len(source)) if value.is_string else repair(source)
        types = tool.types(value.key)
        if end == len(source) and (not types or types & json_types(load(written))):
            return written
    return None


def _typed(text: str, tool: Tool, key: str) -> str:
    """Gives the JSON of a bare value. One that is not what its schema asks for is a string, for the client to judge."""
    types = tool.types(key)
    if types == {"string"} or tool.lists(key, text):
        return dump(text)
    may_be_text = not types or "string" in types
    source = (text if may_be_text else _unfenced(text)).strip()
    try:
        written, end = repair(source)
    except ValueError:
        return dump(text)
    value = load(written)
    if end < len(source) or isinstance(value, str):
        return dump(text)
    if may_be_text and source not in (written, str(value)):  # templates write a value as JSON or as Python does
        return dump(text)
    fitting = json_types(value) | ({"integer"} if isinstance(value, float) and not may_be_text else set())
    return written if not types or types & fitting else dump(text)
