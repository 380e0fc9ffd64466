"""Tool definitions, and the calls that a model writes for them."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from hotset.host.errors import HotsetError
from hotset.text.messages import ToolCall
from hotset.text.style import END_FUNCTION, END_KEY, END_PARAMETER, END_VALUE, FUNCTION, KEY, PARAMETER, VALUE

Schema = Mapping[str, Any]

_JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number", "integer"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    definition: Mapping[str, Any]  # as templates expect it: {"type": "function", "function": {...}}
    strict: bool = False  # its schema is to be enforced whole, or refused

    @property
    def properties(self) -> Mapping[str, Any]:
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, Mapping) else {}

    def defaults_to(self, key: str, value: Any) -> bool:
        schema = self.properties.get(key)
        return isinstance(schema, Mapping) and "default" in schema and repr(schema["default"]) == repr(value)

    def types(self, key: str) -> set[str]:
        """The JSON types that a parameter may have; empty if its schema does not say."""
        found: set[str] = set()
        pending = [self.properties.get(key)]
        for _ in range(256):  # references may form a loop
            if not pending:
                break
            if not isinstance(schema := pending.pop(), Mapping):
                continue
            found.update(kind for kind in _listed(schema.get("type")) if isinstance(kind, str))
            for value in _listed(schema.get("enum")) + ([schema["const"]] if "const" in schema else []):
                found |= _JSON_TYPES.get(type(value), set())
            pending += [one for word in ("anyOf", "oneOf", "allOf") for one in _listed(schema.get(word))]
            if isinstance(schema.get("$ref"), str):
                pending.append(self._follow(schema["$ref"]))
        return found

    def _follow(self, reference: str) -> Any:
        target: Any = self.parameters
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Tool]:
    """By name. Takes OpenAI's form, with or without its "function" wrapper."""
    if not isinstance(tools, list | tuple | None):
        raise HotsetError("tools must be a list of function definitions.")
    found = {}
    for index, tool in enumerate(tools or ()):
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name:
            raise HotsetError(
                f'tools[{index}] has no name. Write it like {{"type": "function", "function": {{"name": "search"}}}}.'
            )
        parameters = function.get("parameters")
        if function is tool:
            function = {key: value for key, value in tool.items() if key != "type"}
        definition = tool if "function" in tool else {"type": "function", "function": function}
        found[name] = Tool(
            name, parameters if isinstance(parameters, Mapping) else {}, definition, function.get("strict") is True
        )
    return found


@dataclass(frozen=True)
class Offer:
    """What `tool_choice` leaves the model."""

    tools: Mapping[str, Tool]
    required: bool = False
    once: bool = False


def read_tool_choice(choice: Any, tools: Mapping[str, Tool]) -> Offer:
    """A word, one function, or `allowed_tools`, as either of OpenAI's APIs writes them."""
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice["allowed_tools"] if isinstance(choice.get("allowed_tools"), Mapping) else choice
        names = [_chosen_name(one, tools) for one in _listed(allowed.get("tools"))]
        tools, choice = {name: tools[name] for name in names}, allowed.get("mode")
    elif isinstance(choice, Mapping):
        name = _chosen_name(choice, tools)
        return Offer({name: tools[name]}, required=True, once=True)
    if choice not in (None, "auto", "none", "required"):
        raise HotsetError(f"tool_choice is {choice!r:.40}. Use auto, none, required or a function.")
    if choice == "required" and not tools:
        raise HotsetError("tool_choice requires a call, but there are no tools. Add one, or use auto.")
    return Offer({} if choice == "none" else tools, required=choice == "required")


