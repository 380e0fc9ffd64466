"""Multiplies out a schema's $ref, allOf, anyOf and oneOf, into alternatives that have none."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import combinations
from typing import Any

from hotset.text.conversation.schema import References, listed, reference
from hotset.text.grammar.lark import GrammarError, Lark
from hotset.text.grammar.schema_numbers import Bound

TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))

_MAX_FORMS = 256  # from crossing two lists of alternatives
_MAX_COMPARED = 128  # branches of a oneOf, for which each pair is shown to be apart
_TYPE_NAMES = {name: {name} for name in TYPES} | {"number": {"number", "integer"}, "any": set(TYPES)}
# Tools that were described from Python's annotations have these.
_PYTHON_TYPES = {"float": "number", "int": "integer", "str": "string", "bool": "boolean", "none": "null"}
_PYTHON_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}
_KEYWORDS = frozenset(
    """type enum const not if minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern
    format items prefixItems additionalItems unevaluatedItems minItems maxItems uniqueItems contains properties required
    additionalProperties patternProperties unevaluatedProperties propertyNames minProperties maxProperties
    dependentRequired dependentSchemas dependencies""".split()  # noqa: SIM905
)


@dataclass(frozen=True, eq=False)
class Part:
    """A schema, and a JSON pointer to it for messages."""

    schema: Any
    place: str

    def inner(self, *steps: str | int) -> "Part":
        schema = self.schema
        for step in steps:
            schema = schema[step]
        return Part(schema, "/".join([self.place[-200:], *map(str, steps)]))


def is_free(schema: Any) -> bool:
    """Says whether a schema plainly allows every value."""
    if not isinstance(schema, Mapping):
        return schema is not False
    return (
        _KEYWORDS.isdisjoint(schema) and schema.keys().isdisjoint(("anyOf", "oneOf", "allOf")) and not reference(schema)
    )


def decimal(value: Any) -> Decimal | None:
    """Gives a finite number as it was written, and None for anything else."""
    number = Decimal(repr(value)) if type(value) is float else Decimal(value) if type(value) is int else None
    return number if number is not None and number.is_finite() else None


def type_of(value: Any) -> str:
    if (number := decimal(value)) is not None:
        return "integer" if number == number.to_integral_value() else "number"
    return {bool: "boolean", str: "string", list: "array", dict: "object"}.get(type(value), "null")


def _identity(value: Any) -> object:
    """Gives a key under which 1 equals 1.0, but not true."""
    return json.dumps(value, sort_keys=True) if decimal(value) is None else decimal(value)


def _named_types(part: Part, names: Any) -> set[str]:
    types: set[str] = set()
    for name in listed(names):
        lower = str(name).lower()  # Gemini's are in upper case
        known = _TYPE_NAMES.get(_PYTHON_TYPES.get(lower, lower))
        if known is None:
            raise GrammarError(f"the type {name!r:.40} at {part.place!r} is none of JSON's")
        types |= known
    return types


@dataclass(frozen=True, eq=False)
class Form:
    """Schemas whose own keywords must all hold."""

    parts: tuple[Part, ...] = ()

    @cached_property
    def key(self) -> frozenset[int]:
        return frozenset(id(part.schema) for part in self.parts)

    def having(self, word: str, kind: Any = object) -> list[Part]:
        """Gives the parts in which a keyword has a value of this type. Generators write null for one that is unset."""
        return [part for part in self.parts if isinstance(value := part.schema.get(word), kind) and value is not None]

    @cached_property
    def types(self) -> frozenset[str]:
        types = set(TYPES)
        for part in self.having("type"):
            types &= _named_types(part, part.schema["type"])
        for part in self.having("not"):
            if is_free(part.schema["not"]):
                types.clear()
            elif forbids_types(part.schema["not"]):
                types -= _named_types(part, part.schema["not"]["type"])
        return frozenset(types)

    @cached_property
    def choices(self) -> dict[object, Any] | None:
        """Gives the values of the right types that enum and const leave, or None if there is neither."""
        lists = [part.schema["enum"] for part in self.having("enum", list)]
        lists += [[part.schema["const"]] for part in self.parts if "const" in part.schema]
        if not lists:
            return None
        others = [set(map(_identity, values)) for values in lists[1:]]
        found = {_identity(value): value for value in lists[0] if type_of(value) in self.types}
        return {key: value for key, value in found.items() if all(key in other for other in others)}

    @cached_property
    def required(self) -> dict[str, None]:
        names = (name for part in self.having("required", list) for name in part.schema["required"])
        return dict.fromkeys(name for name in names if isinstance(name, str))

    def counts(self, noun: str) -> tuple[int, int | None]:
        """Gives the bounds on a length, such as minItems and maxItems for "Items"."""
        least = [int(number) for number in self._numbers("min" + noun)]
        most = [int(number) for number in self._numbers("max" + noun)]
        return max([0, *least]), min(most, default=None)

    def bounds(self) -> tuple[Bound | None, Bound | None]:
        low = max(self._bounds("minimum", "exclusiveMinimum"), key=_tightness, default=None)
        high = max((-one for one in self._bounds("maximum", "exclusiveMaximum")), key=_tightness, default=None)
        return low, high and -high

    def _bounds(self, word: str, exclusive: str) -> list[Bound]:
        bounds = [Bound(number, inclusive=False) for number in self._numbers(exclusive)]
        for part in self.parts:
            inclusive = part.schema.get(exclusive) is not True  # a flag in draft 4
            if (number := decimal(part.schema.get(word))) is not None:
                bounds.append(Bound(number, inclusive))
        return bounds

    def _numbers(self, word: str) -> list[Decimal]:
        return [number for part in self.parts if (number := decimal(part.schema.get(word))) is not None]


def _tightness(low: Bound) -> tuple[Decimal, bool]:
    return low.value, not low.inclusive


def forbids_types(negated: Any) -> bool:
    """Says whether a `not` names only types. Numbers that are not integers are no type."""
    if not isinstance(negated, Mapping) or "type" not in negated or "integer" in listed(negated["type"]):
        return False
    return is_free({word: value for word, value in negated.items() if word != "type"})


_NULL = Form((Part({"type": "null"}, "#"),))


class Forms:
    """Expands the parts of one schema, and keeps the list of its keywords that are let go."""

    def __init__(self, lark: Lark, root: Any) -> None:
        self.let_go: dict[tuple[str, str], bool] = {}  # by keyword and place: whether it could rule a value out
        self._lark = lark
        self._references = References(root)
        self._known: dict[int, tuple[Any, list[Form]]] = {}  # it holds the schema, so that no other gets its id
        self._active: set[int] = set()
        self._loops = 0  # references met that lead back with no value in between
        self._one_ofs: list[tuple[Part, list[list[Form]]]] = []

    def note(self, part: Part, keyword: str, matters: bool = True) -> None:
        self.let_go[keyword, part.place] = matters

    def of(self, parts: Iterable[Part]) -> list[Form]:
        """Gives the alternatives for a value that must fit all of the parts."""
        forms = [Form()]
        for part in parts:
            forms = self._cross(forms, self._expand(part), part)
        return forms

    def check_one_ofs(self) -> None:
        """Notes each oneOf in which a value may fit two branches, since it is enforced as an anyOf."""
        for part, branches in list(self._one_ofs):
            if "discriminator" not in part.schema and not self._all_apart(branches):
                self.note(part, "oneOf")

    def _expand(self, part: Part) -> list[Form]:
        self._lark.spend(10)
        schema = part.schema
        if not isinstance(schema, Mapping):
            return [] if schema is False else [Form()]
        if id(schema) in self._known:
            return self._known[id(schema)][1]
        if id(schema) in self._active:
            self._loops += 1
            return []
        loops = self._loops
        self._active.add(id(schema))
        forms = [Form() if _KEYWORDS.isdisjoint(schema) else Form((part,))]
        inherited = self._members(part, "allOf")
        if (address := reference(schema)) is not None:
            if (target := self._references.follow(address)) is None:
                raise GrammarError(f"the $ref {address!r:.80} at {part.place!r} leads to nothing in the schema")
            inherited.append(Part(target, address))
        for one in inherited:
            forms = self._cross(forms, self._expand(one), part)
        for word in ("anyOf", "oneOf"):
            if branches := list(map(self._expand, self._members(part, word))):
                forms = self._cross(forms, [form for branch in branches for form in branch], part)
            if word == "oneOf" and len(branches) > 1:
                self._one_ofs.append((part, branches))
        self._active.remove(id(schema))
        if schema.get("nullable") is True or schema.get("x-nullable") is True:
            forms.append(_NULL)
        if loops == self._loops:
            self._known[id(schema)] = (schema, forms)
        return forms

    @staticmethod
    def _members(part: Part, word: str) -> list[Part]:
        members = part.schema.get(word)
        return [part.inner(word, index) for index in range(len(members))] if isinstance(members, list) else []

    def _cross(self, firsts: list[Form], seconds: list[Form], part: Part) -> list[Form]:
        if len(firsts) > 1 < len(seconds) and len(firsts) * len(seconds) > _MAX_FORMS:
            self.note(part, "anyOf")
            return firsts
        found: dict[frozenset[int], Form] = {}
        for first in firsts:
            for second in seconds:
                self._lark.spend(10 + 4 * (len(first.parts) + len(second.parts)))
                added = tuple(one for one in second.parts if id(one.schema) not in first.key)
                form = Form(first.parts + added) if first.parts else second
                if form.types:
                    found.setdefault(form.key, form)
        return list(found.values())

    def _all_apart(self, branches: Sequence[list[Form]]) -> bool:
        forms = [form for branch in branches for form in branch]
        if all(form.choices is not None for form in forms):
            keys = [key for form in forms for key in form.choices or ()]
            return len(keys) == len(set(keys))
        return len(forms) <= _MAX_COMPARED and all(self._apart(*pair, 0) for pair in combinations(branches, 2))

    def _apart(self, firsts: list[Form], seconds: list[Form], depth: int) -> bool:
        return all(self._differ(first, second, depth) for first in firsts for second in seconds)

    def _differ(self, first: Form, second: Form, depth: int) -> bool:
        self._lark.spend(10)
        if first.choices is not None and second.choices is not None:
            return first.choices.keys().isdisjoint(second.choices)
        shared = first.types & second.types
        for form in (first, second):
            if form.choices is not None:
                shared &= set(map(type_of, form.choices.values()))
        if shared != {"object"} or depth > 1:
            return not shared
        return any(
            self._apart(self.of(property_parts(first, name)), self.of(property_parts(second, name)), depth + 1)
            for name in first.required | second.required
        )


def property_parts(form: Form, name: str | None) -> list[Part]:
    """Gives the schemas of a property, or for None of one that is not listed. Patterns are left to the caller."""
    parts = []
    for part in form.parts:
        properties = part.schema.get("properties")
        if isinstance(properties, Mapping) and name in properties and name is not None:
            parts.append(part.inner("properties", name))
        elif "additionalProperties" in part.schema and (name is None or not part.schema.get("patternProperties")):
            parts.append(part.inner("additionalProperties"))
    if parts or (name is not None and form.having("patternProperties")):
        return parts
    return [part.inner("unevaluatedProperties") for part in form.having("unevaluatedProperties")]
