"""Reads a body and sends a response, within limits on size and time."""

import asyncio
from collections.abc import Iterable

import pydantic_core
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Message, Scope, Send

from tilewave.server import log
from tilewave.server.apis.api import Json, openai_error
from tilewave.server.apis.messages import anthropic_error
from tilewave.server.errors import HttpError

MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES = 2**23, 2**25
MAX_VALUES = 2**20  # brackets and commas, wherever they stand. Each may become an object of a hundred bytes.

_BODY_SECONDS = 60
_SEND_SECONDS = 30
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class StalledError(Exception):
    """The client has stopped reading."""


async def read_body(request: Request, may_have_images: bool) -> bytearray:
    limit = MAX_BODY_BYTES_WITH_IMAGES if may_have_images else MAX_BODY_BYTES
    too_large = HttpError(413, f"the body is larger than the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return body


def parsed(body: bytearray) -> Json:
    if sum(map(body.count, b"[{,")) > MAX_VALUES:
        raise HttpError(413, f"the body has more than {MAX_VALUES} brackets and commas")
    try:
        value = pydantic_core.from_json(body)
    except ValueError as error:
        raise HttpError(400, f"the body: Invalid JSON: {error}") from None
    if not isinstance(value, dict):
        raise HttpError(400, "the body must be a JSON object")
    return value


def refusal(scope: Scope, error: HttpError) -> Response:
    """In the form of the route's API."""
    log.note(scope, error.reason)
    form = anthropic_error if scope["path"].startswith("/v1/messages") else openai_error
    return JSONResponse(form(error), error.status, {"Retry-After": "1"} if error.status == 429 else None)


class EventStream:
    """It begins with its first event, so that until then a request can still be refused with a status."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.has_begun = False

    async def write(self, events: Iterable[str], *, is_last: bool = False) -> bool:
        """Returns whether there was anything to send."""
        if not (text := "".join(events)) and not is_last:
            return False
        if not self.has_begun:
            self.has_begun = True
            await self._in_time({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._in_time({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
        return True

    async def _in_time(self, message: Message) -> None:
        try:
            async with asyncio.timeout(_SEND_SECONDS):
                await self._send(message)
        except TimeoutError:
            raise StalledError(f"the client has read nothing for {_SEND_SECONDS} seconds") from None
