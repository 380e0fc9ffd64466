"""Checks that a prompt holds what the request said, since a template may drop any of it in silence."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from hotset.text.conversation.messages import Message
from hotset.text.conversation.tools import Tool

_WORDS = re.compile(r"[^\W_]+(?: [^\W_]+)*")  # what trimming, quoting and escaping leave alone
_SAMPLE = 120  # characters at each end of a text


def first_lost(prompt: str, messages: Sequence[Message], tools: Mapping[str, Tool]) -> str | None:
    """Names the first thing that is missing, such as "a system message". It looks for a phrase from each end."""
    offset = 0
    for what, text in _texts(messages, tools):
        for sample in dict.fromkeys((text[:_SAMPLE], text[-_SAMPLE:])):
            phrase = max(_WORDS.findall(sample), key=len, default="")
            offset = _find(prompt, phrase, offset)
            if offset < 0:  # a template may have written it as JSON
                offset = _find(prompt, json.dumps(phrase)[1:-1], 0)
            if offset < 0:
                return what
    return None


def _find(prompt: str, phrase: str, offset: int) -> int:
    """Finds a text in the prompt.

    Most texts come in order, so going on from the last one keeps the whole search linear.
    """
    found = prompt.find(phrase, offset)
    return found if found >= 0 else prompt.rfind(phrase, 0, offset + len(phrase))


def _texts(messages: Sequence[Message], tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
    for name, tool in tools.items():
        yield "a tool", name
        if isinstance(description := tool.definition["function"].get("description"), str):
            yield "a tool's description", description
    for message in messages:
        yield f"a message of the role {message.role}", message.content
        for call in message.tool_calls:
            yield "a tool call", call.name
