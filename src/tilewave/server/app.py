"""The routes, and the process that serves them."""

import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from tilewave.model import Model, parts_of
from tilewave.server.errors import HttpError
from tilewave.server.exchange import Exchange, Service
from tilewave.server.guard import Access, Guard
from tilewave.server.metrics import Metrics
from tilewave.server.prompts import Prompts
from tilewave.server.relay import Relay
from tilewave.server.schemas import Chat, Completion

_SHUTDOWN_SECONDS = 600  # for replies under way to finish
_SWITCH_SECONDS = 2e-4  # the engine waits this long for the GIL after each call into PyTorch; Python's own is 5 ms


def service(model: Model, name: str, most_requests: int, sampling: Mapping[str, Any]) -> Service:
    """`sampling` takes the place of the defaults in the model's files."""
    driver, requester = parts_of(model)
    spell = lru_cache(2**16)(lambda token: requester.tokenizer.continuation([token]))
    return Service(
        name, Prompts(model, requester, sampling), spell, Relay(driver), Metrics(driver.engine), most_requests
    )


def application(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its pages would load scripts from elsewhere
    app.add_middleware(Guard, access=access)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    context = service.relay.driver.engine.runner.limits.context
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "tilewave"}
    card["max_model_len"] = context

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return HttpError(error.status_code, error.detail).response()

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(service, Chat)

    @app.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(service, Completion)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Any:
        return card if name == service.name else HttpError(404, "no such model", code="model_not_found").response()

    @app.get("/health")
    async def health() -> Any:
        return HttpError(503, "the engine has failed").response() if service.relay.driver.failure else {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def serve(service: Service, access: Access, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Until SIGTERM or Ctrl-C, and then until the replies under way have finished."""
    config = uvicorn.Config(
        application(service, access),
        log_level="warning",
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has stopped
        signal.signal(number, server.handle_exit)
    sys.setswitchinterval(_SWITCH_SECONDS)
    listener.listen(config.backlog)
    with service.relay.driver.in_background():
        announce()
        server.run([listener])
