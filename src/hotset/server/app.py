"""The routes."""

import re
import time
from collections.abc import Awaitable, Callable
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hotset.llm import LLM
from hotset.server.apis.anthropic.messages import MessagesBody
from hotset.server.apis.common.job import Body
from hotset.server.apis.openai.chat import ChatBody
from hotset.server.apis.openai.completions import CompletionBody
from hotset.server.apis.openai.responses import ResponsesBody
from hotset.server.http.exchange import Exchange
from hotset.server.http.guard import Access, guarded
from hotset.server.http.intake import Intake
from hotset.server.http.service import Service
from hotset.server.protocol.errors import ApiError
from hotset.server.protocol.wire import Json, json_response

APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}
COUNT_TOKENS = "/v1/messages/count_tokens"

_PREFIX = re.compile(r"(?:/v1(?=/|$))*")


def make_app(service: Service, access: Access) -> ASGIApp:
    """Builds the routes, behind the checks of who may ask."""
    model_entry = _model_entry(service.llm)

    def generate(kind: type[Body]) -> Callable[[Request], Awaitable[ASGIApp]]:
        async def endpoint(request: Request) -> ASGIApp:
            return Exchange(service, kind, request)

        return endpoint

    async def count_tokens(request: Request) -> ASGIApp:
        return _TokenCount(service, request)

    async def models(request: Request) -> Response:
        # Codex cannot read the list without `models`. An entry there would replace its own instructions.
        paging = {"has_more": False, "first_id": model_entry["id"], "last_id": model_entry["id"]}
        return json_response({"object": "list", "data": [model_entry], "models": [], **paging})

    async def model(request: Request) -> Response:
        return json_response(model_entry)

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
        Route(COUNT_TOKENS, count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    app = guarded(Starlette(routes=routes, exception_handlers={HTTPException: no_route}), access, service.metrics)

    async def respelled(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "path": canonical_path(scope["path"])}, receive, send)

    return respelled


def canonical_path(path: str) -> str:
    """Gives a route its one spelling, which is all that the guards, the errors and the log ever see.

    Clients join a base URL to a path, and so leave out /v1, double it, or add slashes.
    """
    path = "/" + "/".join(quote(part, safe=":@") for part in path.split("/") if part)
    bare = _PREFIX.sub("", path, count=1)
    if bare in ("/health", "/metrics"):
        return bare
    if f"/v1{bare}" in (*APIS, COUNT_TOKENS, "/v1/models") or bare.startswith("/models/"):
        return f"/v1{bare}"
    return path


class _TokenCount(Intake[int]):
    """Anthropic's count of a prompt's tokens."""

    def _prepare(self, data: bytearray) -> int:
        return MessagesBody.parse(data).count(self._service.served)

    async def _answer(self, tokens: int) -> None:
        await json_response({"input_tokens": tokens})(self._request.scope, self._request.receive, self._send)


def _model_entry(llm: LLM) -> Json:
    """OpenAI's fields and Anthropic's, with the context under each name that clients look for."""
    name = llm.model.name
    now = time.time()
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
