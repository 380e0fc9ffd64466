"""Reads a reply in Harmony, gpt-oss's format of channels and messages."""

import re

from hotset.text.conversation.messages import ToolCall
from hotset.text.conversation.style import CHANNEL, CONSTRAIN, END, MESSAGE, START, Tag
from hotset.text.replies.calls import read_arguments
from hotset.text.replies.parser import Opening, ReplyParser

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_ANALYSIS = re.compile(rf"(?:\A|{re.escape(CHANNEL)}|assistant)\s*+analysis")
# What a header rightly holds besides a recipient: a role, a channel and a format, each with its tag.
_HEADER = re.compile(
    rf"(?:{'|'.join(map(re.escape, (START, CHANNEL, CONSTRAIN)))})\s*+(?:[a-z_]++|JSON)?(?:\s++(?:json|code)\b)*+"
    r"|\A\s*+(?:(?:assistant|analysis|commentary|final|json)\s*+)++(?=<\|)"
)


def _stray_text(header: str) -> str:
    """Gives the text in a header that is no part of one."""
    return _HEADER.sub("", _RECIPIENT.sub("", header) + MESSAGE).removesuffix(MESSAGE).strip()


class HarmonyParser(ReplyParser):
    """Reads messages, each a header that names a channel and perhaps a recipient, and a body."""

    def _open(self, opening: Opening) -> None:
        self._header: list[str] = []
        self._channel = {Opening.MID_THOUGHT: "analysis", Opening.MID_ANSWER: "final"}.get(opening)  # None in a header
        self._recipient = ""
        self._body: list[str] = []
        self._said = False
        self._drop_space = False

    @property
    def thinking(self) -> bool:
        return self._channel == "analysis" and not self._recipient

    @property
    def _in_argument(self) -> bool:
        return bool(self._recipient)

    def _take(self, part: str) -> None:
        tag = part if isinstance(part, Tag) else None
        if tag in (END, START):
            self._end_message(whole=True)
            self._header += [part] if tag == START else []
        elif self._channel is None and tag == MESSAGE:
            self._end_header()
            if not self._recipient:
                self._separate()
        elif self._channel is None:
            self._header.append(part)
        elif tag == CHANNEL:  # the model left out the end of one message and the start of the next
            self._end_message(whole=True)
            self._header.append(part)
        elif self._recipient:
            self._body.append(part)
        else:
            self._write(part.removeprefix(" ") if self._drop_space else part)
            self._drop_space = False

    def _write(self, text: str) -> None:
        if self._channel == "analysis":
            self._reason(text)
        else:
            self._said = True
            self._say(text)

    def _end_header(self) -> None:
        header = "".join(self._header)
        recipient = _RECIPIENT.search(header)
        name = recipient[1] if recipient and self._tools else ""
        self._recipient = name if name in self._tools or name not in ("assistant", "user", "all") else ""
        self._channel = "analysis" if _ANALYSIS.search(header) else "final"
        self._drop_space = self._tokenizer.space_prefix  # SentencePiece starts the text after a tag with one
        if stray := _stray_text(header):
            self._separate()
            self._write(stray)
        self._claim()

    def _separate(self) -> None:
        """Parts a message from the one before it."""
        if self._channel == "analysis":
            self._reason("\n")
        elif self._said:
            self._say("\n\n")

    def _end_message(self, whole: bool) -> None:
        if self._recipient:
            body = "".join(self._body)
            arguments = read_arguments(body, whole)
            if arguments is None:
                self._say(body)
            else:
                self._call([ToolCall(self._recipient, arguments)])
        elif self._channel is None and not any(isinstance(part, Tag) for part in self._header):
            self._say("".join(self._header))  # a reply with no header at all
        elif self._channel is None and (whole or " " in _stray_text("".join(self._header))):
            self._end_header()  # the model left out <|message|>, and no limit merely cut a word of the header
        self._header = []
        self._channel = None
        self._recipient = ""
        self._body = []

    def _close(self) -> None:
        self._end_message(self._ended)
