"""One request for an assistant turn: its prompt, the parser of its reply, and the grammar that the reply obeys."""

from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from hotset.host.errors import HotsetError
from hotset.text.echoes import Echo, Echoes, chained, digest
from hotset.text.grammar import Budget, Compiler, Constraint, Demand, Grammar, NoCalls
from hotset.text.history import split_think
from hotset.text.messages import Message, Messages, read_messages
from hotset.text.reply import HarmonyParser, Opening, ReplyParser, TaggedParser
from hotset.text.schema import Pattern
from hotset.text.shield import unshield
from hotset.text.style import CHANNEL, END, END_THINK, MESSAGE, START, THINK
from hotset.text.template import ChatTemplate
from hotset.text.tools import Offer, Schema, Tool, read_tool_choice, read_tools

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
    """What every protocol is translated to. Messages, tools and the choice of them have OpenAI's forms."""

    messages: Messages
    tools: Sequence[Mapping[str, Any]] | None = None
    deferred_tools: Collection[str] = ()  # names of those that the messages describe, and the template does not list
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    schema: Schema | None = None  # of the answer; {"type": "object"} asks for any JSON object
    strict: bool = False  # refuse the schema if one of its keywords cannot be enforced
    pattern: Pattern | None = None  # of the answer, in place of a schema
    reasoning: bool | str | None = None  # off, on, or an effort from "none" to "max"; None leaves it to the model
    reasoning_budget: int | None = None  # tokens, after which the reasoning is closed
    chat_template_kwargs: Mapping[str, Any] | None = None  # they win over `reasoning`
    prefill: bool = False  # continue the last message, if it is the assistant's


@dataclass(frozen=True)
class PreparedChat:
    prompt: list[int]
    parser: ReplyParser
    grammar: Constraint | None
    remember: Callable[[Mapping[str, Any], list[int]], None]  # takes the finished reply, as a message and as tokens
    again: Callable[[], "PreparedChat"]  # the same prompt, with a fresh parser and grammar, for another choice


@dataclass(frozen=True)
class _Prompt:
    echo: Echo | None  # what it starts with
    rest: "array[int]"
    key: bytes | None  # of its messages; None if its reply is not to be remembered
    opening: Opening
    begun: Message  # the supplied beginning of the reply

    def ids(self) -> list[int]:
        return (self.echo.ids() if self.echo else []) + self.rest.tolist()


