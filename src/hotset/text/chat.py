"""One request for an assistant turn: its prompt, the parser of its reply, and the grammar that the reply obeys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from hotset.host.errors import HotsetError
from hotset.text.history import split_think
from hotset.text.messages import Message, Messages, read_messages
from hotset.text.reply import HarmonyParser, Opening, ReplyParser, TaggedParser
from hotset.text.style import CHANNEL, END, END_THINK, MESSAGE, START, THINK
from hotset.text.template import ChatTemplate, read_variables
from hotset.text.tools import Schema, Tool, read_tools

if TYPE_CHECKING:
    from hotset.text.grammar import Compiler, Grammar, NoCalls

# Templates that take an effort know these three.
_EFFORTS = {
    "none": "low",
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Messages
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one tool that must be called
    parallel_calls: bool = True
    schema: Schema | None = None  # of the answer; {"type": "object"} asks for any JSON object
    reasoning: bool | str | None = None  # off, on, or an effort from "none" to "max"; None leaves it to the model
    variables: Mapping[str, Any] | None = None  # for the template; they win over `reasoning`
    prefill: bool = False  # continue the last message, if it is the assistant's
    stop: Sequence[str] = ()


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    parser: ReplyParser
    grammar: "Grammar | NoCalls | None"


class Chat:
    """One for a model. Thread-safe; what it returns belongs to one request."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def prompt(self, request: ChatRequest) -> list[int]:
        """The prompt alone, for counting tokens."""
        return self._render(request, read_tools(request.tools))[0]

    def prepare(self, request: ChatRequest) -> PreparedChat:
        """Every refusal comes from here. It may compile a grammar, so keep it off the engine's thread."""
        tools = read_tools(request.tools)
        offered = _callable(request, tools)
        prompt, opening, answer = self._render(request, tools)
        tokenizer, style = self._template.tokenizer, self._template.style
        parser = HarmonyParser if style.kind == "harmony" else TaggedParser
        grammar = self._grammar(request, offered, opening, answer) if tools or request.schema is not None else None
        return PreparedChat(prompt, parser(tokenizer, style, opening, offered, request.stop), grammar)

    def _render(self, request: ChatRequest, tools: Mapping[str, Tool]) -> tuple[list[int], Opening, str]:
        template = self._template
        messages, begun = read_messages(request.messages), Message("assistant")
        if request.prefill and messages[-1].role == "assistant" and not messages[-1].tool_calls:
            begun = split_think(messages.pop()) if template.style.thinks else messages.pop()
        variables = _reasoning_variables(request.reasoning) | read_variables(request.variables)
        if any(message.reasoning_content for message in messages):
            variables.setdefault("preserve_thinking", True)  # or each new user turn would change the older ones
        text = template.render(messages, tools, variables)
        reasoning, answer = map(template.shield.text, (begun.reasoning_content, begun.content))
        if template.style.kind == "harmony":
            ending, opening = _harmony_ending(reasoning, answer)
        else:
            may_think = variables.get("enable_thinking") is not False
            ending, opening = _tagged_ending(text, reasoning, answer, template.style.thinks, may_think)
        return template.shield.encode(text + ending), opening, begun.content

    def _grammar(
        self, request: ChatRequest, offered: Mapping[str, Tool], opening: Opening, answer: str
    ) -> "Grammar | NoCalls | None":
        from hotset.text.grammar import Demand, Grammar, NoCalls

        tokenizer, style = self._template.tokenizer, self._template.style
        if request.schema is not None:
            if not isinstance(request.schema, Mapping):
                raise HotsetError('The response format\'s schema must be a JSON object, like {"type": "object"}.')
            self._template.shield.value(request.schema)  # refuses deep nesting, and what JSON cannot hold
        elif not offered and style.kind != "harmony":
            openers = [tokenizer.tags[tag] for tag in style.openers if tag in tokenizer.tags]
            return NoCalls(openers, tokenizer.size) if openers else None
        named = request.tool_name is not None
        must_call = named or request.tool_choice == "required"
        demand = Demand(list(offered.values()), must_call, request.parallel_calls and not named, request.schema)
        return Grammar(self._compiler, demand, opening, answer)

    @cached_property
    def _compiler(self) -> "Compiler":
        from hotset.text.grammar import Compiler

        return Compiler(self._template.tokenizer, self._template.style)


def _callable(request: ChatRequest, tools: Mapping[str, Tool]) -> Mapping[str, Tool]:
    """The others stay in the prompt, so that a change of tool_choice costs no cached tokens."""
    if request.tool_choice not in ("auto", "none", "required"):
        raise HotsetError(f"tool_choice is {request.tool_choice!r:.40}. Use auto, none, required or a function.")
    if request.tool_name is not None:
        if not isinstance(request.tool_name, str) or request.tool_name not in tools:
            raise HotsetError(f"tool_choice names {request.tool_name!r:.80}, which is not in tools. Add it there.")
        return {request.tool_name: tools[request.tool_name]}
    if request.tool_choice == "required" and not tools:
        raise HotsetError("tool_choice requires a call, but there are no tools. Add one, or use auto.")
    return {} if request.tool_choice == "none" else tools


def _reasoning_variables(reasoning: bool | str | None) -> dict[str, Any]:
    if reasoning is None:
        return {}
    if not isinstance(reasoning, bool) and not (isinstance(reasoning, str) and reasoning in _EFFORTS):
        raise HotsetError(f"The reasoning effort is {reasoning!r:.40}. Use one of {', '.join(_EFFORTS)}.")
    on = reasoning not in (False, "none")
    effort = {} if reasoning is True else {"reasoning_effort": _EFFORTS[reasoning or "none"]}
    return {"enable_thinking": on, "thinking": on, **effort}


def _tagged_ending(text: str, reasoning: str, answer: str, thinks: bool, may_think: bool) -> tuple[str, Opening]:
    """What goes after the template's generation prompt. Supplied text is shielded, so it cannot end in a tag."""
    opened, closed = text.rstrip().endswith(THINK), text.rstrip().endswith(END_THINK)
    answering = Opening.MID_ANSWER if answer else Opening.ANSWER
    if closed:
        return answer, answering
    if not (opened or thinks):
        return answer, Opening.MID_ANSWER if answer else Opening.FRESH
    block = ("" if opened else THINK + "\n") + reasoning
    if answer or (opened and not may_think):  # some templates open the block whatever they are told
        return f"{block}\n{END_THINK}\n\n{answer}", answering
    if reasoning:
        return block, Opening.MID_THOUGHT
    return "", Opening.THINKING if opened else Opening.FRESH


def _harmony_ending(reasoning: str, answer: str) -> tuple[str, Opening]:
    analysis = f"{CHANNEL}analysis{MESSAGE}{reasoning}" if reasoning else ""
    if not answer:
        return analysis, Opening.MID_THOUGHT if reasoning else Opening.FRESH
    between = f"{END}{START}assistant" if reasoning else ""
    return f"{analysis}{between}{CHANNEL}final{MESSAGE}{answer}", Opening.MID_ANSWER
