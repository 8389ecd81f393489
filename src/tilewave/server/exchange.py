"""One request to generate, from its body to the end of its response."""

import asyncio
import json
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tilewave.engine.request import Event
from tilewave.server.choices import ChatChoice, Piece, TextChoice
from tilewave.server.errors import HttpError
from tilewave.server.metrics import Metrics
from tilewave.server.prompts import Job, Prompts
from tilewave.server.relay import Relay
from tilewave.server.schemas import Chat, Completion, Generation

MAX_BODY_BYTES = 2**23

_BODY_SECONDS = 60
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_log = logging.getLogger("tilewave")


@dataclass
class Service:
    """What all exchanges share."""

    name: str
    prompts: Prompts
    spell: Callable[[int], str]
    relay: Relay
    metrics: Metrics
    most_requests: int  # running or waiting
    requests: int = 0


class Exchange(Response):
    """It sends its own response, so that it can watch for the client leaving, and refuse until the first token."""

    def __init__(self, service: Service, kind: type[Chat] | type[Completion]) -> None:
        super().__init__()
        self._service = service
        self._kind = kind
        self._arrival = time.perf_counter()
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, outcome = self._service, "left"
        service.requests += 1
        try:
            if service.requests > service.most_requests:
                raise HttpError(429, f"the queue is full, with {service.most_requests} requests under way; try again")
            body = self._kind.model_validate_json(await _read_body(Request(scope, receive)))
            answering, leaving = asyncio.ensure_future(self._answer(body, send)), asyncio.ensure_future(receive())
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                if answering.done():
                    answering.result()
                    outcome = "finished"
            finally:
                answering.cancel()
                leaving.cancel()
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = HttpError.of(error)
            outcome = "failed" if refusal.status >= 500 else "refused"
            if refusal.status == 500:
                _log.error("a request has failed", exc_info=error)
            if self._streaming:
                await self._send_events(send, [refusal.body], is_last=True)
            else:
                await refusal.response()(scope, receive, send)
        finally:
            service.requests -= 1
            service.metrics.requests.labels(outcome).inc()

    async def _answer(self, body: Generation, send: Send) -> None:
        service, is_chat = self._service, isinstance(body, Chat)
        prepare: Callable[[Any], Job] = service.prompts.chat if is_chat else service.prompts.completion
        job = await run_in_threadpool(prepare, body)
        choices = [
            ChatChoice(index, service.spell, job.expected) if job.expected else TextChoice(index, service.spell)
            for index in range(len(job.requests))
        ]
        kind = "chat.completion" + ".chunk" * body.stream if is_chat else "text_completion"
        head = {"id": f"{'chat' * is_chat}cmpl-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
        head["model"] = service.name
        try:
            async with aclosing(self._pieces(job, choices)) as batches:  # type: ignore[type-var]
                async for pieces in batches:
                    if body.stream and pieces:
                        await self._send_events(send, [head | {"choices": [piece]} for piece in pieces])
        finally:
            usage = self._count(job, choices, body.n)
        if body.stream:
            last = [head | {"choices": [], "usage": usage}] if body.stream_options.include_usage else []
            await self._send_events(send, last, is_last=True)
        else:
            whole = json.dumps(head | {"choices": [choice.whole() for choice in choices], "usage": usage}).encode()
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(whole))]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": whole})

    async def _pieces(self, job: Job, choices: list[TextChoice]) -> AsyncIterator[list[Piece]]:
        """A client that reads slowly gets fewer and longer ones."""
        relay, unfinished = self._service.relay, dict(zip(job.requests, choices, strict=True))
        with relay.generating(job.requests) as inbox:
            while unfinished:
                by_request = defaultdict[Any, list[Event]](list)
                for event in await inbox.take():
                    if event.request in unfinished:
                        if event.error:
                            raise HttpError.of(event.error)
                        by_request[event.request].append(event)
                if not any(choice.tokens for choice in choices):
                    self._service.metrics.first_token.observe(time.perf_counter() - self._arrival)
                pieces = [unfinished[request].add(events) for request, events in by_request.items()]
                for request in by_request:
                    if unfinished[request].finish_reason:
                        del unfinished[request]
                        relay.driver.abort([request])  # if it was the parser that ended it
                yield [piece for piece in pieces if piece]

    def _count(self, job: Job, choices: list[TextChoice], copies: int) -> dict[str, Any]:
        prompts = job.requests[::copies]
        prompt, cached = sum(own.prompt_length for own in prompts), sum(own.cached_tokens or 0 for own in prompts)
        generated = sum(choice.tokens for choice in choices)
        for kind, count in (("prompt", prompt), ("cached", cached), ("generated", generated)):
            self._service.metrics.tokens.labels(kind).inc(count)
        totals = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return totals | {"prompt_tokens_details": {"cached_tokens": cached}}

    async def _send_events(self, send: Send, events: list[dict[str, Any]], is_last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        text = "".join(f"data: {line}\n\n" for line in [*map(json.dumps, events), *["[DONE]"] * is_last])
        await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


async def _read_body(request: Request) -> bytearray:
    too_large = HttpError(413, f"the body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {_BODY_SECONDS} seconds") from None
    return body
