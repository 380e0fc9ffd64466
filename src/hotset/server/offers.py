"""Tools that a client runs, as the plain functions that a model is offered, whatever form the client gave them in."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hotset.server.errors import ApiError
from hotset.server.wire import Json
from hotset.text.messages import content_text

TEXT: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
NUMBER: Json = {"type": "number"}
BOOLEAN: Json = {"type": "boolean"}


@dataclass(frozen=True)
class Offered:
    function: Json  # as the model sees it
    kind: str = "function"  # how the client wants its calls
    names: Json = field(default_factory=dict)  # as the client knows it: the name, and any namespace or toolset


def record(required: Json, optional: Json | None = None) -> Json:
    """Makes the schema of an object with these properties and no others."""
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def list_of(items: Json) -> Json:
    return {"type": "array", "items": items}


def one_of(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


def described(schema: Json, description: str) -> Json:
    return schema | {"description": description}


def function(name: Any, description: Any, parameters: Any, strict: Any = False) -> Json:
    parameters = parameters or {"type": "object", "properties": {}}
    definition = {"name": name, "description": content_text(description), "parameters": parameters}
    return definition | ({"strict": True} if strict is True else {})


def custom_function(name: Any, tool: Mapping[str, Any]) -> Json:
    """Makes a function of one of OpenAI's custom tools. Its free text is the one argument, `input`."""
    description = content_text(tool.get("description"))
    form = tool.get("format")
    grammar = form.get("grammar", form) if isinstance(form, dict) else None
    if isinstance(grammar, dict) and grammar.get("definition"):
        description += f"\n\n`input` follows this grammar:\n{content_text(grammar['definition'])}"
    return function(name, description, {"type": "object", "properties": {"input": TEXT}, "required": ["input"]})


def custom_input(arguments: str) -> str:
    """Gives the free text of a call to a custom tool."""
    return content_text(json.loads(arguments).get("input", arguments))


def add_offer(offers: dict[str, Offered], offer: Offered) -> None:
    """Adds a tool by the name that the model calls it. A later one takes the place of one of its own kind."""
    name = offer.function["name"]
    if not isinstance(name, str) or not name:
        raise ApiError(400, 'A tool has no name. Give it one, like "name": "search".')
    if name in offers and offers[name].kind != offer.kind:
        raise ApiError(400, f"Two tools of different types are both called {name!r:.80}. Rename one.")
    offers[name] = offer
