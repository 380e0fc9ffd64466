"""Conversations in which every text is a word of its own, as the request bodies of each API."""

import json
from itertools import count
from typing import NamedTuple

from hotset.server.apis.anthropic.messages import MessagesBody
from hotset.server.apis.common.job import Served
from hotset.server.apis.openai.chat import ChatBody
from hotset.server.apis.openai.responses import ResponsesBody

EFFORTS = (None, "none", "minimal", "low", "medium", "high", "xhigh", "max")
# A "step" is a reply with text and a call, and its result; "steps" has two calls; a "stray" result has no call.
KINDS = ("system", "user", "assistant", "step", "steps", "call", "stray")


class Turn(NamedTuple):
    role: str
    text: str
    calls: tuple = ()  # of an id, a name and arguments
    call_id: str = ""


class Conversation:
    def __init__(self, kinds, tools=False, schema=False, effort=None, dress="{}"):
        """`dress` is a format that surrounds each message's word."""
        self.words, self._numbers, self.effort = [], count(), effort
        self.tools = [self._tool(), self._tool()] if tools else []
        self.schema = self._object(answer={"type": "string", "description": self._word()}) if schema else None
        self.turns = []
        for kind in kinds:
            text = dress.replace("{}", self._word())
            if kind == "stray":
                self.turns.append(Turn("tool", text, call_id="call_lost"))
            elif kind in ("step", "steps", "call"):
                calls = tuple(self._call() for _ in range(1 + (kind == "steps")))
                self.turns.append(Turn("assistant", text, calls))
                for call_id, _, _ in calls if kind != "call" else ():
                    self.turns.append(Turn("tool", dress.replace("{}", self._word()), call_id=call_id))
            else:
                self.turns.append(Turn(kind, text))

    def lost_from(self, prompt):
        return [word for word in self.words if word not in prompt]

    def _word(self):
        self.words.append(f"w{next(self._numbers)}q")
        return self.words[-1]

    def _call(self):
        return f"call_{next(self._numbers):024}", self._word(), {self._word(): self._word(), "list": [self._word()]}

    def _object(self, **properties):
        return {"type": "object", "properties": properties, "required": list(properties)}

    def _tool(self):
        """With the references, unions and lists that pydantic writes."""
        item = self._object(**{self._word(): {"type": "integer", "description": self._word()}})
        maybe = {"anyOf": [{"type": "string", "enum": [self._word()]}, {"type": "null"}], "default": None}
        items = {"type": "array", "items": {"$ref": "#/$defs/Item"}, "description": self._word()}
        parameters = self._object(**{self._word(): maybe, self._word(): items}) | {"$defs": {"Item": item}}
        return {"name": self._word(), "description": self._word(), "parameters": parameters}

    def for_chat(self):
        messages = []
        for turn in self.turns:
            calls = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
                for call_id, name, arguments in turn.calls
            ]
            more = {"tool_calls": calls} if calls else {"tool_call_id": turn.call_id} if turn.call_id else {}
            messages.append({"role": turn.role, "content": turn.text} | more)
        body = {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in self.tools]}
        if self.schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "a", "schema": self.schema}}
        return ChatBody, body | {"reasoning_effort": self.effort}

    def for_messages(self):
        messages = []
        for turn in self.turns:
            blocks = [{"type": "text", "text": turn.text}]
            if turn.role == "tool":
                blocks = [{"type": "tool_result", "tool_use_id": turn.call_id, "content": blocks}]
            blocks += [{"type": "tool_use", "id": one[0], "name": one[1], "input": one[2]} for one in turn.calls]
            messages.append({"role": "user" if turn.role == "tool" else turn.role, "content": blocks})
        body = {"system": messages.pop(0)["content"]} if len(messages) > 1 and messages[0]["role"] == "system" else {}
        body["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in self.tools
        ]
        body["output_config"] = {"format": {"type": "json_schema", "schema": self.schema}} if self.schema else {}
        if self.effort == "none":
            body["thinking"] = {"type": "disabled"}
        elif self.effort:
            body["thinking"] = {"type": "adaptive"}
            body["output_config"]["effort"] = self.effort
        return MessagesBody, body | {"messages": messages, "max_tokens": 1}

    def for_responses(self):
        items = []
        for turn in self.turns:
            if turn.role == "tool":
                items.append({"type": "function_call_output", "call_id": turn.call_id, "output": turn.text})
                continue
            part = {"type": "output_text" if turn.role == "assistant" else "input_text", "text": turn.text}
            items.append({"role": turn.role.replace("system", "developer"), "content": [part]})
            items += [
                {"type": "function_call", "call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
                for call_id, name, arguments in turn.calls
            ]
        body = {"input": items, "tools": [{"type": "function", **tool} for tool in self.tools]}
        if self.schema:
            body["text"] = {"format": {"type": "json_schema", "name": "a", "schema": self.schema}}
        return ResponsesBody, body | {"reasoning": {"effort": self.effort}}

    def requests(self, llm):
        """What each API makes of it. Any loaded model will do, since the result is not yet a prompt."""
        for kind, body in (self.for_chat(), self.for_messages(), self.for_responses()):
            yield kind.model_validate_json(json.dumps(body)).translate(Served(llm)).prompts[0]


def text_of(model, request):
    return model.tokenizer.decode(model.chat.prompt(request), special=True)
