"""Tool definitions, what their schemas say of each parameter, and the choice among them."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hotset.host.errors import HotsetError
from hotset.text.conversation.near_json import load
from hotset.text.conversation.schema import check_limits, listed, resolved, root_properties

Schema = Mapping[str, Any]

log = logging.getLogger(__name__)

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's
_NOT_FOR_THE_MODEL = ("strict", "defer_loading", "cache_control")
_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_PYTHON_TYPES |= {"list": "array", "tuple": "array", "dict": "object", "none": "null"}
_TYPES = {name: name for name in _PYTHON_TYPES.values()} | _PYTHON_TYPES  # by the names that people give them
_IMPLIED_TYPES = {"properties": "object", "additionalProperties": "object", "items": "array", "prefixItems": "array"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    definition: Mapping[str, Any]  # as templates expect it: {"type": "function", "function": {...}}
    strict: bool = False  # its schema is to be enforced whole, or refused

    @cached_property
    def schema(self) -> Schema:
        """The parameters with their references resolved."""
        return resolved(self.parameters)

    @cached_property
    def properties(self) -> Mapping[str, Any]:
        """The resolved schema of each named parameter, in whichever branch of the schema it is."""
        return root_properties(self.parameters)

    def defaults_to(self, key: str, value: Any) -> bool:
        defaults = [form["default"] for form in _forms(self._parameter(key)) if "default" in form]
        return bool(defaults) and all(one == value and json_types(one) == json_types(value) for one in defaults)

    def types(self, key: str) -> set[str]:
        """Gives the JSON types that a parameter may have; empty if its schema does not say."""
        return schema_types(self._parameter(key))

    def lists(self, key: str, text: str) -> bool:
        """Whether a string is among the values that a parameter's schema lists."""
        return any(text in _choices(form) for form in _forms(self._parameter(key)))

    def _parameter(self, key: str) -> Any:
        return self.properties[key] if key in self.properties else member(self.schema, key)


def member(schema: Any, key: str | None) -> Schema:
    """Gives the schema of an object's member, or for None of a list's items, as an anyOf of all that may apply.

    A client's patterns are never run, since one can take for ever. So each may apply to a key that is not named.
    """
    named: list[Any] = []
    others: list[Any] = []
    for form in _forms(schema):
        properties = form.get("properties")
        patterns = form.get("patternProperties")
        if key is None:
            named += listed(form.get("prefixItems")) + listed(form.get("items"))
        elif isinstance(properties, Mapping) and key in properties:
            named.append(properties[key])
        else:
            others += patterns.values() if isinstance(patterns, Mapping) else ()
            others += listed(form.get("additionalProperties")) + listed(form.get("unevaluatedProperties"))
    return {"anyOf": named or others}


def json_types(value: Any) -> set[str]:
    """Gives the types of JSON Schema that a value belongs to."""
    if type(value) is int or (type(value) is float and value.is_integer()):
        return {"integer", "number"}
    return {"null" if value is None else _TYPES.get(type(value).__name__, "object")}


def _branches(schema: Schema) -> list[Any]:
    return listed(schema.get("anyOf")) + listed(schema.get("oneOf"))


def _forms(schema: Any) -> Iterator[Schema]:
    """Yields a resolved schema and its branches, at any depth."""
    pending = [schema]
    while pending:
        if isinstance(form := pending.pop(), Mapping):
            yield form
            pending += _branches(form)


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def schema_types(schema: Any) -> set[str]:
    """Gives the JSON types that a resolved schema takes; empty if it does not say."""
    found: set[str] = set()
    pending = [schema]
    while pending:
        form = pending.pop()
        if form is False or (isinstance(form, Mapping) and form.get("not") == {}):  # zod's way to write undefined
            continue
        if not isinstance(form, Mapping):
            return set()
        named = {_TYPES.get(str(name).lower(), "") for name in listed(form.get("type"))}
        chosen = {name for value in _choices(form) for name in json_types(value)}
        implied = {name for word, name in _IMPLIED_TYPES.items() if word in form}
        if own := (set() if "" in named else named) or chosen:
            found |= own
        elif implied:
            found |= implied
        elif branches := _branches(form):
            pending += branches
        else:
            return set()  # this branch takes anything
    return found


def read_tools(tools: Sequence[Mapping[str, Any]] | None) -> dict[str, Tool]:
    """Reads tools, by name. Takes OpenAI's form, with or without its "function" wrapper, and Anthropic's and MCP's."""
    if not isinstance(tools, list | tuple | None):
        raise HotsetError("tools must be a list of function definitions.")
    found: dict[str, Tool] = {}
    clashes = set()
    for index, given in enumerate(tools or ()):
        tool = _read_tool(given, f"tools[{index}]")
        if found.get(tool.name, tool).definition != tool.definition:
            clashes.add(tool.name)
        found[tool.name] = tool
    if clashes:
        log.warning(
            "Different tools share a name, so the model sees only the last of each: %.200s. Rename the others.",
            ascii(sorted(clashes)),
        )
    return found


def _read_tool(tool: Any, where: str) -> Tool:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str) or not name.strip():
        raise HotsetError(
            f'{where} has no name. Write it like {{"type": "function", "function": {{"name": "search"}}}}.'
        )
    hidden = {*_NOT_FOR_THE_MODEL, *_SCHEMA_KEYS, *(["type"] if function is tool else [])}
    # Some clients put the schema beside the wrapper, not in it.
    found = ((key, owner[key]) for owner in (function, tool) for key in _SCHEMA_KEYS if owner.get(key) is not None)
    key, given = next(found, (None, None))
    parameters = {} if key is None else _read_schema(given, f"{where}.{key} (of {name!r:.80})")
    shown = {
        "parameters" if word == key else word: value
        for word, value in function.items()
        if word == key or word not in hidden
    }
    if key is not None:
        shown["parameters"] = parameters
    strict = function.get("strict", tool.get("strict")) is True
    return Tool(name, parameters, {"type": "function", "function": shown}, strict)


def _read_schema(given: Any, where: str) -> Schema:
    schema = parse_object(given) if isinstance(given, str) else given
    if given in ("", []):  # PHP and Lua write an empty object as a list
        return {}
    if not isinstance(schema, Mapping):
        raise HotsetError(
            f'{where} is not a JSON schema. Write it like {{"type": "object", "properties": {{"query": {{}}}}}}.'
        )
    check_limits(schema, where)
    return schema


@dataclass(frozen=True)
class Offer:
    """What `tool_choice` leaves the model."""

    tools: Mapping[str, Tool]
    required: bool = False
    once: bool = False


def read_tool_choice(choice: Any, tools: Mapping[str, Tool]) -> Offer:
    """Reads a word, one function, or `allowed_tools`, as either of OpenAI's APIs writes them."""
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = choice["allowed_tools"] if isinstance(choice.get("allowed_tools"), Mapping) else choice
        names = [_chosen_name(one, tools) for one in listed(allowed.get("tools"))]
        tools = {name: tools[name] for name in names}
        choice = allowed.get("mode")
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


def dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def parse_object(text: str) -> dict[str, Any] | None:
    """Parses a text that is exactly one JSON object, and gives None for any other."""
    try:
        value = load(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
