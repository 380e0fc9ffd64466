"""Whether a model reasons, for how long, and whether the client sees it, under each name that servers give these."""

from typing import Any, Literal

import pydantic

from hotset.server.protocol.fields import OpenFields
from hotset.server.protocol.wire import Json


class ReasoningOptions(OpenFields):
    """OpenAI's `reasoning` object, with what gateways such as OpenRouter add."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None
    exclude: bool = False
    context: str = "auto"


class Thinking(OpenFields):
    """Anthropic's `thinking` object, which DeepSeek and GLM take in chat completions."""

    type: str = "adaptive"
    enabled: bool = True
    budget_tokens: int | None = None
    display: str | None = None
    clear_thinking: bool | None = None

    @property
    def on(self) -> bool:
        return self.enabled and self.type not in ("disabled", "off", "none")


class ThinkingFields(OpenFields):
    chat_template_kwargs: Json | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    reasoning_effort: str | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    think: Any = None
    reasoning_budget: int | None = None
    reasoning_budget_tokens: int | None = None
    thinking_budget: int | None = None
    thinking_budget_tokens: int | None = None
    thinking_token_budget: int | None = None
    preserve_thinking: bool | None = None
    include_reasoning: bool = True
    reasoning_format: Literal["auto", "deepseek", "parsed", "hidden", "none", "raw", "deepseek-legacy"] = "auto"

    @pydantic.field_validator("reasoning", mode="before")
    @classmethod
    def _read_short_reasoning(cls, value: Any) -> Any:
        if isinstance(value, bool) or value in ("on", "off"):
            return {"enabled": value in (True, "on")}
        if isinstance(value, str):
            return {} if value == "auto" else {"effort": value}
        return value

    @pydantic.field_validator("thinking", mode="before")
    @classmethod
    def _read_short_thinking(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {"enabled": value}
        return {"type": value} if value in ("enabled", "disabled", "on", "off", "none") else value

    def effort(self, own: str | None = None) -> bool | str | None:
        """Gives off, on, an effort, or None if nothing is said. Any field that turns reasoning off wins."""
        thinking = self.thinking.on if self.thinking else None
        switches = [
            one for one in (self.enable_thinking, self.reasoning.enabled, thinking, self.think) if one is not None
        ]
        if False in switches:
            return False
        level = self.think if not isinstance(self.think, bool) else None
        return own or self.reasoning_effort or self.reasoning.effort or level or (True if switches else None)

    def budget(self) -> int | None:
        """Gives the most tokens of reasoning. Other servers' fields take -1 for no limit."""
        if self.thinking and self.thinking.on and self.thinking.budget_tokens is not None:
            return self.thinking.budget_tokens
        budgets = (
            self.reasoning.max_tokens,
            self.reasoning_budget_tokens,
            self.thinking_budget_tokens,
            self.thinking_token_budget,
            self.reasoning_budget,
            self.thinking_budget,
        )
        return next((budget for budget in budgets if budget not in (None, -1)), None)

    def template_variables(self) -> Json | None:
        keeps = self.preserve_thinking
        if self.thinking and self.thinking.clear_thinking is not None:
            keeps = not self.thinking.clear_thinking
        if self.reasoning.context == "current_turn":
            keeps = False
        if keeps is None:
            return self.chat_template_kwargs
        return {"preserve_thinking": keeps} | (self.chat_template_kwargs or {})

    @property
    def hides_reasoning(self) -> bool:
        omitted = self.thinking is not None and self.thinking.display == "omitted"
        return omitted or self.reasoning.exclude or not self.include_reasoning or self.reasoning_format == "hidden"
