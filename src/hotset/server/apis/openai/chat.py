"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from hotset.engine.events import Event, Progress, Result
from hotset.llm import LLM
from hotset.server.apis.common.hosted import outline
from hotset.server.apis.common.job import Frames, Job, Served
from hotset.server.apis.common.offers import custom_function, custom_input
from hotset.server.apis.common.trimming import count_tokens
from hotset.server.apis.common.turns import TurnsBody, with_note
from hotset.server.apis.openai.choices import Choices, ChoicesBody
from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.fields import Ignored
from hotset.server.protocol.wire import Json
from hotset.text.chat import ChatRequest
from hotset.text.conversation.messages import content_text
from hotset.text.replies.parts import Call, Part, Reasoning, Text

_THINK = "<think>"
_END_THINK = "</think>"


class ChatBody(ChoicesBody, TurnsBody):
    messages: list[Any]
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    functions: list[Json] | None = None
    function_call: Any = None
    documents: list[Json] | None = None
    separate_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = 0

    def job(self, served: Served) -> Job:
        llm = served.llm
        form = self.form()
        tools, custom = self._tools(served.ignored)
        chat = ChatRequest(
            messages=list(map(_with_plain_calls, self.messages)),
            tools=tools,
            tool_choice=_plain_choice(self.function_call if self.tool_choice is None else self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls and not self.wants_function_call,
            schema=form.schema,
            pattern=form.pattern,
            strict=form.strict,
            reasoning=self.effort(),
            reasoning_budget=self.budget(),
            chat_template_kwargs=self.template_variables(),
            prefill=self.continues(self.messages[-1] if self.messages else None),
        )
        if self.documents:
            chat = _with_documents(chat, self.documents, llm)
        chat = self.fitted(chat, llm)
        count = self.top_logprobs or self.n_probs
        logprobs = count if self.logprobs or count else None
        begun = self.messages[-1].get("content") if self.echo and chat.prefill else None
        reply = ChatCompletion(llm, self, custom, logprobs is not None, content_text(begun))
        return Job([chat], reply, self.sampling(llm), logprobs, self.choices)

    @property
    def wants_function_call(self) -> bool:
        """Whether the client knows only the older form of tools, in which a reply has one call at most."""
        return bool(self.functions) and not self.tools

    def _tools(self, ignored: Ignored) -> tuple[list[Json], set[str]]:
        """Gives the functions for the model, and the names of those that stand for custom tools."""
        functions = []
        custom = set()
        for index, tool in enumerate(self.tools or ()):
            kind = tool.get("type") or "function"
            if kind == "function":
                functions.append(tool)
            elif kind == "custom":
                own = tool.get("custom", tool)
                if not isinstance(own, dict) or not isinstance(own.get("name"), str):
                    raise ApiError(400, f'tools.{index} has no name. Give it one, like "custom": {{"name": "sql"}}.')
                functions.append(custom_function(own["name"], own))
                custom.add(own["name"])
            else:
                ignored.note("the hosted tool", kind)
        return [*functions, *(self.functions or ())], custom


def _with_plain_calls(message: Any) -> Any:
    """Rewrites calls to custom tools as calls to the functions that stand for them."""

    def plain(call: Any) -> Any:
        match call:
            case {"custom": dict(own)}:
                return {"id": call.get("id"), "name": own.get("name"), "arguments": {"input": own.get("input")}}
        return call

    match message:
        case {"tool_calls": list(calls)}:
            return message | {"tool_calls": list(map(plain, calls))}
    return message


def _plain_choice(choice: Any) -> Any:
    match choice:
        case "any":
            return "required"
        case {"custom": {"name": name}}:
            return {"name": name}
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return choice | {"allowed_tools": allowed | {"tools": list(map(_plain_choice, tools))}}
    return choice


def _with_documents(chat: ChatRequest, documents: list[Json], llm: LLM) -> ChatRequest:
    """Hands documents to the template, or puts them in a system message if it has no place for them."""
    handed = replace(chat, chat_template_kwargs={"documents": documents, **(chat.chat_template_kwargs or {})})
    if count_tokens(handed, llm) != count_tokens(chat, llm):
        return handed
    return with_note(chat, "\n\n".join(f"[document]\n{outline(document)}" for document in documents))


class ChatCompletion(Choices):
    ID = "chatcmpl-"
    CHUNK = "chat.completion.chunk"
    WHOLE = "chat.completion"

    def __init__(self, llm: LLM, body: ChatBody, custom: Collection[str], logprobs: bool, echoed: str) -> None:
        super().__init__(llm, body, 1)
        self._custom = custom
        self._logprobs = logprobs
        self._echoed = echoed
        self._older_calls = body.wants_function_call
        # Reasoning may go in a field of its own, between tags in the content, in both places, or nowhere.
        inline = body.reasoning_format in ("none", "raw") or not body.separate_reasoning
        self._reasoning_apart = not (inline or body.hides_reasoning)
        self._reasoning_inline = (inline or body.reasoning_format == "deepseek-legacy") and not body.hides_reasoning
        self._in_tags = [False] * self._n
        self._contents: list[list[str]] = [[] for _ in range(self._n)]

    def start(self, progress: Progress) -> Frames:
        for index in range(self._n):
            chunk = self._chunk(index, {"delta": {"role": "assistant", "content": self._echoed}})
            yield chunk if index else chunk | self._prompt_fields(0)

    def add(self, choice: int, event: Event) -> Frames:
        self._ledgers[choice].add(event)
        for part in event.parts:
            delta = self._delta(choice, part)
            spans = [part.span] if isinstance(part, Text) and self._logprobs else []
            self._spans[choice] += spans
            if delta:
                yield self._chunk(choice, {"delta": delta, "logprobs": self._listed(choice, spans) if spans else None})
        if event.result:
            delta = self._content(choice, self._stop_text(event.result))
            yield self._chunk(choice, {"delta": delta, **self._ids(event)}, event.result)
        elif ids := self._ids(event):
            yield self._chunk(choice, {"delta": {}, **ids})

    def ping(self) -> Frames:
        yield self._chunk(0, {"delta": {}})

    def whole(self, results: Sequence[Result]) -> Json:
        return super().whole(results) | self._prompt_fields(0)

    def _delta(self, choice: int, part: Part) -> Json:
        if isinstance(part, Reasoning):
            inline = self._content(choice, part.text, reasoning=True) if self._reasoning_inline else {}
            return inline | ({"reasoning_content": part.text} if self._reasoning_apart else {})
        if isinstance(part, Text):
            return self._content(choice, part.text)
        if self._older_calls:
            return self._content(choice, "") | ({} if part.index else {"function_call": part.as_listed()["function"]})
        return self._content(choice, "") | {"tool_calls": [{"index": part.index, **self._call(part)}]}

    def _content(self, choice: int, text: str, reasoning: bool = False) -> Json:
        """Adds to a choice's content, with a tag wherever it passes into or out of reasoning."""
        if reasoning != self._in_tags[choice]:
            text = (_THINK if reasoning else _END_THINK) + text
            self._in_tags[choice] = reasoning
        self._contents[choice].append(text)
        return {"content": text} if text else {}

    def _call(self, call: Call) -> Json:
        if call.name not in self._custom:
            return call.as_listed()
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": custom_input(call.arguments)}}

    def _choice(self, index: int, result: Result) -> Json:
        text = self._echoed + "".join(self._contents[index])
        message: Json = {"role": "assistant", "content": None if result.tool_calls and not text else text}
        if result.reasoning and self._reasoning_apart:
            message["reasoning_content"] = result.reasoning
        if result.tool_calls and self._older_calls:
            message["function_call"] = result.tool_calls[0].as_listed()["function"]
        elif result.tool_calls:
            message["tool_calls"] = list(map(self._call, result.tool_calls))
        logprobs = self._listed(index, self._spans[index]) if self._logprobs else None
        return {"message": message | {"refusal": None}, "logprobs": logprobs}

    def _reason(self, result: Result) -> str:
        older = self._older_calls and result.finish_reason == "tool_calls"
        return "function_call" if older else result.finish_reason

    def _listed(self, choice: int, spans: Sequence[range]) -> Json:
        return {"content": self._ledgers[choice].entries(spans), "refusal": None}