class Chat:
    """One for a model. Thread-safe; what it returns belongs to one request."""

    def __init__(self, template: ChatTemplate, vet: Callable[[str], object] = len) -> None:
        """`vet` sees a prompt's text before it is tokenised, and may refuse it."""
        self._template, self._vet = template, vet
        self._echoes = Echoes()

    def prompt(self, request: ChatRequest) -> list[int]:
        """The prompt alone, for counting tokens."""
        return self._render(request, self._tools(request)[0]).ids()

    def prepare(self, request: ChatRequest, stop: Sequence[str] = ()) -> PreparedChat:
        """Every refusal comes from here. It may compile a grammar, so keep it off the engine's thread."""
        tools, offer = self._tools(request)
        prompt = self._render(request, tools)
        ids = prompt.ids()

        def remember(reply: Mapping[str, Any], tokens: list[int]) -> None:
            self._remember(prompt, read_messages([reply])[0], tokens, tools)

        def fresh() -> PreparedChat:
            grammar = self._within_budget(self._grammar(request, offer, prompt, tools), request, prompt)
            return PreparedChat(ids, self._parser(prompt, offer.tools, stop), grammar, remember, fresh)

        return fresh()

    def constraint(
        self, schema: Schema | None = None, pattern: Pattern | None = None, strict: bool = False
    ) -> Constraint | None:
        """Gives the grammar of a raw completion, or None if nothing is demanded. It needs no template."""
        if schema is None and pattern is None:
            return None
        return Grammar.raw(self._compiler, schema, pattern, strict)

    def warm(self) -> None:
        """Build every table now, for they hold the GIL for many rounds. What fails will fail again when it is used."""
        with suppress(HotsetError):
            self._template.tokenizer.encode("")
            self.prepare(ChatRequest(messages=[Message("user")], schema={"type": "object"}))

    def _tools(self, request: ChatRequest) -> tuple[Mapping[str, Tool], Offer]:
        """Those for the prompt, where even the ruled-out ones stay so that tool_choice costs no cached tokens."""
        tools = read_tools(request.tools)
        offer = read_tool_choice(request.tool_choice, tools)
        openers = self._template.style.openers
        if not offer.tools and openers and openers[0] not in self._template.tokenizer.tags:
            return {}, offer  # a call that is spelled out has no token to forbid
        return tools, offer

    def _render(self, request: ChatRequest, tools: Mapping[str, Tool]) -> _Prompt:
        template = self._template
        messages, begun = read_messages(request.messages), Message("assistant")
        if template.style.thinks:
            messages = list(map(split_think, messages))
        if request.prefill and messages[-1].role == "assistant" and not messages[-1].tool_calls:
            begun = messages.pop()
        variables = _variables(request, template.style.kind == "harmony")
        # Qwen's and GLM's names for it. Unless reasoning is kept, each new user turn changes the older ones.
        keep = variables.get("preserve_thinking", True) and not variables.get("clear_thinking")
        variables = {"preserve_thinking": keep, "clear_thinking": not keep} | variables

        listed = {name: tool for name, tool in tools.items() if name not in request.deferred_tools}
        key, echo, text = None, None, None
        if keep and (head := template.head(messages, listed, variables)) is not None:
            keys = list(accumulate(messages, partial(chained, tools=tools), initial=digest(b"", [head])))
            key = keys[-1]
            echo, text = self._resume(messages, keys[1:], listed, variables)
        if text is None:
            text = template.render(messages, listed, variables)
        reasoning, answer = map(template.shield.text, (begun.reasoning_content, begun.content))
        if template.style.kind == "harmony":
            ending, opening = _harmony_ending(reasoning, answer)
        else:
            may_think = variables.get("enable_thinking") is not False
            ending, opening = _tagged_ending(text, reasoning, answer, template.style.thinks, may_think)
        self._vet(unshield(text := text + ending))
        return _Prompt(echo, array("i", template.shield.encode(text)), key, opening, begun)

    def _resume(
        self, messages: list[Message], keys: list[bytes], tools: Mapping[str, Tool], variables: Mapping[str, Any]
    ) -> tuple[Echo, str] | tuple[None, None]:
        """The latest remembered reply among the messages, and the text that follows it."""
        for at in reversed(range(len(messages))):
            if echo := self._echoes.get(keys[at]):
                text = self._template.render_after(at, messages, tools, variables)
                return (None, None) if text is None else (echo, text)
        return None, None

    def _remember(self, prompt: _Prompt, reply: Message, tokens: list[int], tools: Mapping[str, Tool]) -> None:
        if prompt.key is None or not (reply.content or reply.tool_calls):  # it may have been cut in mid-thought
            return
        begun = prompt.begun
        reasoning = begun.reasoning_content + reply.reasoning_content
        whole = Message("assistant", begun.content + reply.content, reasoning, reply.tool_calls)
        tokens = tokens[:-1] if tokens[-1] in self._template.tokenizer.end_tokens else tokens
        self._echoes.add(Echo(chained(prompt.key, whole, tools), prompt.echo, prompt.rest + array("i", tokens)))

    def _parser(self, prompt: _Prompt, tools: Mapping[str, Tool], stop: Sequence[str]) -> ReplyParser:
        style = self._template.style
        kind = HarmonyParser if style.kind == "harmony" else TaggedParser
        return kind(self._template.tokenizer, style, prompt.opening, tools, stop)

    def _within_budget(self, grammar: Constraint | None, request: ChatRequest, prompt: _Prompt) -> Constraint | None:
        tokenizer, style = self._template.tokenizer, self._template.style
        if (budget := request.reasoning_budget) is None:
            return grammar
        if type(budget) is not int or budget < 0:
            raise HotsetError(f"The reasoning budget is {budget!r:.40}. Give a whole number of tokens.")
        if not (style.thinks or style.kind == "harmony"):
            return grammar
        closer = tokenizer.encode(END if style.kind == "harmony" else END_THINK, special=True)
        return Budget(grammar, self._parser(prompt, {}, ()), budget, closer, tokenizer)

    def _grammar(
        self, request: ChatRequest, offer: Offer, prompt: _Prompt, tools: Mapping[str, Tool]
    ) -> Constraint | None:
        tokenizer, style = self._template.tokenizer, self._template.style
        if not tools and request.schema is None and request.pattern is None:
            return None
        if request.schema is not None:
            if not isinstance(request.schema, Mapping):
                raise HotsetError('The response format\'s schema must be a JSON object, like {"type": "object"}.')
            self._template.shield.value(request.schema)  # refuses deep nesting, and what JSON cannot hold
        elif request.pattern is None and not offer.tools and style.kind != "harmony":
            return NoCalls([tokenizer.tags[tag] for tag in style.openers if tag in tokenizer.tags], tokenizer.size)
        parallel = request.parallel_tool_calls and not offer.once
        offered = list(offer.tools.values())
        demand = Demand(offered, offer.required, parallel, request.schema, request.strict, request.pattern)
        return Grammar(self._compiler, demand, prompt.opening, prompt.begun.content)

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self._template.tokenizer, self._template.style)


def _variables(request: ChatRequest, harmony: bool) -> dict[str, Any]:
    """The template's. Harmony cannot turn reasoning off, and to other templates any effort turns it on."""
    if not isinstance(request.chat_template_kwargs, Mapping | None):
        raise HotsetError('chat_template_kwargs must be an object, like {"enable_thinking": false}.')
    reasoning, given = request.reasoning, dict(request.chat_template_kwargs or {})
    if not isinstance(reasoning, bool | None) and not (isinstance(reasoning, str) and reasoning in _EFFORTS):
        raise HotsetError(f"The reasoning effort is {reasoning!r:.40}. Use one of {', '.join(_EFFORTS)}.")
    if reasoning in (False, "none") or given.get("enable_thinking") is False:
        return {"enable_thinking": False, "thinking": False} | ({"reasoning_effort": "low"} if harmony else {}) | given
    effort = {"reasoning_effort": _EFFORTS[reasoning]} if isinstance(reasoning, str) else {}
    return ({"enable_thinking": True, "thinking": True} if reasoning else {}) | effort | given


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
