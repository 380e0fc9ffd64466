"""The routes."""

import time
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from hotset.engine.errors import PromptTooLongError
from hotset.llm import LLM
from hotset.server.body import read_body
from hotset.server.chat import ChatBody
from hotset.server.completions import CompletionBody
from hotset.server.errors import ApiError, as_api_error
from hotset.server.exchange import Exchange, Service
from hotset.server.guard import Access, guarded
from hotset.server.job import Body
from hotset.server.messages import MessagesBody
from hotset.server.responses import ResponsesBody
from hotset.server.wire import Json, json_response

APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}


def make_app(service: Service, access: Access) -> ASGIApp:
    llm, card = service.llm, _model_card(service.llm)

    def generate(kind: type[Body]) -> Callable[[Request], Awaitable[ASGIApp]]:
        async def endpoint(request: Request) -> ASGIApp:
            return Exchange(service, kind, request)

        return endpoint

    async def count_tokens(request: Request) -> Response:
        try:
            data = await read_body(request)
            return json_response({"input_tokens": await service.prepare(lambda: _count(llm, data))})
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return service.metrics.refusal(request, as_api_error(error))

    async def models(request: Request) -> Response:
        # Codex cannot read the list without `models`. An entry there would replace its own instructions.
        paging = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
        return json_response({"object": "list", "data": [card], "models": [], **paging})

    async def model(request: Request) -> Response:
        return json_response(card)

    async def health(request: Request) -> Response:
        return json_response({"status": service.state}, 200 if service.state == "ok" else 503)

    async def metrics(request: Request) -> Response:
        return service.metrics.response()

    async def no_route(request: Request, error: Exception) -> Response:
        status, headers = (error.status_code, error.headers) if isinstance(error, HTTPException) else (404, None)
        message = f"There is no {request.method:.20} {request.scope['path']:.100} here. POST to {', '.join(APIS)}."
        return service.metrics.refusal(request, ApiError(status, message, headers))

    routes = [
        *(Route(path, generate(kind), methods=["POST"]) for path, kind in APIS.items()),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    return guarded(Starlette(routes=routes, exception_handlers={HTTPException: no_route}), access, service.metrics)


def _count(llm: LLM, data: bytes) -> int:
    try:
        return len(llm.chats.prompt(MessagesBody.parse(data).chat()))
    except PromptTooLongError as error:
        return error.tokens


def _model_card(llm: LLM) -> Json:
    """OpenAI's fields and Anthropic's, with the context under each name that clients look for."""
    name, now = llm.model.name, time.time()
    return {
        "id": name,
        "object": "model",
        "created": int(now),
        "owned_by": "hotset",
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now)),
        "lifecycle": "active",
        **dict.fromkeys(("context_length", "max_model_len", "max_input_tokens", "max_tokens"), llm.context),
    }
