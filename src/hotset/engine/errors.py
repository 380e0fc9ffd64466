"""Refusals and failures that a server must tell apart."""

from hotset.host.errors import HotsetError


class PromptTooLongError(HotsetError):
    def __init__(self, model: str, tokens: int, limit: int) -> None:
        super().__init__(model, tokens, limit)
        self.model, self.tokens, self.limit = model, tokens, limit

    def __str__(self) -> str:
        return (
            f"{self.model}: the prompt has {self.tokens} tokens, and the context holds {self.limit}. "
            "Shorten it, or raise --ctx."
        )


class QueueFullError(HotsetError):
    """Too many requests are open. The same one may succeed later."""


class EngineStoppedError(HotsetError):
    """The engine has failed or been closed, through no fault of the request."""


class ReplyError(HotsetError):
    """A reply could not be turned into text or calls, through no fault of the request."""
