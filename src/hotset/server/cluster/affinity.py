"""Names a request's conversation, so that Ray's router sends every turn of it to the same replica."""

import hashlib
from collections.abc import Iterator
from typing import Any

from hotset.server.supervisor.relay import Routing
from hotset.text.conversation.content import image_part

PROMPT_START = 1024  # characters or tokens of a raw prompt, which grows at its end


class Opening(Routing):
    """All that the front reads of a body. The replica checks it."""

    prompt_cache_key: Any = None
    input: Any = None
    input_prefix: Any = None

    def conversation(self) -> str:
        """Gives a digest of how the conversation begins, or "" for a request that has none.

        The system prompt is left out: an agent's conversations all share it, and some clients change it in each turn.
        """
        if isinstance(self.prompt_cache_key, str) and self.prompt_cache_key:
            pieces = [self.prompt_cache_key]
        elif turns := self.messages or self.input:
            pieces = [turns] if isinstance(turns, str) else list(_first_parts(turns))
        elif isinstance(prompt := self.input_prefix or self.prompt, str | list) and prompt:
            pieces = [*_contents(self.images), str(prompt[:PROMPT_START])[:PROMPT_START]]
        else:
            pieces = list(_contents(self.images))
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece.encode(errors="surrogatepass"))
        return digest.hexdigest() if any(pieces) else ""


def _first_parts(turns: Any) -> Iterator[str]:
    """Gives what the user sent before the first reply. Clients respell the rest, and move their cache marks about."""
    for turn in turns if isinstance(turns, list) else ():
        role = turn.get("role") if isinstance(turn, dict) else None
        if role not in ("system", "developer", "user"):
            return
        if role == "user":
            yield from _contents(turn.get("images"))
            yield from _contents(turn.get("content"))


def _contents(parts: Any) -> Iterator[str]:
    """Gives each part's text, or its image's data: many images are sent with one question, such as "Describe it"."""
    for part in parts if isinstance(parts, list) else [parts]:
        content = (part.get("text") or image_part(part).source) if isinstance(part, dict) else part
        if isinstance(content, str):
            yield content
