"""Schemas as the model reads them: tools for templates that print only part of a schema, and the answer's format."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hotset.text.conversation.schema import Schema, listed, resolved, root_properties
from hotset.text.conversation.tools import Tool

Json = dict[str, Any]

# Follows tools' results when the answer must be JSON. A model that would answer in prose finds that masked, and
# without this Granite takes the other way out, and makes the same call for ever.
REMINDER = "If these results are enough, give your final answer now, as JSON."

_SCALARS = {"string": "string", "integer": "number", "number": "number", "boolean": "boolean", "null": "null"}
_SILENT = {"title", "$schema", "$id", "$comment", "discriminator"}  # they tell the model nothing
_STRUCTURE = {"type", "enum", "const", "anyOf", "oneOf", "items", "prefixItems", "properties", "required"}


def with_typescript(tool: Tool) -> Json:
    """Gives a tool's definition with its types written as TypeScript.

    Harmony's templates print `any` for a union or a long type, but print a list of one type as it is.
    """
    properties = {}
    for name, schema in root_properties(tool.parameters).items():
        fields = schema if isinstance(schema, Mapping) else {}
        shown: Json = {"type": [_type(schema)]}
        if note := _note({key: value for key, value in fields.items() if key != "default"}):
            shown["description"] = note
        properties[name] = shown | ({"default": fields["default"]} if "default" in fields else {})
    return _definition(tool, properties)


def with_descriptions(tool: Tool) -> Json:
    """Gives a tool's definition with the rest of each parameter's schema in its description, as JSON.

    Some templates print only a parameter's type and description.
    """
    properties = {}
    for name, schema in root_properties(tool.parameters).items():
        fields = schema if isinstance(schema, Mapping) else {}
        kind = fields.get("type")
        plain = isinstance(kind, str) and kind in _SCALARS
        shown = {"type", "description"} if plain else {"description"}
        rest = {key: value for key, value in fields.items() if key not in shown | _SILENT}
        words = [_words(fields.get("description")), f"Schema: {_dump(rest)}" if rest else ""]
        kind = kind if plain or kind == "array" else "object"
        properties[name] = {"type": kind, "description": " ".join(filter(None, words))}
    return _definition(tool, properties)


def _definition(tool: Tool, properties: Json) -> Json:
    root = resolved(tool.parameters)
    description = _words(tool.definition["function"].get("description"))
    notes = [_note(root), *(_note(branch) for branch in _branches(root))]
    if _has_other_keys(root):
        notes.append(f"Takes other keys too: {_type(root['additionalProperties'])}")
    description = "\n".join([description, *(note for note in notes if note not in description)]).strip()
    parameters = {"type": "object", "properties": properties, "required": listed(root.get("required"))}
    return {"type": "function", "function": {"name": tool.name, "description": description, "parameters": parameters}}


def _branches(schema: Schema) -> list[Any]:
    return [*listed(schema.get("anyOf")), *listed(schema.get("oneOf"))]


def _has_other_keys(schema: Schema) -> bool:
    return isinstance(schema.get("additionalProperties"), Mapping) and bool(schema["additionalProperties"])


def _type(schema: Any) -> str:
    """Writes a resolved schema as TypeScript."""
    if not isinstance(schema, Mapping):
        return "never" if schema is False else "any"
    if "const" in schema or schema.get("enum"):
        return " | ".join(map(_dump, [schema["const"]] if "const" in schema else listed(schema["enum"])))
    union = " | ".join(dict.fromkeys(map(_annotated, _branches(schema))))
    kinds = listed(schema.get("type"))
    if "properties" in schema and not kinds:
        kinds = ["object"]
    elif not kinds and ("items" in schema or "prefixItems" in schema):
        kinds = ["array"]
    own = " | ".join(dict.fromkeys(_of_kind(str(kind), schema) for kind in kinds))
    if union and own.startswith("{"):
        return f"{own} & ({union})"
    return union if union and union != "any" else own or "any"


def _annotated(schema: Any) -> str:
    """Writes a type with its note beside it, where there is no name to put a comment above."""
    note = _note(schema)
    return f"{_type(schema)} /* {note} */" if note else _type(schema)


def _of_kind(kind: str, schema: Schema) -> str:
    if kind == "object":
        fields = "".join(_fields(schema))
        return "{\n" + fields + "}" if fields else "object"
    if kind != "array":
        return _SCALARS.get(kind, kind)
    items = schema.get("items")
    if places := listed(schema.get("prefixItems")) or (items if isinstance(items, list) else []):
        more = [f"...({_annotated(items)})[]"] if isinstance(items, Mapping) else []
        return f"[{', '.join([*map(_annotated, places), *more])}]"
    item = _annotated(items)
    is_object = isinstance(items, Mapping) and item.endswith("}") and not _branches(items)
    return f"{item}[]" if is_object or " " not in item else f"({item})[]"


def _fields(schema: Schema) -> Iterator[str]:
    properties = schema.get("properties")
    required = {name for name in listed(schema.get("required")) if isinstance(name, str)}
    for name, inner in properties.items() if isinstance(properties, Mapping) else ():
        if note := _note(inner):
            yield f"// {note}\n"
        yield f"{name}{'' if name in required else '?'}: {_type(inner)},\n"
    if _has_other_keys(schema):
        yield f"[key: string]: {_annotated(schema['additionalProperties'])},\n"


def _note(schema: Any) -> str:
    """Gives the description, and the keywords that a type cannot express."""
    if not isinstance(schema, Mapping):
        return ""
    said = {"description", "additionalProperties", *_STRUCTURE, *_SILENT}
    rest = ", ".join(f"{key}: {_dump(value)}" for key, value in schema.items() if key not in said)
    return " ".join(filter(None, [_words(schema.get("description")), rest and f"({rest})"]))


def _words(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else _dump(value)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def answer_format(schema: Schema | None, tools: bool) -> str | None:
    """Gives the words that tell the model of the answer's schema, if the mask alone would not be enough.

    That is when the schema has descriptions, or when the model could call a tool instead of answering.
    """
    if schema is None or schema in ({}, {"type": "object"}) or not (tools or _is_described(schema)):
        return None
    lead = "Once you need no more tools, give your final answer" if tools else "Give your answer"
    return f"{lead} as JSON that fits this schema:\n{_dump(schema)}"


def _is_described(value: Any) -> bool:
    if isinstance(value, Mapping):
        words = value.get("description")
        return bool(isinstance(words, str) and words) or any(map(_is_described, value.values()))
    return isinstance(value, list | tuple) and any(map(_is_described, value))
