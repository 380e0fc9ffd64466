"""Anthropic's `/v1/messages`."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from hotset.engine.events import Event, Progress, Result
from hotset.llm import LLM
from hotset.server.body import Fields
from hotset.server.errors import ApiError
from hotset.server.job import Body, Format, Frames, Job, Reply
from hotset.server.wire import Json, new_id
from hotset.text.chat import ChatRequest
from hotset.text.messages import content_text
from hotset.text.parts import Call, Part, Reasoning

# Claude Code puts this line first. It differs between conversations, or even requests, and would spoil every prefix.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:.*\s*")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Thinking(Fields):
    type: str = "adaptive"
    budget_tokens: int | None = None


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesBody(Body):
    messages: list[Json]
    system: Any = None
    tools: list[Json] | None = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format = Format()
    stop_sequences: Any = None

    def job(self, llm: LLM) -> Job:
        return Job([self.chat()], MessageReply(llm), self.sampling(stop=self.stop_sequences))

    def chat(self) -> ChatRequest:
        if not self.messages:
            raise ApiError(400, "messages must have at least one message.")
        blocks = self.system if isinstance(self.system, list) else [self.system]
        system = "\n\n".join(filter(None, (_BILLING.sub("", _text(block)) for block in blocks)))
        messages = [{"role": "system", "content": system}] if system else []
        tools = [tool for tool in self.tools or () if tool.get("type") in (None, "custom")]
        hosted = [tool for tool in self.tools or () if tool.get("type") not in (None, "custom")]
        deferred = {} if hosted else _deferred(tools)  # a hosted search for them would not run
        for at, message in enumerate(self.messages):
            messages += _turns(message, f"messages.{at}", deferred)
        choice, effort = self.tool_choice, self.output_config.effort
        if choice.type == "tool" and any(one.get("name") == choice.name for one in hosted):
            raise ApiError(400, f"tool_choice names {choice.name!r:.80}, a hosted tool, and this server runs none.")
        thinks = self.thinking.type != "disabled" if self.thinking else effort is not None
        return ChatRequest(
            messages=messages,
            tools=list(map(_function, tools)),
            deferred_tools=deferred,
            tool_choice={"name": choice.name} if choice.type == "tool" else choice.type.replace("any", "required"),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            schema=(self.output_config.format or self.output_format).demanded(),
            reasoning=thinks and (effort or True),
            reasoning_budget=self.thinking.budget_tokens if self.thinking and thinks else None,
            chat_template_kwargs=self.chat_template_kwargs,
            prefill=True,
        )


def _function(tool: Json) -> Json:
    schema = tool.get("input_schema") or {"type": "object", "properties": {}}
    return {"name": tool.get("name"), "description": tool.get("description") or "", "parameters": schema}


def _deferred(tools: Sequence[Json]) -> dict[str, Json]:
    """Those that the client loads in mid-conversation. At the top of the prompt, each would cost the whole cache."""
    found = {str(tool.get("name")): _function(tool) for tool in tools if tool.get("defer_loading")}
    return found if len(found) < len(tools) else {}  # some tool must do the loading


def _kind(block: Any) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _text(block: Any) -> str:
    """Of a block or a list of them. One that has no text becomes a placeholder."""
    if isinstance(block, list):
        return "\n".join(map(_text, block))
    match block:
        case {"type": "document", "source": {"type": "text", "data": inner} | {"type": "content", "content": inner}}:
            return _text(inner)
        case {"type": "search_result", "content": inner}:
            return _text([block.get("title"), block.get("source"), inner])
    return content_text(block)


def _result(content: Any, deferred: Mapping[str, Json]) -> str:
    match content:
        case list():
            return "\n".join(_result(block, deferred) for block in content)
        case {"type": "tool_reference", "tool_name": str(name)}:
            definition = f"\n{json.dumps(deferred[name], ensure_ascii=False)}" if name in deferred else ""
            return f"[the tool {name} is available]{definition}"
    return _text(content)


def _turns(message: Json, where: str, deferred: Mapping[str, Json]) -> Iterator[Json]:
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise ApiError(400, f"{where}.role is {role!r:.40}. Use user, assistant or system.")
    if not isinstance(content, str | list | None):
        raise ApiError(400, f"{where}.content must be a string or a list of blocks.")
    blocks: list[Any] = content if isinstance(content, list) else [content]
    if role == "assistant":
        thoughts = [_text(block.get("thinking")) for block in blocks if _kind(block) == "thinking"]
        texts = [_text(block) for block in blocks if _kind(block) not in ("thinking", "redacted_thinking", "tool_use")]
        calls = [block | {"arguments": block.get("input")} for block in blocks if _kind(block) == "tool_use"]
        yield {"role": role, "content": "".join(texts), "reasoning_content": "".join(thoughts), "tool_calls": calls}
        return
    results = [block for block in blocks if _kind(block) == "tool_result"]
    for block in results:
        text = ("[error] " if block.get("is_error") else "") + _result(block.get("content"), deferred)
        yield {"role": "tool", "content": text, "tool_call_id": block.get("tool_use_id")}
    if (rest := [block for block in blocks if _kind(block) != "tool_result"]) or not results:
        yield {"role": role, "content": _text(rest)}


class MessageReply(Reply):
    def __init__(self, llm: LLM) -> None:
        super().__init__(llm)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        self._blocks: list[list[Part]] = []  # the parts of each; the last is open, unless it is a call

    def start(self, progress: Progress) -> Frames:
        """A request that is still queued counts as uncached here. `message_delta` has the final figures."""
        usage = _usage(progress.total, progress.cached, 0)
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def add(self, choice: int, event: Event) -> Frames:
        for part in event.parts:
            if not self._blocks or isinstance(part, Call) or type(part) is not type(self._blocks[-1][0]):
                yield from self._close()
                self._blocks.append([])
                yield self._event("start", content_block=_block(part, []))
            self._blocks[-1].append(part)
            if isinstance(part, Call):
                yield self._event("delta", delta={"type": "input_json_delta", "partial_json": part.arguments})
                yield self._event("stop")
            else:
                kind = "thinking" if isinstance(part, Reasoning) else "text"
                yield self._event("delta", delta={"type": f"{kind}_delta", kind: part.text})

    def ping(self) -> Frames:
        yield {"type": "ping"}

    def finish(self, results: Sequence[Result]) -> Frames:
        yield from self._close()
        yield {"type": "message_delta", "delta": _ending(results[0]), **_figures(results[0])}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Frames:
        yield error.for_anthropic()

    def whole(self, results: Sequence[Result]) -> Json:
        content = [_block(parts[0], parts) for parts in self._blocks]
        return self._head | {"content": content} | _ending(results[0]) | _figures(results[0])

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _close(self) -> Frames:
        if self._blocks and not isinstance(first := self._blocks[-1][0], Call):
            if isinstance(first, Reasoning):
                yield self._event("delta", delta={"type": "signature_delta", "signature": ""})
            yield self._event("stop")


def _block(first: Part, parts: Sequence[Part]) -> Json:
    """With no parts, as it starts."""
    if isinstance(first, Call):
        arguments = json.loads(first.arguments) if parts else {}
        return {"type": "tool_use", "id": first.id, "name": first.name, "input": arguments}
    text = "".join(part.text for part in parts if not isinstance(part, Call))
    if isinstance(first, Reasoning):
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _ending(result: Result) -> Json:
    reason = _STOP_REASONS[result.finish_reason] if result.stop_string is None else "stop_sequence"
    return {"stop_reason": reason, "stop_sequence": result.stop_string}


def _figures(result: Result) -> Json:
    stats = result.stats
    return {"usage": _usage(stats["prompt_tokens"], stats["cached_tokens"], len(result.tokens)), "timings": stats}


def _usage(prompt: int, cached: int, generated: int) -> Json:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    }
