"""Tools that a client runs, as the plain functions that a model is offered, whatever form the client gave them in."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.wire import Json
from hotset.text.conversation.messages import content_text

MAX_TOOLS = 4096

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
    text = TEXT
    if isinstance(grammar, dict) and (definition := content_text(grammar.get("definition"))):
        description += f"\n\n`input` follows this grammar:\n{definition}"
        if grammar.get("syntax") == "regex":
            text = TEXT | {"pattern": f"^(?:{definition})$"}
    return function(name, description, {"type": "object", "properties": {"input": text}, "required": ["input"]})


def custom_input(arguments: str) -> str:
    """Gives the free text of a call to a custom tool."""
    return content_text(json.loads(arguments).get("input", arguments))


class Toolbox:
    """A request's tools by the names that the model calls them, as its history adds and removes them."""

    def __init__(self) -> None:
        self.offers: dict[str, Offered] = {}
        self.deferred: set[str] = set()  # the messages describe these, and the template does not list them
        self._withdrawn: set[str] = set()  # these stay in the prompt, and may no longer be called
        self._described: set[str] = set()
        self._changes = 0

    @property
    def functions(self) -> list[Json]:
        return [offer.function for offer in self.offers.values()]

    def add(self, offer: Offered, deferred: bool = False) -> str:
        """Adds a tool and gives its name. It takes the place of any of the same name and kind."""
        self._count()
        name = offer.function["name"]
        if not isinstance(name, str) or not name:
            raise ApiError(400, 'A tool has no name. Give it one, like "name": "search".')
        known = self.offers.get(name)
        if known and known.kind != offer.kind:
            raise ApiError(400, f"Two tools of different types are both called {name!r:.80}. Rename one.")
        if known and known != offer:
            self._described.discard(name)
        if deferred and not known:
            self.deferred.add(name)
        self.offers[name] = offer
        return name

    def announce(self, name: str) -> str:
        """Lets a tool be called, and tells the model so. At the top of the prompt it would cost the whole cache."""
        self._withdrawn.discard(name)
        text = f"[the tool {name} is available]"
        if name in self.deferred and name not in self._described:
            self._described.add(name)
            text += f"\n{json.dumps(self.offers[name].function, ensure_ascii=False)}"
        return text

    def allow(self, wanted: Callable[[str, Offered], bool], allowed: bool) -> None:
        """Says of some tools whether they may be called from now on."""
        self._count()
        names = {name for name, offer in self.offers.items() if wanted(name, offer)}
        self._withdrawn = self._withdrawn - names if allowed else self._withdrawn | names

    def narrowed(self, choice: Any) -> Any:
        """Gives `tool_choice` without the tools that may no longer be called."""
        if not self._withdrawn or choice not in (None, "auto", "required"):
            return choice
        tools = [{"name": name} for name in self.offers if name not in self._withdrawn]
        return {"type": "allowed_tools", "mode": choice, "tools": tools}

    def _count(self) -> None:
        self._changes += 1
        if self._changes > MAX_TOOLS:
            raise ApiError(
                400, f"There are more than the limit of {MAX_TOOLS:,} tools and changes to them. Send fewer."
            )
