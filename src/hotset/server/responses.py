"""OpenAI's `/v1/responses`, with nothing stored: each request brings its whole history."""

import json
import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from hotset.engine.events import Event, Progress, Result
from hotset.llm import LLM
from hotset.server.body import Fields
from hotset.server.errors import ApiError, ContextError
from hotset.server.items import TOOLS_ITEM, Offered, flat_name, read_items, read_tools, seal
from hotset.server.job import Body, Format, Frames, Job, Reply
from hotset.server.logprobs import Ledger
from hotset.server.wire import Json, new_id
from hotset.text.chat import ChatRequest
from hotset.text.messages import content_text
from hotset.text.parts import Call, Reasoning, Text


class TextOptions(Fields):
    format: Format = Format()


class Effort(Fields):
    effort: str | None = None


class ResponsesBody(Body):
    input: Any = ""
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Effort = Effort()
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[str] | None = None
    metadata: Json | None = None
    previous_response_id: Any = None
    conversation: Any = None
    background: bool = False

    def job(self, llm: LLM) -> Job:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise ApiError(400, f"This server stores no responses, so it has no {name}. Send the whole history.")
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ApiError(400, "input must be a string or a list of objects.")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = read_tools([*(self.tools or ()), *(item for item in items if item.get("type") == TOOLS_ITEM)])
        chat = ChatRequest(
            messages=system + (read_items(items) or [{"role": "user", "content": ""}]),
            tools=[tool.function for tool in tools.values()],
            tool_choice=_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            schema=self.text.format.demanded(),
            reasoning=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        wanted = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        sampling = self.sampling(max_tokens=self.max_output_tokens)
        return Job([chat], ResponseReply(llm, self, tools), sampling, self.top_logprobs if wanted else None)


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": [one for one in map(_choice, tools) if one != "auto"]}
        case {"type": "function" | "custom", "name": _}:
            return {"name": flat_name(choice)}
        case {"type": str(kind)} if kind not in ("function", "custom"):  # a hosted tool
            return "auto"
    return choice


class ResponseReply(Reply):
    def __init__(self, llm: LLM, body: ResponsesBody, tools: Mapping[str, Offered]) -> None:
        super().__init__(llm)
        self._tools, self._ledger, self._numbers = tools, Ledger(llm.tokenizer), count()
        self._seals = "reasoning.encrypted_content" in (body.include or ())
        self._output: list[Json] = []  # finished items
        self._item: Json | None = None  # the open one, of reasoning or text
        self._texts: list[str] = []
        self._entries: list[Json] = []
        sampling = llm.sampling.updated({"temperature": body.temperature, "top_p": body.top_p})
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": "in_progress",
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "instructions": body.instructions,
            "tools": body.tools or [],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "metadata": body.metadata or {},
        }

    def start(self, progress: Progress) -> Frames:
        yield self._event("created", response=self._response)
        yield from self.ping()

    def add(self, choice: int, event: Event) -> Frames:
        self._ledger.add(event)
        for part in event.parts:
            yield from self._call(part) if isinstance(part, Call) else self._say(part)

    def ping(self) -> Frames:
        yield self._event("in_progress", response=self._response)

    def finish(self, results: Sequence[Result]) -> Frames:
        stats, cut = results[0].stats, results[0].finish_reason == "length"
        status = "incomplete" if cut else "completed"
        yield from self._close(status)
        usage = {
            "input_tokens": stats["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": stats["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": stats["generated_tokens"],
            "output_tokens_details": {"reasoning_tokens": stats["reasoning_tokens"]},
            "total_tokens": stats["prompt_tokens"] + stats["generated_tokens"],
        }
        details = {"reason": "max_output_tokens"} if cut else None
        self._response |= {"status": status, "incomplete_details": details, "usage": usage, "timings": stats}
        yield self._event(status, response=self._response)

    def fail(self, error: ApiError) -> Frames:
        fields = error.for_openai()["error"]
        cause = {"code": fields["code"] or "invalid_prompt", "message": fields["message"]}
        if not isinstance(error, ContextError):
            yield {"type": "error", "sequence_number": next(self._numbers), **cause, "param": None}
        yield self._event("failed", response=self._response | {"status": "failed", "error": cause})

    def whole(self, results: Sequence[Result]) -> Json:
        return self._response

    def streams_refusal(self, error: ApiError) -> bool:
        """Codex compacts only on `response.failed`."""
        return isinstance(error, ContextError)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _of_item(self, kind: str, item: Json, **fields: Any) -> Json:
        about = {"item": item} if kind.startswith("output_item") else {"item_id": item["id"]}
        return self._event(kind, output_index=len(self._output), **about, **fields)

    def _say(self, part: Reasoning | Text) -> Frames:
        kind = "message" if isinstance(part, Text) else "reasoning"
        if self._item is None or self._item["type"] != kind:
            yield from self._close()
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            prefix = "msg_" if kind == "message" else "rs_"
            self._item = {"id": new_id(prefix), "type": kind, "status": "in_progress", "content": [], **own}
            yield self._of_item("output_item.added", self._item)
            yield self._of_item("content_part.added", self._item, content_index=0, part=self._content(self._item))
        self._texts.append(part.text)
        if isinstance(part, Text):
            entries = self._ledger.entries(part)
            self._entries += entries
            yield self._of_item("output_text.delta", self._item, content_index=0, delta=part.text, logprobs=entries)
        else:
            yield self._of_item("reasoning_text.delta", self._item, content_index=0, delta=part.text)

    def _content(self, item: Json) -> Json:
        text = "".join(self._texts)
        if item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._entries}

    def _close(self, status: str = "completed") -> Frames:
        if (item := self._item) is None:
            return
        content = self._content(item)
        self._item, self._texts, self._entries = None, [], []
        fields = {key: content[key] for key in ("text", "logprobs") if key in content}
        yield self._of_item(f"{content['type']}.done", item, content_index=0, **fields)
        yield self._of_item("content_part.done", item, content_index=0, part=content)
        if self._seals and item["type"] == "reasoning":
            item["encrypted_content"] = seal(content["text"])
        yield from self._done(item | {"status": status, "content": [content]})

    def _call(self, call: Call) -> Frames:
        yield from self._close()
        tool = self._tools.get(call.name)
        kind, prefix, key, value = "function_call", "fc_", "arguments", call.arguments
        if tool and tool.custom:
            text = content_text(json.loads(call.arguments).get("input", call.arguments))
            kind, prefix, key, value = "custom_tool_call", "ctc_", "input", text
        item = {"id": new_id(prefix), "type": kind, "call_id": call.id, **(tool.names if tool else {"name": call.name})}
        yield self._of_item("output_item.added", item | {key: "", "status": "in_progress"})
        yield self._of_item(f"{kind}_{key}.delta", item, delta=value)
        yield self._of_item(f"{kind}_{key}.done", item, name=item["name"], **{key: value})
        yield from self._done(item | {key: value, "status": "completed"})

    def _done(self, item: Json) -> Frames:
        yield self._of_item("output_item.done", item)
        self._output.append(item)
