"""A conversation as token ids, by the model's own chat template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotset.host.errors import HotsetError
from hotset.text.history import Abilities, History, Turn, probe
from hotset.text.messages import Message, Messages, read_messages
from hotset.text.shield import Shield, unshield
from hotset.text.style import Style, detect_style
from hotset.text.tokenizer import Tokenizer
from hotset.text.tools import Tool, read_tools

if TYPE_CHECKING:
    import jinja2

    from hotset.weights.gguf import ModelFile

# gpt-oss's template writes the header of a past call in another order than the model does.
_HARMONY_CALL = re.compile(r"<\|start\|>assistant to=(functions\..+?)<\|channel\|>commentary json<\|message\|>")
_HARMONY_CALL_AS_WRITTEN = r"<|start|>assistant<|channel|>commentary to=\1 <|constrain|>json<|message|>"


class ChatTemplate:
    """A model with no usable template fails only when a conversation is encoded; a `path` is checked at once."""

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

    def encode(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `variables` are the template's own, such as `enable_thinking`."""
        return self.shield.encode(self.render(read_messages(messages), read_tools(tools), read_variables(variables)))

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


def read_variables(variables: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(variables, Mapping | None):
        raise HotsetError('chat_template_kwargs must be an object, like {"enable_thinking": false}.')
    return dict(variables or {})
