"""Reads JSON schemas as generators write them: their references, their limits, and a flat form for templates."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import unquote

from hotset.host.errors import HotsetError

Schema = Mapping[str, Any]

MAX_VALUES = 100_000  # JSON values in one schema
MAX_CHARACTERS = 2_000_000  # in its keys and strings
MAX_DEPTH = 200  # schemas inside or referred to by one another

DEFINITIONS = ("$defs", "definitions")
BRANCHES = ("anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties", "dependentSchemas", "dependencies")  # map names to schemas
_INNER = (  # hold a schema, or a list of them
    *BRANCHES,
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else"),
)
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_MAX_INLINED = 200_000  # characters that `resolved` copies through references
_MAX_INLINED_DEPTH = 24


@dataclass(frozen=True)
class Pattern:
    """A form for the answer that is not a JSON schema. The source of a choice is its strings."""

    kind: Literal["gbnf", "lark", "regex", "choice"]
    source: str | tuple[str, ...]


def listed(value: Any) -> list[Any]:
    """Gives a keyword's values, whether it has none, one or a list."""
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def reference(schema: Schema) -> str | None:
    return next((schema[word] for word in _REFERENCES if isinstance(schema.get(word), str)), None)


class References:
    """Follows references within one schema. Nothing is ever fetched."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._names: dict[str, Any] | None = None

    def follow(self, address: str) -> Any:
        """Gives the schema at an address, or None if there is none."""
        base, _, fragment = address.partition("#")
        fragment = unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return self._named("#" + fragment)
        target = self._named(base) if base else self._root
        for step in fragment.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list | tuple):
                target = target[int(key)] if key.isdecimal() and len(key) < 9 and int(key) < len(target) else None
            else:
                target = target.get(key) if isinstance(target, Mapping) else None
        if target is None:  # a schema that was pasted into another keeps its own $defs, and their addresses
            target = self._named(fragment)
        return target if isinstance(target, Mapping | bool) else None

    def _named(self, name: str) -> Any:
        if self._names is None:
            self._names = dict(self._all_names())
        return self._names.get(name)

    def _all_names(self) -> Iterator[tuple[str, Any]]:
        for value in _values(self._root):
            if not isinstance(value, Mapping):
                continue
            for word, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(value.get(word), str):
                    yield prefix + value[word].removesuffix("#"), value
            for word in DEFINITIONS:
                if isinstance(value.get(word), Mapping):
                    yield from ((f"/{word}/{name}", one) for name, one in value[word].items())


def _values(root: Any) -> Iterator[Any]:
    """Yields every value and key, and stops soon after the limit even if Python's objects form a loop."""
    pending = [root]
    for _ in range(2 * MAX_VALUES + 1):
        if not pending:
            return
        yield (value := pending.pop())
        if isinstance(value, Mapping):
            pending += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            pending += value


def _inner(schema: Schema) -> Iterator[Any]:
    for word, value in schema.items():
        if word in _INNER:
            yield from listed(value)
        elif word in _NAMED and isinstance(value, Mapping):
            yield from value.values()


def check_limits(schema: Any, where: str) -> None:
    """Refuses a schema that is too large or too deep. `where` starts the message, like "The schema of tool 'x'"."""
    count = 0
    characters = 0
    for value in _values(schema):
        count += len(value) if isinstance(value, Mapping | list | tuple) else 0
        characters += len(value) if isinstance(value, str) else 0
        if count > MAX_VALUES or characters > MAX_CHARACTERS:
            raise HotsetError(
                f"{where} has more than {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters. Send a smaller one."
            )
    _height(schema, 0, References(schema), {}, where)


def _height(schema: Any, depth: int, references: References, heights: dict[int, int], where: str) -> int:
    """Gives the levels of a schema that lies `depth` down. `heights` has those found so far, by the schema's id."""
    if not isinstance(schema, Mapping):
        return 0
    if id(schema) not in heights and depth < MAX_DEPTH:
        heights[id(schema)] = 0  # a reference back to it adds nothing
        tallest = 0
        for inner in (*_inner(schema), (address := reference(schema)) and references.follow(address)):
            tallest = max(tallest, _height(inner, depth + 1, references, heights, where))
        heights[id(schema)] = tallest + 1
    if depth + heights.get(id(schema), 1) > MAX_DEPTH:
        raise HotsetError(f"{where} is more than {MAX_DEPTH} levels deep, counting each $ref. Flatten it.")
    return heights[id(schema)]


