"""Whether a JSON value fits a schema, for judging replies without the code that constrained them."""

import json
import re

TYPES = {"string": str, "boolean": bool, "array": list, "object": dict, "null": type(None)}


def is_valid_json(text, schema):
    try:
        value = json.loads(text)
    except ValueError:
        return False
    return is_valid(value, schema, schema)


def is_valid(value, schema, root):
    if isinstance(schema, bool):
        return schema
    return all(_holds(word, wanted, value, schema, root) for word, wanted in schema.items())


def _has_type(value, name):
    if name in TYPES:
        return isinstance(value, TYPES[name])
    return type(value) in (int, float) and (name == "number" or value == int(value))


def _holds(word, wanted, value, schema, root):
    def fits(inner, inner_schema):
        return is_valid(inner, inner_schema, root)

    match word, value:
        case "$ref", _:
            target = root
            for step in wanted.split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step]
            return fits(value, target)
        case "type", _:
            return any(_has_type(value, name) for name in ([wanted] if isinstance(wanted, str) else wanted))
        case "const", _:
            return value == wanted
        case "enum", _:
            return value in wanted
        case "anyOf" | "oneOf", _:
            return any(fits(value, branch) for branch in wanted)
        case "allOf", _:
            return all(fits(value, branch) for branch in wanted)
        case "minimum", int() | float():
            return value >= wanted
        case "maximum", int() | float():
            return value <= wanted
        case "exclusiveMinimum", int() | float():
            return value > wanted
        case "exclusiveMaximum", int() | float():
            return value < wanted
        case ("minLength", str()) | ("minItems", list()):
            return len(value) >= wanted
        case ("maxLength", str()) | ("maxItems", list()):
            return len(value) <= wanted
        case "pattern", str():
            return re.search(wanted, value) is not None
        case "items" | "prefixItems", list() if isinstance(wanted, list):
            return all(map(fits, value, wanted))
        case "items", list():
            return all(fits(inner, wanted) for inner in value[len(schema.get("prefixItems", ())) :])
        case "required", dict():
            return set(wanted) <= set(value)
        case "properties", dict():
            return all(fits(value[key], inner) for key, inner in wanted.items() if key in value)
        case "additionalProperties", dict():
            return all(fits(inner, wanted) for key, inner in value.items() if key not in schema.get("properties", {}))
    return True
