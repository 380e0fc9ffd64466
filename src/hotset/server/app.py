"""`/health` and streamed `/v1/completions`."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from hotset.engine.config import Sampling
from hotset.engine.errors import EngineStoppedError, QueueFullError
from hotset.engine.events import Event
from hotset.host.errors import HotsetError
from hotset.llm import LLM

STATUSES: dict[type, int] = {QueueFullError: 429, EngineStoppedError: 503}


def error_body(error: Exception) -> dict[str, object]:
    return {"error": {"message": str(error)}}


def make_app(llm: LLM) -> Starlette:
    async def health(request: Request) -> Response:
        return JSONResponse({"status": llm.engine.state}, 200 if llm.engine.state == "ok" else 503)

    async def completions(request: Request) -> Response:
        events: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        try:
            body = await request.json()
            if not isinstance(body, dict) or body.get("stream") is not True:
                raise HotsetError('Send a JSON object with "prompt" and "stream": true.')
            sampling: dict[str, Any] = {name: body.get(name) for name in Sampling.options()}
            running = llm.submit(
                body.get("prompt", ""), lambda event: loop.call_soon_threadsafe(events.put_nowait, event), **sampling
            )
        except (HotsetError, ValueError, RecursionError) as error:
            return JSONResponse(error_body(error), STATUSES.get(type(error), 400))
        head = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": llm.model.name,
        }

        async def chunks() -> AsyncIterator[str]:
            try:
                while True:
                    event = await events.get()
                    if event.error is not None:
                        yield f"data: {json.dumps(error_body(event.error))}\n\n"
                        return
                    if event.text or event.last:
                        reason = event.result.finish_reason if event.result else None
                        choice = {"index": 0, "text": event.text, "logprobs": None, "finish_reason": reason}
                        yield f"data: {json.dumps(head | {'choices': [choice]})}\n\n"
                    if event.last:
                        yield "data: [DONE]\n\n"
                        return
            finally:
                running.cancel()

        return StreamingResponse(chunks(), media_type="text/event-stream")

    return Starlette(routes=[Route("/health", health), Route("/v1/completions", completions, methods=["POST"])])