def resolved(schema: Any) -> dict[str, Any]:
    """Gives the schema with each $ref inlined, allOf merged and `nullable` as a type, for templates and for typing.

    A reference that is recursive, or past a bound on the copying, keeps only its target's type and description.
    """
    result = _Inliner(schema).inline(schema, (id(schema),), 0)
    return result if isinstance(result, dict) else {}


class _Inliner:
    def __init__(self, root: Any) -> None:
        self._references = References(root)
        self._left = _MAX_INLINED
        self._sizes: dict[int, int] = {}

    def inline(self, schema: Any, path: tuple[int, ...], depth: int) -> Any:
        """Gives a schema with its references replaced by their targets.

        `path` holds the ids of the targets that are being inlined.
        """
        if isinstance(schema, list | tuple) and depth < MAX_DEPTH:
            return [self.inline(one, path, depth + 1) for one in schema]
        if not isinstance(schema, Mapping) or depth >= MAX_DEPTH:
            return schema
        flat: dict[str, Any] = {}
        for word, value in schema.items():
            if word in _INNER:
                flat[word] = self.inline(value, path, depth + 1)
            elif word in _NAMED and isinstance(value, Mapping):
                flat[word] = {name: self.inline(one, path, depth + 1) for name, one in value.items()}
            elif word not in DEFINITIONS and word not in _REFERENCES:
                flat[word] = value
        parts = listed(flat.pop("allOf", None))
        if (address := reference(schema)) is not None:
            parts.insert(0, self._target(address, path, depth))
        if parts:
            flat = _merged([*parts, flat])
        return _with_null(flat) if flat.pop("nullable", None) is True else flat

    def _target(self, address: str, path: tuple[int, ...], depth: int) -> Any:
        target = self._references.follow(address)
        if not isinstance(target, Mapping):
            return {}
        if id(target) not in path and depth < _MAX_INLINED_DEPTH and self._left > 0:
            if id(target) not in self._sizes:
                self._sizes[id(target)] = sum(len(one) if isinstance(one, str) else 4 for one in _values(target))
            self._left -= self._sizes[id(target)]
            return self.inline(target, (*path, id(target)), depth + 1)
        kept = {"type": "object"} if "properties" in target else {}
        return kept | {word: target[word] for word in ("type", "title", "description") if word in target}


def _merged(parts: list[Any]) -> dict[str, Any]:
    """Joins the members of an allOf. Properties and required names add up; otherwise the last one wins."""
    whole: dict[str, Any] = {}
    for part in parts:
        for word, value in part.items() if isinstance(part, Mapping) else ():
            before = whole.get(word)
            if word == "properties" and isinstance(before, dict) and isinstance(value, Mapping):
                before |= {name: _merged([before[name], one]) if name in before else one for name, one in value.items()}
            elif word == "required" and isinstance(before, list) and isinstance(value, list):
                whole[word] = list(dict.fromkeys(name for name in (*before, *value) if isinstance(name, str)))
            else:
                whole[word] = dict(value) if word == "properties" and isinstance(value, Mapping) else value
    return whole


def _with_null(schema: dict[str, Any]) -> dict[str, Any]:
    if "type" in schema and "null" not in listed(schema["type"]):
        schema["type"] = [*listed(schema["type"]), "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    for word in ("anyOf", "oneOf"):
        if word in schema and {"type": "null"} not in listed(schema[word]):
            schema[word] = [*listed(schema[word]), {"type": "null"}]
    return schema


def root_properties(schema: Any) -> dict[str, Any]:
    """Gives the resolved schema of each property at the root, through $ref, allOf, anyOf, oneOf, then and else.

    A property that differs between branches is an anyOf of its forms.
    """
    forms: dict[str, list[Any]] = {}
    pending = [resolved(schema)]
    for one in pending:  # it grows
        if not isinstance(one, Mapping):
            continue
        for name, form in one["properties"].items() if isinstance(one.get("properties"), Mapping) else ():
            if form not in forms.setdefault(name, [])[:16]:
                forms[name].append(form)
        pending += [branch for word in ("anyOf", "oneOf", "then", "else") for branch in listed(one.get(word))]
    return {name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in forms.items()}
