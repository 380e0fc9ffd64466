"""One request for an assistant turn: its prompt, the parser of its reply, and the grammar that the reply obeys."""

import logging
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from hotset.host.errors import HotsetError
from hotset.plan.images import Image
from hotset.text.conversation.content import OMITTED, Media
from hotset.text.conversation.messages import Message, Messages, read_messages
from hotset.text.conversation.schema import Pattern, Schema, check_limits
from hotset.text.conversation.style import END, INKLING
from hotset.text.conversation.tools import Offer, Tool, read_tool_choice, read_tools
from hotset.text.grammar.constraint import Budget, Compiler, Constraint, Demand, Grammar, NoCalls
from hotset.text.images.marks import without_marks
from hotset.text.images.reader import ImageReader, Seen
from hotset.text.prompts.definitions import REMINDER, answer_format
from hotset.text.prompts.efforts import LEVELS, OWN_NAMES
from hotset.text.prompts.endings import ending
from hotset.text.prompts.escaper import unescape
from hotset.text.prompts.history import BRACKET_THINK, split_think
from hotset.text.prompts.renderer import Allowance
from hotset.text.prompts.template import ChatTemplate
from hotset.text.replies.cache import CachedReply, ReplyStore, ReplyTokenCache, chained, digest
from hotset.text.replies.harmony import HarmonyParser
from hotset.text.replies.inkling import InklingParser
from hotset.text.replies.parser import Opening, ReplyParser, TaggedParser
from hotset.text.tokens.tokenizer import check_length

log = logging.getLogger(__name__)

_ONLY_TEXT = "A request holds an image, a sound or a file that is not text. The model cannot see it, and is told so."
_NO_TOWER = " If it was published with a vision tower, `hotset pull MODEL` fetches that, or --mmproj names its file."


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
    prompt: list[int]  # with one token for each image
    images: list[Image]
    parser: ReplyParser
    grammar: Constraint | None
    remember: Callable[[Mapping[str, Any], list[int]], None]  # takes the finished reply, as a message and as tokens
    again: Callable[[], "PreparedChat"]  # the same prompt, with a fresh parser and grammar, for another choice


@dataclass(frozen=True)
class _Prompt:
    cached: CachedReply | None  # what it starts with
    rest: "array[int]"  # ~n stands for images[n]
    images: list[Image]
    key: bytes | None  # of its messages; None if its reply is not to be remembered
    opening: Opening
    begun: Message  # the supplied beginning of the reply

    def ids(self) -> list[int]:
        return (self.cached.ids() if self.cached else []) + self.rest.tolist()


