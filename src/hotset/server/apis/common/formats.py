"""The form that an answer must have, under each name that a request may give it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.fields import OpenFields
from hotset.server.protocol.wire import Json
from hotset.text.conversation.schema import Pattern, Schema

ANY_OBJECT: Schema = {"type": "object"}


@dataclass(frozen=True)
class Form:
    """A JSON schema, a pattern, or neither."""

    schema: Schema | None = None
    pattern: Pattern | None = None
    strict: bool = False


class Format(OpenFields):
    """An answer's format in OpenAI's and Anthropic's APIs. Chat completions nest the schema one level further."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json = {}  # noqa: RUF012  pydantic copies it
    given: Json | None = pydantic.Field(default=None, alias="schema")
    name: Any = None
    description: str | None = None
    strict: bool = False

    def form(self) -> Form | None:
        if self.type == "text":
            return None
        schema = self.json_schema.get("schema", self.given)
        if schema is None and self.type == "json_schema":
            raise ApiError(400, 'The format is json_schema, but it has no "schema". Add one, or use json_object.')
        if schema is None or (not schema and self.type == "json_object"):
            schema = ANY_OBJECT
        description = self.json_schema.get("description") or self.description
        if description and isinstance(schema, dict) and schema.get("description") != description:
            lines = (description, schema.get("description"))
            schema = schema | {"description": "\n".join(str(line) for line in lines if line)}
        return Form(schema, strict=self.strict or self.json_schema.get("strict") is True)


class StructuredOutputs(OpenFields):
    """An answer's format in vLLM's API."""

    given: Any = pydantic.Field(default=None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: list[str] | None = None
    grammar: str = ""


class FormatFields(OpenFields):
    response_format: Format = Format()
    json_schema: Any = None
    grammar: str = ""
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: str = ""
    guided_choice: list[str] | None = None
    guided_grammar: str = ""
    regex: str = ""
    ebnf: str = ""
    format: Any = None

    def form(self, own: dict[str, Format | None] | None = None) -> Form:
        """Gives the one form that is asked for. `own` has this API's own formats, by name."""
        formats = {"response_format": self.response_format} | (own or {})
        structured = self.structured_outputs
        asked = {name: given.form() for name, given in formats.items() if given is not None}
        schemas = {
            "json_schema": self.json_schema,
            "guided_json": self.guided_json,
            "structured_outputs.json": structured.given,
            "structured_outputs.json_object": ANY_OBJECT if structured.json_object else None,
            "format": ANY_OBJECT if self.format == "json" else self.format if isinstance(self.format, dict) else None,
        }
        asked |= {name: _schema(name, schema) for name, schema in schemas.items()}
        asked |= {
            "grammar": _grammar(self.grammar),
            "guided_grammar": _grammar(self.guided_grammar),
            "structured_outputs.grammar": _grammar(structured.grammar),
            "ebnf": _grammar(self.ebnf),
            "regex": _regex(self.regex),
            "guided_regex": _regex(self.guided_regex),
            "structured_outputs.regex": _regex(structured.regex),
            "guided_choice": _choice(self.guided_choice),
            "structured_outputs.choice": _choice(structured.choice),
        }
        return _only({name: form for name, form in asked.items() if form is not None})


def _only(forms: dict[str, Form]) -> Form:
    """Gives the one form that the fields ask for, or refuses.

    A schema may come with a request for JSON, or be given twice.
    """
    if any(form.schema not in (None, ANY_OBJECT) for form in forms.values()):
        forms = {name: form for name, form in forms.items() if form.schema != ANY_OBJECT}
    first_name, first = next(iter(forms.items()), ("", Form()))
    for name, form in forms.items():
        if (form.schema, form.pattern) != (first.schema, first.pattern):
            raise ApiError(400, f"{first_name} and {name} ask for different forms of answer. Send only one.")
    return first


def _schema(name: str, schema: Any) -> Form | None:
    if schema is None or schema == "":
        return None
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise ApiError(400, f'{name} must be a JSON schema, like {{"type": "object"}}.')
    return Form(schema or ANY_OBJECT)


def _grammar(source: str) -> Form | None:
    return Form(pattern=Pattern("gbnf" if "::=" in source else "lark", source)) if source.strip() else None


def _regex(source: str) -> Form | None:
    return Form(pattern=Pattern("regex", source)) if source else None


def _choice(strings: list[str] | None) -> Form | None:
    return Form(pattern=Pattern("choice", tuple(strings))) if strings else None
