"""OpenAI's `/v1/chat/completions`."""

from typing import Any

from hotset.engine.events import Event, Progress, Result
from hotset.llm import LLM
from hotset.server.body import Fields
from hotset.server.choices import Choices, ChoicesBody
from hotset.server.job import Format, Frames, Job
from hotset.server.wire import Json
from hotset.text.chat import ChatRequest
from hotset.text.parts import Call, Reasoning


class ReasoningOptions(Fields):
    """As gateways such as OpenRouter take them."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: int | None = None


class ChatBody(ChoicesBody):
    messages: list[Any]
    tools: list[Json] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    response_format: Format = Format()
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    continue_final_message: bool = False
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: int = 0

    def job(self, llm: LLM) -> Job:
        effort = self.reasoning_effort or self.reasoning.effort
        chat = ChatRequest(
            messages=self.messages,
            tools=[tool for tool in self.tools or () if tool.get("type", "function") == "function"],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            schema=self.response_format.demanded(),
            reasoning=self.reasoning.enabled is not False and (effort or self.reasoning.enabled),
            reasoning_budget=self.reasoning.max_tokens,
            chat_template_kwargs=self.chat_template_kwargs,
            prefill=self.continue_final_message,
        )
        sampling = self.sampling(max_tokens=self.max_completion_tokens)
        return Job([chat] * self.n, ChatCompletion(llm, self), sampling, self.top_logprobs if self.logprobs else None)


class ChatCompletion(Choices):
    ID, CHUNK, WHOLE = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def __init__(self, llm: LLM, body: ChatBody) -> None:
        super().__init__(llm, body, body.n)
        self._logprobs = body.logprobs
        self._entries: list[list[Json]] = [[] for _ in range(body.n)]

    def start(self, progress: Progress) -> Frames:
        for index in range(self._n):
            yield self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def add(self, choice: int, event: Event) -> Frames:
        self._ledgers[choice].add(event)
        for part in event.parts:
            if isinstance(part, Reasoning):
                yield self._chunk(choice, {"delta": {"reasoning_content": part.text}})
            elif isinstance(part, Call):
                yield self._chunk(choice, {"delta": {"tool_calls": [{"index": part.index, **part.as_listed()}]}})
            else:
                entries = self._ledgers[choice].entries(part)
                self._entries[choice] += entries
                yield self._chunk(choice, {"delta": {"content": part.text}, "logprobs": self._listed(entries)})
        if event.result:
            yield self._chunk(choice, {"delta": {}}, event.result)

    def ping(self) -> Frames:
        yield self._chunk(0, {"delta": {}})

    def _choice(self, index: int, result: Result) -> Json:
        content = None if result.tool_calls and not result.text else result.text
        message = result.message | {"content": content, "refusal": None}
        return {"message": message, "logprobs": self._listed(self._entries[index])}

    def _listed(self, entries: list[Json]) -> Json | None:
        return {"content": entries, "refusal": None} if self._logprobs else None