class Chat:
    """Turns chat requests into prompts, parsers and grammars, for one model.

    It is thread-safe, but what it returns belongs to one request.
    """

    def __init__(
        self,
        template: ChatTemplate,
        vet: Callable[[str], object] = len,
        vet_count: Callable[[int], object] = int,
        store: ReplyStore | None = None,
        images: ImageReader | None = None,
    ) -> None:
        """Takes two checks that may refuse a prompt early.

        `vet` sees its text, and `vet_count` the least tokens it can have. Replies are also kept in `store`.
        With no `images`, the model cannot see.
        """
        self._template = template
        self._vet = vet
        self._vet_count = vet_count
        self._replies = ReplyTokenCache(store)
        self._images = images
        self.defaults: Mapping[str, Any] = {}  # for a request's fields that are None

    def prompt(self, request: ChatRequest) -> list[int]:
        """Gives the prompt alone, with all of each image's tokens, for counting."""
        tools, offer = self._tools(request)
        prompt = self._render(self._with_defaults(request), self._see(request), tools, offer)
        if not (self._images and prompt.images):
            return prompt.ids()
        runs = [self._images.vision.tokens(*image.size) for image in prompt.images]
        return [token for one in prompt.ids() for token in (runs[~one] if one < 0 else (one,))]

    def prepare(self, request: ChatRequest, stop: Sequence[str] = ()) -> PreparedChat:
        """Renders and checks a request.

        Every refusal comes from here. It may compile a grammar, so keep it off the engine's thread.
        """
        request = self._with_defaults(request)
        tools, offer = self._tools(request)
        seen = self._see(request)
        self._tell_of_media(seen)
        prompt = self._render(request, seen, tools, offer)
        ids = prompt.ids()
        images = []
        if self._images and prompt.images:
            images = [prompt.images[~one] for one in ids if one < 0]
            ids = [self._images.vision.image_token if one < 0 else one for one in ids]
        return self._prepared(request, stop, tools, offer, prompt, ids, images)

    def constraint(
        self, schema: Schema | None = None, pattern: Pattern | None = None, strict: bool = False
    ) -> Constraint | None:
        """Gives the grammar of a raw completion, or None if nothing is demanded. It needs no template."""
        if schema is None and pattern is None:
            return None
        return Grammar.raw(self._compiler, schema, pattern, strict)

    def warm(self) -> None:
        """Builds every table now, for that holds the GIL for many steps. What fails will fail again when it is used."""
        with suppress(HotsetError):
            self._template.tokenizer.encode("")
            self.prepare(ChatRequest(messages=[Message("user")], schema={"type": "object"}))

    def _with_defaults(self, request: ChatRequest) -> ChatRequest:
        unset = {name: value for name, value in self.defaults.items() if getattr(request, name) is None}
        return replace(request, **unset)

    def _prepared(
        self,
        request: ChatRequest,
        stop: Sequence[str],
        tools: Mapping[str, Tool],
        offer: Offer,
        prompt: _Prompt,
        ids: list[int],
        images: list[Image],
    ) -> PreparedChat:
        grammar = self._within_budget(self._grammar(request, offer, prompt, tools), request, prompt)
        again = partial(self._prepared, request, stop, tools, offer, prompt, ids, images)
        remember = partial(self._remember, prompt, tools)
        return PreparedChat(ids, images, self._parser(prompt, offer.tools, stop), grammar, remember, again)

    def _tools(self, request: ChatRequest) -> tuple[Mapping[str, Tool], Offer]:
        """Gives the tools for the prompt, and those that may be called.

        The prompt keeps even the ruled-out ones, so that tool_choice costs no cached tokens.
        """
        lists = [given for given in (request.messages, request.tools) if isinstance(given, list | tuple)]
        self._vet_count(sum(map(len, lists)) - len(request.deferred_tools))  # each takes a token at least
        tools = read_tools(request.tools)
        offer = read_tool_choice(request.tool_choice, tools)
        openers = self._template.style.call_tokens
        if not offer.tools and openers and openers[0] not in self._template.tokenizer.tags:
            return {}, offer  # a call that is spelled out has no token to forbid
        return tools, offer

    def _render(self, request: ChatRequest, seen: Seen, tools: Mapping[str, Tool], offer: Offer) -> _Prompt:
        template = self._template
        messages = seen.messages.copy()
        begun = Message("assistant")
        if request.prefill and messages[-1].role == "assistant" and not messages[-1].tool_calls:
            begun = split_think(messages.pop(), template.style, unfinished=True)
        messages = [split_think(message, template.style) for message in messages]
        listed = {name: tool for name, tool in tools.items() if name not in request.deferred_tools}
        self._refuse_huge([*messages, begun], listed)
        variables = self._variables(request)
        self._tell_of_losses(messages)
        words = self._answer_format(request.schema, bool(tools))
        told = _told_first(messages, words)
        remind = self._reminded if request.schema is not None and offer.tools and not offer.required else list

        allowance = Allowance()
        key = None
        cached = None
        text = None
        keeps_reasoning = variables["preserve_thinking"] and not variables["clear_thinking"]
        head = template.head(messages, listed, variables, allowance) if keeps_reasoning else None
        if head is not None:
            keys = _keys(told, tools, head)
            key = keys[-1]
            index, cached = self._latest(keys)
            resumed = told
            if words:
                plain_index, plain_cached = self._latest(_keys(messages, tools, head))
                if plain_index > index:  # the schema is new, and should not cost the cached conversation
                    index = plain_index
                    cached = plain_cached
                    resumed = _told_last(messages, words)
            if cached:
                text = template.render_after(index, remind(resumed), listed, variables, allowance)
        if text is None:
            cached = None
            text = template.render(remind(told), listed, variables, allowance)
        reasoning = template.escaper.text(begun.reasoning_content)
        answer = template.escaper.text(begun.content)
        may_think = variables.get("enable_thinking") is not False
        last, opening = ending(template.style, text, reasoning, answer, may_think)
        text += last
        return _Prompt(cached, self._encode(text, seen.images), seen.images, key, opening, begun)

    def _see(self, request: ChatRequest) -> Seen:
        """Reads the messages, and their images if the model can see."""
        messages = read_messages(request.messages)
        return self._images.read(messages, self._vet_count) if self._images else Seen(messages, [], {})

    def _tell_of_media(self, seen: Seen) -> None:
        """Logs the media that is left out.

        Clients send old media again with every turn, so only new media is told of each time.
        """
        notices = {
            index: f'A request holds media that the model is told it cannot see, "because {cause}".'
            for index, cause in seen.losses.items()
        }
        for index, message in enumerate(seen.messages):
            if OMITTED in message.content:
                has_image = any(isinstance(part, Media) and part.is_image for part in message.parts)
                notices[index] = _ONLY_TEXT + _NO_TOWER * has_image
        last_reply = max((index for index, one in enumerate(seen.messages) if one.role == "assistant"), default=-1)
        if latest := [notice for index, notice in notices.items() if index > last_reply]:
            log.warning("%s", latest[-1])
        else:
            for notice in notices.values():
                self._template.tell(notice)

    def _encode(self, text: str, images: list[Image]) -> "array[int]":
        """Tokenises a template's text. The token that it wrote for images[n] becomes ~n."""
        text, digests = without_marks(text) if images else (text, [])
        self._vet(unescape(text))
        ids = array("i", self._template.escaper.encode(text))
        if self._images and images:
            places = [index for index, token in enumerate(ids) if token == self._images.vision.image_token]
            if len(places) != len(digests):
                raise HotsetError(
                    f"The chat template wrote {len(places)} image tokens for {len(digests)} images. "
                    "Pass another template with --chat-template."
                )
            numbers = {image.digest: number for number, image in enumerate(images)}
            for place, own in zip(places, digests, strict=True):
                ids[place] = ~numbers[own]
        return ids

    def _refuse_huge(self, messages: Sequence[Message], tools: Mapping[str, Tool]) -> None:
        """Judges the text that every template shows, before any work is done on it."""
        texts = [str(tool.definition["function"].get("description") or "") for tool in tools.values()]
        for message in messages:
            texts += [message.content.strip(), *(call.arguments for call in message.tool_calls)]
        self._vet("\n".join(texts))
        check_length(texts)

    def _variables(self, request: ChatRequest) -> dict[str, Any]:
        """Gives the template's variables, and tells the log of the settings that will change nothing."""
        template = self._template
        if not isinstance(request.chat_template_kwargs, Mapping | None):
            raise HotsetError('chat_template_kwargs must be an object, like {"enable_thinking": false}.')
        given = template.escaper.checked(request.chat_template_kwargs or {})
        for name in ("messages", "tools"):
            if name in given:
                raise HotsetError(f"chat_template_kwargs has {name!r}. Send it as the request's own field.")
        for name in given:
            if name not in (*OWN_NAMES, "preserve_thinking", "clear_thinking") and not template.mentions(str(name)):
                template.tell(f"The chat template has no variable {name!r:.60}, so that setting changes nothing.")
        variables = template.efforts.variables(request.reasoning, given)
        if (given.get("reasoning_effort") or request.reasoning) in LEVELS and not template.efforts.levels:
            template.tell("The chat template takes no reasoning effort, so any but none only turns reasoning on.")
        # Qwen's and GLM's names for it. Unless reasoning is kept, each new user turn changes the older ones.
        keep = variables.get("preserve_thinking", True) and not variables.get("clear_thinking")
        return {"preserve_thinking": keep, "clear_thinking": not keep} | variables

    def _tell_of_losses(self, messages: Sequence[Message]) -> None:
        """Logs what the prompt will leave out of earlier replies."""
        template = self._template
        replies = [message for message in messages if message.role == "assistant"]
        if any(reply.name for reply in replies):
            template.tell("The names of assistant messages are left out of the prompt, or the model would copy them.")
        shows_reasoning = template.abilities.reasoning or template.style.think == BRACKET_THINK
        if not shows_reasoning and any(reply.reasoning_content for reply in replies):
            template.tell("The chat template leaves the reasoning of earlier replies out of the prompt.")

    def _answer_format(self, schema: Schema | None, tools: bool) -> str | None:
        if schema is None:
            return None
        if not isinstance(schema, Mapping):
            raise HotsetError('The response format\'s schema must be a JSON object, like {"type": "object"}.')
        check_limits(schema, "The response format's schema")
        return answer_format(self._template.escaper.checked(schema), tools)

    def _reminded(self, messages: list[Message]) -> list[Message]:
        """Follows results with a reminder. Not as the user's turn, after which templates drop the reasoning so far."""
        if not messages or messages[-1].role != "tool":
            return messages
        if self._template.abilities.later_system and self._template.abilities.user_after_results:
            return [*messages, Message("system", REMINDER)]
        return [*messages[:-1], replace(messages[-1], content=f"{messages[-1].content}\n\n{REMINDER}")]

    def _latest(self, keys: list[bytes]) -> tuple[int, CachedReply | None]:
        """Finds the latest remembered reply, and its place among the messages."""
        for index in reversed(range(len(keys) - 1)):
            if cached := self._replies.get(keys[index + 1]):
                return index, cached
        return -1, None

    def _remember(
        self, prompt: _Prompt, tools: Mapping[str, Tool], message: Mapping[str, Any], tokens: list[int]
    ) -> None:
        reply = read_messages([message])[0]
        if prompt.key is None or not (reply.content or reply.tool_calls):  # it may have been cut in mid-thought
            return
        if self._images and self._images.vision.image_token in tokens:  # it would pass for an image's
            return
        begun = prompt.begun
        reasoning = begun.reasoning_content + reply.reasoning_content
        whole = Message("assistant", begun.content + reply.content, reasoning, reply.tool_calls)
        tokens = tokens[:-1] if tokens[-1] in self._template.tokenizer.end_tokens else tokens
        if self._template.style is INKLING and tokens[-1:] == [self._template.tokenizer.tags[INKLING.end_think]]:
            tokens = tokens[:-1]  # the template ends the last message, which a limit may have left open
        key = chained(prompt.key, whole, tools)
        self._replies.add(CachedReply(key, prompt.cached, prompt.rest + array("i", tokens)))

    def _parser(self, prompt: _Prompt, tools: Mapping[str, Tool], stop: Sequence[str]) -> ReplyParser:
        style = self._template.style
        kind = HarmonyParser if style.kind == "harmony" else InklingParser if style is INKLING else TaggedParser
        return kind(self._template.tokenizer, style, prompt.opening, tools, stop)

    def _within_budget(self, grammar: Constraint | None, request: ChatRequest, prompt: _Prompt) -> Constraint | None:
        tokenizer = self._template.tokenizer
        style = self._template.style
        budget = request.reasoning_budget
        if budget is None:
            return grammar
        if type(budget) is not int or budget < 0:
            raise HotsetError(f"The reasoning budget is {budget!r:.40}. Give a whole number of tokens.")
        if not (style.thinks or style.kind == "harmony"):
            return grammar
        closer = tokenizer.encode(END if style.kind == "harmony" else style.end_think, special=True)
        return Budget(grammar, self._parser(prompt, {}, ()), budget, closer, tokenizer)

    def _grammar(
        self, request: ChatRequest, offer: Offer, prompt: _Prompt, tools: Mapping[str, Tool]
    ) -> Constraint | None:
        tokenizer = self._template.tokenizer
        style = self._template.style
        if not tools and request.schema is None and request.pattern is None:
            return None
        if request.schema is None and request.pattern is None and not offer.tools and not style.in_messages:
            return NoCalls([tokenizer.tags[tag] for tag in style.call_tokens if tag in tokenizer.tags], tokenizer.size)
        parallel = request.parallel_tool_calls and not offer.once
        offered = list(offer.tools.values())
        demand = Demand(offered, offer.required, parallel, request.schema, request.strict, request.pattern)
        return Grammar(self._compiler, demand, prompt.opening, prompt.begun.content)

    @cached_property
    def _compiler(self) -> Compiler:
        return Compiler(self._template.tokenizer, self._template.style)


def _keys(messages: Sequence[Message], tools: Mapping[str, Tool], head: str) -> list[bytes]:
    """Gives a cache key for each beginning of the conversation, from the empty one on."""
    return list(accumulate(messages, partial(chained, tools=tools), initial=digest(b"", [head])))


def _told_first(messages: list[Message], words: str | None) -> list[Message]:
    """Adds to the first message. A new system message would push out the template's own, which explains tools."""
    if words is None:
        return messages
    if not messages or messages[0].role not in ("system", "user"):
        return [Message("user", words), *messages]
    return [replace(messages[0], content=f"{messages[0].content}\n\n{words}"), *messages[1:]]


def _told_last(messages: list[Message], words: str) -> list[Message]:
    if messages[-1].role != "user":
        return [*messages, Message("user", words)]
    return [*messages[:-1], replace(messages[-1], content=f"{messages[-1].content}\n\n{words}")]
