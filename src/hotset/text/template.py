"""A conversation as text, by the model's own chat template."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotset.host.errors import HotsetError
from hotset.text.history import Abilities, History, Turn, probe
from hotset.text.messages import Message, ToolCall
from hotset.text.shield import Shield, unshield
from hotset.text.style import END_CALL, Style, detect_style
from hotset.text.tokenizer import Tokenizer
from hotset.text.tools import Tool, dump, read_tools

if TYPE_CHECKING:
    import jinja2

    from hotset.weights.gguf import ModelFile

# gpt-oss's template writes the header of a past call in another order than the model does.
_HARMONY_CALL = re.compile(r"<\|start\|>assistant to=(functions\..+?)<\|channel\|>commentary json<\|message\|>")
_HARMONY_CALL_AS_WRITTEN = r"<|start|>assistant<|channel|>commentary to=\1 <|constrain|>json<|message|>"

# Stands for a reply, to show where the template ends it. No input can guess it.
_STAND_IN = os.urandom(16).hex()
_AFTER_ARGUMENT = re.compile(rf"[^<]{{0,8}}(?:(?=<\|call\|>)|(?:</\w+>\s*){{0,2}}{END_CALL})")


class ChatTemplate:
    """A model with no usable template fails only when a conversation is rendered; a `path` is checked at once."""

    def __init__(self, file: "ModelFile", tokenizer: Tokenizer, path: Path | None = None) -> None:
        self.tokenizer = tokenizer
        self._origin = path or file.path
        self._source = file.metadata.get("tokenizer.chat_template")
        if path is not None:
            try:
                self._source = Path(path).read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise HotsetError(f"--chat-template {path} cannot be read ({error}). Name a Jinja file.") from error
            _ = self._template

    def render(self, messages: Sequence[Message], tools: Mapping[str, Tool], variables: Mapping[str, Any]) -> str:
        """Shielded text. If the template refuses the conversation, it gets a plainer one before that is an error."""
        context = self.shield.value(variables)
        can = self._abilities
        plain = Abilities(system=can.system)
        errors = []
        for abilities in (can, replace(can, tools=False), replace(plain, tools=can.tools), plain):
            turns, definitions = History(self.style, abilities, self.shield).fit(messages, tools)
            try:
                return self._run(turns, definitions, context)
            except HotsetError as error:
                errors.append(error)
        raise errors[0]

    def head(self, messages: Sequence[Message], tools: Mapping[str, Tool], variables: Mapping[str, Any]) -> str | None:
        """What the template makes of the tools and variables. None if it moves them, or other text, as a chat grows."""
        if not self._only_appends:
            return None
        opening = [Message("system", "a")] if messages and messages[0].role == "system" else []
        return self._history([*opening, Message("user", "b")], tools, variables)

    def render_after(
        self, at: int, messages: Sequence[Message], tools: Mapping[str, Tool], variables: Mapping[str, Any]
    ) -> str | None:
        """The prompt from the tag that ends the reply `messages[at]`. None if there is no telling where that is."""
        calls = messages[at].tool_calls if self._abilities.calls else ()
        if len(calls) > 1 and not self._abilities.parallel_calls:
            return None
        marked = tuple(ToolCall(call.name, dump({"key": _STAND_IN}), call.id) for call in calls)
        reply = Message("assistant", "" if calls else _STAND_IN, tool_calls=marked)
        _, found, text = self.render([*messages[:at], reply, *messages[at + 1 :]], tools, variables).rpartition(
            _STAND_IN
        )
        if calls:
            if not (closers := _AFTER_ARGUMENT.match(text)):
                return None
            text = text[closers.end() :]
        text = text.lstrip()
        return text if found and self.shield.starts_with_tag(text) else None

    def _history(
        self, messages: Sequence[Message], tools: Mapping[str, Tool], variables: Mapping[str, Any]
    ) -> str | None:
        try:
            return self.render(messages, tools, {**variables, "add_generation_prompt": False})
        except HotsetError:
            return None

    @cached_property
    def _only_appends(self) -> bool:
        tools = read_tools([{"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}])
        messages = [Message(role, role[0]) for role in ("system", "user", "assistant", "user")]
        short, long = (self._history(messages[:count], tools, {}) for count in (2, 4))
        return short is not None and long is not None and long.startswith(short)

    @cached_property
    def style(self) -> Style:
        return detect_style(self._source if isinstance(self._source, str) else "", self.tokenizer.tags)

    @cached_property
    def shield(self) -> Shield:
        return Shield(self.tokenizer)

    @cached_property
    def _abilities(self) -> Abilities:
        return probe(lambda turns, tools: self._run(turns, tools, {}), self.style)

    def _run(self, turns: list[Turn], tools: list[Turn] | None, variables: Mapping[str, Any]) -> str:
        template, tokenizer = self._template, self.tokenizer
        roles = {"bos": tokenizer.bos, "eos": tokenizer.eos, "unk": tokenizer.unknown, "pad": tokenizer.pad}
        names = {
            f"{role}_token": tokenizer.decode([token], special=True)
            for role, token in roles.items()
            if token is not None
        }
        context = {"add_generation_prompt": True, "documents": None, **variables, **names}
        try:
            text = template.render(context, messages=turns, tools=tools)
        except Exception as error:  # a template is a program, and can fail in any way
            if tools is None and isinstance(error, TypeError):  # some loop over the tools without looking
                return self._run(turns, [], variables)
            cause = unshield(str(error))[:300].rstrip(".")
            raise HotsetError(
                f"The chat template of {self._origin} refused the conversation: {cause}. "
                "Change the messages, or pass another template with --chat-template."
            ) from error
        return _HARMONY_CALL.sub(_HARMONY_CALL_AS_WRITTEN, text) if self.style.kind == "harmony" else text

    @cached_property
    def _template(self) -> "jinja2.Template":
        from hotset.text.sandbox import compile_template

        if not isinstance(self._source, str) or not self._source.strip():
            raise HotsetError(
                f"{self._origin} has no chat template. Pass one with --chat-template FILE, or send plain text (--raw)."
            )
        try:
            return compile_template(self._source)
        except Exception as error:  # Jinja lets some of Python's own errors through
            raise HotsetError(
                f"The chat template of {self._origin} is not valid Jinja: {error}. "
                "Pass a working one with --chat-template FILE."
            ) from error
