"""A chat reply, token by token, as reasoning, answer text and tool calls."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from hotset.text.messages import ToolCall
from hotset.text.parts import Call, Part, Reasoning, Text
from hotset.text.stream import Finder
from hotset.text.style import (
    CHANNEL,
    END,
    END_CALL,
    END_FUNCTION,
    END_VALUE,
    FUNCTION,
    MESSAGE,
    START,
    VALUE,
    Scanner,
    Style,
    Tag,
)
from hotset.text.tokenizer import Tokenizer, without_surrogates
from hotset.text.tools import Tool, missing_closers, parse_arguments, parse_glm_calls, parse_json_calls, parse_xml_calls


class Opening(Enum):
    """Where the prompt leaves the model."""

    FRESH = auto()  # it may still open a think block
    THINKING = auto()
    ANSWER = auto()  # its think block is closed
    MID_THOUGHT = auto()  # it continues supplied reasoning
    MID_ANSWER = auto()  # it continues a supplied answer

    @property
    def thinking(self) -> bool:
        return self in (Opening.THINKING, Opening.MID_THOUGHT)


class _Trimmer:
    """Drops leading white space, and holds trailing white space until more text shows that it is inside."""

    def __init__(self, started: bool) -> None:
        self.started = started
        self._held: list[str] = []

    def push(self, text: str) -> str:
        text = text if self.started else text.lstrip()
        body = text.rstrip()
        if not body:
            self._held.append(text)
            return ""
        shown, self._held, self.started = self.release() + body, [text[len(body) :]], True
        return shown

    def release(self) -> str:
        held, self._held = "".join(self._held), []
        return held


class ReplyParser(ABC):
    """Push every generated token, the end token too, then call `finish()`. Nothing that the model writes can fail.

    Stop strings apply to the answer text alone. What cannot be read as a call is returned as text.
    """

    def __init__(
        self, tokenizer: Tokenizer, style: Style, opening: Opening, tools: Mapping[str, Tool], stop: Sequence[str]
    ) -> None:
        self.calls: list[Call] = []
        self.stop_string: str | None = None
        self.reasoning_tokens = 0
        self._tokenizer, self._style, self._tools = tokenizer, style, tools
        self._scanner = Scanner(tokenizer, style, calls=bool(tools), starts_text=opening is Opening.FRESH)
        self._finder = Finder([stop] if isinstance(stop, str) else stop)
        self._thought, self._answer = _Trimmer(opening is Opening.MID_THOUGHT), _Trimmer(started=True)
        self._events: list[Part] = []
        self._ended = False  # by the model, not by a limit
        self._pushed = self._claimed = 0  # tokens; those between the two may yet turn out to be answer text
        self._open(opening)

    @property
    @abstractmethod
    def thinking(self) -> bool:
        """Whether the next token is reasoning."""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> list[Part]:
        self._ended = token in self._tokenizer.end_tokens
        if self._ended:
            return []
        self._pushed += 1
        self.reasoning_tokens += self.thinking
        return self._read(self._scanner.push(token))

    def finish(self) -> list[Part]:
        events = self._read(self._scanner.finish())
        if not self.stopped:
            self._close()
            self._flush_answer(keep_space=not self.calls)
        return events + self._read([])

    @abstractmethod
    def _open(self, opening: Opening) -> None: ...

    @abstractmethod
    def _take(self, part: str) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    def _read(self, parts: list[str]) -> list[Part]:
        for part in parts:
            if not self.stopped:
                self._take(part)
        events, self._events = self._events, []
        return events

    def _claim(self) -> range:
        """The tokens since the last claim."""
        span, self._claimed = range(self._claimed, self._pushed), self._pushed
        return span

    def _reason(self, text: str) -> None:
        self._claim()
        if text := self._thought.push(text):
            self._events.append(Reasoning(text))

    def _say(self, text: str) -> None:
        if self.stopped:
            return
        text, self.stop_string, _ = self._finder.push(text)
        # Templates put their own line breaks between text and calls, so those are not part of the text.
        if text := self._answer.push(text) + (self._answer.release() if self.stopped or not self._tools else ""):
            self._events.append(Text(text, self._claim()))

    def _flush_answer(self, keep_space: bool) -> None:
        text, space = self._answer.push(self._finder.finish()), self._answer.release()
        if text := text + (space if keep_space else ""):
            self._events.append(Text(text, self._claim()))

    def _call(self, calls: Sequence[ToolCall]) -> None:
        self._flush_answer(keep_space=self._style.kind == "granite" and not self.calls)
        self._claim()
        for call in calls:
            name, arguments = map(without_surrogates, (call.name, call.arguments))  # from escapes in its JSON
            self.calls.append(Call(len(self.calls), f"call_{os.urandom(12).hex()}", name, arguments))
            self._events.append(self.calls[-1])


class TaggedParser(ReplyParser):
    """A think block, then text and tagged calls.

    Models draft calls while they think, and also make real ones without closing the block. So a call in the block
    counts only if nothing comes after it.
    """

    def _open(self, opening: Opening) -> None:
        self._thinking = opening.thinking
        self._may_think = opening is Opening.FRESH
        self._skip_space = opening is Opening.ANSWER
        self._lead = ""  # white space that may precede a think block
        self._opener: str | None = None  # of the call being read
        self._body: list[str] = []
        self._drafts: list[ToolCall] = []
        self._draft_text = ""

    @property
    def thinking(self) -> bool:
        return self._thinking

    def _take(self, part: str) -> None:
        tag = part if isinstance(part, Tag) else None
        if self._opener:
            self._take_in_call(part, tag)
        elif tag == self._style.think and (self._may_think or (self._thinking and not self._thought.started)):
            self._thinking, self._may_think, self._lead = True, False, ""
        elif tag == self._style.end_think and (self._thinking or self._may_think):
            self._thinking, self._may_think, self._lead, self._skip_space = False, False, "", True
            self._claim()
        elif tag in self._style.openers:
            self._opener, self._body, self._may_think = tag, [], False
        else:
            self._write(part)

    def _write(self, text: str) -> None:
        if self._drafts and not text.strip():
            self._draft_text += text
            return
        self._drop_drafts()
        if self._thinking:
            self._reason(text)
        elif self._may_think and not text.strip():
            self._lead += text
        elif text := self._lead + (text.lstrip() if self._skip_space else text):
            self._may_think, self._skip_space, self._lead = False, False, ""
            self._say(text)
        else:
            self._claim()

    def _drop_drafts(self) -> None:
        if self._drafts:
            self._reason(self._draft_text)
        self._drafts, self._draft_text = [], ""

    def _take_in_call(self, part: str, tag: str | None) -> None:
        if tag == END_CALL and not self._in_value():
            self._settle(whole=True, closer=part)
        elif tag == self._style.end_think and self._thinking:
            self._settle(whole=False)
            self._take(part)
        elif tag in self._style.openers and tag != FUNCTION and not self._in_value():
            self._settle(whole=True)
            self._take(part)
        else:
            first = self._opener != FUNCTION and part.strip() and not any(map(str.strip, self._body))
            self._body.append(part)
            if first and not self._may_start_call(part):  # the tag was only mentioned
                self._settle(whole=False)

    def _may_start_call(self, text: str) -> bool:
        if self._style.kind == "glm":
            return text[0] != " " and any(name[0] == text.lstrip()[0] for name in self._tools)
        return text.lstrip()[0] in "{[<`"

    def _in_value(self) -> bool:
        """An argument may quote a tag."""
        body = "".join(self._body)
        if self._style.kind == "glm":
            return body.rfind(VALUE) > body.rfind(END_VALUE)
        if self._style.kind == "xml" and not body.lstrip().startswith("{"):
            return "<parameter=" in body and not body.rstrip().endswith((END_FUNCTION, "</parameter>"))
        return missing_closers(body) is None

    def _settle(self, whole: bool, closer: str = "") -> None:
        opener, body, self._opener = self._opener or "", "".join(self._body), None
        inner = (FUNCTION if opener == FUNCTION else "") + body.rstrip().removesuffix(END_CALL)
        parse = parse_xml_calls if inner.lstrip().startswith(FUNCTION) else parse_json_calls
        parse = parse_glm_calls if self._style.kind == "glm" else parse
        calls = parse(inner, self._tools, whole)
        if not calls:
            self._write(opener + body + closer)
        elif self._thinking:
            self._drafts += calls
            self._draft_text += opener + body + closer
        else:
            self._drop_drafts()
            self._call(calls)

    def _close(self) -> None:
        if self._opener:
            self._settle(whole=self._ended)
        if self._drafts:
            self._call(self._drafts)
        elif not self.calls:
            self._say(self._lead)


_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class HarmonyParser(ReplyParser):
    """Messages, each a header that names a channel and perhaps a recipient, and a body."""

    def _open(self, opening: Opening) -> None:
        self._header: list[str] = []
        self._channel = {Opening.MID_THOUGHT: "analysis", Opening.MID_ANSWER: "final"}.get(opening)  # None in a header
        self._recipient = ""
        self._body: list[str] = []
        self._said = False

    @property
    def thinking(self) -> bool:
        return self._channel == "analysis" and not self._recipient

    def _take(self, part: str) -> None:
        tag = part if isinstance(part, Tag) else None
        if tag in (END, START):
            self._end_message(whole=True)
            self._header += [part] if tag == START else []
        elif self._channel is None and tag == MESSAGE:
            header = "".join(self._header)
            self._claim()
            recipient = _RECIPIENT.search(header)
            self._recipient = recipient[1] if recipient and self._tools else ""
            self._channel = "analysis" if "analysis" in _RECIPIENT.sub("", header) else "final"
            if not self._recipient and self._channel == "analysis":
                self._reason("\n")
            elif not self._recipient and self._said:
                self._say("\n\n")
        elif self._channel is None:
            self._header.append(part)
        elif tag == CHANNEL:  # the model left out the end of one message and the start of the next
            self._end_message(whole=True)
            self._header.append(part)
        elif self._recipient:
            self._body.append(part)
        elif self._channel == "analysis":
            self._reason(part)
        else:
            self._said = True
            self._say(part)

    def _end_message(self, whole: bool) -> None:
        if self._recipient:
            body = "".join(self._body)
            arguments = parse_arguments(body, whole)
            if arguments is None:
                self._say(body)
            else:
                self._call([ToolCall(self._recipient, arguments)])
        elif self._channel is None and not any(isinstance(part, Tag) for part in self._header):
            self._say("".join(self._header))  # a reply with no header at all
        self._header, self._channel, self._recipient, self._body = [], None, "", []

    def _close(self) -> None:
        self._end_message(self._ended)
