"""The routes."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from tilewave import __version__
from tilewave.server import page
from tilewave.server.apis import messages, responses, tokens
from tilewave.server.apis.api import Json
from tilewave.server.apis.chat import ChatCompletions
from tilewave.server.apis.completions import Completions
from tilewave.server.apis.embeddings import Embeddings
from tilewave.server.errors import HttpError
from tilewave.server.exchange import Exchange, Handler, Service
from tilewave.server.guard import Access, Guard
from tilewave.server.log import RequestLog
from tilewave.server.served import Models, OneModel, Served
from tilewave.server.transport import refusal

_POSTED: dict[str, Handler] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": responses.Responses,
    "/v1/responses/input_tokens": responses.input_tokens,
    "/v1/messages": messages.Messages,
    "/v1/messages/count_tokens": messages.count_tokens,
    "/v1/embeddings": Embeddings,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def application(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its pages would load scripts from elsewhere
    app.add_middleware(Guard, access=access)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(RequestLog)
    models, started = service.models, datetime.now(UTC)
    for path, handler in _POSTED.items():
        app.router.add_route(path, _endpoint(service, handler), ["POST"])
    for path in page.FILES if access.has_page else ():
        app.router.add_route(path, page.endpoint, ["GET"])

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        return refusal(request.scope, HttpError(error.status_code, error.detail))

    @app.get("/v1/models")
    async def all_models() -> Json:
        names = await models.names()
        ends = {"first_id": names[0] if names else None, "last_id": names[-1] if names else None}
        return {"object": "list", "data": [_card(name, models, started) for name in names], "has_more": False, **ends}

    @app.get("/v1/models/{name:path}")
    async def one_model(request: Request, name: str) -> Any:
        if name in await models.names():
            return _card(name, models, started)
        return refusal(request.scope, HttpError(404, "no such model", code="model_not_found"))

    @app.get("/props")
    async def props(model: str = "") -> Json:
        """It loads no model, since any web page can send a GET."""
        named = [served for served in models.loaded if model in ("", served.name) or isinstance(models, OneModel)]
        return (_properties(named[-1]) if named else {}) | {"build_info": f"tilewave {__version__}"}

    @app.get("/health")
    async def health(request: Request) -> Any:
        has_failed = any(served.relay.driver.failure for served in models.loaded)
        return refusal(request.scope, HttpError(503, "the engine has failed")) if has_failed else {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def _endpoint(service: Service, handler: Handler) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(_: Request) -> Response:
        return Exchange(service, handler)

    return endpoint


def _card(name: str, models: Models, created: datetime) -> Json:
    """With OpenAI's members and Anthropic's."""
    card: Json = {"id": name, "object": "model", "created": int(created.timestamp()), "owned_by": "tilewave"}
    card |= {"type": "model", "display_name": name, "created_at": created.isoformat()}
    contexts = [served.jobs.requester.context for served in models.loaded if served.name == name]
    return card | {"loaded": bool(contexts)} | ({"max_model_len": contexts[0]} if contexts else {})


def _properties(served: Served) -> Json:
    """Under llama.cpp's names."""
    jobs, limits = served.jobs, served.engine.runner.limits
    sampling = {name.replace("repetition", "repeat"): value for name, value in jobs.sampling.items()}
    return {
        "model_alias": served.name,
        "default_generation_settings": {"n_ctx": limits.context, "params": sampling},
        "total_slots": limits.sequences,
        "chat_template": jobs.tokenizer.template.source if jobs.tokenizer.has_text else "",
        "modalities": {"vision": jobs.requester.sees, "audio": False},
    }
