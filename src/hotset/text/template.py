"""A conversation as token ids, by the model's own chat template."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotset.host.errors import HotsetError
from hotset.text.messages import Messages, read_messages
from hotset.text.shield import Shield, unshield
from hotset.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jinja2

    from hotset.weights.gguf import ModelFile


class ChatTemplate:
    """A model with no usable template fails only when a conversation is encoded; a `path` is checked at once."""

    def __init__(self, file: "ModelFile", tokenizer: Tokenizer, path: Path | None = None) -> None:
        self._tokenizer = tokenizer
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
        turns = [{"role": message.role, "content": message.content} for message in read_messages(messages)]
        template, tokenizer = self._template, self._tokenizer
        roles = {"bos": tokenizer.bos, "eos": tokenizer.eos, "unk": tokenizer.unknown, "pad": tokenizer.pad}
        context = {
            f"{role}_token": tokenizer.decode([token], special=True)
            for role, token in roles.items()
            if token is not None
        }
        supplied = {
            "add_generation_prompt": True,
            "documents": None,
            **(variables or {}),
            "messages": turns,
            "tools": tools,
        }
        context |= self._shield.value(supplied)
        try:
            rendered = template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            raise HotsetError(
                f"The chat template of {self._origin} refused the conversation: {unshield(str(error))[:300]}. "
                "Change the messages, or pass another template with --chat-template."
            ) from error
        return self._shield.encode(rendered)

    @cached_property
    def _shield(self) -> Shield:
        return Shield(self._tokenizer)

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
