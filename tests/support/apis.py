"""One turn with tools through each API, by its official client."""

import json
from typing import NamedTuple

from support.text import TOOLS

RESULT = "31 degrees"  # of every call


class Seen(NamedTuple):
    reasoning: str
    text: str
    calls: list  # of names and arguments
    reason: str
    tokens: tuple  # of the prompt, cached, and generated
    echo: list  # the reply and its results, as the next request has them


def by_chat(server, history, stream, tools=TOOLS, **fields):
    tools = [tool | {"function": tool["function"] | {"strict": True}} for tool in tools]  # or `stream` refuses them
    request = {"model": "any", "messages": history, "tools": tools, **fields}
    if stream:
        with server.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = server.openai.chat.completions.create(**request)
    message, usage = reply.choices[0].message, reply.usage
    calls = message.tool_calls or []
    return Seen(
        getattr(message, "reasoning_content", ""),
        message.content or "",
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        reply.choices[0].finish_reason,
        (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens),
        [message.to_dict(), *({"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls)],
    )


def by_messages(server, history, stream, tools=TOOLS, **fields):
    functions = [tool["function"] for tool in tools]
    tools = [
        {"name": one["name"], "description": one["description"], "input_schema": one["parameters"]} for one in functions
    ]
    request = {"model": "any", "max_tokens": 999, "messages": history, "tools": tools, **fields}
    request["thinking"] = {"type": "adaptive"}
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            reply = events.get_final_message()
    else:
        reply = server.anthropic.messages.create(**request)
    calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    return Seen(
        *(
            "".join(getattr(block, kind) for block in reply.content if block.type == kind)
            for kind in ("thinking", "text")
        ),
        [(call.name, call.input) for call in calls],
        {"tool_use": "tool_calls", "end_turn": "stop"}[reply.stop_reason],
        (usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens, usage.output_tokens),
        [{"role": "assistant", "content": reply.content}, *([{"role": "user", "content": results}] if calls else [])],
    )


def by_responses(server, history, stream, tools=TOOLS, **fields):
    request = {
        "model": "any",
        "input": history,
        "tools": [{"type": "function", **tool["function"]} for tool in tools],
        **fields,
    }
    if stream:
        with server.openai.responses.stream(**request) as events:
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            reply = events.get_final_response()
        assert "".join(deltas) == reply.output_text
    else:
        reply = server.openai.responses.create(**request)
    calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in calls]
    assert reply.status == "completed"
    return Seen(
        "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
        reply.output_text,
        [(call.name, json.loads(call.arguments)) for call in calls],
        "tool_calls" if calls else "stop",
        (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens),
        [*reply.output, *results],
    )


APIS = (by_chat, by_messages, by_responses)