def _chosen_name(choice: Any, tools: Mapping[str, Tool]) -> str:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else function
    if not isinstance(name, str) or name not in tools:
        raise HotsetError(f"tool_choice names {name or choice!r:.80}, which is not in tools. Add it there.")
    return name


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_STRICT = json.JSONDecoder(parse_constant=_refuse)
_LENIENT = json.JSONDecoder(parse_constant=_refuse, strict=False)  # lets a raw line break into a string
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+(")?|[][{}]', re.DOTALL)
_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*(?=\{)')
_FENCE = re.compile(r"\A```(?:json)?|```\Z")


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parse_object(text: str) -> dict[str, Any] | None:
    """None unless the text is exactly one JSON object."""
    try:
        value = _STRICT.decode(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def missing_closers(text: str) -> str | None:
    """The brackets that would complete this JSON, or None if it ends inside a string."""
    closers = []
    for match in _STRING_OR_BRACKET.finditer(text):
        if match[0] in ("[", "{"):
            closers.append("]" if match[0] == "[" else "}")
        elif match[0] in ("]", "}"):
            del closers[-1:]
        elif not match[1]:
            return None
    return "".join(reversed(closers))


def _recover(text: str, whole: bool) -> Any:
    """JSON as models get it wrong: in a fence, short of closers or with too many, or written as Python."""
    text = _FENCE.sub("", text.strip()).strip()
    try:
        value, end = _LENIENT.raw_decode(text + ((whole and missing_closers(text)) or ""))
        if text[end:].strip("]} \n"):
            raise ValueError("text follows the value")
    except (ValueError, RecursionError):
        try:
            value = ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
            raise ValueError("neither JSON nor Python") from error
    try:
        return json.loads(dump(value))
    except (TypeError, RecursionError) as error:
        raise ValueError("JSON cannot hold it") from error


def _as_written(arguments: Any, text: str) -> str:
    """The model's own spelling where it is valid JSON, so that an echo of the call gives the same tokens."""
    for match in _ARGUMENTS.finditer(text):
        try:
            value, end = _STRICT.raw_decode(text, match.end())
            if dump(value) == dump(arguments):
                return text[match.end() : end]
        except (ValueError, RecursionError):
            break
    return dump(arguments)


def parse_arguments(text: str, whole: bool) -> str | None:
    """Valid JSON for a bare arguments object. `whole` says that the model, not a limit, ended the text."""
    if parse_object(text) is not None:
        return text.strip()
    try:
        value = _recover(text, whole) if text.strip() or not whole else {}
    except ValueError:
        return None
    return dump(value) if isinstance(value, dict) else None


def parse_json_calls(text: str, tools: Mapping[str, Tool], whole: bool) -> list[ToolCall]:
    """One call or a list of them. Empty unless all can be read."""
    try:
        value = _recover(text, whole)
    except ValueError:
        return []
    calls = []
    for call in _listed(value):
        if not isinstance(call, dict):
            return []
        call = call["function"] if isinstance(call.get("function"), dict) else call  # noqa: PLW2901
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = parse_object(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict) or (call.keys().isdisjoint(("arguments", "parameters")) and len(call) != 1):
            return []
        name = call.get("name") or ("arguments" in call and _only_fit(arguments, tools))
        if not isinstance(name, str):
            return []
        calls.append(ToolCall(name, _as_written(arguments, text)))
    return calls


def _only_fit(arguments: Mapping[str, Any], tools: Mapping[str, Tool]) -> str | None:
    """Granite at times leaves out the name."""
    fits = [name for name, tool in tools.items() if arguments.keys() <= tool.properties.keys()]
    return fits[0] if len(fits) == 1 else None


_FUNCTION = re.compile(rf"\s*{FUNCTION}([^<>\n]+)>")
_PARAMETER = re.compile(rf"\s*{PARAMETER}([^<>\n]+)>")
_NEXT_PARAMETER = re.compile(rf"\n{PARAMETER}([^<>\n]+)>")
_VALUE_END = re.compile(rf"{END_PARAMETER}(?=\s*+(?:{PARAMETER}|\Z))")
_NEXT_FUNCTION = re.compile(rf"(?<={END_FUNCTION})\s*+(?={FUNCTION})")


def parse_xml_calls(text: str, tools: Mapping[str, Tool], whole: bool) -> list[ToolCall]:
    """It only looks like XML: values are bare text, with nothing escaped. Empty unless all calls can be read."""
    calls = []
    for block in _NEXT_FUNCTION.split(text.strip()):
        head = _FUNCTION.match(block)
        if not head or not (whole or block.endswith(END_FUNCTION)):
            return []
        name = head[1].strip()
        tool = tools.get(name) or Tool(name, {}, {})
        body = block[head.end() :].removesuffix(END_FUNCTION)
        if body.strip() and not _PARAMETER.match(body):
            return []
        calls.append(ToolCall(name, dump({key: _typed(value, tool.types(key)) for key, value in _values(body, tool)})))
    return calls


def _values(body: str, tool: Tool) -> Iterator[tuple[str, str]]:
    seen = set()
    for rest in _VALUE_END.split(body):
        head = _PARAMETER.match(rest)
        while head:
            seen.add(key := head[1].strip())
            # Where a closing tag is missing, the value ends at the next parameter that is still due.
            later = _NEXT_PARAMETER.finditer(rest, head.end())
            following = next((one for one in later if one[1] in tool.properties and one[1] not in seen), None)
            value = rest[head.end() : following.start() + 1 if following else len(rest)]
            yield key, value.removeprefix("\n").removesuffix("\n")
            head = following


_GLM_NAME = re.compile(r"\s*([^\s<>]+)\s*")
_GLM_PAIR = re.compile(
    rf"{KEY}([^<>\n]+){END_KEY}\s*{VALUE}(.*?)(?:{END_VALUE}\s*+(?={KEY}|\Z)|\n?(?={KEY}[^<>\n]+{END_KEY})|\n?\Z)",
    re.DOTALL,
)


def parse_glm_calls(text: str, tools: Mapping[str, Tool], whole: bool) -> list[ToolCall]:
    """A name, then keys and bare values. A value whose closing tag is missing ends at the next key."""
    if not whole or not (head := _GLM_NAME.match(text)):
        return []
    tool, at, values = tools.get(head[1]) or Tool(head[1], {}, {}), head.end(), {}
    while pair := _GLM_PAIR.match(text, at):
        key, at = pair[1].strip(), pair.end()
        values[key] = _typed(pair[2], tool.types(key))
    return [ToolCall(tool.name, dump(values))] if at == len(text) and (values or tool.name in tools) else []


def _typed(text: str, types: set[str]) -> Any:
    """A value that is not what its schema asks for stays a string, for the client to judge."""
    if types == {"string"}:
        return text
    may_be_text = not types or "string" in types
    try:
        value = _recover(text, whole=False)
        if may_be_text and (isinstance(value, str) or (str(value) != text and value != _STRICT.decode(text))):
            return text
    except (ValueError, RecursionError):
        return text
    return value if not types or types & _JSON_TYPES[type(value)] else text
